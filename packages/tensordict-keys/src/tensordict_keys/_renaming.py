"""The checks behind renaming several keys at once. Planning reads a tree and never changes it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import TypeVar

from tensordict_keys._key import KeyPath, NestedKey, key_path, shortest_key
from tensordict_keys._missing import suggest_spelling
from tensordict_keys._patterns import KeyPattern, Outline, pattern_moves
from tensordict_keys._tree import find_overlap

# A Mapping is invariant in its keys: without this, a dict[str, str] would not be accepted.
Source = TypeVar("Source", bound=NestedKey | KeyPattern)


def plan_renames(
    mapping: Mapping[Source, NestedKey | KeyPattern],
    exists: Callable[[KeyPath], bool],
    is_leaf: Callable[[KeyPath], bool],
    *,
    strict: bool = True,
    children: Callable[[KeyPath], Iterable[str]] | None = None,
) -> list[tuple[KeyPath, KeyPath]]:
    """Check a simultaneous renaming against a tree, and return its moves.

    To carry the plan out, take every source out of the tree, then put each at its destination.
    Swaps and chains need no special care in that order.

    Args:
        mapping: The new key of each entry, by its present key. Both may be patterns.
        exists: Tells whether the tree has an entry at a path. A path through a leaf has none.
        is_leaf: Tells whether the entry at a path is a leaf. Only asked about existing paths.
        strict: Whether a missing source is an error. If not, its move is left out.
        children: Lists the names in the level at a path. With it, a level that the moves leave
            empty is a free destination. Without it, any level that is not moved whole is taken.
            Patterns need it, and also ask about the root, ``()``.

    Returns:
        The ``(source, destination)`` paths, in the order of ``mapping``.

    Raises:
        KeyError: If either side is not a key, or if ``strict`` and a source is missing.
        TypeError: If ``mapping`` is not a mapping.
        ValueError: If two sources or two destinations are equal or one inside the other, or if a
            destination is taken by, or lies under a leaf of, what stays in place.

    Examples:
        >>> from tensordict_keys import plan_renames
        >>> leaves = {("a",), ("b",)}
        >>> plan_renames({"a": "b", "b": ("old", "b")}, leaves.__contains__, leaves.__contains__)
        [(('a',), ('b',)), (('b',), ('old', 'b'))]
    """
    if type(mapping) is not dict and not hasattr(mapping, "values"):
        raise TypeError(f"Expected a mapping from old to new keys, got {type(mapping).__name__}.")
    sources, destinations = [], []
    tree = None
    for old, new in mapping.items():
        if not (isinstance(old, KeyPattern) or isinstance(new, KeyPattern)):
            sources.append(key_path(old))
            destinations.append(key_path(new))
            continue
        if children is None:
            raise TypeError("Patterns need `children`, to find the keys that they match.")
        tree = tree or Outline(is_leaf, children)
        for source, destination in pattern_moves(old, new, tree, strict):
            sources.append(source)
            destinations.append(destination)
    if len(sources) > 1:
        _check_apart(sources, destinations, "source")
        _check_apart(destinations, sources, "destination")
    moves = []
    vacated = set()
    for position, source in enumerate(sources):
        if exists(source):
            moves.append((source, destinations[position]))
            vacated.add(source)
        elif strict:
            error = KeyError(
                f'key "{shortest_key(source)}" not found, so it cannot be renamed. '
                "Pass strict=False to skip missing keys."
            )
            raise suggest_spelling(error, source, exists)
    for source, destination in moves:
        obstacle = _obstacle(destination, vacated, exists, is_leaf)
        if obstacle and not _is_emptied(obstacle, vacated, is_leaf, children):
            raise _taken(source, destination, obstacle)
    return moves


def _check_apart(paths: list[KeyPath], partners: list[KeyPath], role: str) -> None:
    overlap = find_overlap(paths)
    if overlap is None:
        return
    outer, inner = shortest_key(overlap[0]), shortest_key(overlap[1])
    if outer == inner:
        both = [shortest_key(other) for path, other in zip(paths, partners) if path == overlap[0]]
        raise ValueError(
            f"Cannot rename: {outer!r} is a {role} more than once, for {both[0]!r} and {both[1]!r}."
        )
    raise ValueError(f"Cannot rename: the {role} {inner!r} lies inside the {role} {outer!r}.")


def _obstacle(
    destination: KeyPath,
    vacated: set[KeyPath],
    exists: Callable[[KeyPath], bool],
    is_leaf: Callable[[KeyPath], bool],
) -> KeyPath:
    """Return the path of the unmoved entry at ``destination`` or leaf above it, else ``()``."""
    for depth in range(1, len(destination) + 1):
        prefix = destination[:depth]
        if prefix in vacated or not exists(prefix):
            return ()
        if is_leaf(prefix):
            return prefix
    return destination


def _is_emptied(
    path: KeyPath,
    vacated: set[KeyPath],
    is_leaf: Callable[[KeyPath], bool],
    children: Callable[[KeyPath], Iterable[str]] | None,
) -> bool:
    if path in vacated:
        return True
    if children is None or is_leaf(path):
        return False
    gone = [_is_emptied((*path, name), vacated, is_leaf, children) for name in children(path)]
    return len(gone) > 0 and all(gone)


def _taken(source: KeyPath, destination: KeyPath, obstacle: KeyPath) -> ValueError:
    cause = (
        "the destination is already present"
        if obstacle == destination
        else f"{shortest_key(obstacle)!r} is a leaf"
    )
    return ValueError(
        f"Cannot rename {shortest_key(source)!r} to {shortest_key(destination)!r}: "
        f"{cause} and is not renamed away."
    )
