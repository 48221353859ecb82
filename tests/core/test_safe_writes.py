"""A write in place checks first, and reads its source as it was."""

import numpy as np
import pytest
import torch

from support.containers import assert_holds, contents, grid
from tensordict import TensorClass, TensorDict, lazy_stack


def inference_tensor():
    with torch.inference_mode():
        return torch.zeros(2, 3)


UNWRITABLE = {
    "expanded": lambda: torch.zeros(2, 1).expand(2, 3),
    "inference": inference_tensor,
    "parameter": lambda: torch.nn.Parameter(torch.zeros(2, 3)),
    "view of a leaf": lambda: torch.zeros(4, 3, requires_grad=True)[:2],
    "unbound": lambda: (torch.zeros(2, 2, 3, requires_grad=True) * 1).unbind(0)[0],
}
WRITES = {
    "update_": lambda td, new: td.update_(new),
    "update_ with a dict": lambda td, new: td.update_(new.to_dict()),
    "row": lambda td, new: td.__setitem__(0, new[0]),
    "slice": lambda td, new: td.__setitem__(slice(1), new[:1]),
    "number": lambda td, new: td.__setitem__(0, 1.0),
    "add_": lambda td, new: td.add_(new),
    "add_ a number": lambda td, new: td.add_(1),
    "add_ by row": lambda td, new: td.add_(torch.ones(2)),
    "lerp_": lambda td, new: td.lerp_(new, 0.5),
    "exp_": lambda td, new: td.exp_(),
    "masked_fill_": lambda td, new: td.masked_fill_(torch.tensor([True, False]), 1),
    "apply_": lambda td, new: td.apply_(lambda leaf: leaf + 1),
    "stack": lambda td, new: torch.stack(new.unbind(0), out=td),
    "cat": lambda td, new: torch.cat([new[:1], new[1:]], out=td),
    "where": lambda td, new: new.where(torch.tensor([True, False]), 1, out=td),
}


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("leaf", UNWRITABLE)
def test_a_leaf_that_takes_no_write_stops_all_of_it(leaf, write):
    td = TensorDict(first=torch.zeros(2, 3), n={"last": UNWRITABLE[leaf]()}, batch_size=[2])
    new = TensorDict(first=torch.ones(2, 3), n={"last": torch.ones(2, 3)}, batch_size=[2])
    with pytest.raises(RuntimeError) as caught:
        WRITES[write](td, new)
    assert "last" in caught.value.__notes__[-1]
    assert [leaf.sum().item() for leaf in td.values(True, True)] == [0, 0]


@pytest.mark.parametrize(
    ("last", "write"),
    [
        (torch.zeros(2, dtype=torch.long), lambda td: td.lerp_(td.clone().add_(2), 0.5)),
        (torch.zeros(2, dtype=torch.long), lambda td: td.cos_()),
        (torch.zeros(2, dtype=torch.long), lambda td: td.pow_(-1)),
        (torch.zeros(2, dtype=torch.long), lambda td: td.requires_grad_()),
        (torch.zeros(2, dtype=torch.bool), lambda td: td.sub_(1)),
        (torch.zeros(2, dtype=torch.uint8), lambda td: td.fill_("n", 300)),
        (torch.zeros(2).to_sparse(), lambda td: td.add_(1)),
        (
            torch.zeros(2),
            lambda td: td.add_(td.apply(torch.ones_like).set(("n", "last"), torch.ones(2) * 1j)),
        ),
    ],
)
def test_a_leaf_of_a_kind_that_the_kernel_refuses_stops_all_of_it(last, write):
    td = TensorDict(n={"first": torch.zeros(2), "last": last.clone()})
    with pytest.raises(RuntimeError) as caught:
        write(td)
    assert "last" in caught.value.__notes__[-1]
    assert td["n", "first"].tolist() == [0, 0]
    assert not td.requires_grad


def test_a_refused_value_leaves_no_level_in_the_members_of_a_lazy_stack():
    stack = lazy_stack([TensorDict(n={"a": 1}), TensorDict()])
    with pytest.raises(RuntimeError):
        stack["n", "b"] = torch.ones(3)
    assert list(stack[1].keys()) == []


@pytest.mark.parametrize("attribute", ["data", "grad"])
def test_assigning_data_or_gradients_checks_first(attribute):
    td = TensorDict(a=torch.zeros(2), b=torch.zeros(2)).requires_grad_()
    bad = TensorDict(a=torch.ones(2), b=torch.ones(2, dtype=torch.long))
    with pytest.raises(RuntimeError):
        setattr(td, attribute, bad)
    assert (td["a"].tolist(), td["a"].grad) == ([0, 0], None)


