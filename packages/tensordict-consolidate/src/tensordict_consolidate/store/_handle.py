"""The storage protocol over one container of a store."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Collection, Sequence
from typing import Any, Self, TypeVar, cast

import torch
from torch import Size, Tensor

from tensordict_consolidate.common.dtypes import CPU
from tensordict_consolidate.common.errors import TruncatedError, show_key
from tensordict_consolidate.common.handles import handle_of, refuse_held, refuse_outdated
from tensordict_consolidate.store._reading import Reading
from tensordict_consolidate.store._records import Branch, Leaf, ObjectLeaf, Path, TensorLeaf
from tensordict_consolidate.store._session import Session
from tensordict_consolidate.store._transaction import Transaction
from tensordict_consolidate.store._trees import put_entry
from tensordict_core import MetaData, NonTensorData, NonTensorStack, TensorDictBase, UnbatchedTensor
from tensordict_core.backend import (
    Entry,
    Index,
    Kind,
    Names,
    Stub,
    find_class,
    is_torch_save,
    parse_index,
    restore_class,
    whole,
)

T = TypeVar("T")
Method = TypeVar("Method", bound=Callable[..., Any])

_OBJECT_CLASSES = {Kind.OBJECT: NonTensorData, Kind.METADATA: MetaData, Kind.COLUMN: NonTensorStack}


def _in_one_step(general: Method) -> Method:
    """Return a method that runs in one transaction, and again if the layout was stale."""

    @functools.wraps(general)
    def method(self: StoreHandle, *args: Any, **kwargs: Any) -> Any:
        return self._session.atomically(lambda: general(self, *args, **kwargs))

    return cast(Method, method)


class StoreHandle(TensorDictBase):
    """What the two stores have in common. A nested container is a handle with a longer path."""

    _remote = True
    _finds_nested_keys = True
    _checks_leaf_membership = True
    _renames_keys = False

    _session: Session
    _path: Path = ()
    # What a handle still says of itself once its container is deleted.
    _last_seen: Branch
    # Set when this thread puts something else in the place of its container.
    _is_outdated = False

    @classmethod
    def _over(cls, session: Session, path: Path, branch: Branch) -> Self:
        handle = cls.__new__(cls)
        handle._session, handle._path, handle._last_seen = session, path, branch
        return handle

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        if is_torch_save(protocol):  # It gets the values, and no address or password.
            return self._snapshot().__reduce_ex__(protocol)
        return self._over, (self._session, self._path, self._known())

    def __repr__(self) -> str:
        session = self._session
        fields = [
            f"keys={list(self._keys())}",
            f"batch_size={self._batch_size}",
            f"device={self._device}",
            f"backend={session.backend!r}",
            f"td_id={session.td_id!r}",
        ]
        return f"{type(self).__name__}(\n    " + ",\n    ".join(fields) + ")"

    @property
    def td_id(self) -> str:
        """The identifier that ``from_store`` opens this store by."""
        return self._session.td_id

    # TorchRL reads this name.
    _td_id = td_id

    def to_local(self) -> Any:
        """Return a copy in memory, read in one atomic step.

        It is a lazy stack where the members of a lazy store differ in shape.
        """
        return self._snapshot()

    def clear_redis(self) -> None:
        """Delete the store from the server, or from a nested container its entries.

        The handle can still be written to.

        Raises:
            RuntimeError: If it is locked.
        """
        self._check_unlocked()

        def clear(transaction: Transaction) -> None:
            if not self._path:
                transaction.erase()
            for key in list(self._known().entries):
                transaction.drop((*self._path, key))

        try:
            self._session.write(clear)
        except TruncatedError:
            if self._path:
                raise
            self._session.purge()

    def close(self) -> None:
        """Close the connections of this handle and its nested ones. The data stays."""
        self._session.server.close()

    # Facts about the container

    def _known(self) -> Branch:
        found = self._session.known.find(self._path)
        if isinstance(found, Branch):
            return found
        return Branch(self._last_seen.batch_size, self._last_seen.names)

    def _current(self) -> Branch:
        self._session.current()
        return self._known()

    @property
    def _batch_size(self) -> Size:
        return self._known().batch_size

    @_batch_size.setter
    @_in_one_step
    def _batch_size(self, size: Size) -> None:
        # A child with no record of its own would follow.
        for key, child in self._known().entries.items():
            if isinstance(child, Branch):
                self._session.transaction.save_branch((*self._path, key))
        self._session.transaction.save_branch(self._path, batch_size=size)

    @property
    def _names(self) -> Names | None:
        return self._known().names

    @_names.setter
    @_in_one_step
    def _names(self, names: Names | None) -> None:
        if names != self._names:
            self._session.transaction.save_branch(self._path, names=names)

    @property
    def _device(self) -> torch.device | None:
        return self._session.device

    @_device.setter
    def _device(self, device: torch.device | None) -> None:
        self._session.device = device

    @property
    def _locked(self) -> bool:
        return any(self._path[: len(path)] == path for path in self._session.locked)

    @_locked.setter
    def _locked(self, locked: bool) -> None:
        own = self._path
        others = {path for path in self._session.locked if path[: len(own)] != own}
        self._session.locked = frozenset(others | {own} if locked else others)

    def _is_held(self, apart_from: weakref.ref[Any] | None = None) -> bool:
        above = [self._path[:depth] for depth in range(len(self._path))]
        return not self._session.locked.isdisjoint(above) or super()._is_held(apart_from)

    def _keys(self) -> Collection[str]:
        return tuple(self._current().entries)

    def _describe(self, key: str) -> Entry | Stub | None:
        branch = self._current()
        return self._stand_in(branch, key) if key in branch.entries else None

    def _outline(self) -> dict[str, Entry | Stub]:
        branch = self._current()
        return {key: self._stand_in(branch, key) for key in branch.entries}

    def _stand_in(self, parent: Branch, key: str) -> Entry | Stub:
        entry, device = parent.entries[key], self._device
        if isinstance(entry, Branch):
            return self._over(self._session, (*self._path, key), entry)._as_class(entry.typed)
        if isinstance(entry, ObjectLeaf):
            shape = parent.batch_size if entry.shape is None else entry.shape
            return Stub(_OBJECT_CLASSES[entry.kind], shape, None, device)
        device = device or CPU
        if isinstance(entry, TensorLeaf):
            kind = UnbatchedTensor if entry.unbatched else Tensor
            return Stub(kind, entry.shape, entry.dtype, device)
        return Stub(Tensor, parent.batch_size, None, device)

    def _hand_out(self, path: Path, branch: Branch) -> Any:
        """Return a handle that the caller may keep, and that ``_put`` then looks out for."""
        handle = self._over(self._session, path, branch)
        self._session.handed_out[id(handle)] = handle
        return handle._as_class(branch.typed)

    def _as_class(self, name: str | None) -> Any:
        # With the class itself, no keys have to be fetched to choose among several.
        return self if name is None else restore_class(self, find_class(name) or name)

    # Reads

    def _get(self, key: str) -> Entry | None:
        return self._lookup((key,))

    def _lookup(self, path: Sequence[str]) -> Entry | None:
        session, full = self._session, (*self._path, *path)

        def entry() -> Entry | None:
            # The read of a leaf checks itself. Anything else has to be asked.
            catalog = session.known
            if not isinstance(catalog.find(full), Leaf):
                catalog = session.current()
            parent, found = catalog.find(full[:-1]), catalog.find(full)
            if found is None or not isinstance(parent, Branch):
                return None
            if isinstance(found, Branch):
                return self._hand_out(full, found)
            reading = Reading(session, whole(parent.batch_size))
            return reading.leaves(parent, full[-1:], None)[full[-1]]

        return session.read(entry)

    def _entries(self) -> dict[str, Entry]:
        def entries() -> dict[str, Entry]:
            catalog, branch = self._session.known, self._known()
            keys = [key for key, entry in branch.entries.items() if isinstance(entry, Leaf)]
            reading = Reading(self._session, whole(branch.batch_size))
            read = reading.leaves(branch, keys, catalog)
            return {
                key: self._hand_out((*self._path, key), item)
                if isinstance(item, Branch)
                else read[key]
                for key, item in branch.entries.items()
            }

        return self._session.read(entries)

    def _get_at(self, key: str, index: Index) -> Entry:
        def rows() -> Entry:
            branch = self._known()
            leaf = branch.entries.get(key)
            if not isinstance(leaf, Leaf):
                raise KeyError(f"{show_key((*self._path, key))} is not a leaf of this store.")
            stub = self._stand_in(branch, key)
            shape = branch.batch_size if stub.kind is UnbatchedTensor else stub.shape
            reading = Reading(self._session, _against(index, shape))
            return reading.leaves(branch, [key], None)[key]

        return self._session.read(rows)

    def _read(self, index: Index) -> Self:
        def rows() -> Any:
            catalog, branch = self._session.known, self._known()
            if catalog.find(self._path) is not branch:
                raise KeyError(f"{show_key(self._path)} is no longer a container in this store.")
            reading = Reading(self._session, _against(index, branch.batch_size))
            return reading.tree(branch, catalog)

        result: Self = self._session.read(rows)
        return result

    def _index(self, index: Index) -> Self:
        # A copy, so that a sample is one round trip and no later write can tear it.
        return self._read(index)

    # Writes

    def _atomically(self, action: Callable[[], T]) -> T:
        return self._session.atomically(action)

    def _put(self, key: str, value: Entry) -> None:
        session, path = self._session, (*self._path, key)

        def put(transaction: Transaction) -> None:
            if getattr(value, "_remote", False):
                refuse_outdated(path, value)
                if isinstance(session.known.find(path), Branch):
                    refuse_held(path, self._held_at(path), value)
            put_entry(transaction, path, value)

        session.write(put)
        source = handle_of(value) if getattr(value, "_remote", False) else None
        held = self._held_at(path)
        if not any(handle._path == path and handle is source for handle in held):
            for handle in held:
                handle._is_outdated = handle is not source  # A retry reads the source again.

    def _held_at(self, path: Path) -> list[Any]:
        return [h for h in self._session.handed_out.values() if h._path[: len(path)] == path]

    def _put_at(self, key: str, index: Index, value: Entry) -> None:
        path = (*self._path, key)
        self._session.write(lambda transaction: transaction.put_at(path, index, value))

    def _put_zeros(self, key: str, shape: Size, dtype: torch.dtype, device: torch.device) -> None:
        stored = list(shape)
        if dim := self._session.known.stack_dim:
            stored.insert(0, stored.pop(dim))
        path = (*self._path, key)
        self._session.write(lambda transaction: transaction.put_tensor(path, dtype, stored, None))

    def _drop(self, key: str) -> None:
        self._session.write(lambda transaction: transaction.drop((*self._path, key)))

    # Operations of several steps, made one round trip

    _set_path = _in_one_step(TensorDictBase._set_path)
    _write_rows = _in_one_step(TensorDictBase._write_rows)
    _set_batch_size = _in_one_step(TensorDictBase._set_batch_size)
    _set_names = _in_one_step(TensorDictBase._set_names)
    get_at = _in_one_step(TensorDictBase.get_at)
    set_at_ = _in_one_step(TensorDictBase.set_at_)

    def _run_job(self, job: Any, *rest: Any) -> Self:
        general = functools.partial(super()._run_job, job, *rest)
        return self._atomically(general) if job.inplace else general()


def _against(index: Index, shape: Size) -> Index:
    """Return ``index``, read again if it was read against sizes that have changed since."""
    if shape[: len(index.source)] == index.source:
        return index
    return parse_index(index.items, shape) if index.items else whole(shape)
