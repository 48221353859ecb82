"""The structure of a tensordict, as the metadata of a safetensors file holds it.

This is the JSON of the PyPI release. What that release cannot save uses fields that it does not
know: ``members``, ``objects``, ``jagged`` and ``nested``.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Size, Tensor

from tensordict_consolidate.common import checks
from tensordict_consolidate.common.dtypes import CPU, check_storable
from tensordict_consolidate.common.errors import KeyPath, MetadataError, brief, show_key
from tensordict_consolidate.common.ragged import (
    JAGGED_PARTS,
    check_jagged_rows,
    jagged_shape,
    nested_rows,
    stack_level,
)
from tensordict_consolidate.common.streaming import Source, source_of, unread_entries
from tensordict_consolidate.common.values import decode_values, encode_values, is_plain_json
from tensordict_consolidate.formats.safetensors_file import METADATA, check_tensor
from tensordict_core import UnbatchedTensor
from tensordict_core.backend import (
    Entry,
    Kind,
    Level,
    Node,
    Stub,
    build,
    class_name,
    is_branch,
    is_dense_tensor,
    leaf_shape,
    restore_class,
    split,
)

# Cutting a stack into members makes objects for which a file need not hold a single byte. A file
# gets this many, and one more for each byte of its tensors, up to the most.
_FREE_PIECES = 10_000
_MOST_PIECES = 5_000_000


class StructureWriter:
    """Describes a tree, and gathers its tensors under their names in ``tensors``."""

    def __init__(self) -> None:
        self.tensors: dict[str, Source] = {}
        self._paths: dict[str, KeyPath] = {}

    def root(self, node: Node) -> dict[str, Any]:
        """Return the record of a whole tree."""
        record = self._entry(node, ())
        container: dict[str, Any] = record.get("td", record)
        return container

    def _add(self, leaf: Tensor | Source, path: KeyPath) -> str:
        """Name a tensor as a state dict would."""
        name = ".".join(map(str, path))
        if name in self._paths or name == METADATA:
            rival = show_key(self._paths[name]) if name in self._paths else "the file's metadata"
            raise ValueError(f"{show_key(path)} and {rival} would both be named {name!r}.")
        if isinstance(leaf, Tensor):
            check_storable(leaf, path)
            leaf = source_of(leaf)
        check_tensor(name, leaf, path)
        self.tensors[name], self._paths[name] = leaf, path
        return name

    def _entry(self, entry: Entry, path: KeyPath) -> dict[str, Any]:
        if isinstance(entry, Source) or is_dense_tensor(entry):
            return {"tensor": self._add(entry, path)}
        if is_branch(entry):
            return {"td": self._container(entry, path)}
        level, parts = split(entry, compact=True)
        if level.kind == Kind.UNBATCHED:
            return {"tensor": self._add(parts["data"], path), "unbatched": True}
        if level.kind == Kind.NESTED:
            return {"nested": self._add(parts["values"], path), "shapes": parts["sizes"].tolist()}
        if level.kind == Kind.JAGGED:
            names = [self._add(part, (*path, key)) for key, part in parts.items()]
            return {"jagged": names, "ragged_dim": level.dim}
        values, more = list(parts["cells"]), {"kind": level.kind, "batch_size": level.batch_size}
        if level.kind != Kind.COLUMN and is_plain_json(values[0]):
            return {"non_tensor": values[0], **more}
        return {"objects": encode_values(values, path), **more}

    def _container(self, node: Node, path: KeyPath, in_stack: bool = False) -> dict[str, Any]:
        checks.check_write_depth(len(path))
        level, parts = split(node, read=False)
        record: dict[str, Any] = {"batch_size": level.batch_size, "names": level.names}
        if level.kind == Kind.LAZY:
            record["stack_dim"] = level.dim
            in_stack = in_stack or _are_alike(list(parts.values()), len(path) + 1)
        if level.kind == Kind.LAZY and not in_stack:
            members = [self._container(member, (*path, at)) for at, member in parts.items()]
            inner = (*level.batch_size[: level.dim], *level.batch_size[level.dim + 1 :])
            record |= {"batch_size": () if members else inner, "names": None, "members": members}
            record["stack_dim_name"] = level.names and level.names[level.dim]
        else:
            record["keys"] = {
                key: {"td": self._container(entry, (*path, key), in_stack)}
                if is_branch(entry)
                else self._entry(entry, (*path, key))
                for key, entry in unread_entries(node).items()
            }
        if getattr(level.cls, "_is_tensorclass", False):
            record["class"] = f"<class '{class_name(level.cls or '')}'>"
        elif level.cls is not None:
            record["typed"] = class_name(level.cls)
        return record


def _are_alike(members: Sequence[Node], depth: int) -> bool:
    """Tell whether members hold the same plain tensors, so that each key is one stack."""
    first = _form(members[0], depth) if members else None
    return first is not None and all(_form(member, depth) == first for member in members[1:])


def _form(entry: Entry, depth: int) -> object:
    if isinstance(entry, Stub):
        return None if entry.dtype is None else (entry.dtype, entry.shape, entry.device)
    if is_dense_tensor(entry):
        is_plain = entry.layout is torch.strided and not (entry.is_meta or entry.is_quantized)
        return (entry.dtype, entry.shape, entry.device) if is_plain else None
    if not is_branch(entry):
        return None
    checks.check_write_depth(depth)
    level, parts = split(entry, read=False)
    forms = {key: _form(part, depth + 1) for key, part in parts.items()}
    if level.kind != Kind.DENSE or level.cls is not None or None in forms.values():
        return None
    return level.batch_size, level.names, list(forms.items())


def tree_of_names(tensors: Mapping[str, Tensor]) -> Entry:
    """Return the tree of a file with no structure: names split at dots, unless they collide."""
    flat = dict(sorted(tensors.items()))
    root: dict[str, Any] = {}
    for name, tensor in flat.items():
        *parents, key = name.split(".", checks.MAX_DEPTH)
        level: Any = root
        for parent in parents:
            level = level.setdefault(parent, {}) if type(level) is dict else level
        if type(level) is not dict or key in level:
            return _tree(flat)
        level[key] = tensor
    return _tree(root)


def _tree(level: dict[str, Any]) -> Entry:
    parts = {key: _tree(part) if type(part) is dict else part for key, part in level.items()}
    return build(Level(Kind.DENSE), parts)


class StructureReader:
    """Checks a structure against the tensors of its file, and builds the tree.

    Args:
        load: Gives the tensors by name: with their data if it is passed true, or else on ``meta``.
        read: Whether the data of dense tensors is wanted.
        source: The file, for messages.
    """

    def __init__(self, load: Callable[[bool], dict[str, Tensor]], read: bool, source: str) -> None:
        self._load, self._source = load, source
        self._unused = load(read)
        self._offsets: list[Tensor] = []
        nbytes = sum(tensor.nbytes for tensor in self._unused.values())
        self._spare_pieces = min(_FREE_PIECES + nbytes, _MOST_PIECES)
        self._entries_read = 0

    def root(self, record: Any) -> Entry:
        """Return the whole tree."""
        is_column = type(record) is dict and "kind" in record
        tree = self._entry(record if is_column else {"td": record}, Size(), ())
        if self._unused:
            raise MetadataError(self._source, f"no entry holds {brief(list(self._unused))}")
        return tree

    def _bad(self, path: KeyPath, cause: str) -> MetadataError:
        return checks.malformed(self._source, path, cause)

    def _take(self, name: Any, path: KeyPath, needs_data: bool = False) -> Tensor:
        """Return a tensor of the file, which no other entry may have taken."""
        if type(name) is not str or name not in self._unused:
            raise self._bad(path, f"it has no tensor {brief(name)} of its own")
        if needs_data and self._unused[name].is_meta:
            self._unused = {k: v for k, v in self._load(True).items() if k in self._unused}
        return self._unused.pop(name)

    def _entry(self, record: Any, outer: Size, path: KeyPath, in_stack: bool = False) -> Entry:
        """Return any entry of a container whose batch size is ``outer``."""
        self._entries_read += 1
        match record:
            case {"td": child}:
                entry = self._container(child, path, in_stack)
            case {"tensor": name, "unbatched": True}:
                return UnbatchedTensor(self._take(name, path), outer)
            case {"tensor": name}:
                entry = self._take(name, path)
            case {"non_tensor": value}:
                entry = self._objects(record, [value], outer, path)
            case {"objects": list(encoded)}:
                values = decode_values(encoded, self._source, path)
                entry = self._objects(record, values, outer, path)
            case {"nested": name, "shapes": list(shapes)} if not in_stack:
                entry = self._nested(self._take(name, path, True), shapes, path)
            case {"jagged": [_, _] | [_, _, _] as names, "ragged_dim": dim} if not in_stack:
                entry = self._jagged([self._take(name, path, True) for name in names], dim, path)
            case _:
                raise self._bad(path, f"{brief(record)} is not an entry")
        shape = entry._batch_size if isinstance(entry, Node) else leaf_shape(entry)
        checks.check_batch(shape, outer, self._source, path)
        return entry

    def _container(self, record: Any, path: KeyPath, in_stack: bool) -> Entry:
        checks.check_depth(path, self._source)
        match record:
            case {"members": list(members)} if not in_stack:
                nodes = [self._container(m, (*path, at), False) for at, m in enumerate(members)]
                node = self._stack(record, nodes, path)
            case {"keys": dict(keys)}:
                node = self._keyed(record, keys, path, in_stack)
            case _:
                raise self._bad(path, f"{brief(record)} is not a container")
        text = record.get("class")
        name = text[8:-2] if type(text) is str else record.get("typed")
        return restore_class(node, name) if type(name) is str and not in_stack else node

    def _keyed(self, record: Any, keys: dict[str, Any], path: KeyPath, in_stack: bool) -> Entry:
        """Return a level with keys, cut into the members of a lazy stack if it was one."""
        size = checks.read_shape(record.get("batch_size"), self._source, path)
        names = checks.read_names(record.get("names"), len(size), self._source, path)
        dim, before = None if in_stack else record.get("stack_dim"), self._entries_read
        parts = {
            key: self._entry(child, size, (*path, key), in_stack or dim is not None)
            for key, child in keys.items()
        }
        level = Level(Kind.DENSE, size, names)
        dense = build(level, parts)
        if dim is None:
            return dense
        if type(dim) is not int or not 0 <= dim < len(size):
            raise self._bad(path, f"{list(size)} has no stack at {brief(dim)}")
        pieces = size[dim] * (1 + self._entries_read - before)
        if pieces > self._spare_pieces or (parts and not pieces):
            return dense
        self._spare_pieces -= pieces
        return build(level._replace(kind=Kind.LAZY, dim=dim), dict(enumerate(dense.unbind(dim))))

    def _stack(self, record: Any, members: list[Entry], path: KeyPath) -> Entry:
        dim, name = record.get("stack_dim"), record.get("stack_dim_name")
        sizes = [member._batch_size for member in members]
        empty = checks.read_shape([] if sizes else record.get("batch_size"), self._source, path)
        level = stack_level(sizes, dim, name, self._source, path, empty)
        return build(level, dict(enumerate(members)))

    def _objects(self, record: Any, values: list[Any], outer: Size, path: KeyPath) -> Entry:
        kind = record["kind"] if record.get("kind") in Kind.OBJECTS else Kind.OBJECT
        size = checks.read_shape(record.get("batch_size", list(outer)), self._source, path)
        checks.check_cell_count(len(values), kind, size, self._source, path)
        return build(Level(kind, size), {"cells": values})

    def _nested(self, values: Tensor, shapes: list[Any], path: KeyPath) -> Entry:
        rows = nested_rows(shapes, values.shape, self._source, path)
        sizes = torch.tensor(rows, dtype=torch.long, device=CPU)
        sizes = sizes.view(len(rows), len(rows[0]) if rows else 0)
        return build(Level(Kind.NESTED), {"values": values, "sizes": sizes})

    def _jagged(self, parts: list[Tensor], dim: Any, path: KeyPath) -> Entry:
        jagged_shape([(part.dtype, part.shape) for part in parts], dim, self._source, path)
        check_jagged_rows(parts[0].shape[dim - 1], parts[1:], self._source, path)
        named = dict(zip(JAGGED_PARTS, parts, strict=False))
        return build(Level(Kind.JAGGED, dim=dim), named, self._offsets)