WHOLE_WRITES = {
    "update_": lambda td, new: td.update_(new),
    "update": lambda td, new: td.update(new, inplace=True),
    "all rows": lambda td, new: td.__setitem__(slice(None), new),
    "apply_": lambda td, new: td.apply_(lambda _, leaf: leaf, new),
    "load_state_dict": lambda td, new: td.load_state_dict(new.to_dict()),
    "data": lambda td, new: setattr(td, "data", new),
}


@pytest.mark.parametrize("text", [{}, {"note": "kept"}])
@pytest.mark.parametrize("write", WHOLE_WRITES)
def test_two_leaves_can_take_each_others_values(write, text):
    td = TensorDict(a=torch.zeros(2), n={"b": torch.ones(2)}, **text, batch_size=[2])
    WHOLE_WRITES[write](td, TensorDict(a=td["n", "b"], n={"b": td["a"]}, **text, batch_size=[2]))
    assert (td["a"].tolist(), td["n", "b"].tolist()) == ([1, 1], [0, 0])


@pytest.mark.parametrize("stacked", [False, True])
@pytest.mark.parametrize("fault", ["expanded", "inference", "meta"])
def test_a_state_dict_is_loaded_whole_or_not_at_all(fault, stacked):
    last = UNWRITABLE.get(fault, lambda: torch.zeros(2, 3))()
    td = TensorDict(first=torch.zeros(2, 3), note="old", last=last, batch_size=[2])
    td = lazy_stack(td.unbind(0)) if stacked else td
    state = td.apply(lambda leaf: torch.ones(leaf.shape)).set("note", "new").state_dict()
    state["last"] = state["last"].to("meta" if fault == "meta" else "cpu")
    with pytest.raises(RuntimeError) as caught:
        td.load_state_dict(state)
    assert "last" in caught.value.__notes__[-1]
    assert (td["first"].sum(), td[0]["note"]) == (0, "old")


@pytest.mark.parametrize("write", [name for name in WHOLE_WRITES if name != "data"])
def test_no_write_is_lost_in_a_file_that_was_replaced(write, tmp_path):
    old = TensorDict(a=torch.zeros(2), batch_size=[2]).consolidate(tmp_path / "file")
    TensorDict(a=torch.zeros(2), batch_size=[2]).consolidate(tmp_path / "file")
    with pytest.raises(RuntimeError, match="was replaced"):
        WHOLE_WRITES[write](old, TensorDict(a=torch.ones(2), batch_size=[2]))


SHIFTS = {
    "rows": lambda td, again: td.__setitem__(slice(1, None), again[:-1]),
    "update_": lambda td, again: td[1:].update_(again[:-1]),
    "set_": lambda td, again: td[1:].set_("a", again["a"][:-1]),
    "set_at_": lambda td, again: td.set_at_("a", again["a"][:-1], slice(1, None)),
    "picks": lambda td, again: td.__setitem__(torch.arange(1, len(td)), again[:-1]),
    "lerp_": lambda td, again: td[1:].lerp_(again[:-1], 1.0),
}


@pytest.mark.parametrize("write", SHIFTS)
@pytest.mark.parametrize(
    ("store", "load"),
    [("memmap", "load_memmap"), ("memmap", "load"), ("consolidate", "from_consolidated")],
)
def test_a_second_mapping_of_the_file_is_read_as_it_was(store, load, write, tmp_path):
    ramp = torch.arange(5000.0)
    td = getattr(TensorDict(a=ramp, batch_size=[5000]), store)(tmp_path / "data")
    again = getattr(TensorDict, load)(tmp_path / "data")
    SHIFTS[write](td, again)
    assert torch.equal(td["a"][1:], ramp[:-1])


def test_a_block_writes_back_into_a_locked_source_whole_or_not_at_all():
    td = TensorDict(first=torch.zeros(2), last=torch.zeros(1).expand(2), batch_size=[2], lock=True)
    with pytest.raises(RuntimeError, match="expanded"), td.to(torch.float64) as wide:
        wide.add_(1)
    assert td["first"].tolist() == [0, 0]


