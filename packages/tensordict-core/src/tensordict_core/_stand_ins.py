"""Remembers the copies that stand where a view is expected, so that a write to one is refused."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from typing import Any

from torch import Tensor

from tensordict_core._torch_private import is_compiling

# By the id of each, a reference that removes the row and the reason to give. It is nearly always
# empty. An attribute of the tensor would travel with its pickles, which can take a write.
stand_ins: dict[int, tuple[Any, str]] = {}


def stand_in(copy: Tensor, reason: str) -> Tensor:
    """Have the methods that write in place refuse ``copy``, and return it."""
    if not is_compiling():
        mark = id(copy)
        stand_ins[mark] = weakref.ref(copy, lambda _: stand_ins.pop(mark, None)), reason
    return copy


def any_stand_in(leaves: Iterable[Tensor]) -> bool:
    """Tell whether one of these is such a copy."""
    return any(map(stand_ins.__contains__, map(id, leaves)))
