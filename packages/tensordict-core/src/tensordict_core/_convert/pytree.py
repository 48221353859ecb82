"""Nests of lists, tuples and dictionaries, stored so that the nest can be rebuilt.

Each level holds its Python class as an entry. The item of a key that is not a string is stored as
a level of two entries, ``key`` and ``value``.
"""

from __future__ import annotations

from collections import defaultdict
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tensordict_core._convert.build import named_fields, numbered
from tensordict_core._errors import blame
from tensordict_core._node.kernels import Node, is_branch
from tensordict_core._node.reading import all_entries, python_value
from tensordict_core._registry import containers

_CLASS = "_pytree_type"
_ODD_KEY = "<NON_NESTED>"


def described(tree: Any) -> Any:
    """Return a nest as nested dictionaries with string keys, or a leaf as a tensor."""
    if isinstance(tree, (Tensor, Node)):
        return tree
    if isinstance(tree, (int, float, complex, np.ndarray, np.number, np.bool_)):
        return torch.as_tensor(tree)
    if isinstance(tree, dict):
        children = tree
    elif isinstance(tree, (list, tuple)):
        children = named_fields(tree) if _has_names(type(tree)) else numbered(tree)
    else:
        raise NotImplementedError(
            f"Unknown type {type(tree)}. The leaves of a pytree must be tensors, tensordicts, "
            "numbers or arrays. from_any() takes other objects too."
        )
    entries = {}
    for position, (key, child) in enumerate(children.items()):
        try:
            if isinstance(key, str) and key != _CLASS and not key.startswith(_ODD_KEY):
                entries[key] = described(child)
            else:
                item = {"value": described(child), "key": containers.shared_object(key)}
                entries[f"{_ODD_KEY}{position}"] = item
        except NotImplementedError as error:
            blame(error, str(key))
            raise
    return entries | {_CLASS: containers.shared_object(type(tree))}


def rebuilt(entry: Any) -> Any:
    """Undo ``described``, on the tensordict that was built from its result."""
    if not is_branch(entry):
        return python_value(entry) if isinstance(entry, Node) else entry
    if _CLASS not in entry._keys():
        return entry
    entries = dict(all_entries(entry, "to_pytree"))
    kind = _constant(entries.pop(_CLASS))
    if issubclass(kind, dict):
        items = dict([_item(key, value) for key, value in entries.items()])
        return kind(None, items) if issubclass(kind, defaultdict) else kind(items)
    # Storage may have changed the order of the keys.
    names = kind.__match_args__ if _has_names(kind) else sorted(entries, key=int)
    values = [rebuilt(entries[name]) for name in names]
    return kind(*values) if hasattr(kind, "_fields") else kind(values)


def _has_names(kind: type) -> bool:
    return issubclass(kind, tuple) and hasattr(kind, "__match_args__")


def _item(key: str, value: Any) -> tuple[Any, Any]:
    if key.startswith(_ODD_KEY):
        return _constant(value._get("key")), rebuilt(value._get("value"))
    return key, rebuilt(value)


def _constant(column: Any) -> Any:
    """Return the object of a shared column, which stacking may have given to each row."""
    return column.data if column._is_shared_object else column._flat()[0]
