"""Reads and validates all the metadata of a directory, before any file is mapped."""

from __future__ import annotations

import os
import zlib
from typing import Any

import torch
from torch import Size, Tensor

from tensordict_consolidate.common.checks import (
    MAX_DIMS,
    check_batch,
    check_depth,
    check_metadata_size,
    malformed,
    read_dtype,
    read_names,
    read_shape,
)
from tensordict_consolidate.common.checksums import (
    altered_metadata,
)
from tensordict_consolidate.common.dtypes import from_buffer
from tensordict_consolidate.common.errors import (
    KeyPath,
    TruncatedError,
    brief,
    show_key,
)
from tensordict_consolidate.common.files import identity_of
from tensordict_consolidate.common.ragged import check_jagged_rows, common_shape, jagged_shape
from tensordict_consolidate.memmap._meta import (
    Json,
    class_name_of,
    extension_of,
    kind_of,
    parse_meta,
    read_text,
    records_of,
    structure_checksum,
)
from tensordict_consolidate.memmap._names import (
    FIELDS,
    META,
    SHARED_PICKLE,
    TABLE_SUFFIX,
    TENSOR_SUFFIX,
    existing_name,
    folded,
)
from tensordict_consolidate.memmap._objects import load_pickle, read_objects
from tensordict_consolidate.memmap._raw import regular_size
from tensordict_consolidate.memmap._tree import (
    OBJECT_FOLDERS,
    Folder,
    Kind,
    Leaf,
    Level,
    Objects,
)

_CONTAINERS = (Kind.DENSE, Kind.LAZY, Kind.TENSORCLASS)


