"""Writing many entries at once."""

import inspect
import types

import pytest
import torch

import tensordict
from support.containers import grid
from support.robot import (
    ROBOT,
    any_warning_allowed,
    defaults,
    is_robot,
    keyword_only,
    leaves,
    no_warning,
    robot,
    same,
    storage,
    vec,
)
from tensordict import TensorDict


def test_signature():
    update = tensordict.TensorDictBase.update
    assert list(inspect.signature(update).parameters)[1:4] == [
        "input_dict_or_td",
        "clone",
        "inplace",
    ]
    keyword_only(
        update, "non_blocking", "keys_to_update", "is_leaf", "update_batch_size", "ignore_lock"
    )
    defaults(
        update,
        input_dict_or_td=None,
        clone=False,
        inplace=False,
        non_blocking=False,
        keys_to_update=None,
        is_leaf=None,
        update_batch_size=False,
        ignore_lock=False,
    )


@pytest.mark.parametrize("wrap", ["dict", "tensordict", "mapping"])
def test_writes_by_reference_and_returns_self(wrap):
    td, new = robot(), vec(5)
    old, source = td["time"], {"time": new}
    if wrap == "tensordict":
        source = TensorDict(source, batch_size=[3])
    elif wrap == "mapping":
        source = types.MappingProxyType(source)
    assert td.update(source) is td
    assert td["time"] is new
    same(old, vec(0))


@pytest.mark.parametrize("as_td", [False, True])
def test_nested_tensordicts_are_merged_at_every_depth(as_td):
    td = robot()
    gripper, source = td["arm", "gripper"], {"arm": {"gripper": {"gap": vec(1)}}}
    td.update(TensorDict(source, batch_size=[3]) if as_td else source)
    assert leaves(td) == {*ROBOT, ("arm", "gripper", "gap")}
    assert td["arm", "gripper"] is gripper


def test_a_dict_can_have_tuple_keys():
    td = robot().update({("arm", "vel"): vec(1), ("leg", "pos"): vec(2)})
    assert leaves(td) == {*ROBOT, ("arm", "vel"), ("leg", "pos")}


def test_new_keys_go_last_and_old_keys_keep_their_place():
    td = robot().update({"z": vec(), "time": vec(), "b": vec()})
    assert list(td.keys()) == ["time", "arm", "z", "b"]


def test_none_writes_only_the_keywords():
    td = robot()
    assert td.update() is td and td.update(None) is td
    is_robot(td)
    same(td.update(None, extra=vec(4))["extra"], vec(4))


@pytest.mark.parametrize("as_td", [False, True])
def test_a_keyword_wins_over_the_input_and_leaves_it_alone(as_td):
    source = {"a": vec(1), "b": vec(2)}
    source = TensorDict(source, batch_size=[3]) if as_td else source
    td = TensorDict(batch_size=[3]).update(source, a=vec(9))
    same(td["a"], vec(9))
    same(td["b"], vec(2))
    same(source["a"], vec(1))


def test_keys_named_like_arguments_go_in_the_dict():
    td = TensorDict(batch_size=[3]).update(
        {"clone": vec(), "inplace": vec()}, clone=False, inplace=False
    )
    assert list(td.keys()) == ["clone", "inplace"]


@pytest.mark.parametrize("as_td", [False, True])
@pytest.mark.parametrize("key", ["time", ("arm", "pos"), ("leg", "pos")], ids=repr)
def test_clone_copies_the_tensors(key, as_td):
    value = vec(5)
    source = {key: value} if isinstance(key, str) else {key[0]: {key[1]: value}}
    td = robot().update(TensorDict(source, batch_size=[3]) if as_td else source, clone=True)
    value.zero_()
    same(td[key], vec(5))


def test_clone_applies_to_keywords():
    value = vec(5)
    assert storage(robot().update(clone=True, extra=value)["extra"]) != storage(value)


@pytest.mark.parametrize("as_td", [False, True])
def test_inplace_keeps_the_storage_and_adds_new_keys(as_td):
    td, source = robot(), {"arm": {"pos": vec(5), "vel": vec(6)}}
    old = td["arm", "pos"]
    td.update(TensorDict(source, batch_size=[3]) if as_td else source, inplace=True)
    assert storage(td["arm", "pos"]) == storage(old)
    same(old, vec(5))
    same(td["arm", "vel"], vec(6))


def test_update_underscore_copies_into_existing_tensors():
    td = robot()
    old = td["arm", "pos"]
    td.update_({"arm": {"pos": vec(5)}})
    same(old, vec(5))


