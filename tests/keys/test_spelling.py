"""What counts as a key, and what its spellings unravel to."""

import enum
import pickle
import typing
from collections import namedtuple

import pytest

from tensordict_keys import (
    NestedKey,
    is_key,
    key_path,
    shortest_key,
    unravel_key,
    unravel_key_list,
    unravel_key_to_tuple,
)

Pair = namedtuple("Pair", "outer inner")


class Field(enum.StrEnum):
    ARM = "arm"


KEYS = [
    ("a", ("a",)),
    ("", ("",)),
    ("a.b", ("a.b",)),
    (("a",), ("a",)),
    (((("a",),),), ("a",)),
    (("a", "b"), ("a", "b")),
    ((("a", "b"), ("c", ("d",))), ("a", "b", "c", "d")),
    (Field.ARM, ("arm",)),
    ((Field.ARM, "pos"), ("arm", "pos")),
    (Pair("a", ("b",)), ("a", "b")),
]
BAD_TUPLES = [(), ((),), ("a", ()), ("a", 1), ("a", ("b", None)), ("a", ["b"]), (slice(None),)]
OTHER_OBJECTS = [1, None, b"a", ["a"], ...]


@pytest.mark.parametrize(("key", "path"), KEYS, ids=repr)
def test_every_spelling_of_a_key_gives_its_path(key, path):
    shortest = path[0] if len(path) == 1 else path
    assert is_key(key) and isinstance(key, NestedKey)
    assert key_path(key) == unravel_key_to_tuple(key) == path
    assert type(key_path(key)) is tuple
    assert unravel_key(key) == shortest_key(path) == shortest
    assert unravel_key_list([key, "z"]) == unravel_key_list((key, "z")) == [shortest, "z"]


@pytest.mark.parametrize("obj", BAD_TUPLES + OTHER_OBJECTS, ids=repr)
def test_anything_else_is_not_a_key(obj):
    assert not is_key(obj) and not isinstance(obj, NestedKey)
    assert unravel_key_to_tuple(obj) == ()
    with pytest.raises(KeyError) as caught:
        key_path(obj)
    assert caught.value.args == (
        "Only NestedKeys are supported: a key must be a string or a non-empty, "
        f"possibly nested tuple of strings. Got key {obj!r}.",
    )
    with pytest.raises(RuntimeError, match="Sequence<NestedKey>"):
        unravel_key_list(["a", obj])


@pytest.mark.parametrize("index", BAD_TUPLES, ids=repr)
def test_unravel_key_tells_an_index_from_a_key(index):
    assert unravel_key(index) == ()


@pytest.mark.parametrize("obj", OTHER_OBJECTS, ids=repr)
def test_unravel_key_refuses_other_types(obj):
    with pytest.raises(RuntimeError, match="Sequence<NestedKey>"):
        unravel_key(obj)


def test_a_lone_string_is_not_a_list_of_keys():
    with pytest.raises(TypeError, match="list or a tuple of keys, got str"):
        unravel_key_list("ab")


def test_nested_key_serves_in_annotations_at_run_time():
    assert typing.get_args(NestedKey | list[NestedKey] | None) == (
        NestedKey,
        list[NestedKey],
        type(None),
    )
    assert isinstance(("a", "b"), NestedKey | None)
    assert not isinstance(0, NestedKey | None)
    assert pickle.loads(pickle.dumps(NestedKey)) is NestedKey


def test_nested_key_has_no_instances():
    with pytest.raises(TypeError, match="only a type"):
        NestedKey("a")
