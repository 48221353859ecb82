"""The tensors of a layout, as views of a block.

To autograd each is a tensor of its own, with its own gradient, tangent and count of writes, as in a
tensordict that is not consolidated. Whoever writes to the block itself has to raise those counts.
"""

from __future__ import annotations

import functools

import torch
from torch import Size, Tensor

from tensordict_consolidate.block.layout import Slab

# Below this many tensors, a call for each is quicker than the two that serve a whole slab.
_FEWEST_TO_SPLIT = 3


@functools.lru_cache(4096)
def _strides(shape: Size) -> tuple[int, ...]:
    strides = [1] * len(shape)
    for dim in range(len(shape) - 1, 0, -1):
        strides[dim - 1] = strides[dim] * (shape[dim] or 1)
    return tuple(strides)


class Views(dict[torch.dtype, Tensor]):
    """A block in each dtype that is asked for, as far as it holds whole elements of that."""

    def __init__(self, block: Tensor) -> None:
        self.block, self.offset = block, block.storage_offset()

    def __missing__(self, dtype: torch.dtype) -> Tensor:
        block = self.block
        if extra := block.numel() % dtype.itemsize:
            block = block[:-extra]
        flat = self[dtype] = block.view(dtype) if block.numel() else block.new_empty(0, dtype=dtype)
        return flat

    def leaf(self, slab: Slab, start: int) -> Tensor:
        """Return the tensor of a slab that is at byte ``start``."""
        dtype, shape = slab[:2]
        at = (self.offset + start) // dtype.itemsize
        return self[dtype].as_strided(shape, _strides(shape), at).data

    def stacked(self, slab: Slab) -> Tensor:
        """Return a slab as one tensor, with a row for each of its own."""
        dtype, shape, rows, start, _, _, step = slab
        strides = (step // dtype.itemsize, *_strides(shape))
        at = (self.offset + start) // dtype.itemsize
        return self[dtype].as_strided((rows, *shape), strides, at)

    def leaves(self, slabs: list[Slab]) -> list[Tensor]:
        """Return all tensors of some slabs."""
        leaves: list[Tensor] = []
        for slab in slabs:
            dtype, shape, rows, start, _, size, step = slab
            flat, strides, width = self[dtype], _strides(shape), dtype.itemsize
            at = (self.offset + start) // width
            if rows < _FEWEST_TO_SPLIT:
                for row in range(rows):
                    leaves.append(flat.as_strided(shape, strides, at + row * step // width).data)
            elif size and shape and not step * shape[0] % size:
                # The padding is a whole number of rows. This split alone gives each part its own
                # count of writes, and is three times as quick as ``unbind``.
                pad = (step - size) * shape[0] // size
                lengths = ([shape[0], pad] * rows)[:-1] if pad else [shape[0]] * rows
                joined = flat.as_strided((sum(lengths), *shape[1:]), strides, at)
                leaves += joined.unsafe_split_with_sizes(lengths)[:: 2 if pad else 1]
            else:
                leaves += [leaf.data for leaf in self.stacked(slab).unbind(0)]
        return leaves
