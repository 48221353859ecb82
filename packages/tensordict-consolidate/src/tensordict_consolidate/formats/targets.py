"""Decides whether a file that exists may be overwritten in place, or has to be replaced."""

from __future__ import annotations

import os
import stat
from itertools import chain

from tensordict_consolidate.block.capture import Members
from tensordict_consolidate.common.mapped import mapped_inodes

_HDF5_MAGIC = b"\x89HDF\r\n\x1a\n"


def must_replace(path: str, old: os.stat_result, members: Members) -> bool:
    """Tell whether writing into a file could spoil the source, or be spoiled by another library.

    Raises:
        BlockingIOError: If it is an HDF5 file that is open for writing.
    """
    if not stat.S_ISREG(old.st_mode):
        return True
    if not old.st_size:
        return False
    if is_hdf5(path):
        # A reader would take our bytes for its datasets, and a writer's last act is to write.
        _check_no_writer(path)
        return True
    inodes = mapped_inodes(chain.from_iterable(members))
    return inodes is None or old.st_ino in inodes


def is_hdf5(path: str) -> bool:
    """Tell whether a regular file has the signature of HDF5."""
    with open(path, "rb", buffering=0) as file:
        # A block of the user's may come first, of 512 bytes or a power of 2 more.
        for start in (0, *(512 << doubling for doubling in range(20))):
            file.seek(start)
            if file.read(len(_HDF5_MAGIC)) == _HDF5_MAGIC:
                return True
    return False


def _check_no_writer(path: str) -> None:
    """HDF5 holds an exclusive lock while it may write. Windows itself refuses to replace."""
    if os.name != "posix":
        return
    import fcntl  # noqa: PLC0415 - Windows has none.

    with open(path, "rb", buffering=0) as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError as error:
            cause = "This HDF5 file is open for writing. Close it first"
            raise BlockingIOError(error.errno, cause, path) from None
        except OSError:  # The file system has no locks.
            pass
