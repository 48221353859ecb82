"""Prepares the input of an update, which may be a tensordict or a nested mapping."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from typing import Any, cast

import torch
from torch import Tensor

from tensordict_core._node.kernels import Node, is_branch
from tensordict_core._node.protocol import Entry
from tensordict_keys import KeyPath, KeyTree, NestedKey, key_path, key_tree


def with_keywords(source: Any, keywords: dict[str, Any]) -> Any:
    if source is None:
        return keywords
    if not isinstance(source, (Node, dict, Mapping)):
        raise _not_an_input(source)
    if not keywords:
        return source
    if not isinstance(source, Node):
        return {**source, **keywords}
    merged = source._unwrapped()._copy()
    try:
        merged.update(keywords)
    except RuntimeError:
        # A keyword has to fit the container that is updated, not the input.
        return {**cast(Any, source)._dense_entries(), **keywords}
    return merged


def as_input(source: Any) -> Any:
    """Return ``source``, which must be a container or a mapping."""
    if not isinstance(source, (Node, dict, Mapping)):
        raise _not_an_input(source)
    return source


def _not_an_input(source: object) -> TypeError:
    return TypeError(f"Expected a tensordict or a mapping, got {type(source).__name__}.")


def chosen_keys(keys: Sequence[NestedKey]) -> KeyTree:
    """Group ``keys_to_update`` by level. A bare string would be read letter by letter."""
    if isinstance(keys, str):
        raise TypeError(f"keys_to_update takes a list of keys, such as [{keys!r}].")
    return key_tree(keys)


def keys_of(source: Any) -> KeyTree:
    """Return the keys that an update with ``source`` may write."""
    paths: list[KeyPath] = []
    _add_paths(source, (), paths)
    return key_tree(paths)


def _add_paths(source: Any, prefix: KeyPath, paths: list[KeyPath]) -> None:
    tables = (
        [one._outline() for one in source._keyed_levels()] if isinstance(source, Node) else [source]
    )
    for key, value in [item for table in tables for item in table.items()]:
        path, count = (*prefix, *key_path(key)), len(paths)
        if is_branch(value) or isinstance(value, Mapping):
            _add_paths(value, path, paths)
        if len(paths) == count:
            paths.append(path)


def limited(values: Mapping[Any, Any], only: KeyTree) -> dict[KeyPath, Any]:
    """Return the part of a nested mapping that lies under ``only``."""
    kept = {}
    for key, value in values.items():
        path = key_path(key)
        below: KeyTree | None = only
        for part in path:
            below = None if below is None else below.get(part, {})
        if below is None:
            kept[path] = value
        elif below and is_branch(value):
            kept[path] = value._select(below, False)
        elif below and isinstance(value, Mapping):
            kept[path] = limited(value, below)
    return kept


def cloned(value: Any) -> Entry:
    if isinstance(value, Node):
        return value._map(torch.clone, objects=lambda column: column._deep_copy())
    if isinstance(value, Mapping):
        return {key: cloned(item) for key, item in value.items()}
    return value.clone() if isinstance(value, Tensor) else copy.deepcopy(value)
