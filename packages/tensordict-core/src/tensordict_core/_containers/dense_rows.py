"""Fast paths of the dense container for operations on every leaf.

Each runs plain tensors and levels of the same class in one tight loop, and hands every other
entry, and every failure, to the general path. A property test holds the two equal.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from operator import itemgetter
from typing import Any, Self

import torch
from torch import Size, Tensor
from torch.compiler import is_compiling

from tensordict_core._arguments import NO_BATCH
from tensordict_core._containers.dense_tree import DenseTree
from tensordict_core._errors import blame
from tensordict_core._index import Index, parse_index
from tensordict_core._move import Move, Names, names_or_none
from tensordict_core._node.kernels import Node, move_entry
from tensordict_core._ops.apply import Apply
from tensordict_core._ops.join import cat_entries, stack_entries
from tensordict_core._transfer import BLOCKING
from tensordict_core._unbatched import like_source

# Several times quicker than indexing. It raises for negative rows, and on other devices.
_index_select = torch.index_select


class DenseRows(DenseTree):
    """Walks the tree with as few Python calls per level and per leaf as it can."""

    def _collect(self, found: list[Tensor], copies: list[tuple[Any, Any]] | None) -> None:
        for value in self._data.values():
            if type(value) is Tensor or not isinstance(value, Node):
                found.append(value)
            else:
                value._collect(found, copies)

    def _rebatch(self, move: Move) -> Self:
        size = move.size if len(self._batch_size) == move.ndim else move.size_of(self._batch_size)
        entries: dict[str, Any] = {}
        quick, kind = move.quick, type(self)
        for key, value in self._data.items():
            try:
                if type(value) is Tensor:
                    try:
                        entries[key] = quick(value)
                    except (IndexError, RuntimeError):
                        entries[key] = move_entry(value, move, size)
                elif type(value) is kind:
                    entries[key] = value._rebatch(move)
                elif (moved := move_entry(value, move, size)) is not None:
                    entries[key] = moved
            except Exception as error:
                blame(error, key, value)
                raise
        names = None if self._names is None else move.names_of(self._names)
        return self._like(entries, size, self._device, names)

    def _read(self, index: Index) -> Self:
        return self._rebatch(index)

    _index = _read

    def _first_rows(self, index: Any) -> Self | None:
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
            if is_compiling():
                return None
            if type(index) is slice:
                if index.step is not None:
                    return None
                length = len(range(old[0])[index])
            elif index.ndim != 1 or not index.is_cpu:
                return None
            else:
                if index.dtype is torch.bool and index.shape[0] == old[0]:
                    index = index.nonzero().view(-1)
                elif index.dtype is not torch.long:
                    return None
                length = index.shape[0]
            size = Size([length] if len(old) == 1 else (length, *old[1:]))
        try:
            return self._take(index, type(index) is Tensor, size, names)
        except (IndexError, RuntimeError):
            return None

    def _take(self, index: Any, is_vector: bool, size: Size, names: Names | None) -> Self:
        entries: dict[str, Any] = {}
        for key, value in self._data.items():
            if type(value) is Tensor or (
                type(value) is not type(self) and getattr(value, "_is_memmap", False)
            ):
                entries[key] = _index_select(value, 0, index) if is_vector else value[index]
            elif (
                type(value) is type(self)
                and value._batch_size == self._batch_size
                and value._names == self._names
            ):
                entries[key] = value._take(index, is_vector, size, names)
            else:
                entries[key] = move_entry(value, parse_index(index, self._batch_size), size)
        return self._like(entries, size, self._device, names)

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if len(args) == 1 and not kwargs and (func is torch.stack or func is torch.cat):
            items = args[0]
            if type(first := items[0]) is cls and (func is torch.stack or first._batch_size):
                size = [len(items), *first._batch_size]
                if func is torch.cat:
                    size[:2] = [size[0] * size[1]]
                if (result := first._join_alike(items, func, 0, Size(size))) is not None:
                    return result
        return super().__torch_function__(func, types, args, kwargs)

    def _map_checked(self, fn: Callable[[Tensor], Any]) -> Any:
        size, device, entries = self._batch_size, self._device, {}
        # In the commonest case, one comparison with this tells whether a tensor fits.
        rows = size[0] if len(size) == 1 and device is None else None
        for key, value in self._data.items():
            try:
                if type(value) is Tensor:
                    new = fn(value)
                elif isinstance(value, Apply):
                    if (new := value._map_checked(fn)) is not None:
                        entries[key] = new
                    continue
                else:
                    new = like_source(fn(value), value)
                try:
                    if type(new) is Tensor and (
                        new.shape[0] == rows
                        if rows is not None
                        else (not size or new.shape[: len(size)] == size)
                        and (device is None or new.device == device)
                    ):
                        entries[key] = new
                        continue
                except (IndexError, RuntimeError):  # It is a scalar, or a nested tensor.
                    pass
                if new is not None:
                    entries[key] = self._new_child()._admit(key, new, BLOCKING)
            except Exception as error:
                blame(error, key, value)
                raise
        if not entries and not self._has_no_leaf():
            return None
        return self._like(entries, size, device, self._names)

    def _stack(self, items: list[Any], dim: int, lazily_if_needed: bool = False) -> Any:
        old = self._batch_size
        size = Size((*old[:dim], len(items), *old[dim:])) if dim else Size((len(items), *old))
        result = None if lazily_if_needed else self._join_alike(items, torch.stack, dim, size)
        return super()._stack(items, dim, lazily_if_needed) if result is None else result

    def _cat(self, items: list[Any], dim: int) -> Any:
        lengths = list(self._batch_size)
        lengths[dim] *= len(items)
        result = self._join_alike(items, torch.cat, dim, Size(lengths))
        return super()._cat(items, dim) if result is None else result

    def _join_alike(
        self, items: Sequence[Any], join: Callable[..., Tensor], dim: int, size: Size
    ) -> Any:
        """Join levels that agree in everything but their values. For others, return ``None``."""
        kind, old, device, names = type(self), self._batch_size, self._device, self._names
        data, rows = self._data, []
        count = len(data)
        for item in items:
            if type(item) is not kind or item._batch_size != old or len(item._data) != count:
                return None
            rows.append(item._data)
        if device is not None and [item._device for item in items].count(device) != len(items):
            return None
        if names is not None and [item._names for item in items].count(names) != len(items):
            return None
        entries, stacks = {}, join is torch.stack
        try:
            # One getter reads all the keys of a row, but gives no tuple for fewer than two.
            columns: Iterable[Sequence[Any]] = (
                zip(*map(itemgetter(*data), rows))
                if count > 1
                else [[row[key] for row in rows] for key in data]
            )
            for key, values in zip(data, columns):
                first, joined = values[0], None
                if type(first) is Tensor:
                    joined = join(values, dim)
                    if not stacks and joined.shape[dim] != size[dim]:
                        return None  # An unbatched tensor is among them.
                elif type(first) is kind and first._batch_size == old:
                    joined = first._join_alike(values, join, dim, size)
                if joined is None:
                    joined = (stack_entries if stacks else cat_entries)(
                        key, list(values), dim, size
                    )
                entries[key] = joined
        except (KeyError, RuntimeError, TypeError):
            return None  # The general path says what is wrong.
        if stacks and names is not None:
            names = (*names[:dim], None, *names[dim:])
        return self._like(entries, size, device, names)
