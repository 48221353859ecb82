"""Writes a consolidated file, and the same bytes as a message.

Data goes through ``write`` and not a mapping, so a full disk is an error and not a crash.
"""

from __future__ import annotations

import collections
import contextlib
import copy
import functools
import itertools
import operator
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

from torch import Tensor

from tensordict_consolidate.block.capture import capture, check_sources
from tensordict_consolidate.block.filling import copying, gather, pieces_of, split_evenly
from tensordict_consolidate.block.layout import PADDING, Description, Layout, Slab
from tensordict_consolidate.block.memory import allocate
from tensordict_consolidate.block.packed import taken_apart
from tensordict_consolidate.block.views import Views
from tensordict_consolidate.common.checksums import crc32
from tensordict_consolidate.common.dtypes import aligned, byte_view
from tensordict_consolidate.common.files import drafting, replacing, reserve, sync_descriptor
from tensordict_consolidate.common.future import run_jobs, wait_for_devices
from tensordict_consolidate.common.sources import open_source
from tensordict_consolidate.common.streaming import Progress, Source, chunks_of, reported
from tensordict_consolidate.formats.targets import must_replace
from tensordict_consolidate.formats.trailer import (
    DETOUR,
    LENGTH,
    MAGIC,
    Trailer,
    read_trailer,
    small_message,
)
from tensordict_core import TensorCollection

_BUFFER_BYTES = 64 << 10
_TEXT_BUFFER_BYTES = 4 << 20
# What was just summed is still in the processor's cache when it is written.
_SUMMED_BYTES = 2 << 20
_SMALL_MESSAGE_BYTES = 256 << 10


def _pieces(layout: Layout) -> list[Slab]:
    """Cut the tensors into pieces, in the order of their bytes."""
    slabs = sorted(layout.slabs, key=operator.itemgetter(3))
    return list(itertools.chain.from_iterable(map(pieces_of, slabs)))


def _chunks(pieces: Iterable[Slab], leaves: Any, sums: list[int] | None) -> Iterator[Any]:
    """Yield the bytes of some pieces in bounded memory, and enter their checksums in ``sums``."""
    for piece in pieces:
        _, _, rows, _, first, size, step = piece
        some = leaves[first : first + rows]
        if rows > 1 and size and Source not in map(type, some):
            with copying(False):
                staged = allocate(rows * step)
                gather(Views(staged).stacked(piece._replace(start=0)), some)
            data = staged.numpy().data
            if sums is not None:
                sums[first : first + rows] = [
                    crc32(data[at : at + size]) for at in range(0, len(data), step)
                ]
            yield data
            continue
        for number, leaf in enumerate(some, first):
            for data in chunks_of(leaf):
                if sums is None:
                    yield data
                    continue
                for at in range(0, len(data), _SUMMED_BYTES):
                    sums[number] = crc32(part := data[at : at + _SUMMED_BYTES], sums[number])
                    yield part
            yield PADDING[step - size]


def _data(layout: Layout, data: Any, checksum: bool) -> tuple[Iterable[Any], list[int] | None]:
    """Return the bytes of a block or of some leaves, and the list that gets their checksums."""
    if not isinstance(data, Tensor):
        sums = [0] * layout.count if checksum else None
        return _chunks(_pieces(layout), data, sums), sums
    if not checksum:
        return chunks_of(data), None
    block = byte_view(data)
    return [block], layout.checksums(block)


def to_bytes(td: TensorCollection, *, checksum: bool, portable: bool | None) -> bytes:
    """Do the work of :meth:`tensordict.TensorDictBase.to_bytes`."""
    return b"".join(message_parts(td, checksum, portable))


def message_parts(td: TensorCollection, checksum: bool, portable: bool | None) -> list[Any]:
    """Return the buffers of bytes that make up a message."""
    description, data = capture(td) if td._packed is None else taken_apart(td)
    layout = description[0]
    block = _small_block(layout, data) if type(data) is list else None
    if block is not None and checksum and not (layout.objects or portable):
        return [small_message(description, block)]
    if block is None and type(data) is list:
        check_sources(layout, data)
    trailer = Trailer(description, portable)
    if block is None:
        chunks, sums = _data(layout, data, checksum)
    else:
        chunks, sums = [block], layout.checksums(memoryview(block)) if checksum else None
    columns = trailer.columns() if trailer.version == 2 else ()
    return [*chunks, *columns, trailer.finish(sums)[1]]


def _small_block(layout: Layout, leaves: list[Tensor]) -> bytes | None:
    """Return the block with no Python call for each leaf, if NumPy shows them as they lie."""
    if layout.nbytes > _SMALL_MESSAGE_BYTES:
        return None
    parts = layout.padded.copy()
    try:
        parts[::2] = map(Tensor.numpy, map(leaves.__getitem__, parts[::2]))
        return b"".join(parts)
    except (RuntimeError, TypeError):
        return None


def write_consolidated(
    td: Any, path: str, *, checksum: bool = False, portable: Any = None, progress: Progress = None
) -> None:
    """Write any container in bounded memory, and map nothing."""
    description, data = taken_apart(td, streaming=True)
    with writing(path, Trailer(description, portable), data, checksum, progress=progress):
        pass


