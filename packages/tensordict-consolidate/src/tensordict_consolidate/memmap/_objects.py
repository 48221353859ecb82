"""The folder of a non-tensor entry: JSON or a pickle, or else offsets and UTF-8.

A value that JSON cannot hold is written twice: as a pickle for the PyPI release, and in our own
encoding, if it has one, so that we need no pickle to read it.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable
from typing import Any, NamedTuple

from torch import Size

from tensordict_consolidate.common.checks import check_cell_count, malformed
from tensordict_consolidate.common.checksums import crc32, damaged_leaf, json_checksum
from tensordict_consolidate.common.errors import KeyPath, UnstorableError
from tensordict_consolidate.common.pickles import pickled, unpickled
from tensordict_consolidate.common.strings import Rows, encode_row
from tensordict_consolidate.common.values import (
    are_plain_atoms,
    decode_values,
    encode_values,
    is_plain_json,
)
from tensordict_consolidate.memmap._files import Files
from tensordict_consolidate.memmap._folder import Folder
from tensordict_consolidate.memmap._meta import TEXT, Json, encoded, type_items
from tensordict_consolidate.memmap._names import (
    COLUMN_PICKLE,
    EXTENSION,
    META,
    OBJECT_FILE,
    SHARED_PICKLE,
    below,
)
from tensordict_consolidate.memmap._raw import Pieces, remove_file, replace_file
from tensordict_consolidate.memmap._text import TextCells, text_names, write_text
from tensordict_core import NonTensorStack
from tensordict_core.backend import Kind


class Objects(NamedTuple):
    """What a folder of objects holds.

    Attributes:
        kind: One of ``OBJECT_FOLDERS``.
        size: The batch size of a column. Of one object, the dimensions after those of its parent.
        cells: The object, or those of all rows.
        extension: Our items of its ``meta.json``.
    """

    kind: str
    size: Size
    cells: Any
    extension: Json

    @property
    def is_one(self) -> bool:
        """Whether there is one object for all rows."""
        return self.kind in (Kind.OBJECT, Kind.METADATA)


def is_text(cells: Any, limit: int) -> bool:
    """Tell whether a column takes more than ``limit`` bytes, and so suits offsets and UTF-8."""
    room, in_memory = limit - 8 * len(cells), isinstance(cells, list)
    if in_memory and set(map(type, cells)) <= {str}:
        return room < 0 or sum(map(len, cells)) > room
    try:
        for value in cells:
            room -= len(encode_row(value))
            if room < 0 and not in_memory:
                break
    except UnstorableError:  # Whoever loads a pickle should learn of it at once, not at some row.
        return False
    return bool(room < 0)


def json_files(objects: Objects, path: KeyPath, checksum: bool) -> dict[str, bytes]:
    """Return the files of an entry in format version 1, with ``meta.json`` last.

    Raises:
        UnstorableError: If a value can be neither encoded nor pickled.
    """
    is_column, values, files = objects.kind == Kind.COLUMN, objects.cells, {}
    data = NonTensorStack._of(values, objects.size).tolist() if is_column else values[0]
    extension: Json = {"portable": True} if objects.extension.get("portable") else {}
    meta = type_items(objects.kind)
    if is_column:
        meta.update(stack_dim=0, device=None)
    else:
        meta = {"_type": meta["_type"], "_metadata": None, "_is_non_tensor": True}
    if is_column or objects.size:
        extension["batch_size" if is_column else "extra_dims"] = list(objects.size)
    if are_plain_atoms(values) or all(map(is_plain_json, values)):
        meta["data"] = data
    else:
        dump = pickled(data if is_column else {"data": data}, path, 4)
        files[COLUMN_PICKLE if is_column else SHARED_PICKLE] = dump
        extension["pickle_crc32"] = crc32(dump)
        if is_column:
            meta["data"] = COLUMN_PICKLE
        with contextlib.suppress(UnstorableError):
            extension["values"] = encode_values(values)
    if checksum:
        extension["crc32"] = _checksum(meta, extension)
    if is_column:
        meta[EXTENSION] = {"version": 1, **extension}
    elif extension:
        # The PyPI release refuses any further item here, but lets this one hold anything.
        meta["_metadata"] = {EXTENSION: {"version": 1, **extension}}
    return {**files, META: encoded(meta, path)}


def replace_with_json(where: str, objects: Objects, path: KeyPath) -> None:
    """Rewrite a folder whose lock is held, in format version 1."""
    files = json_files(objects, path, "crc32" in objects.extension)
    for name, data in files.items():
        replace_file(f"{where}/{name}", (data,))
    _remove_all_but(where, files)


def replace_with_text(where: str, old: Objects, size: Size, rows: Rows, appended: bool) -> None:
    """Rewrite a folder whose lock is held, as offsets and UTF-8. The old files go last."""
    generation = old.extension["generation"] + 1 if old.kind == TEXT else 0
    crc = 0 if "crc32" in old.extension else None

    def put(name: str, pieces: Pieces) -> Any:
        return replace_file(f"{where}/{name}", pieces, sync=True, crc=crc)

    write_text(put, size, rows, {"generation": generation, "appended": appended})
    _remove_all_but(where, text_names(generation))


def _remove_all_but(where: str, kept: Iterable[str]) -> None:
    for name in set(filter(OBJECT_FILE.fullmatch, os.listdir(where))).difference(kept):
        remove_file(f"{where}/{name}")


def read_objects(folder: Folder, verify: bool = False) -> Objects:
    """Return what a folder of objects holds."""
    files, path, kind, extension = folder.files, folder.path, folder.kind, folder.extension
    if kind == TEXT:
        size = folder.shape(extension.get("batch_size"))
        return Objects(kind, size, TextCells(folder, size), extension)
    verify, is_column = verify and "crc32" in extension, kind == Kind.COLUMN
    if verify and extension["crc32"] != _checksum(folder.meta, extension):
        raise damaged_leaf(folder.source, path)
    values, data = None, folder.meta.get("data")
    if data == COLUMN_PICKLE if is_column else "data" not in folder.meta:
        name = below(folder.name, COLUMN_PICKLE if is_column else SHARED_PICKLE)
        nbytes = files.require(name, None, path)
        # Our encoding counts only beside the pickle that it was written with.
        is_ours = extension.get("pickle_crc32") == files.checksum(name, nbytes)
        if verify and not is_ours:
            raise damaged_leaf(files.at(name), path)
        if is_ours and type(extension.get("values")) is list:
            values = decode_values(extension["values"], folder.source, path)
        elif is_column:
            data = load_pickle(files, name, path, list)
        elif (data := load_pickle(files, name, path, dict).get("data", files)) is files:
            raise malformed(files.at(name), path, "the pickle holds no value")
    if is_column:
        stored = extension.get("batch_size")
        size = _nesting(data) if stored is None else folder.shape(stored)
        values = _flattened(data, size, folder) if values is None else values
    else:
        size = folder.shape(extension.get("extra_dims", []))
        values = [data] if values is None else values
    check_cell_count(len(values), kind, size, folder.source, path)
    return Objects(kind, size, values, {k: v for k, v in extension.items() if k != "values"})


def load_pickle(files: Files, name: str, path: KeyPath, expected: type) -> Any:
    """Load a pickle of the expected type, if the caller has allowed that."""
    size = files.require(name, None, path)
    value = unpickled(lambda: files.read(name, size), files.at(name), path, files.allow_pickle)
    if not isinstance(value, expected):
        raise malformed(files.at(name), path, f"its pickle does not hold a {expected.__name__}")
    return value


def _checksum(meta: Json, extension: Json) -> int:
    items = ("values", "pickle_crc32", "batch_size", "extra_dims")
    return json_checksum([meta.get("data"), *map(extension.get, items)])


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


def _flattened(data: Any, size: Size, folder: Folder) -> list[Any]:
    rows = [data]
    for length in size:
        if not all(isinstance(row, list) and len(row) == length for row in rows):
            raise folder.bad(f"its values are not lists of the shape {list(size)}")
        rows = [item for row in rows for item in row]
    return rows
