"""Makes one entry of a lazy stack from the entries of its members."""

from __future__ import annotations

from typing import Any

import torch
from torch import Size, Tensor
from torch.compiler import is_dynamo_compiling

from tensordict_core._errors import StackError
from tensordict_core._jagged import common_shape, leaf_shape, stacked_if_alike
from tensordict_core._kinds import class_of
from tensordict_core._move import names_or_none
from tensordict_core._node.kernels import Node, is_branch
from tensordict_core._node.protocol import Entry, Stub
from tensordict_core._node.reading import exclusive_keys
from tensordict_core._ops.join import stack_entries
from tensordict_core._registry import containers
from tensordict_core._unbatched import UnbatchedTensor
from tensordict_core._values import among_objects


def stack_of(stack: Any, key: str, values: list[Any]) -> Entry | None:
    """Return the entry that the members' ``values`` make, or ``None`` if one has none."""
    if values and type(values[0]) is Tensor:
        try:
            return torch.stack(values, dim) if (dim := stack._stack_dim) else torch.stack(values)
        except (RuntimeError, TypeError):
            pass  # They differ, and the long way says how.
    return _joined(stack, key, values)


def _joined(stack: Any, key: str, values: list[Any]) -> Entry | None:
    kinds = {type(value) for value in values}
    if not values or type(None) in kinds:
        return None
    values = values if len(kinds) == 1 else among_objects(values)
    first, dim = values[0], stack._stack_dim
    if is_branch(first) and (len(kinds) == 1 or all(map(is_branch, values))):
        return restack(values, dim, stack._stack_dim_name)
    if all(isinstance(value, Node) and value._is_objects for value in values):
        return values[0]._stack(values, dim)
    if all(isinstance(value, UnbatchedTensor) for value in values):
        return stack_entries(key, values, dim, stack._batch_size)
    if all(isinstance(value, Tensor) and _shape(value) == _shape(first) for value in values):
        return torch.stack(values, dim)
    raise StackError(
        f"Failed to stack tensors within a tensordict under the key {key!r}: the members hold "
        f"{list(dict.fromkeys([_summary(value) for value in values]))}. Read them with "
        "get(key, as_list=True), as_padded_tensor=True or as_nested_tensor=True."
    )


def restack(levels: list[Any], dim: int, name: str | None) -> Any:
    """Stack lazily what comes from the members of one stack. Typed classes keep their class."""
    first = levels[0]
    if first._unwrapped() is first and len(set(map(type, levels))) == 1:
        return containers.lazy._of(levels, dim, name)
    return first._stack_lazily(levels, dim, name)


def common_keys(stack: Any) -> list[str]:
    """Return the keys that all members have, in the order of the first."""
    levels = [member._data or member._keys() for member in stack._stacked_members]
    if not levels:
        return []
    if is_dynamo_compiling():
        return [key for key in levels[0] if all(key in level for level in levels)]
    shared = set(levels[0]).intersection(*levels)
    return [key for key in levels[0] if key in shared]


def plainly_stacked(levels: list[Any], dim: int, name: str | None) -> Any | None:
    """Return the dense stack of levels that hold nothing but tensors that stack, or ``None``."""
    if is_dynamo_compiling() or set(map(type, levels)) != {containers.dense}:
        return None
    first, rows = levels[0], [level._data for level in levels]
    if len({level._batch_size for level in levels}) > 1 or len(set(map(len, rows))) > 1:
        return None
    entries = {}
    for key in rows[0]:
        values = [row.get(key) for row in rows]
        entry = stacked_if_alike(values, dim)
        if entry is None and (entry := plainly_stacked(values, dim, name)) is None:
            return None
        entries[key] = entry
    old = first._batch_size
    inner = first._names or (None,) * len(old)
    names = names_or_none((*inner[:dim], name, *inner[dim:]))
    size = Size((*old[:dim], len(levels), *old[dim:]))
    return containers.dense._of(entries, size, first._device, names)


def is_even(stack: Any) -> bool:
    """Tell whether a dense copy would hold everything: no keys or shapes differ at any level."""
    if -1 in stack._batch_size or exclusive_keys(stack):
        return False
    return all(
        is_even(entry) if is_branch(entry) else -1 not in _shape(entry)
        for entry in stack._outline().values()
    )


def describe(stack: Any, key: str) -> Entry | Stub | None:
    """Return a nested level, or a stub for a leaf. Nothing is stacked."""
    members = stack._stacked_members
    try:
        values = [member._data.get(key) for member in members]
    except AttributeError:
        values = [member._describe(key) for member in members]
    kinds = set(map(type, values))
    if not values or type(None) in kinds:
        return None
    values = values if len(kinds) == 1 else among_objects(values)
    first, dim = values[0], stack._stack_dim
    if is_branch(first) and (len(kinds) == 1 or all(map(is_branch, values))):
        return restack(values, dim, stack._stack_dim_name)
    if isinstance(first, UnbatchedTensor):
        return first
    plain = kinds == {Tensor} and not first.is_nested
    shapes = [value.shape for value in values] if plain else [_shape(value) for value in values]
    inner = shapes[0] if shapes.count(shapes[0]) == len(shapes) else common_shape(shapes)
    shape = Size((*inner[:dim], len(values), *inner[dim:]))
    if isinstance(first, Node) or first.dtype is None:
        return Stub(containers.object_column, shape, None, stack._device)
    return Stub(Tensor, shape, first.dtype, first.device)


def _shape(value: Any) -> Size:
    if isinstance(value, Node):
        return value._batch_size
    return leaf_shape(value) if isinstance(value, Tensor) else Size(value.shape)


def _summary(value: Any) -> str:
    return f"{class_of(value).__name__}{list(_shape(value))}"
