"""Reads the key arguments of a module, and the entries that they name."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

from tensordict_core import TensorCollection
from tensordict_core._node.kernels import Node
from tensordict_core._node.reading import python_value
from tensordict_keys import NestedKey, is_key, key_path, shortest_key, unravel_key

Keys: TypeAlias = NestedKey | Sequence[NestedKey]

# The output key whose value is thrown away.
DISCARD = "_"


def key_list(keys: Any, argument: str) -> list[NestedKey]:
    """Return one key, or a list of keys, as a list in their shortest forms.

    Raises:
        ValueError: If it is neither. The message names ``argument``.
    """
    if isinstance(keys, (str, tuple)) and keys:
        keys = [keys]
    if not isinstance(keys, Sequence) or not all(is_key(key) for key in keys):
        raise ValueError(f"{argument} must be of type list, str or tuples of str, got {keys!r}.")
    return shortest_keys(keys)


def shortest_keys(keys: Iterable[NestedKey]) -> list[NestedKey]:
    """Return keys in the form in which they can be compared."""
    return [unravel_key(key) for key in keys]


def with_suffix(key: NestedKey, suffix: str) -> NestedKey:
    """Return the key that lies beside ``key`` and ends in ``suffix``."""
    path = key_path(key)
    return shortest_key((*path[:-1], path[-1] + suffix))


def contains_key(outer: NestedKey, inner: NestedKey) -> bool:
    """Tell whether ``inner`` is ``outer`` or lies below it."""
    path = key_path(outer)
    return key_path(inner)[: len(path)] == path


def as_argument(entry: Any) -> Any:
    """Return an entry as a plain function takes it: Python objects without their wrapper."""
    return python_value(entry) if isinstance(entry, Node) and entry._is_objects else entry


def absent_keys(tensordict: TensorCollection, keys: Iterable[NestedKey]) -> list[NestedKey]:
    """Return those of ``keys`` that name no entry."""
    return [key for key in keys if tensordict._look_at(key_path(key)) is None]