@pytest.mark.parametrize("dim", [0, 1])
def test_large_items_are_stacked_straight_into_out(dim):
    def item(n):
        return TensorDict(x=torch.full((2, 5000), n), note=str(n), batch_size=[2])

    out = torch.stack([item(0), item(1)], dim)
    torch.stack(out.unbind(dim)[::-1], dim, out=out)
    assert (out == torch.stack([item(1), item(0)], dim)).all()
    torch.stack([item(2), item(3)], dim, out=out)
    with pytest.raises(RuntimeError, match="exclusive"):
        torch.stack([item(4), item(5).exclude("note")], dim, out=out)
    assert (out == torch.stack([item(2), item(3)], dim)).all()


def test_a_real_leaf_after_a_complex_one_stops_a_complex_operand():
    td = TensorDict(first=torch.zeros(2, dtype=torch.complex64), last=torch.zeros(2))
    for target in (td, td.consolidate()):
        with pytest.raises(RuntimeError):
            target.add_(1j)
        assert target["first"].tolist() == [0, 0]


def test_members_cannot_be_stored_inside_each_other():
    first, second = TensorDict(), TensorDict()
    for value in (lazy_stack([second, first]), [second, first]):
        with pytest.raises(ValueError, match="inside itself"):
            lazy_stack([first, second]).set("partner", value)
    assert first.is_empty()


def test_an_inference_tensor_stops_all_of_a_copy_into_a_module():
    layer = torch.nn.Linear(3, 2)
    layer.register_buffer("cache", inference_tensor())
    weights = TensorDict.from_module(layer).apply(torch.ones_like).set("cache", torch.ones(2, 3))
    before = layer.bias.clone()
    with pytest.raises(RuntimeError, match="'cache'"):
        weights.to_module(layer, inplace=True)
    assert torch.equal(layer.bias, before)


def test_leaves_that_overlap_change_each_element_once():
    frames = torch.arange(4.0)
    steps = TensorDict(obs=frames[:-1], next={"obs": frames[1:]}, batch_size=[3])
    steps.mul_(2)
    assert frames.tolist() == [0, 2, 4, 6]


def test_dividing_by_a_leaf_divides_every_leaf_by_its_old_values(make):
    td = make(TensorDict(count=[2.0, 4.0], total=[6.0, 8.0], batch_size=[2]))
    td.div_(td["count"])
    assert (td["count"].tolist(), td["total"].tolist()) == ([1, 1], [3, 2])


def test_a_scalar_that_is_a_view_of_a_leaf_is_read_once():
    td = TensorDict(a=torch.tensor([2.0, 4.0]), b=torch.tensor([6.0]))
    td.div_(td["a"][0])
    assert (td["a"].tolist(), td["b"].tolist()) == ([1, 2], [3])


@pytest.mark.parametrize("options", [None, {"inplace": True}])
def test_an_array_over_a_leaf_is_read_as_it_was(options):
    td = TensorDict(obs=torch.tensor([1.0, 2.0]), previous=torch.zeros(1))
    source = {"obs": np.zeros(2, np.float32), "previous": td["obs"].numpy()[1:]}
    td.update_(source) if options is None else td.update(source, **options)
    assert td["previous"].tolist() == [2]


def test_a_leaf_can_take_its_own_transpose():
    td = TensorDict(a=grid(4, 4)[::2, ::2])
    expected = td["a"].T.clone()
    assert td.set_("a", td["a"].T)["a"].equal(expected)


def test_an_index_that_is_a_leaf_is_read_once(make_in_memory):
    td = make_in_memory(TensorDict(order=[2, 0, 1], x=[0.0, 0.0, 0.0], batch_size=[3]))
    td[td["order"]] = TensorDict(order=[0, 0, 0], x=[1.0, 2.0, 3.0], batch_size=[3])
    assert td["x"].tolist() == [2, 3, 1]


@pytest.mark.parametrize("as_dict", [False, True])
@pytest.mark.parametrize("method", ["update", "update_atomic"])
def test_levels_can_be_swapped_by_an_update(make_open, method, as_dict):
    td = make_open(TensorDict(a={"x": [1.0]}, b={"x": [2.0]}, batch_size=[1]))
    source = {"a": td["b"], "b": td["a"]}
    getattr(td, method)(source if as_dict else TensorDict(source, [1]))
    assert (td["a", "x"].item(), td["b", "x"].item()) == (2, 1)


