"""What a lock blocks, and who holds it."""

import weakref

import pytest
import torch

from support.robot import all_keys, is_robot, robot, same, vec
from tensordict import TensorDict, lazy_stack

BLOCKED = {
    "add_top": lambda td: td.set("new", vec()),
    "add_deep": lambda td: td.set(("arm", "gripper", "new"), vec()),
    "add_new_branch": lambda td: td.set(("leg", "pos"), vec()),
    "add_through_child": lambda td: td["arm"].set("new", vec()),
    "add_with_inplace": lambda td: td.set("new", vec(), inplace=True),
    "add_with_update_inplace": lambda td: td.update({"arm": {"new": vec()}}, inplace=True),
    "replace_setitem": lambda td: td.__setitem__("time", vec(1)),
    "replace_set": lambda td: td.set(("arm", "pos"), vec(1)),
    "replace_update": lambda td: td.update({"time": vec(1)}),
    "del": lambda td: td.__delitem__("time"),
    "del_nested": lambda td: td.__delitem__(("arm", "pos")),
    "pop": lambda td: td.pop("time"),
    "pop_with_default": lambda td: td.pop(("arm", "pos"), None),
    "rename_key_": lambda td: td.rename_key_("time", "t"),
    "select_inplace": lambda td: td.select("time", inplace=True),
    "exclude_inplace": lambda td: td.exclude("time", inplace=True),
    "exclude_nested_inplace": lambda td: td.exclude(("arm", "pos"), inplace=True),
}


IN_PLACE = {
    "set_": lambda td, key, value: td.set_(key, value),
    "update_": lambda td, key, value: td.update_({key: value}),
    "set_inplace": lambda td, key, value: td.set(key, value, inplace=True),
    "update_inplace": lambda td, key, value: td.update({key: value}, inplace=True),
}


def test_lock_and_unlock_reach_every_level():
    td = robot()
    nodes = [td, td["arm"], td["arm", "gripper"]]
    assert [n.is_locked for n in nodes] == [False] * 3
    td.lock_()
    assert [n.is_locked for n in nodes] == [True] * 3
    td.unlock_()
    assert [n.is_locked for n in nodes] == [False] * 3
    td["arm", "gripper", "new"] = vec()


def test_constructor_lock_reaches_every_level():
    td = robot(lock=True)
    assert td.is_locked and td["arm", "gripper"].is_locked


@pytest.mark.parametrize("name", BLOCKED)
def test_lock_blocks(name):
    td = robot(lock=True)
    with pytest.raises(RuntimeError):
        BLOCKED[name](td)
    is_robot(td)
    assert all_keys(td) == all_keys(robot()) and td.is_locked


def test_index_assignment_cannot_add_a_key():
    td = robot(lock=True)
    with pytest.raises(RuntimeError):
        td[0] = TensorDict({"new": torch.tensor(1.0)})
    assert "new" not in td


@pytest.mark.parametrize("name", IN_PLACE)
def test_in_place_tensor_write_is_allowed(name):
    td = robot(lock=True)
    old = td["arm", "pos"]
    IN_PLACE[name](td, ("arm", "pos"), vec(7))
    assert td["arm", "pos"] is old and td.is_locked
    same(old, vec(7))


@pytest.mark.parametrize("name", IN_PLACE)
def test_in_place_non_tensor_write_is_allowed(name):
    td = TensorDict({"a": vec(), "label": "old"}, batch_size=[3], lock=True)
    IN_PLACE[name](td, "label", "new")
    assert td["label"] == "new" and td.is_locked


def test_index_assignment_is_allowed():
    td = robot(lock=True)
    td[0] = robot()[2]
    same(td["arm", "pos"], torch.tensor([12.0, 11.0, 12.0]))


def test_index_assignment_of_non_tensor_data_is_allowed():
    td = TensorDict({"a": vec(), "label": "old"}, batch_size=[3], lock=True)
    td[0] = TensorDict({"a": torch.tensor(9.0), "label": "new"})
    assert [td[i]["label"] for i in range(3)] == ["new", "old", "old"]
    assert td.is_locked


