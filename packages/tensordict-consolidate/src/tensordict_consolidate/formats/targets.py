"""Decides whether a file that exists may be overwritten in place, or has to be replaced."""

from __future__ import annotations

import os
import stat
from collections.abc import Iterable

from tensordict_consolidate.common.mapped import mapped_inodes
from tensordict_consolidate.common.sources import LocalFile
from tensordict_consolidate.common.streaming import Read
from tensordict_consolidate.common.strings import StringCells
from tensordict_core.backend import FixedCells

_HDF5_MAGIC = b"\x89HDF\r\n\x1a\n"


def must_replace(path: str, tensors: Iterable[object], objects: Iterable[object]) -> bool:
    """Tell whether writing into a file could spoil the source, or be spoiled by another library."""
    old = os.stat(path)
    if not stat.S_ISREG(old.st_mode):
        return True
    # A reader of HDF5 would take our bytes for its datasets, and a writer's last act is to write.
    with LocalFile(path) as file:
        if is_hdf5(file.read_at):
            return True
    # A stored column is read as it is written, and may be all that the source has left in the file.
    cells = [c._cells if isinstance(c, FixedCells) else c for c in objects]
    columns = [c.offsets for c in cells if isinstance(c, StringCells)]
    inodes = mapped_inodes([*tensors, *columns]) if old.st_size else set()
    return inodes is None or old.st_ino in inodes


def is_hdf5(read: Read) -> bool:
    """Tell whether a file has the signature of HDF5."""
    # A block of the user's may come first, of 512 bytes or a power of 2 more.
    starts = (0, *(512 << doubling for doubling in range(20)))
    return any(read(start, len(_HDF5_MAGIC)) == _HDF5_MAGIC for start in starts)
