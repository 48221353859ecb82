"""Builds a tensordict from dictionaries, tuples, dataclasses and lists, to any depth."""

from __future__ import annotations

import dataclasses
import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from numbers import Number
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Size, Tensor

from tensordict_core._arguments import NO_BATCH, DeviceLike, SizeLike, as_size
from tensordict_core._convert.structured import is_struct_array, struct_fields
from tensordict_core._errors import blame
from tensordict_core._node.kernels import Node, is_branch
from tensordict_core._node.reading import all_entries
from tensordict_core._registry import containers
from tensordict_core._values import as_tensor

_dataclass_converters: list[Callable[..., Any]] = []


class Batching(NamedTuple):
    """How the result of a conversion gets its batch size: given, found from the leaves, or none."""

    size: Size | None
    is_auto: bool
    max_dims: int | None


class BatchingError(ValueError, TypeError):
    """The batch size is asked for in two ways. Callers catch either base class, by method."""


def batching(batch_size: SizeLike | None, auto: bool | None, batch_dims: int | None) -> Batching:
    """Read the arguments of ``from_dict``, where a given batch size wins over ``auto``."""
    if batch_size is not None and batch_dims is not None:
        raise BatchingError("Cannot pass both batch_size and batch_dims.")
    if batch_size is not None:
        return Batching(as_size(batch_size), False, None)
    return Batching(None, batch_dims is not None if auto is None else auto, batch_dims)


def strict_batching(batch_size: SizeLike | None, auto: bool, batch_dims: int | None) -> Batching:
    """Read the arguments of ``from_tuple`` and its like, which refuse a contradiction."""
    if auto and batch_size is not None:
        raise BatchingError(
            "Conflicting batch sizes: pass batch_size or auto_batch_size, not both."
        )
    return batching(batch_size, auto or None, batch_dims)


def build(
    fields: Mapping[Any, Any],
    how: Batching,
    device: DeviceLike | None,
    names: Sequence[str | None] | None = None,
) -> Any:
    """Return the dense tensordict of ``fields``, each value converted."""
    td = _level(fields, how, device, ())
    if how.is_auto:
        td.auto_batch_size_(how.max_dims)
    if names is not None:
        td.names = names
    return td


def fields_of(value: object) -> Mapping[Any, Any] | None:
    """Return the named parts of what becomes a tensordict, or ``None`` for anything else."""
    if isinstance(value, Node):
        return None
    if isinstance(value, Mapping):
        return value
    if isinstance(value, tuple):
        if hasattr(value, "_fields"):
            return named_fields(value)
        if hasattr(value, "n_fields"):
            warnings.warn(
                f"A {type(value).__name__} result is converted like a plain tuple, with the keys "
                "'0', '1'. This will change: from_namedtuple() gives the names of its fields.",
                FutureWarning,
                stacklevel=3,
            )
        return numbered(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return dataclass_fields(value)
    return struct_fields(value) if is_struct_array(value) else None


def is_data_frame(value: object) -> bool:
    """Tell whether a value is a ``pandas.DataFrame``, without importing pandas."""
    return "pandas" in sys.modules and isinstance(value, sys.modules["pandas"].DataFrame)


def mapping_fields(value: Any, method: str) -> Mapping[Any, Any]:
    """Return the entries of a mapping or of a container."""
    if is_branch(value):
        return all_entries(value, method)
    if not isinstance(value, Mapping):
        raise TypeError(f"{method} expects a mapping, got {type(value).__name__}.")
    return value


def numbered(values: Sequence[Any]) -> dict[str, Any]:
    """Return the items of a sequence under the keys ``"0"``, ``"1"`` and so on."""
    return {str(position): value for position, value in enumerate(values)}


def named_fields(value: Any) -> dict[str, Any]:
    """Return the fields of a named tuple, or of a result of ``torch.max`` and its like."""
    names = getattr(value, "_fields", getattr(value, "__match_args__", None))
    if names is None or not isinstance(value, tuple):
        raise TypeError(f"Expected a named tuple, got {type(value).__name__}.")
    return dict(zip(names, value, strict=False))


def dataclass_fields(value: Any) -> dict[str, Any]:
    """Return the fields of an instance of a dataclass or of a tensorclass."""
    if isinstance(value, Node) and value._is_tensorclass:
        return all_entries(value, "from_dataclass") | dict.fromkeys(value._unset_fields())
    if isinstance(value, type) or not dataclasses.is_dataclass(value):
        raise TypeError(f"Expected an instance of a dataclass, got {value!r:.80}.")
    return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}


