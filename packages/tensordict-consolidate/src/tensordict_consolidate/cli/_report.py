"""What ``inspect`` says about stored data."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from tensordict_consolidate.block.capture import capture
from tensordict_consolidate.block.description import (
    JAGGED,
    LAZY,
    LEVEL,
    NESTED,
    Description,
    Tree,
    children,
    slabs_of,
)
from tensordict_consolidate.cli._progress import human_size
from tensordict_consolidate.cli._stored import Stored
from tensordict_consolidate.common.objects import OBJECT_KINDS
from tensordict_consolidate.common.ragged import common_shape

_KINDS = {LEVEL: "tensordict", LAZY: "lazy_stack"}


def report(stored: Stored) -> dict[str, Any]:
    """Return the facts, as ``inspect --json`` prints them."""
    description, _ = capture(stored.td, streaming=True)
    tree = _entry(description, description.tree)
    return {
        "path": stored.path,
        "format": stored.format,
        "format_version": stored.version,
        "checksums": stored.has_checksums,
        "tensors": sum(slab.rows for slab in description.slabs),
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


def _entry(description: Description, entry: Tree) -> dict[str, Any]:
    kind = "tensor" if type(entry) is int else entry[0]
    if kind in OBJECT_KINDS:
        size = description.frames[entry[1]].batch_size
        return {"kind": "non_tensor", "batch_size": list(size), "nbytes": 0}
    if kind not in _KINDS:
        slabs = [description.slabs[slab] for slab in slabs_of(entry)]
        shape: list[int] = list(slabs[0].shape)
        if kind == JAGGED:
            shape[entry[1] - 1] = -1
            shape.insert(0, slabs[1].shape[0] - 1)
        elif kind == NESTED:
            shape = [len(entry[2]), *common_shape(entry[2])]
        nbytes = sum(slab.leaf_bytes for slab in slabs)
        return {"kind": kind, "dtype": str(slabs[0].dtype), "shape": shape, "nbytes": nbytes}
    below = {str(key): _entry(description, child) for key, child in children(entry)}
    frame = description.frames[entry[1]]
    own = {"batch_size": list(frame.batch_size), "names": frame.names}
    return {
        "kind": _KINDS[kind],
        **(own if kind == LEVEL else {"stack_dim": entry[2]}),
        "nbytes": sum(child["nbytes"] for child in below.values()),
        "entries": below,
    }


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
