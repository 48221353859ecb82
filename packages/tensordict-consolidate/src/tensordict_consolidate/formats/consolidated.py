"""Reads a consolidated file, and the same format in memory."""

from __future__ import annotations

import contextlib
import functools
import operator
import os
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tensordict_consolidate.block import document
from tensordict_consolidate.block.layout import Description
from tensordict_consolidate.block.memory import BackingFile, Download, block_over, map_block
from tensordict_consolidate.block.packed import PackedBlock
from tensordict_consolidate.common.checksums import checksum_of, damaged_leaf, no_checksum
from tensordict_consolidate.common.errors import (
    ChecksumError,
    ForeignDataError,
    KeyPath,
    TruncatedError,
)
from tensordict_consolidate.common.files import PathLike
from tensordict_consolidate.common.mapped import Access
from tensordict_consolidate.common.sources import Source, open_source
from tensordict_consolidate.common.streaming import Progress, Read, chunks_between, reported
from tensordict_consolidate.common.strings import StringCells
from tensordict_consolidate.formats.trailer import (
    Stored,
    column_spans,
    read_trailer,
    recall_message,
    remember_message,
)
from tensordict_core.backend import StoredCells

_BUFFER = "the buffer"
_RETRIES = 3


def from_consolidated(filename: PathLike, *, verify: bool = False) -> Any:
    """Open a file that ``consolidate(filename)`` wrote, here or in the PyPI release.

    The tensors are views of a private mapping: their data is read when it is used, and writes
    to them do not reach the file. The result is locked if the source of the file was. The root is
    a plain container; ``MyClass.from_consolidated`` gives it a class.

    Args:
        filename: The file, or a URL. Of that, an entry is fetched when it is first read.
        verify: Read all the data now, and compare it with the checksums of ``checksum=True``.

    Raises:
        FormatError: If the file is damaged, unfinished or of another kind, or if ``verify`` finds a
            difference or no checksums.
        OSError: If it cannot be opened.

    Examples:
        >>> import torch
        >>> from tensordict import TensorDict, from_consolidated
        >>> _ = TensorDict(gain=torch.ones(2)).consolidate("gains.td")
        >>> from_consolidated("gains.td")["gain"]
        tensor([1., 1.])
    """
    source = open_source(filename)
    # A URL stays open for the entries that are still to be fetched.
    with source if source.path else contextlib.nullcontext():
        stored = read_stored(source)
        packed = open_block(source, stored, "r")
        if verify:
            block = packed.whole_block().numpy().data
            verify_data(stored, source.read_at, source.name, block=block)
    layout, frame = packed.layout, packed.frames[packed.layout.root.frame]
    if frame.cls is None:
        return packed.root()
    packed.frames = (*packed.frames, frame._replace(cls=None))
    return packed.root(entry=layout.root._replace(frame=len(packed.frames) - 1))


def read_stored(source: Source) -> Stored:
    """Read and validate the trailer of a file."""
    # The writer that maps a file may be exchanging its trailer just now, which takes a few steps.
    for _ in range(_RETRIES if source.path else 0):
        with contextlib.suppress(ChecksumError, ForeignDataError, TruncatedError):
            return read_trailer(source.read_at, source.size, source.name)
        source.refresh()
    return read_trailer(source.read_at, source.size, source.name)


def open_block(source: Source, stored: Stored, access: Access) -> PackedBlock:
    """Return the block of a file, from which its tensordict can be made."""
    layout, frames = stored.head
    name, file, download = source.name, None, None
    columns: Read
    if source.path is None:
        download = Download(source, layout.nbytes)
        block, columns = download.block, source.read_at
    else:
        path = name if os.path.isabs(name) else os.path.realpath(name)
        block, whole = map_block(source, source.identity, access, path, layout.nbytes, stored.end)
        has_checksums, was_locked = stored.checksums is not None, frames[layout.root.frame].locked
        file = BackingFile(path, source.identity, False, has_checksums, was_locked)
        columns = reader_of(whole)
    packed = PackedBlock(_describe(stored, columns, name, download is None), block, file, download)
    packed.check_offsets(name)
    return packed


