"""Reads a tree from its files, and refuses whatever does not fit its metadata."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Size, Tensor

from tensordict_consolidate.common.checks import check_batch, malformed, read_names
from tensordict_consolidate.common.checksums import damaged_leaf, missing_checksum, no_checksum
from tensordict_consolidate.common.errors import (
    KeyPath,
    PickleRefusedError,
    TruncatedError,
    brief,
    show_key,
)
from tensordict_consolidate.common.ragged import check_jagged_rows, jagged_shape, stack_level
from tensordict_consolidate.memmap._files import Files
from tensordict_consolidate.memmap._folder import Folder, Leaf
from tensordict_consolidate.memmap._meta import OBJECT_FOLDERS, TENSORCLASS, TEXT, TYPES, type_of
from tensordict_consolidate.memmap._names import FIELDS, SHARED_PICKLE, below, folded
from tensordict_consolidate.memmap._objects import load_pickle, read_objects
from tensordict_consolidate.memmap._text import TextCells, text_leaves
from tensordict_core.backend import Entry, Kind, Level, Parts, build, is_branch


class Reader:
    """Builds the tensordict that some files hold.

    Args:
        files: The files.
        verify: Whether to compare all data with its checksums.
        blank: Give tensors without data, on this device.
        compare: Compare what has a checksum, for a caller that only wants the errors. Pickles
            that are not allowed are passed over.

    Attributes:
        version: The highest format version that was met, or ``None`` if none of ours.
        checksums: For each entry that was read, whether it has a checksum.
    """

    def __init__(
        self, files: Files, verify: bool = False, blank: str | None = None, compare: bool = False
    ) -> None:
        self._files, self._verify, self._blank = files, verify, blank
        self._compares = (verify or compare) and not files.has_checksums
        self._skips_pickles = compare
        self._seen: set[object] = set()
        self._names: dict[str, str] = {}
        self._only: tuple[str, ...] = ()
        self.version: int | None = None
        self.checksums: dict[KeyPath, bool] = {}

    def tree(self, only: tuple[str, ...] = ()) -> Entry:
        """Return the root or, without reading the rest, the container that some keys lead to."""
        files, self._only = self._files, only
        entry = self._entry(Folder(files), Size())
        for key in only:
            if entry._stack_dim is not None and key in map(str, range(len(entry._members()))):
                entry = entry._members()[int(key)]
            else:
                entry = entry._get(key) if key in entry._keys() else None
            if not is_branch(entry):
                raise ValueError(f"{files.root} has no nested tensordict at the subpath {only}.")
        if self._verify and files.has_checksums:
            files.verify()
        elif self._verify and (unchecked := [p for p, has in self.checksums.items() if not has]):
            if len(unchecked) == len(self.checksums):
                raise no_checksum(files.root)
            raise missing_checksum(files.root, unchecked[0])
        return entry

    def _entry(self, folder: Folder, parent: Size) -> Entry:
        """Return the entry in a folder, given the batch size of the level that holds it."""
        if folder.kind in OBJECT_FOLDERS:
            return self._objects(folder, parent)
        return self._files.assemble(folder.name, *self._level(folder, parent))

    def _visit(self, folder: Folder) -> None:
        self._claim(self._files.identity(folder.name), folder.name, folder.path)
        if version := folder.extension.get("version"):
            self.version = max(self.version or 1, 2 if version == 2 else 1)

    def _claim(self, what: object, name: str, path: KeyPath) -> None:
        """Refuse two entries in one place. Links could otherwise make a tree endless."""
        if what in self._seen:
            raise malformed(self._files.at(name), path, "another entry is stored in the same place")
        self._seen.add(what)

    def _level(self, folder: Folder, parent: Size) -> tuple[Level, Parts]:
        self._visit(folder)
        kind, stored_type = folder.kind, type_of(folder.meta)
        if kind == TENSORCLASS:
            return self._tensorclass(folder, parent)
        if kind in (Kind.JAGGED, Kind.UNBATCHED):
            return self._special(folder, parent)
        if kind not in (Kind.DENSE, Kind.LAZY):
            raise folder.bad("it is not a tensordict")
        level, parts = self._lazy(folder) if kind == Kind.LAZY else self._dense(folder, parent)
        check_batch(level.batch_size, parent, folder.source, folder.path)
        cls = folder.extension.get("class", None if stored_type == TYPES[kind] else stored_type)
        return level._replace(cls=cls) if type(cls) is str else level, parts

    def _dense(self, folder: Folder, parent: Size) -> tuple[Level, Parts]:
        source, path, names = folder.source, folder.path, folder.meta.get("_names")
        stored = folder.shape(folder.meta.get("shape"))
        size, only = _committed(stored, folder, parent), self._only[len(path) : len(path) + 1]
        keys = [key for key in folder.entries if not only or key in only]
        names = None if type(names) is dict else read_names(names, len(size), source, path)
        parts = {}
        for key in keys:
            entry = folder.entry(key)
            if isinstance(entry, Folder):
                parts[key] = self._entry(entry, size)
            elif entry.record.get("is_nested"):
                parts[key] = self._nested(entry, size, stored, source)
            else:
                check_batch(entry.shape, stored, source, entry.path)
                self._check(entry)
                parts[key] = self._tensor(entry, None if size == stored else size[0])
        return Level(Kind.DENSE, size, names), parts

    def _check(self, leaf: Leaf) -> None:
        files, name, path, crc = self._files, leaf.name, leaf.path, leaf.record.get(leaf.crc_item)
        if nbytes := leaf.nbytes:
            files.require(name, nbytes, path)
            self._claim(name, name, path)
            # A copy to a caseless volume has made one file of two.
            twin = self._names.setdefault(folded(name), name)
            if twin != name and files.identity(twin) == files.identity(name):
                self._claim(twin, name, path)
        self.checksums[path] = crc is not None
        if self._compares and crc is not None and crc != files.checksum(name, nbytes):
            raise damaged_leaf(files.at(name), path)

    def _tensor(self, leaf: Leaf, rows: int | None = None, may_be_blank: bool = True) -> Tensor:
        shape = leaf.shape if rows is None else Size([rows, *leaf.shape[1:]])
        if self._blank is not None and (may_be_blank or self._blank != "meta"):
            return torch.empty(shape, dtype=leaf.dtype, device=self._blank)
        return self._files.tensor(leaf.name, leaf.dtype, shape)

    def _nested(self, leaf: Leaf, size: Size, stored: Size, source: str) -> Entry:
        table, path = leaf.table(), leaf.path
        self._check(table)
        # The rows of a table without columns take no bytes, so its file does not bound them.
        if not table.shape[1]:
            self._files.require(leaf.name, table.shape[0], path)
        sizes = self._files.integers(table.name, table.shape.numel(), path).reshape(table.shape)
        if (sizes < 0).any() or not sizes.clip(1).prod(1, dtype=float).sum() < 2**58:
            raise malformed(source, path, "its table holds a size that no tensor has")
        even = np.where((sizes == sizes[0]).all(0), sizes[0], -1).tolist()
        check_batch([len(sizes), *even], stored, source, path)
        self._check(leaf := replace(leaf, shape=Size([int(sizes.prod(1).sum())])))
        sizes = sizes if size == stored else sizes[: size[0]]
        values = self._tensor(leaf, int(sizes.prod(1).sum()), may_be_blank=False)
        parts = {"values": values, "sizes": torch.from_numpy(sizes.copy())}
        return self._files.assemble("", Level(Kind.NESTED), parts)

    def _special(self, folder: Folder, parent: Size) -> tuple[Level, Parts]:
        """Read a jagged or an unbatched tensor."""
        source, path, kind = folder.source, folder.path, folder.kind
        wanted = ["data"] if kind == Kind.UNBATCHED else ["values", "offsets"]
        wanted += ["lengths"] if kind == Kind.JAGGED and "lengths" in folder.entries else []
        if not path or set(folder.entries) != set(wanted):
            raise folder.bad(f"its parts are {brief(list(folder.entries))}")
        values, *bounds = leaves = list(map(folder.part, wanted))
        for leaf in leaves:
            self._check(leaf)
        if kind == Kind.UNBATCHED:
            return Level(kind, parent), {"data": self._tensor(values)}
        dim: Any = folder.extension.get("ragged_dim")
        shape = jagged_shape([(leaf.dtype, leaf.shape) for leaf in leaves], dim, source, path)
        rows = _committed(Size(shape[:1]), folder, parent)[0]
        check_batch([rows, *shape[1:]], parent, source, path)
        counts = [rows + 1, rows]
        integers = [
            self._files.integers(leaf.name, count, path, leaf.dtype.itemsize)
            for leaf, count in zip(bounds, counts)
        ]
        check_jagged_rows(values.shape[dim - 1], integers, source, path)
        kept = int(integers[0][rows]) if rows != shape[0] and dim == 1 else None
        tensors = [self._tensor(leaf, count, False) for leaf, count in zip(leaves, [kept, *counts])]
        return Level(kind, dim=dim), dict(zip(wanted, tensors))

    def _lazy(self, folder: Folder) -> tuple[Level, Parts]:
        files, path, meta, extension = self._files, folder.path, folder.meta, folder.extension
        count, dim, name = extension.get("count"), meta.get("stack_dim"), meta.get("stack_dim_name")
        if not extension:  # A gap then shows as a missing member.
            count = max(map(int, filter(str.isdecimal, files.listing(folder.name))), default=-1) + 1
        if type(count) is not int or type(dim) is not int:
            raise folder.bad("it does not describe a lazy stack")
        # A key reaches into every member, so the path to a subtree passes over their numbers.
        only, self._only = self._only, ()
        folders = (Folder(files, below(folder.name, str(n)), (*path, n)) for n in range(count))
        members = [self._entry(member, Size()) for member in folders]
        self._only = only
        if not all(map(is_branch, members)):
            raise folder.bad("a member is not a tensordict")
        if not members and "batch_size" not in extension:
            raise TruncatedError(folder.source, f"the members of {show_key(path)} are missing")
        own = Size() if members else folder.shape(extension["batch_size"])
        sizes, inner = [member._batch_size for member in members], own[:dim] + own[dim + 1 :]
        level = stack_level(sizes, dim, name, folder.source, path, inner)
        if not members and (count or level.batch_size != own):
            raise folder.bad(f"its members do not stack along dimension {dim}")
        return level, dict(enumerate(members))

    def _tensorclass(self, folder: Folder, parent: Size) -> tuple[Level, Parts]:
        fields = Folder(self._files, below(folder.name, FIELDS), folder.path)
        level, parts = self._level(fields, parent)
        # Early PyPI releases keep the fields that are no tensors beside the name of the class.
        values = {key: value for key, value in folder.meta.items() if key != "_type"}
        pickled = below(folder.name, SHARED_PICKLE)
        if not fields.extension and self._files.size(pickled) is not None:
            values.update(load_pickle(self._files, pickled, folder.path, dict))
        for key, value in values.items():
            if value is not None and key not in parts:
                if level.kind != Kind.DENSE:
                    raise folder.bad(f"the field {brief(key)} is misplaced")
                parts[key] = build(Level(Kind.OBJECT, level.batch_size), {"cells": [value]})
                self.checksums[*folder.path, key] = False
        return level._replace(cls=type_of(folder.meta)), parts

    def _objects(self, folder: Folder, parent: Size) -> Entry:
        self._visit(folder)
        try:
            objects = read_objects(folder, self._verify or self._compares)
        except PickleRefusedError:
            if not self._skips_pickles:
                raise
            return build(Level(Kind.OBJECT, parent), {"cells": [None]})
        kind, size, cells, extension = objects
        self.checksums[folder.path] = "crc32" in extension
        if kind == TEXT:
            if self._verify or self._compares:
                self._verify_text(folder, cells)
            kind, size = Kind.COLUMN, _committed(size, folder, parent)
            cells.offsets = cells.offsets[: size.numel() + 1]
        elif kind != Kind.COLUMN:
            size = parent + size
        check_batch(size, parent, folder.source, folder.path)
        cells = self._files.cells(folder.name, folder.path, objects, size)
        return build(Level(kind, size), {"cells": cells})

    def _verify_text(self, folder: Folder, cells: TextCells) -> None:
        if self._compares and "crc32" in folder.extension and len(cells.slots):
            raise damaged_leaf(cells.edits_file, folder.path)
        for leaf in text_leaves(folder, len(cells), len(cells.data)):
            self._check(leaf)
        cells.verify()


def _committed(size: Size, folder: Folder, parent: Size) -> Size:
    """Leave out the rows that an append has given a folder, and not yet the level above it."""
    is_ahead = parent and size and size[0] > parent[0] and folder.extension.get("appended")
    return Size([parent[0], *size[1:]]) if is_ahead else size
