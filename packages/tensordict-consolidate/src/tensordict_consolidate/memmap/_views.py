"""Makes tensors of a dense or nested shape over a mapped storage."""

from __future__ import annotations

import math
import operator
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Size, Tensor, UntypedStorage

from tensordict_consolidate.common.mapped import MappedStorage
from tensordict_core.backend import nested_over, nested_sizes

# The shape of a dense tensor, or a table with the shape of each row of a nested tensor.
Shape = Size | Tensor


def element_count(shape: Shape) -> int:
    """Return the number of elements, in integers that cannot overflow."""
    return sum(map(math.prod, shape.tolist())) if isinstance(shape, Tensor) else math.prod(shape)


def view(storage: UntypedStorage, dtype: torch.dtype, shape: Shape) -> Tensor:
    """Return the start of a storage as a row-major tensor, or as rows that lie end to end."""
    if not isinstance(shape, Tensor):
        return strided_view(storage, dtype, 0, shape, ())
    return nested_over(strided_view(storage, dtype, 0, (element_count(shape),), ()), shape)


def strided_view(
    storage: UntypedStorage,
    dtype: torch.dtype,
    offset: int,
    shape: Sequence[int],
    stride: Sequence[int],
) -> Tensor:
    """Return any view of a storage. No strides mean row-major."""
    if torch.is_inference_mode_enabled():
        # An inference tensor keeps no count of its writes, and takes none outside that mode.
        with torch.inference_mode(False):
            return strided_view(storage, dtype, offset, shape, stride)
    blank: Any = torch.empty(0, dtype=dtype, device="cpu")
    tensor: Tensor = blank.set_(storage, offset, shape, stride)
    if isinstance(storage, MappedStorage) and storage.first_view is None:
        storage.first_view = weakref.ref(tensor)
    return tensor


def shape_of(tensor: Tensor) -> Shape:
    """Return the shape of a dense tensor, or the table of a strided nested one."""
    return nested_sizes(tensor) if tensor.is_nested else tensor.shape


def as_shape(given: tuple[Any, ...]) -> Shape:
    """Read ``(2, 3)``, ``((2, 3),)`` or ``(table,)``."""
    only: Any = given[0] if len(given) == 1 else given
    if isinstance(only, Tensor) and only.ndim == 2:
        shape: Shape = only.to("cpu", torch.int64, copy=True).contiguous()
        sizes = only.flatten().tolist()
    else:
        is_sequence = hasattr(only, "__iter__") and getattr(only, "ndim", None) != 0
        sizes = [operator.index(size) for size in (only if is_sequence else [only])]
        shape = Size(sizes)
    if any(size < 0 for size in sizes):
        raise ValueError(f"A shape cannot have a negative size, got {only}.")
    return shape
