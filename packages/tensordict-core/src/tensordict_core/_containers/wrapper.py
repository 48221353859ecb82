"""The base of the classes that put their own face on another container."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, Self, TypeVar

import torch
from torch import Size

from tensordict_core._base import TensorCollection
from tensordict_core._errors import ExclusiveKeysError
from tensordict_core._index import Index
from tensordict_core._kinds import class_of, is_non_tensor
from tensordict_core._move import Move, Names
from tensordict_core._node.protocol import Entry, Parts, Stub
from tensordict_core._ops.writes import Plan
from tensordict_core._registry import containers
from tensordict_core._transfer import Transfer

T = TypeVar("T")


def _forwarded(name: str) -> Any:
    """Return a property that reads and writes the attribute ``name`` of the source."""

    def read(self: Wrapper) -> Any:
        return getattr(self._tensordict, name)

    def write(self: Wrapper, value: Any) -> None:
        setattr(self._tensordict, name, value)

    return property(read, write)


class Wrapper(TensorCollection):
    """Keeps its data in ``_tensordict``, any container, and forwards the protocol to it.

    A subclass writes ``_wrap``, and inherits every operation.
    """

    # TorchRL reads and replaces it in the instance dictionary under this name.
    _tensordict: Any

    _data = _forwarded("_data")
    _batch_size = _forwarded("_batch_size")
    _device = _forwarded("_device")
    _names = _forwarded("_names")
    _locked = _forwarded("_locked")
    _remote = _forwarded("_remote")
    _stack_dim = _forwarded("_stack_dim")
    _packed = _forwarded("_packed")
    _directory = _forwarded("_directory")
    _checks_leaf_membership = _forwarded("_checks_leaf_membership")

    def _wrap(self, source: Any) -> Self:
        """Return the result of an operation, given what the operation made of the source."""
        raise NotImplementedError

    def _unwrapped(self) -> Any:
        return self._tensordict._unwrapped()

    def _keys(self) -> Collection[str]:
        keys: Collection[str] = self._tensordict._keys()
        return keys

    def _get(self, key: str) -> Entry | None:
        return self._tensordict._get(key)

    def _put(self, key: str, value: Entry) -> None:
        self._tensordict._put(key, value)

    def _drop(self, key: str) -> None:
        self._tensordict._drop(key)

    def _entries(self) -> dict[str, Entry]:
        entries: dict[str, Entry] = self._tensordict._entries()
        return entries

    def _describe(self, key: str) -> Entry | Stub | None:
        return self._tensordict._describe(key)

    def _outline(self) -> dict[str, Entry | Stub]:
        outline: dict[str, Entry | Stub] = self._tensordict._outline()
        return outline

    def _skeleton(self) -> dict[str, Entry]:
        skeleton: dict[str, Entry] = self._tensordict._skeleton()
        return skeleton

    def _parts(self) -> Parts:
        parts: Parts = self._tensordict._parts()
        return parts

    def _get_at(self, key: str, index: Index) -> Entry:
        return self._tensordict._get_at(key, index)

    def _check_at(self, key: str, index: Index, value: Entry) -> None:
        self._tensordict._check_at(key, index, value)

    def _put_at(self, key: str, index: Index, value: Entry) -> None:
        self._tensordict._put_at(key, index, value)

    def _put_zeros(self, key: str, shape: Size, dtype: torch.dtype, device: torch.device) -> None:
        self._tensordict._put_zeros(key, shape, dtype, device)

    def _atomically(self, action: Callable[[], T]) -> T:
        result: T = self._tensordict._atomically(action)
        return result

    def _reads_are_copies(self) -> bool:
        return bool(self._tensordict._reads_are_copies())

    def _like(
        self,
        entries: dict[str, Entry],
        batch_size: Size,
        device: torch.device | None,
        names: Names | None,
    ) -> Self:
        return self._wrap(self._tensordict._like(entries, batch_size, device, names))

    def _rebuild(self, parts: Parts, device: torch.device | None) -> Self:
        return self._wrap(self._tensordict._rebuild(parts, device))

    def _admit(self, key: str, value: Any, transfer: Transfer) -> Entry:
        return self._tensordict._admit(key, value, transfer)

    def _reshape_batch(self, size: Size) -> None:
        self._tensordict._reshape_batch(size)

    def _rename_dims(self, names: Names | None) -> None:
        self._tensordict._rename_dims(names)

    def _lock(self, holder: weakref.ref[Any] | None = None) -> None:
        self._tensordict._lock(holder)

    def _unlock(self) -> None:
        self._tensordict._unlock()

    def _release(self, holder: weakref.ref[Any] | None) -> None:
        self._tensordict._release(holder)

    def _is_held(self, apart_from: weakref.ref[Any] | None = None) -> bool:
        return bool(self._tensordict._is_held(apart_from))

    # The kernels that a backend may have its own way of doing

    def _rebatch(self, move: Move) -> Self:
        return self._wrap(self._tensordict._rebatch(move))

    def _read(self, index: Index) -> Self:
        return self._wrap(self._tensordict._read(index))

    def _index(self, index: Index) -> Self:
        return self._wrap(self._tensordict._index(index))

    def _cut(self, dim: int, lengths: Sequence[int] | None) -> list[Self]:
        return [self._wrap(piece) for piece in self._tensordict._cut(dim, lengths)]

    def _write_plainly(self, index: Index, value: Any, non_blocking: bool) -> bool:
        return bool(self._tensordict._write_plainly(index, value, non_blocking))

    def _plan(self, index: Index, source: Any, plan: Plan) -> None:
        if self._stack_dim is None:
            super()._plan(index, source, plan)
        else:
            self._tensordict._plan(index, source, plan)

    def _plan_entry(self, key: str, index: Index, value: Any, plan: Plan, aligned: bool) -> None:
        if self._stack_dim is None:
            super()._plan_entry(key, index, value, plan, aligned)
        else:
            self._tensordict._plan_entry(key, index, value, plan, aligned)

    def _resize(self, source: Any) -> None:
        self._tensordict._resize(source)

    def _stack(self, items: list[Any], dim: int, lazily_if_needed: bool = False) -> Any:
        return self._join(items, lambda parts: parts[0]._stack(parts, dim, lazily_if_needed))

    def _cat(self, items: list[Any], dim: int) -> Any:
        return self._join(items, lambda parts: parts[0]._cat(parts, dim))

    def _join(self, items: list[Any], join: Callable[[list[Any]], Any]) -> Any:
        model = self._model_of(items)
        try:
            joined = join(_sources(items))
        except ExclusiveKeysError:
            if not self._is_tensorclass:
                raise
            objects = {key for item in items for key in _object_keys(item, item._keys())}
            joined = join([_with_nones(item, objects) for item in items])
        return model._wrap(joined) if isinstance(model, Wrapper) else joined

    def _write(self, index: Index, value: Any, may_add: bool, non_blocking: bool = False) -> None:
        # Or the rows would keep their old strings, where the new ones have ``None``.
        if may_add and index.items and type(value) is type(self) and value._unset_fields():
            rows = self if self._stack_dim is None else self._read(index)
            value = _with_nones(value, _object_keys(rows, value._unset_fields()))
        super()._write(index, value, may_add, non_blocking)

    def _stack_lazily(
        self, items: list[Any], dim: int, name: str | None = None, strict_shape: bool = False
    ) -> Any:
        if any(type(item) is not type(self) for item in items):
            return super()._stack_lazily(items, dim, name, strict_shape)
        sources = _sources(items)
        return self._wrap(sources[0]._stack_lazily(sources, dim, name, strict_shape))

    def _restack(self, members: list[Any], dim: int, name: str | None) -> Any:
        return self._wrap(self._tensordict._restack(members, dim, name))


def _object_keys(node: Any, keys: Iterable[str]) -> set[str]:
    return {key for key in keys if is_non_tensor(class_of(node._describe(key)))}


def _with_nones(node: Any, keys: set[str]) -> Any:
    """Return the level of a tensorclass, with an entry for each such field that is ``None``."""
    level = node._unwrapped()
    for key in keys.intersection(node._unset_fields()):
        level = level._copy().set(key, containers.shared_object(None))
    return level


def _sources(items: list[Any]) -> list[Any]:
    return [item._tensordict if isinstance(item, Wrapper) else item for item in items]
