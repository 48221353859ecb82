"""Files of raw bytes. Data goes through ``write``, so a full disk is an error, not a signal."""

from __future__ import annotations

import contextlib
import os
import stat
import zlib
from collections.abc import Iterable, Iterator
from typing import BinaryIO

from tensordict_consolidate.common.checksums import checksum_of
from tensordict_consolidate.common.streaming import CHUNK_BYTES, Progress


@contextlib.contextmanager
def writing(path: str, *, in_place: bool = False, sync: bool = False) -> Iterator[BinaryIO]:
    """Open ``path`` for writing. Unless ``in_place``, whoever maps the old file keeps its data."""
    old = None if in_place else entry_at(path)
    if old is not None:
        os.unlink(path)
    try:
        with open(path, "r+b" if in_place else "xb", buffering=0) as file:
            if old is not None and stat.S_ISREG(old.st_mode):
                os.chmod(path, stat.S_IMODE(old.st_mode))
            yield file
            if sync:
                os.fsync(file.fileno())
    except OSError as error:
        error.filename = error.filename or path
        raise


def write_pieces(
    file: BinaryIO, pieces: Iterable[bytes | memoryview], checksum: bool, progress: Progress = None
) -> int | None:
    """Write the pieces one after the other, and return their CRC-32 if it is wanted."""
    crc = 0
    for piece in pieces:
        _write_all(file.fileno(), piece)
        if checksum:
            crc = zlib.crc32(piece, crc)
        if progress is not None:
            progress(len(piece))
    return crc if checksum else None


def write_bytes(path: str, data: bytes, *, sync: bool = False) -> None:
    """Make a new file that holds ``data``."""
    with writing(path, sync=sync) as file:
        _write_all(file.fileno(), data)


def file_checksum(path: str, nbytes: int) -> int:
    """Return the CRC-32 of the first ``nbytes`` of a file, in bounded memory."""
    if not nbytes:
        return 0
    with open(path, "rb") as file:
        starts = range(0, nbytes, CHUNK_BYTES)
        return checksum_of(file.read(min(CHUNK_BYTES, nbytes - start)) for start in starts)


def entry_at(path: str) -> os.stat_result | None:
    """Return what is at ``path``, without following a link, or ``None``."""
    try:
        return os.lstat(path)
    except (FileNotFoundError, NotADirectoryError):
        return None


def regular_size(path: str) -> int | None:
    """Return the size of a regular file. Anything else, such as a pipe, gives ``None``."""
    try:
        found = os.stat(path)
    except PermissionError:
        raise
    except (OSError, ValueError):
        return None
    return found.st_size if stat.S_ISREG(found.st_mode) else None


@contextlib.contextmanager
def one_writer(folder: str) -> Iterator[None]:
    """Wait until no other writer holds ``folder``, on a file system that has such locks."""
    if os.name != "posix":
        yield
        return
    import fcntl  # noqa: PLC0415 - Windows has none.

    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        # Closing would not release it if a child process was forked in the meantime.
        with contextlib.suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_UN)
        os.close(descriptor)


def _write_all(descriptor: int, data: bytes | memoryview) -> None:
    """Write every byte at the current position. One system call may take only a part."""
    rest = memoryview(data)
    while len(rest):
        rest = rest[os.write(descriptor, rest) :]
