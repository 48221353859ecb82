"""Decides whether a value in a field of a tensorclass becomes a tensor or stays what it is."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from enum import Enum
from typing import Any

import numpy as np
import torch
from torch import Size, Tensor
from torch.compiler import is_compiling

from tensordict_core import NonTensorData, TensorDict
from tensordict_core.backend import Node, is_branch
from tensordict_typed._options import Options
from tensordict_typed._schema import Field, Schema

_NUMBERS = (bool, int, float)
_NUMERIC_KINDS = "biufc"
# No list is one of these, so a list given for one has an item for each row.
_SCALARS = (*_NUMBERS, Enum)
_COLLECTIONS = (list, tuple, set, frozenset, Sequence)


def storable(field: Field, value: Any, options: Options, size: Size) -> Any:
    """Return ``value`` in the form that a tensordict of batch size ``size`` will store rightly."""
    if options.autocast:
        converted = _as_annotated(field.settled(), value, size)
        if converted is not None:
            return converted
    if options.nocast and not size and type(value) is list and len(value) == 0:
        return NonTensorData(value, batch_size=size)  # It has no item to tell its kind by.
    if options.tensor_only or isinstance(value, (Tensor, Node, list)):
        return value
    if isinstance(value, dict):
        # Kept as an object, its tensors would not follow the rows.
        if field.container is not None:
            return _as_container(field.container, value, size)
    elif _is_column(value, size) or (not options.nocast and _becomes_tensor(field, value, size)):
        return value
    return NonTensorData(value, batch_size=size)


def check_tensor_only(schema: Schema) -> None:
    """Refuse the annotations that allow anything but tensors, containers and ``None``."""
    for field in schema.fields.values():
        stated = [hint for hint in field.hints if hint is not type(None)]
        allowed = [cls for cls in field.classes if issubclass(cls, (Tensor, Node))]
        if len(allowed) != len(stated):
            raise TypeError(
                f"tensor_only requires tensor or container types, but the field {field.name!r} of "
                f"{schema.title} is annotated {field.annotation!r}."
            )


def _is_column(value: Any, size: Size) -> bool:
    """Tell whether a NumPy, pandas or Arrow value has a string or another object for each row."""
    if not (size and hasattr(value, "__array__") and hasattr(value, "__len__")):
        return False
    if isinstance(value, np.ndarray):
        return value.dtype.kind not in _NUMERIC_KINDS and value.shape[: len(size)] == size
    return len(value) == size[0]


def _becomes_tensor(field: Field, value: Any, size: Size) -> bool:
    if not isinstance(value, _NUMBERS):
        is_numeric = isinstance(value, np.ndarray) and value.dtype.kind in _NUMERIC_KINDS
        return is_numeric or isinstance(value, (torch.SymInt, torch.SymFloat))
    classes = field.settled().classes
    if not classes or any(cls not in _NUMBERS for cls in classes):
        return True
    if not size and not is_compiling():
        warnings.warn(
            f"The field {field.name!r} of {field.owner.__name__} stores this "
            f"{type(value).__name__} as a tensor, and will keep the number itself from TensorDict "
            "0.17 on. Pass a tensor, or define the class with nocast=True.",
            FutureWarning,
            stacklevel=2,
        )
    return not size


def _as_annotated(field: Field, value: Any, size: Size) -> Any | None:
    """Convert to the one class that the annotation names. ``None`` means that it names none."""
    stated = [hint for hint in field.hints if hint is not type(None)]
    if len(stated) != 1 or not field.classes or (isinstance(value, Node) and value._is_objects):
        return None
    target: Any = field.classes[0]
    try:
        if issubclass(target, Tensor):
            dtype = stated[0].dtype if isinstance(stated[0], type(torch.FloatTensor)) else None
            return value if isinstance(value, Tensor) else torch.as_tensor(value, dtype=dtype)
        if issubclass(target, Node):
            return _as_container(target, value, size)
        if target is np.ndarray:
            return NonTensorData(np.asarray(value), batch_size=size)
        if target is object and isinstance(value, (Tensor, Node)):
            return value
        if not isinstance(stated[0], type):  # Such as ``list[int]``, whose items are left alone.
            if target not in _COLLECTIONS or not isinstance(value, (list, tuple)):
                return NonTensorData(value) if type(value) is target and not size else None
            if size and isinstance(value, list) and isinstance(value, target):
                return None  # Its items are the rows.
        if target is str and size and (isinstance(value, list) or _is_column(value, size)):
            return None  # One string for each row, which ``str`` would make one string of.
        if size and isinstance(value, list) and _lists_rows(target, value, size):
            return _converted_rows(target, value, len(size))
        return NonTensorData(value if isinstance(value, target) else target(value), batch_size=size)
    except (TypeError, ValueError, RuntimeError) as error:
        raise CastError(
            f"Failed to cast the value of {field.name!r} to {target.__name__}: {error}"
        ) from error


def _lists_rows(target: type, value: Any, size: Sequence[int]) -> bool:
    """Tell whether a list has a value for each row, as a field gives where the rows differ."""
    if issubclass(target, _SCALARS):
        return True
    if not size:
        return value is None or isinstance(value, target)
    if not isinstance(value, list) or len(value) != size[0] or isinstance(value, target):
        return False
    return all(_lists_rows(target, row, size[1:]) for row in value)


def _converted_rows(target: type, value: Any, depth: int) -> Any:
    if depth and isinstance(value, list):
        return [_converted_rows(target, row, depth - 1) for row in value]
    if isinstance(value, Node):
        return value
    return NonTensorData(value if value is None or isinstance(value, target) else target(value))


def _as_container(target: Any, value: Any, size: Size) -> Any:
    if isinstance(value, target):
        return value
    if is_branch(value):
        return target._constructed(value._unwrapped())
    if not isinstance(value, Mapping):
        raise TypeError(f"{type(value).__name__} is neither a container nor a mapping")
    builder = target if hasattr(target, "_schema") else TensorDict
    return builder.from_dict(value, batch_size=size)


class CastError(TypeError, ValueError):
    """A value cannot be converted to the type of its field."""
