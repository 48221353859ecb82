"""Where the objects of a non-tensor entry lie, if not in a plain list.

Tensors in a file or in shared memory are seen by other processes, and the objects of the same rows
have to be seen with them. Cells that cannot pass a write on refuse it before it starts.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias
from weakref import WeakValueDictionary

from torch.compiler import is_dynamo_compiling

_ROWS_AT_ONCE = 4096


class StoredCells:
    """A flat sequence of objects that is read and written by position.

    A subclass writes ``__len__``, ``read``, ``check`` and ``write``. Positions are in range, and
    not negative. A pickle holds the objects, unless the subclass has a ``__reduce__`` of its own.
    """

    def __len__(self) -> int:
        raise NotImplementedError

    def read(self, positions: Sequence[int]) -> list[Any]:
        """Return the objects that are there now, in a new list."""
        raise NotImplementedError

    def check(self, positions: Sequence[int], values: Sequence[Any]) -> None:
        """Raise if ``write`` would refuse these. No leaf of the row has changed yet."""
        raise NotImplementedError

    def write(self, positions: Sequence[int], values: Sequence[Any]) -> None:
        """Store one object at each position. Of two for one position, the later stays."""
        raise NotImplementedError

    def check_spread(self, count: int, values: Sequence[Any]) -> None:
        """Raise unless ``spread(count)`` would work, and its result would take ``values``."""
        raise RuntimeError(
            "All rows share one stored object here, so some rows cannot take another. Store the "
            "entry as one object for each row, with maybe_to_stack(), before it is shared or saved."
        )

    def spread(self, count: int) -> StoredCells:
        """Turn the only cell into ``count`` cells that hold its object, and return those."""
        raise NotImplementedError

    def spread_elsewhere(self) -> StoredCells | None:
        """Return a cell for each row, if another process has spread the only object."""
        return None

    def for_pickle(self, rows: Callable[[], list[Any]], to_process: bool) -> Cells | None:
        """Return cells of just some ``rows()``, or ``None`` if a pickle has to hold these."""
        return None

    def __getitem__(self, position: int) -> Any:
        return self.read((position,))[0]

    def __setitem__(self, position: int, value: Any) -> None:
        self.write((position,), (value,))

    def __iter__(self) -> Iterator[Any]:
        positions = range(len(self))
        for start in positions[::_ROWS_AT_ONCE]:
            yield from self.read(positions[start : start + _ROWS_AT_ONCE])

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)


Cells: TypeAlias = list[Any] | StoredCells

# By the id of a list, the cells that now share it with other processes. Older views hold the list.
shared_lists: WeakValueDictionary[int, StoredCells] = WeakValueDictionary()


def as_shared(cells: Cells) -> Cells:
    """Return the cells through which other processes see this list, if there are any."""
    if is_dynamo_compiling() or not shared_lists:
        return cells
    return shared_lists.get(id(cells), cells)


def read_cells(cells: Cells, positions: Sequence[int]) -> list[Any]:
    """Return the objects at some positions, in a new list."""
    if not isinstance(cells, list):
        return cells.read(positions)
    if type(positions) is range:
        return cells[positions.start : positions.stop : positions.step]
    return [cells[at] for at in positions]


def write_cells(cells: Cells, positions: Sequence[int], values: Sequence[Any]) -> None:
    """Store one object at each position."""
    cells = as_shared(cells)
    if isinstance(cells, list) and type(positions) is range and len(positions) == len(values):
        cells[positions.start : positions.stop : positions.step] = values
    elif isinstance(cells, list):
        for at, value in zip(positions, values, strict=True):
            cells[at] = value
    else:
        cells.write(positions, values)
