"""Programs that are written for the PyPI release, and rely on its less usual results."""

import operator

import pytest
import torch

from support.containers import assert_holds, sample
from tensordict import (
    LazyStackedTensorDict,
    NonTensorData,
    NonTensorStack,
    TensorClass,
    TensorDict,
    UnbatchedTensor,
    lazy_stack,
)


class Sample(TensorClass):
    x: torch.Tensor
    mask: torch.Tensor | None = None


def test_expand_as_expands_each_leaf_to_its_counterpart(make):
    source = TensorDict(n={"w": torch.tensor([[1.0], [2.0]])}, own=torch.ones(2), batch_size=[2])
    result = make(source).expand_as(TensorDict(n={"w": torch.zeros(3, 2, 4)}, batch_size=[3, 2]))
    assert result["n", "w"].tolist() == [[[1] * 4, [2] * 4]] * 3
    assert result["own"].shape == (3, 2)


@pytest.mark.parametrize("op", [operator.or_, operator.xor, operator.and_])
def test_flags_held_as_objects_take_part_in_logic(op):
    left, right = [False, True, True], [True, False, True]
    first = TensorDict(done=NonTensorStack(*left), tag="a", batch_size=[3])
    second = TensorDict(done=NonTensorStack(*right), tag="a", batch_size=[3])
    expected = list(map(op, left, right))
    assert (op(first, second)["done"].tolist(), op(first, second)["tag"]) == (expected, "a")
    assert op(first.get("done"), second.get("done")).tolist() == expected


@pytest.mark.parametrize("entry", [NonTensorData(3), NonTensorStack(3, 4)])
@pytest.mark.parametrize(
    "job",
    [
        lambda entry: torch.ones(()) + entry,
        lambda entry: sum([torch.ones(()), entry]),
        lambda entry: entry * 2,
        lambda entry: entry > 2,
        lambda entry: entry.add_(1),
        operator.neg,
    ],
)
def test_arithmetic_on_a_bare_entry_of_objects_is_refused(entry, job):
    with pytest.raises(TypeError, match="non-tensor"):
        job(entry)


def test_a_stack_is_its_own_lazy_stack_and_knows_its_members():
    first, second = sample(2), sample(2)
    stack = lazy_stack([first, second])
    assert stack.to_lazystack(0) is stack
    assert second in stack
    assert second.clone() not in stack


def test_bytes_counts_gradients_and_offsets():
    weight = torch.ones(3, requires_grad=True)
    weight.sum().backward()
    rows = torch.nested.nested_tensor([torch.ones(2), torch.ones(3)], layout=torch.jagged)
    assert (TensorDict(w=weight).bytes(), TensorDict(rows=rows).bytes()) == (24, 20 + 24)


@pytest.mark.parametrize("tag", ["one", ["a", "b"]])
def test_objects_have_the_names_of_their_rows(tag):
    td = TensorDict(tag=tag, batch_size=[2], names=["time"])
    assert td.get("tag").names == td[:1].get("tag").names == ["time"]
    assert td.rename("step").get("tag").names == ["step"]
    assert td.get("tag").names == ["time"]


@pytest.mark.parametrize("lazily", [False, True])
def test_a_name_that_a_child_has_for_another_dimension_is_refused(lazily):
    child = TensorDict(x=torch.zeros(3, 4), batch_size=[3, 4], names=[None, "agent"])
    parent = TensorDict(deep={"child": child}, batch_size=[3])
    parent = parent.to_lazystack() if lazily else parent
    with pytest.raises(ValueError, match="agent"):
        parent.names = ["agent"]
    assert (parent.names, parent["deep", "child"].names) == ([None], [None, "agent"])


def test_out_keeps_its_own_tag_and_takes_the_objects_of_rows():
    source = TensorDict(x=torch.zeros(2), tag="source", word=["a", "b"], batch_size=[2])
    out = TensorDict(x=torch.zeros(2), tag="out", word=["c", "d"], batch_size=[2])
    source.apply(lambda leaf: leaf + 1, out=out)
    assert (out["x"].tolist(), out["tag"], out["word"]) == ([1, 1], "out", ["a", "b"])


