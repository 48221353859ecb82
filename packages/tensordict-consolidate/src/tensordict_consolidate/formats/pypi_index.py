"""The JSON at the end of a consolidated file: all that the PyPI release reads or writes."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from json.encoder import encode_basestring_ascii as quoted
from typing import Any

import numpy as np

from tensordict_consolidate.block.cache import recall, remember
from tensordict_consolidate.block.layout import LEVEL, Description, Entry, Frame, Layout, Tree
from tensordict_consolidate.common import checks
from tensordict_consolidate.common.errors import (
    ForeignDataError,
    KeyPath,
    LimitError,
    UnstorableError,
    brief,
)
from tensordict_core.backend import Kind, class_name

MAX_STACKED_OBJECTS = 10_000_000

_FIELDS = ("cls", "non_tensors", "leaves", "cls_metadata")
_VALUES, _LENGTHS, _OFFSETS = _RAGGED = ("<NJT_VALUES>", "<NJT_LENGTHS>", "<NJT_OFFSETS>")
_EMPTY_STACK = '"non_tensors":{},"leaves":{},"cls_metadata":'


class _CannotHold(Exception):
    """The PyPI release has no way to express this."""


def write_index(description: Description, room: int, required: bool) -> bytes:
    """Return the index, or one that the PyPI release refuses if it would misread the content.

    Raises:
        UnstorableError: In place of the latter, if one that it reads is ``required``.
    """
    layout, frames, objects = description
    try:
        pieces = recall((_Writer, layout, frames)) or _Writer(layout, frames).pieces()
        if objects:
            pieces = pieces.copy()
            pieces[1::2] = [_objects(description, int(at)) for at in pieces[1::2]]
        if len(index := b"".join(pieces)) > room:
            raise _CannotHold("this much metadata")
    except _CannotHold as error:
        if required:
            raise UnstorableError(
                f"Cannot write the portable form: the PyPI release reads no file with {error}."
            ) from None
        return refusal(str(error))
    return index


def refusal(content: str) -> bytes:
    """Return an index with a class that the PyPI release lacks, whose name tells its user why."""
    reason = quoted(f"only tensordict-consolidate reads a file with {content}")
    return f'{{"cls":{reason},{_EMPTY_STACK}{{}}}}'.encode()


def read_index(index: Any, nbytes: int, source: object) -> dict[str, Any]:
    """Return an index as a document to validate. It checks only what a document does not say."""
    if type(index) is not dict or "cls" not in index:
        raise ForeignDataError(source, "it ends in JSON, but not that of a consolidated file")
    reader = _Reader(nbytes, source)
    tree = reader.container(index, (), None)
    tables = {"frames": reader.frames, "slabs": reader.slabs, "objects": reader.objects}
    return {"nbytes": nbytes, "tree": tree, "end": reader.end, **tables}


def _class_text(cls: Any) -> str:
    """The PyPI release stores the ``repr`` of a tensorclass, and no other class."""
    return (
        f"<class '{class_name(cls)}'>" if getattr(cls, "_is_tensorclass", False) else "TensorDict"
    )


def _attributes(frame: Frame) -> str:
    size, names, device, locked, _ = frame
    fields = {"device": device and "cpu", "names": names or [None] * len(size)}
    return json.dumps({**fields, "batch_size": size, "is_locked": locked})


def _stack_attributes(dim: int, name: str | None, locked: bool) -> str:
    return json.dumps({"stack_dim": dim, "stack_dim_name": name, "is_locked": locked})


def _json(value: Any) -> str:
    try:
        return json.dumps(value, ensure_ascii=False)
    except (TypeError, ValueError):
        raise _CannotHold("a value that is not JSON") from None


def _objects(description: Description, at: int) -> bytes:
    _, (kind, frame, _, _) = description.layout.objects[at]
    values, size = list(description.objects[at]), description.frames[frame].batch_size
    text = (
        _column(values, size) if kind == Kind.COLUMN else f"[{_json(values[0])},{list(size)},null]"
    )
    return text.encode(errors="backslashreplace")  # For a lone surrogate, that is JSON's escape.


def _column(values: list[Any], size: Sequence[int]) -> str:
    rows, nested = "", ""
    if len(size) == 1:
        rows = _json({at: [value, (), None] for at, value in enumerate(values)})[1:-1]
    else:
        step = len(values) // size[0]
        parts = (values[at * step : (at + 1) * step] for at in range(size[0]))
        nested = "".join([f',"{at}":{_column(part, size[1:])}' for at, part in enumerate(parts)])
    return (
        f'{{"cls":"NonTensorStack","non_tensors":{{{rows}}},"leaves":{{}},'
        f'"cls_metadata":{_stack_attributes(0, None, False)}{nested}}}'
    )


class _Writer:
    """Writes text directly: building dictionaries for ``json`` takes three times as long."""

    def __init__(self, layout: Layout, frames: tuple[Frame, ...]) -> None:
        self.layout, self.frames, self.records = layout, frames, []
        for dtype, shape, rows, start, _, size, step in layout.slabs:
            head, starts = f'["{dtype}",{list(shape)},', [start + row * step for row in range(rows)]
            self.records += [f"{head}{at},{at + step},{step - size}]" for at in starts]
        self.attributes = list(map(_attributes, frames))
        self.classes = [quoted(_class_text(frame.cls)) for frame in frames]

    def pieces(self) -> list[bytes]:
        """Return the index, in which every second piece is the position of objects to put there."""
        text = self.container(self.layout.root, is_root=True).encode()
        key, size = (_Writer, self.layout, self.frames), len(text) + self.layout.footprint
        return remember(key, text.split(b"\0"), size)

    def container(self, entry: Entry, is_root: bool = False) -> str:
        kind, frame, parts, detail = entry
        if kind == LEVEL:
            return self.level(entry, '"TensorDict"' if is_root else self.classes[frame])
        if kind == Kind.LAZY and parts:
            attributes = _stack_attributes(detail[0], detail[1], self.frames[frame].locked)
            members = "".join([f',"{at}":{self.container(m)}' for at, m in parts.items()])
            return f'{{"cls":"LazyStackedTensorDict",{_EMPTY_STACK}{attributes}{members}}}'
        if kind == Kind.COLUMN and all(self.frames[frame].batch_size or [0]):
            return f"\0{detail}\0"
        raise _CannotHold(f"such a {kind} entry")

    def level(self, entry: Entry, cls: str) -> str:
        records, leaves, objects, nested = self.records, [], [], []
        for key, child in entry.parts.items():
            if "<NJT" in key:
                raise _CannotHold(f"the key {key!r}")
            if type(child) is int:
                leaves.append(f"{quoted(key)}:{records[child]}")
            elif child.kind in (Kind.OBJECT, Kind.METADATA):
                objects.append(f"{quoted(key)}:\0{child.detail}\0")
            elif child.kind == Kind.JAGGED:
                values, offsets, *lengths = [records[part] for part in child.parts.values()]
                leaves.append(f"{quoted(_VALUES + key)}:{values}")
                leaves += [f"{quoted(_LENGTHS + key)}:{record}" for record in lengths]
                leaves.append(f"{quoted(_OFFSETS + key)}:{offsets[:-1]},{child.detail}]")
            elif key in _FIELDS:
                raise _CannotHold(f"a child named {key!r}")
            else:
                nested.append(f",{quoted(key)}:{self.container(child)}")
        return (
            f'{{"cls":{cls},"non_tensors":{{{",".join(objects)}}},"leaves":{{{",".join(leaves)}}},'
            f'"cls_metadata":{self.attributes[entry.frame]}{"".join(nested)}}}'
        )


class _Reader:
    def __init__(self, nbytes: int, source: object) -> None:
        self.nbytes, self.source = nbytes, source
        self.frames: list[list[Any]] = []
        self.slabs: list[list[Any]] = []
        self.objects: list[list[Any]] = []
        self.stacked = self.end = 0

    def bad(self, path: KeyPath, cause: str) -> Exception:
        return checks.malformed(self.source, path, cause)

    def fields(self, node: Any, path: KeyPath) -> tuple[str, Any, Any, Any, dict[str, Any]]:
        """Return the class, objects, leaves, attributes and children of a node."""
        checks.check_depth(path, self.source)
        if type(node) is not dict or [type(node.get(f)) for f in _FIELDS] != [str, *[dict] * 3]:
            raise self.bad(path, f"{brief(node)} is not a container")
        nested = {key: child for key, child in node.items() if key not in _FIELDS}
        return node["cls"], node["non_tensors"], node["leaves"], node["cls_metadata"], nested

    def frame(self, *record: Any) -> int:
        # Neighbours mostly agree. Compared as text, because ``True == 1``.
        if not self.frames or repr(self.frames[-1]) != repr(list(record)):
            self.frames.append(list(record))
        return len(self.frames) - 1

    def container(self, node: Any, path: KeyPath, outer: Any) -> Tree:
        cls, objects, leaves, attributes, nested = self.fields(node, path)
        locked = attributes.get("is_locked") or False
        if cls == "NonTensorStack":
            array = self.stacked_objects(node, path)
            return self.column(Kind.COLUMN, array.ravel().tolist(), list(array.shape))
        if cls == "LazyStackedTensorDict":
            if objects or leaves:
                raise self.bad(path, "a lazy stack has entries of its own")
            dim, name = attributes.get("stack_dim"), attributes.get("stack_dim_name")
            inner: list[Any] = []
            if (
                not nested
                and type(dim) is int
                and type(outer) is list
                and 0 in outer[dim : dim + 1]
            ):
                inner = [*outer[:dim], *outer[dim + 1 :]]
            elif not nested:  # A stack with no member has no batch size there, and is read as [0].
                dim = 0
            frame = self.frame(inner, None, None, locked, None)
            members = self.numbered(nested, path) if nested else []
            trees = [self.container(member, (*path, at), None) for at, member in members]
            return [Kind.LAZY, frame, dim, name, trees]
        typed = re.fullmatch("<class '(.+)'>", cls)
        if cls != "TensorDict" and not typed:
            raise self.bad(path, f"{brief(cls, 200)} is not a kind of container")
        size, names, device = (attributes.get(f) for f in ("batch_size", "names", "device"))
        frame = self.frame(size, names or None, device, locked, typed and typed[1])
        entries = [
            (key, self.column(Kind.OBJECT, *self.object_record(record, (*path, key))))
            for key, record in objects.items()
        ]
        entries += self.leaves(leaves, path)
        entries += [(key, self.container(c, (*path, key), size)) for key, c in nested.items()]
        return [LEVEL, frame, [key for key, _ in entries], [entry for _, entry in entries]]

    def numbered(self, members: dict[str, Any], path: KeyPath) -> list[tuple[int, Any]]:
        if not members or any(str(at) not in members for at in range(len(members))):
            raise self.bad(path, f"its members {brief(list(members))} are not numbered from 0")
        return [(at, members[str(at)]) for at in range(len(members))]

    def object_record(self, record: Any, path: KeyPath) -> tuple[list[Any], Any]:
        if type(record) is not list or len(record) not in (2, 3):
            raise self.bad(path, f"{brief(record)} is not a value and a batch size")
        return [record[0]], record[1]

    def column(self, kind: str, values: list[Any], size: Any) -> Tree:
        self.objects.append(values)
        return [kind, self.frame(size, None, None, False, None), len(self.objects) - 1]

    def stacked_objects(self, node: Any, path: KeyPath) -> Any:
        """Return a stack of objects, or of such stacks, as an array."""
        cls, objects, leaves, attributes, nested = self.fields(node, path)
        if cls != "NonTensorStack" or leaves or not objects.keys().isdisjoint(nested):
            raise self.bad(path, "a stack of objects holds something else")
        rows = []
        for at, member in self.numbered({**objects, **nested}, path):
            if str(at) in nested:
                rows.append(self.stacked_objects(member, (*path, at)))
                continue
            (value,), size = self.object_record(member, (*path, at))
            size = checks.read_shape(size, self.source, path)
            self.stacked += size.numel()
            if self.stacked > MAX_STACKED_OBJECTS or len(size) > 16:
                raise LimitError(self.source, f"it stacks over {MAX_STACKED_OBJECTS} objects")
            rows.append(np.empty(size, object))
            rows[-1].fill(value)
        dim, ndim = attributes.get("stack_dim"), rows[0].ndim
        if type(dim) is not int or not 0 <= dim <= ndim < 31 or len({r.shape for r in rows}) > 1:
            raise self.bad(path, f"its members do not stack along {brief(dim)}")
        return np.stack(rows, dim)

    def leaves(self, records: dict[str, Any], path: KeyPath) -> list[tuple[str, Tree]]:
        entries: list[tuple[str, Tree]] = []
        for name, record in records.items():
            if not name.startswith(_RAGGED):
                entries.append((name, self.slab(record, (*path, name))))
                continue
            key = name.partition(">")[2]
            parts = [records.get(prefix + key) for prefix in (_VALUES, _OFFSETS, _LENGTHS)]
            if parts[0] is None or parts[1] is None:
                raise self.bad((*path, key), "a jagged tensor lacks its values or its offsets")
            if name.startswith(_VALUES):
                slabs = [self.slab(part, (*path, key)) for part in parts if part is not None]
                entries.append((key, [Kind.JAGGED, parts[1][5] if len(parts[1]) > 5 else 1, slabs]))
        return entries

    def slab(self, record: Any, path: KeyPath) -> int:
        if type(record) is not list or [type(item) for item in record[2:5]] != [int] * 3:
            raise self.bad(path, f"{brief(record)} is not the record of a tensor")
        dtype, shape, start, stop, pad = record[:5]
        width = checks.read_dtype(dtype, self.source, path).itemsize
        size = checks.read_shape(shape, self.source, path).numel() * width
        if pad < 0 or stop - pad - start != size or stop > self.nbytes:
            raise self.bad(
                path,
                f"the bytes {brief(start)} to {brief(stop)}, less {brief(pad)} of padding, are not "
                f"the {size} of its shape within the {self.nbytes} of data",
            )
        self.end = max(self.end, stop)
        self.slabs.append([dtype, shape, 1, start])
        return len(self.slabs) - 1