@pytest.mark.parametrize("other", [("a",), ("a", "n")], ids=["level", "level below"])
def test_levels_that_are_swapped_by_assignment_lose_nothing(make_open, request, other):
    before = TensorDict(a={"x": [1.0], "n": {"x": [1.0]}}, b={"x": [2.0]}, batch_size=[1])
    kind = request.node.callspec.params["make_open"]
    if kind in ("view", "sqlite"):
        pytest.skip("Its levels show each later write, so such a swap leaves one of them twice.")
    td = make_open(before.clone())
    if kind in ("zarr", "store", "lazy_store"):
        with pytest.raises(RuntimeError, match="'a'.*update"):
            td["a"], td["b"] = td["b"], td[other]
        assert_holds(td, before)
        td["a"] = td["b"]
    else:
        td["a"], td["b"] = td["b"], td[other]
        assert td["b", "x"].item() == 1
    assert td["a", "x"].item() == 2


@pytest.mark.parametrize("make_open", ["zarr", "store", "lazy_store"], indirect=True)
def test_a_swap_of_levels_from_a_listing_is_refused_too(make_open):
    before = TensorDict(a={"x": [1.0]}, b={"x": [2.0]}, batch_size=[1])
    td = make_open(before.clone())
    a, b = td.values()
    with pytest.raises(RuntimeError, match="'a'.*update"):
        td["a"], td["b"] = b, a
    assert_holds(td, before)


@pytest.mark.parametrize("make_open", ["zarr", "store", "lazy_store"], indirect=True)
@pytest.mark.parametrize(
    "new", [lambda: TensorDict(x=[3.0], batch_size=[1]), lambda: torch.ones(1)]
)
def test_a_handle_on_a_replaced_level_is_not_stored(make_open, new):
    td = make_open(TensorDict(a={"x": [1.0]}, b={"x": [2.0]}, batch_size=[1]))
    with pytest.raises((RuntimeError, KeyError), match="replaced"):
        td["a"], td["b"] = new(), td["a"]
    assert td["b", "x"].item() == 2
    td["b"] = td["a"]
    assert (td["b"] == new()).all()


@pytest.mark.parametrize("layout", [torch.jagged, torch.strided])
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "view", [lambda td: td[0], lambda td: td.unbind()[1], lambda td: td[1][None], lambda td: td[:2]]
)
@pytest.mark.parametrize(
    "write", [lambda td: td.zero_(), lambda td: td.update_(td * 2), lambda td: td.mul_(2)]
)
def test_no_view_of_a_stepped_slice_of_nested_rows_takes_half_a_write(layout, mode, view, write):
    with mode():
        rows = torch.nested.nested_tensor([torch.ones(n) for n in (1, 2, 3, 4)], layout=layout)
        td = TensorDict(dense=torch.ones(4), rows=rows, batch_size=[4])
        with pytest.raises(RuntimeError, match="no view of these rows"):
            write(view(td[::2]))
        assert td["dense"].tolist() == [1] * 4
        write(view(td[::2]).clone())


def test_a_view_inside_vmap_over_a_lazy_stack_takes_no_write():
    stack = lazy_stack([TensorDict(x=torch.ones(2), batch_size=[2]) for _ in range(3)])
    with pytest.raises(RuntimeError, match="copy of the members"):
        torch.vmap(lambda row: row[0].zero_())(stack)
    assert torch.vmap(lambda row: row)(stack).zero_()["x"].sum() == 0


def test_a_level_can_be_replaced_by_its_own_rows(make_open):
    td = make_open(TensorDict(a={"x": [1.0, 2.0]}, batch_size=[2]))
    td["a"] = td["a"][[1, 0]]
    assert td["a", "x"].tolist() == [2, 1]


def test_a_level_can_be_replaced_by_one_below_it(make_open):
    td = make_open(TensorDict(a={"x": [1.0], "n": {"x": [2.0]}}, batch_size=[1]))
    td["a"] = td["a", "n"]
    assert td["a", "x"].item() == 2


def test_a_lazy_stack_can_be_updated_with_its_rows_reversed():
    stack = lazy_stack([TensorDict(x=at, n={"y": at}) for at in range(4)])
    stack.update(stack[[3, 2, 1, 0]])
    assert stack["x"].tolist() == stack["n", "y"].tolist() == [3, 2, 1, 0]


def test_jagged_rows_can_be_written_in_another_order():
    rows = torch.nested.nested_tensor_from_jagged(torch.arange(5.0), torch.tensor([0, 2, 3, 5]))
    td = TensorDict(ids=rows, batch_size=[3])
    td[[2, 1, 0]] = td
    assert td["ids"].values().tolist() == [3, 4, 2, 0, 1]


