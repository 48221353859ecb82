"""Reading, writing and removing entries by key."""

import types

import numpy as np
import pytest
import torch

import tensordict
from support.containers import grid
from support.robot import all_keys, is_robot, leaves, no_warning, robot, same, vec
from tensordict import TensorDict, lazy_stack

BAD_KEYS = [("a", 1), (), (1,), ("a", None), ("a", ("b", 2)), 1, None, b"a", 1.5]


def test_nested_dicts_become_tensordicts_with_the_parent_batch_size():
    td = TensorDict({"a": {"b": {"c": grid(2, 3, 4)}}}, batch_size=[2])
    for key in ("a", ("a", "b")):
        assert type(td[key]) is tensordict.TensorDict
        assert td[key].batch_size == torch.Size([2])


def test_the_spellings_of_a_nested_key_agree():
    td = robot()
    assert td["arm", "pos"] is td[("arm", "pos")] is td["arm"]["pos"]
    assert td.get(("arm", "pos")) is td["arm", "pos"]


def test_nested_write_creates_every_missing_level():
    td = TensorDict(batch_size=[3])
    td["a", "b", "c"] = vec()
    assert td["a"].batch_size == td["a", "b"].batch_size == torch.Size([3])
    same(td["a"]["b"]["c"], vec())


def test_tuple_keys_in_the_constructor_share_one_parent():
    td = TensorDict({("x", "y"): vec(), ("x", "z"): vec(1)}, batch_size=[3])
    assert list(td.keys()) == ["x"]
    assert list(td["x"].keys()) == ["y", "z"]


def test_keyword_shorthand():
    value = vec()
    td = TensorDict(obs=value, batch_size=[3])
    assert list(td.keys()) == ["obs"]
    assert td["obs"] is value


def test_constructor_argument_names_are_not_keys():
    td = TensorDict(
        source=None,
        batch_size=[3],
        device="cpu",
        names=["n"],
        non_blocking=False,
        lock=True,
        obs=vec(),
    )
    assert list(td.keys()) == ["obs"]
    assert td.device == torch.device("cpu")
    assert list(td.names) == ["n"]
    assert td.is_locked


def test_constructor_argument_names_are_keys_in_the_dict():
    names = ["source", "batch_size", "device", "names", "non_blocking", "lock"]
    td = TensorDict({name: vec() for name in names}, batch_size=[3])
    assert list(td.keys()) == names
    assert not td.is_locked


def test_nested_key_type_covers_strings_and_tuples():
    assert isinstance("a", tensordict.NestedKey)
    assert isinstance(("a", "b"), tensordict.NestedKey)
    assert not isinstance(1, tensordict.NestedKey)


def test_tuples_inside_tuples_are_flattened():
    td = robot()
    key = (("arm",), ("gripper", ("force",)))
    assert tensordict.unravel_key(key) == ("arm", "gripper", "force")
    same(td[key], vec(20))
    td[("p", ("q", "r"))] = vec()
    assert ("p", "q", "r") in leaves(td)


def test_a_tuple_of_one_string_is_the_string():
    td = TensorDict({("a",): vec()}, batch_size=[3])
    assert list(td.keys()) == ["a"]
    assert td[("a",)] is td["a"]
    assert ("a",) in td and ("a",) in td.keys()


@pytest.mark.parametrize("key", BAD_KEYS, ids=repr)
def test_get_with_any_other_key_raises_key_error(key):
    with pytest.raises(KeyError):
        robot().get(key)


@pytest.mark.parametrize("key", BAD_KEYS, ids=repr)
def test_set_with_any_other_key_raises_key_error(key):
    td = robot()
    with pytest.raises(KeyError):
        td.set(key, vec())
    assert list(td.keys()) == ["time", "arm"]


