"""Makes tensors over a mapped storage."""

from __future__ import annotations

import math
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Size, Tensor, UntypedStorage

from tensordict_consolidate.common.ragged import nested_over
from tensordict_consolidate.memmap._mapping import MappedStorage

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
    blank: Any = torch.empty(0, dtype=dtype, device="cpu")
    tensor: Tensor = blank.set_(storage, offset, shape, stride)
    if isinstance(storage, MappedStorage) and storage.first_view is None:
        storage.first_view = weakref.ref(tensor)
    return tensor
