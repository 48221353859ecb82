"""Reading, writing, selecting and flattening plain nested dicts."""

from collections import defaultdict
from types import MappingProxyType

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tensordict_keys import (
    exclude_keys,
    flatten_keys,
    get_entry,
    rename_keys,
    select_keys,
    set_entry,
    unflatten_keys,
)

names = st.sampled_from(["a", "b", "c", ""])
entries = st.recursive(st.none() | st.integers(), lambda inner: st.dictionaries(names, inner))
trees = st.dictionaries(names, entries)


@pytest.fixture
def config():
    return {"seed": None, "optim": {"lr": 0.1, "betas": [0.9, 0.99]}, "hooks": {}}


def test_get_follows_any_spelling_through_any_mapping(config):
    assert get_entry(MappingProxyType(config), (("optim",), "lr")) == 0.1
    assert get_entry(config, "optim") is config["optim"]
    assert get_entry(config, "seed", 7) is None


@pytest.mark.parametrize("key", ["nope", ("optim", "nope"), ("optim", "betas", "0")], ids=repr)
def test_a_missing_key_gives_the_default_or_raises(config, key):
    assert get_entry(config, key, None) is None
    with pytest.raises(KeyError):
        get_entry(config, key)


def test_a_missing_key_is_explained(config):
    with pytest.raises(KeyError, match='Did you mean "betas"'):
        get_entry({"optim": {"betas": 1, 404: 2}}, ("optim", "beta"))
    with pytest.raises(KeyError, match=r"\('optim', 'lr'\) is of type float"):
        get_entry(config, ("optim", "lr", "start"))
    with pytest.raises(KeyError, match="the data is of type list"):
        get_entry([], "a")


def test_reading_adds_nothing_to_a_defaultdict():
    data = defaultdict(dict)
    assert get_entry(data, ("a", "b"), 0) == 0
    assert not data


def test_set_replaces_an_entry_and_adds_missing_levels(config):
    set_entry(config, ("optim", "lr"), 0.2)
    set_entry(config, ("data", ("train", "path")), "here")
    assert config["optim"] == {"lr": 0.2, "betas": [0.9, 0.99]}
    assert config["data"] == {"train": {"path": "here"}}


def test_set_never_turns_a_leaf_into_a_level(config):
    with pytest.raises(KeyError, match="'seed' is of type NoneType"):
        set_entry(config, ("seed", "a", "b"), 1)
    assert config["seed"] is None


def test_select_keeps_what_is_named_in_that_order(config):
    selected = select_keys(config, "hooks", ("optim", "lr"), "seed")
    assert list(selected.items()) == [("hooks", {}), ("optim", {"lr": 0.1}), ("seed", None)]
    assert select_keys(config, ("optim", "lr"), "optim") == {"optim": config["optim"]}


def test_select_skips_a_missing_key_only_when_asked(config):
    with pytest.raises(KeyError, match='"nope" not found'):
        select_keys(config, "optim", ("optim", "nope"))
    assert select_keys(config, "seed", ("optim", "nope"), strict=False) == {"seed": None}


def test_exclude_ignores_missing_keys_and_keeps_emptied_levels(config):
    keys = [("optim", "lr"), ("optim", "betas"), "hooks", "nope", ("seed", "x")]
    assert exclude_keys(config, *keys) == {"seed": None, "optim": {}}


@pytest.mark.parametrize(
    "copy_of",
    [
        lambda data: select_keys(data, *data),
        exclude_keys,
        lambda data: rename_keys(data, {"optim": "optim"}),
        unflatten_keys,
        lambda data: unflatten_keys(flatten_keys(data)),
    ],
    ids=["select", "exclude", "rename", "unflatten", "flatten"],
)
def test_a_result_has_new_levels_and_the_same_leaves(config, copy_of):
    result = copy_of(config)
    assert result == config
    assert result["optim"] is not config["optim"] and result["hooks"] is not config["hooks"]
    assert result["optim"]["betas"] is config["optim"]["betas"]


@given(trees, st.sampled_from([".", "__"]))
def test_unflatten_undoes_flatten_order_included(tree, separator):
    assert repr(unflatten_keys(flatten_keys(tree, separator), separator)) == repr(tree)


def test_unflatten_merges_into_levels_and_splits_only_the_top():
    data = {"a.b": 1, "a": {"c.d": 2}, "e.f": 3, "e": {}}
    assert unflatten_keys(data) == {"a": {"b": 1, "c.d": 2}, "e": {"f": 3}}


@pytest.mark.parametrize(
    ("function", "data", "named"),
    [
        (flatten_keys, {"a.b": 1, "a": {"b": 2}}, r"'a.b' and \('a', 'b'\)"),
        (unflatten_keys, {"a.b": 1, "a": {"b": 2}}, r"'a.b' and \('a', 'b'\)"),
        (unflatten_keys, {"a": 1, "a.b": 2}, "'a' and 'a.b'"),
        (unflatten_keys, {"a.b": {}, "a": None}, "'a.b' and 'a'"),
        (flatten_keys, {"codes": {404: "gone"}}, r"string keys .* \('codes', 404\)"),
    ],
)
def test_no_entry_is_lost_or_garbled(function, data, named):
    with pytest.raises(KeyError, match=named):
        function(data)
