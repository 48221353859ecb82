"""Reads a tree from its files, and refuses whatever does not fit its metadata."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Size, Tensor

from tensordict_consolidate.common.checks import (
    MAX_DIMS,
    check_batch,
    check_depth,
    malformed,
    read_dtype,
    read_names,
    read_shape,
)
from tensordict_consolidate.common.checksums import damaged_leaf, missing_checksum, no_checksum
from tensordict_consolidate.common.errors import (
    KeyPath,
    MetadataError,
    TruncatedError,
    brief,
    show_key,
)
from tensordict_consolidate.common.ragged import common_shape, jagged_shape
from tensordict_consolidate.memmap._files import Files, release_pages
from tensordict_consolidate.memmap._meta import (
    OBJECT_FOLDERS,
    TENSORCLASS,
    TEXT,
    TYPES,
    Json,
    entries_of,
    extension_of,
    kind_of,
    type_of,
)
from tensordict_consolidate.memmap._names import (
    FIELDS,
    META,
    SHARED_PICKLE,
    TABLE_SUFFIX,
    TENSOR_SUFFIX,
    below,
    folded,
    stem_of,
)
from tensordict_consolidate.memmap._objects import load_pickle, read_objects
from tensordict_consolidate.memmap._text import text_names
from tensordict_core.backend import Entry, Kind, Level, Parts, build, is_branch

_ROWS_AT_ONCE = 1 << 18


class Leaf(NamedTuple):
    """One file of elements, as its record describes it."""

    name: str
    dtype: torch.dtype
    shape: Size

    @property
    def nbytes(self) -> int:
        """The size of the data."""
        return self.shape.numel() * self.dtype.itemsize


def leaf_of(record: Json, stem: str, source: str, path: KeyPath) -> Leaf:
    """Return what the record of a tensor says. Of a nested one, the shape is that of its table."""
    dtype = read_dtype(record.get("dtype"), source, path)
    shape, is_nested = read_shape(record.get("shape"), source, path), record.get("is_nested", False)
    if type(is_nested) is not bool:
        raise malformed(source, path, f"is_nested is {brief(is_nested)}")
    if is_nested and (len(shape) != 2 or not shape[0] or shape[1] >= MAX_DIMS):
        raise malformed(source, path, f"{list(shape)} is not the shape of a table of shapes")
    return Leaf(stem + TENSOR_SUFFIX, dtype, shape)


class Reader:
    """Builds the tensordict that some files hold.

    Args:
        files: The files.
        verify: Whether to compare all data with its checksums.
        blank: Give tensors without data, on this device.

    Attributes:
        version: The highest format version that was met, or ``None`` if none of ours.
        checksums: For each entry that was read, whether it has a checksum.
    """

    def __init__(self, files: Files, verify: bool = False, blank: str | None = None) -> None:
        self._files, self._verify, self._blank = files, verify, blank
        self._compares = verify and not files.has_checksums
        self._seen: set[object] = set()
        self._names: dict[str, str] = {}
        self._only: tuple[str, ...] = ()
        self.version: int | None = None
        self.checksums: dict[KeyPath, bool] = {}

    def tree(self, only: tuple[str, ...] = ()) -> Entry:
        """Return the root or, without reading the rest, the container that some keys lead to."""
        self._only = only
        entry = self._folder("", (), Size())
        for key in only:
            if entry._stack_dim is not None and key in map(str, range(len(entry._members()))):
                entry = entry._members()[int(key)]
            else:
                entry = entry._get(key) if key in entry._keys() else None
            if not is_branch(entry):
                raise ValueError(
                    f"{self._files.root} has no nested tensordict at the subpath {only}."
                )
        if self._verify and self._files.has_checksums:
            self._files.verify()
        elif self._verify and not all(self.checksums.values()):
            if not any(self.checksums.values()):
                raise no_checksum(self._files.root)
            raise missing_checksum(
                self._files.root, min(self.checksums, key=self.checksums.__getitem__)
            )
        return entry

    def _folder(self, folder: str, path: KeyPath, parent: Size) -> Entry:
        """Return the entry in a folder, given the batch size of the level that holds it."""
        meta = self._meta(folder, path)
        if kind_of(meta) in OBJECT_FOLDERS:
            return self._objects(folder, meta, path, parent)
        return self._files.assemble(folder, *self._level(folder, meta, path, parent))

    def _meta(self, folder: str, path: KeyPath) -> Json:
        # A tensorclass adds a folder but no key, so only the folders bound the recursion.
        check_depth(path, self._files.root)
        check_depth(tuple(folder.split("/")[2::2]), self._files.root)
        meta = self._files.meta(folder, path)
        self._claim(self._files.identity(folder), folder, path)
        if version := extension_of(meta).get("version"):
            self.version = max(self.version or 1, 2 if version == 2 else 1)
        return meta

    def _claim(self, what: object, name: str, path: KeyPath) -> None:
        """Refuse two entries in one place. Links could otherwise make a tree endless."""
        if what in self._seen:
            raise malformed(self._files.at(name), path, "another entry is stored in the same place")
        self._seen.add(what)

    def _level(self, folder: str, meta: Json, path: KeyPath, parent: Size) -> tuple[Level, Parts]:
        kind, extension, source = kind_of(meta), extension_of(meta), self._source(folder)
        if kind == TENSORCLASS:
            return self._tensorclass(folder, meta, path, parent)
        if kind in (Kind.JAGGED, Kind.UNBATCHED):
            return self._special(folder, meta, path, parent)
        cls = extension.get("class", None if type_of(meta) == TYPES.get(kind) else type_of(meta))
        if kind == Kind.LAZY:
            level, parts = self._lazy(folder, meta, path)
        elif kind == Kind.DENSE:
            level, parts = self._dense(folder, meta, path, parent)
        else:
            raise malformed(source, path, "it is not a tensordict")
        check_batch(level.batch_size, parent, source, path)
        return level._replace(cls=cls) if type(cls) is str else level, parts

    def _source(self, folder: str) -> str:
        return self._files.at(below(folder, META))

    def _dense(self, folder: str, meta: Json, path: KeyPath, parent: Size) -> tuple[Level, Parts]:
        source, only = self._source(folder), self._only[len(path) : len(path) + 1]
        stored = read_shape(meta.get("shape"), source, path)
        size, entries = _committed(stored, meta, parent), entries_of(meta, source, path)
        names = meta.get("_names")
        names = None if type(names) is dict else read_names(names, len(size), source, path)
        parts = {}
        for key, (name, record) in entries.items():
            if only and key not in only:
                continue
            stem, here = stem_of(folder, name, "type" not in record, self._files.size), (*path, key)
            if "type" in record:
                parts[key] = self._folder(stem, here, size)
                continue
            leaf = leaf_of(record, stem, source, here)
            if record.get("is_nested"):
                parts[key] = self._nested(leaf, record, here, size, stored, source)
            else:
                check_batch(leaf.shape, stored, source, here)
                self._check(leaf, record.get("crc32"), here)
                parts[key] = self._tensor(leaf, None if size == stored else size[0])
        return Level(Kind.DENSE, size, names), parts

    def _check(self, leaf: Leaf, crc: object, path: KeyPath) -> None:
        files, name = self._files, leaf.name
        if leaf.nbytes:
            files.require(name, leaf.nbytes, path)
            self._claim(name, name, path)
            # A copy to a caseless volume has made one file of two.
            twin = self._names.setdefault(folded(name), name)
            if twin != name and files.identity(twin) == files.identity(name):
                self._claim(twin, name, path)
        self.checksums[path] = crc is not None
        if self._compares and crc is not None and crc != files.checksum(name, leaf.nbytes):
            raise damaged_leaf(files.at(name), path)

    def _tensor(self, leaf: Leaf, rows: int | None = None, may_be_blank: bool = True) -> Tensor:
        shape = leaf.shape if rows is None else Size([rows, *leaf.shape[1:]])
        if self._blank is not None and (may_be_blank or self._blank != "meta"):
            return torch.empty(shape, dtype=leaf.dtype, device=self._blank)
        return self._files.tensor(leaf.name, leaf.dtype, shape)

    def _nested(
        self, leaf: Leaf, record: Json, path: KeyPath, size: Size, stored: Size, source: str
    ) -> Entry:
        table = Leaf(leaf.name.removesuffix(TENSOR_SUFFIX) + TABLE_SUFFIX, torch.int64, leaf.shape)
        self._check(table, record.get("shape_crc32"), path)
        # The rows of a table without columns take no bytes, so its file does not bound them.
        if not table.shape[1]:
            self._files.require(leaf.name, table.shape[0], path)
        sizes = self._files.integers(table.name, table.shape.numel(), path).reshape(table.shape)
        if (sizes < 0).any() or not sizes.clip(1).prod(1, dtype=float).sum() < 2**58:
            raise malformed(source, path, "its table holds a size that no tensor has")
        even = np.where((sizes == sizes[0]).all(0), sizes[0], -1).tolist()
        check_batch([len(sizes), *even], stored, source, path)
        leaf = leaf._replace(shape=Size([int(sizes.prod(1).sum())]))
        self._check(leaf, record.get("crc32"), path)
        sizes = sizes if size == stored else sizes[: size[0]]
        values = self._tensor(leaf, int(sizes.prod(1).sum()), may_be_blank=False)
        parts = {"values": values, "sizes": torch.from_numpy(sizes.copy())}
        return self._files.assemble("", Level(Kind.NESTED), parts)

    def _special(self, folder: str, meta: Json, path: KeyPath, parent: Size) -> tuple[Level, Parts]:
        """Read a jagged or an unbatched tensor."""
        source, kind, leaves = self._source(folder), kind_of(meta), {}
        entries = entries_of(meta, source, path)
        wanted = ["data"] if kind == Kind.UNBATCHED else ["values", "offsets"]
        wanted += ["lengths"] if kind == Kind.JAGGED and "lengths" in entries else []
        if not path or set(entries) != set(wanted):
            raise malformed(source, path, f"its parts are {brief(list(entries))}")
        for key in wanted:
            leaves[key] = leaf_of(entries[key][1], below(folder, key), source, path)
            self._check(leaves[key], entries[key][1].get("crc32"), path)
        if kind == Kind.UNBATCHED:
            return Level(kind, parent), {"data": self._tensor(leaves["data"])}
        dim: Any = extension_of(meta).get("ragged_dim")
        shape = jagged_shape([leaf[1:] for leaf in leaves.values()], dim, source, path)
        rows = _committed(Size(shape[:1]), meta, parent)[0]
        check_batch([rows, *shape[1:]], parent, source, path)
        values, *bounds = leaves.values()
        offsets, *lengths = [
            self._files.integers(leaf.name, leaf.shape[0], path, leaf.dtype.itemsize)
            for leaf in bounds
        ]
        if not _rows_fit(offsets[: rows + 1], lengths, values.shape[dim - 1]):
            cause = f"the rows of the jagged tensor {show_key(path)} lie outside its values"
            raise MetadataError(source, cause)
        cut = rows != shape[0] and dim == 1
        counts = {"values": int(offsets[rows]) if cut else None, "offsets": rows + 1}
        parts = {
            key: self._tensor(leaf, counts.get(key, rows), False) for key, leaf in leaves.items()
        }
        return Level(kind, dim=dim), parts

    def _lazy(self, folder: str, meta: Json, path: KeyPath) -> tuple[Level, Parts]:
        source, extension = self._source(folder), extension_of(meta)
        count, dim, name = extension.get("count"), meta.get("stack_dim"), meta.get("stack_dim_name")
        if not extension:  # A gap then shows as a missing member.
            numbers = filter(str.isdecimal, self._files.listing(folder))
            count = max(map(int, numbers), default=-1) + 1
        if type(count) is not int or type(dim) is not int or type(name) not in (str, type(None)):
            raise malformed(source, path, "it does not describe a lazy stack")
        # A key reaches into every member, so the path to a subtree passes over their numbers.
        only, self._only = self._only, ()
        members = {n: self._folder(below(folder, str(n)), (*path, n), Size()) for n in range(count)}
        self._only, size = only, Size()
        if not all(map(is_branch, members.values())):
            raise malformed(source, path, "a member is not a tensordict")
        sizes = [member._batch_size for member in members.values()]
        if not members:
            if "batch_size" not in extension:
                raise TruncatedError(source, f"the members of {show_key(path)} are missing")
            size = read_shape(extension["batch_size"], source, path)
        elif len(set(map(len, sizes))) == 1:
            inner = common_shape(sizes)
            size = Size((*inner[:dim], count, *inner[dim:]))
        if not 0 <= dim < len(size) or size[dim] != count:
            raise malformed(source, path, f"its members do not stack along dimension {brief(dim)}")
        names = tuple(name if at == dim else None for at in range(len(size)))
        return Level(Kind.LAZY, size, names if name else None, dim=dim), members

    def _tensorclass(
        self, folder: str, meta: Json, path: KeyPath, parent: Size
    ) -> tuple[Level, Parts]:
        fields = self._meta(below(folder, FIELDS), path)
        level, parts = self._level(below(folder, FIELDS), fields, path, parent)
        # Early PyPI releases keep the fields that are no tensors beside the name of the class.
        values = {key: value for key, value in meta.items() if key != "_type"}
        pickled = below(folder, SHARED_PICKLE)
        if not extension_of(fields) and self._files.size(pickled) is not None:
            values.update(load_pickle(self._files, pickled, path, dict))
        for key, value in values.items():
            if value is not None and key not in parts and level.kind == Kind.DENSE:
                parts[key] = build(Level(Kind.OBJECT, level.batch_size), {"cells": [value]})
                self.checksums[*path, key] = False
            elif value is not None and key not in parts:
                raise malformed(self._source(folder), path, f"the field {brief(key)} is misplaced")
        return level._replace(cls=type_of(meta)), parts

    def _objects(self, folder: str, meta: Json, path: KeyPath, parent: Size) -> Entry:
        files = self._files
        objects = read_objects(files, folder, meta, path, self._verify)
        kind, size, cells, extension = objects
        self.checksums[path] = "crc32" in extension
        if kind == TEXT:
            if self._verify:
                self._verify_text(folder, path, cells, extension)
            kind, size = Kind.COLUMN, _committed(size, meta, parent)
            cells.offsets = cells.offsets[: size.numel() + 1]
        elif kind != Kind.COLUMN:
            size = parent + size
        check_batch(size, parent, self._source(folder), path)
        return build(Level(kind, size), {"cells": files.cells(folder, path, objects, size)})

    def _verify_text(self, folder: str, path: KeyPath, cells: Any, extension: Json) -> None:
        offsets, data, edits = (below(folder, n) for n in text_names(extension["generation"]))
        if "crc32" in extension and len(cells.slots):
            raise damaged_leaf(self._files.at(edits), path)
        for name, part, item in (
            (offsets, cells.offsets, "offsets_crc32"),
            (data, cells.data, "crc32"),
        ):
            self._check(Leaf(name, torch.uint8, Size([part.nbytes])), extension.get(item), path)
        cells.verify()


def _committed(size: Size, meta: Json, parent: Size) -> Size:
    """Leave out the rows that an append has given a folder, and not yet the level above it."""
    is_ahead = parent and size and size[0] > parent[0] and extension_of(meta).get("appended")
    return Size([parent[0], *size[1:]]) if is_ahead else size


def _rows_fit(offsets: Any, lengths: list[Any], total: int) -> bool:
    """Tell, in bounded memory, whether jagged rows lie within their values: torch trusts them."""
    for start in range(0, len(offsets), _ROWS_AT_ONCE):
        some = offsets[start : start + _ROWS_AT_ONCE + 1].astype(np.int64, copy=False)
        starts = some[:-1] if lengths else some
        if len(starts) and not 0 <= starts.min() <= starts.max() <= total:
            return False
        sizes = lengths[0][start : start + len(starts)] if lengths else np.diff(some)
        if ((sizes < 0) | (sizes > total - some[:-1])).any():
            return False
        release_pages(offsets)
    return True
