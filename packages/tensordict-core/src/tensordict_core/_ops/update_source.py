"""Lets ``update`` read its source as it was, where the source is made of parts of the target."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from tensordict_core._kinds import is_non_tensor
from tensordict_core._node.kernels import Node, is_branch
from tensordict_core._node.overlap import overlapping
from tensordict_core._registry import containers
from tensordict_core._torch_private import is_compiling
from tensordict_core._values import as_entry, is_numeric_array
from tensordict_keys import key_path


def as_it_is_now(target: Any, source: Any, inplace: bool) -> Any:
    """Return ``source`` in a form that the writes into ``target`` leave alone.

    An update goes entry by entry. The source may hold levels or leaves of the target under other
    keys, or members of a lazy stack at other positions.
    """
    if is_compiling():  # Objects have no id there.
        return source._copy() if is_branch(source) and source._stack_dim is not None else source
    hazards = _Hazards(source, inplace)
    try:
        hazards.collect(target, source)
    except RecursionError:
        raise ValueError("A dictionary contains itself, or is nested too deeply.") from None
    changing = set(hazards.read).intersection(hazards.levels) if hazards.read else set()
    if hazards.values:
        at_risk = overlapping(hazards.leaves, hazards.values)
        changing.update([id(hazards.owners[at]) for at in at_risk])
    changing.update(hazards.copied)
    return _with_copies(source, changing) if changing else source


class _Hazards:
    """What an update writes into, and what it reads after it has begun."""

    def __init__(self, source: Any, inplace: bool) -> None:
        self.source = source
        self.inplace = inplace
        self.levels: list[int] = []
        self.read: list[int] = []
        self.copied: list[int] = []
        self.leaves: list[Tensor] = []
        self.values: list[Tensor] = []
        self.owners: list[Any] = []

    def collect(self, target: Any, source: Any) -> None:
        if not _is_plain(target) or (isinstance(source, Node) and not _is_plain(source)):
            self._collect_all(target, source)
            return
        self.levels.append(id(target._unwrapped()))
        if isinstance(source, Node):
            self.read.append(id(source._unwrapped()))
        for key, value in (source._parts() if isinstance(source, Node) else source).items():
            if type(value) is Tensor and not self.inplace:
                continue
            old = target._get(key) if type(key) is str else target._look_at(key_path(key))
            if old is None or old is value:
                continue
            if is_branch(old) and (is_branch(value) or _is_mapping(value)):
                self.collect(old, value)
            elif self.inplace:
                self._collect_all(old, value)

    def _collect_all(self, target: Any, source: Any) -> None:
        """Count all of one side against all of the other, without pairing them."""
        stored = False
        for entry in _everything_in(target, []):
            if type(entry) is not Tensor and is_branch(entry):
                stored = stored or entry._remote
                self.levels.append(id(entry._unwrapped()))
            elif isinstance(entry, Tensor) and (self.inplace or stored):
                self.leaves.append(entry)
        for entry in _everything_in(source, []):
            if is_branch(entry) and entry._remote:
                # A window, or a level of a file, may show the rows that are being written.
                is_window = isinstance(entry._unwrapped(), containers.view)
                if (is_window and (stored or self.inplace)) or (
                    stored and entry is not self.source
                ):
                    self.copied.append(id(entry._unwrapped()))
            elif is_branch(entry):
                self.read.append(id(entry._unwrapped()))
            elif not (self.inplace or stored):
                continue
            elif is_non_tensor(entry):
                self.copied.append(id(entry))
            elif isinstance(entry, Tensor) or is_numeric_array(entry):
                self.values.append(as_entry(entry))
                self.owners.append(entry)


def _is_mapping(value: Any) -> bool:
    return type(value) is dict or (isinstance(value, Mapping) and not isinstance(value, Node))


def _is_plain(node: Node) -> bool:
    return not node._remote and node._stack_dim is None


def _everything_in(entry: Any, found: list[Any]) -> list[Any]:
    found.append(entry)
    if is_branch(entry) and isinstance(entry._unwrapped(), containers.view):
        _everything_in(entry._unwrapped()._parent, found)
    elif (is_branch(entry) and not entry._remote) or _is_mapping(entry):
        for value in (entry._parts() if is_branch(entry) else entry).values():
            if type(value) is Tensor:
                found.append(value)
            else:
                _everything_in(value, found)
    return found


def _with_copies(source: Any, changing: set[int]) -> Any:
    """Return ``source`` with a copy of each of those levels and leaves, and of those above them."""
    if _is_mapping(source):
        return {key: _with_copies(value, changing) for key, value in source.items()}
    if not is_branch(source):
        if id(source) not in changing:
            return source
        return (
            source.copy()
            if is_numeric_array(source)
            else (source._copy() if is_non_tensor(source) else source.clone())
        )
    if source._remote:
        return (
            source._snapshot()._map(torch.clone) if id(source._unwrapped()) in changing else source
        )
    old = source._parts()
    parts = {key: _with_copies(value, changing) for key, value in old.items()}
    is_safe = id(source._unwrapped()) not in changing and all(parts[key] is old[key] for key in old)
    return source if is_safe else source._rebuild(parts, source._device)
