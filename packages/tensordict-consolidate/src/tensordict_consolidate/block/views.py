"""The tensors of a description, as views of a block."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Size, Tensor

from tensordict_consolidate.block.description import Slab
from tensordict_consolidate.common.collector import without_collections

_detach = Tensor.detach


def typed(block: Tensor, dtype: torch.dtype) -> Tensor:
    """Return as much of a block as holds whole elements of ``dtype``."""
    nbytes = block.numel()
    extra = nbytes % dtype.itemsize
    if nbytes == extra:
        return block.new_empty(0, dtype=dtype)
    return (block[:-extra] if extra else block).view(dtype)


def row_major(shape: Size | Sequence[int]) -> list[int]:
    """Return the strides of a contiguous tensor."""
    strides, stride = [1] * len(shape), 1
    for dim in range(len(shape) - 1, 0, -1):
        stride *= shape[dim] or 1
        strides[dim - 1] = stride
    return strides


def slab_view(flat: Tensor, slab: Slab) -> Tensor:
    """Return a slab as one tensor with a row per leaf, given the block in the slab's dtype."""
    width = slab.dtype.itemsize
    strides = (slab.step // width, *row_major(slab.shape))
    return flat.as_strided(
        (slab.rows, *slab.shape), strides, flat.storage_offset() + slab.start // width
    )


@without_collections
def leaf_views(block: Tensor, slabs: Sequence[Slab]) -> list[list[Tensor]]:
    """Return the tensors of each slab.

    They are detached, so that autograd treats each as a tensor of its own: a gradient written into
    one does not spread to the others. They still share the block's count of writes.
    """
    flats = {dtype: typed(block, dtype) for dtype in {slab.dtype for slab in slabs}}
    first = block.storage_offset()
    views = []
    for slab in slabs:
        dtype, shape, rows, start = slab
        if rows == 1:
            offset = (first + start) // dtype.itemsize
            views.append([flats[dtype].as_strided(shape, row_major(shape), offset).detach()])
        else:
            views.append(list(map(_detach, slab_view(flats[dtype], slab).unbind(0))))
    return views
