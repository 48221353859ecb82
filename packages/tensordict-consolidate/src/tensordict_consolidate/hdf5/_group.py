"""The storage protocol over one HDF5 group."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Collection
from functools import partial
from typing import Any, Self, TypeVar

import torch
from torch import Size, Tensor

from tensordict_consolidate.common.checks import check_depth, malformed
from tensordict_consolidate.common.dtypes import CPU
from tensordict_consolidate.common.errors import KeyPath
from tensordict_consolidate.common.streaming import Source
from tensordict_consolidate.hdf5._file import OpenFile
from tensordict_consolidate.hdf5._format import (
    PENDING,
    GroupFacts,
    h5py,
    key_of,
    name_of,
    read_group_facts,
    reading,
)
from tensordict_consolidate.hdf5._leaf import Leaf
from tensordict_consolidate.hdf5._write import Plan, Zeros, plan
from tensordict_core import NonTensorStack, TensorDictBase
from tensordict_core.backend import Entry, Index, Names, Stub, names_or_none, same_object, whole

T = TypeVar("T")
# The name of a link, and the address that it leads to.
Link = tuple[bytes, int]

_PENDING = PENDING.encode()


class _Lock:
    """The lock of one group. A handle keeps those of its ancestors, but not their handles."""

    is_set = False


class Group(TensorDictBase):
    """One group of an open file. Each read goes to the file, so other handles are never stale."""

    _remote = True
    _checks_leaf_membership = True
    _renames_keys = False

    def _attach(self, file: OpenFile, group: Any, parent: Group | None, key: str = "") -> None:
        self._file, self._group, self._device = file, group, file.device
        self._path: KeyPath = () if parent is None else (*parent._path, key)
        self._locks: tuple[_Lock, ...] = (*(() if parent is None else parent._locks), _Lock())
        self._lineage: tuple[Any, ...] = (*(() if parent is None else parent._lineage), group.id)
        self._open: dict[str, tuple[int, Leaf | Self]] = {}
        check_depth(self._path, file.name)
        if group.id in self._lineage[:-1]:
            raise malformed(file.name, self._path, "it is a link to a group that contains it")
        self._facts = read_group_facts(group, file.name, self._path)
        is_ordered = group.id.get_create_plist().get_link_creation_order()
        self._order = h5py().h5.INDEX_CRT_ORDER if is_ordered else h5py().h5.INDEX_NAME
        self._take_batch_size(Size() if parent is None else parent._batch_size, parent)

    def _take_batch_size(self, least: Size, parent: Group | None) -> None:
        """Take the stored batch size if it starts with ``least``, and else that one."""
        stored = self._facts
        fits = stored is not None and stored.batch_size[: len(least)] == least
        self._assume(stored.batch_size if stored is not None and fits else least, parent)

    def _assume(self, size: Size, parent: Group | None) -> None:
        """Set the batch size of this handle only. The names that are stored stay if they can."""
        self._batch_size = size
        names = None if self._facts is None else self._facts.names
        names = names or (None if parent is None else parent._names) or ()
        self._names = names_or_none((*names, *[None] * len(size))[: len(size)])

    # Finding entries

    def _links(self) -> dict[str, Link]:
        self._file.check_open()
        found: list[Link] = []
        with reading(self._file.name, self._path):
            self._group.id.links.iterate(
                lambda name, info: found.append((name, info.u)), info=True, idx_type=self._order
            )
        return {key_of(link[0]): link for link in found if link[0] != _PENDING}

    def _link(self, key: str) -> Link | None:
        self._file.check_open()
        names = [name_of(key)]
        if names[0] != key and key not in ("", ".") and "/" not in key and "\0" not in key:
            # Another program may have used a name that we would escape.
            names.append(key)
        links = self._group.id.links
        with reading(self._file.name, (*self._path, key)):
            for name in names:
                if key_of(raw := _raw(name)) == key and raw != _PENDING and links.exists(raw):
                    return raw, links.get_info(raw).u
        return None

    def _item(self, key: str, link: Link | None) -> Leaf | Self | None:
        """Open an entry. What is open already counts only while the link still leads to it."""
        known = self._open.get(key)
        if known is not None and link is not None and known[0] == link[1]:
            return known[1]
        self._forget(key)
        if link is None:
            return None
        item: Leaf | Self
        with reading(self._file.name, (*self._path, key)):
            stored = self._group[link[0]]
            if isinstance(stored, h5py().Group):
                item = object.__new__(type(self))
                item._attach(self._file, stored, self, key)
            elif isinstance(stored, h5py().Dataset):
                item = Leaf(stored, self._file.name, (*self._path, key))
                if not self._file.has_room():
                    return item
                self._file.open_datasets += 1
            else:
                return None
        self._open[key] = (link[1], item)
        return item

    def _items(self) -> dict[str, Leaf | Self]:
        """Open every entry. A named datatype is none."""
        items = {key: self._item(key, link) for key, link in self._links().items()}
        return {key: item for key, item in items.items() if item is not None}

    def _forget(self, key: str) -> None:
        if isinstance(self._open.pop(key, (0, None))[1], Leaf):
            self._file.open_datasets -= 1

    def _leaf(self, key: str) -> Leaf:
        leaf = self._item(key, self._link(key))
        if not isinstance(leaf, Leaf):
            raise KeyError(f"{self._file.name} has no dataset for the key {key!r}.")
        return leaf

    def _role(self, leaf: Leaf) -> tuple[Any, Size]:
        return leaf.role(self._batch_size, self._file.columns)

    # Reading

    def _keys(self) -> Collection[str]:
        links, h5o = self._links(), h5py().h5o
        with reading(self._file.name, self._path):
            # Asking for the type of an object is many times quicker than opening it.
            return dict.fromkeys(
                key
                for key, (name, _) in links.items()
                if key in self._open
                or h5o.get_info(self._group.id, name).type != h5o.TYPE_NAMED_DATATYPE
            ).keys()

    def _get(self, key: str) -> Entry | None:
        item = self._item(key, self._link(key))
        return self._rows(item, whole(self._batch_size)) if isinstance(item, Leaf) else item

    def _describe(self, key: str) -> Entry | Stub | None:
        return self._stub(self._item(key, self._link(key)))

    def _outline(self) -> dict[str, Entry | Stub]:
        return {key: self._stub(item) for key, item in self._items().items()}

    def _stub(self, item: Leaf | Self | None) -> Entry | Stub | None:
        if not isinstance(item, Leaf):
            return item
        kind, shape = self._role(item)
        if kind is Tensor:
            return Stub(kind, shape, item.dtype, self._device or CPU)
        return Stub(kind, shape, None, self._device)

    def _get_at(self, key: str, index: Index) -> Entry:
        return self._rows(self._leaf(key), index)

    def _read(self, index: Index) -> Self:
        entries = {
            key: self._rows(item, index) if isinstance(item, Leaf) else item._read(index)
            for key, item in self._items().items()
        }
        batch_size = index.size_of(self._batch_size)
        return self._like(entries, batch_size, self._device, index.names_of(self._names))

    def _rows(self, leaf: Leaf, index: Index) -> Entry:
        self._file.catch_up()
        kind, shape = self._role(leaf)
        if shape[: index.ndim] != index.source:
            raise malformed(
                self._file.name,
                leaf.path,
                f"its shape {list(shape)} does not start with the batch size {list(index.source)}",
            )
        if kind is Tensor:
            rows = leaf.tensor(index)
            return rows if self._device is None else rows.to(self._device)
        if kind is NonTensorStack:
            return leaf.column(index, shape)
        return kind._of([leaf.shared()], index.size_of(shape))

    # Writing

    def _atomically(self, action: Callable[[], T]) -> T:
        return self._file.transaction(action)

    def _put(self, key: str, value: Entry) -> None:
        self._file.check_writable()
        planned = plan(value, (*self._path, key), len(self._batch_size))
        self._file.transaction(partial(self._replace, key, planned))

    def _put_zeros(self, key: str, shape: Size, dtype: torch.dtype, device: torch.device) -> None:
        self._put(key, Zeros(dtype, shape))

    def _replace(self, key: str, planned: Plan) -> None:
        """Write the new entry whole before the old one goes."""
        self._file.catch_up()
        group, old = self._group, self._link(key)
        if old is not None and self._overwrites(key, planned):
            return
        if group.id.links.exists(_PENDING):
            del group[PENDING]
        try:
            self._file.writer.write(group, PENDING, planned)
        except BaseException:
            group.pop(PENDING, None)
            raise
        self._store_facts()
        if old is not None:
            self._drop(key)
        group.move(PENDING, name_of(key))

    def _overwrites(self, key: str, planned: Plan) -> bool:
        """Write a tensor into a dataset of its shape and dtype: HDF5 seldom reuses freed space."""
        leaf = self._item(key, self._link(key))
        if not (
            isinstance(planned, Source) and planned.tensor is not None and isinstance(leaf, Leaf)
        ):
            return False
        if self._file.writer.checksum or (leaf.dtype, leaf.shape) != (planned.dtype, planned.shape):
            return False
        leaf.tensor_writer(whole(planned.shape), planned.tensor)()
        return True

    def _drop(self, key: str) -> None:
        self._file.check_writable()
        self._file.catch_up()
        link = self._link(key)
        if link is not None:
            self._forget(key)
            self._file.transaction(partial(self._group.id.unlink, link[0]))

    def _put_at(self, key: str, index: Index, value: Entry) -> None:
        self._file.check_writable()
        if index.advanced:
            index.check_bounds()
        leaf = self._leaf(key)
        kind = self._role(leaf)[0]
        write = None
        if kind is Tensor:
            write = leaf.tensor_writer(index, value)
        elif kind is NonTensorStack:
            write = leaf.column_writer(index, value)
        if write is None:
            # The dataset cannot take these objects as it is. Planning them refuses bad ones now.
            plan(value, leaf.path, 0)
            write = partial(self._rewrite_objects, key, index, value)
        self._file.later(write)

    def _rewrite_objects(self, key: str, index: Index, column: Any) -> None:
        old: Any = self._get(key)
        are_shared = old._is_shared_object and column._is_shared_object
        if not (are_shared and same_object(old.data, column.data, exact=True)):
            self._put(key, old._written(index, column))

    def _reshape_batch(self, size: Size) -> None:
        self._batch_size = size
        self._rename_dims(names_or_none((*(self._names or ()), *[None] * len(size))[: len(size)]))

    def _rename_dims(self, names: Names | None) -> None:
        self._names = names
        if self._file.is_writable:
            self._file.transaction(self._store_facts)

    def _store_facts(self) -> None:
        facts = GroupFacts(self._batch_size, self._names, checksum=self._file.writer.checksum)
        if facts != self._facts:
            self._file.check_open()
            facts.store(self._group)
            self._facts = facts

    # Locks

    @property
    def _locked(self) -> bool:
        return any(lock.is_set for lock in self._locks)

    @_locked.setter
    def _locked(self, value: bool) -> None:
        self._locks[-1].is_set = value
        for _, item in () if value else self._open.values():
            if isinstance(item, Group):
                item._release(None)

    def _is_held(self, apart_from: weakref.ref[Any] | None = None) -> bool:
        return any(lock.is_set for lock in self._locks[:-1]) or super()._is_held(apart_from)


def _raw(name: str) -> bytes:
    try:
        return name.encode(errors="surrogateescape")
    except UnicodeError:
        return _PENDING
