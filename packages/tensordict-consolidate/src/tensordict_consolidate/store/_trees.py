"""Carries whole trees between containers and the leaves of a store."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Size, Tensor

from tensordict_consolidate.common.dtypes import as_bytes, check_storable
from tensordict_consolidate.common.errors import UnstorableError, show_key
from tensordict_consolidate.store._catalog import Catalog
from tensordict_consolidate.store._reading import RaggedRows
from tensordict_consolidate.store._records import (
    Branch,
    Leaf,
    ObjectLeaf,
    Path,
    TensorLeaf,
    usable,
)
from tensordict_consolidate.store._rows import Selection
from tensordict_consolidate.store._session import Session
from tensordict_consolidate.store._transaction import Transaction
from tensordict_core import LazyStackedTensorDict, TensorCollection, UnbatchedTensor
from tensordict_core.backend import Entry, Index, Kind, Level, build, class_name, split, whole


def put_entry(transaction: Transaction, path: Path, value: Entry) -> None:
    """Put a tensor, a column of objects or a whole container at ``path``."""
    if isinstance(value, Tensor):
        _put_tensor(transaction, path, value)
        return
    level, parts = split(value, read=False)
    if level.kind in Kind.OBJECTS:
        transaction.put_objects(path, level.kind, parts["cells"], level.batch_size)
    else:
        transaction.put_branch(path, branch_of(level))
        put_entries(transaction, path, value._snapshot())


def branch_of(level: Level) -> Branch:
    """Return the record of a container, with no entry yet."""
    return Branch(level.batch_size, level.names, class_name(level.cls) if level.cls else None)


def put_entries(transaction: Transaction, path: Path, node: TensorCollection) -> None:
    """Put each entry of a container in memory into the one at ``path``."""
    members = [] if node._stack_dim is None else node._members()
    keys = node._keys()
    for member in members:
        if len(member._keys()) != len(keys):
            key = next(key for key in member._keys() if key not in keys)
            raise UnstorableError(
                f"Cannot store {show_key((*path, key))}: only some members of the stack have it."
            )
    by_member = members and node._stack_dim == transaction.catalog.stack_dim
    for key in keys:
        parts = [member._get(key) for member in members] if by_member else []
        if parts and all(_has_rows(part) for part in parts):
            _put_members(transaction, (*path, key), parts)
        else:
            put_entry(transaction, (*path, key), node._get(key))


def _has_rows(value: Entry) -> bool:
    return isinstance(value, Tensor) and not isinstance(value, UnbatchedTensor)


def _check(tensor: Tensor, path: Path) -> None:
    if tensor.is_nested:
        raise UnstorableError(f"Cannot store {show_key(path)}: a store holds no nested tensors.")
    check_storable(tensor, path)


def _put_tensor(transaction: Transaction, path: Path, tensor: Tensor) -> None:
    _check(tensor, path)
    if isinstance(tensor, UnbatchedTensor):
        transaction.put_tensor(path, tensor.dtype, tensor.shape, tensor, unbatched="1")
        return
    if dim := transaction.catalog.stack_dim:
        tensor = tensor.movedim(dim, 0)
    transaction.put_tensor(path, tensor.dtype, tensor.shape, tensor)


def _put_members(transaction: Transaction, path: Path, parts: list[Tensor]) -> None:
    first = parts[0]
    for part in parts:
        _check(part, path)
        if part.dtype != first.dtype:
            raise UnstorableError(
                f"Cannot store {show_key(path)}: it is {first.dtype} in one member of the stack "
                f"and {part.dtype} in another."
            )
    shapes = [part.shape for part in parts]
    more = {} if len(set(shapes)) == 1 else {"homogeneous": "0", "shapes": json.dumps(shapes)}
    data = torch.cat([as_bytes(part).cpu() for part in parts])
    transaction.put_tensor(path, first.dtype, (len(parts), *first.shape), data, **more)


class TreeReading:
    """One read of the same rows of many leaves."""

    def __init__(self, session: Session, index: Index) -> None:
        self._session, self._index = session, index
        self._reading = session.reading()
        self._selection = Selection(index)
        self._leaves: list[Leaf] = []
        self._ragged: list[tuple[Path, RaggedRows]] = []

    def leaves(
        self, branch: Branch, keys: Iterable[str], planned_on: Catalog | None
    ) -> dict[str, Entry]:
        """Return leaves of one container. Their rows must have one shape."""
        pending = {key: self._add(branch, key, (key,)) for key in keys}
        self._session.fetch(self._reading, planned_on, self._leaves)
        entries = {key: finish() for key, finish in pending.items()}
        if self._ragged:
            raise RuntimeError(
                f"Failed to stack the elements of the entry {show_key(self._ragged[0][0])}: its "
                "shape differs between the members. Read one member, as in store[i][key], or "
                "call get(key, as_list=True)."
            )
        return entries

    def tree(self, branch: Branch, planned_on: Catalog) -> Any:
        """Return a container. Where shapes differ between the rows it is a lazy stack."""
        finish = self._add_branch(branch, ())
        self._session.fetch(self._reading, planned_on, self._leaves)
        tree = finish()
        if not self._ragged:
            return tree
        rows = self._ragged[0][1].rows
        slots = torch.arange(len(rows.stored)) if rows.slots is None else torch.tensor(rows.slots)
        return self._by_member(tree, slots.cpu().view(rows.size))

    def _add_branch(self, branch: Branch, path: Path) -> Callable[[], Any]:
        pending = {key: self._add(branch, key, (*path, key)) for key in branch.entries}
        size, names = self._index.size_of(branch.batch_size), self._index.names_of(branch.names)

        def container() -> Any:
            entries = {key: finish() for key, finish in pending.items()}
            cls = branch.typed if path else None
            return build(Level(Kind.DENSE, size, names, self._session.device, cls=cls), entries)

        return container

    def _add(self, parent: Branch, key: str, path: Path) -> Callable[[], Entry]:
        entry = parent.entries[key]
        if isinstance(entry, Branch):
            return self._add_branch(entry, path)
        leaf = usable(entry, parent.batch_size, self._session.source)
        self._leaves.append(leaf)
        if isinstance(leaf, ObjectLeaf):
            shape = parent.batch_size if leaf.shape is None else leaf.shape
            return self._reading.add_objects(leaf, shape, self._selection)
        selection = Selection(whole(Size())) if leaf.unbatched else self._selection
        finish = self._reading.add_tensor(leaf, selection.rows(leaf))
        return lambda: self._tensor(finish(), leaf, parent, path)

    def _tensor(
        self, value: Tensor | RaggedRows, leaf: TensorLeaf, parent: Branch, path: Path
    ) -> Tensor:
        if isinstance(value, RaggedRows):
            self._ragged.append((path, value))
            # It keeps the place of the key until the tree is split by member.
            value = torch.empty((*self._index.size_of(parent.batch_size), 0))
        if (device := self._session.device) is not None:
            value = value.to(device)
        if leaf.unbatched:
            return UnbatchedTensor(value, self._index.size_of(parent.batch_size))
        return value

    def _by_member(self, tree: Any, slots: Tensor) -> Any:
        """Split a tree until each part has rows of one member, and give it its ragged leaves."""
        members = torch.from_numpy(self._ragged[0][1].members)[slots]
        for dim in range(slots.ndim):
            if (members != members.narrow(dim, 0, 1)).any():
                parts = map(self._by_member, tree.unbind(dim), slots.unbind(dim))
                return LazyStackedTensorDict(*parts, stack_dim=dim, stack_dim_name=tree.names[dim])
        for path, ragged in self._ragged:
            first, block = ragged.blocks[int(members.flatten()[0])]
            rows = block[slots - first].to(self._session.device)
            tree._branch(path[:-1])._put(path[-1], rows)
        return tree
