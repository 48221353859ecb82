"""The fast path of the dense container for indexing its first dimension.

It hands every other index, and every failure, to the general path. A property test holds the two
equal.
"""

from __future__ import annotations

from typing import Any, Self, cast

import torch
from torch import Size, Tensor

from tensordict_core._arguments import NO_BATCH
from tensordict_core._containers.dense_storage import DenseStorage
from tensordict_core._index import check_bounds, parse_index, plain_slice, slice_length
from tensordict_core._move import Names, names_or_none
from tensordict_core._node.kernels import move_entry
from tensordict_core._node.protocol import ORDINARY
from tensordict_core._torch_private import is_compiling

# Several times quicker than indexing. It raises for negative rows, and on other devices.
_index_select = torch.index_select


class DenseRows(DenseStorage):
    """Takes rows without describing the index first."""

    def _first_rows(self, index: Any) -> Self | None:
        """Index the first batch dimension, or return ``None`` to leave it to the general path."""
        old, names = self._batch_size, self._names
        if not old or old[0] < 0:
            return None
        if type(index) is int:
            # Compiled code cannot catch the error of a tensor, so the range is checked here.
            if not -old[0] <= index < old[0]:
                return None
            size = NO_BATCH if len(old) == 1 else old[1:]
            names = names and names_or_none(names[1:])
        else:
            if type(index) is slice and not is_compiling():
                if index.step is not None and index.step <= 0:
                    return None
                length = len(range(old[0])[index])
            elif type(index) is slice:  # A range would fix a length that is symbolic.
                length = slice_length(index := plain_slice(index), old[0])
            elif is_compiling() or index.ndim != 1:
                return None
            elif self._packed and (rows := self._packed.take(self, index)) is not None:
                return cast(Self, rows)
            else:
                if index.dtype is torch.bool and index.shape[0] == old[0]:
                    index = index.nonzero().view(-1)
                elif index.dtype is not torch.long:
                    return None
                length = index.shape[0]
            size = Size((length,) if len(old) == 1 else (length, *old[1:]))
        selects = type(index) is Tensor
        if selects and not (index.is_cpu and (self._device is None or self.is_cpu)):
            return None
        try:
            return self._take(index, selects, size, names)
        except (IndexError, RuntimeError):
            return None

    def _take(self, index: Any, selects: bool, size: Size, names: Names | None) -> Self:
        entries = self._data.copy()
        for key, value in entries.items():
            if type(value) is Tensor or type(value) in ORDINARY:
                entries[key] = _index_select(value, 0, index) if selects else value[index]
            elif (
                type(value) is type(self)
                and value._batch_size == self._batch_size
                and value._names == self._names
            ):
                entries[key] = value._take(index, selects, size, names)
            else:
                rows = parse_index(index, self._batch_size)
                rows.check_bounds()  # This entry may not look at the positions.
                entries[key] = move_entry(self._aligned(key, value), rows, size)
        if selects and not entries:
            check_bounds(index, 0, self._batch_size[0])
        return self._like(entries, size, self._device, names)
