"""The JSON at the end of a consolidated file: all that the PyPI release reads or writes."""

from __future__ import annotations

import json
from collections.abc import Sequence
from json.encoder import encode_basestring_ascii as quoted
from typing import Any

import numpy as np

from tensordict_consolidate.block.description import (
    JAGGED,
    LAZY,
    LEVEL,
    Description,
    Frame,
    Slab,
    Tree,
)
from tensordict_consolidate.common import checks
from tensordict_consolidate.common.classes import class_in, tensorclass_text
from tensordict_consolidate.common.errors import ForeignDataError, KeyPath, LimitError, brief
from tensordict_consolidate.common.objects import COLUMN, METADATA, OBJECT

MAX_STACKED_OBJECTS = 10_000_000

_FIELDS = ("cls", "non_tensors", "leaves", "cls_metadata")
_VALUES, _LENGTHS, _OFFSETS = _RAGGED = ("<NJT_VALUES>", "<NJT_LENGTHS>", "<NJT_OFFSETS>")
_EMPTY_STACK = '"non_tensors":{},"leaves":{},"cls_metadata":'


class _CannotHold(Exception):
    """The PyPI release has no way to express this."""


def write_index(description: Description, room: int) -> bytes:
    """Return the index, or one that the PyPI release refuses if it would misread the content."""
    try:
        text = _Writer(description).container(description.tree, is_root=True)
        if len(text) > room:
            raise _CannotHold("this much metadata")
    except _CannotHold as error:
        reason = quoted(f"only tensordict-consolidate reads a file with {error}")
        text = f'{{"cls":{reason},{_EMPTY_STACK}{{}}}}'
    return text.encode()


def read_index(index: Any, nbytes: int, source: object) -> dict[str, Any]:
    """Return an index as a document to validate. It checks only what a document does not say."""
    if type(index) is not dict or "cls" not in index:
        raise ForeignDataError(source, "it ends in JSON, but not that of a consolidated file")
    reader = _Reader(nbytes, source)
    tree = reader.container(index, ())
    tables = {"frames": reader.frames, "slabs": reader.slabs, "objects": reader.objects}
    return {"nbytes": nbytes, "tree": tree, **tables}


def _records(slab: Slab) -> list[str]:
    head, step = f'["{slab.dtype}",{list(slab.shape)},', slab.step
    tail = f",{step - slab.leaf_bytes}]"
    return [f"{head}{start},{start + step}{tail}" for start in slab.starts()]


def _attributes(frame: Frame) -> str:
    size, names, device, locked, _ = frame
    fields = {"device": device and "cpu", "names": names or [None] * len(size)}
    return json.dumps({**fields, "batch_size": size, "is_locked": locked})


def _stack_attributes(dim: int, name: str | None, locked: bool) -> str:
    return json.dumps({"stack_dim": dim, "stack_dim_name": name, "is_locked": locked})


def _json(value: Any) -> str:
    try:
        return json.dumps(value)
    except (TypeError, ValueError):
        raise _CannotHold("a value that is not JSON") from None