@pytest.mark.parametrize(
    "call",
    [
        pytest.param(lambda td, k: TensorDict({k: vec()}, batch_size=[3]), id="constructor"),
        pytest.param(lambda td, k: td.set_(k, vec()), id="set_"),
        pytest.param(lambda td, k: td.update({k: vec()}), id="update"),
        pytest.param(lambda td, k: td.pop(k), id="pop"),
        pytest.param(lambda td, k: td.select(k), id="select"),
        pytest.param(lambda td, k: td.rename_key_("time", k), id="rename_key_"),
    ],
)
def test_an_invalid_key_raises_key_error_in_other_methods(call):
    with pytest.raises(KeyError):
        call(robot(), ("arm", 1))


def test_a_dotted_string_is_one_plain_key():
    td = TensorDict({"a.b": vec()}, batch_size=[3])
    assert list(td.keys(include_nested=True)) == ["a.b"]
    assert ("a", "b") not in td
    assert robot().get("arm.pos") is None


def test_keys_come_in_insertion_order():
    td = TensorDict({"z": vec(), "a": vec()}, batch_size=[3])
    td["m"] = vec()
    td["z"] = vec(1)
    assert list(td.keys()) == ["z", "a", "m"]
    del td["z"]
    td["z"] = vec()
    assert list(td.keys()) == ["a", "m", "z"]


def test_children_come_before_their_parent():
    td = TensorDict({"n": {"z": {"k": vec()}, "b": vec()}, "a": vec()}, batch_size=[3])
    assert list(td.keys(include_nested=True)) == [
        ("n", "z", "k"),
        ("n", "z"),
        ("n", "b"),
        "n",
        "a",
    ]


def test_an_empty_nested_tensordict_is_not_a_leaf():
    td = TensorDict({"e": {}, "a": vec()}, batch_size=[3])
    assert list(td.keys(include_nested=True)) == ["e", "a"]
    assert list(td.keys(include_nested=True, leaves_only=True)) == ["a"]


@pytest.mark.parametrize("include_nested", [False, True])
def test_non_tensor_data_is_a_leaf(include_nested):
    td = TensorDict(
        {"a": vec(), "s": tensordict.NonTensorData("text", batch_size=[3])}, batch_size=[3]
    )
    assert list(td.keys(include_nested=include_nested, leaves_only=True)) == ["a", "s"]
    assert tensordict.default_is_leaf(td.entry_class("s"))


@pytest.mark.parametrize("include_nested", [False, True])
@pytest.mark.parametrize("leaves_only", [False, True])
@pytest.mark.parametrize("method", ["values", "items"])
def test_values_and_items_follow_keys(method, include_nested, leaves_only):
    td = robot()
    options = {"include_nested": include_nested, "leaves_only": leaves_only}
    found = list(getattr(td, method)(**options))
    if method == "items":
        assert all(td[key] is value for key, value in found)
        found = [value for _, value in found]
    order = sorted if include_nested and not leaves_only else list
    assert order(id(value) for value in found) == order(id(td[key]) for key in td.keys(**options))


def test_in_accepts_nested_keys():
    td = robot()
    assert "time" in td and ("arm", "gripper", "force") in td
    assert "nope" not in td and ("arm", "nope") not in td and ("nope", "pos") not in td


def test_keys_view_finds_a_nested_key_only_with_include_nested():
    td = robot()
    with no_warning():
        assert ("arm", "gripper", "force") not in td.keys()
        assert ("arm", "gripper", "force") in td.keys(include_nested=True)


def test_leaves_view_membership_checks_existence():
    view = robot().keys(include_nested=True, leaves_only=True)
    assert ("arm", "gripper") in view
    assert ("arm", "gripper") not in list(view)
    assert ("arm", "nope") not in view


def test_entry_class_and_default_is_leaf():
    td = robot()
    assert td.entry_class(("arm", "gripper")) is tensordict.TensorDict
    assert td.entry_class("time") is torch.Tensor
    assert not tensordict.default_is_leaf(tensordict.TensorDict)
    assert tensordict.default_is_leaf(torch.Tensor)


def test_keys_takes_an_is_leaf_function():
    keys = robot().keys(leaves_only=True, is_leaf=lambda cls: True)
    assert list(keys) == ["time", "arm"]


