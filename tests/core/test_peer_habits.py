"""Results and errors that programs written for the PyPI release count on."""

import re

import pytest
import torch

from support.containers import sample
from tensordict import (
    LazyStackedTensorDict,
    NonTensorData,
    NonTensorStack,
    TensorClass,
    TensorDict,
    UnbatchedTensor,
    assert_close,
    lazy_stack,
)


def episodes(steps=3, **options):
    return [
        TensorDict(x=torch.zeros(steps, 2), task=task, batch_size=[steps, 2], **options)
        for task in ("lift", "push")
    ]


@pytest.mark.parametrize("steps", [3, 600])
@pytest.mark.parametrize("dim", [0, 1, 2])
@pytest.mark.parametrize(
    "take",
    [
        lambda stack, dim: stack[(*[slice(None)] * dim, 1)],
        lambda stack, dim: stack.unbind(dim)[1],
        lambda stack, dim: stack.clone().unbind(dim)[1][1:],
        lambda stack, dim: stack.movedim(dim, 0)[[1, 0]][0],
        lambda stack, dim: stack.split(1, dim)[1].squeeze(dim),
        lambda stack, dim: torch.cat([stack, stack], dim).unbind(dim)[3],
        lambda stack, dim: torch.stack([stack, stack])[1].unbind(dim)[1],
        lambda stack, dim: stack.to_lazystack(dim).contiguous().unbind(dim)[1],
    ],
)
def test_a_member_taken_out_of_a_stack_has_its_one_object_again(take, dim, steps):
    member = take(torch.stack(episodes(steps), dim), dim)
    assert member["task"] == member.to_dict()["task"] == "push"


def test_rows_of_several_members_and_rows_that_were_a_list_stay_lists():
    stack = torch.stack(episodes(1))
    assert stack[:1]["task"] == [[["lift", "lift"]]]
    assert stack[:, 0, 0]["task"] == ["lift", "push"]
    listed = TensorDict(task=["lift", "lift"], batch_size=[2])
    assert torch.stack([listed, listed])[0]["task"] == ["lift", "lift"]


def test_a_member_whose_rows_come_to_differ_is_a_list():
    stack = torch.stack(episodes(1))
    member = stack[0]
    member[0, 1] = {"task": "drop"}
    assert member["task"] == stack[0]["task"] == [["lift", "drop"]]


def test_one_object_survives_a_dimension_that_comes_and_goes():
    td = episodes()[0]
    assert td.unsqueeze(1).squeeze(1)["task"] == td.expand(4, 3, 2)[2]["task"] == "lift"


def test_objects_have_the_device_and_names_of_their_container():
    stack = torch.stack(episodes(device="cpu"))
    stack.names = ["episode", "step", "agent"]
    for td in (stack, stack[0], stack.unbind(1)[0], stack.clone(), torch.cat([stack, stack])):
        assert td.get("task").device == torch.device("cpu")
    assert stack.unbind(1)[0].get("task").names == ["episode", "agent"]
    rows = [NonTensorData("a", batch_size=[2])] * 3
    assert NonTensorStack(*rows, stack_dim=1, stack_dim_name="row").names == [None, "row"]


def test_is_leaf_filters_the_keys_and_does_not_stop_the_descent(make):
    td = make(TensorDict(a=torch.zeros(2, 1), n={"b": torch.zeros(2, 1)}, batch_size=[2]))
    assert set(td.keys(True, True, is_leaf=lambda kind: True)) == {"a", "n", ("n", "b")}


def test_empty_keeps_the_names_of_the_dimensions_that_remain():
    td = sample(2, 3, names=["time", "agent"])
    assert td.empty(batch_size=[2]).names == ["time"]


def test_get_at_reads_ragged_entries():
    stack = lazy_stack([TensorDict(a=torch.ones(n)) for n in (1, 2)])
    assert stack.get_at("a", 0, as_padded_tensor=True).tolist() == [1, 0]


def test_lazy_stacks_without_members_keep_their_batch_size_in_cat():
    empty = LazyStackedTensorDict(batch_size=[3])
    assert torch.cat([empty, empty]).batch_size == (0, 3)


def test_the_pieces_of_an_unbatched_tensor_are_unbatched():
    leaf = UnbatchedTensor(torch.arange(4))
    pieces = [*leaf.split(2), *torch.chunk(leaf, 2), *leaf.unbind(0)]
    assert {type(piece) for piece in pieces} == {UnbatchedTensor}


def test_a_view_shows_a_nested_tensorclass_as_its_class():
    class Pose(TensorClass):
        x: torch.Tensor

    td = TensorDict(pose=Pose(x=torch.zeros(2, 3), batch_size=[2]), batch_size=[2])
    td._get_sub_tensordict(1)["pose"].x = torch.ones(3)
    assert td["pose"].x.tolist() == [[0] * 3, [1] * 3]


