"""Lists the files of a tensordict. What a reader would refuse is refused here, before a write."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch import Size, Tensor

from tensordict_consolidate.common.checks import MAX_DIMS, check_write_depth
from tensordict_consolidate.common.dtypes import check_storable
from tensordict_consolidate.common.errors import KeyPath, UnstorableError, show_key
from tensordict_consolidate.common.mapped import origin_of
from tensordict_consolidate.common.streaming import Source, source_of, unread_entries
from tensordict_consolidate.memmap._cells import FolderCells
from tensordict_consolidate.memmap._files import Files
from tensordict_consolidate.memmap._folder import Folder, Leaf
from tensordict_consolidate.memmap._meta import TYPES, Json, type_items, type_name
from tensordict_consolidate.memmap._names import (
    EXTENSION,
    FIELDS,
    TABLE_SUFFIX,
    TENSOR_SUFFIX,
    Namer,
    below,
    escape,
)
from tensordict_consolidate.memmap._objects import Objects, read_objects
from tensordict_core import UnbatchedTensor
from tensordict_core.backend import Kind, Level, Node, Stub, build, class_name, split

# Builds an entry over the files, once they are written.
Maker: TypeAlias = Callable[[Files], Any]


@dataclass(slots=True)
class TensorFile(Leaf):
    """One file of elements that is to be written.

    Attributes:
        source: Its values. Without any, it gets zeros.
        original: The tensor that is being saved, which may be in its place already.
        reuse: A file that it takes over, with its content.
    """

    source: Source | None = None
    original: Tensor | None = None
    reuse: str | None = None


def suffixes(value: Any) -> tuple[str, ...]:
    """Return the endings of the files, or of the folder, that an entry takes."""
    if isinstance(value, (Node, UnbatchedTensor)) or getattr(value, "layout", 0) is torch.jagged:
        return ("",)
    return (TENSOR_SUFFIX, TABLE_SUFFIX) if getattr(value, "is_nested", False) else (TENSOR_SUFFIX,)


class Plan:
    """The content of a tree of files.

    Args:
        root: The directory or the archive that they go to, for messages.
        in_directory: Whether the rules of its volume apply to their names.
        with_data: If false, only the shapes and dtypes of the tensors count.

    Attributes:
        levels: The ``meta.json`` of each folder with entries, children first, and its key.
        objects: Each non-tensor entry by its folder, and its key.
        differs: Whether this is more than the stored tree that it reopens.
    """

    def __init__(self, root: str | None, in_directory: bool, with_data: bool) -> None:
        self._root, self._with_data = root, with_data
        self._volume = root if in_directory else None
        self.levels: dict[str, tuple[Json, KeyPath]] = {}
        self.objects: dict[str, tuple[Objects, KeyPath]] = {}
        self.tensors: list[TensorFile] = []
        self.differs = False

    def add(
        self, value: Any, stem: str, path: KeyPath, ndim: int, old: Any = None
    ) -> tuple[Json, Maker]:
        """Plan an entry below ``ndim`` batch dimensions, which keeps the rows of ``old``.

        Returns:
            Its record, and what builds it.
        """
        self.differs |= old is None
        if suffixes(value) == (TENSOR_SUFFIX,):
            return self._dense(value, stem, path, old, self._with_data)
        check_write_depth(len(path))
        has_holes = getattr(old, "layout", 0) is torch.jagged and old.lengths() is not None
        level, parts = split(value, read=False, compact=not has_holes)
        _check_shape(level.batch_size, path)
        if level.kind in Kind.OBJECTS:
            return self._objects(level, parts["cells"], stem, path, ndim, old)
        if Stub in map(type, parts.values()):
            parts = unread_entries(value)
        stored = {} if old is None else self._stored_parts(level, parts, old, path)
        if level.kind == Kind.NESTED:
            return self._nested(level, parts, stem, path, stored)
        folder, name = stem, TYPES[level.kind]
        if getattr(level.cls, "_is_tensorclass", False):
            folder, name = below(stem, FIELDS), class_name(type(value))
        fill = self._members if level.kind == Kind.LAZY else self._entries
        meta, makers = fill(level, parts, folder, path, stored)
        if level.cls is not None:
            meta[EXTENSION]["class"] = class_name(level.cls)
        self.levels[folder] = meta, path
        if folder != stem:
            self.levels[stem] = {"_type": f"<class '{name}'>"}, path

        def make(files: Files) -> Any:
            return files.assemble(stem, level, {key: make(files) for key, make in makers.items()})

        return {"type": name.rpartition(".")[2]}, make

    def _members(
        self, level: Level, members: Any, folder: str, path: KeyPath, stored: Any
    ) -> tuple[Json, dict[Any, Maker]]:
        makers = {
            n: self.add(member, below(folder, str(n)), (*path, n), 0, stored.get(n))[1]
            for n, member in members.items()
        }
        extension: Json = {"version": 1, "count": len(members)}
        if not members:
            extension["batch_size"] = list(level.batch_size)
        name = level.names and level.names[level.dim]
        stack = {"stack_dim": level.dim, "stack_dim_name": name, EXTENSION: extension}
        return {**type_items(Kind.LAZY), **stack}, makers

    def _entries(
        self, level: Level, entries: Any, folder: str, path: KeyPath, stored: Any
    ) -> tuple[Json, dict[Any, Maker]]:
        namer = Namer(entries, level.names is not None, self._volume)
        size = level.batch_size if level.kind == Kind.DENSE else Size()
        meta: Json = {}
        makers, aliases = {}, {}
        for key, value in entries.items():
            name, old = namer.claim(key, suffixes(value)), stored.get(key)
            stem = below(folder, escape(name))
            if level.kind == Kind.DENSE:
                meta[name], makers[key] = self.add(value, stem, (*path, key), len(size), old)
            else:
                # Offsets and lengths are part of the shape, so they are always written.
                with_data = self._with_data or key in ("offsets", "lengths")
                meta[name], makers[key] = self._dense(value, stem, path, old, with_data)
            if name != key:
                aliases[name] = key
        meta.update(shape=list(size), device="cpu")
        if level.names is not None:
            meta["_names"] = list(level.names)
        for name, item in type_items(level.kind).items():
            meta.setdefault(name, item)
        ragged = {"ragged_dim": level.dim} if level.kind == Kind.JAGGED else {}
        return {**meta, EXTENSION: {"version": 1, "keys": aliases, **ragged}}, makers

    def _dense(
        self, value: Any, stem: str, path: KeyPath, old: Any, with_data: bool
    ) -> tuple[Json, Maker]:
        _check_shape(value.shape, path)
        form = {"shape": list(value.shape), "dtype": str(value.dtype), "is_nested": False}
        record: Json = {"device": "cpu", **form}
        file = TensorFile(stem + TENSOR_SUFFIX, value.dtype, value.shape, path, record)
        if isinstance(value, Source):
            file.source = value if with_data else None
        elif with_data or not value.is_meta:
            check_storable(value, path)
            file.source, file.original = (source_of(value), value) if with_data else (None, None)
        if old is not None:
            if suffixes(old) != (TENSOR_SUFFIX,) or old.dtype != value.dtype:
                raise self._misfit(path, old)
            self._check_rows(value.shape, old.shape, path, old)
            file.source = file.original = None
            file.reuse = getattr(origin_of(old), "path", None) if old.numel() else None
        self.tensors.append(file)
        return record, lambda files: files.written(file)

    def _nested(
        self, level: Level, parts: Any, stem: str, path: KeyPath, stored: Any
    ) -> tuple[Json, Maker]:
        sizes = parts["sizes"].clone()
        if not len(sizes):
            raise UnstorableError(f"Cannot store {show_key(path)}: a nested tensor with no rows.")
        old = stored.get("values")
        record, values = self._dense(parts["values"], stem, path, old, self._with_data)
        record.update(shape=list(sizes.shape), is_nested=True)
        table = stem + TABLE_SUFFIX, torch.int64, sizes.shape, path
        self.tensors.append(TensorFile(*table, record, "shape_crc32", source_of(sizes)))

        def make(files: Files) -> Any:
            return files.assemble("", level, {"values": values(files), "sizes": sizes})

        return record, make

    def _objects(
        self, level: Level, cells: Any, folder: str, path: KeyPath, ndim: int, old: Any
    ) -> tuple[Json, Maker]:
        size = level.batch_size
        if old is not None:
            level, cells = self._stored_objects(level, cells, old, path)
        if isinstance(cells, FolderCells):
            cells = cells.stored()
        own = size if level.kind == Kind.COLUMN else size[ndim:]
        copy = list(cells) if isinstance(cells, list) else cells
        self.objects[folder] = Objects(level.kind, own, copy, {}), path

        def make(files: Files) -> Any:
            objects = self.objects[folder][0]
            if objects.cells is None:
                objects = read_objects(Folder(files, folder, path))
            cells = files.cells(folder, path, objects, size)
            return build(Level(level.kind, size), {"cells": cells})

        return {"type": type_name(level.kind)}, make

    def _stored_objects(self, level: Level, cells: Any, old: Any, path: KeyPath) -> Any:
        """Return the objects that are stored, and after them those of the rows that are new."""
        if not getattr(old, "_is_objects", False):
            raise self._misfit(path, old)
        self._check_rows(level.batch_size, old._batch_size, path, old)
        was, parts = split(old)
        count, stored = level.batch_size.numel(), parts["cells"]
        if count > old._batch_size.numel() and Kind.COLUMN in (was.kind, level.kind):
            new = list(cells) if level.kind == Kind.COLUMN else cells * count
            return level._replace(kind=Kind.COLUMN), old._flat() + new[old._batch_size.numel() :]
        return level._replace(kind=was.kind), stored

    def _stored_parts(self, level: Level, parts: Any, old: Any, path: KeyPath) -> Any:
        """Return the parts of a stored entry, all of which the new one has room for."""
        if suffixes(old) == (TENSOR_SUFFIX,):
            raise self._misfit(path, old)
        was, stored = split(old)
        if (was.kind, was.dim) != (level.kind, level.dim):
            raise self._misfit(path, old)
        for key, part in stored.items():
            if key not in parts:
                raise self._misfit((*path, key), part)
            is_shape = was.kind in (Kind.JAGGED, Kind.NESTED) and key != "values"
            if is_shape and not part.equal(parts[key].to(part)):
                raise self._misfit(path, old)
        self.differs |= (was.batch_size, was.names) != (level.batch_size, level.names)
        return stored

    def _check_rows(self, new: Size, stored: Size, path: KeyPath, old: Any) -> None:
        if new[1:] != stored[1:] or len(new) != len(stored) or new[:1] < stored[:1]:
            raise self._misfit(path, old)
        self.differs |= new != stored

    def _misfit(self, path: KeyPath, old: Any) -> RuntimeError:
        is_plain = isinstance(old, Tensor) and not old.is_nested
        form = f"{old.dtype} of shape {list(old.shape)}" if is_plain else f"a {type(old).__name__}"
        return RuntimeError(
            f"{self._root} already holds {show_key(path)} as {form}, and this layout has no room "
            "for those rows. Allocate elsewhere, or remove the stored data first."
        )


def _check_shape(shape: Size, path: KeyPath) -> None:
    if len(shape) > MAX_DIMS:
        raise UnstorableError(f"Cannot store {show_key(path)}, of the shape {list(shape)}.")
