"""Chooses what to show of a tree. The three forms of display only format the result.

Levels are opened breadth first until ``max_entries`` entries are listed, so a huge tree keeps its
upper levels and loses its depths.
"""

from __future__ import annotations

from collections import deque
from typing import Any

import torch
from torch import Tensor

from tensordict_core._jagged import leaf_shape
from tensordict_core._node.kernels import Node, is_branch
from tensordict_core._node.protocol import Entry, Stub

Options = dict[str, Any]

# The forms are written by recursion, which must stay far from Python's limit.
_MAX_DEPTH = 50
_MAX_TEXT = 1000


class Leaf:
    """A tensor or a column of objects, with the container that it can be read from."""

    def __init__(self, holder: Any, key: str, entry: Entry) -> None:
        self.holder, self.key, self.entry = holder, key, entry
        self.stub = _stub_of(entry)

    def read(self) -> Any:
        """Return the entry itself, which may be costly."""
        return self.holder._get(self.key) if isinstance(self.entry, Stub) else self.entry


class Level:
    """The part of one container that is shown.

    Attributes:
        entries: The entries that are listed, in order. An unset field has ``None``.
        omitted: How many more there are.
        exclusive: For a lazy stack, by member, the entries that some other member lacks.
        omitted_members: How many more members have such entries.
    """

    def __init__(self, node: Any, depth: int, keys: list[str] | None = None) -> None:
        self.node, self.depth = node, depth
        self.keys = list(node._keys()) if keys is None else keys
        self.is_whole = keys is None
        self.entries: dict[str, Level | Leaf | None] = {}
        self.omitted = 0
        self.exclusive: dict[int, Level] = {}
        self.omitted_members = 0

    @property
    def is_stack(self) -> bool:
        """Whether it is a lazy stack itself, rather than a class with fields around one."""
        return self.node._stack_dim is not None and self.node._unwrapped() is self.node


def outline(root: Node, options: Options) -> Level:
    """Return what is shown of the tree under ``root``."""
    limit = options["max_entries"]
    room = float("inf") if limit is None else limit
    top = Level(root, 0)
    waiting = deque([top])
    while waiting:
        level = waiting.popleft()
        _open(level, room if level.depth < _MAX_DEPTH else 0, options["sort_keys"])
        room -= len(level.entries) + len(level.exclusive)
        waiting.extend(entry for entry in level.entries.values() if isinstance(entry, Level))
        waiting.extend(level.exclusive.values())
    return top


def clipped(text: str, limit: int = _MAX_TEXT) -> str:
    """Return the start of a text that may be of any length."""
    return text if len(text) <= limit else f"{text[:limit]}..."


def remainder(count: int) -> list[str]:
    """Return the line that stands for entries that are not listed, if there are any."""
    return [f"... ({count} more)"] if count else []


def _open(level: Level, room: float, order: Any) -> None:
    node, keys = level.node, level.keys
    if order != "insertion":
        keys = sorted(keys, key=order if callable(order) else None)
    unset = node._unset_fields() if level.is_whole else ()
    keys = [key for key in (*keys, *unset) if key not in node._hidden_fields]
    for key in keys[: int(min(room, len(keys)))]:
        entry = None if key in unset else node._describe(key)
        if is_branch(entry):
            level.entries[key] = Level(entry, level.depth + 1)
        else:
            level.entries[key] = None if entry is None else Leaf(node, key, entry)
    level.omitted = len(keys) - len(level.entries)
    if level.is_stack and level.is_whole:
        _open_members(level, room - len(level.entries))


def _open_members(level: Level, room: float) -> None:
    common = set(level.keys)
    for position, member in enumerate(level.node._members()):
        if own := [key for key in member._keys() if key not in common]:
            # Half of the room is left for the entries of the members that are listed.
            if 2 * len(level.exclusive) < room:
                level.exclusive[position] = Level(member, level.depth + 1, own)
            else:
                level.omitted_members += 1


def _stub_of(entry: Entry) -> Stub:
    if type(entry) is Tensor:
        return Stub(Tensor, leaf_shape(entry), entry.dtype, entry.device)
    if isinstance(entry, Stub):
        return entry
    if isinstance(entry, Tensor):
        # A lazy module's parameter has no shape before its first call.
        shape = torch.Size([-1]) if torch.nn.parameter.is_lazy(entry) else leaf_shape(entry)
        return Stub(type(entry), shape, entry.dtype, entry.device)
    return Stub(type(entry), torch.Size(entry._batch_size), None, entry._device)
