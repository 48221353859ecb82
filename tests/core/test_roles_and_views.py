"""Loads, pickles and transforms keep rows whole and leaves in their roles, or they refuse."""

import multiprocessing
import pickle

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_map

from tensordict import NonTensorData, NonTensorStack, TensorDict, TensorDictParams, lazy_stack


def words(text, value=0.0):
    size = [len(text)]
    return TensorDict(x=torch.full(size, value), s=NonTensorStack(*text), batch_size=size)


def names(module):
    return [name for name, _ in module.named_parameters()]


def test_assign_keeps_the_parameters_of_a_module():
    params = TensorDict.from_module(nn.Linear(2, 2), as_module=True)
    params.load_state_dict(params.state_dict(), assign=True)
    assert names(params) == ["weight", "bias"]


def test_assign_keeps_buffers_and_frozen_weights():
    params = TensorDictParams(
        TensorDict(mean=nn.Buffer(torch.ones(2)), frozen=nn.Parameter(torch.ones(2), False))
    )
    params.load_state_dict(params.state_dict(), assign=True)
    assert (names(params), params["frozen"].requires_grad) == (["frozen"], False)


def test_load_into_rows_writes_their_strings():
    buffer = words("abcd")
    buffer[:2].load_state_dict(words("XY", 1.0).state_dict())
    assert (buffer["x"].tolist(), buffer["s"]) == ([1, 1, 0, 0], list("XYcd"))


def test_earlier_view_sees_loaded_strings():
    buffer = words("ab")
    view = buffer[:1]
    buffer.load_state_dict(words("XY", 1.0).state_dict())
    assert (view["x"].tolist(), view["s"]) == ([1], ["X"])


@pytest.mark.parametrize("copied", [TensorDict.clone, lambda td: td * 1], ids=["clone", "mul"])
def test_reshape_copies_strings_where_it_copies_the_tensors(copied):
    td = TensorDict(x=torch.arange(4).view(2, 2), s=[["0", "1"], ["2", "3"]], batch_size=[2, 2])
    td = copied(td.transpose(0, 1))
    flat = td.reshape(-1)
    flat[:] = flat.flip(0)
    assert td["s"] == [[str(n) for n in row] for row in td["x"].tolist()]


@pytest.mark.parametrize("step", [pickle.dumps, TensorDict.share_memory_], ids=["pickle", "share"])
def test_views_of_a_long_stack_keep_their_strings(step):
    td = torch.stack([TensorDict(x=torch.zeros(600), s="a", batch_size=[600]) for _ in range(2)])
    episode = td[0]
    step(td)
    episode[0] = TensorDict(x=1.0, s="b")
    assert (td[0, 0]["x"].item(), td[0, 0]["s"]) == (1, "b")


def test_pickling_a_view_does_not_cut_it_from_its_source():
    td = TensorDict(x=torch.zeros(2), s="a", batch_size=[2])
    view = td.unsqueeze(0)
    pickle.dumps(view)
    view[0, 0] = TensorDict(x=1.0, s="b")
    assert (td["x"].tolist(), td.get("s").tolist()) == ([1, 0], ["b", "a"])


def test_view_from_before_share_memory_writes_strings_to_other_processes():
    td = words("ab")
    view = td[:1]
    td.share_memory_()
    context = multiprocessing.get_context("fork")
    here, there = context.Pipe()

    def report():
        there.recv()
        there.send((td["x"].tolist(), list(td["s"])))

    child = context.Process(target=report, daemon=True)
    child.start()
    try:
        view[0] = TensorDict(x=1.0, s="z")
    finally:
        here.send(None)
        seen = here.poll(30) and here.recv()
        child.join(30)
    assert seen == ([1, 0], ["z", "b"])


def test_consolidated_to_same_device_shares_its_string():
    td = TensorDict(x=torch.zeros(2), s="a", batch_size=[2]).consolidate()
    td.to("cpu")[0] = TensorDict(x=1.0, s="z")
    assert (td["x"].tolist(), td.get("s").tolist()) == ([1, 0], ["z", "a"])


def square(dim):
    td = TensorDict(x=torch.arange(4.0).view(2, 2), batch_size=[2, 2])
    return lazy_stack([row.clone() for row in td.unbind(dim)], dim)


def test_tree_map_refuses_stacks_along_different_dimensions():
    with pytest.raises(ValueError):
        tree_map(torch.sub, square(0), square(1))


