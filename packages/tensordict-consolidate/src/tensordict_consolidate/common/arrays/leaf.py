"""One array, as a tensor or as Python objects."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Hashable
from typing import Any

import numpy as np
import torch
from torch import Size, Tensor

from tensordict_consolidate.common.arrays.file import ArrayFile
from tensordict_consolidate.common.arrays.format import (
    ENTRY_ATTRIBUTE,
    JSON,
    LIST,
    STACK_ATTRIBUTE,
    STRING,
    TORCH_DTYPES,
    Array,
    is_plain_text,
    json_rows,
    stored_dtype,
)
from tensordict_consolidate.common.arrays.rows import Chunks, read_rows
from tensordict_consolidate.common.checks import malformed, parse_json, read_dtype, read_shape
from tensordict_consolidate.common.checksums import (
    checksum_of,
    damaged_leaf,
    json_checksum,
    missing_checksum,
)
from tensordict_consolidate.common.dtypes import byte_view, from_buffer
from tensordict_consolidate.common.errors import KeyPath, UnstorableError, brief
from tensordict_consolidate.common.streaming import windows
from tensordict_consolidate.common.values import decode_values, encode_values
from tensordict_core import MetaData, NonTensorData, NonTensorStack
from tensordict_core.backend import Entry, Index, parse_index, whole


class Leaf:
    """An open array. What it stands for can depend on the batch size of its group.

    A format derives from this class, and adds indexing by integers, slices and one sorted list.
    On its own, it is an entry that cannot be read, and that leaves the others readable.

    Attributes:
        stored: The dtype of the elements.
        dtype: That of the tensor, or ``None`` if the elements are none that torch has.
        stack_size: The batch size that is stored with a column of objects.
        is_marked: Whether it is known to hold objects, which no other program put there.
        is_live: Whether another process appends to it. It must not stay open then, since HDF5
            misreads a dataset that is refreshed while it is open twice.
    """

    node: Any = None
    stamp: Hashable = None
    stored: np.dtype[Any] = STRING
    chunks: Chunks = None
    dtype: torch.dtype | None = None
    stack_size: Size | None = None
    is_marked = is_live = False
    _shape = _extra_dims = Size()

    def __init__(self, file: ArrayFile, path: KeyPath, fault: str = "") -> None:
        self.file, self.path, self._fault = file, path, fault
        self._facts: dict[str, Any] = {}

    def _examine(self, node: Any, shape: tuple[int, ...], stored: np.dtype[Any]) -> None:
        """Check the attributes, and find out what the elements are."""
        source, path = self.file.name, self.path
        self.node, self.stored, self._shape = node, stored, read_shape(list(shape), source, path)
        self._facts = facts = self.file.facts(node, ENTRY_ATTRIBUTE, path)
        if facts.get("encoding") not in (None, JSON, LIST):
            raise malformed(source, path, f"{brief(facts['encoding'])} is not an encoding")
        self._extra_dims = read_shape(facts.get("extra_dims", []), source, path)
        if (size := self.file.attribute(node, STACK_ATTRIBUTE)) is not None:
            self.stack_size, self.is_marked = read_shape(size, source, path), True
        if "dtype" in facts:
            self.dtype = read_dtype(facts["dtype"], source, path)
            if stored != stored_dtype(self.dtype):
                raise malformed(source, path, f"its elements are not those of {self.dtype}")
        elif stored.kind in "biufc" and not self.is_marked:
            self.dtype = TORCH_DTYPES.get(np.dtype(stored.str).newbyteorder("="))

    def _check_stack_size(self) -> None:
        if self.stack_size is not None and self._shape[: len(self.stack_size)] != self.stack_size:
            raise malformed(self.file.name, self.path, f"it has no {list(self.stack_size)} rows")

    def __getitem__(self, selection: tuple[Any, ...]) -> Array:
        raise self.file.unreadable(self.path, self._fault)

    def __setitem__(self, selection: tuple[Any, ...], values: Array) -> None:
        raise self.file.unreadable(self.path, self._fault)

    def shape(self, batch_size: Size = Size()) -> Size:  # noqa: B008
        """Return the shape of the array, as a group of that batch size shows it."""
        return self._shape

    def growth(self, rows: Array) -> int:
        """Return by how many bytes the file may grow when these rows are written."""
        return 0

    @property
    def is_foreign_column(self) -> bool:
        """Whether it is an array of strings or records that some other program wrote."""
        return self.dtype is None and not (self.is_marked or self._facts) and len(self._shape) > 0

    def role(self, batch_size: Size) -> tuple[Any, Size]:
        """Return the class and the shape of the entry, in a group of that batch size."""
        shape = self.shape(batch_size)
        if self.dtype is not None and (shape or not batch_size):
            return Tensor, shape
        if self.stack_size is not None:
            return NonTensorStack, self.stack_size
        if self.file.columns and self.is_foreign_column and shape[: len(batch_size)] == batch_size:
            return NonTensorStack, shape
        kind = MetaData if self._facts.get("meta_data") else NonTensorData
        return kind, Size((*batch_size, *self._extra_dims))

    def entry(self, index: Index, kind: Any, shape: Size) -> Entry:
        """Return some rows of the entry that has this role."""
        if kind is Tensor:
            assert self.dtype is not None
            rows = self._read(index, shape)
            if self.stored.kind == "V":
                return from_buffer(rows.tobytes(), self.dtype, rows.shape)
            return torch.from_numpy(rows)
        wanted = index.size_of(shape)
        if kind is not NonTensorStack:
            return kind._of(self._objects(whole(Size()), 0), wanted)
        values = self._objects(index, len(wanted))
        if wanted:
            return NonTensorStack._of(values, wanted)
        is_list = isinstance(values[0], np.ndarray) and len(self._shape) > len(shape)
        return NonTensorData._of([values[0].tolist()] if is_list else values, wanted)

    def elements_for(self, index: Index, value: Entry) -> Array | None:
        """Return what to write into some rows, or ``None`` if the array cannot hold that."""
        if isinstance(value, Tensor):
            return np.frombuffer(byte_view(value), stored_dtype(value.dtype)).reshape(value.shape)
        values, size = value._flat(), value._batch_size
        if index.size_of(self._shape) != size:
            return None
        if self._facts.get("encoding") == JSON:
            with contextlib.suppress(UnstorableError):
                return json_rows(values, size, self.path).array
        elif all(map(self._holds, values)):
            return np.fromiter(values, self.stored, len(values)).reshape(size)
        return None

    def _holds(self, value: Any) -> bool:
        """Tell whether an element would give an object back unchanged."""
        stored, kind = self.stored, type(value)
        if stored is STRING:
            return is_plain_text(value)
        if (kind, stored.kind) in ((bytes, "S"), (str, "U"), (bool, "b"), (float, "f")):
            return repr(np.array(value, stored).item()) == repr(value)
        if kind is int and stored.kind == "i":
            return bool(np.iinfo(stored).min <= value <= np.iinfo(stored).max)
        # The elements that have no type in Python are read as scalars of NumPy.
        return isinstance(value, np.generic) and value.dtype == stored and stored.char in "VMmgG"

    def verify(self) -> None:
        """Compare the data with its checksum. A tensor takes bounded memory."""
        source, shape = self.file.name, self.shape()
        if "crc32" not in self._facts and not self._fault:
            raise missing_checksum(source, self.path)
        if self.dtype is not None or self.stored == np.uint8:
            parts = [parse_index(at, shape) for at in windows(shape, self.stored.itemsize)]
            crc = checksum_of(self._read(part, shape).tobytes() for part in parts)
        elif self._facts.get("encoding") == JSON:
            # Decoded, a set could come out in another order.
            crc = json_checksum(self._parsed(self._read(whole(Size()), shape)))
        else:
            values = self._objects(whole(Size()), len(self.stack_size or ()))
            crc = json_checksum(encode_values(values))
        if crc != self._facts["crc32"]:
            raise damaged_leaf(source, self.path)

    def _read(self, index: Index, shape: Size) -> Array:
        index.check_bounds()
        try:
            rows = read_rows(self, shape, index)
        except Exception:
            with self.file.reading(self.path):
                raise
        finally:
            self.file.check_current(self.node, self.stamp)
        return rows if rows.dtype.isnative else rows.astype(rows.dtype.newbyteorder("="))

    def _objects(self, index: Index, ndim: int) -> list[Any]:
        """Return the value for each position in the first ``ndim`` dimensions of some rows."""
        array, encoding = self._read(index, self.shape(index.source)), self._facts.get("encoding")
        if encoding == JSON:
            if array.ndim != ndim:
                raise malformed(self.file.name, self.path, "it has not one JSON text for each row")
            return decode_values(self._parsed(array), self.file.name, self.path)
        if array.dtype.kind in "biufcMm":
            array = array.view(array.dtype.str)  # Without the notes of h5py.
        if ndim == 0 and array.ndim and encoding != LIST:
            return [array]
        rows = array.reshape(math.prod(array.shape[:ndim]), *array.shape[ndim:])
        # A record would lose the names of its fields as a tuple, and a date its unit as a number.
        values: list[Any] = list(rows) if array.dtype.kind in "VMm" else rows.tolist()
        return values

    def _parsed(self, array: Array) -> list[Any]:
        texts, source = array.reshape(-1).tolist(), self.file.name
        if not all(type(text) is str for text in texts):
            raise malformed(source, self.path, "its elements are not JSON texts")
        return [parse_json(text.encode(errors="surrogateescape"), source) for text in texts]
