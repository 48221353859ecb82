"""The few walks over the tree that every operation is built on.

- A walk that keeps the batch dimensions goes over ``_parts``, so it never stacks a lazy stack.
- A walk tests ``type(value) is Tensor`` first: that is the usual case, and the cheapest test.
- An error gets the key of the failing entry on its way up, at no cost until then.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self, TypeGuard, cast

import torch
from torch import Size, Tensor

from tensordict_core._arguments import NO_DEFAULT, NoDefault
from tensordict_core._dtensor import is_dtensor, with_plain_tensors
from tensordict_core._errors import blame
from tensordict_core._index import Index, whole
from tensordict_core._jagged import move_nested
from tensordict_core._move import Move
from tensordict_core._node.protocol import ORDINARY, Entry, Parts, Storage
from tensordict_core._registry import containers
from tensordict_core._unbatched import UnbatchedTensor, for_batch

# A string is a key. An integer is the position of a member in a lazy stack.
PartPath = tuple[Any, ...]


class Node(Storage):
    """A level of the tree, with the kernels that walk the levels below it."""

    def _parts(self) -> Parts:
        return self._snapshot()._entries() if self._remote else self._entries()

    def _layout(self) -> Parts:
        """Act as ``_parts``, but give stubs and live children where reading is costly."""
        return self._outline() if self._remote else self._parts()

    def _members(self) -> list[Any]:
        """Return the members of a lazy stack."""
        return list(self._parts().values())

    def _keyed_levels(self) -> list[Any]:
        """Return the levels that hold these keys: this one, or those in a stack, however deep."""
        if self._stack_dim is None:
            return [self]
        members = self._members()
        return [x for m in members for x in ([m] if m._stack_dim is None else m._keyed_levels())]

    def _each_member(self, fn: Callable[[Any], Any]) -> Self:
        """Return a lazy stack like this one, of what ``fn`` makes of each member."""
        return self._rebuild(dict(enumerate([fn(m) for m in self._members()])), self._device)

    def _branch(self, path: Sequence[str]) -> Any:
        """Return the nested container at ``path``, or ``None``. No leaf is read."""
        node: Any = self
        for key in path:
            node = node._describe(key)
            if not is_branch(node):
                return None
        return node

    def _lookup(self, path: Sequence[str]) -> Entry | None:
        """Return the entry at ``path``, or ``None``."""
        parent = self._branch(path[:-1])
        return None if parent is None else parent._get(path[-1])

    def _look_at(self, path: Sequence[str]) -> Entry | None:
        """Act as ``_lookup``, but a stub may stand for a leaf."""
        parent = self._branch(path[:-1])
        return None if parent is None else parent._describe(path[-1])

    def _snapshot(self) -> Self:
        """Return this container, or its whole content in memory if it is remote."""
        return self._read(whole(self._batch_size)) if self._remote else self

    def _copy(self) -> Self:
        """Return a new, unlocked tree over the same leaves."""
        parts = (self._data or self._parts()).copy()
        for key, value in parts.items():
            if type(value) is not Tensor and isinstance(value, Node) and not value._is_objects:
                parts[key] = value._copy()
        return self._rebuild(parts, self._device)

    def _leaves(self) -> list[Tensor]:
        """Return the tensors that the tree really holds, depth first."""
        found: list[Tensor] = []
        self._collect(found, None)
        return found

    def _collect(self, found: list[Tensor], copies: list[tuple[Any, Any]] | None) -> None:
        """Add the leaves to ``found``, and each remote level with its snapshot to ``copies``."""
        node = self
        if self._remote:
            node = self._snapshot()
            if copies is not None:
                copies.append((self, node))
        for value in node._parts().values():
            if type(value) is Tensor or not isinstance(value, Node):
                found.append(value)
            else:
                value._collect(found, copies)

    def _named_leaves(self, prefix: PartPath = ()) -> list[tuple[PartPath, Tensor]]:
        """Act as ``_leaves``, with the path of each."""
        found: list[tuple[PartPath, Tensor]] = []
        for key, value in self._parts().items():
            path = (*prefix, key)
            found += value._named_leaves(path) if isinstance(value, Node) else [(path, value)]
        return found

    def _refill(self, leaves: Iterator[Tensor]) -> Self:
        """Return the same tree over other tensors, given in the order of ``_leaves``."""
        parts = self._parts().copy()
        for key, value in parts.items():
            is_leaf = type(value) is Tensor or not isinstance(value, Node)
            parts[key] = next(leaves) if is_leaf else value._refill(leaves)
        return self._rebuild(parts, self._device)

    def _map(
        self,
        fn: Callable[[Tensor], Tensor],
        device: torch.device | NoDefault | None = NO_DEFAULT,
        objects: Callable[[Any], Any] | None = None,
    ) -> Self:
        """Return the same tree with ``fn`` applied to each tensor. Results are not checked.

        Args:
            fn: Keeps the batch dimensions.
            device: The device of the result, if it is another.
            objects: Gives what becomes of a column of objects. By default it is copied.
        """
        parts = self._parts().copy()
        try:
            for key, value in parts.items():
                if type(value) is Tensor or not isinstance(value, Node):
                    parts[key] = fn(value)
                else:
                    parts[key] = value._map(fn, device, objects)
        except Exception as error:
            blame(error, key, value)
            raise
        return self._rebuild(parts, self._device if device is NO_DEFAULT else device)

    def _rebatch(self, move: Move) -> Self:
        """Return the tree with its leading batch dimensions changed."""
        old, names, quick = self._batch_size, self._names, move.quick
        entries: dict[str, Entry] = {}
        size = move.size if len(old) == move.ndim else move.size_of(old)
        try:
            for key, value in self._parts().items():
                if type(value) is Tensor or type(value) in ORDINARY:
                    try:
                        entries[key] = quick(value)
                    except (IndexError, RuntimeError):
                        entries[key] = move_entry(value, move, size)
                elif type(value) is type(self) and value._batch_size == old:
                    entries[key] = value._rebatch(move)
                elif (moved := move_entry(self._aligned(key, value), move, size)) is not None:
                    entries[key] = moved
        except Exception as error:
            blame(error, key, value)
            raise
        return self._like(entries, size, self._device, names and move.names_of(names))

    def _aligned(self, key: str, value: Entry) -> Entry:
        """Return an entry whose rows are about to move. One that lost these rows is refused."""
        entry: Any = value
        if isinstance(value, Node) and value._batch_size != self._batch_size:
            return entry._under(key, self._batch_size)
        return entry

    def _get_at(self, key: str, index: Index) -> Entry:
        return move_entry(self._get(key), index, index.size_of(self._batch_size))

    def _read(self, index: Index) -> Self:
        """Return some rows, in memory."""
        if not self._remote:
            return self._rebatch(index)
        entries = {
            key: value._read(index) if is_branch(value) else self._get_at(key, index)
            for key, value in self._outline().items()
        }
        batch_size = index.size_of(self._batch_size)
        return self._like(entries, batch_size, self._device, index.names_of(self._names))

    def _index(self, index: Index) -> Self:
        """Return what indexing gives: the rows, or a window on them if they are remote."""
        return cast(Self, containers.view(self, index)) if self._remote else self._read(index)


def is_branch(value: object) -> TypeGuard[Any]:
    """Tell whether an entry is a nested container, rather than a leaf."""
    return isinstance(value, Node) and not value._is_objects


def check_container(value: object, name: str) -> None:
    """Raise ``TypeError`` unless the argument called ``name`` is a tensordict of some kind."""
    if not isinstance(value, Node):
        raise TypeError(f"{name} must be a tensordict, not {type(value).__name__}.")


def move_entry(value: Entry, move: Move, batch_size: Size) -> Entry | None:
    """Apply ``move`` to any entry of a container whose batch size becomes ``batch_size``."""
    if isinstance(value, Node):
        if type(move) is Index:
            return value._read(move)
        move.met_objects = move.met_objects or value._is_objects
        return value._rebatch(move)
    if isinstance(value, UnbatchedTensor):
        return for_batch(value, batch_size)
    if value.is_nested:
        return move_nested(value, move)
    try:
        return move.quick(value)
    except (IndexError, RuntimeError):
        if is_dtensor(value):
            return with_plain_tensors(move.fn, value)
        if move.quick is move.fn:
            raise
    return move.fn(value)
