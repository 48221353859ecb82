"""Reads a leaf in slabs of bounded size, whether it is in memory, in a file or on a server."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Size, Tensor

from tensordict_consolidate.common.dtypes import CHUNK_BYTES, byte_view
from tensordict_core import UnbatchedTensor
from tensordict_core.backend import Node, Stub, parse_index

Slab = tuple[Any, ...]
# Called with the number of bytes that were just written.
Progress = Callable[[int], object] | None


class Source(NamedTuple):
    """A dense leaf that is about to be written. ``tensor`` is ``None`` until a read fetches it."""

    dtype: torch.dtype
    shape: Size
    read: Callable[[Slab], Tensor]
    tensor: Tensor | None

    def pieces(self) -> Iterator[tuple[Slab, memoryview]]:
        """Yield the place and the bytes of each slab, in row-major order."""
        for slab in slabs(self.shape, self.dtype.itemsize):
            yield slab, byte_view(self.read(slab))


def source_of(tensor: Tensor) -> Source:
    """Return a dense tensor as a source."""
    return Source(tensor.dtype, tensor.shape, lambda slab: tensor[slab] if slab else tensor, tensor)


def fetch(node: Node, key: str, entry: Any) -> Any:
    """Return what a stub stands for: a ``Source`` for a dense leaf, else the entry itself."""
    if not isinstance(entry, Stub):
        return entry
    shape = entry.shape
    is_dense = issubclass(entry.kind, Tensor) and not issubclass(entry.kind, UnbatchedTensor)
    if entry.dtype is None or not is_dense or not all(type(n) is int and n >= 0 for n in shape):
        return node._get(key)
    return Source(
        entry.dtype, shape, lambda slab: node._get_at(key, parse_index(slab, shape)), None
    )


def slabs(shape: Sequence[int], itemsize: int, limit: int = CHUNK_BYTES) -> Iterator[Slab]:
    """Yield indices that cover ``shape`` in row-major order, each with at most ``limit`` bytes."""
    if math.prod(shape) * itemsize <= limit:
        if 0 not in shape:
            yield ()
        return
    dim = next(d for d in range(len(shape)) if math.prod(shape[d + 1 :]) * itemsize <= limit)
    step = limit // (math.prod(shape[dim + 1 :]) * itemsize)
    for leading in itertools.product(*map(range, shape[:dim])):
        for start in range(0, shape[dim], step):
            yield (*leading, slice(start, min(start + step, shape[dim])))
