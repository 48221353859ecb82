"""Reads and writes any rows of an array, and only those.

Both libraries take slices and one increasing list. Every other index becomes a compact block of the
distinct rows, and the place of each wanted row in that block.
"""

from __future__ import annotations

import functools
import itertools
import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tensordict_consolidate.common.arrays.format import Array
from tensordict_consolidate.common.dtypes import CPU
from tensordict_core.backend import Index, parse_index

Chunks = tuple[int, ...] | None

# The time that HDF5 takes to select a list of rows grows faster than the list.
_ROWS_PER_CALL = 256
# It also visits every chunk between the first row and the last, so far rows are read apart.
_WIDEST_GAP_IN_CHUNKS = 32


class _Block(NamedTuple):
    """The distinct rows of an index.

    Attributes:
        shape: The leading dimensions of the block. The others are those of the array.
        parts: Pairs of a selection in the array and its place in the block.
        order: The flat position in the block of each row that was asked for.
    """

    shape: tuple[int, ...]
    parts: list[tuple[tuple[Any, ...], tuple[Any, ...]]]
    order: Array


def read_rows(leaf: Any, shape: tuple[int, ...], index: Index) -> Array:
    """Return ``leaf[index]`` as torch would index it."""
    size = (*index.size, *shape[index.ndim :])
    if 0 in size:
        return np.empty(size, leaf.stored)
    # One element that is itself an array, of any length, would pass for a row.
    if not (index.advanced or (index.items and leaf.stored.hasobject)):
        return np.asarray(leaf[_selection(index)]).reshape(size)
    block = _block_of(index, leaf.chunks)
    rest = shape[_dims_taken(index) :]
    rows = np.empty((*block.shape, *rest), leaf.stored)
    for selection, place in block.parts:
        rows[place] = leaf[selection]
    return rows.reshape(math.prod(block.shape), *rest)[block.order].reshape(size)


def write_rows(leaf: Any, shape: tuple[int, ...], index: Index, values: Array) -> None:
    """Do ``leaf[index] = values``. Of the values for a repeated row, the last is kept."""
    if not values.size:
        return
    if not index.advanced:
        new_dims = tuple(dim for dim, old in enumerate(index.dims) if old is None)
        leaf[_selection(index)] = values.squeeze(new_dims)
        return
    block = _block_of(index, leaf.chunks)
    rest = shape[_dims_taken(index) :]
    rows = np.empty((math.prod(block.shape), *rest), values.dtype)
    rows[block.order] = values.reshape(len(block.order), *rest)
    rows = rows.reshape(*block.shape, *rest)
    for selection, place in block.parts:
        leaf[selection] = rows[place]


def _selection(index: Index) -> tuple[Any, ...]:
    """Spell out every bound, since the array may have grown past the batch size."""
    items = [item for item in index.items if item is not None]
    pairs: Any = itertools.zip_longest(items, index.source, fillvalue=slice(None))
    return (*[slice(*at.indices(n)) if type(at) is slice else range(n)[at] for at, n in pairs], ...)


def _takes_a_dim(item: Any) -> bool:
    return item is not None and type(item) is not bool


def _dims_taken(index: Index) -> int:
    return sum(map(_takes_a_dim, index.items))


def _is_list(item: Any) -> bool:
    return isinstance(item, Tensor) and item.ndim > 0


def _is_gridded(index: Index) -> bool:
    """Tell whether the rows are all the combinations of what each dimension selects."""
    return sum(map(_is_list, index.items)) <= 1


@functools.lru_cache(4)  # The leaves of one read or write share the index.
def _block_of(index: Index, chunks: Chunks) -> _Block:
    leading = parse_index(index.items_on(CPU), index.source[: _dims_taken(index)])
    leading.check_bounds()
    return (_grid if _is_gridded(index) else _points)(leading, chunks)


def _grid(index: Index, chunks: Chunks) -> _Block:
    shape: list[int] = []
    selection: list[Any] = []
    local: list[Any] = []
    listed = None
    for item in index.items:
        if not _takes_a_dim(item):
            local.append(item)
            continue
        length = index.source[len(shape)]
        if _is_list(item):
            rows, places = torch.unique(item % length, return_inverse=True)
            listed, part, count = (len(shape), rows.numpy()), None, len(rows)
            local.append(places)
        elif isinstance(item, slice):
            part, count = item, len(range(*item.indices(length)))
            local.append(slice(None))
        else:
            part, count = slice(int(item) % length, int(item) % length + 1), 1
            local.append(0)
        selection.append(part)
        shape.append(count)
    order = torch.arange(math.prod(shape), device="cpu").view(shape)[tuple(local)]
    parts: list[tuple[tuple[Any, ...], tuple[Any, ...]]] = [((*selection, ...), (...,))]
    if listed is not None:
        dim, distinct = listed
        parts = [
            ((*selection[:dim], batch, *selection[dim + 1 :]), (*[slice(None)] * dim, place))
            for batch, place in _batches(distinct, 0, chunks and chunks[dim])
        ]
    return _Block(tuple(shape), parts, order.reshape(-1).numpy())


def _points(index: Index, chunks: Chunks) -> _Block:
    positions, order = np.unique(index.positions().reshape(-1).numpy(), return_inverse=True)
    lines, rows = np.divmod(positions, index.source[-1])
    starts = [0, *(np.flatnonzero(np.diff(lines)) + 1).tolist(), len(lines)]
    parts: list[tuple[tuple[Any, ...], tuple[Any, ...]]] = []
    for start, stop in itertools.pairwise(starts):
        line = [int(at) for at in np.unravel_index(lines[start], index.source[:-1])]
        parts += [
            ((*line, batch), (place,))
            for batch, place in _batches(rows[start:stop], start, chunks and chunks[len(line)])
        ]
    return _Block((len(positions),), parts, order)


def _batches(rows: Array, offset: int, chunk: Any) -> list[tuple[Any, slice]]:
    """Cut increasing rows into selections, each with its place among them."""
    cuts = {0, len(rows)}
    if rows[-1] - rows[0] >= len(rows):
        cuts.update(range(0, len(rows), _ROWS_PER_CALL))
        if chunk:
            cuts.update(
                (np.flatnonzero(np.diff(rows) > chunk * _WIDEST_GAP_IN_CHUNKS) + 1).tolist()
            )
    found: list[tuple[Any, slice]] = []
    for start, stop in itertools.pairwise(sorted(cuts)):
        first, last = int(rows[start]), int(rows[stop - 1])
        selection = slice(first, last + 1) if last - first < stop - start else rows[start:stop]
        found.append((selection, slice(offset + start, offset + stop)))
    return found