@pytest.mark.parametrize(
    "source",
    [
        pytest.param({"nope": vec()}, id="only_missing"),
        pytest.param({"time": vec(), "nope": vec()}, id="existing_and_missing"),
        pytest.param({"arm": {"pos": vec(), "nope": vec()}}, id="nested_existing_and_missing"),
    ],
)
@pytest.mark.parametrize("as_td", [False, True])
def test_update_underscore_raises_for_a_missing_key(source, as_td):
    with pytest.raises(KeyError):
        robot().update_(TensorDict(source, batch_size=[3]) if as_td else source)


def test_non_blocking_gives_the_same_values():
    same(robot(device="cpu").update({"time": vec(5)}, non_blocking=True)["time"], vec(5))


@pytest.mark.parametrize("as_td", [False, True])
def test_keys_to_update_limits_what_is_written(as_td):
    source = {"time": vec(5), "a": vec(6), "b": vec(7), "arm": {"pos": vec(8), "vel": vec(9)}}
    source = TensorDict(source, batch_size=[3]) if as_td else source
    td = robot().update(source, keys_to_update=["a", ("arm", "pos")])
    assert leaves(td) == {*ROBOT, "a"}
    same(td["time"], vec(0))
    same(td["arm", "pos"], vec(8))


def test_keys_to_update_can_name_a_whole_nested_tensordict():
    source = TensorDict({"time": vec(5), "arm": {"pos": vec(8), "vel": vec(9)}}, batch_size=[3])
    td = robot().update(source, keys_to_update=["arm"])
    same(td["time"], vec(0))
    same(td["arm", "pos"], vec(8))
    same(td["arm", "vel"], vec(9))


def test_keys_to_update_limits_a_branch_that_is_new():
    source = TensorDict({"leg": {"pos": vec(), "vel": vec()}}, batch_size=[3])
    assert leaves(robot().update(source, keys_to_update=[("leg", "pos")])) == {
        *ROBOT,
        ("leg", "pos"),
    }


def test_empty_keys_to_update_writes_nothing():
    is_robot(robot().update({"time": vec(5), "a": vec()}, keys_to_update=[]))


def test_is_leaf_writes_a_nested_tensordict_whole():
    source = TensorDict({"arm": {"vel": vec()}}, batch_size=[3])
    assert leaves(robot().update(source, is_leaf=lambda cls: True)) == {"time", ("arm", "vel")}


def test_default_is_leaf_of_update_writes_non_tensor_data_whole():
    assert tensordict.is_leaf_nontensor(tensordict.NonTensorData)
    assert tensordict.is_leaf_nontensor(torch.Tensor)
    assert not tensordict.is_leaf_nontensor(tensordict.TensorDict)
    td = TensorDict({"label": "old"})
    old = td.get("label")
    td.update(TensorDict({"label": "new"}))
    assert td["label"] == "new" and old.data == "old"


@pytest.mark.parametrize("as_td", [False, True])
def test_batch_size_mismatch_raises(as_td):
    source = {"time": vec(n=4)}
    with pytest.raises(RuntimeError):
        robot().update(TensorDict(source, batch_size=[4]) if as_td else source)


def test_entries_before_a_failing_one_are_written():
    td = TensorDict(batch_size=[3])
    with pytest.raises(RuntimeError):
        td.update({"first": vec(), "bad": vec(n=4), "last": vec()})
    assert list(td.keys()) == ["first"]


@pytest.mark.parametrize("key", ["time", "new", ("arm", "pos"), ("arm", "new")], ids=repr)
def test_locked_add_or_replace_raises(key):
    with pytest.raises(RuntimeError):
        robot(lock=True).update({key: vec(5)})


def test_locked_update_that_adds_and_replaces_nothing_does_not_raise():
    is_robot(robot(lock=True).update({}))


def test_update_batch_size_takes_the_batch_size_of_the_input():
    td = TensorDict({"a": vec(), "n": {"b": vec()}}, batch_size=[3])
    source = TensorDict({"a": vec(n=5), "n": {"b": vec(1, n=5)}, "c": vec(n=5)}, batch_size=[5])
    with no_warning():
        assert td.update(source, update_batch_size=True) is td
    assert td.batch_size == td["n"].batch_size == torch.Size([5])
    assert leaves(td) == leaves(source)
    same(td["n", "b"], vec(1, n=5))


@pytest.mark.parametrize(
    "options", [{"inplace": True}, {"keys_to_update": ["a"]}], ids=["inplace", "keys"]
)
def test_update_batch_size_refuses_other_options(options):
    td = TensorDict({"a": vec()}, batch_size=[3])
    with pytest.raises((RuntimeError, ValueError)):
        td.update(TensorDict({"a": vec(n=5)}, batch_size=[5]), update_batch_size=True, **options)


def test_update_batch_size_needs_every_key_in_the_input():
    td = TensorDict({"a": vec(), "b": vec()}, batch_size=[3])
    with pytest.raises((RuntimeError, ValueError, KeyError)):
        td.update(TensorDict({"a": vec(n=5)}, batch_size=[5]), update_batch_size=True)


