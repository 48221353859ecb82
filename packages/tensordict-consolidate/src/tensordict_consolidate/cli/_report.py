"""What ``inspect`` and ``verify`` find in stored data."""

from __future__ import annotations

import collections
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from tensordict_consolidate.common.streaming import (
    Progress,
    Source,
    chunks_of,
    reported,
    unread_entries,
)
from tensordict_consolidate.registry import Stored
from tensordict_core.backend import Kind, Node, Stub, is_dense_tensor, leaf_shape, split


def report(stored: Stored) -> dict[str, Any]:
    """Return the facts, as ``inspect --json`` prints them."""
    tree = describe(stored.opened.td)
    return {
        "path": stored.name,
        "format": stored.format.name,
        "format_version": stored.opened.version,
        "checksums": stored.opened.has_checksums,
        "tensors": _count_tensors(tree),
        "nbytes": tree["nbytes"],
        "tree": tree,
    }


def lines(facts: dict[str, Any]) -> Iterator[str]:
    """Yield a report as text."""
    version = facts["format_version"]
    origin = "no format version" if version is None else f"format version {version}"
    yield f"{facts['path']}: {facts['format']}, {origin}"
    checksums = "with" if facts["checksums"] else "no"
    yield f"{facts['tensors']} tensor(s), {human_size(facts['nbytes'])}, {checksums} data checksums"
    yield from _tree_lines("(root)", facts["tree"], 0)


def describe(entry: Any) -> dict[str, Any]:
    """Return the facts of one entry, and of all below it. No data is read."""
    if isinstance(entry, Stub) and entry.dtype is None:
        return {"kind": "non_tensor", "batch_size": list(entry.shape), "nbytes": 0}
    if isinstance(entry, Stub) or is_dense_tensor(entry):
        nbytes = max(entry.shape.numel(), 0) * entry.dtype.itemsize
        return _leaf("tensor", entry, list(entry.shape), nbytes)
    if isinstance(entry, Node) and entry._is_objects:
        return {"kind": "non_tensor", "batch_size": list(entry._batch_size), "nbytes": 0}
    level, parts = split(entry, read=False)
    if isinstance(entry, Tensor):
        shape = [n if type(n) is int else -1 for n in leaf_shape(parts.get("data", entry))]
        return _leaf(level.kind, entry, shape, sum(part.nbytes for part in parts.values()))
    below = {str(key): describe(part) for key, part in parts.items()}
    dense = {"kind": "tensordict", "batch_size": list(level.batch_size), "names": level.names}
    return {
        **(dense if level.kind == Kind.DENSE else {"kind": "lazy_stack", "stack_dim": level.dim}),
        "nbytes": sum(child["nbytes"] for child in below.values()),
        "entries": below,
    }


def _leaf(kind: str, entry: Any, shape: list[int], nbytes: int) -> dict[str, Any]:
    return {"kind": kind, "dtype": str(entry.dtype), "shape": shape, "nbytes": nbytes}


def _count_tensors(facts: dict[str, Any]) -> int:
    return ("dtype" in facts) + sum(map(_count_tensors, facts.get("entries", {}).values()))


def read_through(node: Any, progress: Progress) -> None:
    """Read what is checked only as it is read, such as strings and compressed chunks."""
    for entry in (unread_entries(node) if node._stack_dim is None else node._parts()).values():
        if isinstance(entry, Source):
            collections.deque(reported(chunks_of(entry), progress), maxlen=0)
        elif isinstance(entry, Node) and entry._is_objects:
            collections.deque(split(entry)[1]["cells"], maxlen=0)
        elif isinstance(entry, Node):
            read_through(entry, progress)


def human_size(nbytes: float) -> str:
    """Return a size such as ``1.5 MiB``."""
    for unit in ("B", "KiB", "MiB", "GiB"):
        if nbytes < 1024:
            return f"{nbytes:.0f} B" if unit == "B" else f"{nbytes:.1f} {unit}"
        nbytes /= 1024
    return f"{nbytes:.1f} TiB"


def _tree_lines(key: str, entry: dict[str, Any], depth: int) -> Iterator[str]:
    # A key comes from the file, and must not steer the terminal.
    words = [key if key and key.isprintable() else repr(key)]
    if entry["kind"] != "tensor":
        words.append(entry["kind"])
    if "dtype" in entry:
        words.append(f"{entry['dtype'].removeprefix('torch.')} {entry['shape']}")
    words += [
        f"{field}={list(entry[field]) if field == 'names' else entry[field]}"
        for field in ("batch_size", "names", "stack_dim")
        if entry.get(field) is not None
    ]
    if entry["kind"] != "non_tensor":
        words.append(human_size(entry["nbytes"]))
    yield "  " * depth + "  ".join(words)
    for name, child in entry.get("entries", {}).items():
        yield from _tree_lines(name, child, depth + 1)
