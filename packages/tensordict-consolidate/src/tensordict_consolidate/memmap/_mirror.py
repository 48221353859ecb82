"""Carries in-place writes of Python objects to their folder, as a mapping does for tensors."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import zlib
from collections.abc import Sequence
from typing import Any

from tensordict_consolidate.common.errors import show_key
from tensordict_consolidate.common.files import replacing
from tensordict_consolidate.common.mapped import FileOrigin
from tensordict_consolidate.memmap._meta import parse_meta, read_text
from tensordict_consolidate.memmap._names import COLUMN_PICKLE, META, NEXT, SHARED_PICKLE
from tensordict_consolidate.memmap._objects import object_files, read_objects
from tensordict_consolidate.memmap._raw import one_writer
from tensordict_consolidate.memmap._tree import OBJECT_FOLDERS, Kind, Objects
from tensordict_core.backend import StoredCells, moved_names


class FolderCells(StoredCells):
    """Rewrites the folder of one non-tensor entry after each write to it, or to a view of it.

    Args:
        root: The directory of the tree.
        stored: What the folder holds, which this object keeps up to date.
        witness: A tensor file of the same tree. Once that is replaced, the tree is another.
        allow_pickle: Whether a pickle that another process has written there may be loaded.
    """

    def __init__(
        self,
        root: str,
        stored: Objects,
        witness: FileOrigin | None,
        allow_pickle: bool,
    ) -> None:
        self._root, self._where = root, os.path.join(root, stored.folder)
        self._stored = stored
        self._witness, self._allow_pickle = witness, allow_pickle

    def __len__(self) -> int:
        return len(self._stored.values)

    def __reduce__(self) -> tuple[Any, ...]:
        return FolderCells, (self._root, self._stored, self._witness, self._allow_pickle)

    def read(self, positions: Sequence[int]) -> list[Any]:
        """Return the objects at some positions."""
        return [self._stored.values[at] for at in positions]

    def check_spread(self, count: int, values: Sequence[Any]) -> None:
        """Refuse a write that could not reach the folder."""
        self.check((), values)

    def spread(self, count: int) -> StoredCells:
        """Hold one object for each row."""
        self._stored = dataclasses.replace(
            self._stored, kind=Kind.COLUMN, values=self._stored.values * count, stamp=-1
        )
        return self

    def check(self, positions: Sequence[int], values: Sequence[Any]) -> None:
        """Refuse a write that could not reach the folder."""
        stored = self._stored
        if os.path.isdir(os.path.join(self._root, NEXT)):
            raise self._refusal("while a save is unfinished. Call memmap_() to finish it")
        if self._witness is not None and not self._witness.is_current():
            raise self._refusal("because the directory was replaced. Call memmap_refresh_() first")
        self._on_disk()
        object_files(dataclasses.replace(stored, kind=Kind.SHARED, values=[list(values)]))

    def write(self, positions: Sequence[int], values: Sequence[Any]) -> None:
        """Store the objects, keeping the rows that other processes have written meanwhile."""
        with one_writer(self._where):
            new = dataclasses.replace(self._stored)
            new.values = list(_rows(self._on_disk()) if new.kind is Kind.COLUMN else new.values)
            for at, value in zip(positions, values, strict=True):
                new.values[at] = value
            self._store(new)
        self._stored = new

    def _on_disk(self) -> Objects:
        stored = self._stored
        text = read_text(self._where, stored.path)
        if zlib.crc32(text) == stored.stamp:
            return stored
        meta = parse_meta(text, os.path.join(self._where, META), stored.path)
        parent = stored.batch_size[: stored.parent_ndim]
        found = read_objects(
            meta, self._where, stored.folder, stored.path, parent, self._allow_pickle, False
        )
        if found.kind not in OBJECT_FOLDERS or found.batch_size != stored.batch_size:
            raise self._refusal("because it has changed on disk. Call memmap_refresh_() first")
        return found

    def _store(self, entry: Objects) -> None:
        files = object_files(entry)
        for name, data in files.items():
            with replacing(os.path.join(self._where, name), sync=False) as draft:
                draft.write_bytes(data)
        for name in {SHARED_PICKLE, COLUMN_PICKLE}.difference(files):
            with contextlib.suppress(FileNotFoundError):
                os.unlink(os.path.join(self._where, name))

    def _refusal(self, why: str) -> RuntimeError:
        return RuntimeError(f"Cannot write {show_key(self._stored.path)} to {self._where} {why}.")


def _rows(entry: Objects) -> list[Any]:
    return entry.values if entry.kind is Kind.COLUMN else entry.values * entry.batch_size.numel()


__getattr__ = moved_names(__name__)
