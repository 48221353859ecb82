"""Reads any rows of any leaves in one atomic round trip."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Size, Tensor

from tensordict_consolidate.common.checks import malformed
from tensordict_consolidate.common.errors import TruncatedError, show_key
from tensordict_consolidate.store._catalog import Catalog
from tensordict_consolidate.store._objects import decode_base, decode_rows
from tensordict_consolidate.store._plan import ARGUMENTS_PER_CALL, Plan, StalePlanError, server_key
from tensordict_consolidate.store._records import Integers, ObjectLeaf, TensorLeaf
from tensordict_consolidate.store._rows import Rows, Selection
from tensordict_consolidate.store._scripts import READ, ROWS_MARK
from tensordict_consolidate.store._server import Server, StoreError, StoreUnavailableError
from tensordict_core.backend import Kind, Level, build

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
    """Each ``add_`` method returns a function that gives the value, once ``run`` has returned."""

    def __init__(self, prefix: str, source: str, allow_pickle: bool) -> None:
        self._plan = Plan(prefix)
        self._source = source
        self._allow_pickle = allow_pickle
        self._commands: list[tuple[Any, ...]] = []
        self._gathered: list[bytes] = []
        self._replies: list[Any] = []

    def run(self, server: Server, layout: Catalog | None) -> None:
        plan = self._plan
        plain = [(name, server_key(plan.prefix, key), *rest) for name, key, *rest in self._commands]
        try:
            script = plan.command(READ, layout, commands=[])
            gathered, *replies = server.run([script, *plain], nbytes=plan.nbytes)
        except StoreError as error:
            if not plain or isinstance(error, StoreUnavailableError):
                raise
            # A full server refuses MULTI, and still runs a script that only reads.
            inner = [(name, plan.key(key), *rest) for name, key, *rest in self._commands]
            (gathered,) = server.run(
                [plan.command(READ, layout, commands=inner)], nbytes=plan.nbytes
            )
            replies = gathered and gathered[len(plan.steps) :]
        if not isinstance(gathered, list):
            raise StalePlanError
        self._gathered += gathered
        self._replies += replies

    def add_tensor(self, leaf: TensorLeaf, rows: Rows) -> Callable[[], Tensor | RaggedRows]:
        self._plan.rely_on(leaf)
        places: list[tuple[list[bytes], int]] = []
        expected = 0
        for piece in rows.pieces(leaf):
            key, unit, runs = leaf.page_key(piece.page), piece.unit, piece.runs
            expected += piece.nbytes
            if piece.nbytes >= _LONG_RUN_BYTES * len(runs.bounds):
                for start, stop in runs.bounds.tolist():
                    number = self._command("GETRANGE", key, start * unit, stop * unit - 1)
                    places.append((self._replies, number))
            else:
                places.append((self._gathered, len(self._plan.steps)))
                self._plan.steps.append((self._plan.key(key), unit, self._plan.runs(runs)))
        self._plan.nbytes += expected

        def tensor() -> Tensor | RaggedRows:
            parts = [replies[number] for replies, number in places]
            if sum(map(len, parts)) != expected:
                raise TruncatedError(self._source, f"bytes of {show_key(leaf.path)} are missing")
            if leaf.shapes:
                return _ragged(b"".join(parts), leaf, rows)
            return _arranged(b"".join(parts), leaf.dtype, rows, rows.row_shape(leaf))

        return tensor

    def add_objects(self, leaf: ObjectLeaf, shape: Size, selection: Selection) -> Callable[[], Any]:
        self._plan.rely_on(leaf)
        size = selection.index.size_of(shape)
        base_at = self._command("GET", f"d:{leaf.name}")
        numbers = [] if leaf.is_shared else selection.object_rows(shape)
        starts = range(0, len(numbers) if leaf.per_row else 0, ARGUMENTS_PER_CALL)
        own_at = [
            self._command("HMGET", f"o:{leaf.name}", *numbers[at : at + ARGUMENTS_PER_CALL])
            for at in starts
        ]
        mark_at = self._command("HEXISTS", f"o:{leaf.name}", ROWS_MARK) if leaf.is_marked else None

        def column() -> Any:
            base = decode_base(self._replies[base_at], leaf, self._source, self._allow_pickle)
            if leaf.is_shared:
                return build(Level(leaf.kind, size), {"cells": [base]})
            if mark_at is not None and not self._replies[mark_at]:
                raise TruncatedError(self._source, f"the rows of {show_key(leaf.path)} are missing")
            values = self._base_rows(base, leaf, shape, numbers)
            texts = [text for at in own_at for text in self._replies[at]]
            own = {place: text for place, text in enumerate(texts) if isinstance(text, bytes)}
            decoded = decode_rows([*own.values()], leaf.path, self._source, self._allow_pickle)
            for place, value in zip(own, decoded):
                values[place] = value
            return build(Level(Kind.COLUMN if size else Kind.OBJECT, size), {"cells": values})

        return column

    def _base_rows(self, base: Any, leaf: ObjectLeaf, shape: Size, numbers: list[int]) -> list[Any]:
        if leaf.encoding != "json_array":
            return [base] * len(numbers)
        if type(base) is not list or shape[:1] != (len(base),):
            raise malformed(self._source, leaf.path, "it does not hold one value for each row")
        inner = shape[1:].numel()
        return [base[number // inner] for number in numbers]

    def _command(self, name: str, key: str, *arguments: Any) -> int:
        self._commands.append((name, key, *arguments))
        return len(self._commands) - 1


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
