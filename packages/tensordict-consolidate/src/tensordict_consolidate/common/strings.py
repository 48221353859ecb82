"""A column of strings as offsets and UTF-8, which is the layout of Arrow's ``large_string``.

Row ``i`` is ``data[offsets[i]:offsets[i + 1]]``. A row that UTF-8 cannot hold (``None``, any other
value, a string with a lone surrogate) is the byte 0xFF, which no UTF-8 has, and then its JSON.
"""

from __future__ import annotations

import contextlib
import itertools
import json
import struct
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tensordict_consolidate.common.checks import check_write_size, parse_json
from tensordict_consolidate.common.errors import KeyPath, MetadataError, show_key
from tensordict_consolidate.common.streaming import CHUNK_BYTES
from tensordict_consolidate.common.values import decode_value, encode_value
from tensordict_core.backend import StoredCells

Offsets: TypeAlias = NDArray[np.int64]
# What ``encode_rows`` yields.
Rows: TypeAlias = Iterable[tuple[Offsets, bytes]]

MAX_PORTABLE_ROWS = 1 << 14
MAX_PORTABLE_TEXT = 1 << 20

_NOT_TEXT = b"\xff"
_ROWS_AT_ONCE = 4096
_BYTES_AT_ONCE = 4 << 20
_IMMUTABLE = frozenset({str, bytes, int, float, bool, type(None)})


def goes_in_column(cells: Sequence[Any] | StoredCells, portable: bool | None) -> bool:
    """Tell whether rows are stored as a column. With ``portable=None`` their size decides."""
    if portable is not None:
        return not portable
    if len(cells) > MAX_PORTABLE_ROWS:
        return True
    sizes = (len(row) for rows in _batches(cells) for row in rows if type(row) in (str, bytes))
    return any(total > MAX_PORTABLE_TEXT for total in itertools.accumulate(sizes))


def encode_row(value: Any, path: KeyPath = (), *, allow_pickle: bool = False) -> bytes:
    """Return the bytes of one row.

    Raises:
        UnstorableError: If the value has no encoding.
    """
    if type(value) is str:
        try:
            return value.encode()
        except UnicodeEncodeError:
            pass
    encoded = encode_value(value, path, allow_pickle=allow_pickle)
    text = json.dumps(encoded, ensure_ascii=False, separators=(",", ":"))
    data = text.encode(errors="surrogatepass")
    check_write_size(len(data), path)
    return _NOT_TEXT + data


def encode_rows(
    cells: Sequence[Any] | StoredCells, path: KeyPath = (), *, allow_pickle: bool = False
) -> Iterator[tuple[Offsets, bytes]]:
    """Yield a column in pieces of a few megabytes: where each of some rows ends, and their bytes.

    The ends count from the start of the column. After a 0, they are its offsets.

    Raises:
        UnstorableError: If a value has no encoding.
    """
    done = 0
    for rows in _batches(cells):
        is_text = list(map(type, rows)).count(str) == len(rows)
        if not is_text:
            rows = [encode_row(row, path, allow_pickle=allow_pickle) for row in rows]
        for start, stop, ends in _runs(_ends(rows)):
            some = rows if stop - start == len(rows) else rows[start:stop]
            if not is_text:
                data = b"".join(some)
            elif (text := "".join(some)).isascii():
                data = text.encode()
            else:
                try:
                    some = list(map(str.encode, some))
                except UnicodeEncodeError:
                    some = [encode_row(row, path) for row in some]
                data, ends = b"".join(some), _ends(some)
            yield ends + done, data
            done += len(data)


@contextlib.contextmanager
def column_chunks(rows: Rows) -> Iterator[tuple[Iterator[bytes], Iterator[bytes]]]:
    """Yield the chunks of a column's text and those of its offsets, to be read in this order."""
    with tempfile.SpooledTemporaryFile(CHUNK_BYTES) as spool:

        def texts() -> Iterator[bytes]:
            spool.write(bytes(8))
            for ends, text in rows:
                spool.write(ends.astype("<i8", copy=False).data)
                yield text
            spool.seek(0)

        yield texts(), iter(lambda: spool.read(CHUNK_BYTES), b"")


def _batches(cells: Sequence[Any] | StoredCells) -> Iterator[Sequence[Any]]:
    if isinstance(cells, StringCells):
        yield from map(cells.peek, cells.spans())
        return
    for start in range(0, len(cells), _ROWS_AT_ONCE):
        stop = min(start + _ROWS_AT_ONCE, len(cells))
        yield (
            cells.read(range(start, stop)) if isinstance(cells, StoredCells) else cells[start:stop]
        )


def _ends(rows: Sequence[Any]) -> Offsets:
    return np.frombuffer(struct.pack(f"{len(rows)}q", *map(len, rows)), np.int64).cumsum()


