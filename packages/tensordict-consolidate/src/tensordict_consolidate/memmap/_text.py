"""A column as offsets and UTF-8, which is all that format version 2 adds.

These two files only ever grow. A row that is written in place goes to the end of a third, and its
slot there points to it. Once that file is full, all three are merged into a new generation.
"""

from __future__ import annotations

import os
import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Size

from tensordict_consolidate.common.files import sync_file
from tensordict_consolidate.common.streaming import release_pages
from tensordict_consolidate.common.strings import Rows, StringCells, column_chunks
from tensordict_consolidate.memmap._folder import Folder, Leaf
from tensordict_consolidate.memmap._meta import TEXT, Json, encoded, type_items
from tensordict_consolidate.memmap._names import EXTENSION, META, below
from tensordict_consolidate.memmap._raw import WRITE_FLAGS, Pieces, replace_file

# Before the bytes of a row that was written in place: its position, and their number.
_RECORD = struct.Struct("=qq")
_POINTER = struct.Struct("=q")
_LEAST_EDIT_BYTES = 1 << 20


def text_names(generation: int) -> tuple[str, str, str]:
    """Return the names of the files with the offsets, the data and the edits."""
    offsets, data, edits = (f"{part}.{generation}.memmap" for part in ("offsets", "data", "edits"))
    return offsets, data, edits


def text_leaves(folder: Folder, rows: int, nbytes: int = 0) -> tuple[Leaf, Leaf]:
    """Return the files of the offsets and the data, for a column of these sizes."""
    offsets, data, _ = _stored_names(folder)
    return (
        Leaf(
            offsets, torch.int64, Size([rows + 1]), folder.path, folder.extension, "offsets_crc32"
        ),
        Leaf(data, torch.uint8, Size([nbytes]), folder.path, folder.extension),
    )


def _stored_names(folder: Folder) -> list[str]:
    numbers = [folder.extension.get("generation"), folder.extension.get("slots", 0)]
    if not all(type(number) is int and 0 <= number < 1 << 58 for number in numbers):
        raise folder.bad("it does not describe a column of strings")
    return [below(folder.name, name) for name in text_names(folder.extension["generation"])]


def text_meta(extension: Json) -> bytes:
    """Return the ``meta.json`` of a column."""
    return encoded({**type_items(TEXT), EXTENSION: {"version": 2, **extension}}, ())


def write_text(
    put: Callable[[str, Pieces], int | None], size: Size, rows: Rows, extension: Json
) -> None:
    """Write the files of a column one after the other. ``put`` may return their checksums."""
    offsets, data, _ = text_names(extension["generation"])
    with column_chunks(rows) as (text, ends):
        of_data, of_offsets = put(data, text), put(offsets, ends)
    extension = {**extension, "batch_size": list(size)}
    if of_data is not None:
        extension.update(crc32=of_data, offsets_crc32=of_offsets)
    put(META, (text_meta(extension),))


class TextCells(StringCells):
    """The rows of such a column, with those that any process has written in place."""

    def __init__(self, folder: Folder, size: Size) -> None:
        files, path, names = folder.files, folder.path, _stored_names(folder)
        offsets = files.integers(names[0], size.numel() + 1, path)
        nbytes = max(int(offsets[-1]), 0)
        files.require(names[1], nbytes, path)
        data = files.buffer(names[1], nbytes)
        super().__init__(
            offsets, data, files.at(folder.name), path, allow_pickle=files.allow_pickle
        )
        self.extension, self.edits_file = folder.extension, files.at(names[2])
        self.edits: Any = b""
        # The first integer is where the next record goes.
        if slots := self.extension.get("slots", 0):
            nbytes = files.require(names[2], 8 * (slots + 1), path)
            self.edits = files.buffer(names[2], nbytes, live=True)
        self.slots = np.frombuffer(self.edits, np.int64, slots + bool(slots))[1:]

    def peek(self, positions: Sequence[int]) -> list[Any]:
        """Return the objects at some positions, for a caller that changes none."""
        edited = self._edited(positions)
        if not edited:
            return super().peek(positions)
        others = iter(super().peek([at for at in positions if at not in edited]))
        rows = {at: self._decoded(data) for at, data in edited.items()}
        return [self.held.get(at, rows[at]) if at in rows else next(others) for at in positions]

    def raw(self, positions: Sequence[int]) -> list[Any]:
        """Return the bytes of some rows."""
        edited, spans = self._edited(positions), zip(positions, *self._bounds(positions))
        return [edited[at] if at in edited else self.data[a:b] for at, a, b in spans]

    def edit(self, rows: Mapping[int, bytes]) -> bool:
        """Write some rows in place, unless there is no room. Hold the lock for this."""
        records = [_RECORD.pack(at, len(row)) + row for at, row in rows.items()]
        (end,) = _POINTER.unpack_from(self.edits)
        stop, slots = end + sum(map(len, records)), len(self.slots)
        if max(rows) >= slots or not 8 * slots < end < stop <= len(self.edits):
            return False
        with open(os.open(self.edits_file, WRITE_FLAGS), "wb") as file:
            # In this order, a writer that is killed leaves no slot that points to free space.
            file.write(_POINTER.pack(stop))
            file.seek(end)
            file.writelines(records)
            following = None
            for at, record in zip(rows, records, strict=True):
                if at != following:
                    file.seek(8 * (at + 1))
                file.write(_POINTER.pack(end))
                end, following = end + len(record), at + 1
        return True

    def merged(self, changes: Mapping[int, bytes]) -> Rows:
        """Yield all rows, with some replaced, without decoding any."""
        done = 0
        for span in self.spans():
            rows = [changes.get(at, row) for at, row in zip(span, self.raw(span), strict=True)]
            ends = np.fromiter(map(len, rows), np.int64).cumsum() + done
            done = int(ends[-1])
            yield ends, b"".join(rows)

    def spans(self) -> Iterator[range]:
        """Yield all positions in runs, and let go of the pages that a run has used."""
        for span in super().spans():
            yield span
            for buffer in (self.data, self.offsets, self.edits):
                release_pages(buffer)

    def _edited(self, positions: Sequence[int]) -> dict[int, bytes]:
        if not len(self.slots):
            return {}
        where = np.array(positions, np.intp)
        where = where[where < len(self.slots)]
        edited = {}
        for at, start in zip(where.tolist(), self.slots.take(where).tolist(), strict=True):
            if start:
                first = start + _RECORD.size
                inside = start > 0 and first <= len(self.edits)
                owner, nbytes = _RECORD.unpack_from(self.edits, start) if inside else (None, 0)
                if owner != at or not 0 <= nbytes <= len(self.edits) - first:
                    raise self._bad_offsets()
                edited[at] = self.edits[first : first + nbytes]
        return edited


def add_edits(where: str, cells: TextCells) -> None:
    """Give a column a sparse file for edits, with room for about as many bytes as it has."""
    extension = cells.extension
    slots = len(cells) * (2 if extension.get("appended") else 1)
    room = max(len(cells.data) + _RECORD.size * len(cells), _LEAST_EDIT_BYTES)
    file = f"{where}/{text_names(extension['generation'])[2]}"
    replace_file(file, (_POINTER.pack(8 * (slots + 1)),))
    os.truncate(file, 8 * (slots + 1) + room)
    sync_file(file)
    replace_file(f"{where}/{META}", (text_meta({**extension, "slots": slots}),), sync=True)
