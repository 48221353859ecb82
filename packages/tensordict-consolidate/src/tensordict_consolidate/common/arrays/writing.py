"""Writes entries into a group. A value is planned whole first, so that a refusal writes nothing."""

from __future__ import annotations

import math
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from torch import Size, Tensor

from tensordict_consolidate.common.arrays.file import ArrayFile
from tensordict_consolidate.common.arrays.format import (
    ENTRY_ATTRIBUTE,
    NUMPY_DTYPES,
    STACK_ATTRIBUTE,
    Array,
    GroupFacts,
    stored_dtype,
)
from tensordict_consolidate.common.checks import check_write_depth
from tensordict_consolidate.common.checksums import crc32, json_checksum
from tensordict_consolidate.common.dtypes import check_storable
from tensordict_consolidate.common.errors import KeyPath, UnstorableError, show_key
from tensordict_consolidate.common.streaming import Progress, Source, source_of, unread_entries
from tensordict_consolidate.common.values import encode_values
from tensordict_core.backend import Kind, Stub, is_dense_tensor, split

# More than the header of a node takes, and than what goes with one string.
_NODE_BYTES, _STRING_BYTES = 4096, 48


class ArrayPlan(NamedTuple):
    """An array to make. Without content it needs no write: both formats then read zeros."""

    shape: Size
    dtype: np.dtype[Any]
    content: Source | Array | None
    attributes: dict[str, Any]


class GroupPlan(NamedTuple):
    """A group to make, with the plan of each entry."""

    entries: dict[str, Any]
    attributes: dict[str, Any]


Plan: TypeAlias = ArrayPlan | GroupPlan


class Planner(NamedTuple):
    """Takes entries apart for one file.

    Attributes:
        with_data: If false, tensors become zeros.
        attributes: Those that entries get besides ours, by key.
    """

    file: ArrayFile
    with_data: bool = True
    attributes: Mapping[KeyPath, Mapping[str, Any]] = MappingProxyType({})

    def plan(self, value: Any, path: KeyPath, parent_ndim: int = 0) -> Plan:
        """Return how to write an entry. A ``Stub`` stands for zeros.

        Raises:
            UnstorableError: If the format cannot hold it, or some entry below it.
        """
        is_dense = isinstance(value, (Source, Stub)) or is_dense_tensor(value)
        planned = self._tensor(value, path) if is_dense else self._level(value, path, parent_ndim)
        planned.attributes.update(self.attributes.get(path, {}))
        return planned

    def _tensor(self, value: Any, path: KeyPath) -> ArrayPlan:
        if isinstance(value, Tensor):
            check_storable(value if self.with_data else value.new_empty(0, device="cpu"), path)
            value = source_of(value)
        self.file.check_entry(path, value.shape)
        content = value if self.with_data and isinstance(value, Source) else None
        facts = {} if value.dtype in NUMPY_DTYPES else {"dtype": str(value.dtype)}
        return ArrayPlan(value.shape, stored_dtype(value.dtype), content, _entry_attribute(facts))

    def _level(self, node: Any, path: KeyPath, parent_ndim: int) -> Plan:
        check_write_depth(len(path))
        level, parts = split(node, read=False)
        kind, size = level.kind, level.batch_size
        if kind not in (Kind.DENSE, Kind.LAZY, *Kind.OBJECTS):
            raise self._refusal(path, f"it holds no {kind} tensor")
        self.file.check_entry(path, size)
        if kind in Kind.OBJECTS:
            return self._objects(kind, list(parts["cells"]), size, size[parent_ndim:], path)
        outline = node._outline() if kind == Kind.LAZY else {}
        for key in node._all_keys() if kind == Kind.LAZY else ():
            if key not in outline or -1 in (*size, *getattr(outline[key], "shape", ())):
                cause = "the members of the lazy stack do not all have it in one shape"
                raise self._refusal((*path, key), cause)
        entries = unread_entries(node).items()
        planned = {key: self.plan(entry, (*path, key), len(size)) for key, entry in entries}
        return GroupPlan(planned, GroupFacts(size, level.names, self.file.checksum).attributes())

    def _objects(
        self, kind: str, values: list[Any], size: Size, extra_dims: Size, path: KeyPath
    ) -> ArrayPlan:
        is_column = kind == Kind.COLUMN
        array, encoding, marks = self.file.encode(values, size if is_column else None, path)
        facts: dict[str, Any] = {"encoding": encoding} if encoding else {}
        if kind == Kind.METADATA:
            facts["meta_data"] = True
        if extra_dims and not is_column:
            facts["extra_dims"] = list(extra_dims)
        if self.file.checksum:
            is_text = array.dtype == np.uint8
            facts["crc32"] = crc32(array.data) if is_text else json_checksum(encode_values(values))
        attributes = {**marks, **_entry_attribute(facts)}
        if is_column:
            attributes[STACK_ATTRIBUTE] = list(size)
        return ArrayPlan(Size(array.shape), array.dtype, array, attributes)

    def _refusal(self, path: KeyPath, cause: str) -> UnstorableError:
        return UnstorableError(f"Cannot store {show_key(path)} in {self.file.title}: {cause}.")


def _entry_attribute(facts: dict[str, Any]) -> dict[str, Any]:
    return {ENTRY_ATTRIBUTE: facts} if facts else {}


def size_of(content: Plan | Source | Array | None) -> int:
    """Return about how many bytes something takes in a file, before any compression."""
    if isinstance(content, GroupPlan):
        return _NODE_BYTES + sum(map(size_of, content.entries.values()))
    if isinstance(content, ArrayPlan):
        return _NODE_BYTES + size_of(content.content)
    if isinstance(content, np.ndarray) and content.dtype.kind == "O":
        return sum(map(len, content.flat)) + _STRING_BYTES * content.size
    return 0 if content is None else math.prod(content.shape) * content.dtype.itemsize


def write(file: ArrayFile, group: Any, name: str, plan: Plan, progress: Progress = None) -> None:
    """Create the array or the group ``name``, in bounded memory."""
    if isinstance(plan, GroupPlan):
        fill(file, file.add_group(group, name, plan.attributes), plan, progress)
        return
    shape, dtype, content, attributes = plan
    with file.adding_array(group, name, shape, dtype, attributes) as array:
        if isinstance(content, np.ndarray):
            array[...] = content
            return
        crc = 0
        for window, data in () if content is None else content.pieces():
            rest = (-1, *shape[len(window) :]) if window else shape
            array[(*window, ...)] = np.frombuffer(data, dtype).reshape(rest)
            crc = crc32(data, crc) if file.checksum else 0
            if progress is not None:
                progress(len(data))
        if file.checksum and content is not None:
            facts = {**attributes.get(ENTRY_ATTRIBUTE, {}), "crc32": crc}
            file.set_attributes(array, {ENTRY_ATTRIBUTE: facts})


def fill(file: ArrayFile, group: Any, plan: GroupPlan, progress: Progress = None) -> None:
    """Write the entries of an empty group."""
    for key, below in plan.entries.items():
        write(file, group, file.name_of(key), below, progress)
