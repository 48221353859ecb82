"""Plans the directory of a tensordict. What cannot be stored is refused here, before a write."""

from __future__ import annotations

import os
from typing import Any

import torch
from torch import Size, Tensor

from tensordict_consolidate.common.checks import MAX_DIMS, check_write_depth
from tensordict_consolidate.common.classes import class_name, is_typed
from tensordict_consolidate.common.dtypes import check_storable
from tensordict_consolidate.common.errors import KeyPath, UnstorableError, show_key
from tensordict_consolidate.common.objects import split_objects
from tensordict_consolidate.common.ragged import nested_values
from tensordict_consolidate.common.streaming import Source, source_of, unread_entries
from tensordict_consolidate.memmap._names import FIELDS, TABLE_SUFFIX, TENSOR_SUFFIX, Namer, escape
from tensordict_consolidate.memmap._tree import OBJECT_FOLDERS, Folder, Kind, Leaf, Level, Objects
from tensordict_consolidate.memmap._views import Shape, element_count
from tensordict_core import TensorCollection, UnbatchedTensor
from tensordict_core.backend import Node, jagged_parts, nested_sizes


def describe(td: TensorCollection, with_data: bool) -> Folder:
    """Return the plan for ``td``. Without data, only the shapes and dtypes of its tensors count."""
    return _Planner(with_data).folder(td, "", (), 0)


def blank_leaf(stem: str, path: KeyPath, dtype: torch.dtype, shape: Shape) -> Leaf:
    """Return the plan for a tensor of zeros, whose files are named ``stem`` and a suffix."""
    if not isinstance(shape, Tensor):
        _check_shape(shape, path)
        return Leaf(stem + TENSOR_SUFFIX, path, dtype, shape)
    table = Leaf(stem + TABLE_SUFFIX, path, torch.int64, shape.shape, source=source_of(shape))
    flat = Size([element_count(shape)])
    return Leaf(stem + TENSOR_SUFFIX, path, dtype, flat, table=table, rows=shape)


def tensor_leaf(stem: str, path: KeyPath, tensor: Tensor, with_data: bool) -> Leaf:
    """Return the plan for a dense or strided nested tensor."""
    if with_data or not tensor.is_meta:
        check_storable(tensor, path)
    if tensor.is_nested and not tensor.size(0):
        raise UnstorableError(f"Cannot store {show_key(path)}: it is a nested tensor with no rows.")
    shape = nested_sizes(tensor) if tensor.is_nested else tensor.shape
    leaf = blank_leaf(stem, path, tensor.dtype, shape)
    if with_data:
        flat = nested_values(tensor) if tensor.is_nested else tensor
        leaf.source, leaf.original = source_of(flat), tensor
    return leaf


def suffixes(is_nested: bool) -> tuple[str, ...]:
    """Return the endings of the files of a tensor."""
    return (TENSOR_SUFFIX, TABLE_SUFFIX) if is_nested else (TENSOR_SUFFIX,)


def _check_shape(shape: Size, path: KeyPath) -> None:
    if len(shape) > MAX_DIMS or min(shape, default=0) < 0:
        raise UnstorableError(f"Cannot store {show_key(path)}, of the shape {list(shape)}.")


class _Planner:
    def __init__(self, with_data: bool) -> None:
        self._with_data = with_data

    def folder(self, node: Any, folder: str, path: KeyPath, parent_ndim: int) -> Folder:
        check_write_depth(len(path))
        if node._is_objects:
            return _objects(node, folder, path, parent_ndim)
        if node._is_tensorclass:
            fields = self.folder(node._source, os.path.join(folder, FIELDS), path, parent_ndim)
            level = Level(folder, path, Kind.TENSORCLASS, node._batch_size, None, {FIELDS: fields})
        elif node._stack_dim is not None:
            level = self._lazy(node._unwrapped(), node._stack_dim, folder, path)
        else:
            _check_shape(node._batch_size, path)
            level = Level(folder, path, Kind.DENSE, node._batch_size, node._names)
            self._fill(level, unread_entries(node))
        cls = type(node)
        if is_typed(cls) and not isinstance(node, torch.nn.Module):
            level.class_name, level.wrap = class_name(cls), cls._around
        return level

    def _lazy(self, node: TensorCollection, dim: int, folder: str, path: KeyPath) -> Level:
        level = Level(folder, path, Kind.LAZY, node._batch_size)
        level.dim, level.dim_name = dim, node.names[dim]
        for number, member in enumerate(node._members()):
            where = os.path.join(folder, str(number))
            level.entries[number] = self.folder(member, where, (*path, number), 0)
        return level

    def _fill(self, level: Level, entries: dict[str, Any]) -> None:
        namer = Namer(entries, level.names is not None)
        for key, value in entries.items():
            is_nested = isinstance(value, Tensor) and value.is_nested
            is_folder = isinstance(value, (Node, UnbatchedTensor)) or _is_jagged(value)
            stored = namer.claim(key, ("",) if is_folder else suffixes(is_nested))
            level.stored_keys[key] = stored
            stem, path = os.path.join(level.folder, escape(stored)), (*level.path, key)
            level.entries[key] = self._entry(value, stem, path, len(level.batch_size))

    def _entry(self, value: Any, stem: str, path: KeyPath, parent_ndim: int) -> Leaf | Folder:
        if isinstance(value, Node):
            return self.folder(value, stem, path, parent_ndim)
        if isinstance(value, Source):
            leaf = blank_leaf(stem, path, value.dtype, value.shape)
            leaf.source = value if self._with_data else None
            return leaf
        if isinstance(value, UnbatchedTensor):
            level = Level(stem, path, Kind.UNBATCHED, Size())
            self._fill(level, {"data": value.as_subclass(Tensor)})
            return level
        if _is_jagged(value):
            return self._jagged(value, stem, path)
        return tensor_leaf(stem, path, value, self._with_data)

    def _jagged(self, tensor: Tensor, folder: str, path: KeyPath) -> Level:
        values, offsets, lengths, dim = jagged_parts(tensor.detach())
        level = Level(folder, path, Kind.JAGGED, Size(), dim=dim)
        self._fill(level, {"values": values})
        # The offsets are part of the shape, so they are written even where the values are not.
        rows = {"offsets": offsets} if lengths is None else {"offsets": offsets, "lengths": lengths}
        _Planner(with_data=True)._fill(level, {key: part.clone() for key, part in rows.items()})
        return level


def _is_jagged(value: Any) -> bool:
    return isinstance(value, Tensor) and value.layout is torch.jagged


def _objects(column: Any, folder: str, path: KeyPath, parent_ndim: int) -> Objects:
    _check_shape(column._batch_size, path)
    held, values = split_objects(column)
    kind = next(kind for kind, holds in OBJECT_FOLDERS.items() if holds == held)
    return Objects(folder, path, kind, values, column._batch_size, parent_ndim)
