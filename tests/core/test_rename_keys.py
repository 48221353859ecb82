"""Renaming several keys at once."""

import types

import pytest
import torch

import tensordict
from support.robot import all_keys, defaults, is_robot, keyword_only, leaves, robot, same, vec
from tensordict import TensorDict


def test_signature():
    keyword_only(tensordict.TensorDictBase.rename_keys, "strict")
    defaults(tensordict.TensorDictBase.rename_keys, strict=True)
    assert "t" in robot().rename_keys(mapping=types.MappingProxyType({"time": "t"}))


def test_the_original_is_not_modified():
    td = robot()
    td.rename_keys({"time": ("arm", "t"), ("arm", "gripper", "force"): "f"})
    is_robot(td)


@pytest.mark.parametrize("mapping", [{}, {"time": "t"}, {"arm": "limb"}], ids=repr)
def test_the_result_has_a_new_tree(mapping):
    td = robot()
    out = td.rename_keys(mapping)
    assert out is not td
    out[mapping.get("arm", "arm"), "gripper", "new"] = vec()
    is_robot(td)


def test_tensor_leaves_are_shared():
    td = robot()
    out = td.rename_keys({"time": "t"})
    assert out["t"] is td["time"] and out["arm", "pos"] is td["arm", "pos"]


def test_non_tensor_leaves_are_shared():
    payload = types.SimpleNamespace(n=1)
    td = TensorDict(
        {"s": tensordict.NonTensorData(payload), "n": {"k": tensordict.NonTensorData(payload)}}
    )
    out = td.rename_keys({"s": "moved"})
    assert out["moved"] is payload and out["n", "k"] is payload


def test_batch_size_device_and_names_are_kept():
    out = robot(device="cpu", names=["env"]).rename_keys({"time": ("clock", "t")})
    for node in (out, out["clock"], out["arm"]):
        assert node.batch_size == torch.Size([3])
        assert node.device == torch.device("cpu")
        assert list(node.names) == ["env"]


def test_the_result_is_not_locked():
    td = robot(lock=True)
    out = td.rename_keys({"time": "t"})
    assert not out.is_locked and not out["arm", "gripper"].is_locked
    assert td.is_locked and td["arm"].is_locked


def test_swap_across_levels():
    out = robot().rename_keys({"time": ("arm", "pos"), ("arm", "pos"): "time"})
    same(out["time"], vec(10))
    same(out["arm", "pos"], vec(0))


def test_swap_of_a_leaf_and_a_nested_tensordict():
    out = robot().rename_keys({"time": "arm", "arm": "time"})
    same(out["arm"], vec(0))
    same(out["time", "pos"], vec(10))


@pytest.mark.parametrize(
    "mapping", [{"a": "b", "b": "c"}, {"b": "c", "a": "b"}], ids=["forward", "backward"]
)
def test_chain(mapping):
    out = TensorDict({"a": vec(1), "b": vec(2)}).rename_keys(mapping)
    assert set(out.keys()) == {"b", "c"}
    same(out["b"], vec(1))
    same(out["c"], vec(2))


def test_a_key_can_be_renamed_to_itself():
    is_robot(robot().rename_keys({"time": "time"}))


def test_emptied_nested_tensordicts_are_removed_at_every_level():
    out = robot().rename_keys({("arm", "pos"): "p", ("arm", "gripper", "force"): "f"})
    assert all_keys(out) == {"time", "p", "f"}


def test_other_empty_nested_tensordicts_are_kept():
    td = TensorDict({"a": vec(), "e": {}, "n": {"x": vec(), "e": {}}})
    assert all_keys(td.rename_keys({("n", "x"): "x"})) == {"a", "e", "n", ("n", "e"), "x"}


def test_an_empty_nested_tensordict_can_be_renamed():
    assert all_keys(TensorDict({"e": {}}).rename_keys({"e": "f"})) == {"f"}


def test_a_whole_nested_tensordict_moves_to_another_level():
    out = robot().rename_keys({("arm", "gripper"): ("tools", "left")})
    assert leaves(out) == {"time", ("arm", "pos"), ("tools", "left", "force")}


@pytest.mark.parametrize(
    "source", ["nope", ("arm", "nope"), ("nope", "pos"), ("time", "x")], ids=repr
)
def test_missing_source(source):
    with pytest.raises(KeyError):
        robot().rename_keys({source: "z"})
    out = robot().rename_keys({source: ("y", "z")}, strict=False)
    assert all_keys(out) == all_keys(robot())


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize("mapping", [{(): "z"}, {"time": ()}], ids=["source", "destination"])
def test_an_empty_key_raises_key_error(mapping, strict):
    with pytest.raises(KeyError):
        robot().rename_keys(mapping, strict=strict)


@pytest.mark.parametrize(
    "mapping",
    [
        pytest.param({"time": "z", ("arm", "pos"): "z"}, id="same_destination"),
        pytest.param({"time": "z", ("arm", "pos"): ("z",)}, id="same_destination_two_spellings"),
        pytest.param({"arm": "y", ("arm", "pos"): "z"}, id="source_in_source"),
        pytest.param({("arm", "pos"): "z", "arm": "y"}, id="source_in_later_source"),
        pytest.param({"arm": "z", "time": ("z", "t")}, id="destination_in_destination"),
        pytest.param({"time": ("z", "t"), "arm": "z"}, id="destination_in_later_destination"),
        pytest.param({("arm", "pos"): "time"}, id="destination_is_a_leaf"),
        pytest.param({"time": ("arm", "gripper")}, id="destination_is_a_tensordict"),
    ],
)
def test_conflicts_raise_value_error(mapping):
    td = robot()
    with pytest.raises(ValueError):
        td.rename_keys(mapping)
    is_robot(td)


def test_a_destination_is_free_when_its_parent_is_renamed_away():
    out = robot().rename_keys({"arm": "limb", "time": ("arm", "pos")})
    same(out["arm", "pos"], vec(0))
    same(out["limb", "pos"], vec(10))


def test_a_subclass_keeps_its_type():
    class Mine(tensordict.TensorDict):
        pass

    assert type(Mine({"a": vec()}, batch_size=[3]).rename_keys({"a": "b"})) is Mine
