"""Turns what a user stores into a tensor or a column of objects."""

from __future__ import annotations

import sys
from typing import Any, cast

import numpy as np
import torch
from torch import Size, Tensor

from tensordict_core._node.kernels import Node, is_branch
from tensordict_core._node.protocol import Stub
from tensordict_core._registry import containers
from tensordict_core._torch_private import is_compiling

_NUMBERS = (bool, int, float, complex, np.number, np.bool_, torch.SymInt, torch.SymFloat)
_NUMERIC_KINDS = "biufc"
_PLAIN = {str, bytes, type(None), bool, int, float, list, tuple, np.ndarray}
_DOUBLES = (torch.float64, torch.complex128)


def as_entry(value: Any) -> Any:
    """Return the entry that stands for anything but a mapping. Its batch size is not checked."""
    if isinstance(value, (Tensor, Node)):
        return value
    if isinstance(value, list):
        return _from_list(value)
    tensor = value if _is_instance(value, "functorch.dim", "Tensor") else as_tensor(value)
    if tensor is not None:
        return tensor
    array = _as_array(value)
    if array is None:
        return containers.shared_object(value)
    return _from_array(array) if is_numeric_array(array) else _column_of(array)


def as_objects(value: Any, size: Size) -> Any:
    """Return ``value`` as an entry for ``size`` rows of objects, also if it holds numbers."""
    if isinstance(value, Node):
        return value
    if size and isinstance(value, list):
        return containers.object_column.from_list(value)
    array = _as_array(value) if size else None
    if array is None or (is_numeric_array(array) and array.shape[: len(size)] != size):
        return containers.shared_object(value)
    if array.ndim > len(size) and is_numeric_array(array):
        return containers.object_column._of(
            list(array.reshape(-1, *array.shape[len(size) :])), size
        )
    return _column_of(array)


def is_empty_list(entry: Any) -> bool:
    """Tell whether ``entry`` may be what ``[]`` became. That says nothing about its items."""
    is_plain = type(entry) is Tensor and not entry.is_nested
    return is_plain and entry.dtype is torch.get_default_dtype() and 0 in entry.shape


def empty_lists(entry: Any) -> Any:
    """Return the column of objects with the shape of a tensor that has no elements."""
    return containers.object_column._of([], entry.shape)


def among_objects(entries: list[Any]) -> list[Any]:
    """Return the entries to join, in which an empty list counts as objects if another is."""
    if not any(isinstance(entry, Node) and entry._is_objects for entry in entries):
        return entries
    return [empty_lists(entry) if is_empty_list(entry) else entry for entry in entries]


def is_numeric_array(value: Any) -> bool:
    """Tell whether ``value`` is a NumPy array that a tensor can hold."""
    return isinstance(value, np.ndarray) and value.dtype.kind in _NUMERIC_KINDS


def table_columns(value: Any) -> dict[Any, Any] | None:
    """Return the columns of a pandas or Arrow table by name, or ``None`` for anything else."""
    if _is_instance(value, "pandas", "DataFrame"):
        names, columns = list(value.columns), [column for _, column in value.items()]
    elif _is_instance(value, "pyarrow", "Table", "RecordBatch"):
        names, columns = value.column_names, value.columns
    else:
        return None
    if len(set(names)) != len(names):
        raise ValueError(f"The columns of a table must differ in name, and these do not: {names}")
    return dict(zip(names, columns, strict=True))


def _is_instance(value: Any, library: str, *classes: str) -> bool:
    """Act as ``isinstance``, without importing a library that the program has not."""
    module = None if type(value) in _PLAIN or is_compiling() else sys.modules.get(library)
    return module is not None and isinstance(value, tuple(getattr(module, c) for c in classes))


def _as_array(value: Any) -> np.ndarray[Any, Any] | None:
    """Return an array or a column as an array. A missing value makes it one of objects."""
    if isinstance(value, np.ndarray):
        return value if value.ndim else None
    if _is_instance(value, "pandas", "Series", "Index", "Categorical") or _is_instance(
        value, "pandas.api.extensions", "ExtensionArray"
    ):
        missing = np.asarray(value.isna())
        is_float = isinstance(value.dtype, np.dtype) and value.dtype.kind in "fc"
        if (is_float or not missing.any()) and is_numeric_array(array := value.to_numpy()):
            return cast("np.ndarray[Any, Any]", array)
        rows = [None if absent else row for row, absent in zip(value.astype(object), missing)]
    elif _is_instance(value, "pyarrow", "Array", "ChunkedArray"):
        types = sys.modules["pyarrow"].types
        tests = (types.is_integer, types.is_floating, types.is_boolean)
        if not value.null_count and any(test(value.type) for test in tests):
            return np.asarray(value)
        rows = value.to_pylist()
    else:
        return None
    return np.fromiter(rows, object, len(rows))


def _column_of(array: np.ndarray[Any, Any]) -> Any:
    flat = array.reshape(-1)
    # ``tolist`` would turn times in nanoseconds into bare integers.
    rows = list(flat) if array.dtype.kind in "mM" else flat.tolist()
    return containers.object_column._of(rows, Size(array.shape))


def without_rounding(value: Any, target: Any) -> Any:
    """Turn the Python numbers meant for a leaf of double precision into a tensor of its dtype.

    They would otherwise pass through the default dtype. Anything else is returned as it is.
    ``target`` is the leaf, or its dtype.
    """
    dtype = target.dtype if isinstance(target, (Tensor, Stub)) else target
    if not isinstance(dtype, torch.dtype) or dtype not in _DOUBLES:
        return value
    return torch.tensor(value, dtype=dtype) if _holds_numbers(value) else value


def in_full_precision(value: Any) -> Any:
    """Act as ``as_entry`` for a value that each leaf will cast: Python floats stay doubles."""
    entry = as_entry(list(value) if isinstance(value, tuple) else value)
    is_float = isinstance(entry, Tensor) and entry.is_floating_point()
    return torch.tensor(value, dtype=torch.float64) if is_float and _holds_numbers(value) else entry


def _holds_numbers(value: Any) -> bool:
    if isinstance(value, (list, tuple)):
        return all(_holds_numbers(item) for item in value)
    return type(value) in (bool, int, float, complex)


def as_tensor(value: Any) -> Tensor | None:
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
        row = as_tensor(item)
        if row is None or (rows and row.shape != rows[0].shape):
            return None
        rows.append(row)
    return torch.stack(rows)


def _from_array(array: np.ndarray[Any, Any]) -> Tensor | None:
    if is_compiling():
        return torch.as_tensor(array)
    if array.dtype.kind not in _NUMERIC_KINDS:
        return None
    odd_strides = any([step < 0 or step % array.itemsize for step in array.strides])
    if odd_strides or not array.dtype.isnative or not array.flags.writeable:
        array = np.array(array, dtype=array.dtype.newbyteorder("="), order="C")
    return torch.from_numpy(array)


def _from_list(items: list[Any]) -> Any:
    if items and all(is_branch(item) for item in items):
        return items[0]._stack(items, 0, lazily_if_needed=True)
    tensor = as_tensor(items)
    return containers.object_column.from_list(items) if tensor is None else tensor
