"""Operations where two features meet: jagged rows, objects, lazy stacks, roles and tracing."""

import multiprocessing
from datetime import UTC, datetime, timedelta, timezone
from decimal import Decimal

import numpy as np
import pytest
import torch
from torch import nn, ones, tensor, zeros

from tensordict import (
    NonTensorData,
    NonTensorStack,
    TensorDict,
    TensorDictParams,
    UnbatchedTensor,
    lazy_stack,
)


def compiled(fn, *args):
    torch._dynamo.reset()
    return torch.compile(fn, fullgraph=True, backend="eager")(*args)


def jagged(*lengths):
    return torch.nested.nested_tensor([ones(n) for n in lengths], layout=torch.jagged)


def rows(leaf):
    return [row.tolist() for row in leaf.unbind()]


@pytest.mark.parametrize(
    ("leaf", "method", "default", "expected"),
    [
        (tensor([1], dtype=torch.uint8), "maximum", -1, 1),
        (tensor([1], dtype=torch.int8), "minimum", 1000, 1),
        (tensor([1000.0]).half(), "div", 1e5, 0.01),
        (tensor([1.0]), "add", np.array([2.0]), 3),
    ],
)
def test_default_keeps_its_value(leaf, method, default, expected):
    result = getattr(TensorDict(a=leaf), method)(TensorDict(b=ones(1)), default=default)
    assert result["a"].item() == pytest.approx(expected, rel=1e-2)


def test_default_compiles():
    td = TensorDict(a=ones(2), b=ones(2), batch_size=[2])
    result = compiled(lambda t: t.add(t.exclude("a"), default=0.0), td)
    assert result["a"].tolist() == [1, 1]


@pytest.mark.parametrize(
    "write",
    [
        lambda t: t.set(("next", "obs"), t["a"] + 1),
        lambda t: t.update({"next": {"obs": t["a"] + 1}}),
        lambda t: t.set("name", "x").set(("next", "obs"), t["a"] + 1),
    ],
)
def test_lazy_stack_takes_a_level_under_compile(write):
    stack = lazy_stack([TensorDict(a=zeros(1)), TensorDict(a=ones(1))])
    assert compiled(lambda t: write(t)["next", "obs"], stack).tolist() == [[1], [2]]


def test_assign_keeps_parameters_and_their_ties():
    params = TensorDictParams(TensorDict(a=zeros(2), b=zeros(2)))
    weight = nn.Parameter(ones(2))
    params.load_state_dict({"a": weight, "b": weight}, assign=True)
    assert params["a"] is params["b"]
    assert params["a"] is weight


def test_unbatched_beside_a_list_of_strings():
    stack = lazy_stack([TensorDict(s="x", u=UnbatchedTensor(zeros(2))) for _ in range(2)])
    stack.update_({"s": ["p", "q"], "u": UnbatchedTensor(tensor([1.0, 2.0]))})
    assert [member["u"].tolist() for member in stack.tensordicts] == [[1, 2], [1, 2]]


def test_update_refuses_a_number_that_does_not_fit():
    td = TensorDict(a=zeros(2, dtype=torch.uint8), batch_size=[2])
    with pytest.raises(RuntimeError):
        td.update_({"a": 300})
    assert td["a"].tolist() == [0, 0]


def test_update_of_an_object_that_is_a_dictionary():
    td = TensorDict(weights=NonTensorData({0: 1.0}, batch_size=[2]), batch_size=[2])
    td.update_({"weights": {0: 0.5}})
    assert td[0]["weights"] == {0: 0.5}


def test_params_load_their_own_state_with_a_passing_buffer():
    params = TensorDictParams(TensorDict(w=ones(1)))
    params.register_buffer("cache", ones(1), persistent=False)
    state = {key: value * 2 for key, value in params.state_dict().items()}
    params.load_state_dict(state)
    assert params["w"].item() == 2


def test_clamp_jagged_between_tensors():
    td = TensorDict(j=jagged(1, 2), batch_size=[2])
    assert rows(td.clamp(td * 2, td * 3)["j"]) == [[2], [2, 2]]
    assert rows(td.clamp(tensor(2.0), tensor(3.0))["j"]) == [[2], [2, 2]]


def test_index_view_with_a_step_writes_jagged_rows():
    td = TensorDict(j=jagged(1, 2, 1), batch_size=[3])
    td._get_sub_tensordict(slice(0, 3, 2)).mul_(2)
    assert rows(td["j"]) == [[2], [1, 1], [2]]


def test_padded_members_under_vmap():
    def padded(x):
        return lazy_stack([TensorDict(a=x[:1]), TensorDict(a=x)]).get("a", as_padded_tensor=True)

    assert torch.vmap(padded)(ones(1, 2)).tolist() == [[[1, 0], [1, 1]]]


def test_depth_compiles():
    td = TensorDict(a=zeros(1), n=TensorDict(b=zeros(1)))
    assert compiled(lambda t: t["a"] + t.depth, td).item() == 1


def test_result_of_a_leaf_with_holes_combines_with_it():
    leaf = torch.nested.narrow(ones(2, 3), 1, tensor([0, 1]), tensor([1, 2]), layout=torch.jagged)
    td = TensorDict(j=leaf, batch_size=[2])
    assert rows((td + td)["j"] * td["j"]) == [[2], [2, 2]]


def test_reshape_that_copies_only_the_objects():
    words = NonTensorStack.from_list([["a", "b"], ["c", "d"], ["e", "f"]])
    td = TensorDict(s=words, batch_size=[3, 2]).transpose(0, 1)
    td["x"] = zeros(2, 3)
    td.reshape(-1)[0] = TensorDict(x=ones(()), s="z")
    assert (td[0, 0]["x"].item(), td[0, 0]["s"]) in [(0, "a"), (1, "z")]


def test_view_sees_the_string_that_another_process_wrote():
    td = TensorDict(x=zeros(3), s=NonTensorStack("a", "b", "c"), batch_size=[3])
    view = td[1:]
    td.share_memory_()
    row = TensorDict(x=ones(()), s="z")
    worker = multiprocessing.get_context("fork").Process(target=td.__setitem__, args=(1, row))
    worker.start()
    worker.join(30)
    assert (view[0]["x"].item(), view[0]["s"]) == (1, "z")


NOON = datetime(2020, 1, 1, 12, tzinfo=UTC)


@pytest.mark.parametrize(
    "pair",
    [
        (0.0, -0.0),
        (NOON, NOON.astimezone(timezone(timedelta(hours=2)))),
        (Decimal("1.0"), Decimal("1.00")),
    ],
)
def test_equal_objects_that_differ_are_not_merged(pair):
    first, second = (TensorDict(v=NonTensorData(value), batch_size=[1]) for value in pair)
    assert repr(torch.cat([first, second]).get("v").tolist()) == repr(list(pair))