def test_in_place_methods_are_allowed():
    td = robot(lock=True)
    old = td["arm", "pos"]
    td.add_(1)
    same(old, vec(11))
    td.zero_()
    same(old, torch.zeros(3))


def test_in_place_methods_are_allowed_beside_non_tensor_data():
    td = TensorDict({"a": vec(), "label": "kept"}, batch_size=[3], lock=True)
    td.add_(1)
    same(td["a"], vec(1))
    td.zero_()
    same(td["a"], torch.zeros(3))


def test_augmented_assignment_changes_the_tensor_then_raises():
    td = robot(lock=True)
    with pytest.raises(RuntimeError):
        td["time"] += 1
    same(td["time"], vec(1))


@pytest.mark.parametrize("key", ["arm", ("arm", "gripper")], ids=repr)
def test_a_child_cannot_be_unlocked_alone(key):
    td = robot(lock=True)
    with pytest.raises(RuntimeError):
        td[key].unlock_()
    assert td.is_locked and td[key].is_locked and td["arm", "gripper"].is_locked


def test_a_child_of_an_unlocked_parent_locks_and_unlocks_alone():
    td = robot()
    td["arm"].lock_()
    assert not td.is_locked
    td["arm"].unlock_()
    assert not td["arm"].is_locked


@pytest.mark.parametrize(
    "call",
    [
        pytest.param(lambda td: td.clone(), id="clone"),
        pytest.param(lambda td: td.select("time", ("arm", "pos")), id="select"),
        pytest.param(lambda td: td.apply(lambda x: x + 1), id="apply"),
        pytest.param(lambda td: td[0], id="index_int"),
        pytest.param(lambda td: td[1:], id="index_slice"),
        pytest.param(lambda td: td[torch.tensor([0, 2])], id="index_tensor"),
        pytest.param(lambda td: torch.stack([td, td]), id="stack"),
    ],
)
def test_result_is_unlocked(call):
    td = robot(lock=True)
    out = call(td)
    assert not out.is_locked
    out["new"] = torch.zeros(out.batch_size)
    assert td.is_locked and "new" not in td


@pytest.mark.parametrize("locked", [True, False])
@pytest.mark.parametrize(
    "call",
    [
        pytest.param(lambda td: td.view(3, 1), id="view"),
        pytest.param(lambda td: td.reshape(1, 3), id="reshape"),
        pytest.param(lambda td: td.unsqueeze(0), id="unsqueeze"),
        pytest.param(lambda td: td.to(torch.float64), id="to_dtype"),
        pytest.param(lambda td: td.to("cpu"), id="to_device"),
    ],
)
def test_result_is_locked_like_the_original(call, locked):
    assert call(robot(lock=locked)).is_locked is locked


def test_a_shared_child_is_locked_until_its_last_holder_lets_go():
    child = robot()
    first, second = (TensorDict(c=child, batch_size=[3], lock=True) for _ in range(2))
    first.unlock_()["own"] = vec()
    assert child.is_locked and child["arm"].is_locked
    second.is_locked = False
    assert not child.is_locked and not child["arm"].is_locked


def test_a_child_does_not_keep_its_locked_parent_alive():
    parent = robot(lock=True)
    child, reference = parent["arm"], weakref.ref(parent)
    del parent
    assert reference() is None
    assert not child.unlock_().is_locked


def test_a_result_does_not_keep_its_source_alive():
    td = robot()
    reference = weakref.ref(td["time"])
    td = td.to(torch.float64)
    assert reference() is None


def test_a_lazy_stack_follows_the_locks_of_its_members():
    members = [robot(lock=True), robot(lock=True)]
    stack = lazy_stack(members)
    assert stack.is_locked
    stack.unlock_()
    assert not members[0].is_locked
    stack.lock_()
    with pytest.raises(RuntimeError, match="locked graph"):
        members[0].unlock_()
