"""Writes a consolidated file.

- The whole trailer is made first, so input that is refused touches no file.
- The length at the end is cleared first and written last, so an interrupted write is refused.
- A file never shrinks, because a reader that maps it would be killed.
- Data goes through ``write`` and not a mapping, so a full disk is an error and not a crash.
"""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Iterator, Sequence
from typing import Any, BinaryIO, NamedTuple

from tensordict_consolidate.block.capture import Members
from tensordict_consolidate.block.description import Description, Slab
from tensordict_consolidate.block.filling import (
    copying,
    gather,
    rows_per_gather,
    split_evenly,
    wait_for,
)
from tensordict_consolidate.block.memory import allocate
from tensordict_consolidate.block.views import slab_view, typed
from tensordict_consolidate.common.files import Identity, identity_of, replacing
from tensordict_consolidate.common.future import run_jobs
from tensordict_consolidate.common.streaming import Progress, Source, chunks_of
from tensordict_consolidate.formats.targets import must_replace
from tensordict_consolidate.formats.trailer import LENGTH

_BUFFER_BYTES = 64 << 10


class Piece(NamedTuple):
    """Neighbouring tensors of one slab, which are written together."""

    slab: Slab
    tensors: Sequence[Any]

    def chunks(self) -> Iterator[bytes | memoryview]:
        """Yield the bytes, padding included, in bounded memory."""
        slab = self.slab
        if slab.rows == 1:
            yield from chunks_of(self.tensors[0])
            yield bytes(slab.step - slab.leaf_bytes)
            return
        with copying(False):
            staged = allocate(slab.rows * slab.step)
            gather(slab_view(typed(staged, slab.dtype), slab._replace(start=0)), self.tensors)
        yield staged.numpy().data


def pieces_of(description: Description, members: Members) -> list[Piece]:
    """Cut the data area into pieces, in the order of their bytes."""
    pieces = []
    for slab, tensors in zip(description.slabs, members, strict=True):
        dtype, shape, count, start = slab
        step = slab.step
        if count == 1 and step:
            pieces.append(Piece(slab, tensors))
            continue
        rows = 1 if Source in map(type, tensors) else rows_per_gather(slab)
        for at in range(0, count if step else 0, rows):
            some = tensors[at : at + rows]
            pieces.append(Piece(Slab(dtype, shape, len(some), start + at * step), some))
    return sorted(pieces, key=lambda piece: piece.slab.start)


def write_file(
    path: str,
    description: Description,
    members: Members,
    trailer: bytes,
    *,
    atomic: bool = False,
    keep_larger: bool = False,
    num_threads: int = 0,
    progress: Progress = None,
) -> Identity | None:
    """Write the file, and return its identity.

    Args:
        path: Where to write. An existing file is written in place, unless it is larger than the
            new one or ``must_replace`` says so. A new file then takes its name.
        description: Where each tensor goes.
        members: The tensors.
        trailer: What follows them.
        atomic: Always write a new file, and sync it before it takes the name.
        keep_larger: Write in place into a larger file too, which keeps its size.
        num_threads: How many threads write.
        progress: Called with the number of bytes after each write.
    """
    pieces = pieces_of(description, members)
    write = functools.partial(_write, pieces, description.nbytes, trailer, num_threads, progress)
    try:
        old = os.stat(path)
    except FileNotFoundError:
        old = None
    size = description.nbytes + len(trailer)
    if atomic or (
        old is not None
        and (must_replace(path, old, members) or (old.st_size > size and not keep_larger))
    ):
        with replacing(path, sync=atomic) as draft:
            return write(str(draft))
    try:
        return write(path)
    except BaseException:
        if old is None:
            with contextlib.suppress(OSError):
                os.unlink(path)
        raise


def rewrite_trailer(path: str, nbytes: int, trailer: bytes) -> None:
    """Replace what follows the data of a file."""
    _write([], nbytes, trailer, 0, None, path)


def _write(
    pieces: list[Piece],
    nbytes: int,
    trailer: bytes,
    num_threads: int,
    progress: Progress,
    path: str,
) -> Identity | None:
    with _open(path) as file:
        old_size = os.fstat(file.fileno()).st_size
        size = max(old_size, nbytes + len(trailer))
        if old_size:
            file.seek(max(old_size - LENGTH.size, 0))
            file.write(bytes(min(old_size, LENGTH.size)))
            file.flush()
        if size > old_size:
            # It now ends in zeros, whatever the data looks like at the point of an interruption.
            file.truncate(size)
        if num_threads > 1:
            _write_on_threads(path, pieces, num_threads)
        else:
            _write_pieces(file, pieces, progress)
        file.seek(nbytes)
        for left in range(size - nbytes - len(trailer), 0, -_BUFFER_BYTES):
            file.write(bytes(min(left, _BUFFER_BYTES)))
        file.write(trailer)
        return identity_of(file.fileno())


def _open(path: str) -> BinaryIO:
    def create(name: str, flags: int) -> int:
        return os.open(name, flags | os.O_CREAT, 0o666)

    return open(path, "r+b", buffering=_BUFFER_BYTES, opener=create)


def _write_pieces(file: BinaryIO, pieces: list[Piece], progress: Progress) -> None:
    file.seek(pieces[0].slab.start if pieces else 0)
    for piece in pieces:
        for chunk in piece.chunks():
            written = file.write(chunk)
            if progress is not None:
                progress(written)


def _write_on_threads(path: str, pieces: list[Piece], num_threads: int) -> None:
    def write(share: list[Piece]) -> None:
        with _open(path) as file:
            _write_pieces(file, share, None)

    wait_for({tensor.device for piece in pieces for tensor in piece.tensors})
    shares = split_evenly(pieces, [p.slab.rows * p.slab.step for p in pieces], num_threads)
    run_jobs([functools.partial(write, share) for share in shares], num_threads)
