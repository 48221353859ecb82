"""Moves many small tensors into one flat buffer and back."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from tensordict_core.backend import foreach

_copy_each: Any = foreach("copy_")

# On the CPU, one more message costs less than copying a leaf of this size in and out.
LARGE_BYTES = 1 << 20


def cut(sizes: Sequence[int], limit: int) -> Iterator[range]:
    """Group consecutive items, up to ``limit`` in all. One that is larger stays alone."""
    start = total = 0
    for number, size in enumerate(sizes):
        if total + size > limit and number > start:
            yield range(start, number)
            start, total = number, 0
        total += size
    if start < len(sizes):
        yield range(start, len(sizes))


def lies_flat(tensor: Tensor) -> bool:
    """Tell whether the memory of a tensor is its values in row-major order."""
    return tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg()


def overlapping(tensors: Sequence[Tensor]) -> set[int]:
    """Return the positions of the tensors that may have memory in common with another."""
    starts = sorted(
        (tensor.data_ptr(), number)
        for number, tensor in enumerate(tensors)
        if tensor.layout is torch.strided and tensor.numel()
    )
    found: set[int] = set()
    end = furthest = 0
    for start, number in starts:
        if start < end:
            found |= {furthest, number}
        if (stop := start + _span_bytes(tensors[number])) > end:
            end, furthest = stop, number
    return found


def _span_bytes(tensor: Tensor) -> int:
    if tensor.is_contiguous():
        return tensor.nbytes
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride()))
    return (last + 1) * tensor.element_size()


class Bucket:
    """Tensors that travel in one buffer: of their common dtype, or with ``raw`` of bytes.

    Attributes:
        views: Each tensor with one dimension. It is a copy where a view cannot be.
    """

    def __init__(self, tensors: Sequence[Tensor], device: torch.device, raw: bool) -> None:
        self._staged: list[tuple[Tensor, Tensor]] = []
        self.views: list[Tensor] = []
        for tensor in tensors:
            if tensor.device != device or not lies_flat(tensor):
                copy = torch.empty(tensor.shape, dtype=tensor.dtype, device=device).copy_(tensor)
                self._staged.append((tensor, copy))
                tensor = copy
            if tensor.stride() != (1,):
                # Unlike view(-1), this also mends the stride of a single element.
                tensor = tensor.as_strided((tensor.numel(),), (1,))
            self.views.append(tensor.view(torch.uint8) if raw else tensor)

    def packed(self, copy: bool = False) -> Tensor:
        """Return the values end to end. One tensor is its own buffer, unless ``copy``."""
        return self.views[0] if len(self.views) == 1 and not copy else torch.cat(self.views)

    def unpack(self, buffer: Tensor, starts: Sequence[int] | None = None) -> None:
        """Write a buffer into the tensors. By default they lie end to end in it."""
        views = self.views
        if starts is not None:
            _copy_each(views, [buffer[at : at + view.numel()] for at, view in zip(starts, views)])
        elif buffer is not views[0]:
            _copy_each(views, buffer.split_with_sizes([view.numel() for view in views]))
        self.settle()

    def settle(self) -> None:
        """Carry what was written into ``views`` to the tensors that those are copies of."""
        for tensor, copy in self._staged:
            tensor.copy_(copy)
