"""The one way to write a file: a draft is filled, and then renamed into place.

Whatever happens, the path holds the whole old version or the whole new one. Writers of one path
take turns, and each removes the draft that a killed one has left.
"""

from __future__ import annotations

import contextlib
import ctypes
import errno
import os
import re
import shutil
import stat
import sys
import threading
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import TypeAlias

if sys.platform != "win32":
    import fcntl

PathLike: TypeAlias = str | os.PathLike[str]
# A device and an inode.
Identity: TypeAlias = tuple[int, int]

# pathlib folds the two slashes into one. A single letter is a drive.
_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+:(/|:)")
_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP)
_ACL = "system.posix_acl_access"
_TOKEN_LENGTH = 12
# The process, the thread and the file of each lock that is held or awaited.
_claims: set[tuple[int, int, Identity | None]] = set()


def is_url(path: PathLike) -> bool:
    """Tell whether a path is a URL, such as ``s3://bucket/run``."""
    return _URL.match(os.fspath(path)) is not None


def local_path(path: PathLike) -> str:
    """Return a path as text, and refuse a URL, which would otherwise become a local folder."""
    text = os.fsdecode(path)
    if not text:  # As from an unset variable. It would mean the current directory.
        raise ValueError("The path is an empty name.")
    if is_url(text):
        scheme = text.partition(":")[0]
        # The rest of a URL may hold a password.
        raise ValueError(
            f"{scheme}://... is a URL, and this needs a local path. Work on a local copy, and "
            f"transfer that. For a local folder of that name, write './{scheme}:/...'."
        )
    return text


def identity_of(file: str | int) -> Identity | None:
    """Return what tells a file from one that later takes its name, or ``None`` if it is gone."""
    try:
        status = os.stat(file)
    except OSError:
        return None
    return status.st_dev, status.st_ino


def stamp_of(file: str) -> tuple[int, int, int] | None:
    """Return what tells one version of a file from any other."""
    try:
        found = os.stat(file)
    except OSError:
        return None
    return found.st_ino, found.st_mtime_ns, found.st_size


@contextlib.contextmanager
def replacing(path: PathLike, *, sync: bool | None = None) -> Iterator[Path]:
    """Yield an empty file beside ``path``, which takes its place if the block succeeds.

    A symbolic link is followed, and the old file's permissions and group are kept. Whoever has the
    old file open for reading, or mapped, keeps its content.

    Args:
        path: The file to create or replace.
        sync: Wait until the disk has the new content, and then the new name. By default it waits
            if there is an old file, which a power failure must not take with it.

    Raises:
        BlockingIOError: If the old file is open for writing, under a lock as HDF5 takes it.
    """
    target = Path(os.path.realpath(local_path(path)))
    with drafting(target, path, may_interrupt=True) as draft:
        old = _replaceable(target, path)
        # Private from the start: whoever opens a file keeps it open when its mode changes.
        flags = os.O_CREAT | os.O_EXCL | os.O_WRONLY
        os.close(os.open(draft, flags, 0o666 if old is None else 0o600))
        yield draft
        sync = old is not None if sync is None else sync
        if sync:
            sync_file(draft)
        if _replaceable(target, path) is not None:
            copy_access(target, draft)
        os.replace(draft, target)
    if sync:
        sync_directory(target.parent)


