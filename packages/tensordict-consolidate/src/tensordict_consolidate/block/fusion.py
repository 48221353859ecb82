"""Decides whether one kernel over a block equals one kernel per leaf."""

from __future__ import annotations

import weakref
from typing import Any

import torch
from torch import Tensor

from tensordict_consolidate.block.capture import Members
from tensordict_consolidate.block.description import Description
from tensordict_consolidate.block.watch import Watch


class Signature:
    """Stands for keys, structure, dtypes and shapes. Equal layouts get the very same object."""


_signatures: weakref.WeakValueDictionary[Any, Signature] = weakref.WeakValueDictionary()


class Fusion:
    """What a locked tensordict offers to fused operations, for as long as ``watch`` is unchanged.

    Attributes:
        signature: ``None`` if its leaves cannot be fused.
        runs: One flat tensor per dtype, padding included.
    """

    def __init__(
        self, block: Tensor, description: Description, members: Members, in_place: bool
    ) -> None:
        self.signature: Signature | None = None
        self.runs: list[Tensor] = []
        self.watch = Watch([])
        # The offsets of a ragged tensor lie in the block, and are not values.
        if not members or block.is_meta or description.has_ragged:
            return
        self.watch = Watch([tensor for tensors in members for tensor in tensors])
        if in_place:
            layout = (description.tree, tuple(description.slabs))
            self.signature = _signatures.setdefault(layout, Signature())
            self.runs = _runs(block, description)


def _runs(block: Tensor, description: Description) -> list[Tensor]:
    spans: dict[torch.dtype, slice] = {}
    for slab in description.slabs:
        first = spans[slab.dtype].start if slab.dtype in spans else slab.start
        spans[slab.dtype] = slice(first, slab.start + slab.rows * slab.step)
    return [
        block[span].view(dtype) if span.stop > span.start else block.new_empty(0, dtype=dtype)
        for dtype, span in spans.items()
    ]