@pytest.mark.parametrize("mine, theirs", [([], [2]), ([2], [2, 3])])
def test_update_batch_size_keeps_a_prefix_with_a_future_warning(mine, theirs):
    td = TensorDict({"a": torch.zeros(2, 3)}, batch_size=mine)
    with pytest.warns(FutureWarning):
        td.update(TensorDict({"a": grid(2, 3)}, batch_size=theirs), update_batch_size=True)
    assert td.batch_size == torch.Size(mine)
    same(td["a"], grid(2, 3))


def test_update_batch_size_keeps_a_longer_batch_size():
    td = TensorDict({"a": torch.zeros(2, 3)}, batch_size=[2, 3])
    with no_warning():
        td.update(TensorDict({"a": grid(2, 3)}, batch_size=[2]), update_batch_size=True)
    assert td.batch_size == torch.Size([2, 3])
    same(td["a"], grid(2, 3))


def test_ignore_lock_true_warns_and_false_does_not():
    with pytest.warns((DeprecationWarning, FutureWarning)):
        robot().update({"time": vec()}, ignore_lock=True)
    with no_warning():
        robot().update({"time": vec()}, ignore_lock=False)


@pytest.mark.parametrize("key", ["time", "new"])
def test_ignore_lock_does_not_lift_the_lock(key):
    td = robot(lock=True)
    with any_warning_allowed(), pytest.raises(RuntimeError):
        td.update({key: vec(5)}, ignore_lock=True)
    is_robot(td)


def test_update_inside_an_unlock_block():
    td = robot(lock=True)
    with td.unlock_():
        td.update({"time": vec(5), "new": vec()})
    assert td.is_locked and "new" in td


def test_update_atomic_restores_identities_order_and_objects():
    td = robot().set("label", ["a", "b", "c"]).set("wide", vec()[:, None].expand(3, 2))
    before, order = td["time"], list(td.keys(True))
    with pytest.raises(RuntimeError):
        td.update_atomic({"label": "z", "time": vec(5), "wide": grid(3, 2)}, inplace=True)
    assert td["time"] is before
    assert list(td.keys(True)) == order
    assert td["label"] == ["a", "b", "c"]
    same(before, vec())


def test_update_atomic_restores_the_batch_size():
    td = TensorDict({"a": vec(), "n": TensorDict(b=vec(), batch_size=[3]).lock_()}, [3])
    with pytest.raises(RuntimeError, match="locked"):
        td.update_atomic(
            TensorDict({"a": vec(n=5), "n": {"b": vec(n=5)}}, [5]), update_batch_size=True
        )
    assert td.batch_size == td["a"].shape == (3,)


def test_a_value_with_fewer_features_is_broadcast_within_each_row():
    td = TensorDict(a=torch.zeros(3, 3), batch_size=[3])
    assert td.update_({"a": vec()})["a"].tolist() == [[0] * 3, [1] * 3, [2] * 3]


def test_update_underscore_can_clone_values_that_alias_the_target():
    td = TensorDict(a=vec(0), b=vec(5))
    td.update_({"a": td["b"], "b": td["a"]}, clone=True)
    assert (td["a"][0], td["b"][0]) == (5, 0)


def test_something_other_than_a_mapping_is_refused():
    with pytest.raises(TypeError, match="list"):
        robot().update([1])


@pytest.mark.parametrize("count", [2, 20])
@pytest.mark.parametrize("row", [None, 1])
def test_copies_in_place_are_differentiable_with_any_number_of_leaves(count, row):
    def ones():
        return TensorDict({f"k{at}": torch.ones(2) for at in range(count)}, [2])

    def write(target, source):
        if row is None:
            target.update_(source)
        else:
            target[row] = source[row]

    read, overwritten = torch.ones(2, requires_grad=True), torch.ones(2, requires_grad=True)
    first, second = ones(), ones().set("k1", overwritten * 3)
    write(first, ones().set("k1", read * 2))
    write(second, ones())
    (first["k1"].sum() + second["k1"].sum()).backward()
    assert read.grad.tolist() == ([2, 2] if row is None else [0, 2])
    assert overwritten.grad.tolist() == ([0, 0] if row is None else [3, 0])
    assert not first["k0"].requires_grad and not second["k0"].requires_grad


def test_a_value_meets_the_first_dimensions_of_a_level_that_has_more():
    td = TensorDict(n=TensorDict(x=torch.zeros(2, 2), batch_size=[2, 2]), batch_size=[2])
    td.update_({"n": {"x": torch.tensor([1.0, 2.0])}})
    assert td["n", "x"].tolist() == [[1, 1], [2, 2]]