def reader_of(view: memoryview) -> Read:
    """Return the function that reads from a buffer, and copies nothing."""
    return lambda start, count: view[start : start + count]


def column_cells(read: Read, record: dict[str, Any], source: object, path: KeyPath) -> StringCells:
    """Return the cells of a column."""
    text, offsets = [read(span.start, span.stop - span.start) for span in column_spans(record)]
    return StringCells(np.frombuffer(offsets, "<i8"), text, source, path)


class _FetchedLater(StoredCells):
    """A column of a URL. It is fetched when one of its rows is needed."""

    def __init__(self, count: int, fetch: Callable[[], StringCells], source: Any) -> None:
        self._count, self._fetch, self._source = count, fetch, source

    @functools.cached_property
    def _cells(self) -> StringCells:
        cells = self._fetch()
        self._source.check_unchanged()
        return cells

    def __len__(self) -> int:
        return self._count

    def read(self, positions: Sequence[int]) -> list[Any]:
        return self._cells.read(positions)

    def check(self, positions: Sequence[int], values: Sequence[Any]) -> None:
        self._cells.check(positions, values)

    def write(self, positions: Sequence[int], values: Sequence[Any]) -> None:
        self._cells.write(positions, values)

    def for_pickle(self, rows: Callable[[], list[Any]], to_process: bool) -> list[Any]:
        return rows()


def _describe(stored: Stored, columns: Any, source: object, is_local: bool = True) -> Description:
    def cells(record: Any, source: object, path: KeyPath) -> Any:
        if stored.version is None:
            return record
        if type(record) is not dict or stored.version == 1:
            return document.read_values(record, source, path)
        fetch = functools.partial(column_cells, columns, record, source, path)
        return fetch() if is_local else _FetchedLater(record["rows"], fetch, columns.__self__)

    return document.read_objects(stored.head, stored.records, source, cells)


def verify_data(
    stored: Stored, read: Read, source: object, progress: Progress = None, block: Any = None
) -> None:
    """Compare each tensor and each column with its checksum, in bounded memory.

    If the tensors are in memory, ``block`` is their buffer, and only the columns are read.

    Raises:
        ChecksumError: Naming the first entry that differs, or if there are no checksums.
    """

    def checksum(span: slice) -> int:
        return checksum_of(reported(chunks_between(read, span.start, span.stop), progress))

    layout = stored.head[0]
    if stored.checksums is None:
        raise no_checksum(source)
    found = list(map(checksum, layout.spans)) if block is None else layout.checksums(block)
    if found != stored.checksums:
        first = list(map(operator.eq, found, stored.checksums)).index(False)
        raise damaged_leaf(source, layout.path(first))
    for record, (path, _) in zip(stored.records, layout.objects) if stored.version == 2 else ():
        if type(record) is dict and [*map(checksum, column_spans(record))] != record["checksums"]:
            raise damaged_leaf(source, path)


def from_bytes(data: Any, *, verify: bool | None = None, source: object = _BUFFER) -> Any:
    """Do the work of :meth:`tensordict.TensorDictBase.from_bytes`."""
    view = memoryview(data).cast("B")
    description = (verify is not False and recall_message(view)) or _read_message(
        view, type(data) is bytes, verify, source
    )
    layout = description[0]
    packed = PackedBlock(description, block_over(view[: layout.nbytes], layout.main_dtype))
    if layout.ragged:
        packed.check_offsets(source)
    return packed.root()


def _read_message(
    view: memoryview, lasts: bool, verify: bool | None, source: object
) -> Description:
    read = reader_of(view)
    stored = read_trailer(read, len(view), source, is_file=False)
    if verify or (verify is None and stored.checksums is not None):
        verify_data(stored, read, source, block=view)
        remember_message(view, stored)
    if stored.version == 2 and not lasts:  # The caller may use its buffer again.
        read = reader_of(memoryview(view[: stored.end].tobytes()))
    return _describe(stored, read, source)