@pytest.mark.parametrize(
    "key",
    ["nope", ("arm", "nope"), ("nope", "pos"), ("arm", "gripper", "nope"), ("x", "y", "z")],
    ids=repr,
)
def test_reading_a_missing_key(key):
    td, default = robot(), object()
    with pytest.raises(KeyError):
        td[key]
    assert td.get(key) is None
    assert td.get(key, default) is default
    assert list(td.keys()) == ["time", "arm"]


@pytest.mark.parametrize("method", ["__setitem__", "set"])
def test_plain_write_replaces_or_adds(method):
    td, new = robot(), grid(3, 2)
    old = td["arm", "pos"]
    getattr(td, method)(("arm", "pos"), new)
    getattr(td, method)("extra", new)
    assert td["arm", "pos"] is new and td["extra"] is new
    same(old, vec(10))


def test_set_inplace_copies_into_the_existing_tensor():
    td, new = robot(), vec(5)
    old = td["arm", "pos"]
    td.set(("arm", "pos"), new, inplace=True)
    new.zero_()
    assert td["arm", "pos"] is old
    same(old, vec(5))


def test_set_inplace_adds_a_missing_key():
    td = robot()
    td.set(("leg", "pos"), vec(5), inplace=True)
    same(td["leg", "pos"], vec(5))


def test_set_underscore_copies_into_the_existing_tensor():
    td = robot()
    old = td["arm", "pos"]
    td.set_(("arm", "pos"), vec(5).double())
    assert td["arm", "pos"] is old
    same(old, vec(5))


@pytest.mark.parametrize("key", ["nope", ("arm", "nope"), ("nope", "pos")], ids=repr)
def test_set_underscore_raises_for_a_missing_key(key):
    td = robot()
    with pytest.raises(KeyError):
        td.set_(key, vec())
    assert all_keys(td) == all_keys(robot())


def test_select_shares_tensors_in_a_new_tensordict():
    td = robot()
    out = td.select(("arm", "gripper", "force"), "time")
    assert leaves(out) == {"time", ("arm", "gripper", "force")}
    assert out["arm", "gripper", "force"] is td["arm", "gripper", "force"]
    out["extra"] = vec()
    is_robot(td)


def test_exclude_shares_tensors_in_a_new_tensordict():
    td = robot()
    out = td.exclude(("arm", "pos"))
    assert leaves(out) == {"time", ("arm", "gripper", "force")}
    assert out["time"] is td["time"]
    out["extra"] = vec()
    is_robot(td)


@pytest.mark.parametrize("key", ["nope", ("arm", "nope"), ("nope", "pos")], ids=repr)
def test_select_raises_for_a_missing_key_unless_not_strict(key):
    with pytest.raises(KeyError):
        robot().select("time", key)
    assert leaves(robot().select("time", key, strict=False)) == {"time"}


def test_exclude_ignores_missing_keys():
    out = robot().exclude("nope", ("arm", "nope"), ("nope", "pos"))
    assert all_keys(out) == all_keys(robot())


def test_select_inplace_changes_and_returns_self():
    td = robot()
    assert td.select(("arm", "pos"), inplace=True) is td
    assert all_keys(td) == {"arm", ("arm", "pos")}


def test_exclude_inplace_changes_and_returns_self():
    td = robot()
    assert td.exclude("time", ("arm", "gripper"), inplace=True) is td
    assert all_keys(td) == {"arm", ("arm", "pos")}


def test_del_removes_one_entry():
    td = robot()
    del td["arm", "pos"]
    assert leaves(td) == {"time", ("arm", "gripper", "force")}


def test_pop_returns_and_removes_the_entry():
    td = robot()
    value = td["arm", "pos"]
    assert td.pop(("arm", "pos")) is value
    assert ("arm", "pos") not in td


