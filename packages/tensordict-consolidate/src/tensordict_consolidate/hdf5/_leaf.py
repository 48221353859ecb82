"""One dataset, as a tensor or as Python objects."""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Size, Tensor

from tensordict_consolidate.common.checks import malformed, read_dtype, read_shape
from tensordict_consolidate.common.checksums import checksum_of, damaged_leaf, missing_checksum
from tensordict_consolidate.common.dtypes import byte_view, from_buffer
from tensordict_consolidate.common.errors import KeyPath, brief
from tensordict_consolidate.common.streaming import windows
from tensordict_consolidate.hdf5._format import (
    ENTRY_ATTRIBUTE,
    LIBRARY_ERRORS,
    STACK_ATTRIBUTE,
    TORCH_DTYPES,
    h5py,
    read_attribute,
    reading,
    stored_dtype,
    unreadable,
)
from tensordict_consolidate.hdf5._heap import heaps_are_sound
from tensordict_consolidate.hdf5._objects import JSON, LIST, decode, encode, values_checksum
from tensordict_consolidate.hdf5._rows import Array, read_rows, write_rows
from tensordict_core import MetaData, NonTensorData, NonTensorStack
from tensordict_core.backend import Index, whole

# Checking the heaps of a longer column would cost far more than reading some of its rows.
_FEW_ROWS = 4096


