"""Shows one object for all rows as a column, at no cost for each row."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Size

from tensordict_core._cells import StoredCells, read_cells
from tensordict_core._containers.object_values import same_object
from tensordict_core._index import parse_index, whole
from tensordict_core._registry import containers


class RowCells(StoredCells):
    """One cell for each row of another entry, which every read and write goes to.

    Args:
        entry: It holds one object for all rows, until a write makes it a column.
        repeats: Whether it shows some rows of its source several times.
    """

    shows_one_object = True

    def __init__(self, entry: Any, repeats: bool) -> None:
        self.entry, self.repeats = entry, repeats

    def __len__(self) -> int:
        count: int = self.entry._batch_size.numel()
        return count

    def read(self, positions: Sequence[int]) -> list[Any]:
        """Return the objects at some positions."""
        entry = self.entry
        if entry._is_shared_object:
            return [entry.data] * len(positions)
        if entry._rows is not None:
            picks = torch.tensor(positions, dtype=torch.long, device="cpu")
            positions = entry._rows.take(picks).tolist()
        return read_cells(entry._cells, positions)

    def check(self, positions: Sequence[int], values: Sequence[Any]) -> None:
        """Raise if the entry would refuse these."""
        if change := self._change(positions, values):
            self.entry._check_write(*change)

    def write(self, positions: Sequence[int], values: Sequence[Any]) -> None:
        """Store one object at each position."""
        if change := self._change(positions, values):
            self.entry._written(*change)

    def _change(self, positions: Sequence[int], values: Sequence[Any]) -> Any:
        """Return the rows and what they take. The entry stays one object for as long as it can."""
        entry, size = self.entry, self.entry._batch_size
        if not len(values):
            return None
        if entry._is_shared_object and all(same_object(v, values[0], True) for v in values):
            if positions == range(len(self)):
                return whole(size), containers.shared_object._of([values[0]], size)
            if same_object(entry.data, values[0], True):
                return None
        rows = parse_index(np.unravel_index(np.asarray(positions), size), size)
        return rows, containers.object_column._of(list(values), Size([len(values)]))


def as_column(entry: Any, repeats: bool = False) -> Any:
    """Return a ``NonTensorStack`` that is a view of an entry with one object for all rows."""
    column = containers.object_column._of(RowCells(entry, repeats), entry._batch_size)
    column._device, column._names = entry._device, entry._names
    return column
