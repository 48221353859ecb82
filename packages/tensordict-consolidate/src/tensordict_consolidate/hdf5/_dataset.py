"""One HDF5 dataset, and Python objects as its elements."""

from __future__ import annotations

import functools
import math
from operator import itemgetter
from typing import Any

import numpy as np
from torch import Size

from tensordict_consolidate.common.arrays.file import ArrayFile
from tensordict_consolidate.common.arrays.format import (
    LIST,
    STRING,
    Array,
    Encoded,
    is_plain_text,
    json_rows,
)
from tensordict_consolidate.common.arrays.leaf import Leaf
from tensordict_consolidate.common.arrays.writing import size_of
from tensordict_consolidate.common.errors import KeyPath
from tensordict_consolidate.common.extras import extra
from tensordict_consolidate.hdf5._heap import HeapGuard

_STRING_ATTRIBUTE = "__tensordict_str__"
_NUMBERS = {bool: np.bool_, int: np.int64, float: np.float64}


class Dataset(Leaf):
    """A dataset. If its elements are arrays, their dimensions follow its own."""

    def __init__(self, file: ArrayFile, node: Any, path: KeyPath, guard: HeapGuard | None) -> None:
        super().__init__(file, path)
        h5py, shape = extra("h5py"), node.shape
        stored, self._inner = node.dtype.base, node.dtype.shape
        self._declared, self._item = stored, h5py.check_vlen_dtype(stored)
        self._is_null, self._guard = shape is None, guard if stored.hasobject else None
        self.is_live = node.chunks is not None and node.file.swmr_mode and not file.is_writable
        self._is_utf8 = getattr(h5py.check_string_dtype(stored), "encoding", None) == "utf-8"
        self.chunks = node.chunks and (*node.chunks, *self._inner)
        self.is_marked = h5py.check_opaque_dtype(stored) and stored.kind in "biufc"
        is_objects = self._is_null or self._is_utf8
        self._examine(node, (*(shape or ()), *self._inner), STRING if is_objects else stored)
        self._check_stack_size()
        is_plain = self.dtype is not None and shape and not self._inner and stored.kind != "V"
        self._space: Any = None
        self._element_type = h5py.h5t.py_create(stored) if is_plain else None

    def shape(self, batch_size: Size = Size()) -> Size:  # noqa: B008
        """Only a dataset with chunks can be resized. Rows that another process adds stay unseen."""
        if self.is_live:
            self.node.refresh()
        if self.chunks is not None:
            self._shape = Size((*self.node.id.shape, *self._inner))
        if self.is_live and batch_size and self._shape[0] > batch_size[0]:
            return Size((batch_size[0], *self._shape[1:]))
        return self._shape

    def growth(self, rows: Array) -> int:
        """Only plain elements that have a place in the file already need no more room."""
        if not self.stored.hasobject and self.node.id.get_offset() is not None:
            return 0
        return size_of(rows) + math.prod(self.chunks or ()) * self.stored.itemsize

    def __getitem__(self, selection: tuple[Any, ...]) -> Array:
        if self._is_null:
            return np.array(None, object)
        outer, inner = self._split(selection)
        try:
            if (spaces := self._spaces(selection)) is not None:
                self.node.id.read(
                    *spaces[1:], box := np.empty(spaces[0], self.stored), self._element_type
                )
                return box
            read, guard = itemgetter(outer), self._guard
            rows: Array = read(self.node) if guard is None else guard.read(self.node, read)
        except OSError:
            self._name_missing_filter()
            raise
        if self._is_utf8:
            texts = [text.decode(errors="surrogateescape") for text in rows.reshape(-1).tolist()]
            rows = np.array(texts, STRING).reshape(rows.shape)
        return rows[inner] if inner else rows

    def __setitem__(self, selection: tuple[Any, ...], values: Array) -> None:
        if values.dtype == self.stored and (spaces := self._spaces(selection)) is not None:
            self.node.id.write(
                *spaces[1:], np.ascontiguousarray(values).reshape(spaces[0]), self._element_type
            )
            return
        outer, inner = self._split(selection)
        if self._guard is not None:  # HDF5 visits the heaps of the items that it replaces.
            self._guard.read(self.node, itemgetter(outer))
        if inner:  # It writes whole elements only.
            rows = self[outer]
            rows[inner] = values
            values = rows
        if self._is_utf8 and self._item is None:
            texts = [text.encode() for text in values.flat]
            values = np.array(texts, self._declared).reshape(values.shape)
        if values.dtype.kind == "O" and isinstance(values.flat[0], np.ndarray):
            # Indexing would take rows of equal length for one more dimension.
            self.node.write_direct(values.astype(self.stored), dest_sel=outer)
        else:
            self.node[outer] = values

    def _holds(self, value: Any) -> bool:
        declared, item = self._declared, self._item
        if self._is_utf8 and not declared.hasobject:  # HDF5 would cut a longer string short.
            return super()._holds(value) and len(value.encode()) <= declared.itemsize
        if item is bytes:
            return type(value) is bytes and b"\0" not in value
        if isinstance(item, np.dtype):
            return type(value) is np.ndarray and (value.dtype, value.ndim) == (item, 1)
        return super()._holds(value)

    def _spaces(self, selection: tuple[Any, ...]) -> tuple[list[int], Any, Any] | None:
        """Select a box of numbers for the library itself. Indexing takes h5py much longer."""
        if self._element_type is None or np.ndarray in map(type, selection):
            return None
        start, count, step = [0] * len(self._shape), list(self._shape), [1] * len(self._shape)
        shape = []
        for dim, at in enumerate(taken := [at for at in selection if at is not ...]):
            if type(at) is slice:
                rows = range(count[dim])[at]
                start[dim], count[dim], step[dim] = rows.start, len(rows), rows.step
                shape.append(len(rows))
            else:
                start[dim], count[dim] = at, 1
        if self._space is None or self.chunks:  # With chunks, it may have been resized.
            self._space = self.node.id.get_space()
        self._space.select_hyperslab(tuple(start), box := tuple(count), tuple(step))
        return shape + count[len(taken) :], _memory_space(box), self._space

    def _split(self, selection: tuple[Any, ...]) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        """Return the part that selects elements, and the part that indexes the result."""
        if not self._inner:
            return selection, ()
        items = [item for item in selection if item is not ...]
        inner = items[self.node.ndim :]
        rest = [slice(None)] * (len(self._inner) - len(inner))
        return (*items[: self.node.ndim], ...), (..., *inner, *rest)

    def _name_missing_filter(self) -> None:
        filters = self.node.id.get_create_plist()
        for number, _, _, name in map(filters.get_filter, range(filters.get_nfilters())):
            if not extra("h5py").h5z.filter_avail(number):
                cause = (
                    f"it needs the filter {number} {name.decode(errors='replace')!r}, which is not "
                    "installed. `import hdf5plugin` adds the usual ones"
                )
                raise self.file.unreadable(self.path, cause)


