"""Fast paths of the dense container for operations on every leaf.

Each runs plain tensors and levels of the same class in one tight loop, and hands every other
entry, and every failure, to the general path. A property test holds the two equal.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, Self

import torch
from torch import Size, Tensor
from torch.compiler import is_compiling, is_dynamo_compiling

from tensordict_core._arguments import NO_BATCH, NO_DEFAULT, NoDefault
from tensordict_core._containers.dense_storage import DenseStorage
from tensordict_core._errors import blame
from tensordict_core._index import Index, parse_index
from tensordict_core._kinds import is_non_tensor
from tensordict_core._move import Move, Names, names_or_none
from tensordict_core._node.kernels import Node, move_entry
from tensordict_core._node.pairs import needs_no_graph
from tensordict_core._ops.apply import Apply
from tensordict_core._registry import containers
from tensordict_core._torch_private import foreach, row_count
from tensordict_core._transfer import BLOCKING
from tensordict_core._unbatched import like_source

# Several times quicker than indexing. It raises for negative rows, and on other devices.
_index_select = torch.index_select
_clone_each = foreach("clone")


class DenseRows(DenseStorage):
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
                elif type(value) is kind and value._batch_size == self._batch_size:
                    entries[key] = value._rebatch(move)
                elif (moved := move_entry(self._aligned(key, value), move, size)) is not None:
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
            if is_compiling():
                return None
            if type(index) is slice:
                if index.step is not None:
                    return None
                length = len(range(old[0])[index])
            elif index.ndim != 1:
                return None
            else:
                if index.dtype is torch.bool and index.shape[0] == old[0]:
                    index = index.nonzero().view(-1)
                elif index.dtype is not torch.long:
                    return None
                length = index.shape[0]
            size = Size((length,) if len(old) == 1 else (length, *old[1:]))
        if type(index) is Tensor and index.is_cpu and (self._device is None or self.is_cpu):
            try:
                return self._take(index, True, size, names)
            except (IndexError, RuntimeError):
                pass
        try:
            if type(index) is Tensor:
                parse_index(index, old).check_bounds()  # Indexing does not, for an empty leaf.
            return self._take(index, False, size, names)
        except (IndexError, RuntimeError):
            return None

    def _take(self, index: Any, selects: bool, size: Size, names: Names | None) -> Self:
        entries: dict[str, Any] = {}
        for key, value in self._data.items():
            if type(value) is Tensor or (
                type(value) is not type(self) and getattr(value, "_is_memmap", False)
            ):
                entries[key] = _index_select(value, 0, index) if selects else value[index]
            elif (
                type(value) is type(self)
                and value._batch_size == self._batch_size
                and value._names == self._names
            ):
                entries[key] = value._take(index, selects, size, names)
            else:
                rows = parse_index(index, self._batch_size)
                if type(index) is Tensor and not isinstance(value, containers.object_column):
                    rows.check_bounds()  # This entry may not look at the positions.
                entries[key] = move_entry(self._aligned(key, value), rows, size)
        if not entries:
            parse_index(index, self._batch_size).check_bounds()
        return self._like(entries, size, self._device, names)

    def _map(
        self,
        fn: Callable[[Tensor], Tensor],
        device: torch.device | NoDefault | None = NO_DEFAULT,
        objects: Callable[[Any], Any] | None = None,
    ) -> Self:
        entries = self._data.copy()
        try:
            for key, value in self._data.items():
                if type(value) is Tensor or not isinstance(value, Node):
                    entries[key] = fn(value)
                else:
                    entries[key] = value._map(fn, device, objects)
        except Exception as error:
            blame(error, key, value)
            raise
        target = self._device if device is NO_DEFAULT else device
        return self._like(entries, self._batch_size, target, self._names)

    def _refill(self, leaves: Iterator[Tensor]) -> Self:
        return self._map(lambda leaf: next(leaves))

    def _cloned(self, objects: Callable[[Any], Any]) -> Self:
        leaves: list[Tensor] = []
        if _clone_each is not None and self._collect_plain(leaves) and needs_no_graph(leaves):
            try:
                # ``next`` takes the old leaf as a default that it never needs.
                return self._map(partial(next, iter(_clone_each(leaves))), NO_DEFAULT, objects)
            except RuntimeError:  # There is no leaf, or one that the list kernel does not take.
                pass
        return super()._cloned(objects)

    def _collect_plain(self, found: list[Tensor]) -> bool:
        """Act as ``_collect``, but give up at anything but plain tensors, levels and objects."""
        for value in self._data.values():
            if type(value) is Tensor:
                found.append(value)
            elif type(value) is type(self):
                if not value._collect_plain(found):
                    return False
            elif not is_non_tensor(value):
                return False
        return True

    def _map_checked(self, fn: Callable[[Tensor], Any]) -> Any:
        size, device, entries = self._batch_size, self._device, {}
        # In the commonest case, one comparison with this tells whether a tensor fits.
        rows = size[0] if len(size) == 1 and device is None and not is_dynamo_compiling() else 0
        try:
            for key, value in self._data.items():
                if type(value) is Tensor:
                    new = fn(value)
                    if rows and type(new) is Tensor and row_count(new) == rows:
                        entries[key] = new
                        continue
                elif type(value) is type(self) or isinstance(value, Apply):
                    if (new := value._map_checked(fn)) is not None:
                        entries[key] = new
                    continue
                else:
                    new = like_source(fn(value), value)
                if new is not None:
                    # A result of another kind may give its names to the level that admits it.
                    level = self if type(new) is Tensor else self._new_child()
                    entries[key] = level._admit(key, new, BLOCKING)
        except Exception as error:
            blame(error, key, value)
            raise
        if not entries and not self._has_no_leaf():
            return None
        return self._like(entries, size, device, self._names)
