"""The differences between nested dicts, and their union."""

from __future__ import annotations

import dataclasses
import itertools
import reprlib
from collections.abc import Callable, Mapping
from typing import Any, Literal, TypeAlias

from tensordict_keys._dicts import copy_levels
from tensordict_keys._key import KeyPath, NestedKey, shortest_key

Equal: TypeAlias = Callable[[Any, Any], bool]
Resolver: TypeAlias = Callable[[NestedKey, Any, Any], Any]

_RESOLVERS: dict[str, Resolver] = {
    "first": lambda key, earlier, later: earlier,
    "last": lambda key, earlier, later: later,
}
_BRIEF = reprlib.Repr()
_BRIEF.maxstring = _BRIEF.maxother = 60


@dataclasses.dataclass(frozen=True, repr=False)
class Diff:
    """What :func:`diff` found. It is true if anything differs, and prints one line for each key.

    Attributes:
        removed: The entries that only the old tree has, by key.
        added: Those that only the new one has.
        changed: The old and the new value of the others that differ.
    """

    removed: dict[NestedKey, Any]
    added: dict[NestedKey, Any]
    changed: dict[NestedKey, tuple[Any, Any]]

    def __len__(self) -> int:
        return len(self.removed) + len(self.added) + len(self.changed)

    def __repr__(self) -> str:
        lines = [f"- {key!r}: {_show(value)}" for key, value in self.removed.items()]
        lines += [f"+ {key!r}: {_show(value)}" for key, value in self.added.items()]
        lines += [f"~ {key!r}: {_show_both(*pair, '->')}" for key, pair in self.changed.items()]
        return "\n".join(lines) or "No differences."


class MergeConflictError(ValueError):
    """Trees to be merged have different values under one key.

    Args:
        conflicts: The earlier and the later value, by key.

    Attributes:
        conflicts: As given.
    """

    def __init__(self, conflicts: dict[NestedKey, tuple[Any, Any]]) -> None:
        super().__init__(conflicts)
        self.conflicts = conflicts

    def __str__(self) -> str:
        lines = [f"  {key!r}: {_show_both(*pair, 'and')}" for key, pair in self.conflicts.items()]
        return "\n".join([f"{len(lines)} key(s) conflict. Choose with on_conflict.", *lines])


def diff(old: Mapping[Any, Any], new: Mapping[Any, Any], *, equal: Equal | None = None) -> Diff:
    """Return the entries that differ between two nested mappings. The order of keys is ignored.

    Args:
        old: A nested mapping.
        new: Another one. A level that only one of them has counts as one entry.
        equal: Tells whether two leaves are the same. By default ``==`` does, but a NaN equals a
            NaN, a bool is no number, and arrays need the same shape, dtype and values.

    Raises:
        TypeError: If an argument is not a mapping.

    Examples:
        >>> from tensordict_keys import diff
        >>> diff({"seed": 0, "optim": {"lr": 0.1}}, {"optim": {"lr": 0.3, "decay": 0.01}})
        - 'seed': 0
        + ('optim', 'decay'): 0.01
        ~ ('optim', 'lr'): 0.1 -> 0.3
    """
    _check_mappings("diff", old, new)
    found, same = Diff({}, {}, {}), equal or _same

    def compare(before: dict[Any, Any], after: dict[Any, Any], above: KeyPath) -> None:
        for name in before | after:
            path = (*above, name)
            if name not in after:
                found.removed[shortest_key(path)] = before[name]
            elif name not in before:
                found.added[shortest_key(path)] = after[name]
            elif _is_level(before[name]) and _is_level(after[name]):
                compare(before[name], after[name], path)
            elif not _same_leaves(before[name], after[name], same):
                found.changed[shortest_key(path)] = before[name], after[name]

    compare(copy_levels(old), copy_levels(new), ())
    return found