def from_values(values: list[Any], ndim: int = 0) -> Any:
    """Return a list as a tensor if it is an array of numbers, and else as one object per row.

    The objects are ``ndim`` lists deep, or if that is 0, as deep as the lists have one length.
    """
    if (tensor := _tensor_of(values)) is not None:
        return tensor
    rows, size = values, [len(values)]
    while len(size) != ndim and rows and all(isinstance(row, list) for row in rows):
        if len({len(row) for row in rows}) != 1:
            break
        size.append(len(rows[0]))
        rows = [item for row in rows for item in row]
    return containers.object_column._of(list(rows), Size(size))


def with_objects_of(template: Any, fields: Mapping[Any, Any]) -> dict[Any, Any]:
    """Keep a number from becoming a tensor, where a tensorclass in ``template`` holds an object."""
    kept = dict(fields)
    for key, value in fields.items():
        model = template._describe(key) if isinstance(key, str) else None
        if is_branch(model):
            kept[key] = with_objects_of(model, value) if isinstance(value, dict) else value
        elif template._is_tensorclass and isinstance(model, Node) and isinstance(value, Number):
            kept[key] = containers.shared_object(value)
    return kept


def with_classes_of(template: Any, built: Any) -> Any:
    """Return ``built`` with each plain level in the class that ``template`` has there."""
    entries = {}
    for key, value in built._entries().items():
        if type(value) is containers.dense and is_branch(model := template._describe(key)):
            entries[key] = with_classes_of(model, value)
        elif not (template._is_tensorclass and is_none(value)):
            entries[key] = value
    return template._like(entries, built._batch_size, built._device, built._names)


def is_none(entry: Any) -> bool:
    """Tell whether an entry is the object ``None``, shared by all rows."""
    return type(entry) is containers.shared_object and entry.data is None


def register_dataclass_converter(converter: Callable[..., Any]) -> None:
    """Have ``from_dataclass(as_tensorclass=True)`` hand its arguments to ``converter``."""
    _dataclass_converters[:] = [converter]


def dataclass_converter() -> Callable[..., Any]:
    """Return the function that makes a tensorclass from a dataclass."""
    if not _dataclass_converters:
        raise ImportError("as_tensorclass=True needs tensordict-typed: import tensordict_typed.")
    return _dataclass_converters[0]


def _level(
    fields: Mapping[Any, Any], how: Batching, device: DeviceLike | None, above: tuple[object, ...]
) -> Any:
    entries = {}
    for key, value in fields.items():
        try:
            entries[key] = value if type(value) is Tensor else _entry(value, how, device, above)
        except Exception as error:
            blame(error, key if isinstance(key, str) else str(key))
            raise
    return containers.dense(entries, how.size, device)


def _entry(value: Any, how: Batching, device: DeviceLike | None, above: tuple[object, ...]) -> Any:
    if isinstance(value, Node):
        # Finding the batch size changes that of the levels below, which are the caller's.
        return value._copy() if how.is_auto else value
    if isinstance(value, list):
        return from_values(value, len(how.size or NO_BATCH))
    if how.size and isinstance(value, (int, float, complex, np.generic)):
        return containers.shared_object(value, batch_size=how.size)
    if is_data_frame(value):
        return containers.dense.from_pandas(value)
    if (fields := fields_of(value)) is None:
        return value
    if any(value is outer for outer in above):
        raise ValueError("Cannot convert a container that contains itself.")
    return _level(fields, how, device, (*above, value))


def _tensor_of(values: list[Any]) -> Tensor | None:
    first: Any = values
    while isinstance(first, (list, tuple)) and first:
        first = first[0]
    try:
        if isinstance(first, (int, float, complex, np.number, np.bool_, list, tuple)):
            return as_tensor(values) if _needs_grad(values) else torch.tensor(values)
    except (TypeError, ValueError, RuntimeError):  # Ragged, or not all of it is numbers.
        pass
    return None


def _needs_grad(values: Sequence[Any]) -> bool:
    """Tell whether ``torch.tensor`` would cut one of these off from its graph."""
    if {*map(type, values)} <= {bool, int, float}:
        return False
    return any(
        _needs_grad(item) if isinstance(item, (list, tuple)) else getattr(item, "requires_grad", 0)
        for item in values
    )