@functools.lru_cache(64)
def _memory_space(shape: tuple[int, ...]) -> Any:
    return extra("h5py").h5s.create_simple(shape)


def encode(values: list[Any], size: Size | None, path: KeyPath) -> Encoded:
    """Return objects in the form that the PyPI release reads, if they have one."""
    if size is None and type(values[0]) is list and (array := _numbers(values[0])) is not None:
        return Encoded(array, LIST)
    if all(map(is_plain_text, values)):
        marks = {_STRING_ATTRIBUTE: True} if size is None else {}
        return Encoded(np.array(values, STRING).reshape(size or ()), None, marks)
    # Fixed-length strings are padded with NUL.
    are_bytes = all(type(value) is bytes and value[-1:] not in b"\0" for value in values)
    are_records = all(type(value) is np.void and value.dtype == values[0].dtype for value in values)
    if are_bytes or (are_records and _is_plain_record(values[0].dtype)):
        array = np.array(values)
    elif (array := _numbers(values)) is None:
        return json_rows(values, size or (), path)
    return Encoded(array.reshape(size or ()))


def _is_plain_record(dtype: Any) -> bool:
    return all(dtype[name].base.kind in "biufcS" for name in dtype.names or ())


def _numbers(values: list[Any]) -> Array | None:
    """Return numbers of one type as an opaque array, which tells them from a tensor."""
    kinds = set(map(type, values))
    if len(kinds) != 1 or (kind := kinds.pop()) not in _NUMBERS:
        return None
    if kind is int and not -(2**63) <= min(values) <= max(values) < 2**63:
        return None
    array: Array = np.array(values, dtype=_NUMBERS[kind])
    opaque: np.dtype[Any] = extra("h5py").opaque_dtype(array.dtype)
    return array.view(opaque)
