"""The layout of a whole store, as one client last saw it: every key, shape and dtype."""

from __future__ import annotations

import json
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from tensordict_consolidate.common.checks import (
    check_depth,
    malformed,
    read_device,
    read_names,
    read_shape,
)
from tensordict_consolidate.common.errors import TruncatedError, brief
from tensordict_consolidate.store._records import (
    Branch,
    Fields,
    Leaf,
    Path,
    parse_branch,
    parse_field,
    parse_leaf,
    parse_path,
)
from tensordict_consolidate.store._scripts import TOKEN_LENGTH


@dataclass
class Catalog:
    """A layout. Once it is shared it does not change: a transaction edits a copy.

    Attributes:
        root: The tree of entries.
        stack_dim: Set where the store is a lazy stack.
        device: The device that new handles read to.
        version: Changes on the server with every change of the layout.
        leaf_names: The names that are taken.
        exists: Whether the server holds the header. If not, the next write puts it there.
    """

    root: Branch
    stack_dim: int | None = None
    device: torch.device | None = None
    version: str = ""
    leaf_names: set[str] = field(default_factory=set)
    exists: bool = False

    def copy(self) -> Catalog:
        return replace(self, root=self.root.copy(), leaf_names=set(self.leaf_names))

    def find(self, path: Path) -> Leaf | Branch | None:
        found: Leaf | Branch | None = self.root
        for key in path:
            found = found.entries.get(key) if isinstance(found, Branch) else None
        return found

    def same_layout(self, other: Catalog) -> bool:
        def summary(catalog: Catalog) -> tuple[str, dict[Path, object]]:
            entries = walk(catalog.root, ())
            found = {p: e.fields if isinstance(e, Leaf) else e.batch_size for p, e in entries}
            return catalog.version, dict(found)

        return summary(self) == summary(other)

    def free_name(self, path: Path) -> str:
        """Return a name for a new leaf. Its record holds the path, so any free name would do."""
        parts = [part.replace(".", "%2E").replace(":", "%3A") for part in path]
        name = ".".join(parts).encode(errors="backslashreplace").decode()
        while name in self.leaf_names:
            name += "%"
        return name

    def header(self) -> Fields:
        """Return the header fields that describe this store."""
        root, dim = self.root, self.stack_dim
        fields = {"device": str(self.device or "")}
        if dim is None:
            fields["batch_size"] = json.dumps(root.batch_size)
        else:
            inner = list(root.batch_size)
            fields |= {"type": "lazy_stack", "count": str(inner.pop(dim)), "stack_dim": str(dim)}
            fields["inner_batch_size"] = json.dumps(inner)
        if root.names:
            fields["names"] = json.dumps(root.names)
        if root.typed:
            fields["tensorclass"] = root.typed
        return fields

    def backup(self) -> str:
        """Return a copy of what the server holds in keys that are seldom read, and so evicted."""
        entries = walk(self.root, ())
        nodes = [(path, e.record()) for path, e in entries if path and isinstance(e, Branch)]
        return json.dumps({"header": self.header(), "nodes": nodes, "leaves": len(self.leaf_names)})


def walk(entry: Leaf | Branch, path: Path) -> Iterator[tuple[Path, Leaf | Branch]]:
    """Yield an entry and everything below it, parents first."""
    yield path, entry
    if isinstance(entry, Branch):
        for key, child in entry.entries.items():
            yield from walk(child, (*path, key))


