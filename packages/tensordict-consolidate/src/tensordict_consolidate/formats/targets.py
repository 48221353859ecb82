"""Decides whether a file that exists may be overwritten in place, or has to be replaced."""

from __future__ import annotations

import os
import stat
from collections.abc import Iterable

from tensordict_consolidate.common.mapped import mapped_inodes

_HDF5_MAGIC = b"\x89HDF\r\n\x1a\n"


def must_replace(path: str, tensors: Iterable[object]) -> bool:
    """Tell whether writing into a file could spoil the source, or be spoiled by another library."""
    old = os.stat(path)
    # A reader of HDF5 would take our bytes for its datasets, and a writer's last act is to write.
    if not stat.S_ISREG(old.st_mode) or _is_hdf5(path):
        return True
    inodes = mapped_inodes(tensors) if old.st_size else set()
    return inodes is None or old.st_ino in inodes


def _is_hdf5(path: str) -> bool:
    """Tell whether a regular file has the signature of HDF5."""
    with open(path, "rb", buffering=0) as file:
        # A block of the user's may come first, of 512 bytes or a power of 2 more.
        for start in (0, *(512 << doubling for doubling in range(20))):
            file.seek(start)
            if file.read(len(_HDF5_MAGIC)) == _HDF5_MAGIC:
                return True
    return False
