"""Fast paths of the dense container for cutting a batch into pieces and joining them.

Levels of the same class and batch size share one plan. Every other entry, and every failure, goes
to the general path. A property test holds the two equal.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

import torch
from torch import Size, Tensor

from tensordict_core._containers.dense_rows import DenseRows
from tensordict_core._containers.dense_storage import allocate
from tensordict_core._errors import blame
from tensordict_core._ops.join import cat_entries, stack_entries
from tensordict_core._ops.split import cut_entry, piece_names, piece_sizes

_ROWS_AT_ONCE = 64
_cat, _stack = torch.cat, torch.stack
_split, _unbind = torch.split_with_sizes, torch.unbind


class DensePieces(DenseRows):
    """Works out the batch sizes once for the tree, and not once for each level."""

    def _cut(self, dim: int, lengths: Sequence[int] | None) -> list[Self]:
        sizes = piece_sizes(self._batch_size, dim, lengths)
        # torch reads a tuple sooner than a list.
        return self._cut_into(sizes, dim, None if lengths is None else tuple(lengths))

    def _each_row(self) -> Iterator[Self]:
        # Cutting is twice as quick as indexing. A few rows at a time keep the first one near.
        for start in range(0, self._batch_size[0], _ROWS_AT_ONCE):
            yield from self[start : start + _ROWS_AT_ONCE]._cut(0, None)

    def _cut_into(self, sizes: list[Size], dim: int, lengths: Sequence[int] | None) -> list[Self]:
        kind, old, device, names = type(self), self._batch_size, self._device, self._names
        if names is not None:
            names = piece_names(names, dim, lengths)
        pieces, rows = [], []
        row: dict[str, Any]
        for size in sizes:
            # ``_like`` written out, as there can be a piece for every row.
            piece = allocate(kind)
            piece._data = row = {}
            piece._batch_size = size
            piece._device = device
            piece._names = names
            piece._locked = False
            pieces.append(piece)
            rows.append(row)
        column: Sequence[Any]
        try:
            for key, value in self._data.items():
                if type(value) is Tensor and not value.is_nested:
                    column = _unbind(value, dim) if lengths is None else _split(value, lengths, dim)
                elif type(value) is kind and value._batch_size == old:
                    column = value._cut_into(sizes, dim, lengths)
                else:
                    column = cut_entry(self._aligned(key, value), old, dim, lengths)
                for row, part in zip(rows, column):
                    row[key] = part
        except Exception as error:
            blame(error, key, value)
            raise
        return pieces

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if len(args) == 1 and not kwargs and (func is _stack or func is _cat):
            items = args[0]
            if type(first := items[0]) is cls and (func is _stack or first._batch_size):
                size = first._batch_size
                if func is _stack:
                    size = Size((len(items), *size))
                else:
                    size = Size((len(items) * size[0], *tuple(size)[1:]))
                if (result := first._join_alike(items, func, 0, size)) is not None:
                    return result
        return super().__torch_function__(func, types, args, kwargs)

    def _stack(self, items: list[Any], dim: int, lazily_if_needed: bool = False) -> Any:
        lengths = list(self._batch_size)
        lengths.insert(dim, len(items))
        result = None if lazily_if_needed else self._join_alike(items, _stack, dim, Size(lengths))
        return super()._stack(items, dim, lazily_if_needed) if result is None else result

    def _cat(self, items: list[Any], dim: int) -> Any:
        lengths = list(self._batch_size)
        lengths[dim] *= len(items)
        result = self._join_alike(items, _cat, dim, Size(lengths))
        return super()._cat(items, dim) if result is None else result

    def _join_alike(
        self, items: Sequence[Any], join: Callable[..., Tensor], dim: int, size: Size
    ) -> Any:
        """Join levels that agree in everything but their values. For others, return ``None``."""
        kind, old, device, names = type(self), self._batch_size, self._device, self._names
        count, rows = len(self._data), []
        for item in items:
            if type(item) is not kind or item._batch_size != old or len(item._data) != count:
                return None
            rows.append(item._data)
        if device is not None or names is not None:
            for item in items:
                if item._device != device or item._names != names:
                    return None
        entries = self._data.copy()
        try:
            for key, first in self._data.items():
                values, joined = [], None
                for row in rows:
                    values.append(row[key])
                if type(first) is Tensor:
                    joined = join(values, dim) if dim else join(values)
                    if join is _cat and joined.shape[dim] != size[dim]:
                        return None  # An unbatched tensor is among them.
                elif type(first) is kind and first._batch_size == old:
                    joined = first._join_alike(values, join, dim, size)
                if joined is None:
                    general = cat_entries if join is _cat else stack_entries
                    joined = general(key, values, dim, size)
                entries[key] = joined
        except (KeyError, RuntimeError, TypeError):
            return None  # The general path says what is wrong.
        if names is not None and join is _stack:
            names = (*names[:dim], None, *names[dim:])
        return self._like(entries, size, device, names)
