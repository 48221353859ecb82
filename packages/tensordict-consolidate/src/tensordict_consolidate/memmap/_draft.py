"""The one way to write a directory, which always holds the whole old tree or the whole new one.

A new directory is built beside its place, and renamed. One that exists is never renamed, as it may
be a mount point, or hold files that are not ours. Its new tree is built in ``%draft`` and renamed
to ``%next``. From then on readers use that copy, until its files are linked into their places.
"""

from __future__ import annotations

import contextlib
import errno
import os
import posixpath
import shutil
import stat
from collections.abc import Collection, Iterator
from pathlib import Path

from tensordict_consolidate.common.files import (
    Identity,
    copy_access,
    drafting,
    lock_file,
    sync_directory,
    sync_file,
)
from tensordict_consolidate.memmap._inventory import Inventory
from tensordict_consolidate.memmap._names import DRAFT, INCOMPLETE, LOCK, META, NEXT
from tensordict_consolidate.memmap._raw import (
    entry_at,
    exists_error,
    is_writable,
    make_folder,
    refuse_open_writer,
    remove_file,
)
from tensordict_consolidate.memmap._tensor import retire


@contextlib.contextmanager
def one_writer(root: str) -> Iterator[None]:
    """Wait for the other writers of the tree that ``root`` belongs to, and finish a killed one."""
    line = [root]
    while (above := os.path.dirname(line[-1])) != line[-1] and _is_level(above):
        line.append(above)
    with lock_file(f"{line[-1]}/{LOCK}"):
        for folder in reversed(line):
            _settle(folder)
        yield


def _is_level(folder: str) -> bool:
    marks = (f"{folder}/{META}", f"{folder}/{INCOMPLETE}")
    return any(os.access(mark, os.F_OK) for mark in marks) and is_writable(folder)


@contextlib.contextmanager
def drafted(root: str) -> Iterator[Draft]:
    """Yield a draft for ``root``. No other writer comes between until the block ends."""
    if not os.path.exists(root):
        target = Path(os.path.realpath(root))
        target.parent.mkdir(parents=True, exist_ok=True)
        with drafting(target, root) as path, contextlib.ExitStack() as stack:
            if not os.path.exists(root):
                path.mkdir()
                if os.name == "posix":  # The lock moves with the directory.
                    stack.enter_context(lock_file(path / LOCK))
                    stack.callback(remove_file, f"{root}/{LOCK}")
                yield Draft(os.fspath(target), os.fspath(path), is_new=True)
                return
    if not os.path.isdir(root):
        raise NotADirectoryError(errno.ENOTDIR, os.strerror(errno.ENOTDIR), root)
    with one_writer(root):
        try:
            yield Draft(root, f"{root}/{DRAFT}", is_new=False)
        finally:
            shutil.rmtree(f"{root}/{DRAFT}", ignore_errors=True)