class Leaf:
    """An open dataset. What it stands for can depend on the batch size of its group.

    Attributes:
        dtype: That of the tensor, or ``None`` if its elements are none that torch has.
        stack_size: The batch size that is stored with a column of objects.
    """

    def __init__(self, dataset: Any, source: str, path: KeyPath) -> None:
        self.dataset, self._source, self.path = dataset, source, path
        self._facts = facts = read_attribute(dataset, ENTRY_ATTRIBUTE, source, path)
        self._stored = stored = dataset.dtype
        self._encoding = facts.get("encoding")
        if self._encoding not in (None, JSON, LIST):
            raise malformed(source, path, f"{brief(self._encoding)} is not an encoding")
        self._is_null = dataset.shape is None
        self._shape = read_shape(list(dataset.shape or ()), source, path)
        self._can_grow = dataset.chunks is not None
        self._is_opaque = bool(h5py().check_opaque_dtype(stored))
        is_variable = h5py().check_vlen_dtype(stored) is not None and not self._is_null
        self._has_unchecked_heaps = is_variable and os.name == "posix"
        self._extra_dims = read_shape(facts.get("extra_dims", []), source, path)
        self.stack_size = self._read_stack_size()
        holds_objects = self.stack_size is not None or self._is_opaque or self._is_null
        self.dtype: torch.dtype | None = None
        if "dtype" in facts:
            self.dtype = read_dtype(facts["dtype"], source, path)
            if stored != stored_dtype(self.dtype) or self._is_null:
                raise malformed(source, path, f"its elements are not those of {self.dtype}")
        elif stored.kind in "biufc" and not holds_objects:
            self.dtype = TORCH_DTYPES.get(np.dtype(stored.str).newbyteorder("="))

    @property
    def shape(self) -> Size:
        """The shape of the dataset. Only one with chunks can be resized."""
        return Size(self.dataset.shape) if self._can_grow else self._shape

    @property
    def is_foreign_column(self) -> bool:
        """Whether it is an array of strings or records that some other program wrote."""
        is_marked = self.stack_size is not None or self._facts or self._is_opaque
        return self.dtype is None and not is_marked and len(self.shape) > 0

    def role(self, batch_size: Size, columns: bool) -> tuple[type, Size]:
        """Return the class and the shape of the entry, in a group of that batch size."""
        shape = self.shape
        if self.dtype is not None and (shape or not batch_size):
            return Tensor, shape
        if self.stack_size is not None:
            return NonTensorStack, self.stack_size
        if columns and self.is_foreign_column and shape[: len(batch_size)] == batch_size:
            return NonTensorStack, shape
        kind = MetaData if self._facts.get("meta_data") else NonTensorData
        return kind, Size((*batch_size, *self._extra_dims))

    def tensor(self, index: Index) -> Tensor:
        """Return some rows of a tensor."""
        assert self.dtype is not None
        rows = self._read(index)
        if self._stored.kind == "V":
            return from_buffer(rows.tobytes(), self.dtype, rows.shape)
        return torch.from_numpy(rows if rows.dtype.isnative else _native(rows))

    def column(self, index: Index, size: Size) -> Any:
        """Return some rows of a column of objects, whose batch size is ``size``."""
        wanted = index.size_of(size)
        values = decode(self._read(index), len(wanted), self._encoding, self._source, self.path)
        if wanted:
            return NonTensorStack._of(values, wanted)
        value = values[0]
        is_list = isinstance(value, np.ndarray) and len(self.shape) > len(size)
        return NonTensorData._of([value.tolist() if is_list else value], wanted)

    def shared(self) -> Any:
        """Return the whole dataset as one object."""
        if self._is_null:
            return None
        return decode(self._read(whole(Size())), 0, self._encoding, self._source, self.path)[0]

    def tensor_writer(self, index: Index, value: Tensor) -> Callable[[], None]:
        """Return the function that writes some rows of a tensor."""
        data = np.frombuffer(byte_view(value), stored_dtype(value.dtype)).reshape(value.shape)
        return partial(write_rows, self.dataset, self.shape, index, data)

    def column_writer(self, index: Index, column: Any) -> Callable[[], None] | None:
        """Return the function that writes some objects, if they have the form of the others."""
        rows = encode(column._flat(), column._batch_size, self.path, self._encoding == JSON)
        dtype = rows.array.dtype
        fits = (rows.encoding, dtype, dtype.metadata) == (
            self._encoding,
            self._stored,
            self._stored.metadata,
        )
        if not fits or len(self.shape) != index.ndim:
            return None
        return partial(write_rows, self.dataset, self.shape, index, rows.array)

    def verify(self) -> None:
        """Compare the data with its checksum, in bounded memory."""
        if "crc32" not in self._facts:
            raise missing_checksum(self._source, self.path)
        if self.dtype is not None:
            parts = (self.dataset[(*at, ...)] for at in windows(self.shape, self.dtype.itemsize))
            with reading(self._source, self.path):
                crc = checksum_of(_native(part).tobytes() for part in parts)
        elif self.stack_size is not None:
            crc = values_checksum(self.column(whole(self.stack_size), self.stack_size)._flat())
        else:
            crc = values_checksum([self.shared()])
        if crc != self._facts["crc32"]:
            raise damaged_leaf(self._source, self.path)

    def _read(self, index: Index) -> Array:
        if index.advanced:
            index.check_bounds()
        try:
            if self._has_unchecked_heaps and (not index.items or self._shape.numel() <= _FEW_ROWS):
                if not heaps_are_sound(self.dataset):
                    raise OSError("the heap that holds its items is damaged")
                self._has_unchecked_heaps = False
            rows = read_rows(self.dataset, self.shape, index)
        except LIBRARY_ERRORS as error:
            raise unreadable(self._source, self.path, error) from error
        # What h5py knows of a dtype, such as the encoding of strings, must outlast the indexing.
        return (
            rows
            if self.dtype is not None
            else rows.astype(self._stored, copy=False).view(self._stored)
        )

    def _read_stack_size(self) -> Size | None:
        if STACK_ATTRIBUTE not in self.dataset.attrs:
            return None
        stored = np.asarray(self.dataset.attrs[STACK_ATTRIBUTE]).tolist()
        size = read_shape(stored, self._source, self.path)
        if self._is_null or self._shape[: len(size)] != size:
            raise malformed(self._source, self.path, f"it has no {list(size)} rows")
        return size


def _native(array: Array) -> Array:
    return array.astype(array.dtype.newbyteorder("="), copy=False)
