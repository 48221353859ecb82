"""Makes one entry of a lazy stack from the entries of its members."""

from __future__ import annotations

from typing import Any

import torch
from torch import Size, Tensor

from tensordict_core._errors import StackError
from tensordict_core._jagged import common_shape, leaf_shape
from tensordict_core._kinds import class_of
from tensordict_core._node.kernels import Node, is_branch
from tensordict_core._node.protocol import Entry, Stub
from tensordict_core._registry import containers
from tensordict_core._unbatched import UnbatchedTensor, for_batch


def stack_of(stack: Any, key: str, values: list[Any]) -> Entry | None:
    """Return the entry that the members' ``values`` make, or ``None`` if one has none."""
    if values and type(values[0]) is Tensor:
        try:
            return torch.stack(values, stack._stack_dim)
        except (RuntimeError, TypeError):
            pass  # They differ, and the long way says how.
    return _joined(stack, key, values)


def _joined(stack: Any, key: str, values: list[Any]) -> Entry | None:
    kinds = {type(value) for value in values}
    if not values or type(None) in kinds:
        return None
    first, dim = values[0], stack._stack_dim
    if len(kinds) == 1 and is_branch(first) and first._unwrapped() is first:
        return containers.lazy._of(values, dim, stack._stack_dim_name)
    if all(is_branch(value) for value in values):
        return first._stack_lazily(values, dim, stack._stack_dim_name)
    if all(isinstance(value, Node) and value._is_objects for value in values):
        if all(value._is_shared_object for value in values) and any(
            value._batch_size != first._batch_size for value in values
        ):
            values = [value._fitted(first._batch_size[:dim]) for value in values]
        return values[0]._stack(values, dim)
    if all(isinstance(value, UnbatchedTensor) for value in values):
        rows = [containers.dense._of({key: value}, Size(), None, None) for value in values]
        return for_batch(rows[0]._stack(rows, 0)._get(key), stack._batch_size)
    if all(isinstance(value, Tensor) for value in values):  # noqa: SIM102
        if all(leaf_shape(value) == leaf_shape(first) for value in values):
            return torch.stack(values, dim)
    raise StackError(
        f"Failed to stack tensors within a tensordict under the key {key!r}: the members hold "
        f"{list(dict.fromkeys([_summary(value) for value in values]))}. Read them with "
        "get(key, as_list=True), as_padded_tensor=True or as_nested_tensor=True."
    )


def describe(stack: Any, key: str) -> Entry | Stub | None:
    """Return a nested level, or a stub for a leaf. Nothing is stacked."""
    values = []
    for member in stack._stacked_members:
        value = member._describe(key)
        if value is None:
            return None
        values.append(value)
    if not values:
        return None
    first, dim = values[0], stack._stack_dim
    if is_branch(first) and (len(set(map(type, values))) == 1 or all(map(is_branch, values))):
        return _joined(stack, key, values)
    if isinstance(first, UnbatchedTensor):
        return first
    inner = common_shape([_shape(value) for value in values])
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