@pytest.mark.parametrize("key", ["nope", ("arm", "nope"), ("nope", "pos")], ids=repr)
def test_pop_of_a_missing_key(key):
    td, default = robot(), object()
    with pytest.raises(KeyError):
        td.pop(key)
    assert td.pop(key, default) is default
    assert td.pop(key, None) is None


def test_rename_key_moves_between_levels_and_returns_self():
    td = robot()
    value = td["time"]
    assert td.rename_key_("time", ("clock", "now")) is td
    assert td["clock", "now"] is value and "time" not in td


def test_rename_key_replaces_an_existing_key():
    td = robot().rename_key_("time", ("arm", "pos"))
    same(td["arm", "pos"], vec(0))
    assert "time" not in td


@pytest.mark.parametrize("new", ["arm", ("arm", "pos")], ids=repr)
def test_rename_key_safe_raises_and_keeps_the_data(new):
    td = robot()
    with pytest.raises(KeyError):
        td.rename_key_("time", new, safe=True)
    is_robot(td)


@pytest.mark.parametrize("safe", [False, True])
@pytest.mark.parametrize("new", [("arm", "arm"), ("arm", "pos"), ("time", "time")], ids=repr)
def test_rename_key_into_itself_is_pop_then_set(new, safe):
    td, expected = robot(), robot()
    expected.set(new, expected.pop(new[0]))
    td.rename_key_(new[0], new, safe=safe)
    assert all_keys(td) == all_keys(expected)
    for key in leaves(expected):
        same(td[key], expected[key])


def test_flatten_keys_gives_one_level_without_copies():
    td = robot()
    flat = td.flatten_keys()
    assert list(flat.keys(include_nested=True)) == ["time", "arm.pos", "arm.gripper.force"]
    assert flat["arm.gripper.force"] is td["arm", "gripper", "force"]
    is_robot(td)


def test_unflatten_keys_reverses_it_without_copies():
    flat = robot().flatten_keys("__")
    out = flat.unflatten_keys("__")
    is_robot(out)
    assert out["arm", "pos"] is flat["arm__pos"]


def test_a_near_miss_gets_a_suggestion():
    with pytest.raises(KeyError) as caught:
        robot()["arm", "griper"]
    assert "gripper" in " ".join(caught.value.__notes__)


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (3, torch.tensor(3)),
        ((1.5, 2), torch.tensor([1.5, 2])),
        ([[1], [2]], torch.tensor([[1], [2]])),
        ([np.ones(1), np.zeros(1)], torch.tensor([[1.0], [0.0]], dtype=torch.float64)),
        (np.arange(3)[::-1], torch.tensor([2, 1, 0])),
        (np.arange(2, dtype=">i4"), torch.tensor([0, 1], dtype=torch.int32)),
        (np.float16(2), torch.tensor(2, dtype=torch.float16)),
    ],
    ids=str,
)
def test_numbers_become_tensors(value, expected):
    same(TensorDict(a=value)["a"], expected)


@pytest.mark.parametrize("value", ["text", None, 2**70, ("a", 1), range(2), np.array("a")], ids=str)
def test_other_values_are_kept_as_they_are(value):
    assert TensorDict(a=value, batch_size=[4])["a"] is value


def test_a_list_of_tensordicts_is_stacked():
    assert TensorDict(a=[TensorDict(b=1), TensorDict(b=2)], batch_size=[2])["a", "b"].tolist() == [
        1,
        2,
    ]


def test_a_key_through_a_leaf_is_refused():
    td = robot()
    for action in (
        lambda: td["time", "x"],
        lambda: td.set(("time", "x"), vec()),
        lambda: td.select(("time", "x"), inplace=True),
    ):
        with pytest.raises(KeyError, match="'time' is a leaf"):
            action()
    is_robot(td)


