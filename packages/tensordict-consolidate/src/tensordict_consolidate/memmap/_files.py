"""What reading needs of the place where a tree lies: a directory, or an archive."""

from __future__ import annotations

import mmap
import os
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Size, Tensor

from tensordict_consolidate.common.checks import check_metadata_size, refuse_lfs_pointer
from tensordict_consolidate.common.dtypes import CPU
from tensordict_consolidate.common.errors import KeyPath, TruncatedError, show_key
from tensordict_consolidate.common.files import identity_of
from tensordict_consolidate.memmap._meta import Json, parse_meta
from tensordict_consolidate.memmap._names import META, below
from tensordict_consolidate.memmap._raw import file_checksum, regular_size
from tensordict_consolidate.memmap._tensor import MemoryMappedTensor, mapped
from tensordict_core.backend import Entry, Kind, Level, Parts, build, restore_class

_LFS_POINTER_BYTES = range(100, 1024)
# A smaller file is read, which costs less than a mapping and holds no descriptor.
_WORTH_MAPPING = 1 << 16


class Files:
    """The files of one tree, by their names below its root. These methods read a directory.

    Args:
        root: Where the tree lies now.
        allow_pickle: Whether pickled objects may be loaded.
    """

    device = CPU
    # Whether each file has a checksum that is not part of the metadata.
    has_checksums = False

    def __init__(self, root: str, allow_pickle: bool = False) -> None:
        self.root, self.allow_pickle = root, allow_pickle
        self._offsets: list[Tensor] = []

    def at(self, name: str) -> str:
        """Return the path of a file."""
        return f"{self.root}/{name}" if name else self.root

    def size(self, name: str) -> int | None:
        """Return the size of a file, or ``None`` if there is none."""
        return regular_size(self.at(name))

    def identity(self, name: str) -> object:
        """Return what two names of one file or folder have in common."""
        return identity_of(self.at(name))

    def listing(self, folder: str) -> Iterable[str]:
        """Return the names in a folder."""
        return os.listdir(self.at(folder))

    def read(self, name: str, nbytes: int) -> bytes:
        """Return the start of a file."""
        with open(self.at(name), "rb", buffering=0 if nbytes < _WORTH_MAPPING else -1) as file:
            return file.read(nbytes)

    def buffer(self, name: str, nbytes: int, live: bool = False) -> Any:
        """Act as ``read``, but map a file that is large, or that has to show later writes."""
        if nbytes < _WORTH_MAPPING and not live:
            return self.read(name, nbytes) if nbytes else b""
        with open(self.at(name), "rb", buffering=0) as file:
            return mmap.mmap(file.fileno(), nbytes, access=mmap.ACCESS_READ)

    def checksum(self, name: str, nbytes: int) -> int:
        """Return the CRC-32 of the start of a file."""
        return file_checksum(self.at(name), nbytes)

    def tensor(self, name: str, dtype: torch.dtype, shape: Size) -> Tensor:
        """Return the tensor in a file that is long enough."""
        raise NotImplementedError

    def written(self, file: Any) -> Tensor:
        """Return the tensor for a file of a plan that was just written."""
        return self.tensor(file.name, file.dtype, file.shape)

    def verify(self) -> None:
        """Compare the files with those checksums."""

    def cells(self, folder: str, path: KeyPath, objects: Any, size: Size) -> Any:
        """Return the cells for a non-tensor entry that was just read or written."""
        return objects.cells

    def adopt(self, folder: str, node: Any) -> None:
        """Tell a new container where it lies."""

    def require(self, name: str, nbytes: int | None, path: KeyPath) -> int:
        """Return the size of a file of the entry ``path``, which must have ``nbytes``."""
        size = 0 if nbytes == 0 else self.size(name)
        if size is None:
            cause = f"this file, which holds {show_key(path)}, is missing"
            raise TruncatedError(self.at(name), cause)
        if nbytes is not None and size != nbytes:
            if size in _LFS_POINTER_BYTES:
                refuse_lfs_pointer(self.read(name, 64), self.at(name))
            if size < nbytes:
                cause = f"it has {size} bytes, and {show_key(path)} takes {nbytes}"
                raise TruncatedError(self.at(name), cause)
        return size

    def integers(self, name: str, count: int, path: KeyPath, width: int = 8) -> NDArray[Any]:
        """Return the integers at the start of a file, which are read as they are used."""
        self.require(name, count * width, path)
        return np.frombuffer(self.buffer(name, count * width), f"i{width}")

    def meta(self, folder: str, path: KeyPath) -> Json:
        """Return the ``meta.json`` of a folder."""
        name = below(folder, META)
        size = self.require(name, None, path)
        check_metadata_size(size, self.at(name))
        return parse_meta(self.read(name, size), self.at(name), path)

    def assemble(self, folder: str, level: Level, parts: Parts) -> Entry:
        """Return the entry that a folder holds."""
        if level.kind in (Kind.JAGGED, Kind.NESTED):
            plain = {name: _unmapped(part) for name, part in parts.items()}
            entry = build(level, plain, self._offsets)
            keeps_class = level.kind == Kind.NESTED and plain["values"] is not parts["values"]
            return mapped(entry) if keeps_class else entry
        if level.kind not in (Kind.DENSE, Kind.LAZY):
            return build(level._replace(device=None), parts)
        node = build(level._replace(device=self.device, cls=None), parts)
        self.adopt(folder, node)
        if level.cls is not None:
            node = restore_class(node, level.cls)
            self.adopt(folder, node)
        return node


def _unmapped(part: Tensor) -> Tensor:
    return part.as_subclass(Tensor) if type(part) is MemoryMappedTensor else part
