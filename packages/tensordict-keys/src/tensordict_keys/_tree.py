"""How several keys relate: which of them share a level, and which lies inside another."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TypeAlias

from tensordict_keys._key import KeyPath, NestedKey, key_path

KeyTree: TypeAlias = dict[str, "KeyTree | None"]


def key_tree(keys: Iterable[NestedKey]) -> KeyTree:
    """Group ``keys`` by level, in the order of first mention.

    Args:
        keys: Nested keys, in any spelling.

    Returns:
        A dict from each top-level name to the tree of the keys inside it, or to ``None`` where
        the whole entry is named. A whole entry absorbs the keys inside it.

    Raises:
        KeyError: If an item is not a key.

    Examples:
        >>> from tensordict_keys import key_tree
        >>> key_tree([("arm", "pos"), "time", ("arm", "vel"), ("time", "zone")])
        {'arm': {'pos': None, 'vel': None}, 'time': None}
    """
    tree: KeyTree = {}
    for key in keys:
        if type(key) is str:
            tree[key] = None
            continue
        if type(key) is tuple and len(key) == 2:
            # The commonest nested key, for which the loop below would take twice as long.
            outer, name = key
            if type(outer) is str and type(name) is str and outer not in tree:
                tree[outer] = {name: None}
                continue
        path = key_path(key)
        level = tree
        for name in path[:-1]:
            inner = level.setdefault(name, {})
            if inner is None:
                break
            level = inner
        else:
            level[path[-1]] = None
    return tree


def find_overlap(paths: Sequence[KeyPath]) -> tuple[KeyPath, KeyPath] | None:
    """Find two paths that cannot both name a leaf of one tree.

    Args:
        paths: Flat tuples of strings.

    Returns:
        ``(outer, inner)``, where ``inner`` repeats ``outer`` or lies inside it. ``None`` if there
        is no such pair.

    Examples:
        >>> from tensordict_keys import find_overlap
        >>> find_overlap([("arm", "pos"), ("time",), ("arm",)])
        (('arm',), ('arm', 'pos'))
    """
    # In sorted order, whatever lies inside a path comes straight after it.
    previous: KeyPath = ()
    for path in sorted(paths):
        if previous and path[0] == previous[0] and path[: len(previous)] == previous:
            return previous, path
        previous = path
    return None
