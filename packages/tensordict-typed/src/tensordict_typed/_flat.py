"""The fast path that builds the usual typed container: one dense level of plain tensors.

With so few leaves, the steps that other input needs would cost more than the work itself. It
returns ``None`` for such input, and for any failure, which the general path then explains.
A property test holds the two paths equal.
"""

from __future__ import annotations

from typing import Any

from torch import Size, Tensor
from torch.compiler import is_dynamo_compiling

from tensordict_core import TensorDict
from tensordict_core.backend import allocate, as_size, row_count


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