class Reader:
    """Makes the description of the directory at ``root``.

    Args:
        root: An absolute path.
        allow_pickle: Whether pickled objects may be loaded.
        verify: Whether to compare non-tensor entries with their checksums.
        only: The keys that lead to the one subtree to read.
    """

    def __init__(
        self, root: str, allow_pickle: bool, verify: bool = False, only: tuple[str, ...] = ()
    ) -> None:
        self._root, self._allow_pickle, self._verify, self._only = root, allow_pickle, verify, only
        self._seen: set[object] = set()

    def tree(self) -> Folder:
        """Return the root folder, and all below it."""
        return self._folder("", (), Size())

    def _folder(self, folder: str, path: KeyPath, parent: Size) -> Folder:
        """Return a folder and all below it, given the batch size of the level that holds it."""
        where = os.path.join(self._root, folder)
        # A tensorclass adds a folder but no key, so only the folders bound the recursion.
        check_depth(path, self._root)
        check_depth(tuple(folder.split(os.sep)[2::2]), self._root)
        text, source = read_text(where, path), os.path.join(where, META)
        self._claim(identity_of(where), source, path)
        meta = parse_meta(text, source, path)
        kind = kind_of(meta)
        if kind in OBJECT_FOLDERS:
            objects = read_objects(
                meta, where, folder, path, parent, self._allow_pickle, self._verify
            )
            objects.stamp = zlib.crc32(text)
            check_batch(objects.batch_size, parent, source, path)
            return objects
        extension = extension_of(meta)
        level = Level(folder, path, kind, Size(), version=extension.get("version"))
        if type(extension.get("class")) is str:
            level.class_name = extension["class"]
        if kind is Kind.TENSORCLASS:
            self._tensorclass(level, meta, source, parent)
        elif kind is Kind.LAZY:
            self._lazy(level, meta, source)
        else:
            self._dense(level, meta, source)
        if kind is Kind.JAGGED:
            self._check_jagged(level, extension.get("ragged_dim"), source, parent)
        elif kind is Kind.UNBATCHED:
            _parts(level, [{"data"}], source)
        else:
            check_batch(level.batch_size, parent, source, path)
        return level

    def _claim(self, what: object, source: str, path: KeyPath) -> None:
        """Refuse two entries in one place. Links could otherwise make a tree endless."""
        if what in self._seen:
            raise malformed(source, path, "another entry is stored in the same place")
        self._seen.add(what)

    def _dense(self, level: Level, meta: Json, source: str) -> None:
        path, where = level.path, os.path.join(self._root, level.folder)
        level.batch_size = size = read_shape(meta.get("shape"), source, path)
        records = records_of(meta)
        if "_names" not in records:
            level.names = read_names(meta.get("_names"), len(size), source, path)
        keys = real_keys(meta, records, source, path)
        for stored, record in records.items():
            key = keys[stored]
            if len(path) < len(self._only) and key != self._only[len(path)]:
                continue
            is_leaf = "type" not in record
            name = existing_name(where, stored, TENSOR_SUFFIX if is_leaf else "")
            stem = os.path.join(level.folder, name)
            if is_leaf:
                level.entries[key] = self._leaf(record, stem, (*path, key), size, source)
            else:
                level.entries[key] = self._folder(stem, (*path, key), size)

    def _leaf(self, record: Json, stem: str, path: KeyPath, batch: Size, source: str) -> Leaf:
        dtype = read_dtype(record.get("dtype"), source, path)
        shape = read_shape(record.get("shape"), source, path)
        leaf = Leaf(stem + TENSOR_SUFFIX, path, dtype, shape, record.get("crc32"))
        is_nested = record.get("is_nested", False)
        if type(is_nested) is not bool:
            raise malformed(source, path, f"is_nested is {brief(is_nested)}")
        if is_nested:
            if len(shape) != 2 or not shape[0] or shape[1] >= MAX_DIMS:
                raise malformed(
                    source, path, f"{list(shape)} is not the shape of a table of shapes"
                )
            leaf.table = Leaf(
                stem + TABLE_SUFFIX, path, torch.int64, shape, record.get("shape_crc32")
            )
            self._check_file(leaf.table, source)
            leaf.rows = self._integers(leaf.table)
            rows = [read_shape(row, source, path) for row in leaf.rows.tolist()]
            leaf.shape = read_shape([sum(row.numel() for row in rows)], source, path)
            shape = Size([len(rows), *common_shape(rows)])
        check_batch(shape, batch, source, path)
        self._check_file(leaf, source)
        return leaf

    def _check_file(self, leaf: Leaf, source: str) -> None:
        if not leaf.nbytes:
            return
        file = os.path.join(self._root, leaf.file)
        self._claim(folded(leaf.file), source, leaf.path)
        size = regular_size(file)
        if size is None:
            raise TruncatedError(file, f"this file, which holds {show_key(leaf.path)}, is missing")
        if size < leaf.nbytes:
            cause = f"it has {size} bytes, and {show_key(leaf.path)} takes {leaf.nbytes}"
            raise TruncatedError(file, cause)

    def _integers(self, leaf: Leaf) -> Tensor:
        """Return a copy of a leaf that describes the rows of another."""
        file = os.path.join(self._root, leaf.file)
        check_metadata_size(leaf.nbytes, file)
        return read_copy(file, leaf)

    def _lazy(self, level: Level, meta: Json, source: str) -> None:
        path, extension = level.path, extension_of(meta)
        count = extension.get("count") if extension else self._member_count(level.folder)
        dim, name = meta.get("stack_dim"), meta.get("stack_dim_name")
        if (
            type(count) is not int
            or count < 0
            or type(dim) is not int
            or type(name) not in (str, type(None))
        ):
            raise malformed(source, path, "it does not describe a lazy stack")
        # A key reaches into every member, so the path to a subtree passes over their numbers.
        only, self._only = self._only, ()
        members = [
            self._container(
                os.path.join(level.folder, str(number)), (*path, number), Size(), source
            )
            for number in range(count)
        ]
        self._only = only
        level.entries, level.dim, level.dim_name = dict(enumerate(members)), dim, name
        sizes = [member.batch_size for member in members]
        if not members:
            if "batch_size" not in extension:
                raise TruncatedError(source, f"the members of {show_key(path)} are missing")
            level.batch_size = read_shape(extension["batch_size"], source, path)
        elif len(set(map(len, sizes))) == 1:
            inner = common_shape(sizes)
            level.batch_size = Size((*inner[:dim], count, *inner[dim:]))
        if not 0 <= dim < len(level.batch_size) or level.batch_size[dim] != count:
            raise malformed(source, path, f"its members do not stack along dimension {brief(dim)}")

    def _member_count(self, folder: str) -> int:
        """Count the members of a stack that stores no count. A gap shows as a missing member."""
        names = os.listdir(os.path.join(self._root, folder))
        return max((int(n) + 1 for n in names if n.isascii() and n.isdigit()), default=0)

    def _container(self, folder: str, path: KeyPath, parent: Size, source: str) -> Level:
        level = self._folder(folder, path, parent)
        if not isinstance(level, Level) or level.kind not in _CONTAINERS:
            raise malformed(source, path, "it is not a tensordict")
        return level

    def _tensorclass(self, level: Level, meta: Json, source: str, parent: Size) -> None:
        fields = self._container(os.path.join(level.folder, FIELDS), level.path, parent, source)
        level.entries, level.batch_size = {FIELDS: fields}, fields.batch_size
        level.class_name, level.version = class_name_of(meta), fields.version
        # Early PyPI releases keep the fields that are no tensors beside the name of the class.
        values = {key: value for key, value in meta.items() if key != "_type"}
        pickled = os.path.join(self._root, level.folder, SHARED_PICKLE)
        if fields.version is None and os.path.exists(pickled):
            values.update(load_pickle(pickled, level.path, self._allow_pickle, dict))
        for key, value in values.items():
            if value is not None and key not in fields.entries:
                if fields.kind is not Kind.DENSE:
                    raise malformed(source, level.path, f"the field {brief(key)} is misplaced")
                size = fields.batch_size
                fields.entries[key] = Objects(
                    "", (*level.path, key), Kind.SHARED, [value], size, len(size)
                )

    def _check_jagged(self, level: Level, dim: Any, source: str, parent: Size) -> None:
        found = _parts(level, [{"values", "offsets"}, {"values", "offsets", "lengths"}], source)
        parts = [found[name] for name in ("values", "offsets", "lengths") if name in found]
        shape = jagged_shape([(part.dtype, part.shape) for part in parts], dim, source, level.path)
        check_batch(shape, parent, source, level.path)
        bounds = [self._integers(part) for part in parts[1:]]
        check_jagged_rows(parts[0].shape[dim - 1], bounds, source, level.path)
        level.dim = dim