def test_a_row_that_is_named_twice_takes_all_of_its_last_value():
    count, threads = 50_000, torch.get_num_threads()
    td = TensorDict(a=torch.zeros(2), b=torch.zeros(2, 3), batch_size=[2])
    rows = TensorDict(a=grid(count), b=grid(count)[:, None].repeat(1, 3), batch_size=[count])
    torch.set_num_threads(4)
    try:
        td[torch.arange(count) % 2] = rows
    finally:
        torch.set_num_threads(threads)
    assert_holds(td, contents(rows[-2:]))


def test_an_overlapping_write_keeps_its_gradients():
    weight = torch.tensor([2.0, 4.0], requires_grad=True)
    td = TensorDict(a=weight * 1, b=weight * 3, batch_size=[2])
    td.add_(td["a"])
    td["b"].sum().backward()
    assert weight.grad.tolist() == [4, 4]


def test_update_in_place_drops_no_strings_because_a_leaf_is_in_shared_memory():
    td = TensorDict(score=torch.ones(2).share_memory_(), batch_size=[2])
    source = TensorDict(score=torch.zeros(2), text=["a", "b"], batch_size=[2])
    with pytest.raises(KeyError, match="text"):
        td.update_(source)
    assert td["score"].tolist() == [1, 1]
    assert td.share_memory_().update_(source)["score"].tolist() == [0, 0]


def test_the_list_of_members_changes_the_stack():
    stack = lazy_stack([TensorDict(x=0), TensorDict(x=1)])
    members = stack.tensordicts
    members.append(TensorDict(x=2))
    del members[0]
    members += [TensorDict(x=3)]
    assert (stack.batch_size, stack["x"].tolist()) == ((3,), [1, 2, 3])
    with pytest.raises(RuntimeError, match="batch sizes"):
        members[0] = TensorDict(batch_size=[2])
    with pytest.raises(RuntimeError, match="locked"):
        stack.lock_().tensordicts.pop()
    assert len(members) == 3


@pytest.mark.parametrize("dtype", [torch.uint16, torch.uint64, torch.float8_e4m3fn])
@pytest.mark.parametrize("index", [[2, 0], [-1, 0], ([2, 0], ...)])
@pytest.mark.parametrize("given", [None, torch.int32])
def test_rows_are_scattered_into_dtypes_that_torch_has_no_kernel_for(dtype, index, given):
    td = TensorDict(x=torch.zeros(3), ids=torch.zeros(3, dtype=dtype), batch_size=[3])
    td[index] = {"x": torch.ones(2), "ids": torch.tensor([4, 8]).to(given or dtype)}
    assert (td["x"].tolist(), td["ids"].float().tolist()) == ([1, 0, 1], [8, 0, 4])


@pytest.mark.parametrize("rows", [slice(2), 1, [2, 0]], ids=str)
def test_a_tensor_broadcasts_to_each_leaf_on_every_container(rows, make):
    td = make(TensorDict(a=torch.zeros(3, 2), n={"b": torch.zeros(3, 2, 2)}, batch_size=[3]))
    a, b = torch.zeros(3, 2), torch.zeros(3, 2, 2)
    td[rows] = a[rows] = b[rows] = torch.tensor([7.0, 8.0])
    assert (td["a"].tolist(), td["n", "b"].tolist()) == (a.tolist(), b.tolist())


def test_tied_weights_move_once_towards_an_untied_average():
    weight = torch.ones(2)
    tied = TensorDict(encoder=weight, decoder=weight)
    tied.lerp_(TensorDict(encoder=torch.zeros(2), decoder=torch.zeros(2)), 0.5)
    assert weight.tolist() == [0.5, 0.5]


def test_a_write_to_a_dotted_key_suggests_the_nested_one():
    with pytest.raises(KeyError, match=r"Did you mean \('a', 'b'\)"):
        TensorDict(a={"b": 0.0}).update_({"a.b": 1.0})


def test_a_lazy_stack_of_tensorclasses_loads_a_state_dict():
    class Row(TensorClass):
        a: torch.Tensor

    stack = lazy_stack([Row(torch.zeros(())) for _ in range(2)])
    stack.load_state_dict(TensorDict(a=torch.ones(2), batch_size=[2]).state_dict())
    assert stack.a.tolist() == [1, 1]