def test_a_container_cannot_hold_itself():
    td = robot()
    loop = {}
    loop["again"] = loop
    actions = [
        lambda: td.set("me", td),
        lambda: td["arm"].set("root", td),
        lambda: td.update({"new": {"deeper": td}}),
        lambda: td.set("stack", lazy_stack([td], 1)),
        lambda: td.set("loop", loop),
        lambda: td.set("loop", types.MappingProxyType(loop)),
    ]
    for action in actions:
        with pytest.raises(ValueError, match="itself"):
            action()
    is_robot(td)


@pytest.mark.parametrize(
    "arguments", [([("a", 1)],), ({"a": 1}, "x"), ({}, [2], None, ["a", "b"])], ids=str
)
def test_the_constructor_refuses_bad_arguments(arguments):
    with pytest.raises(ValueError):
        TensorDict(*arguments)


def test_a_failing_leaf_is_named_with_its_shape():
    td = TensorDict(
        {"a": {"b": {"count": torch.ones(2, dtype=torch.long)}}, "x": torch.ones(2)}, [2]
    )
    for action in (
        lambda: td.lerp_(td.clone(), 0.5),
        lambda: td.apply(torch.mean),
        lambda: td.requires_grad_(),
    ):
        with pytest.raises(RuntimeError) as caught:
            action()
        assert caught.value.__notes__ == [caught.value.__notes__[0]]
        assert "('a', 'b', 'count'): torch.int64 of shape [2]" in caught.value.__notes__[0]


def test_split_keys_deals_out_entries():
    td = robot()
    first, second, third, rest = td.split_keys(
        ["time"], {("arm", "pos"): "p"}, lambda key, leaf: key[-1] == "force"
    )
    assert (leaves(first), leaves(second), leaves(third)) == (
        {"time"},
        {"p"},
        {("arm", "gripper", "force")},
    )
    assert not all_keys(rest)
    is_robot(td)
    taken, rest = td.split_keys(
        ["time", "absent"], strict=False, default=vec(), inplace=True, reproduce_struct=True
    )
    assert rest is td
    assert all_keys(taken) == {"time", "absent", "arm", ("arm", "gripper")}
    assert "time" not in td


def test_separates_takes_entries_out():
    td = robot()
    with pytest.raises(KeyError):
        td.separates("time", "absent")
    taken = td.separates(("arm", "gripper", "force"), "absent", strict=False)
    assert taken["absent"] is None
    assert all_keys(td) == {"time", "arm", ("arm", "pos")}


def test_small_dictionary_methods():
    td = robot().set_non_tensor("sizes", [1, 2]).create_nested(("a", "b"))
    assert td.get_non_tensor("sizes") == [1, 2]
    assert td.get_non_tensor("absent", 5) == 5
    assert td.is_non_tensor("sizes")
    assert [key for key, _ in td.non_tensor_items()] == ["sizes"]
    assert "sizes" not in td.filter_non_tensor_data()
    assert td.filter_empty_().popitem()[0] == "sizes"
    assert td.replace(time=vec(1))["time"][0] == 1
    is_robot(td)
    with pytest.raises(KeyError):
        TensorDict().popitem()
    with pytest.raises(RuntimeError, match="boolean"):
        bool(td)


def test_unflatten_keys_leads_into_levels_that_exist():
    td = TensorDict({"a.b": 1, "a": {"c": 2}})
    assert leaves(td.unflatten_keys(inplace=True)) == {("a", "b"), ("a", "c")}
    with pytest.raises(KeyError):
        TensorDict({"a.b": 1, "a": {"b": 2}}).unflatten_keys()


def test_a_structured_array_becomes_a_level():
    records = np.array([(1, 2.0), (3, 4.0)], dtype=[("id", "i8"), ("mass", "f4")])
    assert TensorDict(a=records, batch_size=[2])[1]["a", "id"] == 3


def test_a_missing_dotted_name_suggests_the_nested_key():
    td = TensorDict({"arm": {"pos": torch.ones(2)}}, [2])
    for use in (td.__getitem__, td.select, td.pop, td.del_, td.to_lazystack().__getitem__):
        with pytest.raises(KeyError, match=r"Did you mean \('arm', 'pos'\)"):
            use("arm.pos")