def test_exported_program_refuses_another_stack_dimension():
    class Read(nn.Module):
        def forward(self, td):
            return td["x"] * 1

    program = torch.export.export(Read(), (square(0),)).module()
    with pytest.raises(ValueError):
        program(square(1))


@pytest.mark.parametrize("other", [NonTensorStack("a", "b"), {"y": torch.zeros(2)}], ids=["s", "n"])
def test_refused_load_of_another_batch_size_changes_nothing(other):
    td = TensorDict(x=torch.zeros(2), other=other, batch_size=[2])
    state = TensorDict(x=torch.ones(3), batch_size=[3]).state_dict()
    with pytest.raises(RuntimeError):
        td.load_state_dict(state, strict=False, assign=True)
    assert (td.batch_size, td["x"].tolist()) == ((2,), [0, 0])


def test_refused_load_of_objects_changes_nothing():
    td = words("ab").set("t", NonTensorStack("c", "d")).share_memory_()
    source = words("XY", 1.0).set("t", NonTensorStack(lambda: 0, "e"))
    with pytest.raises(RuntimeError):
        td.load_state_dict(source.state_dict())
    assert td["s"] == ["a", "b"]


def owner_of(tree):
    owner = nn.Module()
    owner.p = TensorDictParams(tree)
    return owner


def test_owner_loads_the_strings_of_its_params():
    saved, loaded = owner_of(words("XY", 1.0)), owner_of(words("ab"))
    loaded.load_state_dict(saved.state_dict())
    assert (loaded.p["x"].tolist(), loaded.p["s"]) == ([1, 1], ["X", "Y"])


def test_params_leave_out_a_buffer_that_is_not_persistent():
    owner = owner_of(TensorDict(w=torch.ones(2)))
    owner.p.register_buffer("cache", torch.zeros(1), persistent=False)
    assert list(owner.state_dict()) == ["p.w"]


def test_pickle_keeps_attributes_of_a_lazy_stack():
    stack = lazy_stack([TensorDict(x=1)])
    stack.note = "kept"
    assert pickle.loads(pickle.dumps(stack)).note == "kept"


def test_linked_list_that_grew_writes_no_other_row():
    td = words("abc")
    rows = td["s"]
    rows += ["d"]
    rows[-1] = "z"
    assert td["s"] == list("abc")


def test_update_in_place_with_ragged_and_plain_values():
    stack = lazy_stack([TensorDict(x=torch.ones(n), k=torch.zeros(())) for n in (1, 2)])
    stack.update_({"x": [torch.zeros(1), torch.zeros(2)], "k": torch.ones(2)})
    assert (stack[1]["x"].tolist(), stack["k"].tolist()) == ([0, 0], [1, 1])


def test_tree_map_leaves_no_name_on_another_dimension():
    td = TensorDict(x=torch.zeros(2, 3), batch_size=[2, 3], names=["env", "time"])
    assert tree_map(lambda leaf: leaf.T, td).names in ([None, None], ["time", "env"])


def test_tensordicts_of_a_column_refuse_a_write():
    with pytest.raises(TypeError):
        NonTensorStack("a", "b").tensordicts[0] = NonTensorData("z")


@pytest.mark.parametrize(
    "write", [lambda row: row.add_(1), lambda row: row.set_(("n", "x"), row["n", "x"] + 1)]
)
def test_vmap_refuses_a_write_that_would_miss_the_members(write):
    stack = lazy_stack([TensorDict(n={"x": torch.zeros(2)}) for _ in range(2)])
    with pytest.raises(RuntimeError, match="contiguous"):
        torch.vmap(write)(stack)
    dense = stack.contiguous()
    torch.vmap(write)(dense)
    assert dense["n", "x"].tolist() == [[1, 1], [1, 1]]


def test_one_member_is_read_written_and_replaced():
    stack = lazy_stack([TensorDict(x=torch.zeros(2)) for _ in range(3)])
    stack.set_at_("x", 1, -1)
    stack.get_at("x", 1).add_(5)
    stack.tensordicts[0] = TensorDict(x=torch.full((2,), 2.0))
    assert stack["x"].tolist() == [[2, 2], [0, 0], [1, 1]]
    with pytest.raises(RuntimeError, match="locked"):
        stack.lock_().tensordicts[0] = stack[1].clone()
