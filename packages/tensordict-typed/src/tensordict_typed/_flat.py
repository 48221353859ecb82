"""Fast paths for the usual typed container: one dense level of plain tensors.

With so few leaves, the steps that other input needs would cost more than the work itself. Each
function returns ``None`` for such input, and for any failure, which the general path then explains.
A property test holds the two paths equal.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Size, Tensor
from torch.compiler import is_dynamo_compiling

from tensordict_core import TensorDict
from tensordict_core.backend import allocate, as_size, row_count

_NO_BATCH = Size()


def flat_source(values: dict[str, Any], batch_size: Any) -> TensorDict | None:
    """Return a tensordict that keeps the dictionary ``values``."""
    try:
        size = Size(batch_size) if type(batch_size) is list else as_size(batch_size)
        if len(size) == 1 and not is_dynamo_compiling() and (rows := size[0]):
            for value in values.values():
                if type(value) is not Tensor or row_count(value) != rows:
                    return None
        else:
            for value in values.values():
                if type(value) is not Tensor or value.shape[: len(size)] != size:
                    return None
    except (IndexError, RuntimeError, TypeError):
        return None
    source: TensorDict = allocate(TensorDict)
    source._data = values
    source._batch_size = size
    source._device = None
    source._names = None
    source._locked = False
    return source


def flat_row(source: Any, row: int) -> TensorDict | None:
    """Return one row of the first batch dimension."""
    if type(source) is not TensorDict or source._names is not None:
        return None
    size = source._batch_size
    # Compiled code cannot catch the error of a tensor, so the range is checked here.
    if not size or not -(length := size[0]) <= row < length:
        return None
    entries = source._data.copy()
    try:
        for key, value in entries.items():
            if type(value) is not Tensor:
                return None
            entries[key] = value[row]
    except (IndexError, RuntimeError):
        return None
    return source._like(entries, _NO_BATCH if len(size) == 1 else size[1:], source._device, None)


def flat_stack(items: Sequence[Any], kind: Any) -> TensorDict | None:
    """Return the sources of instances of ``kind``, stacked along a new first dimension."""
    sources = []
    for item in items:
        if type(item) is not kind:
            return None
        sources.append(item._tensordict)
    first = sources[0]
    if type(first) is not TensorDict:
        return None
    stacked: TensorDict = first._stack(sources, 0)
    return stacked
