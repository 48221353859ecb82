"""Keeps rows whole between a container and a result that may or may not be a view of it."""

from __future__ import annotations

from typing import Any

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
    held = set(map(_memory, source._leaves()))
    if held.issuperset(map(_memory, result._leaves())) and _cells(result) <= _cells(source):
        return result
    return result._map(lambda leaf: leaf.clone() if _memory(leaf) in held else leaf)


def view_of_objects(column: Any) -> Any:
    """Return another entry over the same rows, which can take a batch size of its own."""
    return column._read(whole(column._batch_size))


def _cells(node: Any) -> set[int]:
    columns = [column for column in node._columns() if not column._is_shared_object]
    return {id(column._cells) for column in columns}


def _memory(leaf: Tensor) -> object:
    is_plain = type(leaf) in ORDINARY and leaf.layout is torch.strided
    return leaf.untyped_storage() if is_plain else None
