"""The storage protocol over one group of an HDF5 file or a Zarr store."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Collection, Hashable
from functools import partial
from typing import Any, Self, TypeVar

import torch
from torch import Size, Tensor

from tensordict_consolidate.common.arrays.file import LOCK, ArrayFile
from tensordict_consolidate.common.arrays.format import (
    GROUP_ATTRIBUTE,
    Array,
    GroupFacts,
    read_group_facts,
)
from tensordict_consolidate.common.arrays.leaf import Leaf
from tensordict_consolidate.common.arrays.rows import write_rows
from tensordict_consolidate.common.arrays.writing import Plan, Planner, size_of, write
from tensordict_consolidate.common.checks import check_batch, check_depth
from tensordict_consolidate.common.dtypes import CPU
from tensordict_consolidate.common.errors import KeyPath
from tensordict_consolidate.common.handles import refuse_held
from tensordict_core import NonTensorStack, TensorDictBase
from tensordict_core.backend import (
    Entry,
    Index,
    Names,
    Remote,
    Stub,
    is_dense_tensor,
    names_or_none,
    same_object,
    whole,
)

T = TypeVar("T")
# The name of a node, and its stamp.
Link = tuple[str, Hashable]
Sizes = tuple[Size, Names | None, dict[str, Any]]

# An open dataset takes tens of kilobytes, and opening one takes longer than reading a few rows.
_MOST_OPEN_ARRAYS = 1024


class Group(Remote):
    """One group of an open file. Each read goes to the file, so other handles are never stale."""

    def _attach(self, file: ArrayFile, node: Any, parent: Group | None, key: str = "") -> None:
        self._file, self._node, self._device = file, node, file.device
        self._path: KeyPath = () if parent is None else (*parent._path, key)
        self._start_below(parent)
        self._open: dict[str, tuple[Hashable, Leaf | Self]] = {}
        check_depth(self._path, file.name)
        with file.reading(self._path):
            self._stamp = file.stamp(node, ".")
            facts = file.facts(node, GROUP_ATTRIBUTE, self._path)
        self._lineage: tuple[Any, ...] = (*(() if parent is None else parent._lineage), self._stamp)
        self._facts = read_group_facts(facts, file.name, self._path) if facts else None
        self._take_batch_size(Size() if parent is None else parent._batch_size, parent)

    def _take_batch_size(self, least: Size, parent: Group | None) -> None:
        """Take the stored batch size if it starts with ``least``, and else that one."""
        stored = self._facts
        fits = stored is not None and stored.batch_size[: len(least)] == least
        self._assume(stored.batch_size if stored is not None and fits else least, parent)

    def _assume(self, size: Size, parent: Group | None) -> None:
        """Set the batch size of this handle only. The names that are stored stay if they can."""
        names = None if self._facts is None else self._facts.names
        names = names or (None if parent is None else parent._names)
        self._batch_size, self._names = size, _fitted_names(names, size)

    def _batch_sizes(self) -> Sizes:
        """Return what a handle knows and its file may not: each batch size, and its names."""
        groups = {key: item for key, (_, item) in self._open.items() if isinstance(item, Group)}
        return self._batch_size, self._names, {key: g._batch_sizes() for key, g in groups.items()}

    def _take_batch_sizes(self, sizes: Sizes) -> None:
        self._batch_size, self._names, below = sizes
        for key, nested in below.items():
            if isinstance(child := self._describe(key), Group):
                child._take_batch_sizes(nested)

    # Finding entries

    def _links(self, key: str | None = None) -> dict[str, Link]:
        """Look up all entries, or the one for ``key``."""
        file, node, found = self._file, self._node, {}
        try:
            with LOCK, file.reading(self._path):
                names = file.names(node) if key is None else [file.name_of(key)]
                if key is not None and names != [key]:
                    # Another program may have used a name that we would escape.
                    names += [name for name in file.names(node) if name == key]
                for name in names:
                    if not name.startswith(file.pending) and (stamp := file.stamp(node, name)):
                        found[file.key_of(name)] = name, stamp
        finally:
            file.check_current(node, self._stamp)
        return found

    def _link(self, key: str) -> Link | None:
        return self._links(key).get(key)

    def _item(self, key: str, link: Link | None) -> Leaf | Self | None:
        """Open an entry. What is open already counts only while its name still leads to it."""
        known, file, path = self._open.get(key), self._file, (*self._path, key)
        if known is not None and link is not None and known[0] == link[1]:
            return known[1]
        self._forget(key)
        if link is None:
            return None
        if link[1] in self._lineage:
            return Leaf(file, path, "it is a link to a group that contains it")
        with LOCK, file.reading(path):
            item: Leaf | Self = file.child(self._node, link[0], path)
        if isinstance(item, Leaf):
            item.stamp = link[1]
            if item.is_live or file.open_arrays >= _MOST_OPEN_ARRAYS:
                return item
            file.open_arrays += 1
        else:
            node, item = item, object.__new__(type(self))
            item._attach(file, node, self, key)
        self._open[key] = (link[1], item)
        return item

    def _items(self) -> dict[str, Any]:
        return {key: self._item(key, link) for key, link in self._links().items()}

    def _forget(self, key: str) -> None:
        if isinstance(self._open.pop(key, (0, None))[1], Leaf):
            self._file.open_arrays -= 1

    def _leaf(self, key: str) -> Leaf:
        leaf = self._item(key, self._link(key))
        if not isinstance(leaf, Leaf):
            raise KeyError(f"{self._file.name} has no array for the key {key!r}.")
        return leaf

    # Reading

    def _keys(self) -> Collection[str]:
        return self._links().keys()

    def _get(self, key: str) -> Entry | None:
        with LOCK:
            item = self._item(key, self._link(key))
            return self._rows(item, whole(self._batch_size)) if isinstance(item, Leaf) else item

    def _describe(self, key: str) -> Entry | Stub | None:
        with LOCK:
            return self._stub(self._item(key, self._link(key)))

    def _outline(self) -> dict[str, Entry | Stub]:
        with LOCK:
            return {key: self._stub(item) for key, item in self._items().items()}

    def _stub(self, item: Leaf | Self | None) -> Entry | Stub | None:
        if not isinstance(item, Leaf):
            return item
        kind, shape = item.role(self._batch_size)
        if kind is Tensor:
            return Stub(kind, shape, item.dtype, self._device or CPU)
        return Stub(kind, shape, None, self._device)

    def _get_at(self, key: str, index: Index) -> Entry:
        with LOCK:
            return self._rows(self._leaf(key), index)

    def _read(self, index: Index) -> Self:
        with LOCK:
            entries = {
                key: self._rows(item, index) if isinstance(item, Leaf) else item._read(index)
                for key, item in self._items().items()
            }
        batch_size = index.size_of(self._batch_size)
        return self._like(entries, batch_size, self._device, index.names_of(self._names))

    def _rows(self, leaf: Leaf, index: Index) -> Entry:
        kind, shape = leaf.role(self._batch_size)
        check_batch(shape, index.source, self._file.name, leaf.path)
        rows = leaf.entry(index, kind, shape)
        return rows if self._device is None or kind is not Tensor else rows.to(self._device)

    # Writing

    def _atomically(self, action: Callable[[], T]) -> T:
        return self._file.transaction(action)

    def _put(self, key: str, value: Entry) -> None:
        self._file.check_writable()
        self._atomically(partial(self._set_entry, key, value))

    def _put_zeros(self, key: str, shape: Size, dtype: torch.dtype, device: torch.device) -> None:
        self._put(key, Stub(Tensor, shape, dtype, device))

    def _set_entry(self, key: str, value: Entry) -> None:
        file, link = self._file, self._link(key)
        if isinstance(value, Group) and value is self._item(key, link):
            return  # A copy in its place would cut the caller's handle off from the file.
        if not file.keeps_replaced_nodes and getattr(value, "_remote", False):
            self._refuse_held(key, value)
        if link is not None and not file.can_move(self._node, self._node):
            # The old entry has to go first, and the new one may be read from it.
            value = value.clone() if isinstance(value, TensorDictBase) else value
        planned = Planner(file).plan(value, (*self._path, key), len(self._batch_size))
        if link is not None and is_dense_tensor(value) and not file.checksum:
            # HDF5 seldom reuses freed space, and the array keeps its attributes and its chunks.
            old = self._item(key, link)
            fits = isinstance(old, Leaf) and (old.dtype, old.shape()) == (value.dtype, value.shape)
            if fits and file.is_only_name(self._node, link[0]):
                self._put_at(key, whole(value.shape), value)
                return
        self._replace(key, planned)

    def _refuse_held(self, key: str, value: Any) -> None:
        """Raise if the caller holds the level at ``key``, or one below it, other than ``value``."""
        stamp, item = self._open.get(key, (None, None))
        if not isinstance(item, Group):
            return
        sizes, below = item._batch_sizes(), [weakref.ref(group) for group in item._open_groups()]
        del item, self._open[key]  # Now only the caller keeps any of them alive.
        held = [group for ref in below if (group := ref()) is not None]
        try:
            refuse_held((*self._path, key), held, value)
        finally:
            level: Any = self._describe(key) if below[0]() is None else below[0]()
            level._take_batch_sizes(sizes)
            self._open[key] = stamp, level

    def _open_groups(self) -> list[Group]:
        groups = [item for _, item in self._open.values() if isinstance(item, Group)]
        return [self, *[below for group in groups for below in group._open_groups()]]

    def _replace(self, key: str, planned: Plan) -> None:
        """Write the new entry whole before the old one goes."""
        file, node = self._file, self._node
        name = (self._link(key) or (file.name_of(key),))[0]
        draft = file.pending if file.can_move(node, node) else name
        file.check_writable(size_of(planned))
        self._forget(key)
        file.delete(node, draft)
        try:
            write(file, node, draft, planned)
            self._store_facts()
            if draft != name:
                file.move(node, draft, node, name)
        except BaseException:
            file.delete(node, draft)
            raise

    def _drop(self, key: str) -> None:
        self._file.check_writable()
        if (link := self._link(key)) is not None:
            self._forget(key)
            self._atomically(partial(self._file.delete, self._node, link[0]))

    def _move_entry(self, old: tuple[str, ...], new: tuple[str, ...]) -> None:
        """Move the node itself where that is possible, with its attributes, and without a read."""
        depth = sum(self._look_at(new[:end]) is not None for end in range(1, len(new)))
        file, source, target = self._file, self._branch(old[:-1]), self._branch(new[:depth])
        entry = source._describe(old[-1])
        is_apart = target is not None and old[: len(new)] != new[: len(old)]
        if not (is_apart and file.can_move(source._node, target._node) and target._suits(entry)):
            self._atomically(partial(super()._move_entry, old, new))
            return
        file.check_writable()
        file.check_entry(new, Size())
        target._check_unlocked()
        with LOCK:
            if depth + 1 < len(new):
                target._set_path(new[depth:-1], {}, False, False)
            target, (name, _) = self._branch(new[:-1]), source._link(old[-1])
            new_name = (target._link(new[-1]) or (file.name_of(new[-1]),))[0]
            source._forget(old[-1])
            self._atomically(partial(file.move, source._node, name, target._node, new_name))
            if isinstance(entry, Group):
                target._describe(new[-1])._take_batch_sizes(entry._batch_sizes())

    def _suits(self, entry: Any) -> bool:
        """Tell whether an entry of another group would be the same in this one."""
        size = self._batch_size
        if isinstance(entry, Group):
            names = _fitted_names(entry._names, size)
            return entry._batch_size[: len(size)] == size and names == self._names
        has_rows = entry.kind in (Tensor, NonTensorStack)
        return bool((entry.shape[: len(size)] if has_rows else entry.shape) == size)

    def _check_at(self, key: str, index: Index, value: Entry) -> None:
        leaf = self._leaf(key)
        if (rows := self._elements(leaf, index, value)) is None:
            self._rewritten(key, index, value)
        self._file.check_writable(0 if rows is None else leaf.growth(rows))

    def _put_at(self, key: str, index: Index, value: Entry) -> None:
        def put() -> None:
            leaf = self._leaf(key)
            if (rows := self._elements(leaf, index, value)) is not None:
                write_rows(leaf, leaf.shape(self._batch_size), index, rows)
            elif (planned := self._rewritten(key, index, value)) is not None:
                self._replace(key, planned)

        self._file.check_writable()
        self._atomically(put)

    def _elements(self, leaf: Leaf, index: Index, value: Entry) -> Array | None:
        kind, shape = leaf.role(self._batch_size)
        index.check_bounds()
        check_batch(shape, index.source, self._file.name, leaf.path)
        return leaf.elements_for(index, value) if kind in (Tensor, NonTensorStack) else None

    def _rewritten(self, key: str, index: Index, column: Any) -> Plan | None:
        """Plan a new array for objects that the old one cannot take, unless nothing changes."""
        leaf, old = self._leaf(key), self._require((key,))
        are_shared = old._is_shared_object and column._is_shared_object
        if are_shared and same_object(old.data, column.data, exact=True):
            return None
        planner = Planner(self._file, attributes={leaf.path: self._file.user_attributes(leaf.node)})
        planned = planner.plan(old._written(index, column), leaf.path, len(self._batch_size))
        self._file.check_writable(size_of(planned))
        return planned

    def _reshape_batch(self, size: Size) -> None:
        self._batch_size = size
        self._rename_dims(_fitted_names(self._names, size))

    def _rename_dims(self, names: Names | None) -> None:
        self._names = names
        if self._file.is_writable:
            self._atomically(self._store_facts)

    def _store_facts(self) -> None:
        facts = GroupFacts(self._batch_size, self._names, self._file.checksum)
        if facts != self._facts:
            self._file.check_writable()
            self._file.check_current(self._node, self._stamp)
            self._file.set_attributes(self._node, facts.attributes())
            self._facts = facts


def _fitted_names(names: Names | None, size: Size) -> Names | None:
    return names_or_none((*(names or ()), *[None] * len(size))[: len(size)])
