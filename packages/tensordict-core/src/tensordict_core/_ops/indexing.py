"""``td[...]``: an entry for a key, and rows for anything that indexes a tensor."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from types import EllipsisType
from typing import Any, Self, TypeAlias, overload

import numpy as np
import torch
from torch import Size, Tensor
from torch.compiler import is_compiling

from tensordict_core._arguments import check_tensor
from tensordict_core._errors import MixedKindsError
from tensordict_core._first_class_dims import bound_to_dims
from tensordict_core._index import EVERYTHING, Index, can_be_read, is_basic, parse_index
from tensordict_core._kinds import class_of, is_non_tensor, is_tensor_class
from tensordict_core._move import Move
from tensordict_core._node.kernels import Node, is_branch
from tensordict_core._node.pairs import NUMBERS, copy_one, fill_each
from tensordict_core._node.protocol import Stub
from tensordict_core._node.tree import can_replace_leaves, replace_leaves
from tensordict_core._ops.admission import starts_with
from tensordict_core._ops.batch import rows_shape
from tensordict_core._ops.entries import content_of
from tensordict_core._ops.listing import Listing
from tensordict_core._registry import containers
from tensordict_core._values import as_entry, in_full_precision, without_rounding
from tensordict_keys import NestedKey, key_path

_Item: TypeAlias = (
    "int | slice | EllipsisType | range | list[Any] | Tensor | np.ndarray[Any, Any] | None"
)
Rows: TypeAlias = "_Item | tuple[_Item, ...]"

_ROWS_AT_ONCE = 64


class Indexing(Listing):
    """Reads and writes rows."""

    @overload
    def __getitem__(self, index: Rows) -> Self: ...
    @overload
    def __getitem__(self, index: NestedKey) -> Any: ...
    def __getitem__(self, index: Any) -> Any:
        """Return the entry for a key, or the rows for an index into the batch dimensions.

        Raises:
            KeyError: If the key is missing.
            IndexError: If a tensor with the batch size as its shape would refuse the index.
        """
        if is_key_like(index):
            path = key_path(index)
            value = self._lookup(path)
            if value is None:
                raise self._missing(path)
            return value if type(value) is Tensor else content_of(value)
        if index is Ellipsis or (type(index) is tuple and not index):
            return self
        try:
            rows = parse_index(index, self._batch_size)
        except IndexError:
            if (bound := bound_to_dims(self, index)) is None:
                raise
            return bound
        rows.check_bounds()
        return self._index(rows)

    def __getitems__(self, indices: Sequence[int]) -> Self:
        """Return several rows at once. A ``DataLoader`` reads its batches this way."""
        if type(indices) is not list or not indices or set(map(type, indices)) != {int}:
            return self._along(0, torch.as_tensor(indices, dtype=torch.long))
        return self._read(parse_index(indices, self._batch_size))

    def __setitem__(self, index: Any, value: Any) -> None:
        """Store an entry as ``set`` does, or write rows in place.

        Rows take a tensordict, a dictionary, or a tensor or a number for all leaves. A key that is
        new is allocated, with zeros in the other rows. A refused value changes nothing.
        """
        if is_key_like(index):
            self._set_path(key_path(index), value, False, False)
        else:
            self._write_rows(index, value, may_add=True)

    def __iter__(self) -> Iterator[Self]:
        if not self._batch_size:
            raise TypeError(
                "iteration over a 0-d tensordict. For its entries, use keys(), values() or items()."
            )
        return self._each_row()

    def _each_row(self) -> Iterator[Self]:
        size = self._batch_size
        if self._data is None:
            yield from (self._index(parse_index(row, size)) for row in range(size[0]))
            return
        # Cutting is twice as quick as indexing. A few rows at a time keep the first one near.
        for start in range(0, size[0], _ROWS_AT_ONCE):
            rows: Any = self[start : start + _ROWS_AT_ONCE] if size[0] > _ROWS_AT_ONCE else self
            yield from rows._cut(0, None)

    def __bool__(self) -> bool:
        raise RuntimeError(
            "Converting a tensordict to boolean value is not permitted. Use is_empty(), all() or "
            "any(), or compare it with None."
        )

    def get_at(self, key: NestedKey, index: Rows, default: Any = None, **ragged: Any) -> Any:
        """Return ``td.get(key)[index]``, or ``default``. A file or a store reads no more.

        Args:
            key: A string, or a tuple of them for a nested entry.
            index: What to take of the entry.
            default: What to return if the key is missing.
            **ragged: As in ``get``.
        """
        if ragged and key in self:
            return self.get(key, **ragged)[index]
        if self._stack_dim == 0 and (picked := _members_with(self, key, index)) is not None:
            return picked.get(key).clone()
        parent, name = self._parent_of(key)
        is_remote = parent is not None and parent._remote
        entry = (
            None if parent is None else parent._describe(name) if is_remote else parent._get(name)
        )
        if entry is None:
            return self.get(key, default)
        if type(entry) is Stub:
            return parent._get_at(name, parse_index(index, entry.shape))
        return entry[index]

    def set_at_(
        self, key: NestedKey, value: Any, index: Rows, *, non_blocking: bool = False
    ) -> Self:
        """Do ``td.get(key)[index] = value`` on any container, and return this one.

        Args:
            key: A string, or a tuple of them for a nested entry.
            value: What to write. It broadcasts as it would for a tensor.
            index: An index into the entry. For a dense tensor it can reach past the batch
                dimensions.
            non_blocking: Let a copy between devices run asynchronously.

        Raises:
            KeyError: If the key is missing.
            RuntimeError: If the value does not fit.
        """
        if self._stack_dim == 0 and (picked := _members_with(self, key, index)) is not None:
            picked.set_at_(key, value, ..., non_blocking=non_blocking)
            return self
        parent, name = self._parent_of(key)
        data = None if parent is None else parent._data
        if data and ((is_view := is_basic(index)) or type(index) is Tensor):
            leaf = data.get(name)
            if copy_one(leaf, index, value, non_blocking):
                return self
            if is_view and fill_each([leaf], value, index):
                return self
        entry = self._require_outline(key_path(key))
        if is_branch(entry):
            entry._write_rows(index, value, may_add=False, non_blocking=non_blocking)
            return self
        objects = is_non_tensor(class_of(entry))
        by_batch = objects or (isinstance(entry, Tensor) and entry.is_nested)
        rows = parse_index(index, parent._batch_size if by_batch else entry.shape).for_writing()
        if objects:
            value = parent._as_source({name: value}, rows.size)._get(name)
        elif isinstance(value, (list, tuple, np.ndarray)):
            value = as_entry(without_rounding(value, entry))
        parent._write_leaf(name, rows, value, non_blocking)
        return self

    def _write_leaf(self, key: str, rows: Index, value: Any, non_blocking: bool) -> None:
        fill = partial(self._plan_entry, key, rows, value, aligned=False)
        self._run_plan(fill, False, non_blocking)

    def _write_rows(
        self, index: Any, value: Any, may_add: bool, non_blocking: bool = False
    ) -> None:
        block = self._packed
        if block and type(index) is Tensor and not is_compiling() and block.put(self, index, value):
            return
        rows = parse_index(index, self._batch_size)
        if type(value) is not type(self) or value._batch_size != rows.size:
            value = self._rows_from(value, rows)
        if rows.advanced and is_branch(value) and (last := rows.last_of_repeats()) is not None:
            value = value._read(last.over(value._batch_size))
            if torch.is_grad_enabled() and value.requires_grad:
                # Each repeat would get the whole gradient of its row.
                is_last = last.positions() == torch.arange(rows.size.numel()).view(rows.size)
                value = value.where(is_last, value.detach())
        self._write(rows, value, may_add, non_blocking)

    def _rows_from(self, value: Any, rows: Index) -> Any:
        """Return what a user assigns to ``rows`` as a container of their size, or as a tensor."""
        if type(value) in NUMBERS:
            return value
        if not isinstance(value, Node) and isinstance(value, Mapping):
            return self._as_source(value, rows.size)
        if isinstance(value, (list, tuple, np.ndarray)):
            if len(value) and isinstance(value[0], Mapping):
                value = [
                    containers.dense(row, rows.size[1:]) if isinstance(row, dict) else row
                    for row in value
                ]
            value = in_full_precision(value)
        if isinstance(value, (Tensor, bool, int, float, complex, np.generic)):
            return value
        if not is_branch(value):
            raise MixedKindsError(
                "Rows take a tensordict, a dictionary, a tensor or a number, "
                f"not {type(value).__name__}."
            )
        return (
            value if starts_with(value._batch_size, rows.size) else value._filling(rows.size, self)
        )

    def _filling(self, size: Size, target: Any) -> Self:
        """Return this container with the batch size ``size``, to meet such rows of ``target``."""
        own = self._batch_size
        pairs = zip(reversed(own), reversed(size), strict=False)
        broadcasts = len(own) <= len(size) and all(have in (1, want) for have, want in pairs)
        if not broadcasts or (not own and self._has_rows_like(target, len(size))):
            try:
                return self._fitted(size)
            except RuntimeError as error:
                if not broadcasts:
                    raise RuntimeError(
                        f"indexed destination TensorDict batch size is {size}, which differs from "
                        f"the source batch size {own}: {error}"
                    ) from None
        return self._expanded(size, spreads=False)

    def _has_rows_like(self, other: Any, ndim: int) -> bool:
        """Tell whether these leaves have ``ndim`` dimensions before the features of ``other``'s.

        A container with no batch size may be one row, or rows whose batch size was never given.
        """
        for key, leaf in self._list(True, True, is_tensor_class, False, read=False):
            theirs = other._look_at(key_path(key))
            if rows_shape(leaf) is not None and is_tensor_class(class_of(theirs)):
                features = len(rows_shape(theirs) or ()) - len(other._batch_size)
                return len(rows_shape(leaf) or ()) >= ndim + features
        return True

    def _expanded(self, size: Size, spreads: bool = True) -> Self:
        """Return views that repeat the rows to fill ``size``, to which they broadcast."""
        own = self._batch_size
        ndim, extra = len(own), len(size) - len(own)
        grown = [dim for dim in range(ndim) if own[dim] != size[extra + dim]]
        lengths = [*size[:extra], *[size[extra + d] if d in grown else -1 for d in range(ndim)]]
        move = Move(
            lambda leaf: leaf.expand(lengths + [-1] * (leaf.ndim - ndim)),
            ndim,
            size,
            [*[None] * extra, *range(ndim)],
            grown,
            spreads=spreads and extra > 0,
        )
        if extra and not grown:
            move.quick = lambda leaf: leaf.expand(*lengths[:extra], *(-1,) * leaf.ndim)
        return self._rebatch(move)

    def _along(self, dim: int, item: Any) -> Self:
        """Index one batch dimension, and return the rows in memory."""
        rows = parse_index((*[EVERYTHING] * dim, item) if dim else item, self._batch_size)
        rows.check_bounds()
        return self._read(rows)

    def masked_select(self, mask: Tensor, *, inplace: bool = False) -> Self:
        """Return a copy of the rows where ``mask`` is true, along one dimension.

        Args:
            mask: Booleans, shaped as the batch size or as its first dimensions.
            inplace: Replace the leaves of this container, and return it.

        Raises:
            IndexError: If the mask does not match the batch size.
        """
        check_tensor(mask, "mask")
        while mask.ndim > len(self._batch_size) and mask.shape[-1] == 1:
            mask = mask.squeeze(-1)
        result = self._read(parse_index(mask.to(torch.bool), self._batch_size))
        return self._become(result) if inplace else result

    def _become(self, result: Any) -> Self:
        """Take the leaves, batch sizes, devices and names of a result that has the same keys."""
        _check_replaceable(self, result)
        replace_leaves(self, result)
        return self._on_exit(None)


def _members_with(stack: Any, key: NestedKey, index: Any) -> Any:
    """Return the member, or a stack of the few, that ``index`` picks, if each has such a tensor.

    No other is looked at, so the cost does not grow with the stack.
    """
    count, path, picks = stack._batch_size[0], key_path(key), None
    if type(index) is int:
        picks = [index]
    elif can_be_read(index) and index.ndim == 1 and 2 * len(index) < count:
        picks = index.tolist() if index.dtype is torch.long else None
    elif type(index) is list and 2 * len(index) < count:
        picks = index
    members = []
    for at in picks or ():
        if type(at) is not int or not -count <= at < count:
            return None
        members.append(member := stack._unwrapped()[at])
        if not member._data or type(member._look_at(path)) is not Tensor:
            return None
    if not members:
        return None
    return members[0] if type(index) is int else containers.lazy._of(members, 0, None)


def _check_replaceable(node: Any, new: Any) -> None:
    node._check_unlocked()
    if not (node._is_objects or can_replace_leaves(node, new)):
        raise NotImplementedError(
            f"inplace=True is not supported on {type(node).__name__}, which cannot replace its "
            "leaves. Call .to_tensordict() first."
        )
    theirs = new._parts()
    for key, value in node._parts().items():
        if is_branch(value):
            _check_replaceable(value, theirs[key])


def is_key_like(index: Any) -> bool:
    """Tell a key from an index: a key is a string, or a tuple that starts with a key."""
    while isinstance(index, tuple) and index:
        index = index[0]
    return isinstance(index, str)