def parse_catalog(reply: bytes, last: Catalog, source: str) -> Catalog:
    """Read the reply of the describing script. Where there is no store, ``last`` gives the header.

    Raises:
        TruncatedError: If the server has lost a key, without which entries would be missing.
    """
    # An empty table comes as [] from some servers.
    parts = json.loads(reply.decode(errors="surrogateescape"))
    found: dict[str, Any] = {name: part or {} for name, part in parts.items()}
    header = found["header"]
    nodes = [(parse_field(k, source), parse_field(v, source)) for k, v in found["nodes"].items()]
    # The PyPI release deletes only the keys that it knows, which leaves a backup of nothing.
    is_deleted = not found["leaves"] and header.keys() <= {"names"}
    if (text := parts["version"][TOKEN_LENGTH:]) and not is_deleted:
        saved_header, saved_nodes, had_leaves = _parse_backup(text, source)
        header, nodes = saved_header | header, saved_nodes + nodes
        if had_leaves and not found["leaves"]:
            raise _lost("the list of its entries", source)
    catalog = _parse_header(header, source)
    if catalog is None:
        if found["leaves"]:
            raise _lost("its batch size", source)
        catalog = Catalog(replace(last.root, entries={}), last.stack_dim, last.device)
    catalog.version = parts["version"][:TOKEN_LENGTH]
    catalog.leaf_names = set(found["leaves"])
    records = {parse_path(key, source): record for key, record in nodes}
    branches = {path: parse_branch(record, source, path) for path, record in records.items()}
    leaves = [(_path_of(name, fs or {}, source), name) for name, fs in found["leaves"].items()]
    for path, name in sorted(leaves):
        parent, path = _parent(catalog.root, path, branches, source)
        fields = found["leaves"][name] or {}
        parent.entries[path[-1]] = parse_leaf(path, name, fields, catalog.stack_dim, source)
    for path in sorted(branches):
        _parent(catalog.root, (*path, ""), branches, source)
    for _, entry in walk(catalog.root, ()):
        if isinstance(entry, Branch):
            entry.entries = dict(sorted(entry.entries.items(), key=lambda item: item[1].order))
    return catalog


def _parse_backup(text: str, source: str) -> tuple[Fields, list[tuple[Any, Any]], bool]:
    saved = parse_field(text, source)
    try:
        header = {name: str(value) for name, value in saved["header"].items()}
        return header, [(path, record) for path, record in saved["nodes"]], bool(saved["leaves"])
    except (AttributeError, LookupError, TypeError, ValueError):
        raise malformed(source, (), f"{brief(text)} is not a copy of its layout") from None


def _lost(what: str, source: str) -> TruncatedError:
    return TruncatedError(
        source,
        f"the server has lost {what}, as one does that evicts keys. Make it anew with "
        "overwrite=True",
    )


def _parse_header(header: Fields, source: str) -> Catalog | None:
    stack_dim = None
    if header.get("type") == "lazy_stack":
        inner = read_shape(parse_field(header.get("inner_batch_size"), source), source, ())
        count, dim = (parse_field(header.get(name), source) for name in ("count", "stack_dim"))
        if type(dim) is not int or not -len(inner) - 1 <= dim <= len(inner):
            raise malformed(source, (), f"{brief(dim)} is not a stack dimension")
        stack_dim = dim % (len(inner) + 1)
        sizes = [*inner[:stack_dim], count, *inner[stack_dim:]]
    elif "batch_size" in header:
        sizes = parse_field(header["batch_size"], source)
    else:
        return None
    batch_size = read_shape(sizes, source, ())
    names = read_names(parse_field(header.get("names"), source), len(batch_size), source, ())
    root = Branch(batch_size, names, header.get("tensorclass") or None)
    device = read_device(header.get("device") or None, source, ())
    return Catalog(root, stack_dim, device, exists=True)


def _path_of(name: str, fields: Fields, source: str) -> Path:
    if "key" not in fields:
        return tuple(name.split("."))
    return parse_path(parse_field(fields["key"], source), source)


def _parent(
    root: Branch, path: Path, branches: dict[Path, Branch], source: str
) -> tuple[Branch, Path]:
    """Return the container of ``path``, made if need be, and the path that it has in the end."""
    check_depth(path[:-1], source)
    parent = root
    for depth, key in enumerate(path[:-1]):
        if key not in parent.entries:
            implied = Branch(parent.batch_size, parent.names)
            parent.entries[key] = branches.get(path[: depth + 1], implied)
        child = parent.entries[key]
        if not isinstance(child, Branch):
            # With no path in its record, "a.b" beside the leaf "a" can only be one dotted key.
            return parent, (*path[:depth], ".".join(path[depth:]))
        parent = child
    return parent, path
