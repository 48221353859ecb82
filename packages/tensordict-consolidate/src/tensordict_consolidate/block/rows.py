"""Reads and writes scattered rows of a large block, as a replay buffer does.

That job waits for memory, and NumPy's tight loop keeps more reads under way than torch's kernels.
"""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np
import torch
from torch import Size, Tensor

from tensordict_consolidate.block.builder import Builder
from tensordict_consolidate.block.layout import LEVEL, Entry
from tensordict_core import TensorDict

# Smaller blocks lie in the processor's cache, and longer rows are better copied by torch's threads.
MIN_BLOCK_BYTES = 8 << 20
MAX_ROW_BYTES = 512
_largest = np.maximum.reduce


class Rows:
    """The leaves of a block as arrays. They hold only while the block stays at ``address``.

    Attributes:
        arrays: Runs of leaves that lie without a gap. Empty if the tensordict is not plain levels
            of small rows that NumPy can show.
    """

    def __init__(self, source: Builder) -> None:
        self.layout, self.address = source.layout, source.block.data_ptr()
        self.arrays: list[Any] = []
        self._frames, slabs = source.frames, self.layout.slabs
        if not (
            _is_plain(self.layout.root)
            and all(frame.batch_size and frame.cls is None for frame in self._frames)
            and all(0 < slab.size <= MAX_ROW_BYTES * slab.shape[0] for slab in slabs)
        ):
            return
        try:
            stacks = [source.views.stacked(slab).numpy() for slab in slabs]
        except TypeError:  # NumPy lacks one of the dtypes.
            return
        for stack in stacks:
            # ``take`` would first copy the whole of an array with padding between its leaves.
            self.arrays += [stack] if stack.flags.c_contiguous else np.split(stack, len(stack))
        ends = itertools.accumulate(map(len, self.arrays), initial=0)
        # For each run, its leaves, and its rows end to end as items, which are moved at once.
        self._runs = [
            (slice(*span), array, array.reshape(-1).view(f"V{array[0, :1].nbytes}"))
            for span, array in zip(itertools.pairwise(ends), self.arrays)
        ]
        self._length = self._frames[self.layout.root.frame].batch_size[0]
        self._starts = self._length * np.arange(max(map(len, self.arrays), default=0))[:, None]

    def _in_range(self, index: Tensor) -> Any:
        """Return the index as an array, unless a position is negative or out of range."""
        positions = index.numpy()
        return positions if _largest(positions.view(np.uint64)) < self._length else None

    def take(self, index: Tensor) -> Any:
        """Return the rows at some positions, or ``None`` to leave them to the general path."""
        if (positions := self._in_range(index)) is None:
            return None
        leaves: list[Tensor] = []
        for array in self.arrays:
            # Nothing is left to wrap, and that mode has the tightest loop.
            leaves += map(torch.from_numpy, array.take(positions, 1, None, "wrap"))
        sizes = [Size((len(positions), *frame.batch_size[1:])) for frame in self._frames]
        return self._level(self.layout.root, leaves, sizes)

    def _level(self, entry: Entry, leaves: list[Tensor], sizes: list[Size]) -> TensorDict:
        entries = {
            key: leaves[part] if type(part) is int else self._level(part, leaves, sizes)
            for key, part in entry.parts.items()
        }
        frame = self._frames[entry.frame]
        return TensorDict._of(entries, sizes[entry.frame], frame.device, frame.names)

    def put(self, index: Tensor, source: Any) -> bool:
        """Write rows, if they fit as they are. Of two for one position, the later stays."""
        positions = self._in_range(index)
        values: list[Any] = [None] * self.layout.count
        if positions is None or not self._pair(self.layout.root, source, len(positions), values):
            return False
        # All is copied first, so a source that is a part of the block is read as it was.
        staged, places = [], positions + self._starts
        try:
            for span, array, items in self._runs:
                new = torch.stack(values[span]).numpy()
                if new.dtype != array.dtype or new.shape[1:] != positions.shape + array.shape[2:]:
                    return False
                staged.append((items, places[: len(new)], np.frombuffer(new.ravel(), items.dtype)))
        except (RuntimeError, TypeError):  # They differ, need gradients or are elsewhere.
            return False
        for items, where, new in staged:
            items.put(where, new, "wrap")
        return True

    def _pair(self, entry: Entry, source: Any, count: int, values: list[Any]) -> bool:
        size = (count, *self._frames[entry.frame].batch_size[1:])
        if type(source) is not TensorDict or source._batch_size != size:
            return False
        entries = source._data
        for key, part in entry.parts.items():
            value = entries.get(key)
            if type(part) is int and type(value) is Tensor:
                values[part] = value
            elif type(part) is int or not self._pair(part, value, count, values):
                return False
        return len(entries) == len(entry.parts)


def _is_plain(entry: Entry) -> bool:
    return entry.kind == LEVEL and all(type(p) is int or _is_plain(p) for p in entry.parts.values())
