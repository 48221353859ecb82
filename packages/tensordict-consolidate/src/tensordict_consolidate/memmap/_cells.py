"""The objects of a mapped directory go where its tensors go: to the files, or nowhere."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.reduction import ForkingPickler
from typing import Any, Protocol

from torch import Size

from tensordict_consolidate.common.errors import FormatError, KeyPath, PickleRefusedError, show_key
from tensordict_consolidate.common.files import stamp_of
from tensordict_consolidate.common.strings import decode_row, encode_row, encode_rows
from tensordict_consolidate.memmap._draft import one_writer
from tensordict_consolidate.memmap._files import Files
from tensordict_consolidate.memmap._folder import Folder
from tensordict_consolidate.memmap._meta import OBJECT_FOLDERS, TEXT
from tensordict_consolidate.memmap._names import META
from tensordict_consolidate.memmap._objects import (
    Objects,
    is_text,
    read_objects,
    replace_with_json,
    replace_with_text,
)
from tensordict_consolidate.memmap._raw import is_writable
from tensordict_consolidate.memmap._text import add_edits
from tensordict_core.backend import Kind, StoredCells

# A larger column of JSON would cost too much to rewrite for each row.
_REWRITTEN_BYTES = 1 << 15
_ATTEMPTS = 5


class Tree(Protocol):
    """The mapped directory that some objects belong to."""

    home: str
    allow_pickle: bool

    def writes_through(self) -> bool:
        """Tell whether a write to a tensor changes its file."""

    def is_current(self) -> bool:
        """Tell whether the directory still holds the tree that was mapped."""


class FolderCells(StoredCells):
    """The objects in a folder. Each read shows what any process has written there so far.

    Args:
        tree: The directory.
        folder: The folder of the entry.
        path: Its key.
        size: Its batch size.
        objects: What the folder holds. Rows that are appended later do not count.
        stamp: That of its ``meta.json`` then.
    """

    def __init__(
        self, tree: Tree, folder: str, path: KeyPath, size: Size, objects: Objects, stamp: object
    ) -> None:
        self._tree, self._folder, self._path, self._size = tree, folder, path, size
        self._where = f"{tree.home}/{folder}"
        self._meta = f"{self._where}/{META}"
        self._objects, self._stamp = objects, stamp
        # The object of all rows, in a list, unless each row has a cell.
        self._one: list[Any] | None = objects.cells if objects.is_one else None
        # What was written to a private mapping.
        self._held: dict[int, Any] = {}
        # The digests of the pickles that were made here, and so need no permission.
        self._own: set[bytes] = set()

    def __len__(self) -> int:
        return 1 if self._one else self._size.numel()

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reference() if self._tree.writes_through() else super().__reduce__()

    def _reference(self) -> tuple[Any, ...]:
        if not self._tree.is_current():
            return super().__reduce__()
        unmapped = {"_stamp": None, "_objects": None} if self._objects.kind == TEXT else {}
        return _reopened, ({**vars(self), **unmapped},)

    def for_pickle(self, rows: Callable[[], list[Any]], to_process: bool) -> list[Any] | None:
        """Return just the rows, unless the pickle can refer to the folder."""
        can_refer = to_process or self._tree.writes_through()
        return None if can_refer and self._tree.is_current() else rows()

    def __iter__(self) -> Iterator[Any]:
        objects, count = self._current(), len(self)
        for span in objects.cells.spans() if objects.kind == TEXT else [range(count)]:
            if span.start < count:
                yield from self.read(range(span.start, min(span.stop, count)))

    def stored(self) -> Any:
        """Return the list or the column that holds just these rows, or else these cells."""
        cells = self._current().cells
        is_whole = len(cells) == len(self) and not self._held and not self._own
        return cells if is_whole else self

    def read(self, positions: Sequence[int]) -> list[Any]:
        """Return the objects at some positions."""
        objects, held = self._current(), self._held
        cells = objects.cells
        if self._one or objects.is_one:
            rows = (self._one or cells) * len(positions)
        elif objects.kind == Kind.COLUMN:
            rows = [cells[at] for at in positions]
        else:
            is_private = not self._tree.writes_through()
            cells.held = held if is_private else {}
            try:
                return list(cells.read(positions) if is_private else cells.peek(positions))
            except PickleRefusedError:
                rows = [self._decoded(data) for data in cells.raw(positions)]
        return [held.get(at, row) for at, row in zip(positions, rows)] if held else rows

    def _decoded(self, data: Any) -> Any:
        is_own = hashlib.sha256(data).digest() in self._own
        return decode_row(data, self._where, self._path, allow_pickle=is_own)

    def _current(self) -> Objects:
        """Return what the folder holds now, unless it belongs to another tree."""
        for attempt in range(1, _ATTEMPTS + 1):
            stamp = stamp_of(self._meta)
            if stamp == self._stamp or stamp is None or not self._tree.is_current():
                break
            try:
                found = self._on_disk()
            except (FormatError, OSError):  # Perhaps a writer came between.
                if attempt == _ATTEMPTS:
                    raise
                continue
            # A new tree replaces its tensors before its objects.
            if self._tree.is_current():
                self._take(found, stamp)
            break
        return self._objects

    def _take(self, objects: Objects, stamp: object) -> None:
        self._objects, self._stamp = objects, stamp
        if self._one and objects.is_one:
            self._one = objects.cells

    def _on_disk(self) -> Objects:
        files = Files(self._tree.home, self._tree.allow_pickle)
        folder, own = Folder(files, self._folder, self._path), self._size
        if folder.kind in OBJECT_FOLDERS:
            found = read_objects(folder)
            if found.is_one or (found.size[1:] == own[1:] and found.size[:1] >= own[:1]):
                return found
        raise self._refusal("it has changed on disk")

    def spread_elsewhere(self) -> StoredCells | None:
        """Return a cell for each row, if another handle has given the rows their own objects."""
        is_spread = self._one and not self._held and not self._current().is_one
        return self._for_each_row() if is_spread else None

    def check_spread(self, count: int, values: Sequence[Any]) -> None:
        """Refuse a write that could not reach the folder."""
        self.check((), values)
        if self._tree.writes_through() and count != self._size.numel():
            raise self._refusal("its batch size has changed")

    def spread(self, count: int) -> Any:
        """Return a cell for each row. The folder follows with the first write."""
        return self._for_each_row() if self._tree.writes_through() else self.read((0,)) * count

    def _for_each_row(self) -> FolderCells:
        return _reopened({**vars(self), "_one": None, "_held": {}})

    def check(self, positions: Sequence[int], values: Sequence[Any]) -> None:
        """Refuse a write that could not reach the folder."""
        if not self._tree.writes_through():
            return
        if not self._tree.is_current():
            with one_writer(self._tree.home):  # This finishes a save that was killed.
                self._check_current()
        if not is_writable(self._meta):
            raise PermissionError(f"Cannot write {show_key(self._path)} to {self._meta}.")
        self._current()
        if not set(map(type, values)) <= {str}:
            for value in values:
                encode_row(value, self._path, allow_pickle=True)

    def _check_current(self) -> None:
        if not self._tree.is_current():
            raise self._refusal("the directory was replaced")

    def write(self, positions: Sequence[int], values: Sequence[Any]) -> None:
        """Store the objects, and keep the rows that other processes have written."""
        changes = dict(zip(positions, values, strict=True))
        if not self._tree.writes_through():
            self._held.update(changes)
        elif changes:
            with one_writer(self._tree.home):
                self._check_current()
                self._store(self._current(), changes)

    def _store(self, old: Objects, changes: dict[int, Any]) -> None:
        size = self._size_on_disk() if old.is_one else old.size
        new = old
        if self._one and not (old.is_one and size == self._size):
            changes = dict.fromkeys(range(self._size.numel()), changes[0])
        if old.kind == TEXT:
            self._edit(changes)
            return
        if old.is_one and not (self._one and size == self._size):
            new = Objects(Kind.COLUMN, size, old.cells * size.numel(), old.extension)
        new = new._replace(cells=list(new.cells))
        for at, value in changes.items():
            new.cells[at] = value
        has_grown = old.is_one and size != self._size
        may_be_text = not new.is_one and not old.extension.get("portable")
        if has_grown or (may_be_text and is_text(new.cells, _REWRITTEN_BYTES)):
            rows = encode_rows(new.cells, self._path, allow_pickle=True)
            replace_with_text(self._where, old, size, rows, has_grown)
        else:
            replace_with_json(self._where, new, self._path)
            self._take(new, stamp_of(self._meta))

    def _size_on_disk(self) -> Size:
        """Return the batch size that one object stands for, with the rows that were appended."""
        above: Any = Files(self._tree.home).meta(self._folder.rpartition("/")[0], ()).get("shape")
        has_rows = self._size and type(above) is list and above
        return Size([max(above[0], self._size[0]), *self._size[1:]]) if has_rows else self._size

    def _edit(self, changes: dict[int, Any]) -> None:
        rows = {at: encode_row(row, self._path, allow_pickle=True) for at, row in changes.items()}
        pickles = [row for row in rows.values() if row[:1] == b"\xff" and b'"pickle"' in row]
        self._own.update(hashlib.sha256(row).digest() for row in pickles)
        if not len(self._objects.cells.slots):
            add_edits(self._where, self._on_disk().cells)
        if not self._current().cells.edit(rows):
            whole = self._on_disk()
            appended = bool(whole.extension.get("appended"))
            replace_with_text(self._where, whole, whole.size, whole.cells.merged(rows), appended)

    def _refusal(self, why: str) -> RuntimeError:
        return RuntimeError(
            f"Cannot reach {show_key(self._path)} in {self._where}, because {why}. Call "
            "memmap_refresh_() first."
        )


def _reopened(state: dict[str, Any]) -> FolderCells:
    cells = FolderCells.__new__(FolderCells)
    vars(cells).update(state)
    if state["_objects"] is None:
        cells._objects = cells._on_disk()
    return cells


ForkingPickler.register(FolderCells, FolderCells._reference)
