"""Turns what a user stores into a tensor or a column of objects."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.compiler import is_compiling

from tensordict_core._node.kernels import Node, is_branch
from tensordict_core._node.protocol import Stub
from tensordict_core._registry import containers

_NUMBERS = (bool, int, float, complex, np.number, np.bool_, torch.SymInt, torch.SymFloat)
_NUMERIC_KINDS = "biufc"
_DOUBLES = (torch.float64, torch.complex128)


def as_entry(value: Any) -> Any:
    """Return the entry that stands for anything but a mapping. Its batch size is not checked."""
    if isinstance(value, (Tensor, Node)):
        return value
    if isinstance(value, list):
        return _from_list(value)
    tensor = _as_tensor(value)
    return containers.shared_object(value) if tensor is None else tensor


def without_rounding(value: Any, target: Any) -> Any:
    """Turn the Python numbers meant for a leaf of double precision into a tensor of its dtype.

    They would otherwise pass through the default dtype. Anything else is returned as it is.
    """
    if not isinstance(target, (Tensor, Stub)) or target.dtype not in _DOUBLES:
        return value
    return torch.tensor(value, dtype=target.dtype) if _holds_numbers(value) else value


def _holds_numbers(value: Any) -> bool:
    if isinstance(value, (list, tuple)):
        return all(_holds_numbers(item) for item in value)
    return type(value) in (bool, int, float, complex)


def _as_tensor(value: Any) -> Tensor | None:
    """Return the tensor that holds exactly ``value``, if there is one."""
    if isinstance(value, Tensor):
        return value
    if isinstance(value, np.ndarray):
        return _from_array(value)
    if isinstance(value, _NUMBERS) and not isinstance(value, np.timedelta64):
        too_large = isinstance(value, int) and not -(2**63) <= value < 2**63
        return None if too_large else torch.as_tensor(value)
    if not isinstance(value, (list, tuple)):
        return None
    if all(type(item) in (bool, int, float) for item in value):
        return torch.tensor(value)
    rows: list[Tensor] = []
    for item in value:
        row = _as_tensor(item)
        if row is None or (rows and row.shape != rows[0].shape):
            return None
        rows.append(row)
    return torch.stack(rows)


def _from_array(array: np.ndarray[Any, Any]) -> Tensor | None:
    if is_compiling():
        return torch.as_tensor(array)
    if array.dtype.kind not in _NUMERIC_KINDS:
        return None
    odd_strides = any(step < 0 or step % array.itemsize for step in array.strides)
    if odd_strides or not array.dtype.isnative or not array.flags.writeable:
        array = np.array(array, dtype=array.dtype.newbyteorder("="), order="C")
    return torch.from_numpy(array)


def _from_list(items: list[Any]) -> Any:
    if items and all(is_branch(item) for item in items):
        return items[0]._stack(items, 0, lazily_if_needed=True)
    tensor = _as_tensor(items)
    return containers.object_column.from_list(items) if tensor is None else tensor
