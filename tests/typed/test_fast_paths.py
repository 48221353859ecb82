"""The fast paths of typed classes give what a plain tensordict gives, errors included."""

import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import Tensor

from tensordict_core import NonTensorData, TensorDict, UnbatchedTensor
from tensordict_typed import TensorClass, TypedTensorDict


class Typed(TypedTensorDict):
    a: Tensor
    b: Tensor = None


class Derived(TensorClass):
    a: Tensor
    b: Tensor = None


classes = st.sampled_from([Typed, Derived])
shapes = st.lists(st.integers(0, 2), max_size=2)
VALUES = {
    "tensor": lambda size: torch.rand(*size, 2),
    "wider": lambda size: torch.rand(*size, 3),
    "scalar": lambda size: torch.rand(()),
    "level": lambda size: TensorDict({"c": torch.rand(size)}, size),
    "object": lambda size: NonTensorData("text"),
    "unbatched": lambda size: UnbatchedTensor(torch.ones(3)),
}
kinds = st.sampled_from(["tensor"] * 6 + list(VALUES))


@st.composite
def sources(draw, size):
    size = draw(st.sampled_from([size] * 4 + [size[:1]]))
    names = [f"d{dim}" for dim in range(len(size))]
    source = TensorDict(
        batch_size=size,
        device=draw(st.sampled_from([None, None, "cpu"])),
        names=draw(st.sampled_from([None, None, None, names])),
    )
    for key in draw(st.sampled_from(["ab", "ab", "ba", "a", ""])):
        source[key] = VALUES[draw(kinds.filter(lambda kind: kind != "scalar"))](size)
    return source


def outcome(action):
    try:
        result = action()._unwrapped()
    except (IndexError, RuntimeError) as error:
        return type(error), str(error)
    leaves = [(key, type(leaf), leaf.tolist()) for key, leaf in result.items(True, True)]
    return result.batch_size, result.device, result.names, leaves


@given(classes, shapes, shapes, kinds, kinds)
def test_construction_and_assignment(cls, size, other, first, second):
    values = {"a": VALUES[first](size), "b": VALUES[second](other)}
    expected = outcome(lambda: TensorDict(values, size))
    assert outcome(lambda: cls(**values, batch_size=size)) == expected

    def assigned():
        data = cls._from_tensordict(TensorDict(batch_size=size))
        data.a, data.b = values.values()
        return data

    assert outcome(assigned) == expected


@given(classes, shapes.flatmap(sources), st.integers(-3, 2))
def test_one_row(cls, source, row):
    assert outcome(lambda: cls._from_tensordict(source)[row]) == outcome(lambda: source[row])


@settings(max_examples=200)
@given(classes, shapes.flatmap(lambda size: st.lists(sources(size), min_size=1, max_size=3)))
def test_stack(cls, rows):
    typed = [cls._from_tensordict(row) for row in rows]
    if cls is Derived:  # Beside objects, a field that is unset is the object None.
        nones = {key: None for row in rows for key, _ in row.non_tensor_items()}
        rows = [
            row.copy().update({key: None for key in nones if key not in row.keys()}) for row in rows
        ]
    assert outcome(lambda: torch.stack(typed)) == outcome(lambda: torch.stack(rows))
