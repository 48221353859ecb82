"""Reads and writes scattered rows of a large block, as a replay buffer does.

That job waits for memory, and NumPy's tight loop keeps more reads under way than torch's kernels.
"""

from __future__ import annotations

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


class Rows:
    """The leaves of a block as arrays. They hold only while the block stays at ``address``.

    Attributes:
        arrays: One for each slab. Empty if the tensordict is not plain levels of small rows
            that NumPy can show.
    """

    def __init__(self, source: Builder) -> None:
        self.layout, self.address = source.layout, source.block.data_ptr()
        self.arrays: list[Any] = []
        self._frames, slabs = source.frames, self.layout.slabs
        if (
            _is_plain(self.layout.root)
            and all(frame.batch_size and frame.cls is None for frame in self._frames)
            and all(0 < slab.size <= MAX_ROW_BYTES * slab.shape[0] for slab in slabs)
        ):
            try:
                self.arrays = [source.views.stacked(slab).numpy() for slab in slabs]
            except TypeError:  # NumPy lacks one of the dtypes.
                return
        # For each slab, its leaves with each row as one item, which is moved at once.
        self._items = [
            [leaf.reshape(-1).view(f"V{leaf[:1].nbytes}") for leaf in array]
            for array in self.arrays
        ]

    def take(self, index: Tensor) -> Any:
        """Return the rows at some positions, or ``None`` if one is out of range."""
        positions, count = index.numpy(), len(index)
        leaves: list[Tensor] = []
        try:
            for array in self.arrays:
                leaves += map(torch.from_numpy, array.take(positions, 1))
        except IndexError:
            return None
        sizes = [Size((count, *frame.batch_size[1:])) for frame in self._frames]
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
        positions = index.numpy().copy()
        values: list[Any] = [None] * self.layout.count
        length = self.arrays[0].shape[1]
        if not -length <= np.minimum.reduce(positions) <= np.maximum.reduce(positions) < length:
            return False
        if not self._pair(self.layout.root, source, len(positions), values):
            return False
        # All is copied first, so a source that is a part of the block is read as it was.
        staged: list[Any] = []
        try:
            for slab, items in zip(self.layout.slabs, self._items):
                stacked = torch.stack(values[slab.first : slab.first + slab.rows])
                new = stacked.numpy()
                size = slab.rows, len(positions)
                if stacked.dtype is not slab.dtype or new.shape != size + tuple(slab.shape)[1:]:
                    return False
                staged.append(np.ndarray(size, items[0].dtype, np.ascontiguousarray(new)))
        except (RuntimeError, TypeError):  # They differ, need gradients or are elsewhere.
            return False
        for items, rows in zip(self._items, staged):
            for target, new in zip(items, rows):
                target.put(positions, new)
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