@contextlib.contextmanager
def writing(
    path: str,
    trailer: Trailer,
    data: Any,
    checksum: bool,
    *,
    atomic: bool = True,
    buffered: Sequence[Tensor] | None = None,
    num_threads: int = 0,
    progress: Progress = None,
) -> Iterator[str]:
    """Write the file, and yield the name that it has until the block ends. No other writer runs.

    Args:
        path: Where it goes.
        trailer: What follows the tensors.
        data: The tensors, or a block that holds them.
        checksum: Store one for each tensor.
        atomic: If false, write into the file that is there, unless that is larger than the new one
            or ``must_replace`` says otherwise.
        buffered: The tensors that ``data`` is a buffer of. A larger file is then written into too.
            It keeps its size, or its readers would crash.
        num_threads: How many threads write.
        progress: Called with the number of bytes after each write.
    """
    write = functools.partial(_write, trailer, data, checksum, num_threads, progress)
    if not atomic:
        with drafting(Path(path), path):
            if _fits_in_place(path, trailer, data, checksum, buffered):
                write(path)
                yield path
                return
    with replacing(path) as draft:
        write(str(draft))
        yield str(draft)


def _fits_in_place(path: str, trailer: Trailer, data: Any, checksum: bool, buffered: Any) -> bool:
    tensors = [data, *(buffered or ())] if isinstance(data, Tensor) else data
    if not os.path.exists(path) or must_replace(path, tensors, trailer.description.objects):
        return False
    # A rehearsal, so that input which is refused touches no file.
    trial = copy.copy(trailer)
    trial.records = trailer.records.copy()
    collections.deque(trial.columns(), 0)
    offset, rest = trial.finish([2**32 - 1] * trial.description.layout.count if checksum else None)
    return buffered is not None or os.path.getsize(path) <= offset + len(rest)


def _write(
    trailer: Trailer, data: Any, checksum: bool, num_threads: int, progress: Progress, path: str
) -> None:
    layout = trailer.description.layout
    chunks, sums = _data(layout, data, checksum)
    # Text comes in small pieces. Large writes give large pages, in which rows are found sooner.
    with open(path, "r+b", _BUFFER_BYTES if trailer.version == 1 else _TEXT_BUFFER_BYTES) as file:
        if old_size := file.seek(0, os.SEEK_END):
            # The length is cleared first and written last, so an interrupted write is refused.
            file.seek(max(old_size - LENGTH.size, 0))
            file.write(bytes(LENGTH.size))
            file.truncate(max(old_size, layout.nbytes + LENGTH.size))
        elif layout.nbytes > _SUMMED_BYTES:
            reserve(file.fileno(), layout.nbytes)
        if num_threads > 1 and not isinstance(data, Tensor):
            _write_on_threads(path, _pieces(layout), data, sums, num_threads)
        else:
            _put(file, 0, chunks, progress)
        _put(file, layout.nbytes, trailer.columns(), progress)
        offset, rest = trailer.finish(sums, old_size)
        gap = range(offset - trailer.end, 0, -_BUFFER_BYTES)  # No old data stays behind in it.
        _put(file, trailer.end, (bytes(min(left, _BUFFER_BYTES)) for left in gap), None)
        file.write(rest)


def _put(file: BinaryIO, start: int, chunks: Iterable[Any], progress: Progress) -> None:
    file.seek(start)
    file.writelines(chunks if progress is None else reported(chunks, progress))


def _write_on_threads(path: str, pieces: list[Slab], leaves: Any, sums: Any, count: int) -> None:
    def write(share: list[Slab]) -> None:
        with open(path, "r+b", buffering=_BUFFER_BYTES) as file:
            _put(file, share[0].start, _chunks(share, leaves, sums), None)

    wait_for_devices(leaves)
    shares = split_evenly(pieces, [piece.rows * piece.step for piece in pieces], count)
    run_jobs([functools.partial(write, share) for share in shares], count)


def exchange_trailer(
    path: str, identity: Any, description: Description, sums: Any, portable: bool | None
) -> bool:
    """Give a file that is mapped a new trailer, unless it has been replaced or needs new columns.

    Replacing the file would cut off all who write through to it. So the trailer is written twice,
    each time while a detour at the end of the file points to another one that is whole.
    """
    with drafting(Path(path), path), open_source(path) as old:
        if old.identity != identity:
            return False
        stored = read_trailer(old.read_at, old.size, path)
        trailer = Trailer(description, portable, stored.records)
        if (
            None in trailer.records
            or trailer.end != stored.end
            or (portable and trailer.version > 1)
        ):
            return False
        offset, rest = trailer.finish(sums, stored.size)
        size, spare = offset + len(rest), max(offset + len(rest), old.size)
        detour = aligned(spare + len(rest))
        steps = [
            (detour, DETOUR.pack(stored.size, MAGIC, 0)),
            (spare, rest),
            (detour, DETOUR.pack(spare + len(rest), MAGIC, 0)),
            (offset, rest),
        ]
        if size == old.size and old.read_at(offset, len(rest)) == rest:
            steps = []
        with open(path, "r+b", buffering=0) as file:
            for done, (start, chunk) in enumerate(steps):
                try:
                    with open(file.fileno(), "wb", closefd=False) as buffered:  # No short writes.
                        _put(buffered, start, [chunk], None)
                    sync_descriptor(file.fileno())
                except OSError:  # The disk is full. The old trailer has not been touched yet.
                    if done < len(steps) - 1:
                        file.truncate(old.size)
                    raise
            file.truncate(size)
            sync_descriptor(file.fileno())
    return True
