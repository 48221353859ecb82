"""Collects writes, and sends them as one step that the server applies whole or not at all.

A large value is first uploaded under a temporary key, in the same round trip, and then renamed.
"""

from __future__ import annotations

import hashlib
import json
import uuid
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Size, Tensor

from tensordict_consolidate.common.checks import check_write_depth
from tensordict_consolidate.common.dtypes import byte_view
from tensordict_consolidate.common.errors import UnstorableError, show_key
from tensordict_consolidate.common.values import encode_value, is_plain_json
from tensordict_consolidate.store._catalog import Catalog, walk
from tensordict_consolidate.store._plan import ARGUMENTS_PER_CALL, Plan, StalePlanError, server_key
from tensordict_consolidate.store._records import (
    Branch,
    Fields,
    Leaf,
    ObjectLeaf,
    Path,
    TensorLeaf,
    parse_leaf,
    usable,
)
from tensordict_consolidate.store._rows import Piece, Selection
from tensordict_consolidate.store._scripts import HEADER_FIELDS, ROWS_MARK, STAMP, WRITE
from tensordict_consolidate.store._server import MEBIBYTE, Command, Server, StoreError
from tensordict_core.backend import Index, Kind, StoredCells

# What a writer that died leaves behind is gone after this long.
_UPLOAD_SECONDS = 3600