class Draft:
    """The next tree of a directory. Call ``begin``, write the files below ``path``, ``commit``.

    Attributes:
        is_new: Whether there is no directory yet.
        old: What the directory holds.
        sync: Whether each file must reach the disk, because it replaces good data.
    """

    def __init__(self, root: str, path: str, is_new: bool) -> None:
        self._root, self.path, self.is_new = root, path, is_new
        self._files: Collection[str] = ()
        self._folders: dict[str, None] = {}
        self._replaced: set[Identity] = set()
        self.old, self.sync = Inventory(root, ()), False

    def begin(self, files: Collection[str], existsok: bool, kept: Collection[str] = ()) -> None:
        """Refuse what is in the way of these files, and make their folders."""
        self._files, self._folders = files, _folders_of(files)
        if not self.is_new:
            self.old = Inventory(self._root, self._folders)
            self.sync = "" in self.old.folders
            self._check(existsok, kept)
            # Until it has the permissions of the old tree, nobody else gets in.
            os.mkdir(self.path, 0o700)
        for folder in filter(None, self._folders):
            os.mkdir(f"{self.path}/{folder}")

    def _check(self, existsok: bool, kept: Collection[str]) -> None:
        if self.old.foreign:
            cause = "It does not describe a tensordict"
            raise FileExistsError(errno.EEXIST, cause, self.old.foreign[0])
        if any(entry_at(f"{self._root}/{mark}") for mark in ("zarr.json", ".zgroup")):
            raise FileExistsError(errno.EEXIST, "It holds a Zarr store", self._root)
        for folder in filter(None, self._folders):
            found = entry_at(where := f"{self._root}/{folder}")
            if found is not None and not stat.S_ISDIR(found.st_mode):
                raise NotADirectoryError(errno.ENOTDIR, "A file or a link is in the way", where)
        for name in sorted({*self._files, *self.old.files}.difference(kept)):
            if (found := entry_at(file := f"{self._root}/{name}")) is None:
                continue
            self._replaced.add((found.st_dev, found.st_ino))
            if stat.S_ISDIR(found.st_mode) and name in self._files:
                raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), file)
            if not existsok and (posixpath.basename(name) != META or not kept):
                raise exists_error(file)
            if not stat.S_ISLNK(found.st_mode) and not is_writable(file):
                raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), file)

    def refuse_open_writers(self, spared: Collection[str | None]) -> None:
        """Refuse to replace a file that is open for writing, unless it has one of these paths."""
        for path in {f"{self._root}/{name}" for name in self.old.files}.difference(spared):
            refuse_open_writer(path)

    def commit(self) -> None:
        """Make the draft the content of the directory."""
        if self.is_new:
            os.rename(self.path, self._root)
            return
        self._copy_access()
        for folder in self._folders if self.sync else ():
            sync_directory(f"{self.path}/{folder}")
        os.replace(self.path, f"{self._root}/{NEXT}")
        _settle(self._root, self.sync)
        retire(self._replaced)

    def _copy_access(self) -> None:
        """Give each file the permissions of the one that it replaces, or of the old metadata."""
        for name in self._files:
            for model in (name, f"{posixpath.dirname(name)}/{META}", META, INCOMPLETE):
                found = entry_at(old := f"{self._root}/{model}")
                if found is not None and stat.S_ISREG(found.st_mode):
                    copy_access(old, f"{self.path}/{name}")
                    break
        for folder in reversed(self._folders):
            if os.path.isdir(old := f"{self._root}/{folder}"):
                copy_access(old, f"{self.path}/{folder}")
            elif "" in self.old.folders:  # Whoever could read the old tree can read a new level.
                copy_access(self._root, f"{self.path}/{folder}")


def _folders_of(files: Collection[str]) -> dict[str, None]:
    """Return the folders that lead to some files, parents first."""
    folders = {"": None}
    for folder in dict.fromkeys(name.rpartition("/")[0] for name in files):
        parts = folder.split("/")
        folders.update(dict.fromkeys("/".join(parts[:n]) for n in range(1, len(parts) + 1)))
    return folders


def _settle(root: str, sync: bool = True) -> None:
    """Finish a write that is complete, and drop one that is not."""
    draft, complete = f"{root}/{DRAFT}", f"{root}/{NEXT}"
    if os.access(draft, os.F_OK):
        shutil.rmtree(draft)
    if not os.access(complete, os.F_OK):
        return
    files = files_below(complete)
    folders = _folders_of(files)
    if sync:
        sync_directory(root)
    old = Inventory(root, folders)
    old.invalidate()
    old.remove_all_but(folders, set(files))
    for folder in filter(None, folders):
        if os.path.islink(where := f"{root}/{folder}"):
            raise NotADirectoryError(errno.ENOTDIR, "A link is in the way", where)
        make_folder(where, f"{complete}/{folder}")
    # Whoever finds new metadata finds all that lies below it.
    for name in sorted(files, key=lambda name: (posixpath.basename(name) == META, -len(name))):
        link(f"{complete}/{name}", f"{root}/{name}")
    old.forget()
    for folder in folders if sync else ():
        sync_directory(f"{root}/{folder}")
    os.replace(complete, draft)
    if sync:
        sync_directory(root)
    shutil.rmtree(draft)


def files_below(root: str, folder: str = "") -> list[str]:
    """Return the names of all files of a tree that has no links to folders."""
    names = []
    for name in os.listdir(f"{root}/{folder}"):
        is_folder = os.path.isdir(f"{root}/{folder}{name}")
        names += files_below(root, f"{folder}{name}/") if is_folder else [folder + name]
    return names


def link(source: str, target: str) -> None:
    """Give a file a second name, or copy it where the file system has no links."""
    with contextlib.suppress(FileNotFoundError):
        os.unlink(target)
    try:
        os.link(source, target)
    except OSError:
        shutil.copy(source, target)
        sync_file(target)
