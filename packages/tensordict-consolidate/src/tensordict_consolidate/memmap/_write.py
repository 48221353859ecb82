"""Writes a planned tree to its directory, so that an interruption never leaves a mixture.

- A plain write first takes every ``meta.json`` away, and puts that of the root back last.
- An atomic write builds the tree in a hidden subdirectory, syncs it, and renames it. From then on
  readers use that copy, until its files are linked into their places. The directory itself is
  never renamed, so it may be a mount point, or hold files that are not ours.
"""

from __future__ import annotations

import contextlib
import errno
import os
import shutil
import stat
import warnings
from dataclasses import dataclass
from functools import partial

from tensordict_consolidate.common.files import sync_directory, sync_file
from tensordict_consolidate.common.future import run_jobs
from tensordict_consolidate.common.mapped import FileOrigin, mapped_inodes, origin_of
from tensordict_consolidate.common.streaming import Progress, chunks_of
from tensordict_consolidate.memmap._assemble import Tensors
from tensordict_consolidate.memmap._inventory import Inventory
from tensordict_consolidate.memmap._meta import level_text, record_of
from tensordict_consolidate.memmap._names import DRAFT, META, NEXT
from tensordict_consolidate.memmap._objects import object_files
from tensordict_consolidate.memmap._placement import (
    exists_error,
    is_writable,
    lives_at,
    refuse_second_copy,
)
from tensordict_consolidate.memmap._raw import (
    entry_at,
    file_checksum,
    one_writer,
    write_bytes,
    write_pieces,
    writing,
)
from tensordict_consolidate.memmap._tensor import MemoryMappedTensor
from tensordict_consolidate.memmap._tree import Folder, Leaf, Level, Objects, folders_of, leaves_of


@dataclass(frozen=True)
class Options:
    """The arguments of ``memmap`` that bear on the write."""

    copy_existing: bool = False
    existsok: bool = True
    num_threads: int = 0
    atomic: bool = False
    checksum: bool = False
    progress: Progress = None
    # Whether a leaf that has no data takes over the content of a file that is there.
    reopen: bool = False


class Writer:
    """One write of one tree. Making it refuses bad input, and touches nothing.

    Attributes:
        kept: The leaves whose tensors already are the mappings of their files.
    """

    def __init__(self, tree: Folder, root: str, options: Options) -> None:
        self._root, self._options = root, options
        self._folders = list(folders_of(tree))
        self._leaves = leaves_of(tree)
        self._texts = {folder: self._render(folder) for folder in self._folders}
        self._files = {leaf.file for leaf in self._leaves if leaf.nbytes}
        for folder, texts in self._texts.items():
            self._files.update(os.path.join(folder.folder, name) for name in texts)
        self.kept: Tensors = {}
        for leaf in self._leaves:
            if leaf.original is not None:
                file = os.path.join(root, leaf.file)
                if isinstance(leaf.original, MemoryMappedTensor) and lives_at(leaf.original, file):
                    self.kept[leaf] = leaf.original
                else:
                    refuse_second_copy(leaf.original, file, options.copy_existing)

    def run(self) -> None:
        """Write the tree."""
        root = self._root
        if os.path.lexists(root) and not os.path.isdir(root):
            raise NotADirectoryError(errno.ENOTDIR, os.strerror(errno.ENOTDIR), root)
        is_new = not os.path.isdir(root)
        os.makedirs(root, exist_ok=True)
        try:
            with one_writer(root):
                settle(root)
                folders = dict.fromkeys(folder.folder for folder in reversed(self._folders))
                old = Inventory(root, folders)
                if not is_new:
                    self._check_target(old, folders)
                (self._write_atomically if self._options.atomic else self._overwrite)(old, folders)
        except BaseException:
            if is_new:
                with contextlib.suppress(OSError):
                    os.rmdir(root)
            raise
        if is_new and self._options.atomic:
            sync_directory(os.path.dirname(root))

    def _render(self, folder: Folder) -> dict[str, bytes]:
        if isinstance(folder, Objects):
            folder.checksummed = self._options.checksum
            return object_files(folder)
        return {META: level_text(folder)}

    def _check_target(self, old: Inventory, folders: dict[str, None]) -> None:
        if old.foreign:
            raise FileExistsError(errno.EEXIST, "It does not describe a tensordict", old.foreign[0])
        for folder in folders:
            where = os.path.join(self._root, folder)
            found = entry_at(where) if folder else None
            if found is not None and not stat.S_ISDIR(found.st_mode):
                raise NotADirectoryError(errno.ENOTDIR, "A file or a link is in the way", where)
        kept = {part.file for leaf in self.kept for part in (leaf, leaf.table) if part}
        for name in (*self._files, *old.files.keys() - self._files):
            file = os.path.join(self._root, name)
            if not os.path.lexists(file) or name in kept:
                continue
            if name in self._files and os.path.isdir(file):
                raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), file)
            if not self._options.existsok and os.path.basename(name) != META:
                raise exists_error(file)
            if not os.path.islink(file) and not is_writable(file):
                raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), file)

    def _overwrite(self, old: Inventory, folders: dict[str, None]) -> None:
        reused = self._reusable(old)
        old.invalidate()
        old.remove_all_but(folders, self._files)
        self._write_tree(self._root, folders, reused)
        old.forget()

    def _write_atomically(self, old: Inventory, folders: dict[str, None]) -> None:
        draft = os.path.join(self._root, DRAFT)
        try:
            self._write_tree(draft, folders, set())
            for name in self._files if old.folders else ():
                with contextlib.suppress(FileNotFoundError):
                    shutil.copymode(os.path.join(self._root, name), os.path.join(draft, name))
            for folder in folders:
                sync_directory(os.path.join(draft, folder))
            os.replace(draft, os.path.join(self._root, NEXT))
        except BaseException:
            shutil.rmtree(draft, ignore_errors=True)
            raise
        sync_directory(self._root)
        settle(self._root)

    def _reusable(self, old: Inventory) -> set[Leaf]:
        """Return the leaves that go into their old files, where open handles will see them."""
        sources = [leaf.source for leaf in self._leaves if leaf.source is not None]
        tensors = [source.tensor for source in sources if source.tensor is not None]
        origins = [origin_of(tensor) for tensor in tensors]
        in_use = {origin.identity for origin in origins if isinstance(origin, FileOrigin)}
        others = (tensor for tensor, origin in zip(tensors, origins, strict=True) if origin is None)
        mapped_by_others = (mapped_inodes(others) if old.files else None) or ()
        reused = set()
        for leaf in self._leaves:
            file, record = os.path.join(self._root, leaf.file), old.files.get(leaf.file)
            found = entry_at(file) if leaf.nbytes and leaf not in self.kept else None
            if found is None or not stat.S_ISREG(found.st_mode):
                continue
            if leaf.source is None:
                if self._options.reopen and _continues(leaf, record, file, found.st_size):
                    reused.add(leaf)
            elif (
                # A source that is read on demand may be a view of any of these files.
                len(tensors) == len(sources)
                and (found.st_dev, found.st_ino) not in in_use
                and found.st_ino not in mapped_by_others
                and (found.st_nlink, found.st_size) == (1, leaf.nbytes)
                and leaf.table is None
                and record is not None
                and (record.get("dtype"), record.get("shape")) == (str(leaf.dtype), [*leaf.shape])
            ):
                reused.add(leaf)
        return reused

    def _write_tree(self, base: str, folders: dict[str, None], reused: set[Leaf]) -> None:
        options = self._options
        for folder in folders:
            os.makedirs(os.path.join(base, folder), exist_ok=True)
        jobs = [partial(self._write_leaf, leaf, base, leaf in reused) for leaf in self._leaves]
        run_jobs(jobs, options.num_threads)
        for described, texts in self._texts.items():
            if options.checksum and isinstance(described, Level):
                texts[META] = level_text(described)
            for name, text in texts.items():
                write_bytes(os.path.join(base, described.folder, name), text, sync=options.atomic)

    def _write_leaf(self, leaf: Leaf, base: str, in_place: bool) -> None:
        options, file = self._options, os.path.join(base, leaf.file)
        if leaf in self.kept:
            if options.atomic:
                _link(os.path.join(self._root, leaf.file), file)
                sync_file(file)
            leaf.checksum = file_checksum(file, leaf.nbytes) if options.checksum else None
        else:
            write_leaf(leaf, file, options, in_place)


