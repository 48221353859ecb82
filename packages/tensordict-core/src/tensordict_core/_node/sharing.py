"""Keeps rows whole between a container and a result that may or may not be a view of it."""

from __future__ import annotations

from typing import Any, cast

import torch
from torch import Tensor

from tensordict_core._index import whole
from tensordict_core._node.kernels import Node
from tensordict_core._node.overlap import has_addresses
from tensordict_core._node.protocol import ORDINARY


def sharing_all_or_nothing(source: Node, result: Any) -> Any:
    """Return a result that shares its objects with ``source``, or a copy if a tensor is one.

    Otherwise a write to one of its rows would reach a part of that row in ``source``.
    """
    if not has_addresses():
        return result
    held = _memories(source)
    if held >= _memories(result):
        return result
    return result._map(lambda leaf: leaf.clone() if _memory(leaf) in held else leaf)


def view_of_objects(column: Any) -> Any:
    """Return another entry over the same rows, which can take a batch size of its own."""
    return column._read(whole(column._batch_size))


def _memories(node: Any) -> set[object]:
    """Return the storages of the tensors of a tree, and the ids of the cells of its columns."""
    found: set[object] = set()
    for value in node._parts().values():
        if type(value) is Tensor or not isinstance(value, Node):
            found.add(_memory(value))
        elif not value._is_objects:
            found |= _memories(value)
        elif not cast(Any, value)._is_shared_object:
            found.add(id(cast(Any, value)._cells))
    return found


def _memory(leaf: Tensor) -> object:
    is_plain = type(leaf) in ORDINARY and leaf.layout is torch.strided
    return leaf.untyped_storage() if is_plain else None
