"""The folder of a non-tensor entry.

A value that JSON cannot hold is written twice: as a pickle for the PyPI release, and in our own
encoding, if it has one, so that we need no pickle to read it.
"""

from __future__ import annotations

import os
import zlib
from pathlib import Path
from typing import Any

from torch import Size

from tensordict_consolidate.common.checks import malformed, read_shape
from tensordict_consolidate.common.checksums import damaged_leaf, json_checksum
from tensordict_consolidate.common.errors import (
    KeyPath,
    TruncatedError,
    UnstorableError,
    show_key,
)
from tensordict_consolidate.common.pickles import pickled, unpickled
from tensordict_consolidate.common.values import decode_values, encode_values, is_plain_json
from tensordict_consolidate.memmap._meta import (
    VERSION,
    Json,
    encoded,
    extension_of,
    kind_of,
    type_items,
)
from tensordict_consolidate.memmap._names import COLUMN_PICKLE, EXTENSION, META, SHARED_PICKLE
from tensordict_consolidate.memmap._raw import file_checksum, regular_size
from tensordict_consolidate.memmap._tree import Kind, Objects
from tensordict_core import NonTensorStack


def object_files(entry: Objects) -> dict[str, bytes]:
    """Return the files of a non-tensor entry by name, with ``meta.json`` last.

    Raises:
        UnstorableError: If a value can be neither encoded nor pickled.
    """
    is_column = entry.kind is Kind.COLUMN
    values, files = entry.values, {}
    data = NonTensorStack._of(values, entry.batch_size).tolist() if is_column else values[0]
    extension: Json = {}
    if is_column:
        meta = {**type_items(entry.kind), "stack_dim": 0, "device": None}
        extension["batch_size"] = list(entry.batch_size)
    else:
        meta = {"_type": type_items(entry.kind)["_type"], "_metadata": None, "_is_non_tensor": True}
        if extra := entry.batch_size[entry.parent_ndim :]:
            extension["extra_dims"] = list(extra)
    if set(map(type, values)) <= {str} or all(map(is_plain_json, values)):
        meta["data"] = data
    else:
        dump = pickled(data if is_column else {"data": data}, entry.path, 4)
        files[COLUMN_PICKLE if is_column else SHARED_PICKLE] = dump
        extension["pickle_crc32"] = zlib.crc32(dump)
        if is_column:
            meta["data"] = COLUMN_PICKLE
        if (portable := _without_pickle(values)) is not None:
            extension["values"] = portable
    if entry.checksummed:
        extension["crc32"] = _checksum(meta, extension)
    if is_column:
        meta[EXTENSION] = {"version": VERSION, **extension}
    elif extension:
        # The PyPI release refuses any further item here, but lets this one hold anything.
        meta["_metadata"] = {EXTENSION: {"version": VERSION, **extension}}
    files[META] = encoded(meta, entry.path)
    entry.stamp = zlib.crc32(files[META])
    return files


def read_objects(
    meta: Json,
    where: str,
    folder: str,
    path: KeyPath,
    parent: Size,
    allow_pickle: bool,
    verify: bool,
) -> Objects:
    """Return the non-tensor entry in the directory ``where``, below that batch size."""
    kind, extension = kind_of(meta), extension_of(meta)
    source, is_column = os.path.join(where, META), kind is Kind.COLUMN
    if verify and "crc32" in extension and extension["crc32"] != _checksum(meta, extension):
        raise damaged_leaf(source, path)
    values, data = None, meta.get("data")
    if data == COLUMN_PICKLE if is_column else "data" not in meta:
        file = os.path.join(where, COLUMN_PICKLE if is_column else SHARED_PICKLE)
        # Our encoding counts only beside the pickle that it was written with.
        is_ours = "pickle_crc32" in extension and (
            extension["pickle_crc32"] == file_checksum(file, _size(file, path))
        )
        if verify and "crc32" in extension and not is_ours:
            raise damaged_leaf(file, path)
        if is_ours and type(extension.get("values")) is list:
            values = decode_values(extension["values"], source, path)
        else:
            data = load_pickle(file, path, allow_pickle, list if is_column else dict)
            if not is_column:
                if "data" not in data:
                    raise malformed(file, path, "the pickle holds no value")
                data = data["data"]
    if not is_column:
        size = Size((*parent, *read_shape(extension.get("extra_dims", []), source, path)))
        values, count = [data] if values is None else values, 1
    else:
        stored = extension.get("batch_size")
        size = _nesting(data) if stored is None else read_shape(stored, source, path)
        values = _flattened(data, size, source, path) if values is None else values
        count = size.numel()
    if len(values) != count:
        raise malformed(source, path, f"{len(values)} values do not fill {list(size)}")
    return Objects(folder, path, kind, values, size, len(parent), "crc32" in extension)


def load_pickle(file: str, path: KeyPath, allow_pickle: bool, expected: type) -> Any:
    """Load a pickle of the expected type, if the caller has allowed that."""
    _size(file, path)
    value = unpickled(Path(file).read_bytes, file, path, allow_pickle)
    if not isinstance(value, expected):
        raise malformed(file, path, f"its pickle does not hold a {expected.__name__}")
    return value


def _size(file: str, path: KeyPath) -> int:
    size = regular_size(file)
    if size is None:
        raise TruncatedError(file, f"this file, which holds {show_key(path)}, is missing")
    return size


def _without_pickle(values: list[Any]) -> list[Any] | None:
    try:
        return encode_values(values)
    except UnstorableError:
        return None


def _checksum(meta: Json, extension: Json) -> int:
    items = ("values", "pickle_crc32", "batch_size", "extra_dims")
    facts = [meta.get("data"), *map(extension.get, items)]
    return json_checksum(facts)


def _nesting(data: Any) -> Size:
    """Return the batch size of a column that stores none: each even level of lists."""
    size: list[int] = []
    rows = [data]
    while rows and all(type(row) is list and len(row) == len(rows[0]) for row in rows):
        if size and not rows[0]:
            break
        size.append(len(rows[0]))
        rows = [item for row in rows for item in row]
    return Size(size or [-1])


def _flattened(data: Any, size: Size, source: str, path: KeyPath) -> list[Any]:
    rows = [data]
    for length in size:
        if not all(isinstance(row, list) and len(row) == length for row in rows):
            raise malformed(source, path, f"its values are not lists of the shape {list(size)}")
        rows = [item for row in rows for item in row]
    return rows