def write_leaf(leaf: Leaf, file: str, options: Options, in_place: bool = False) -> None:
    """Write the file of one leaf, and note its checksum. Without a source, it gets zeros."""
    if not leaf.nbytes:
        leaf.checksum = 0 if options.checksum else None
        return
    with writing(file, in_place=in_place, sync=options.atomic) as opened:
        if leaf.source is not None:
            pieces = chunks_of(leaf.source)
            leaf.checksum = write_pieces(opened, pieces, options.checksum, options.progress)
        elif os.fstat(opened.fileno()).st_size < leaf.nbytes:
            opened.truncate(leaf.nbytes)


def _continues(leaf: Leaf, record: dict[str, object] | None, file: str, size: int) -> bool:
    """Tell whether a preallocated leaf takes over a file, whose rows must then be its own."""
    if record is not None:
        new, shape = record_of(leaf), record.get("shape")
        if type(shape) is not list or shape[1:] != new["shape"][1:] or record.get("is_nested"):
            return False
        if record.get("dtype") != new["dtype"] or new["is_nested"]:
            return False
    if size < leaf.nbytes:
        warnings.warn(
            f"{file} has {size} bytes, and is grown to {leaf.nbytes} with zeros.",
            FutureWarning,
            stacklevel=2,
        )
    return True


def settle(root: str) -> None:
    """Finish an atomic write that is complete, and drop one that is not. Hold the lock for this."""
    draft, complete = os.path.join(root, DRAFT), os.path.join(root, NEXT)
    if os.path.isdir(draft):
        shutil.rmtree(draft)
    if not os.path.isdir(complete):
        return
    found = {
        "" if where == complete else os.path.relpath(where, complete): names
        for where, _, names in os.walk(complete)
    }
    files = [
        os.path.join(folder, name)
        for folder in reversed(found)
        for name in sorted(found[folder], key=lambda name: name == META)
    ]
    old = Inventory(root, found)
    old.invalidate()
    old.remove_all_but(found, set(files))
    for folder in found:
        where = os.path.join(root, folder)
        if folder and os.path.islink(where):
            raise NotADirectoryError(errno.ENOTDIR, "A link is in the way", where)
        os.makedirs(where, exist_ok=True)
    for file in files:
        _link(os.path.join(complete, file), os.path.join(root, file))
    old.forget()
    for folder in found:
        sync_directory(os.path.join(root, folder))
    os.replace(complete, draft)
    sync_directory(root)
    shutil.rmtree(draft)


def _link(source: str, target: str) -> None:
    """Give a file a second name, or copy it where the file system has no links."""
    with contextlib.suppress(FileNotFoundError):
        os.unlink(target)
    try:
        os.link(source, target)
    except OSError:
        shutil.copy(source, target)
        sync_file(target)
