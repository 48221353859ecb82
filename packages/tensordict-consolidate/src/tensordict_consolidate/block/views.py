"""The tensors of a layout, as views of a block.

To autograd each is a tensor of its own, with its own gradient, tangent and count of writes, as in a
tensordict that is not consolidated. Whoever writes to the block itself has to raise those counts.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Size, Tensor

from tensordict_consolidate.block.cache import recall, remember
from tensordict_consolidate.block.layout import Layout, Slab


@functools.lru_cache(4096)
def _strides(shape: Size) -> tuple[int, ...]:
    strides = [1] * len(shape)
    for dim in range(len(shape) - 1, 0, -1):
        strides[dim - 1] = strides[dim] * (shape[dim] or 1)
    return tuple(strides)


class Views(dict[torch.dtype, Tensor]):
    """A block in each dtype that is asked for, as far as it holds whole elements of that.

    Args:
        base: The block, as a flat tensor of any dtype.
    """

    __slots__ = ("base", "offset")

    def __init__(self, base: Tensor) -> None:
        dtype = base.dtype
        self.base = self[dtype] = base
        self.offset = base.storage_offset() * dtype.itemsize

    def __missing__(self, dtype: torch.dtype) -> Tensor:
        block = self.base if dtype is torch.uint8 else self[torch.uint8]
        size = block.nbytes
        if spare := size % dtype.itemsize:
            block = block[: (size := size - spare)]
        flat = self[dtype] = block.view(dtype) if size else block.new_empty(0, dtype=dtype)
        return flat

    def leaf(self, slab: Slab, start: int) -> Tensor:
        """Return the tensor of a slab that is at byte ``start``."""
        dtype, shape = slab[0], slab[1]
        at = (self.offset + start) // dtype.itemsize
        return self[dtype].data.as_strided_(shape, _strides(shape), at)

    def stacked(self, slab: Slab) -> Tensor:
        """Return a slab as one tensor, with a row for each of its own."""
        dtype, shape, rows, start, _, _, step = slab
        strides = (step // dtype.itemsize, *_strides(shape))
        at = (self.offset + start) // dtype.itemsize
        return self[dtype].as_strided((rows, *shape), strides, at)

    def leaves(self, layout: Layout) -> list[Tensor]:
        """Return all tensors, by number."""
        leaves: list[Tensor] = []
        cuts = recall((Views, layout)) or _cuts(layout)
        for dtype, shape, strides, start, lengths, every in cuts:
            at = (self.offset + start) // dtype.itemsize
            view = self[dtype].data.as_strided_(shape, strides, at)
            if lengths:
                # This split gives each part its own count of writes, and is quicker than unbind.
                leaves += view.unsafe_split_with_sizes(lengths)[::every]
            else:
                leaves.append(view)
        return leaves


def _cuts(layout: Layout) -> list[tuple[Any, ...]]:
    """Plan a view of each slab that can be split into its tensors, and of each other tensor."""
    cuts: list[tuple[Any, ...]] = []
    for dtype, shape, rows, start, _, size, step in layout.slabs:
        strides = _strides(shape)
        if rows == 1 or not (size and shape) or step * shape[0] % size:
            cuts += [(dtype, shape, strides, start + row * step, None, 1) for row in range(rows)]
            continue
        pad = (step - size) * shape[0] // size  # A whole number of rows.
        lengths = ([shape[0], pad] * rows)[:-1] if pad else [shape[0]] * rows
        cuts.append((dtype, (sum(lengths), *shape[1:]), strides, start, lengths, 2 if pad else 1))
    return remember((Views, layout), cuts, 2 * layout.footprint)
