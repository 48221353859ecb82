"""Fast paths for the usual typed container: one dense level of plain tensors.

With so few leaves, the steps that other input needs would cost more than the work itself. Each
function returns ``None`` for such input, and for any failure, which the general path then explains.
A property test holds the two paths equal.
"""

from __future__ import annotations

from collections.abc import Sequence
from operator import itemgetter
from typing import Any

import torch
from torch import Size, Tensor

from tensordict_core import TensorDict
from tensordict_core.backend import allocate, as_size

_NO_BATCH = Size()
_dense = TensorDict._of
_stack = torch.stack


def flat_source(values: dict[str, Any], batch_size: Any) -> TensorDict | None:
    """Return a tensordict that keeps the dictionary ``values``."""
    try:
        size = Size(batch_size) if type(batch_size) is list else as_size(batch_size)
        if len(size) == 1:
            (rows,) = size
            for value in values.values():
                if type(value) is not Tensor or value.shape[0] != rows:
                    return None
        else:
            for value in values.values():
                if type(value) is not Tensor or value.shape[: len(size)] != size:
                    return None
    except (IndexError, RuntimeError, TypeError):
        return None
    source: TensorDict = allocate(TensorDict)
    source._data, source._batch_size = values, size
    source._device = source._names = None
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
    entries = {}
    try:
        for key, value in source._data.items():
            if type(value) is not Tensor:
                return None
            entries[key] = value[row]
    except (IndexError, RuntimeError):
        return None
    return _dense(entries, _NO_BATCH if len(size) == 1 else size[1:], source._device, None)


def flat_stack(items: Sequence[Any], kind: Any) -> TensorDict | None:
    """Return the sources of instances of ``kind``, stacked along a new first dimension."""
    first: Any = items[0]._tensordict if type(items[0]) is kind else None
    if type(first) is not TensorDict or first._names is not None:
        return None
    size, device, data = first._batch_size, first._device, first._data
    count, rows = len(data), []
    for item in items:
        source = item._tensordict if type(item) is kind else None
        if type(source) is not TensorDict or len(source._data) != count:
            return None
        if source._batch_size != size or (device is not None and source._device != device):
            return None
        rows.append(source._data)
    # A getter reads all the keys of a row at once, but gives no tuple for fewer than two.
    if count < 2:
        return None
    entries = {}
    try:
        for key, column in zip(data, zip(*map(itemgetter(*data), rows))):
            if type(column[0]) is not Tensor:
                return None
            stacked = entries[key] = _stack(column)
            if type(stacked) is not Tensor:
                return None
    except (KeyError, RuntimeError, TypeError):
        return None
    return _dense(entries, Size((len(rows), *size)), device, None)
