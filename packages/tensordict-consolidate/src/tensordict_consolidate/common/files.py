"""Writing a file so that a failure leaves the old one as it was."""

from __future__ import annotations

import contextlib
import errno
import os
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import TypeAlias

PathLike: TypeAlias = str | os.PathLike[str]
# A device and an inode.
Identity: TypeAlias = tuple[int, int]


def identity_of(file: str | int) -> Identity | None:
    """Return what tells a file from one that later takes its name, or ``None`` if it is gone."""
    try:
        status = os.stat(file)
    except OSError:
        return None
    return status.st_dev, status.st_ino


@contextlib.contextmanager
def replacing(path: PathLike, *, sync: bool = True) -> Iterator[Path]:
    """Yield an empty file beside ``path``, which takes its place if the block succeeds.

    A symbolic link is followed, and the old file's permissions are kept. Whoever has the old
    file open or mapped keeps its content.

    Args:
        path: The file to create or replace.
        sync: Wait until the disk has the new content, and then the new name.
    """
    target = Path(os.path.realpath(path))
    if target.is_dir():
        raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), os.fspath(path))
    if target.exists() and not target.is_file():
        raise OSError(errno.EINVAL, "Not a regular file", os.fspath(path))
    if target.exists() and not os.access(target, os.W_OK):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), os.fspath(path))
    draft = target.with_name(f".{target.name[:40]}.{os.urandom(6).hex()}.tmp")
    try:
        draft.touch(exist_ok=False)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    try:
        mode = stat.S_IMODE((target if target.exists() else draft).stat().st_mode)
        draft.chmod(mode | stat.S_IRUSR | stat.S_IWUSR)
        yield draft
        if sync:
            sync_file(draft)
        draft.chmod(mode)
        os.replace(draft, target)
    except BaseException:
        draft.unlink(missing_ok=True)
        raise
    if sync:
        sync_directory(target.parent)


def sync_file(path: PathLike) -> None:
    """Wait until the disk has the content of a file."""
    with open(path, "r+b", buffering=0) as file:
        os.fsync(file.fileno())


def sync_directory(path: PathLike) -> None:
    """Wait until the disk has the names in a directory, where the system can tell."""
    if os.name != "posix":
        return
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):
            raise
    finally:
        os.close(descriptor)
