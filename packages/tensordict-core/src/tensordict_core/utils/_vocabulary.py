"""Type aliases, dtype tables and small helpers that programs import by name."""

from __future__ import annotations

import json
from collections.abc import Sequence
from types import ModuleType
from typing import Any, Literal, TypeAlias

import numpy as np
import torch
from torch import Tensor

from tensordict_core import TensorCollection

CompatibleType: TypeAlias = Tensor | TensorCollection
DeviceType: TypeAlias = torch.device | str | int
IndexType: TypeAlias = int | slice | str | Tensor | list[Any] | tuple[Any, ...] | None
STORE_BACKENDS: TypeAlias = Literal["redis", "dragonfly"]

_SHARED_DTYPES = """
    bool complex64 complex128 float16 float32 float64 int8 int16 int32 int64 uint8 uint16 uint32
    uint64
"""
NUMPY_TO_TORCH_DTYPE_DICT = {
    np.dtype(name): getattr(torch, name) for name in _SHARED_DTYPES.split()
}
TORCH_TO_NUMPY_DTYPE_DICT = {value: key for key, value in NUMPY_TO_TORCH_DTYPE_DICT.items()}


def convert_ellipsis_to_idx(idx: Any, batch_size: Sequence[int]) -> Any:
    """Return an index with ``...`` spelt out as slices. One without it is returned as it is.

    Args:
        idx: Any index.
        batch_size: The shape that it applies to.

    Raises:
        RuntimeError: If it has several ellipses, or covers more dimensions than there are.

    Examples:
        >>> from tensordict.utils import convert_ellipsis_to_idx
        >>> convert_ellipsis_to_idx((..., 0), [4, 2])
        (slice(None, None, None), 0)
    """
    items = idx if isinstance(idx, tuple) else (idx,)
    places = [at for at, item in enumerate(items) if item is Ellipsis]
    if not places:
        return idx
    if len(places) > 1:
        raise RuntimeError("An index can only have one ellipsis at most.")
    left = len(batch_size) - sum(map(_dims_covered, items))
    if left < 0:
        raise RuntimeError("Not enough dimensions in TensorDict for index provided.")
    return (*items[: places[0]], *[slice(None)] * left, *items[places[0] + 1 :])


def _dims_covered(item: Any) -> int:
    if item is None or item is Ellipsis or isinstance(item, bool):
        return 0
    is_mask = isinstance(item, (Tensor, np.ndarray)) and item.dtype in (torch.bool, bool)
    return item.ndim if is_mask else 1


def get_json_backend() -> ModuleType:
    """Return the library that reads and writes stored metadata, which is ``json``."""
    return json


def set_json_backend(backend: str) -> None:
    """Accept ``"json"``, the only library that is used for stored metadata.

    Args:
        backend: The name of the library.

    Raises:
        ValueError: For any other, ``"orjson"`` included.
    """
    if backend != "json":
        raise ValueError(
            f"The JSON backend must be 'json', got {backend!r}. orjson would store NaN and "
            "infinity as null."
        )