@pytest.mark.parametrize(
    ("source", "error"),
    [
        (TensorDict(a=torch.ones(3), batch_size=[3]), RuntimeError),
        (TensorDict(a=torch.ones(2), b=torch.ones(2), batch_size=[2]), KeyError),
    ],
)
def test_data_takes_neither_other_rows_nor_other_keys(source, error):
    td = TensorDict(a=torch.zeros(2), batch_size=[2])
    with pytest.raises(error):
        td.data = source
    assert td["a"].tolist() == [0, 0]


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda td: td.unbind(2), IndexError, "Incompatible dim 2"),
        (lambda td: td.flip(2), IndexError, "in range of [-2, 1], but got 2"),
        (lambda td: td.transpose(0, 2), ValueError, "dim0 and dim1 must be within the range"),
        (lambda td: td.unsqueeze(5), RuntimeError, "unsqueezing is allowed for dims"),
        (lambda td: td.flatten(1, 0), ValueError, "end dimension must be greater"),
        (lambda td: td.movedim((0, 1), (1, 1)), RuntimeError, "repeated dim in destination"),
        (lambda td: td.expand(3), RuntimeError, "the number of sizes provided (1)"),
        (lambda td: td.reshape(5), RuntimeError, "invalid shape [5] for a batch of 6"),
        (lambda td: td.split(1.5), TypeError, "must be int or list of ints"),
        (lambda td: td.tensor_split(torch.ones(2)), ValueError, "indices_or_sections"),
        (lambda td: td.softmax(None), ValueError, "Expected dim of type int"),
        (lambda td: td[..., ...], RuntimeError, "one ellipsis"),
        (lambda td: td[0, 0][0], RuntimeError, "batch_dims==0 is not permitted"),
        (lambda td: 1 in td.keys(), TypeError, "keys are always strings"),
        (lambda td: td.rename(), ValueError, "Neither a name map nor a name list"),
        (lambda td: td.__setitem__(0, None), ValueError, "Rows take"),
        (lambda td: td.apply(abs, out=td, batch_size=[2]), RuntimeError, "out.batch_size must"),
        (lambda td: td.apply(abs, out=td, device="meta"), RuntimeError, "out.device must"),
        (lambda td: torch.cat([td, td], out=td), RuntimeError, "cat batch size must match"),
        (lambda td: td.to_lazystack().to(batch_size=[2]), TypeError, "lazy representation"),
        (lambda td: td.to_lazystack().update(td[:1]), ValueError, "cannot update stacked"),
        (lambda td: td.copy_at_(td[0], 1, fast=None), TypeError, "fast=None"),
        (lambda td: assert_close(td, td[:, :2]), RuntimeError, "does not match"),
    ],
)
def test_errors_have_the_type_and_the_words_that_callers_look_for(call, error, words):
    with pytest.raises(error, match=re.escape(words)):
        call(sample(2, 3))


def test_a_block_takes_back_keys_that_were_flattened_in_place():
    td = TensorDict(n={"a": 1})
    with td.flatten_keys(inplace=True) as flat:
        flat["m.b"] = flat["n.a"] + 1
    assert (td["n", "a"], td["m", "b"]) == (1, 2)
    flat = td.flatten_keys()
    with flat.unflatten_keys(inplace=True) as tree:
        tree["n", "c"] = 3
    assert set(flat.keys()) == {"n.a", "n.c", "m.b"}


def test_sorted_listings_can_be_indexed():
    td = TensorDict(b=2, a=1)
    assert (td.keys(sort=True)[0], td.values(sort=True)[0], td.items(sort=True)[1]) == (
        "a",
        1,
        ("b", 2),
    )


def test_the_parameters_of_a_lazy_module_can_be_printed():
    assert "weight" in repr(TensorDict.from_module(torch.nn.LazyLinear(2)))


def test_an_update_with_other_rows_names_the_way_out():
    with pytest.raises(RuntimeError, match="update_batch_size=True"):
        sample(2).update(sample(3))


def test_a_slice_of_a_view_shares_the_tensors_of_the_parent():
    td = TensorDict(a=torch.zeros(2, 3), batch_size=[2, 3])
    td._get_sub_tensordict(1)[1:]["a"].fill_(1)
    assert td["a"].tolist() == [[0, 0, 0], [0, 1, 1]]


def test_levels_without_tensors_are_shared_once_they_were_asked_to_be():
    td = TensorDict(task="lift", empty={})
    assert not td.is_shared()
    td.share_memory_()
    assert td.is_shared()
    assert td["empty"].is_shared()
    assert not td.clone().is_shared()


def test_a_lazy_stack_without_members_keeps_its_names():
    assert LazyStackedTensorDict(batch_size=[3], names=["a", "b"]).names == ["a", "b"]


def test_new_tensor_keeps_the_objects_of_its_data():
    made = TensorDict(x=torch.zeros(1).double()).new_tensor(TensorDict(x=torch.ones(2), tag="a"))
    assert (made["x"].dtype, made["tag"]) == (torch.float64, "a")


def test_a_loader_gets_rows_of_objects_and_an_error_past_the_end():
    td = TensorDict(word=["a", "b", "c"], tag="t", batch_size=[3])
    assert td.__getitems__([2, -3])["word"] == ["c", "a"]
    with pytest.raises(IndexError, match="out of bounds"):
        td.select("tag").__getitems__([0, 3])
