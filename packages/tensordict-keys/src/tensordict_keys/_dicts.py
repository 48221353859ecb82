"""The key operations on plain nested dicts, such as a configuration or a JSON document.

- Any ``Mapping`` is a level of the tree. Everything else, lists included, is a leaf.
- Only ``set_entry`` changes its argument. The others return new dicts that share the leaves.
- An empty level is data: it survives every operation that does not name it.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any, Final, TypeAlias

from tensordict_keys._joining import check_separator, join_keys, unflatten_collision
from tensordict_keys._key import KEY_SEPARATOR, KeyPath, NestedKey, key_path, shortest_key
from tensordict_keys._missing import missing_key_error, suggest_spelling
from tensordict_keys._patterns import KeyPattern, expand_patterns
from tensordict_keys._renaming import Source, plan_renames
from tensordict_keys._tree import KeyTree, key_tree

Level: TypeAlias = Mapping[str, Any]


class _Absent:
    def __repr__(self) -> str:
        return "<no default>"


_ABSENT: Final = _Absent()


def get_entry(data: Level, key: NestedKey, default: object = _ABSENT) -> Any:
    """Return the entry of ``data`` at ``key``.

    Args:
        data: A nested mapping.
        key: A nested key.
        default: What to return if there is no such entry.

    Raises:
        KeyError: If ``key`` is not a key, or if it is missing and there is no ``default``.

    Examples:
        >>> from tensordict_keys import get_entry
        >>> config = {"optim": {"lr": 0.1}}
        >>> get_entry(config, ("optim", "lr")), get_entry(config, ("optim", "decay"), 0.0)
        (0.1, 0.0)
    """
    path = key_path(key)
    entry: Any = data
    for depth, name in enumerate(path):
        if not isinstance(entry, Mapping) or name not in entry:
            if default is _ABSENT:
                error = _missing(entry, path, depth)
                raise suggest_spelling(error, path, lambda other: _exists(data, other))
            return default
        entry = entry[name]
    return entry


def set_entry(data: MutableMapping[str, Any], key: NestedKey, value: object) -> None:
    """Put ``value`` at ``key`` in ``data``, adding a dict for each level that is missing.

    Args:
        data: A nested mapping, changed in place.
        key: A nested key. An entry that is already there is replaced.
        value: The new entry.

    Raises:
        KeyError: If ``key`` is not a key, or if it leads through a leaf. Nothing is changed.

    Examples:
        >>> from tensordict_keys import set_entry
        >>> config = {"seed": 0}
        >>> set_entry(config, ("optim", "lr"), 0.1)
        >>> config
        {'seed': 0, 'optim': {'lr': 0.1}}
    """
    path = key_path(key)
    level: Any = data
    for depth, name in enumerate(path[:-1], start=1):
        if name not in level:
            level[name] = {}
        level = level[name]
        if not isinstance(level, Mapping):
            raise _missing(level, path, depth)
    level[path[-1]] = value


def select_keys(data: Level, *keys: NestedKey | KeyPattern, strict: bool = True) -> dict[str, Any]:
    """Return only the entries of ``data`` at ``keys``, in the order of first mention.

    Args:
        data: A nested mapping.
        *keys: Keys or patterns of the entries to keep. That of a level keeps all that is in it.
        strict: Whether a missing key, or a pattern with no match, is an error or is skipped.

    Raises:
        KeyError: If an item of ``keys`` is not a key, or if ``strict`` and it is missing.

    Examples:
        >>> from tensordict_keys import select_keys
        >>> select_keys({"seed": 0, "optim": {"lr": 0.1, "decay": 0.0}}, ("optim", "lr"))
        {'optim': {'lr': 0.1}}
    """
    chosen = expand_patterns(keys, *_explorers(data), strict=strict)
    if strict:
        for key in chosen:
            get_entry(data, key)
    return _selected(data, key_tree([key for key in chosen if _exists(data, key)]))


def exclude_keys(data: Level, *keys: NestedKey | KeyPattern) -> dict[str, Any]:
    """Return ``data`` without the entries at ``keys``. A level that this empties is kept.

    Args:
        data: A nested mapping.
        *keys: Keys or patterns of the entries to leave out. A missing one is skipped.

    Raises:
        KeyError: If an item of ``keys`` is not a key.

    Examples:
        >>> from tensordict_keys import exclude_keys
        >>> exclude_keys({"seed": 0, "db": {"user": "app", "token": "x"}}, ("db", "token"))
        {'seed': 0, 'db': {'user': 'app'}}
    """
    chosen = expand_patterns(keys, *_explorers(data), strict=False)
    return _without(data, key_tree(chosen), prune=False)


def flatten_keys(data: Level, separator: str = KEY_SEPARATOR) -> dict[str, Any]:
    """Return the leaves of ``data`` in one dict, under joined keys.

    An empty level counts as a leaf, so that :func:`unflatten_keys` brings it back.

    Args:
        data: A nested mapping with string keys.
        separator: What goes between two levels.

    Raises:
        KeyError: If a key is not a string, or if two keys give the same string.
        TypeError: If ``separator`` is not a string.

    Examples:
        >>> from tensordict_keys import flatten_keys
        >>> flatten_keys({"seed": 0, "optim": {"lr": 0.1}})
        {'seed': 0, 'optim.lr': 0.1}
    """
    leaves = dict(_leaves(data, ()))
    return dict(zip(join_keys(leaves, separator), leaves.values(), strict=True))


def unflatten_keys(data: Level, separator: str = KEY_SEPARATOR) -> dict[str, Any]:
    """Return ``data`` with each top-level key split into levels.

    A level that ``data`` already has is merged with the keys that lead into it.

    Args:
        data: A mapping with string keys.
        separator: What stands between two levels.

    Raises:
        KeyError: If a key is not a string, or if one entry would replace another.
        TypeError: If ``separator`` is not a string.
        ValueError: If ``separator`` is empty.

    Examples:
        >>> from tensordict_keys import unflatten_keys
        >>> unflatten_keys({"optim.lr": 0.1, "seed": 0, "optim": {"decay": 0.0}})
        {'optim': {'lr': 0.1, 'decay': 0.0}, 'seed': 0}
    """
    check_separator(separator, splitting=True)
    result: dict[str, Any] = {}
    origins: dict[KeyPath, KeyPath] = {}
    for old, leaf in _leaves(data, ()):
        new = (*old[0].split(separator), *old[1:])
        level = result
        for depth, name in enumerate(new, start=1):
            entry = leaf if depth == len(new) else {}
            origin = origins.setdefault(new[:depth], old)
            if name in level and not (type(level[name]) is type(entry) is dict):
                raise unflatten_collision(shortest_key(origin), shortest_key(old))
            level = level.setdefault(name, entry)
    return result


def rename_keys(
    data: Level, mapping: Mapping[Source, NestedKey | KeyPattern], *, strict: bool = True
) -> dict[str, Any]:
    """Return ``data`` with several entries moved at once, so swaps and chains are safe.

    A level that loses its last entry disappears. Moved entries come last in their level.

    Args:
        data: A nested mapping.
        mapping: The new key of each entry, by its present key. Both may be patterns.
        strict: Whether a missing source is an error. If not, it is skipped.

    Raises:
        KeyError: If either side is not a key, or if ``strict`` and a source is missing.
        ValueError: If the moves conflict, as :func:`plan_renames` defines it.

    Examples:
        >>> from tensordict_keys import rename_keys
        >>> rename_keys({"seed": 0, "sgd": {"rate": 0.1}}, {("sgd", "rate"): ("optim", "lr")})
        {'seed': 0, 'optim': {'lr': 0.1}}
    """
    is_leaf, children = _explorers(data)
    moves = plan_renames(
        mapping, lambda path: _exists(data, path), is_leaf, strict=strict, children=children
    )
    result = _without(data, key_tree([source for source, _ in moves]), prune=True)
    for source, destination in moves:
        set_entry(result, destination, copy_levels(get_entry(data, source)))
    return result


def _explorers(data: Level) -> tuple[Callable[[KeyPath], bool], Callable[[KeyPath], Any]]:
    """Return ``is_leaf`` and ``children`` for the paths that ``data`` has."""

    def at(path: KeyPath) -> Any:
        return functools.reduce(operator.getitem, path, data)

    return lambda path: not isinstance(at(path), Mapping), lambda path: at(path).keys()


def _exists(data: Level, key: NestedKey) -> bool:
    nothing = object()
    return get_entry(data, key, nothing) is not nothing


def _missing(level: object, path: KeyPath, depth: int) -> KeyError:
    if isinstance(level, Mapping):
        names = [name for name, _ in _items(level) if isinstance(name, str)]
        return missing_key_error(path[depth], names, type(level).__name__)
    holder = repr(shortest_key(path[:depth])) if depth else "the data"
    return KeyError(
        f"Cannot reach {shortest_key(path)!r}: {holder} is of type {type(level).__name__}, "
        "not a mapping."
    )


def _items(level: Level) -> Iterator[tuple[str, Any]]:
    # A tensordict iterates over its rows, and its items() give a string as a level with no keys.
    return ((name, level[name]) for name in level.keys())  # noqa: SIM118


def copy_levels(entry: Any) -> Any:
    """Return a leaf as it is, and a level as new dicts over the same leaves."""
    if isinstance(entry, Mapping):
        return {name: copy_levels(inner) for name, inner in _items(entry)}
    return entry


def _selected(level: Level, tree: KeyTree) -> dict[str, Any]:
    return {
        name: copy_levels(level[name]) if inner is None else _selected(level[name], inner)
        for name, inner in tree.items()
    }


def _without(level: Level, tree: KeyTree, *, prune: bool) -> dict[str, Any]:
    result = {}
    for name, entry in _items(level):
        inner = tree.get(name, {})
        if inner is None:
            continue
        if inner and isinstance(entry, Mapping):
            rest = _without(entry, inner, prune=prune)
            if rest or not prune:
                result[name] = rest
        else:
            result[name] = copy_levels(entry)
    return result


def _leaves(level: Level, prefix: KeyPath) -> Iterator[tuple[KeyPath, Any]]:
    for name, entry in _items(level):
        path = (*prefix, name)
        if not isinstance(name, str):
            raise KeyError(f"Only string keys can be joined or split, got {shortest_key(path)!r}.")
        if isinstance(entry, Mapping) and len(entry.keys()):
            yield from _leaves(entry, path)
        else:
            yield path, copy_levels(entry)