def merge(
    *trees: Mapping[Any, Any],
    on_conflict: Literal["raise", "first", "last"] | Resolver = "raise",
    equal: Equal | None = None,
) -> dict[Any, Any]:
    """Return new dicts that hold the entries of all ``trees``, level by level.

    Args:
        *trees: Nested mappings. None is changed, and the result shares their leaves.
        on_conflict: What to do where two of them have different leaves, or a leaf and a level:
            raise, keep the ``"first"`` or the ``"last"``, or keep ``fn(key, earlier, later)``.
        equal: Tells whether two leaves are the same, as for :func:`diff`.

    Raises:
        MergeConflictError: With every key that conflicts, if ``on_conflict`` is ``"raise"``.
        TypeError: If a tree is not a mapping.
        ValueError: If ``on_conflict`` is none of its choices.

    Examples:
        >>> from tensordict_keys import merge
        >>> merge({"optim": {"lr": 0.1, "decay": 0.0}}, {"optim": {"lr": 0.3}}, on_conflict="last")
        {'optim': {'lr': 0.3, 'decay': 0.0}}
    """
    _check_mappings("merge", *trees)
    if not callable(on_conflict) and on_conflict not in ("raise", *_RESOLVERS):
        raise ValueError(
            f'on_conflict is "raise", "first", "last" or a function, got {on_conflict!r}.'
        )
    resolve = on_conflict if callable(on_conflict) else _RESOLVERS.get(on_conflict)
    conflicts: dict[NestedKey, tuple[Any, Any]] = {}

    def add(target: dict[Any, Any], level: dict[Any, Any], above: KeyPath) -> None:
        for name, entry in level.items():
            path = (*above, name)
            if name not in target:
                target[name] = entry
            elif _is_level(target[name]) and _is_level(entry):
                add(target[name], entry, path)
            elif _same_leaves(target[name], entry, equal or _same):
                continue
            elif resolve is None:
                conflicts.setdefault(shortest_key(path), (target[name], entry))
            else:
                target[name] = copy_levels(resolve(shortest_key(path), target[name], entry))

    result: dict[Any, Any] = {}
    for tree in trees:
        add(result, copy_levels(tree), ())
    if conflicts:
        raise MergeConflictError(conflicts)
    return result


def _check_mappings(title: str, *trees: object) -> None:
    for tree in trees:
        if not _is_level(tree):
            raise TypeError(f"{title}() takes mappings, got {type(tree).__name__}.")


def _is_level(entry: object) -> bool:
    return isinstance(entry, Mapping)


def _is_array(value: object) -> bool:
    return hasattr(value, "dtype") and len(getattr(value, "shape", ())) > 0


def _same_leaves(a: Any, b: Any, same: Equal) -> bool:
    return not (_is_level(a) or _is_level(b)) and bool(same(a, b))


def _same(a: Any, b: Any) -> bool:
    if a is b:
        return True
    a, b = _rows_if_ragged(a), _rows_if_ragged(b)
    if _is_array(a) or _is_array(b):
        if not (_is_array(a) and _is_array(b) and a.shape == b.shape and a.dtype == b.dtype):
            return False
        return not _unequal(a, b).any()
    if isinstance(a, (list, tuple)) and type(a) is type(b):
        return len(a) == len(b) and all(map(_same, a, b))
    if _is_level(a) and _is_level(b):
        return not diff(a, b)
    if isinstance(a, bool) != isinstance(b, bool) or not _same_dtype(a, b):
        return False
    return bool(a == b) or bool(a != a and b != b)


def _rows_if_ragged(value: Any) -> Any:
    return value.unbind() if getattr(value, "is_nested", False) is True else value


def _unequal(a: Any, b: Any) -> Any:
    return (a != b) & ((a == a) | (b == b))


def _same_dtype(a: Any, b: Any) -> bool:
    return not (hasattr(a, "dtype") and hasattr(b, "dtype")) or bool(a.dtype == b.dtype)


def _show_both(a: Any, b: Any, between: str) -> str:
    """Show two values, and what sets them apart if their short forms do not."""
    a, b, first, second = _rows_if_ragged(a), _rows_if_ragged(b), _show(a), _show(b)
    if first == second and _is_array(a):
        return f"{first}, {int(_unequal(a, b).sum())} value(s) differ"
    if first == second and isinstance(a, (str, bytes, list, tuple)):
        alike = sum(itertools.takewhile(bool, map(_same, a, b)))
        return f"{first}, which differs from position {alike}"
    return f"{first} {between} {second}"


def _show(value: Any) -> str:
    if _is_array(value := _rows_if_ragged(value)):
        return f"{value.dtype}{list(value.shape)}"
    return " ".join(_BRIEF.repr(value).splitlines())