@contextlib.contextmanager
def drafting(target: Path, shown: PathLike, may_interrupt: bool = False) -> Iterator[Path]:
    """Wait for the other writers of ``target``, and yield an unused name beside it.

    Whatever has that name when the block ends is removed: by the next writer, if this one dies.
    Errors name ``shown``. With ``may_interrupt``, a signal handler goes ahead of the write that it
    has interrupted.
    """
    name = os.fsencode(target.name)
    stem = f".{name[:100].decode(errors='ignore')}.{zlib.crc32(name):08x}"
    # The name is random, so that no two writers share a draft even where locks do nothing.
    token = os.urandom(_TOKEN_LENGTH // 2).hex()
    with contextlib.ExitStack() as stack:
        try:
            lock = stack.enter_context(lock_file(target.with_name(f"{stem}.lock")))
        except OSError as error:
            if not (may_interrupt and error.errno == errno.EDEADLK):
                raise OSError(error.errno, error.strerror, os.fspath(shown)) from None
        else:
            left = os.read(lock, _TOKEN_LENGTH).decode("ascii", "replace")
            if left.isalnum():
                remove(target.with_name(f"{stem}.{left}.tmp"))
            os.lseek(lock, 0, os.SEEK_SET)
            os.write(lock, token.encode())
        draft = target.with_name(f"{stem}.{token}.tmp")
        stack.callback(remove, draft)
        yield draft


@contextlib.contextmanager
def lock_file(path: PathLike) -> Iterator[int]:
    """Wait for the lock of a file that exists only while it is needed, and yield its descriptor.

    It is a file because NFS does not share the lock of a directory between machines.
    """
    while True:
        descriptor = os.open(path, os.O_CREAT | os.O_RDWR | getattr(os, "O_NOFOLLOW", 0), 0o666)
        claim = os.getpid(), threading.get_ident(), (identity := identity_of(descriptor))
        if claim in _claims:  # As in a signal handler, which would wait for ever.
            os.close(descriptor)
            cause = "This thread is in the middle of writing it"
            raise OSError(errno.EDEADLK, cause, os.fspath(path))
        try:
            _claims.add(claim)
            flock(descriptor, "LOCK_EX")
            if identity != identity_of(os.fspath(path)):
                continue  # The writer before this one has removed it.
            with contextlib.suppress(OSError):
                os.chmod(path, 0o666)  # If this writer dies, the next may be another user.
            try:
                yield descriptor
            finally:
                with contextlib.suppress(OSError):
                    os.unlink(path)
                # Closing would not do: a child that was forked meanwhile shares the lock.
                flock(descriptor, "LOCK_UN")
            return
        finally:
            _claims.discard(claim)
            os.close(descriptor)


def flock(descriptor: int, *operations: str) -> None:
    """Do such as ``"LOCK_EX"``, where the system and the file system have locks."""
    if sys.platform != "win32":
        try:
            fcntl.flock(descriptor, sum(getattr(fcntl, name) for name in operations))
        except OSError as error:
            if error.errno not in _NO_LOCKS:
                raise


def remove(path: Path) -> None:
    """Remove a file, a link or a directory, as far as that is possible."""
    with contextlib.suppress(OSError):
        if stat.S_ISDIR(path.lstat().st_mode):
            shutil.rmtree(path)
        else:
            path.unlink()


def _replaceable(target: Path, shown: PathLike) -> os.stat_result | None:
    """Return the status of the file that is there, unless it must not be replaced."""
    try:
        status = target.stat()
    except FileNotFoundError:
        return None
    if stat.S_ISDIR(status.st_mode):
        raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), os.fspath(shown))
    if not stat.S_ISREG(status.st_mode):
        raise OSError(errno.EINVAL, "Not a regular file", os.fspath(shown))
    if not os.access(target, os.W_OK):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), os.fspath(shown))
    with contextlib.suppress(PermissionError), open(target, "rb", buffering=0) as file:
        try:
            flock(file.fileno(), "LOCK_SH", "LOCK_NB")
        except BlockingIOError:
            cause = "It is open for writing, and those writes would be lost. Close it first"
            raise BlockingIOError(errno.EAGAIN, cause, os.fspath(shown)) from None
        flock(file.fileno(), "LOCK_UN")
    return status


def copy_access(old: PathLike, new: PathLike) -> None:
    """Give a new file or directory the owner, group and permissions of the one that it replaces.

    If the group cannot be kept, its rights go, so that no other group gains them.
    """
    was, now = os.stat(old), os.stat(new)
    mode, has_group = stat.S_IMODE(was.st_mode), True
    if sys.platform != "win32" and (was.st_uid, was.st_gid) != (now.st_uid, now.st_gid):
        try:
            os.chown(new, was.st_uid if os.geteuid() == 0 else -1, was.st_gid)
        except PermissionError:
            mode, has_group = mode & ~stat.S_IRWXG, False
    if sys.platform == "linux" and has_group:
        with contextlib.suppress(OSError):  # There is no list, or the file system keeps none.
            os.setxattr(new, _ACL, os.getxattr(old, _ACL))
    if mode != stat.S_IMODE(now.st_mode):
        os.chmod(new, mode)


def reserve(descriptor: int, size: int) -> None:
    """Take the space for a new file at once, where that makes writing it quicker."""
    # ``os.posix_fallocate`` would write to every block of a file system that cannot do this.
    if sys.platform == "linux" and sys.maxsize > 2**32:
        ctypes.CDLL(None).fallocate(descriptor, 0, ctypes.c_int64(0), ctypes.c_int64(size))


def sync_descriptor(descriptor: int) -> None:
    """Wait until the disk has the content of an open file."""
    if sys.platform == "darwin":
        # There, fsync stops at the cache of the drive. Some file systems lack the stronger call.
        with contextlib.suppress(OSError):
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
    os.fsync(descriptor)


def sync_file(path: PathLike) -> None:
    """Wait until the disk has the content of a file."""
    with open(path, "r+b", buffering=0) as file:
        sync_descriptor(file.fileno())


def sync_directory(path: PathLike) -> None:
    """Wait until the disk has the names in a directory, where the system can tell."""
    if os.name != "posix":
        return
    descriptor = os.open(path, os.O_RDONLY)
    try:
        sync_descriptor(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):
            raise
    finally:
        os.close(descriptor)