def test_an_entry_that_holds_a_function_can_be_called():
    result = TensorDict(a=4.0).apply(lambda x, fn: fn(x), TensorDict(a=torch.sqrt))
    assert result["a"] == 2


def test_one_object_acts_as_a_tensorclass_with_the_field_data():
    entry = NonTensorData.from_tensordict(TensorDict(batch_size=[2]), {"data": "a"})
    assert [field.name for field in entry.fields()] == ["data"]
    assert entry.set("data", value=["b"]).data == ["b"]
    assert entry.copy_(src=NonTensorData("c", batch_size=[2])).data == "c"
    entry.extend(["d"])
    assert entry.tolist() == ["c", "c", "d"]
    assert NonTensorData("a", batch_size=[2]).set_at_("data", "b", idx=1).tolist() == ["a", "b"]
    with pytest.raises(KeyError, match="other"):
        NonTensorData("a").set("other", 1)


def test_a_column_of_lists_gives_a_nested_tensor():
    nested = NonTensorStack([1, 2], [3]).get_nestedtensor("data", layout=torch.jagged)
    assert [row.tolist() for row in nested.unbind()] == [[1, 2], [3]]


def test_an_empty_field_equals_a_stored_none_and_nothing_else():
    record = Sample(x=torch.ones(2), batch_size=[2])
    stored = record.to_tensordict(retain_none=True)
    assert (record == stored).all()
    assert (stored == record).all()
    assert not (record == stored.set("mask", "text")).all()


def test_an_unbatched_tensor_formats_and_copies():
    leaf = UnbatchedTensor(torch.tensor(1.5), batch_size=[4])
    assert (f"{leaf:.2f}", leaf.copy().batch_size) == ("1.50", (4,))


def test_new_tensor_takes_a_row_of_a_stack():
    stack = lazy_stack([sample(3), sample(3, start=1)], 1)
    assert_holds(stack.new_tensor(stack[0]), stack[0].to_tensordict())


def test_reshape_takes_size_and_inplace():
    td = sample(4)
    expected = td.reshape(size=(2, 2))
    assert td.reshape(2, -1, inplace=True) is td
    assert_holds(td, expected)


def test_a_lazy_stack_from_dictionaries():
    rows = [{"a": torch.zeros(2, 3)}, {"a": torch.zeros(2, 4)}]
    for given in (rows, {"0": rows[0], "1": rows[1]}):
        stack = LazyStackedTensorDict.from_dict(
            given, batch_size=[2], stack_dim=1, stack_dim_name="agent"
        )
        assert (stack.names, stack[:, 1]["a"].shape) == ([None, "agent"], (2, 4))
    assert type(LazyStackedTensorDict.maybe_dense_stack(items=[sample(1)])) is TensorDict


@pytest.mark.parametrize("error", [RuntimeError, TypeError])
def test_joining_a_leaf_and_a_level_raises_either_error(error):
    with pytest.raises(error, match="different kinds"):
        torch.cat([TensorDict(a=[1], batch_size=[1]), TensorDict(a={"b": [1]}, batch_size=[1])])


@pytest.mark.parametrize("error", [RuntimeError, ValueError])
def test_a_dimension_moved_twice_raises_either_error(error):
    with pytest.raises(error, match="repeated"):
        sample(2, 3).movedim((0, 0), (0, 1))


def test_a_schema_may_be_nested_and_its_faults_are_named():
    td = TensorDict.from_schema({"camera": {"rgb": ([3], torch.uint8)}}, batch_size=[2])
    assert (td["camera", "rgb"].shape, td["camera", "rgb"].dtype) == ((2, 3), torch.uint8)
    with pytest.raises(TypeError, match="rgb"):
        TensorDict.from_schema({"camera": {"rgb": [3]}})
