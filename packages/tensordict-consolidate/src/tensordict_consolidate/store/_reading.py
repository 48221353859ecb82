"""Reads any rows of any leaves in one atomic round trip."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Size, Tensor

from tensordict_consolidate.common.checks import malformed, parse_json
from tensordict_consolidate.common.errors import TruncatedError, show_key
from tensordict_consolidate.common.pickles import unpickled
from tensordict_consolidate.common.values import decode_values
from tensordict_consolidate.store._catalog import Catalog
from tensordict_consolidate.store._plan import ARGUMENTS_PER_CALL, Plan
from tensordict_consolidate.store._records import (
    Branch,
    Integers,
    ObjectLeaf,
    Path,
    TensorLeaf,
    usable,
)
from tensordict_consolidate.store._rows import Rows, Selection
from tensordict_consolidate.store._scripts import ROWS_MARK
from tensordict_consolidate.store._session import Session
from tensordict_core import LazyStackedTensorDict, UnbatchedTensor
from tensordict_core.backend import Entry, Index, Kind, Level, build, whole

# Ranges this long get a command of their own, since a script would copy them three times.
_LONG_RUN_BYTES = 1 << 15


class RaggedRows(NamedTuple):
    """Rows that differ in shape, because they come from several members of a lazy stack.

    Attributes:
        members: The member of each stored row.
        blocks: By member, the number of its first stored row, and its rows.
    """

    rows: Rows
    members: Integers
    blocks: dict[int, tuple[int, Tensor]]


class Reading:
    """One read of the same rows of many leaves.

    Each ``_add`` method plans an entry, and returns a function that makes it from the replies.
    """

    def __init__(self, session: Session, index: Index) -> None:
        self._session, self._source, self._index = session, session.source, index
        self._plan, self._selection = Plan(session._prefix), Selection(index)
        self._replies: list[Any] = []
        self._ragged: list[tuple[Path, RaggedRows]] = []

    def leaves(
        self, branch: Branch, keys: Iterable[str], planned_on: Catalog | None
    ) -> dict[str, Entry]:
        """Return leaves of one container. Their rows must have one shape."""
        pending = {key: self._add(branch, key, (key,)) for key in keys}
        self._replies = self._session.fetch(self._plan, planned_on)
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
        self._replies = self._session.fetch(self._plan, planned_on)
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
        leaf = usable(entry, parent.batch_size, self._source)
        self._plan.rely_on(leaf)
        if isinstance(leaf, ObjectLeaf):
            return self._add_objects(leaf, parent.batch_size if leaf.shape is None else leaf.shape)
        return self._add_tensor(leaf, self._index.size_of(parent.batch_size), path)

    def _add_tensor(self, leaf: TensorLeaf, size: Size, path: Path) -> Callable[[], Tensor]:
        plan, places = self._plan, []
        rows = (Selection(whole(Size())) if leaf.unbatched else self._selection).rows(leaf)
        pieces = rows.pieces(leaf)
        for piece in pieces:
            key, unit, runs = leaf.page_key(piece.page), piece.unit, piece.runs
            if piece.nbytes >= _LONG_RUN_BYTES * len(runs.bounds):
                bounds = (runs.bounds * unit).tolist()
                places += [plan.ask("GETRANGE", key, start, stop - 1) for start, stop in bounds]
            else:
                places.append(len(plan.steps))
                plan.steps.append((plan.key(key), unit, plan.runs(runs)))
        expected = sum([piece.nbytes for piece in pieces])
        plan.nbytes += expected

        def tensor() -> Tensor:
            data = b"".join([self._replies[place] for place in places])
            if len(data) != expected:
                raise self._missing("bytes", leaf.path)
            value = (
                _ragged(data, leaf, rows)
                if leaf.shapes
                else _arranged(data, leaf.dtype, rows, rows.row_shape(leaf))
            )
            if isinstance(value, RaggedRows):
                self._ragged.append((path, value))
                # It keeps the place of the key until the tree is split by member.
                value = torch.empty((*size, 0))
            value = value.to(self._session.device)
            return UnbatchedTensor(value, size) if leaf.unbatched else value

        return tensor

    def _add_objects(self, leaf: ObjectLeaf, shape: Size) -> Callable[[], Any]:
        ask, key, size = self._plan.ask, f"o:{leaf.name}", self._index.size_of(shape)
        numbers = [] if leaf.is_shared else self._selection.object_rows(shape)
        starts = range(0, len(numbers) if leaf.per_row else 0, ARGUMENTS_PER_CALL)
        base_at = ask("GET", f"d:{leaf.name}")
        own_at = [ask("HMGET", key, *numbers[at : at + ARGUMENTS_PER_CALL]) for at in starts]
        mark_at = ask("HEXISTS", key, ROWS_MARK) if leaf.is_marked else None

        def column() -> Any:
            base = self._base(self._replies[base_at], leaf)
            if leaf.is_shared:
                return build(Level(leaf.kind, size), {"cells": [base]})
            if mark_at is not None and not self._replies[mark_at]:
                raise self._missing("the rows", leaf.path)
            values = self._base_rows(base, leaf, shape, numbers)
            texts = [text for at in own_at for text in self._replies[at]]
            own = {place: text for place, text in enumerate(texts) if isinstance(text, bytes)}
            for place, value in zip(own, self._decoded(own.values(), leaf)):
                values[place] = value
            return build(Level(Kind.COLUMN if size else Kind.OBJECT, size), {"cells": values})

        return column

    def _base(self, data: Any, leaf: ObjectLeaf) -> Any:
        if not isinstance(data, bytes):
            raise self._missing("the values", leaf.path)
        if leaf.encoding == "pickle":
            return unpickled(lambda: data, self._source, leaf.path, self._session._allow_pickle)
        is_tagged = leaf.encoding == "tagged_json"
        return self._decoded([data], leaf)[0] if is_tagged else parse_json(data, self._source)

    def _decoded(self, texts: Iterable[bytes], leaf: ObjectLeaf) -> list[Any]:
        encoded, allowed = [parse_json(t, self._source) for t in texts], self._session._allow_pickle
        return decode_values(encoded, self._source, leaf.path, allow_pickle=allowed)

    def _base_rows(self, base: Any, leaf: ObjectLeaf, shape: Size, numbers: list[int]) -> list[Any]:
        if leaf.encoding != "json_array":
            return [base] * len(numbers)
        if type(base) is not list or shape[:1] != (len(base),):
            raise malformed(self._source, leaf.path, "it does not hold one value for each row")
        inner = shape[1:].numel()
        return [base[number // inner] for number in numbers]

    def _missing(self, what: str, path: Path) -> TruncatedError:
        return TruncatedError(self._source, f"{what} of {show_key(path)} are missing")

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


def _arranged(data: bytes, dtype: torch.dtype, rows: Rows, row_shape: Size) -> Tensor:
    """Return stored rows in the order and the shape that the index asks for."""
    shape = rows.size + row_shape
    if not data:
        return torch.empty(shape, dtype=dtype, device="cpu")
    stored = np.frombuffer(data, np.uint8).reshape(len(rows.stored), -1)
    result = torch.empty((rows.size.numel(), stored.shape[1]), dtype=torch.uint8, device="cpu")
    # Through NumPy, which moves the bytes of every dtype.
    if rows.slots is None:
        result.numpy()[:] = stored
    else:
        stored.take(rows.slots, 0, result.numpy(), "clip")
    return result.view(dtype).view(shape)


def _ragged(data: bytes, leaf: TensorLeaf, rows: Rows) -> Tensor | RaggedRows:
    members = rows.members(leaf)
    present, firsts, counts = np.unique(members, return_index=True, return_counts=True)
    shapes = [rows.row_shape(leaf, member) for member in present]
    if len(set(shapes)) <= 1:
        return _arranged(data, leaf.dtype, rows, shapes[0] if shapes else rows.row_shape(leaf))
    flat = torch.frombuffer(bytearray(data) or bytearray(leaf.dtype.itemsize), dtype=leaf.dtype)
    blocks, start = {}, 0
    for member, first, count, shape in zip(present.tolist(), firsts, counts.tolist(), shapes):
        stop = start + count * shape.numel()
        blocks[member] = (int(first), flat[start:stop].view(count, *shape))
        start = stop
    return RaggedRows(rows, members, blocks)
