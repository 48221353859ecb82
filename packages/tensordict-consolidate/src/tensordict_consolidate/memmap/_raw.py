"""Files of raw bytes. Data goes through ``write``, so a full disk is an error, not a signal."""

from __future__ import annotations

import contextlib
import errno
import gc
import os
import stat
import time
import weakref
from collections.abc import Iterable, Iterator
from typing import Any, TypeAlias

from torch import Tensor

from tensordict_consolidate.common.checksums import checksum_of, crc32
from tensordict_consolidate.common.files import copy_access, flock, sync_descriptor
from tensordict_consolidate.common.mapped import ArenaOrigin, FileOrigin, origin_of
from tensordict_consolidate.common.streaming import CHUNK_BYTES
from tensordict_consolidate.memmap._names import META, NEW

Pieces: TypeAlias = Iterable[bytes | memoryview]

# A link may lead anywhere, and opening a pipe would wait for its other end.
WRITE_FLAGS = os.O_RDWR | sum(
    getattr(os, name, 0) for name in ("O_NOFOLLOW", "O_NONBLOCK", "O_BINARY")
)


def write_file(
    path: str, pieces: Pieces, *, at: int | None = None, crc: int | None = None, sync: bool = False
) -> int | None:
    """Write a new file or, from the byte ``at``, one that may exist. Return ``crc``, continued."""
    descriptor = os.open(path, WRITE_FLAGS | os.O_CREAT | (os.O_EXCL if at is None else 0), 0o666)
    try:
        if at:
            os.lseek(descriptor, at, os.SEEK_SET)
        for piece in pieces:
            crc = None if crc is None else crc32(piece, crc)
            done = os.write(descriptor, piece)
            while done < len(piece):
                done += os.write(descriptor, memoryview(piece)[done:])
        if sync:
            sync_descriptor(descriptor)
    except OSError as error:
        error.filename = error.filename or path
        raise
    finally:
        os.close(descriptor)
    return crc


def replace_file(path: str, pieces: Pieces, *, sync: bool = False, crc: int | None = None) -> Any:
    """Put a file into a folder whose lock is held, with the permissions of its ``meta.json``."""
    folder = os.path.dirname(path)
    draft, meta = os.path.join(folder, NEW), os.path.join(folder, META)
    remove_file(draft)
    try:
        create_like(draft, meta)
        crc = write_file(draft, pieces, at=0, crc=crc, sync=sync)
        # Readers notice a change by this time, and the system's own clock for files is coarse.
        now = max(time.time_ns(), os.stat(meta).st_mtime_ns + 1)
        os.utime(draft, ns=(now, now))
        os.replace(draft, path)
    except BaseException:
        remove_file(draft)
        raise
    return crc


def create_like(path: str, model: str) -> None:
    """Make an empty file with the permissions of another, unless there is one."""
    with contextlib.suppress(FileExistsError):
        os.close(os.open(path, WRITE_FLAGS | os.O_CREAT | os.O_EXCL, 0o600))
        copy_access(model, path)


def make_folder(path: str, model: str) -> None:
    """Make a folder with the permissions of another, unless there is one."""
    if not os.path.isdir(path):
        os.makedirs(path)
        copy_access(model, path)


def remove_file(path: str) -> None:
    """Remove a file or a link, if there is one."""
    if os.path.islink(path) or os.path.isfile(path):
        os.unlink(path)


def file_pieces(path: str, nbytes: int) -> Iterator[bytes]:
    """Yield the first ``nbytes`` of a file."""
    if nbytes:
        with open(path, "rb") as file:
            for start in range(0, nbytes, CHUNK_BYTES):
                yield file.read(min(CHUNK_BYTES, nbytes - start))


def file_checksum(path: str, nbytes: int) -> int:
    """Return the CRC-32 of the first ``nbytes`` of a file, in bounded memory."""
    return checksum_of(file_pieces(path, nbytes))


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


def is_writable(path: str) -> bool:
    """Tell whether this process may write to a file or directory."""
    return os.access(path, os.W_OK, effective_ids=os.access in os.supports_effective_ids)


def exists_error(path: str) -> RuntimeError:
    """Return the error for a file that is in the way."""
    return RuntimeError(f"The file {path} already exists. To replace it, pass existsok=True.")


def changed_error(root: str) -> RuntimeError:
    """Return the error for a tensordict that no longer shows what its directory holds."""
    return RuntimeError(f"{root} has changed since it was mapped. Call memmap_refresh_() first.")


def lives_at(tensor: Tensor, path: str | None) -> bool:
    """Tell whether ``tensor`` is the whole of that file and writes through, or is anonymous."""
    origin = origin_of(tensor)
    if path is None or not isinstance(origin, FileOrigin):
        return path is None and isinstance(origin, ArenaOrigin)
    storage = tensor.untyped_storage()
    return (
        origin.shared
        and origin.is_at(path)
        and tensor.is_contiguous()
        and tensor.data_ptr() == storage.data_ptr()
        and tensor.numel() * tensor.element_size() == regular_size(path)
        and not (tensor.is_conj() or tensor.is_neg())
    )


def refuse_second_copy(tensor: Tensor, path: str) -> None:
    """Refuse to write to ``path`` a tensor that writes through to another file."""
    origin = origin_of(tensor)
    if not isinstance(origin, FileOrigin) or not origin.shared or origin.identity is None:
        return
    if not origin.is_at(path) and origin.path != path:
        raise RuntimeError(
            f"A filename was provided but the tensor already has a file associated "
            f"({origin.path}). To copy it to {path}, pass copy_existing=True."
        )


class OpenForWriting:
    """Keeps a file from being replaced for as long as this object lives, in any process."""

    def __init__(self, path: str) -> None:
        descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, descriptor)
        flock(descriptor, "LOCK_SH")


def refuse_open_writer(path: str) -> None:
    """Refuse to replace a file for which an ``OpenForWriting`` lives."""
    if not _is_held(path):
        return
    gc.collect()  # A tensordict that its owner has dropped may still wait for this.
    if _is_held(path):
        cause = (
            "It is open for writing, from memmap_like, from_schema or mode='r+', and later writes "
            "would be lost. Drop that tensordict first, or write to another path"
        )
        raise BlockingIOError(errno.EAGAIN, cause, path)


def _is_held(path: str) -> bool:
    try:
        with open(os.open(path, WRITE_FLAGS), "rb", buffering=0) as file:
            flock(file.fileno(), "LOCK_EX", "LOCK_NB")
            flock(file.fileno(), "LOCK_UN")
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False
