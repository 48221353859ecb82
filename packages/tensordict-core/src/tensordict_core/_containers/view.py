"""A window on some rows of another container."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Collection
from typing import Any, Self, TypeVar

import torch
from torch import Size, Tensor

from tensordict_core._base import TensorDictBase
from tensordict_core._errors import fixed_batch_error
from tensordict_core._index import Index, parse_index, whole
from tensordict_core._interop.pytree import register_pytree
from tensordict_core._jagged import leaf_shape
from tensordict_core._kinds import class_of
from tensordict_core._node.kernels import Node, is_branch
from tensordict_core._node.protocol import Entry, Stub
from tensordict_core._ops.writes import Plan, blank_entry
from tensordict_core._pickle.trees import is_torch_save
from tensordict_core._registry import containers
from tensordict_core._unbatched import UnbatchedTensor
from tensordict_keys import KeyPath

T = TypeVar("T")


class IndexView(TensorDictBase):
    """Some rows of a container. It reads them when asked, and every write reaches that container.

    Indexing an HDF5 file gives one. A key that is new is allocated in the parent, with zeros in the
    other rows. The lock is the parent's.

    Args:
        parent: The container.
        index: Anything that indexes its batch dimensions.

    Raises:
        IndexError: If the index does not fit.
    """

    _remote = True
    _parent: Any

    def __init__(self, parent: Any, index: Any) -> None:
        self._parent = parent
        self._rows = rows = parse_index(index, parent._batch_size).for_writing()
        self._batch_size = rows.size
        self._device = parent._device
        self._names = rows.names_of(parent._names)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        if is_torch_save(protocol):  # It holds the rows, and so loads with weights_only.
            return super().__reduce_ex__(protocol)
        return IndexView, (self._parent, self._rows.items)

    @property
    def _locked(self) -> bool:
        return bool(self._parent._locked)

    @_locked.setter
    def _locked(self, value: bool) -> None:
        if value != self._parent._locked:
            verb = "lock" if value else "unlock"
            raise RuntimeError(f"Cannot {verb} a view, which has the lock of its parent.")

    def _lock(self, holder: weakref.ref[Any] | None = None) -> None:
        if holder is None:
            self._locked = True

    def _release(self, holder: weakref.ref[Any] | None) -> None:
        if holder is None:
            self._locked = False

    def _reshape_batch(self, size: Size) -> None:
        raise fixed_batch_error(size, "that of a view follows from its index")

    def _reads_are_copies(self) -> bool:
        return (
            self._rows.advanced and self._parent._stack_dim is None
        ) or self._parent._reads_are_copies()

    def _keys(self) -> Collection[str]:
        keys: Collection[str] = self._parent._keys()
        return keys

    def _get(self, key: str) -> Entry | None:
        entry = self._parent._describe(key)
        if entry is None:
            return None
        return self._view_of(entry) if is_branch(entry) else self._parent._get_at(key, self._rows)

    def _describe(self, key: str) -> Entry | Stub | None:
        entry = self._parent._describe(key)
        if entry is None or isinstance(entry, UnbatchedTensor):
            return entry
        if is_branch(entry):
            return self._view_of(entry)
        if isinstance(entry, Node):
            return Stub(type(entry), self._rows.size_of(entry._batch_size), None, self._device)
        shape = leaf_shape(entry) if isinstance(entry, Tensor) else entry.shape
        return Stub(class_of(entry), self._rows.size_of(shape), entry.dtype, entry.device)

    def _put(self, key: str, value: Entry) -> None:
        self._write_entry(whole(self._batch_size), key, value, may_add=True)

    def _drop(self, key: str) -> None:
        self._parent._drop(key)

    def _move_entry(self, old: KeyPath, new: KeyPath) -> None:
        # Keys are the parent's: moving only these rows would lose the others.
        self._parent._move_entry(old, new)

    def _take_over(self, other: Any) -> Self:
        raise NotImplementedError("A view cannot replace all its keys. Do it on the parent.")

    def _get_at(self, key: str, index: Index) -> Entry:
        if index.ndim > len(self._batch_size):
            return index.fn(self._parent._get_at(key, self._rows))
        if not (index.advanced or self._reads_are_copies()):
            return super()._get_at(key, index)  # A view of a view, where ``_within`` would copy.
        return self._parent._get_at(key, self._within(index))

    def _put_at(self, key: str, index: Index, value: Entry) -> None:
        if index.ndim > len(self._batch_size) and isinstance(value, Tensor):
            rows = self._parent._get_at(key, self._rows).clone()
            rows[index.items] = value
            index, value = whole(self._batch_size), rows
        self._write_entry(index, key, value, may_add=False)

    def _plan(self, index: Index, source: Any, plan: Plan) -> None:
        # One plan for all the entries, so that the parent checks them before it writes any.
        if plan.may_add and is_branch(source) and not self._parent._remote:
            _allocate_in_stacks(self._parent, source, self._within(index), plan)
        self._parent._plan(self._within(index), source, plan)

    def _put_zeros(self, key: str, shape: Size, dtype: torch.dtype, device: torch.device) -> None:
        size = Size((*self._parent._batch_size, *shape[len(self._batch_size) :]))
        if self._parent._stack_dim is None:
            self._parent._put_zeros(key, size, dtype, device)
        else:
            self._parent.setdefault(key, torch.zeros(size, dtype=dtype, device=device))

    def _atomically(self, action: Callable[[], T]) -> T:
        result: T = self._parent._atomically(action)
        return result

    def _read(self, index: Index) -> Any:
        rows = self._parent._unwrapped()._read(self._within(index.over(self._batch_size)))
        # A lazy stack gives its members themselves, which a result must not be.
        rows = rows._stacked() if rows._stack_dim is not None else rows._copy()
        if rows._names != (names := index.names_of(self._names)):
            rows._set_names(names)
        return rows

    def _view_of(self, entry: Any) -> Any:
        """Return the same window on a nested level, with the names that this one was given."""
        if entry._is_tensorclass:
            return entry._wrap(self._view_of(entry._tensordict))
        view = IndexView(entry, self._rows)
        if self._names is not None or view._names is not None:
            view._names = view._names_under(self._names, len(self._batch_size))
        return view

    def _write_entry(self, rows: Index, key: str, value: Entry, may_add: bool) -> None:
        source = containers.dense._of({key: value}, rows.size, None, None)
        self._write(rows, source, may_add)

    def _within(self, index: Index) -> Index:
        """Return the rows of the parent that ``index`` picks among those of this view."""
        if not index.items:
            return self._rows
        size = self._parent._batch_size
        if len(index.source) > len(self._batch_size):
            index = parse_index(index.items, self._batch_size)
        numbers = index.fn(self._rows.positions())
        if not size:
            return parse_index(None if numbers.ndim else (), size)
        return parse_index(tuple(torch.unravel_index(numbers, size)), size)


def _allocate_in_stacks(parent: Any, source: Any, rows: Index, plan: Plan) -> None:
    """Give new keys to all members of a lazy stack: a view sees only the keys that all have."""
    for key, value in source._dense_entries().items():
        if parent._stack_dim is not None and key not in parent._keys():
            had = {id(holder) for holder in parent._holders_of((key,))}
            parent.setdefault(key, blank_entry(value, len(rows.size), rows.source))
            plan.added += [(h, key, None) for h in parent._holders_of((key,)) if id(h) not in had]
        if is_branch(value) and is_branch(child := parent._describe(key)):
            _allocate_in_stacks(child, value, rows.over(child._batch_size), plan)


containers.view = IndexView
register_pytree(IndexView)
