"""Turns an index into the ranges of bytes that it selects of a leaf."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np
from torch import Size

from tensordict_consolidate.store._records import Integers, TensorLeaf
from tensordict_core.backend import Index, parse_index


class Runs:
    """Sorted, disjoint ranges. ``bounds`` has a start and a stop in each row."""

    def __init__(self, starts: Integers, stops: Integers) -> None:
        if len(starts) > 1:
            gaps = starts[1:] != stops[:-1]
            starts, stops = starts[np.r_[True, gaps]], stops[np.r_[gaps, True]]
        self.bounds: Integers = np.stack([starts, stops], 1)
        self.total = int((stops - starts).sum())

    @cached_property
    def flat(self) -> list[int]:
        return self.bounds.ravel().tolist()


class Piece(NamedTuple):
    """Ranges of one value on the server, counted in ``unit`` bytes."""

    page: int
    unit: int
    runs: Runs

    @property
    def nbytes(self) -> int:
        return self.runs.total * self.unit


class Rows:
    """The rows that an index takes of the leaves whose dimension ``first_dim`` is stored first.

    A row is as long as it can be: it holds all the dimensions that the index leaves whole.

    Attributes:
        ndim: How many dimensions of a leaf number its rows.
        size: What the index makes of those dimensions.
        stored: The numbers of the selected rows in the order of storage, each once.
        slots: For each selected row, its place in ``stored``. ``None`` if that is its own.
    """

    def __init__(self, index: Index, first_dim: int, by_member: bool) -> None:
        taken = sum(item is not None and type(item) is not bool for item in index.items)
        self.ndim = max(taken, first_dim + 1) if first_dim or by_member else taken
        self.source = index.source[: self.ndim]
        self.size = index.size[: len(index.size) - len(index.source) + self.ndim]
        numbers = self._numbers(index)
        if first_dim and len(numbers):
            before, count = self.source[:first_dim].numel(), self.source[first_dim]
            outer, inner = np.divmod(numbers, self.source[first_dim + 1 :].numel())
            row = outer % count * before + outer // count
            numbers = row * self.source[first_dim + 1 :].numel() + inner
        self.stored: Integers = numbers
        self.slots: Integers | None = None
        if len(numbers) > 1 and not (numbers[1:] > numbers[:-1]).all():
            self.stored, self.slots = np.unique(numbers, return_inverse=True)

    def _numbers(self, index: Index) -> Integers:
        if not self.ndim:
            return np.zeros(self.size.numel(), np.int64)
        if self.ndim == len(index.items) == 1 and type(index.items[0]) is int:
            return np.array([index.items[0] % self.source[0]])
        if self.ndim < len(index.source):
            index = parse_index(index.items, self.source)
        return index.positions().reshape(-1).numpy()

    @cached_property
    def runs(self) -> Runs:
        return Runs(self.stored, self.stored + 1)

    def members(self, leaf: TensorLeaf) -> Integers:
        """Return the member of the stack that each row of ``stored`` belongs to."""
        return self.stored // max(self._rows_per_member(leaf), 1)

    def row_shape(self, leaf: TensorLeaf, member: int = 0) -> Size:
        return leaf.shapes[member][self.ndim - 1 :] if leaf.shapes else leaf.shape[self.ndim :]

    def pieces(self, leaf: TensorLeaf, window: int = 0) -> list[Piece]:
        """Return the selected bytes of a leaf, in order.

        No piece crosses a page, or a multiple of ``window`` bytes if that is given.
        """
        if not len(self.stored):
            return []
        if leaf.shapes:
            members, rows = np.divmod(self.stored, self._rows_per_member(leaf))
            widths = np.diff(leaf.offsets)[members] // self._rows_per_member(leaf)
            starts = (leaf.offsets[members] + rows * widths)[widths > 0]
            piece = Piece(0, 1, Runs(starts, starts + widths[widths > 0]))
        else:
            piece = Piece(0, self.row_shape(leaf).numel() * leaf.dtype.itemsize, self.runs)
        if not piece.nbytes:
            return []
        if window and piece.nbytes > window:
            return list(_cut(piece, window, leaf.page))
        return list(_cut(piece, leaf.page, leaf.page)) if leaf.page else [piece]

    def _rows_per_member(self, leaf: TensorLeaf) -> int:
        return self.source.numel() // self.source[leaf.first_dim]


class Selection:
    """An index, with its rows worked out once for all the leaves that are stored alike."""

    def __init__(self, index: Index) -> None:
        self.index = index
        self._known: dict[tuple[int, bool], Rows] = {}

    def rows(self, leaf: TensorLeaf) -> Rows:
        kind = (leaf.first_dim, leaf.shapes is not None)
        if kind not in self._known:
            self._known[kind] = Rows(self.index, *kind)
        return self._known[kind]

    def object_rows(self, shape: Size) -> list[int]:
        """Return the row-major numbers of the selected objects of a column."""
        inner = shape[len(self.index.source) :].numel()
        first = self.index.positions().reshape(-1, 1).numpy() * inner
        numbers: list[int] = (first + np.arange(inner)).ravel().tolist()
        return numbers


def _cut(piece: Piece, window: int, page: int) -> Iterator[Piece]:
    """Split a piece at the multiples of ``window``, which divides ``page``."""
    starts, stops = piece.runs.bounds.T * piece.unit
    edges = np.arange(starts[0] // window, (stops[-1] - 1) // window + 2) * window
    firsts, lasts = np.searchsorted(stops, edges[:-1], "right"), np.searchsorted(starts, edges[1:])
    for number in np.flatnonzero(firsts < lasts):
        low, inside = int(edges[number]), slice(firsts[number], lasts[number])
        origin = low - low % page if page else 0
        runs = Runs(
            np.maximum(starts[inside], low) - origin,
            np.minimum(stops[inside], low + window) - origin,
        )
        yield Piece(low // page if page else 0, 1, runs)