class _Writer:
    """Writes text directly: building dictionaries for ``json`` takes three times as long."""

    def __init__(self, description: Description) -> None:
        self.frames, self.objects = description.frames, description.objects
        self.take = [iter(_records(slab)).__next__ for slab in description.slabs]
        self.attributes = [_attributes(frame) for frame in self.frames]
        self.classes = [
            quoted(tensorclass_text(frame.cls) or "TensorDict") for frame in self.frames
        ]

    def container(self, entry: Tree, is_root: bool = False) -> str:
        kind = entry[0]
        if kind == LEVEL:
            return self.level(entry, '"TensorDict"' if is_root else self.classes[entry[1]])
        if kind == LAZY and entry[4]:
            attributes = _stack_attributes(entry[2], entry[3], self.frames[entry[1]].locked)
            members = "".join([f',"{at}":{self.container(m)}' for at, m in enumerate(entry[4])])
            return f'{{"cls":"LazyStackedTensorDict",{_EMPTY_STACK}{attributes}{members}}}'
        if kind == COLUMN and self.objects[entry[2]] and self.frames[entry[1]].batch_size:
            return self.column(self.objects[entry[2]], self.frames[entry[1]].batch_size)
        raise _CannotHold(f"such a {kind} entry")

    def level(self, entry: Tree, cls: str) -> str:
        take, leaves, objects, nested = self.take, [], [], []
        for key, child in zip(entry[2], entry[3]):
            if "<NJT" in key:
                raise _CannotHold(f"the key {key!r}")
            if type(child) is int:
                leaves.append(f"{quoted(key)}:{take[child]()}")
            elif child[0] in (OBJECT, METADATA):
                value, size = self.objects[child[2]][0], self.frames[child[1]].batch_size
                objects.append(f"{quoted(key)}:[{_json(value)},{list(size)},null]")
            elif child[0] == JAGGED:
                values, offsets, *lengths = [take[slab]() for slab in child[2]]
                leaves.append(f"{quoted(_VALUES + key)}:{values}")
                leaves += [f"{quoted(_LENGTHS + key)}:{record}" for record in lengths]
                leaves.append(f"{quoted(_OFFSETS + key)}:{offsets[:-1]},{child[1]}]")
            elif key in _FIELDS:
                raise _CannotHold(f"a child named {key!r}")
            else:
                nested.append(f",{quoted(key)}:{self.container(child)}")
        return (
            f'{{"cls":{cls},"non_tensors":{{{",".join(objects)}}},"leaves":{{{",".join(leaves)}}},'
            f'"cls_metadata":{self.attributes[entry[1]]}{"".join(nested)}}}'
        )

    def column(self, values: list[Any], size: Sequence[int]) -> str:
        rows, nested = "", ""
        if len(size) == 1:
            rows = _json({at: [value, (), None] for at, value in enumerate(values)})[1:-1]
        else:
            step = len(values) // size[0]
            parts = (values[at * step : (at + 1) * step] for at in range(size[0]))
            nested = "".join([f',"{at}":{self.column(p, size[1:])}' for at, p in enumerate(parts)])
        return (
            f'{{"cls":"NonTensorStack","non_tensors":{{{rows}}},"leaves":{{}},'
            f'"cls_metadata":{_stack_attributes(0, None, False)}{nested}}}'
        )


class _Reader:
    def __init__(self, nbytes: int, source: object) -> None:
        self.nbytes, self.source = nbytes, source
        self.frames: list[list[Any]] = []
        self.slabs: list[list[Any]] = []
        self.objects: list[list[Any]] = []
        self.stacked = 0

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

    def container(self, node: Any, path: KeyPath) -> Tree:
        cls, objects, leaves, attributes, nested = self.fields(node, path)
        locked = attributes.get("is_locked") or False
        if cls == "NonTensorStack":
            array = self.stacked_objects(node, path)
            return self.column(COLUMN, array.ravel().tolist(), list(array.shape))
        if cls == "LazyStackedTensorDict":
            if objects or leaves:
                raise self.bad(path, "a lazy stack has entries of its own")
            frame = self.frame([], None, None, locked, None)
            members = [self.container(m, (*path, at)) for at, m in self.numbered(nested, path)]
            dim, name = attributes.get("stack_dim"), attributes.get("stack_dim_name")
            return [LAZY, frame, dim, name, members]
        if cls != "TensorDict" and not class_in(cls):
            raise self.bad(path, f"{brief(cls, 200)} is not a kind of container")
        size, names, device = (attributes.get(f) for f in ("batch_size", "names", "device"))
        frame = self.frame(size, names or None, device, locked, class_in(cls))
        entries = [
            (key, self.column(OBJECT, *self.object_record(record, (*path, key))))
            for key, record in objects.items()
        ]
        entries += self.leaves(leaves, path)
        entries += [(key, self.container(child, (*path, key))) for key, child in nested.items()]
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
                entries.append((key, [JAGGED, parts[1][5] if len(parts[1]) > 5 else 1, slabs]))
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
        self.slabs.append([dtype, shape, 1, start])
        return len(self.slabs) - 1
