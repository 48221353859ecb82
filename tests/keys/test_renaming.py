"""Simultaneous renames: the plan, and its use on plain dicts."""

import copy
from types import MappingProxyType

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tensordict_keys import flatten_keys, plan_renames, rename_keys

TREE = {"a": 1, "b": 2, "raw": {"deep": {"p": 3}}, "two": {"x": 4, "y": 5}, "void": {}}


def changed(*removed, **added):
    return {name: entry for name, entry in TREE.items() if name not in removed} | added


@pytest.mark.parametrize(
    ("mapping", "expected"),
    [
        ({}, TREE),
        ({"a": ("a",)}, TREE),
        ({"a": "b", "b": "a"}, changed(a=2, b=1)),
        ({"a": "b", "b": "c"}, changed("a", b=1, c=2)),
        ({"a": ("a", "a")}, changed(a={"a": 1})),
        ({"a": ("void", "a")}, changed("a", void={"a": 1})),
        ({"void": "v"}, changed("void", v={})),
        ({("two", "x"): "x"}, changed(two={"y": 5}, x=4)),
        ({("raw", "deep", "p"): "p"}, changed("raw", p=3)),
        ({("raw", "deep", "p"): "raw"}, changed(raw=3)),
        ({"two": "t", "a": ("two", "x")}, changed("a", t={"x": 4, "y": 5}, two={"x": 1})),
        ({"b": "c", "a": ("b", "a")}, changed("a", b={"a": 1}, c=2)),
    ],
    ids=repr,
)
def test_every_source_is_read_before_any_destination_is_written(mapping, expected):
    tree = copy.deepcopy(TREE)
    assert rename_keys(tree, MappingProxyType(mapping)) == expected
    assert tree == TREE


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize(
    ("mapping", "cause"),
    [
        ({"a": "z", "b": ("z",)}, "'z' is a destination more than once"),
        ({"a": "z", "absent": "z"}, "'z' is a destination more than once"),
        ({"a": "y", ("a",): "z"}, "'a' is a source more than once"),
        ({("two", "x"): "z", "two": "y"}, r"source \('two', 'x'\) lies inside the source 'two'"),
        ({"a": ("z", "t"), "b": "z"}, "lies inside the destination 'z'"),
        ({"a": "b"}, "'a' to 'b': the destination is already present"),
        ({"a": "void"}, "already present"),
        ({("two", "x"): "two"}, "already present"),
        ({"a": ("b", "c", "d")}, "'b' is a leaf"),
    ],
    ids=repr,
)
def test_a_conflict_is_named(mapping, cause, strict):
    with pytest.raises(ValueError, match=cause):
        rename_keys(TREE, mapping, strict=strict)


@pytest.mark.parametrize("source", ["absent", ("two", "absent"), ("a", "absent")], ids=repr)
def test_a_missing_source_is_refused_or_skipped(source):
    with pytest.raises(KeyError, match="absent"):
        rename_keys(TREE, {source: "z"})
    assert rename_keys(TREE, {source: ("y", "z")}, strict=False) == TREE


def test_a_skipped_source_frees_nothing():
    with pytest.raises(ValueError, match="is a leaf"):
        rename_keys(TREE, {("a", "x"): "z", "b": ("a", "x")}, strict=False)


@pytest.mark.parametrize("mapping", [{(): "z"}, {"a": ()}, {"absent": 1}], ids=repr)
def test_both_sides_must_be_keys_even_when_not_strict(mapping):
    with pytest.raises(KeyError, match="Only NestedKeys"):
        rename_keys(TREE, mapping, strict=False)


def test_pairs_are_not_a_mapping():
    with pytest.raises(TypeError, match="got list"):
        rename_keys(TREE, [("a", "z")])


def test_an_emptied_level_is_free_only_if_the_plan_can_list_it():
    tree = ({("n",), ("n", "x")}.__contains__, {("n", "x")}.__contains__)
    mapping = {("n", "x"): "n"}
    assert plan_renames(mapping, *tree, children=lambda path: ["x"]) == [(("n", "x"), ("n",))]
    with pytest.raises(ValueError, match="already present"):
        plan_renames(mapping, *tree)


keys = st.sampled_from(["a", "b", "z", "raw", "two", ("two", "x"), ("raw", "deep"), ("a", "z")])


@given(st.dictionaries(keys, keys, max_size=3))
def test_a_renaming_is_refused_or_keeps_every_leaf(mapping):
    try:
        renamed = rename_keys(TREE, mapping, strict=False)
    except ValueError as error:
        assert str(error).startswith("Cannot rename")
    else:
        assert sorted(flatten_keys(renamed).values(), key=str) == [1, 2, 3, 4, 5, {}]
