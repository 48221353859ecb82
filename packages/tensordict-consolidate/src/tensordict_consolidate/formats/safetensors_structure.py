"""The structure of a tensordict, as the metadata of a safetensors file holds it.

This is the JSON of the PyPI release. What that release cannot save uses fields that it does not
know: ``members``, ``objects``, ``jagged`` and ``nested``.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor

from tensordict_consolidate.block.capture import Members
from tensordict_consolidate.block.description import (
    JAGGED,
    LAZY,
    LEVEL,
    NESTED,
    UNBATCHED,
    Description,
    Tree,
    walk,
)
from tensordict_consolidate.common import checks
from tensordict_consolidate.common.classes import class_in, stored_name, tensorclass_text
from tensordict_consolidate.common.dtypes import aligned
from tensordict_consolidate.common.errors import KeyPath, MetadataError, brief, show_key
from tensordict_consolidate.common.objects import COLUMN, METADATA, OBJECT, OBJECT_KINDS
from tensordict_consolidate.common.values import decode_values, encode_values, is_plain_json

_MOST_MEMBERS = 1_000_000

# Stacks tensors along a dimension.
Stack = Callable[[Sequence[Tensor], int], Tensor]


class StructureWriter:
    """Describes a tree, and gathers its tensors under their names in ``tensors``."""

    def __init__(self, description: Description, members: Members, stack: Stack) -> None:
        self.frames, self.objects, self.stack = description.frames, description.objects, stack
        self.take = [iter(slab).__next__ for slab in members]
        self.tensors: dict[str, Tensor] = {}
        self.paths: dict[str, KeyPath] = {}

    def add(self, path: KeyPath, tensor: Tensor) -> str:
        """Name a tensor as a state dict would."""
        name = ".".join(map(str, path))
        if name in self.paths or name == "__metadata__":
            rival = show_key(self.paths[name]) if name in self.paths else "the file's metadata"
            raise ValueError(f"{show_key(path)} and {rival} would both be named {name!r}.")
        self.tensors[name], self.paths[name] = tensor, path
        return name

    def entry(self, entry: Tree, path: KeyPath) -> dict[str, Any]:
        """Return the record of any entry."""
        if type(entry) is int:
            return {"tensor": self.add(path, self.take[entry]())}
        kind = entry[0]
        if kind == UNBATCHED:
            return {"tensor": self.add(path, self.take[entry[1]]()), "unbatched": True}
        if kind == NESTED:
            return {"nested": self.add(path, self.take[entry[1]]()), "shapes": entry[2]}
        if kind == JAGGED:
            parts = zip(("values", "offsets", "lengths"), entry[2], strict=False)
            names = [self.add((*path, part), self.take[slab]()) for part, slab in parts]
            return {"jagged": names, "ragged_dim": entry[1]}
        if kind not in OBJECT_KINDS:
            return {"td": self.container(entry, path)}
        values, size = self.objects[entry[2]], self.frames[entry[1]].batch_size
        extra = {"kind": kind, "batch_size": size}
        if kind != COLUMN and is_plain_json(values[0]):
            return {"non_tensor": values[0], **extra}
        return {"objects": encode_values(values, path), **extra}

    def container(self, entry: Tree, path: KeyPath) -> dict[str, Any]:
        """Return the record of a tensordict or a lazy stack."""
        size, names, _, _, cls = self.frames[entry[1]]
        record: dict[str, Any] = {"batch_size": size, "names": names}
        if entry[0] == LEVEL:
            pairs = zip(entry[2], entry[3], strict=True)
            record["keys"] = {key: self.entry(child, (*path, key)) for key, child in pairs}
        elif self.is_uniform(entry[4]):
            record = self.stacked(entry[4][0], entry, self.columns(entry[4]), path)
        else:
            members = [self.container(m, (*path, at)) for at, m in enumerate(entry[4])]
            record |= {"stack_dim": entry[2], "stack_dim_name": entry[3], "members": members}
        if tensorclass_text(cls):
            record["class"] = tensorclass_text(cls)
        elif stored_name(cls):
            record["typed"] = stored_name(cls)
        return record

    def is_uniform(self, members: Sequence[Tree]) -> bool:
        """Tell whether members hold the same plain tensors, so that each key is one stack."""
        return (
            bool(members)
            and all(member == members[0] for member in members)
            and all(
                type(entry) is int or (entry[0] == LEVEL and self.frames[entry[1]].cls is None)
                for _, entry in walk(members[0])
            )
        )

    def columns(self, members: Sequence[Tree]) -> dict[KeyPath, tuple[Tensor, ...]]:
        """Return, for each key of uniform members, the tensor of each."""
        leaves = {path: entry for path, entry in walk(members[0]) if type(entry) is int}
        rows = [[self.take[slab]() for slab in leaves.values()] for _ in members]
        return dict(zip(leaves, zip(*rows, strict=True), strict=True))

    def stacked(
        self,
        level: Tree,
        lazy: Tree,
        columns: dict[KeyPath, tuple[Tensor, ...]],
        path: KeyPath,
        inner: KeyPath = (),
    ) -> dict[str, Any]:
        """Return the record of one level of a uniform lazy stack, whose tensors are stacked."""
        _, _, dim, name, members = lazy
        frame, keys = self.frames[level[1]], {}
        size, names = list(frame.batch_size), list(frame.names or [None] * len(frame.batch_size))
        size.insert(dim, len(members))
        names.insert(dim, name)
        for key, child in zip(level[2], level[3], strict=True):
            at = (*inner, key)
            record: dict[str, Any]
            if type(child) is int:
                record = {"tensor": self.add((*path, *at), self.stack(columns[at], dim))}
            else:
                record = {"td": self.stacked(child, lazy, columns, path, at)}
            keys[key] = record
        named = names if any(name is not None for name in names) else None
        return {"batch_size": size, "names": named, "stack_dim": dim, "keys": keys}


def structure_of_names(names: Sequence[str]) -> dict[str, Any]:
    """Return the structure of a file that has none: names split at dots, unless they collide."""
    root: dict[str, Any] = {"batch_size": [], "keys": {}}
    for name in names:
        *parents, key = name.split(".", checks.MAX_DEPTH)
        level: Any = root
        for parent in parents:
            entry = level and level["keys"].setdefault(parent, {"td": {**root, "keys": {}}})
            level = entry and entry.get("td")
        if not level or key in level["keys"]:
            return {**root, "keys": {name: {"tensor": name} for name in names}}
        level["keys"][key] = {"tensor": name}
    return root


class StructureReader:
    """Turns a structure into a document to validate, and lists the tensor of each slab."""

    def __init__(self, tensors: Mapping[str, Tensor], source: object) -> None:
        self.unused, self.source = dict(tensors), source
        self.tables: dict[str, list[Any]] = {"frames": [], "slabs": [], "objects": []}
        self.tensors: list[list[Tensor]] = []
        self.nbytes = 0

    def document(self, root: Any) -> dict[str, Any]:
        """Return the document, in which the tensors count as lying end to end."""
        is_column = type(root) is dict and "kind" in root
        tree = self.entry(root, [], ()) if is_column else self.container(root, ())
        if self.unused:
            raise MetadataError(self.source, f"no entry holds {brief(list(self.unused))}")
        return {"nbytes": self.nbytes, "tree": tree, **self.tables}

    def row(self, table: str, record: list[Any]) -> int:
        """Add a record to a table, and return its position."""
        self.tables[table].append(record)
        return len(self.tables[table]) - 1

    def slab(self, tensor: Tensor) -> int:
        """Add the slab of one tensor."""
        at = self.row("slabs", [str(tensor.dtype), list(tensor.shape), 1, self.nbytes])
        self.nbytes += aligned(tensor.nbytes)
        self.tensors.append([tensor])
        return at

    def named(self, name: Any, path: KeyPath) -> Tensor:
        """Take a tensor of the file, which no other entry may have taken."""
        if type(name) is not str or name not in self.unused:
            raise checks.malformed(self.source, path, f"it has no tensor {brief(name)} of its own")
        return self.unused.pop(name)

    def container(self, record: Any, path: KeyPath) -> Tree:
        """Return the tree of a tensordict or a lazy stack."""
        checks.check_depth(path, self.source)
        if type(record) is not dict or not (
            type(record.get("keys")) is dict or type(record.get("members")) is list
        ):
            raise checks.malformed(self.source, path, f"{brief(record)} is not a container")
        cls = class_in(str(record.get("class"))) or record.get("typed")
        size, dim = record.get("batch_size"), record.get("stack_dim")
        if type(record.get("members")) is list:
            frame = self.row("frames", [size, None, None, False, cls])
            members = [self.container(m, (*path, at)) for at, m in enumerate(record["members"])]
            return [LAZY, frame, dim, record.get("stack_dim_name"), members]
        if dim is not None:
            frame = self.row("frames", [[], None, None, False, cls])
            name, members = self.unstacked(record, dim, path)
            return [LAZY, frame, dim, name, members]
        frame = self.row("frames", [size, record.get("names"), None, False, cls])
        entries = [self.entry(child, size, (*path, key)) for key, child in record["keys"].items()]
        return [LEVEL, frame, list(record["keys"]), entries]

    def unstacked(self, record: Any, dim: Any, path: KeyPath) -> tuple[Any, list[Tree]]:
        """Return the name of the stack dimension, and the members of a stack saved as one."""
        size = checks.read_shape(record.get("batch_size"), self.source, path)
        if type(dim) is not int or not 0 <= dim < len(size) or not 0 < size[dim] <= _MOST_MEMBERS:
            raise checks.malformed(self.source, path, f"{list(size)} has no stack at {brief(dim)}")
        names = checks.read_names(record.get("names"), len(size), self.source, path)
        rows: dict[KeyPath, Sequence[Tensor]] = {}
        members = [
            self.member(record, dim, at, size[: dim + 1], rows, path) for at in range(size[dim])
        ]
        return names and names[dim], members

    def member(
        self,
        record: Any,
        dim: int,
        at: int,
        outer: Sequence[int],
        rows: dict[KeyPath, Any],
        path: KeyPath,
    ) -> Tree:
        """Return the tree of member ``at``. ``rows`` keeps the tensors that are already cut."""
        checks.check_depth(path, self.source)
        if type(record) is not dict or type(record.get("keys")) is not dict:
            raise checks.malformed(self.source, path, f"{brief(record)} is not a container")
        size = list(checks.read_shape(record.get("batch_size"), self.source, path))
        names = list(checks.read_names(record.get("names"), len(size), self.source, path) or ())
        checks.check_batch(size, outer, self.source, path)
        del size[dim], names[dim : dim + 1]
        frame, entries = self.row("frames", [size, names or None, None, False, None]), []
        for key, child in record["keys"].items():
            below = (*path, key)
            if type(child) is dict and "td" in child:
                entries.append(self.member(child["td"], dim, at, outer, rows, below))
            elif type(child) is dict and "non_tensor" in child:
                entries.append(self.entry(child, size, below))
            elif type(child) is dict and child.get("unbatched"):
                rows[below] = rows[below] if at else self.named(child.get("tensor"), below)
                entries.append([UNBATCHED, self.slab(rows[below])])
            else:
                if not at:
                    tensor = self.named(
                        child.get("tensor") if type(child) is dict else child, below
                    )
                    checks.check_batch(tensor.shape, outer, self.source, below)
                    rows[below] = tensor
                entries.append(self.slab(rows[below].select(dim, at)))
        return [LEVEL, frame, list(record["keys"]), entries]

    def entry(self, record: Any, outer: Any, path: KeyPath) -> Tree:
        """Return the tree of any entry of a container whose batch size is ``outer``."""
        match record:
            case {"td": child}:
                return self.container(child, path)
            case {"tensor": name}:
                slab = self.slab(self.named(name, path))
                return [UNBATCHED, slab] if record.get("unbatched") else slab
            case {"nested": name, "shapes": shapes}:
                return [NESTED, self.slab(self.named(name, path)), shapes]
            case {"jagged": list(names), "ragged_dim": dim}:
                return [JAGGED, dim, [self.slab(self.named(name, path)) for name in names]]
            case {"non_tensor": value}:
                values = [value]
            case {"objects": list(encoded)}:
                values = decode_values(encoded, self.source, path)
            case _:
                raise checks.malformed(self.source, path, f"{brief(record)} is not an entry")
        kind = record.get("kind") if record.get("kind") in (METADATA, COLUMN) else OBJECT
        frame = self.row("frames", [record.get("batch_size", outer), None, None, False, None])
        return [kind, frame, self.row("objects", values)]