def _runs(ends: Offsets) -> Iterator[tuple[int, int, Offsets]]:
    """Cut rows into runs of bounded size. Yield the bounds of each, and its own ends."""
    start, before = 0, 0
    while start < len(ends):
        stop = max(int(ends.searchsorted(before + _BYTES_AT_ONCE, "right")), start + 1)
        yield start, stop, ends[start:stop] - before
        start, before = stop, int(ends[stop - 1])


def decode_row(data: Any, source: object, path: KeyPath, *, allow_pickle: bool = False) -> Any:
    """Undo ``encode_row``, given any buffer.

    Raises:
        FormatError: If it is neither UTF-8 nor an encoded value.
    """
    if data[:1] == _NOT_TEXT:
        encoded = parse_json(bytes(data[1:]), f"{show_key(path)} of {source}")
        return decode_value(encoded, source, path, allow_pickle=allow_pickle)
    try:
        return str(data, "utf-8")
    except UnicodeDecodeError as error:
        cause = f"a row of {show_key(path)} is not valid UTF-8 ({error.reason})"
        raise MetadataError(source, cause) from None


class StringCells(StoredCells):
    """The rows of a stored column. Each is checked and decoded when it is read.

    What is written stays in this object, as in a private mapping.

    Args:
        offsets: One more than there are rows.
        data: The bytes: a buffer, such as a mapping or a NumPy array.
        source: The file, for messages.
        path: The entry, for messages.
        allow_pickle: Load the rows that are pickles.

    Raises:
        FormatError: If the first or the last offset lies outside the data.
    """

    def __init__(
        self,
        offsets: Offsets,
        data: Any,
        source: object,
        path: KeyPath,
        *,
        allow_pickle: bool = False,
    ) -> None:
        self.offsets, self.data = offsets, memoryview(data)
        self.source, self.path, self.allow_pickle = source, path, allow_pickle
        # Rows that were written, and those that their reader may change in place.
        self.held: dict[int, Any] = {}
        if not len(offsets) or offsets[0] != 0 or not 0 <= offsets[-1] <= len(self.data):
            raise self._bad_offsets()

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def read(self, positions: Sequence[int]) -> list[Any]:
        """Return the objects at some positions."""
        rows = self.peek(positions)
        if not _IMMUTABLE.issuperset(map(type, rows)):
            keep = self.held.setdefault
            pairs = zip(positions, rows, strict=True)
            rows = [row if type(row) in _IMMUTABLE else keep(at, row) for at, row in pairs]
        return rows

    def peek(self, positions: Sequence[int]) -> list[Any]:
        """Act as ``read``, for a caller that changes no object."""
        data, spans = self.data, self._bounds(positions)
        try:
            rows = [str(data[start:stop], "utf-8") for start, stop in zip(*spans)]
        except UnicodeDecodeError:
            rows = [self._decoded(data[start:stop]) for start, stop in zip(*spans)]
        if held := self.held:
            return [held.get(at, row) for at, row in zip(positions, rows, strict=True)]
        return rows

    def _bounds(self, positions: Sequence[int]) -> tuple[list[int], list[int]]:
        """Return where some rows start in the data, and where they stop."""
        if type(positions) is range and positions.step == 1:
            bounds = self.offsets[positions.start : positions.start + len(positions) + 1]
            starts, stops = bounds[:-1], bounds[1:]
        else:
            where = np.array(positions, np.intp)
            starts, stops = self.offsets.take(where), self.offsets[1:].take(where)
        if ((starts < 0) | (stops < starts) | (stops > len(self.data))).any():
            raise self._bad_offsets()
        return starts.tolist(), stops.tolist()

    def _decoded(self, data: Any) -> Any:
        return decode_row(data, self.source, self.path, allow_pickle=self.allow_pickle)

    def spans(self) -> Iterator[range]:
        """Yield all positions, in runs of a few megabytes."""
        for first in range(0, len(self), _ROWS_AT_ONCE):
            bounds = self.offsets[first : first + _ROWS_AT_ONCE + 1]
            for start, stop, _ in _runs(bounds[1:] - bounds[0]):
                yield range(first + start, first + stop)

    def verify(self) -> None:
        """Decode every row, in bounded memory.

        Raises:
            FormatError: If an offset or a row is invalid.
        """
        for span in self.spans():
            self.peek(span)

    def check(self, positions: Sequence[int], values: Sequence[Any]) -> None:
        """Accept any object."""

    def write(self, positions: Sequence[int], values: Sequence[Any]) -> None:
        """Keep one object for each position. The buffers do not change."""
        self.held.update(zip(positions, values, strict=True))

    def for_pickle(self, rows: Callable[[], list[Any]], to_process: bool) -> list[Any]:
        """Return the rows: no other process sees what is written here."""
        return rows()

    def _bad_offsets(self) -> MetadataError:
        cause = f"the offsets of {show_key(self.path)} decrease, or lie outside its text"
        return MetadataError(self.source, cause)
