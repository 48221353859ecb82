"""Puts one directory in the place of another, so that the path holds one of them, whole."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import os
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

from tensordict_consolidate.common.files import (
    copy_access,
    drafting,
    flock,
    identity_of,
    remove,
    sync_directory,
    sync_file,
)

METADATA = ("zarr.json", ".zarray", ".zgroup")
# RENAME_EXCHANGE of Linux and RENAME_SWAP of macOS are the same number.
_AT_FDCWD, _EXCHANGE = -100, 2


def metadata_of(folder: str | Path) -> str | None:
    """Return the file that makes a directory a node, if it has one."""
    return next(filter(os.path.isfile, (os.path.join(folder, name) for name in METADATA)), None)


def open_directory(folder: Path, *lock: str) -> int | None:
    """Return a descriptor, which holds the lock and keeps the inode from being used again."""
    if not folder.exists() and os.path.exists(_aside(folder)):
        with drafting(folder, folder):
            _recover(folder)
    while os.name == "posix":
        descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
        with contextlib.ExitStack() as closing:
            closing.callback(os.close, descriptor)
            if lock:
                flock(descriptor, *lock)
            if identity_of(descriptor) == identity_of(str(folder)):
                closing.pop_all()
                return descriptor
    return None


@contextlib.contextmanager
def replacing_store(folder: Path, draft: Path, replace: bool, sync: bool | None) -> Iterator[None]:
    """Make the directory ``draft``, and put it in the place of ``folder`` if the block succeeds.

    Raises:
        FileExistsError: If something else is there, or a store and not ``replace``.
        BlockingIOError: If the old store is open for writing.
    """
    _recover(folder)
    exists, old = folder.exists(), metadata_of(folder)
    if exists and not (replace and old) and os.listdir(folder):
        cause = "It exists" if old else "It holds other files than a Zarr store"
        raise FileExistsError(errno.EEXIST, cause, str(folder))
    with contextlib.ExitStack() as closing:
        try:
            if exists and (held := open_directory(folder, "LOCK_EX", "LOCK_NB")) is not None:
                closing.callback(os.close, held)
        except BlockingIOError:
            cause = "It is open for writing, and those writes would be lost. Close it first"
            raise BlockingIOError(errno.EAGAIN, cause, str(folder)) from None
        draft.mkdir(0o700 if exists else 0o777)
        yield
        for parent, _, files in os.walk(draft, topdown=False) if old else ():
            for name in files:
                copy_access(old or "", os.path.join(parent, name))
            copy_access(folder, parent)
        if exists:
            _carry_over(folder, draft)
            copy_access(folder, draft)
        put_in_place(draft, folder, _aside(folder), bool(old) if sync is None else sync)


def _carry_over(old: Path, new: Path) -> None:
    """Keep what a user has put beside the entries, such as a README."""
    for path in old.iterdir():
        if not (
            path.name in METADATA or path.name.startswith((".z", "%key=")) or metadata_of(path)
        ):
            is_tree = path.is_dir() and not path.is_symlink()
            if os.path.lexists(new / path.name):
                raise FileExistsError(errno.EEXIST, "It is no entry, and is in the way", str(path))
            if is_tree:
                shutil.copytree(path, new / path.name, symlinks=True)
            else:
                shutil.copy2(path, new / path.name, follow_symlinks=False)


def put_in_place(new: Path, target: Path, aside: Path, sync: bool) -> None:
    """Rename a directory over another. Where that takes two steps, the old one waits ``aside``."""
    for parent, _, files in os.walk(new) if sync else ():
        for name in files:
            sync_file(os.path.join(parent, name))
        sync_directory(parent)
    if not os.path.lexists(target):
        os.rename(new, target)
    elif not _exchange(new, target):
        remove(aside)
        os.rename(target, aside)
        try:
            os.rename(new, target)
        except BaseException:
            os.rename(aside, target)
            raise
        os.rename(aside, new)
    if sync:
        sync_directory(target.parent)
    remove(new)


def _exchange(first: Path, second: Path) -> bool:
    """Swap two names in one step, if the system and the file system can."""
    one, other = os.fsencode(first), os.fsencode(second)
    library = None if sys.platform == "win32" else ctypes.CDLL(None)
    if swap := getattr(library, "renameat2", None):
        return not swap(_AT_FDCWD, one, _AT_FDCWD, other, _EXCHANGE)
    swap = getattr(library, "renamex_np", None)
    return swap is not None and not swap(one, other, _EXCHANGE)


def _aside(folder: Path) -> Path:
    return folder.with_name(f".{folder.name}.replaced")


def _recover(folder: Path) -> None:
    """Finish for a writer that was killed between its renames."""
    if folder.exists():
        remove(_aside(folder))
    elif os.path.exists(_aside(folder)):
        os.rename(_aside(folder), folder)
