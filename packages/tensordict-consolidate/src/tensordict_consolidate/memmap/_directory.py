"""Maps the files of a directory."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import torch
from torch import Size, Tensor

from tensordict_consolidate.common.dtypes import from_buffer
from tensordict_consolidate.common.errors import KeyPath, LimitError
from tensordict_consolidate.common.files import stamp_of
from tensordict_consolidate.common.mapped import (
    FileOrigin,
    Mode,
    map_file,
    origin_of,
    spare_mappings,
)
from tensordict_consolidate.memmap._cells import FolderCells
from tensordict_consolidate.memmap._files import Files
from tensordict_consolidate.memmap._names import META, NEXT, below
from tensordict_consolidate.memmap._objects import Objects
from tensordict_consolidate.memmap._raw import OpenForWriting, is_writable, lives_at
from tensordict_consolidate.memmap._tensor import MemoryMappedTensor, mapped
from tensordict_consolidate.memmap._views import view

# Counting the mappings of the process costs more than making a few.
FEW_FILES = 1000
_WORTH_A_MAPPING = 1 << 20


class Directory(Files):
    """Maps the files of a directory.

    Args:
        root: Where the tree lies now.
        mode: Where writes go. With ``"r+"``, the tree is not replaced while it is mapped.
        allow_pickle: Whether pickled objects may be loaded.

    Attributes:
        home: Where the tree lies once an unfinished write has moved it.
        witness: One tensor file. Once that is replaced, the directory holds another tree.
        has_read_only: Whether a file that should take writes could only be mapped privately.
        paths: The files that were mapped. Its storages hold it as ``tree``.
    """

    def __init__(self, root: str, mode: Mode, allow_pickle: bool = False) -> None:
        super().__init__(root, allow_pickle)
        self.home, self.mode = root.removesuffix(f"/{NEXT}"), mode
        self.witness: FileOrigin | None = None
        self.has_read_only = False
        self.paths: set[str] = set()
        self._hold: OpenForWriting | None = None
        self._last_read: tuple[str | None, object] = None, None
        self._mapped, self._most = 0, FEW_FILES

    def __reduce__(self) -> tuple[Any, ...]:
        return Directory, (self.home, self.mode, self.allow_pickle), {"witness": self.witness}

    def tensor(self, name: str, dtype: torch.dtype, shape: Size) -> Tensor:
        """Map a file. Past the limit on mappings, a small private one is read instead."""
        nbytes = shape.numel() * dtype.itemsize
        self._mapped += bool(nbytes)
        if nbytes and self._mapped == FEW_FILES:
            self._most += spare_mappings()
        if nbytes and self._mapped > self._most:
            if self.mode != "r":
                raise too_many_files(self.home)
            if nbytes < _WORTH_A_MAPPING:
                return from_buffer(self.read(name, nbytes), dtype, shape)
        storage = map_file(self.at(name), nbytes, self.mode, None, f"{self.home}/{name}")
        return self._note(mapped(view(storage, dtype, shape)), name)

    def written(self, file: Any) -> Tensor:
        """Return the tensor for a file that was just written: the saved one, if it lies there."""
        old = file.original
        if file.reuse and type(old) is MemoryMappedTensor and lives_at(old, self.at(file.name)):
            return self._note(old, file.name)
        return super().written(file)

    def _note(self, tensor: Tensor, name: str) -> Tensor:
        """Take a tensor that maps one of the files as part of this tree."""
        origin, notes = origin_of(tensor), vars(tensor.untyped_storage())
        self.paths.add(f"{self.home}/{name}")
        notes["tree"] = self.paths
        if isinstance(origin, FileOrigin) and origin.identity is not None:
            self.has_read_only |= self.mode is None and not origin.shared
            self.witness = self.witness or origin
            if self.mode == "r+":
                self._hold = self._hold or OpenForWriting(self.at(name))
                notes["hold"] = self._hold
        return tensor

    def adopt(self, folder: str, node: Any) -> None:
        """Give a container its ``saved_path``."""
        if self.mode != "r":
            node._directory = Path(self.home, folder)

    def meta(self, folder: str, path: KeyPath) -> dict[str, Any]:
        """Return the ``meta.json`` of a folder, and note which version of it that is."""
        self._last_read = folder, stamp_of(self.at(below(folder, META)))
        return super().meta(folder, path)

    def cells(self, folder: str, path: KeyPath, objects: Objects, size: Size) -> Any:
        """Return cells that follow the folder."""
        read, stamp = self._last_read
        stamp = stamp if read == folder else stamp_of(self.at(below(folder, META)))
        return FolderCells(self, folder, path, size, objects, stamp)

    def writes_through(self) -> bool:
        """Tell whether a write to a tensor changes its file."""
        if self.witness is not None:
            return self.witness.shared
        return self.mode != "r" and is_writable(self.home)

    def is_current(self) -> bool:
        """Tell whether the directory still holds the tree that was mapped."""
        if self.witness is not None:
            return self.witness.is_current()
        return self.writes_through() and not os.path.exists(f"{self.home}/{NEXT}")


def too_many_files(root: str) -> LimitError:
    """Return the error for a tree that cannot be mapped whole."""
    cause = "it has more files than vm.max_map_count lets this process map"
    return LimitError(root, f"{cause}. load() opens it, and keeps writes in memory")