def real_keys(meta: Json, records: dict[str, Json], source: str, path: KeyPath) -> dict[str, str]:
    """Return the key of each record, after checking the records against their checksum."""
    extension = extension_of(meta)
    if not extension:
        return {key: key for key in records}
    count, aliases = extension.get("count"), extension.get("keys")
    # Records that another program has added come after ours.
    if type(count) is not int or extension.get("crc32") != structure_checksum(
        meta, list(records.items())[:count], extension
    ):
        raise altered_metadata(source, path)
    if type(aliases) is dict and all(type(key) is str for key in aliases.values()):
        keys = {stored: aliases.get(stored, stored) for stored in records}
        if len(set(keys.values())) == len(keys):
            return keys
    raise malformed(source, path, f"{brief(aliases)} does not give each entry a key of its own")


def read_copy(file: str, leaf: Leaf) -> Tensor:
    """Return the elements of a leaf in ordinary memory."""
    if not leaf.nbytes:
        return torch.empty(leaf.shape, dtype=leaf.dtype, device="cpu")
    with open(file, "rb") as opened:
        data = opened.read(leaf.nbytes)
    if len(data) < leaf.nbytes:
        raise TruncatedError(file, "it was cut short while it was being read")
    return from_buffer(data, leaf.dtype, leaf.shape)


def _parts(level: Level, allowed: list[set[str]], source: str) -> dict[str, Leaf]:
    """Return the dense tensors that one special tensor is made of."""
    parts = {k: e for k, e in level.entries.items() if isinstance(e, Leaf) and e.table is None}
    if not level.path or set(parts) not in allowed or len(parts) != len(level.entries):
        raise malformed(source, level.path, f"its parts are {brief(list(level.entries))}")
    return parts