class Transaction:
    """The writes of one operation.

    Attributes:
        catalog: The layout as it will be once the writes are applied.
        base: The layout that was planned on.
        written: The names of the leaves whose data on the server is behind.
        stamp: The token of the latest write at the time of the first read, if there was a read.
        confirmed: Whether the server is known to have had the layout that was planned on.
    """

    def __init__(
        self, server: Server, prefix: str, source: str, catalog: Catalog, allow_pickle: bool
    ) -> None:
        self._server, self._prefix, self._source = server, prefix, source
        self._allow_pickle = allow_pickle
        self.confirmed = False
        self.catalog = catalog
        self._begin()

    def _begin(self) -> None:
        self.base = self.catalog
        self._plan = Plan(self._prefix)
        self._uploading: list[Command] = []
        self._uploads: list[int] = []
        # By key: a command, the reply that it must give and its arguments; and the leaf.
        self._checks: dict[int, tuple[tuple[Any, ...], Path]] = {}
        self._replaced: set[str] = set()
        self._selection: Selection | None = None
        self.written: set[str] = set()
        self.stamp: str | None = None

    @property
    def is_empty(self) -> bool:
        return not self._plan.steps and self.catalog is self.base

    def commit(self) -> Catalog:
        """Send the writes, and return the layout that the server has afterwards."""
        if self.catalog is not self.base:
            self._put_header()
        if self.catalog.exists and self.written:
            self._call("SET", STAMP, uuid.uuid4().hex)
        checks = [(name, key, *rest) for key, ((name, *rest), _) in self._checks.items()]
        script = self._plan.command(
            WRITE,
            self.base,
            stamp=self.stamp is not None and (self._plan.key(STAMP), self.stamp),
            checks=checks,
            uploads=self._uploads,
            stores=bool(self.written),
        )
        commands = [*self._uploading, script]
        *uploaded, outcome = self._server.run(commands, atomic=False, nbytes=self._plan.nbytes)
        if outcome == -1:
            raise StalePlanError
        if isinstance(outcome, bytes):
            cause = self._server.explain(outcome.decode(errors="replace"))
            raise StoreError(f"Cannot write to {self._source}, and nothing changed: {cause}")
        if outcome:
            key, (_, path) = list(self._checks.items())[outcome - 1]
            refusals = [self._server.explain(r) for r in uploaded if isinstance(r, Exception)]
            cause = "its data on the server is missing or of another length"
            if key in self._uploads and refusals:
                cause = f"the server refused it: {refusals[0]}"
            raise StoreError(f"Cannot write {show_key(path)} to {self._source}: {cause}")
        self.confirmed = True
        self._begin()
        return self.catalog

    def edit(self, path: Path = ()) -> Branch:
        """Return a container whose entries may be changed. The root's header may be too."""
        if self.catalog is self.base:
            self.catalog = self.base.copy()
            self.catalog.exists = True
        branch = self.catalog.find(path)
        if not isinstance(branch, Branch):
            raise KeyError(f"{show_key(path)} is no longer a container in {self._source}.")
        return branch

    def save_branch(self, path: Path, **changes: Any) -> None:
        """Record a container, after changing some of its attributes."""
        branch = self.edit(path)
        vars(branch).update(changes)
        if path:
            self._call("HSET", "__nodes__", json.dumps(path), json.dumps(branch.record()))

    def put_branch(self, path: Path, branch: Branch) -> None:
        """Put an empty container in the place of whatever is at ``path``."""
        check_write_depth(len(path))
        branch.order = self._vacate(path)
        self.edit(path[:-1]).entries[path[-1]] = branch
        self.save_branch(path)

    def drop(self, path: Path) -> None:
        self._vacate(path)
        self.edit(path[:-1]).entries.pop(path[-1], None)
        # A container with no record of its own would vanish with its last leaf.
        self.save_branch(path[:-1])

    def erase(self) -> None:
        """Delete the whole store, its header too."""
        for key in list(self.edit().entries):
            self.drop((key,))
        self._call("DEL", "__nodes__")
        self._call("DEL", STAMP)
        self.catalog.exists = False

    def put_tensor(
        self,
        path: Path,
        dtype: torch.dtype,
        shape: Sequence[int],
        data: Tensor | None,
        **more: str,
    ) -> TensorLeaf:
        """Put a leaf with the bytes of ``data``, or zeros. ``shape`` is in stored order."""
        fields = {"shape": json.dumps(shape), "dtype": str(dtype)}
        if self.catalog.stack_dim is not None:
            fields |= {"layout": "stack", "homogeneous": "1"}
        memory = None if data is None else byte_view(data)
        nbytes = Size(shape).numel() * dtype.itemsize if memory is None else len(memory)
        if (page := self._server.longest_value(nbytes)) < nbytes:
            fields["page"] = str(page)
        leaf = self._put_leaf(path, fields | more)
        assert isinstance(leaf, TensorLeaf)
        for number in range(leaf.pages):
            start, length = number * page, leaf.page_length(number)
            part = None if memory is None else memory[start : start + length]
            self._set(leaf.page_key(number), length, part, path)
        if leaf.shapes:
            offsets = leaf.offsets.astype("<i8").tobytes()
            self._set(f"d:{leaf.name}:idx", len(offsets), memoryview(offsets), path)
        return leaf

    def put_objects(
        self, path: Path, kind: str, values: list[Any] | StoredCells, batch_size: Size
    ) -> None:
        """Put a non-tensor entry."""
        parent = self.catalog.find(path[:-1])
        fits_parent = isinstance(parent, Branch) and batch_size == parent.batch_size
        shared = kind != Kind.COLUMN
        encoding, base = self._base(values[0] if shared else None, path)
        fields = {"is_non_tensor": "1", "encoding": encoding, "digest": _digest(base)}
        if kind == Kind.METADATA:
            fields["meta_data"] = "1"
        if not shared:
            fields |= {"encoding": "rows", "base": encoding, "marked": "1"}
        if not shared or not fits_parent:
            fields["shape"] = json.dumps(batch_size)
        leaf = self._put_leaf(path, fields)
        self._call("SET", f"d:{leaf.name}", base)
        self._call("DEL", f"o:{leaf.name}")
        if not shared:
            self._call("HSET", f"o:{leaf.name}", ROWS_MARK, "")
            rows = {n: value for n, value in enumerate(values) if value is not None}
            self._put_object_rows(leaf, rows)

    def put_at(self, path: Path, index: Index, value: Any, everywhere: bool = False) -> None:
        """Write some rows of a leaf. ``everywhere`` fills rows of any shapes with one number."""
        parent, found = self.catalog.find(path[:-1]), self.catalog.find(path)
        if not isinstance(parent, Branch) or not isinstance(found, Leaf):
            raise KeyError(f"{show_key(path)} is no longer a leaf in {self._source}.")
        leaf = usable(found, parent.batch_size, self._source)
        if parent.batch_size[: len(index.source)] != index.source[: len(parent.batch_size)]:
            raise RuntimeError(f"The batch size of {self._source} is now {parent.batch_size}.")
        if self._selection is None or self._selection.index is not index:
            self._selection = Selection(index)
        self._rely_on(leaf)
        self.written.add(leaf.name)
        if isinstance(leaf, ObjectLeaf):
            self._write_objects(leaf, parent.batch_size, self._selection, value)
        elif everywhere:
            pieces = self._selection.rows(leaf).pieces(leaf, MEBIBYTE)
            count = sum(piece.nbytes for piece in pieces) // leaf.dtype.itemsize
            self._scatter(leaf, pieces, byte_view(value.expand(count)))
        else:
            self._write_rows(leaf, self._selection, value)

    def _write_rows(self, leaf: TensorLeaf, selection: Selection, value: Tensor) -> None:
        rows = selection.rows(leaf)
        members = np.unique(rows.members(leaf)) if leaf.shapes else [0]
        for member in members:
            shape = rows.size + rows.row_shape(leaf, member)
            if value.shape != shape or value.dtype != leaf.dtype:
                raise RuntimeError(
                    f"Cannot write {value.dtype} of shape {list(value.shape)} to rows of "
                    f"{show_key(leaf.path)} that are {leaf.dtype} of shape {list(shape)}."
                )
        if not value.numel():
            return
        data = byte_view(value)
        if rows.slots is not None:
            # Of a row that is named twice, the last value counts.
            last = np.empty(len(rows.stored), np.int64)
            last[rows.slots] = np.arange(len(rows.slots))
            data = np.frombuffer(data, np.uint8).reshape(len(rows.slots), -1)[last].ravel().data
        self._scatter(leaf, rows.pieces(leaf, MEBIBYTE), data)

    def _scatter(self, leaf: TensorLeaf, pieces: list[Piece], data: memoryview) -> None:
        plan, start = self._plan, 0
        for piece in pieces:
            key = plan.key(leaf.page_key(piece.page))
            if leaf.name not in self._replaced:
                self._checks[key] = (("STRLEN", leaf.page_length(piece.page)), leaf.path)
            argument = plan.argument(data[start : start + piece.nbytes])
            plan.steps.append(("SETRANGE", key, argument, piece.unit, plan.runs(piece.runs)))
            start += piece.nbytes
        plan.nbytes += start

    def _write_objects(
        self, leaf: ObjectLeaf, batch_size: Size, selection: Selection, column: Any
    ) -> None:
        shape = batch_size if leaf.shape is None else leaf.shape
        if column._is_shared_object and leaf.is_shared:
            if selection.index.items == ():
                self.put_objects(leaf.path, leaf.kind, [column.data], shape)
                return
            if _digest(self._base(column.data, leaf.path)[1]) == leaf.fields.get("digest"):
                return
        rows_key = f"o:{leaf.name}"
        if not leaf.per_row:
            promoted = {"encoding": "rows", "base": leaf.encoding, "marked": "1"}
            self._record(
                leaf.path, leaf.name, leaf.fields | promoted | {"shape": json.dumps(shape)}
            )
            self._call("DEL", rows_key)
            self._call("HSET", rows_key, ROWS_MARK, "")
            self._replaced.add(leaf.name)
        elif leaf.is_marked and leaf.name not in self._replaced:
            self._checks[self._plan.key(rows_key)] = (("HEXISTS", 1, ROWS_MARK), leaf.path)
        numbers = selection.object_rows(shape)
        self._put_object_rows(leaf, dict(zip(numbers, column._flat(), strict=True)))

    def _put_object_rows(self, leaf: Leaf, rows: dict[int, Any]) -> None:
        pairs = [x for n, value in rows.items() for x in (n, self._text(value, leaf.path))]
        for start in range(0, len(pairs), ARGUMENTS_PER_CALL):
            self._call("HSET", f"o:{leaf.name}", *pairs[start : start + ARGUMENTS_PER_CALL])

    def _base(self, value: Any, path: Path) -> tuple[str, str]:
        """Return the name of the plainest encoding that keeps a value, and the value in it."""
        is_plain = is_plain_json(value)
        return "json" if is_plain else "tagged_json", self._text(value, path, is_plain)

    def _text(self, value: Any, path: Path, is_plain: bool = False) -> str:
        value = value if is_plain else encode_value(value, path, allow_pickle=self._allow_pickle)
        text = json.dumps(value)
        if (limit := self._server.longest_value(len(text))) < len(text):
            raise UnstorableError(
                f"Cannot store {show_key(path)}: an object in it takes {len(text)} bytes, and "
                f"one value on this server holds {limit}."
            )
        return text

    def _put_leaf(self, path: Path, fields: Fields) -> Leaf:
        """Make ``fields`` the record at ``path``. The layout stays if it is that already."""
        fields["tag"] = _digest(json.dumps(fields))
        old = self.catalog.find(path)
        if isinstance(old, Leaf) and fields.items() <= old.fields.items():
            self._rely_on(old)
            leaf = old
        else:
            order = self._vacate(path)
            fields |= {"key": json.dumps(path), "order": str(order)}
            leaf = self._record(path, self.catalog.free_name(path), fields)
        self._replaced.add(leaf.name)
        self.written.add(leaf.name)
        return leaf

    def _record(self, path: Path, name: str, fields: Fields) -> Leaf:
        parent = self.edit(path[:-1])
        leaf = parse_leaf(path, name, fields, self.catalog.stack_dim, self._source)
        parent.entries[path[-1]] = usable(leaf, parent.batch_size, self._source)
        self.catalog.leaf_names.add(name)
        # A record that was left behind must not lend this one its fields.
        self._call("DEL", f"m:{name}")
        self._call("HSET", f"m:{name}", *[text for pair in fields.items() for text in pair])
        self._call("SADD", "__keys__", server_key("", name))
        return leaf

    def _vacate(self, path: Path) -> int:
        """Delete the data at and below ``path``. Return the order of an entry put there."""
        siblings = self.edit(path[:-1]).entries
        old = siblings.get(path[-1])
        if old is None:
            return next(reversed(siblings.values())).order + 1 if siblings else 1
        for place, entry in walk(old, path):
            if isinstance(entry, Branch):
                self._call("HDEL", "__nodes__", json.dumps(place))
                continue
            for key in [*entry.value_keys(), f"m:{entry.name}"]:
                self._call("DEL", key)
            self._call("SREM", "__keys__", server_key("", entry.name))
            self.catalog.leaf_names.discard(entry.name)
        return old.order

    def _rely_on(self, leaf: Leaf) -> None:
        if self.base.find(leaf.path) is leaf:
            self._plan.rely_on(leaf)

    def _set(self, key: str, length: int, data: memoryview | None, path: Path) -> None:
        """Set a whole value: to ``data``, or to zeros, which the server makes."""
        if not length or (data is not None and length <= MEBIBYTE // 4):
            self._call("SET", key, data or b"")
            return
        temporary = f"upload:{uuid.uuid4().hex}"
        name = server_key(self._prefix, temporary)
        self._uploading.append(("SET", name, b"", "EX", _UPLOAD_SECONDS))
        if data is None:
            self._uploading.append(("SETRANGE", name, length - 1, b"\0"))
        else:
            # In slices, since the timeout applies to each. One that fails shows in the length.
            starts = range(0, length, MEBIBYTE)
            self._uploading += [("APPEND", name, data[at : at + MEBIBYTE]) for at in starts]
        upload = self._plan.key(temporary)
        self._plan.nbytes += length
        self._uploads.append(upload)
        self._checks[upload] = (("STRLEN", length), path)
        self._plan.steps.append(("RENAME", upload, self._plan.key(key)))

    def _put_header(self) -> None:
        catalog = self.catalog
        catalog.version = uuid.uuid4().hex if catalog.exists else ""
        header = catalog.header() if catalog.exists else {}
        if header != (self.base.header() if self.base.exists else {}):
            for name in HEADER_FIELDS:
                self._call("DEL", f"__{name}__")
            for name, text in header.items():
                self._call("SET", f"__{name}__", text)
        if catalog.exists:
            self._call("SET", "__version__", catalog.version + catalog.backup())
        else:
            self._call("DEL", "__version__")

    def _call(self, command: str, key: str, *arguments: Any) -> None:
        first = self._plan.argument(*arguments)
        self._plan.steps.append((command, self._plan.key(key), first, first + len(arguments) - 1))


def _digest(text: str) -> str:
    return hashlib.blake2b(text.encode(), digest_size=12).hexdigest()
