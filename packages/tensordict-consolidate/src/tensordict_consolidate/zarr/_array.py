"""One Zarr array, and Python objects as its elements."""

from __future__ import annotations

import json
import math
from typing import Any

import numpy as np
from torch import Size

from tensordict_consolidate.common.arrays.file import ArrayFile
from tensordict_consolidate.common.arrays.format import (
    STRING,
    Array,
    Encoded,
    is_plain_text,
    json_rows,
)
from tensordict_consolidate.common.arrays.leaf import Leaf
from tensordict_consolidate.common.checks import (
    MAX_METADATA_BYTES,
    check_metadata_size,
    malformed,
    parse_json,
)
from tensordict_consolidate.common.errors import KeyPath, UnstorableError
from tensordict_consolidate.common.pickles import check_pickle_allowed, pickled, unpickled
from tensordict_consolidate.common.values import is_plain_json
from tensordict_core.backend import Index, whole

_NON_TENSOR_ATTRIBUTE = "__tensordict_non_tensor__"
# The PyPI release keeps a column as one text, which is read and written whole.
_MOST_ROWS_IN_ONE_TEXT = 1024


class ZarrArray(Leaf):
    """An array, or the bytes of one JSON text or pickle that holds all the objects of an entry."""

    def __init__(self, file: ArrayFile, node: Any, path: KeyPath) -> None:
        super().__init__(file, path)
        self._text = file.facts(node, _NON_TENSOR_ATTRIBUTE, path).get("encoding")
        self.chunks, self.is_marked = node.shards or node.chunks, self._text is not None
        # NumPy 1 has no dtype for such strings, so zarr's own type has to tell.
        is_text = type(node.metadata.dtype).__name__ == "VariableLengthUTF8"
        self._examine(node, node.shape, STRING if is_text else node.dtype)
        codecs = (*node.filters, *node.compressors)
        self._unpickles = any(getattr(codec, "codec_id", "") == "pickle" for codec in codecs)
        if self._text in (None, "rows"):
            self._text = None
            self._check_stack_size()
        elif self._text not in ("json", "pickle") or (node.ndim, node.dtype) != (1, np.uint8):
            raise malformed(file.name, path, "it holds neither a JSON text nor a pickle")

    def __getitem__(self, selection: tuple[Any, ...]) -> Array:
        return np.asarray(self._indexer(selection)[selection], self.stored)

    def __setitem__(self, selection: tuple[Any, ...], values: Array) -> None:
        if not values.ndim and (rows := [at for at in selection if type(at) is int]):
            # With NumPy 1, zarr cannot write one string by its position, only as a slice.
            selection = tuple(slice(at, at + 1) if type(at) is int else at for at in selection)
            values = values.reshape((1,) * len(rows))
        self._indexer(selection)[selection] = values

    def _indexer(self, selection: tuple[Any, ...]) -> Any:
        if self._unpickles:  # Zarr 2 has a codec that does.
            check_pickle_allowed(self.file.name, self.path, self.file.allow_pickle)
        return self.node.oindex if any(type(at) is np.ndarray for at in selection) else self.node

    def elements_for(self, index: Index, value: Any) -> Array | None:
        """One text has no rows to write into."""
        return None if self._text else super().elements_for(index, value)

    def _objects(self, index: Index, ndim: int) -> list[Any]:
        if self._text is None:
            return super()._objects(index, ndim)
        source, size = self.file.name, self.stack_size or Size()

        def read() -> bytes:
            return self._read(whole(Size()), self._shape).tobytes()

        if self._text == "pickle":
            values = [unpickled(read, source, self.path, self.file.allow_pickle)]
        else:
            check_metadata_size(self._shape[0], source)
            values = [parse_json(read(), source)]
        for length in size:
            if not all(type(rows) is list and len(rows) == length for rows in values):
                raise malformed(source, self.path, f"it has no {list(size)} rows")
            values = [value for rows in values for value in rows]
        return [values[at] for at in index.over(size).positions().reshape(-1).tolist()]


def encode(values: list[Any], size: Size | None, path: KeyPath, allow_pickle: bool) -> Encoded:
    """Return objects in the form that the PyPI release reads, unless that needs a pickle."""
    if size is not None and all(map(is_plain_text, values)):
        return Encoded(np.array(values, STRING).reshape(size))
    nested = np.fromiter(values, object, len(values)).reshape(size or ()).tolist()
    is_short = len(values) <= _MOST_ROWS_IN_ONE_TEXT and is_plain_json(nested)
    if is_short and len(text := json.dumps(nested).encode()) <= MAX_METADATA_BYTES:
        return _one_text(text, "json")
    try:
        # The mark makes the PyPI release refuse what it would take for strings.
        marks = {_NON_TENSOR_ATTRIBUTE: {"encoding": "rows"}}
        return json_rows(values, size or (), path)._replace(attributes=marks)
    except UnstorableError as error:
        if not allow_pickle:
            raise UnstorableError(f"{error} Pass allow_pickle=True to store one.") from None
    return _one_text(pickled(nested, path, 5), "pickle")


def _one_text(data: bytes, encoding: str) -> Encoded:
    marks = {_NON_TENSOR_ATTRIBUTE: {"encoding": encoding}}
    return Encoded(np.frombuffer(data, np.uint8), encoding=None, attributes=marks)


def chunks_for(shape: Size, item_bytes: int, most_bytes: int) -> tuple[int, ...]:
    """Return the largest chunk of at most ``most_bytes`` whose elements lie together."""
    after = [math.prod(shape[dim + 1 :]) * item_bytes for dim in range(len(shape))]
    pairs = zip(shape, after, strict=True)
    return tuple(max(1, min(length, most_bytes // max(size, 1))) for length, size in pairs)
