"""Between paths and flat names. No two keys are ever allowed to end up in one place."""

from __future__ import annotations

from collections.abc import Iterable

from tensordict_keys._key import KEY_SEPARATOR, KeyPath, shortest_key
from tensordict_keys._tree import find_overlap


def join_keys(paths: Iterable[KeyPath], separator: str = KEY_SEPARATOR) -> list[str]:
    """Join each path into one string.

    Args:
        paths: Flat tuples of strings.
        separator: What goes between two levels.

    Raises:
        KeyError: If two paths give the same string. The message names both.
        TypeError: If ``separator`` is not a string.

    Examples:
        >>> from tensordict_keys import join_keys
        >>> join_keys([("time",), ("arm", "pos")], "/")
        ['time', 'arm/pos']
    """
    check_separator(separator)
    joined: dict[str, KeyPath] = {}
    for path in paths:
        name = separator.join(path)
        if name in joined:
            raise KeyError(
                f"Flattening causes keys {shortest_key(joined[name])!r} and "
                f"{shortest_key(path)!r} to collide: both become {name!r}. "
                "Use another separator, or rename one of them."
            )
        joined[name] = path
    return list(joined)


def split_keys(names: Iterable[str], separator: str = KEY_SEPARATOR) -> list[KeyPath]:
    """Split each name into a path.

    Args:
        names: The flat names of leaves.
        separator: What stands between two levels.

    Raises:
        KeyError: If one name would lie inside another, as ``"a.b"`` does beside ``"a"``, or if
            a name is repeated. The message names both.
        TypeError: If ``separator`` is not a string.
        ValueError: If ``separator`` is empty.

    Examples:
        >>> from tensordict_keys import split_keys
        >>> split_keys(["time", "arm.pos"])
        [('time',), ('arm', 'pos')]
    """
    check_separator(separator, splitting=True)
    paths = [tuple(name.split(separator)) for name in names]
    overlap = find_overlap(paths)
    if overlap is not None:
        raise unflatten_collision(separator.join(overlap[0]), separator.join(overlap[1]))
    return paths


def check_separator(separator: object, *, splitting: bool = False) -> None:
    if not isinstance(separator, str):
        raise TypeError(f"The separator must be a string, got {separator!r}.")
    if splitting and not separator:
        raise ValueError("Cannot split keys at an empty separator.")


def unflatten_collision(first: str | KeyPath, second: str | KeyPath) -> KeyError:
    return KeyError(
        f"Unflattening causes keys {first!r} and {second!r} to collide: one will override the "
        "other. Use another separator, or rename one of them."
    )
