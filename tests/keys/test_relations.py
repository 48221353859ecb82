"""Grouping, overlapping, joining and splitting several keys."""

from itertools import permutations

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tensordict_keys import find_overlap, join_keys, key_tree, split_keys

paths = st.lists(st.sampled_from(["a", "b", "ab", ""]), min_size=1, max_size=3).map(tuple)


def test_a_tree_keeps_the_order_of_first_mention():
    tree = key_tree([("z", "b"), "a", ("z", ("a", "x")), ("m",)])
    assert tree == {"z": {"b": None, "a": {"x": None}}, "a": None, "m": None}
    assert (list(tree), list(tree["z"])) == (["z", "a", "m"], ["b", "a"])


@pytest.mark.parametrize("keys", list(permutations(["a", ("a", "b"), ("a", "b", "c")])), ids=repr)
def test_a_whole_entry_absorbs_the_keys_inside_it(keys):
    assert key_tree(keys) == {"a": None}


def test_a_tree_refuses_what_is_not_a_key():
    with pytest.raises(KeyError, match="Only NestedKeys"):
        key_tree(["a", ("a", 0)])


@given(st.lists(paths, max_size=6))
def test_an_overlap_is_found_exactly_when_there_is_one(some):
    overlaps = [(a, b) for a, b in permutations(some, 2) if b[: len(a)] == a]
    assert find_overlap(some) in (overlaps or [None])


@given(st.lists(paths, max_size=6).filter(lambda some: find_overlap(some) is None))
def test_splitting_undoes_joining(some):
    assert split_keys(join_keys(some)) == some
    assert split_keys(join_keys(iter(some), "::"), "::") == some


def test_a_join_collision_names_both_keys():
    with pytest.raises(KeyError, match=r"'a.b' and \('a', 'b'\) to collide"):
        join_keys([("a.b",), ("c",), ("a", "b")])
    assert join_keys([("a.b",), ("a", "b")], "/") == ["a.b", "a/b"]


@pytest.mark.parametrize(
    ("names", "named"),
    [
        (["a", "a.b"], "'a' and 'a.b'"),
        (["a.b.c", "a-", "a"], "'a' and 'a.b.c'"),
        (["a.b", "a.b"], "'a.b' and 'a.b'"),
    ],
)
def test_a_split_collision_names_both_keys(names, named):
    with pytest.raises(KeyError, match=named):
        split_keys(names)


@pytest.mark.parametrize("function", [join_keys, split_keys])
def test_a_separator_is_a_string(function):
    with pytest.raises(TypeError, match="separator must be a string, got None"):
        function([], None)


def test_an_empty_separator_joins_but_cannot_split():
    assert join_keys([("a", "b")], "") == ["ab"]
    with pytest.raises(ValueError, match="empty separator"):
        split_keys([], "")
