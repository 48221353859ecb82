"""Reads a leaf in windows of bounded size, whether it is in memory, in a file or on a server."""

from __future__ import annotations

import itertools
import math
import mmap
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import MethodType
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Size, Tensor

from tensordict_consolidate.common.dtypes import byte_view
from tensordict_core import UnbatchedTensor
from tensordict_core.backend import Entry, Node, Stub, parse_index

CHUNK_BYTES = 16 << 20

# An index: some integers and then one slice, or nothing for the whole leaf.
Window: TypeAlias = tuple[int | slice, ...]
# Called with the number of bytes that were just written or checked.
Progress: TypeAlias = Callable[[int], object] | None
# Returns ``count`` bytes from ``start``, or fewer at the end.
Read: TypeAlias = Callable[[int, int], Any]


class Source(NamedTuple):
    """A dense leaf that is about to be written. ``tensor`` is ``None`` until a read fetches it."""

    dtype: torch.dtype
    shape: Size
    read: Callable[[Window], Tensor]
    tensor: Tensor | None

    def pieces(self) -> Iterator[tuple[Window, memoryview]]:
        """Yield the place and the bytes of each window, in row-major order."""
        for window in windows(self.shape, self.dtype.itemsize):
            yield window, byte_view(self.read(window))


def source_of(tensor: Tensor) -> Source:
    """Return a dense tensor as a source."""
    # A closure would give the garbage collector three objects to track for each leaf.
    return Source(tensor.dtype, tensor.shape, MethodType(_window_of, tensor), tensor)


def _window_of(tensor: Tensor, at: Window) -> Tensor:
    return tensor[at] if at else tensor


def chunks_of(leaf: Tensor | Source) -> Iterable[memoryview]:
    """Return the row-major bytes of a dense leaf, in pieces that are copied one at a time."""
    tensor = leaf if isinstance(leaf, Tensor) else leaf.tensor
    if tensor is not None and tensor.nbytes <= CHUNK_BYTES:
        return (byte_view(tensor),)
    source = source_of(leaf) if isinstance(leaf, Tensor) else leaf
    return (data for _, data in source.pieces())


def chunks_between(read: Read, start: int, stop: int, size: int = 1 << 20) -> Iterator[Any]:
    """Yield a range of bytes, ``size`` at a time."""
    return (read(at, min(size, stop - at)) for at in range(start, stop, size))


def reported(chunks: Iterable[Any], progress: Progress) -> Iterator[Any]:
    """Yield some chunks, and report the size of each once it has been used."""
    for chunk in chunks:
        yield chunk
        if progress is not None:
            progress(len(chunk))


def fill(target: Tensor, chunks: Iterable[bytes | memoryview]) -> None:
    """Copy some chunks to the start of a contiguous tensor on the CPU."""
    view, start = byte_view(target), 0
    for chunk in chunks:
        view[start : start + len(chunk)] = chunk
        start += len(chunk)


def release_pages(buffer: Any) -> None:
    """Let go of what was read of a mapped buffer, so that a pass over it takes little memory."""
    while isinstance(buffer, (np.ndarray, memoryview)):
        buffer = buffer.obj if isinstance(buffer, memoryview) else buffer.base
    if hasattr(buffer, "madvise"):
        buffer.madvise(mmap.MADV_DONTNEED)


def unread_entries(node: Node) -> dict[str, Entry | Source]:
    """Return the entries of a level. A dense leaf that is costly to read stays a ``Source``."""
    entries = node._outline() if node._remote or node._stack_dim is not None else node._entries()
    return {
        key: _unread(node, key, entry) if isinstance(entry, Stub) else entry
        for key, entry in entries.items()
    }


def _unread(node: Node, key: str, stub: Stub) -> Entry | Source:
    shape = stub.shape
    is_dense = issubclass(stub.kind, Tensor) and not issubclass(stub.kind, UnbatchedTensor)
    if stub.dtype is None or not is_dense or not all(type(n) is int and n >= 0 for n in shape):
        return node._get(key)
    return Source(stub.dtype, shape, lambda at: node._get_at(key, parse_index(at, shape)), None)


def windows(shape: Sequence[int], itemsize: int) -> Iterator[Window]:
    """Yield indices that cover ``shape`` in row-major order, none of over ``CHUNK_BYTES``."""
    limit = CHUNK_BYTES
    if math.prod(shape) * itemsize <= limit:
        if 0 not in shape:
            yield ()
        return
    dim = next(d for d in range(len(shape)) if math.prod(shape[d + 1 :]) * itemsize <= limit)
    step = limit // (math.prod(shape[dim + 1 :]) * itemsize)
    for leading in itertools.product(*map(range, shape[:dim])):
        for start in range(0, shape[dim], step):
            yield (*leading, slice(start, min(start + step, shape[dim])))
