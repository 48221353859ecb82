"""NumPy's structured arrays: one field for each entry, one record for each row."""

from __future__ import annotations

from typing import Any, TypeAlias, TypeGuard

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Size, Tensor

from tensordict_core._node.kernels import Node, is_branch
from tensordict_core._node.reading import all_entries
from tensordict_core._node.walks import map_entries
from tensordict_core._registry import containers
from tensordict_core._unbatched import UnbatchedTensor

Array: TypeAlias = NDArray[Any]

_NUMBER_KINDS = "biufc"
_MIN_TEXT_WIDTH = 10


def is_struct_array(value: object) -> TypeGuard[Array]:
    """Tell whether ``value`` is an array with named fields."""
    return isinstance(value, np.ndarray) and value.dtype.names is not None


def struct_fields(array: Array) -> dict[str, Any]:
    """Return each field as a tensor, a column of objects or, if it has fields itself, an array."""
    return {name: _entry(array[name]) for name in array.dtype.names or ()}


def to_struct_array(node: Node) -> Array:
    """Return a copy of the tree as an array whose shape is the batch size."""
    size = tuple(node._batch_size)
    fields = map_entries(lambda _, entry: _field(entry, size), all_entries(node, "to_struct_array"))
    layout = [(key, field.dtype, field.shape[len(size) :]) for key, field in fields.items()]
    array = np.empty(size, dtype=layout)
    for key, field in fields.items():
        array[key] = field
    return array


def _entry(field: Array) -> Any:
    if field.dtype.names is not None:
        return field
    if field.dtype.kind not in _NUMBER_KINDS:
        # tolist() would turn a time in nanoseconds into a bare integer.
        rows = list(field.flat) if field.dtype.kind in "mM" else field.ravel().tolist()
        if not field.ndim:
            return containers.shared_object(rows[0])
        return containers.object_column._of(rows, Size(field.shape))
    fits = all(stride >= 0 and stride % field.itemsize == 0 for stride in field.strides)
    if not (fits and field.dtype.isnative and field.flags.aligned and field.flags.writeable):
        field = np.array(field, dtype=field.dtype.newbyteorder("="), order="C")
    return torch.from_numpy(field)


def _field(entry: Any, size: tuple[int, ...]) -> Array:
    if is_branch(entry):
        return to_struct_array(entry)
    if isinstance(entry, UnbatchedTensor):
        return np.broadcast_to(entry.numpy(), (*size, *entry.shape))
    if isinstance(entry, Tensor):
        if entry.is_nested:
            raise TypeError(
                "Records have one size, but a nested tensor's rows do not. Pad it first."
            )
        return entry.numpy()
    rows = entry._flat()
    if all(isinstance(row, str) for row in rows):
        width = max([_MIN_TEXT_WIDTH, *map(len, rows)])
        return np.array(rows, dtype=f"U{width}").reshape(entry._batch_size)
    return np.fromiter(rows, dtype=object, count=len(rows)).reshape(entry._batch_size)
