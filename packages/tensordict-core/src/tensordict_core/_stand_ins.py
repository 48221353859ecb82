"""Remembers the copies that stand where a view is expected, so that a write to one is refused."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from tensordict_core._torch_private import is_compiling, without_transforms

# By the id of each one's storage, a reference that removes the row and the reason to give. It is
# nearly always empty. An attribute of the tensor would miss its views, and travel with its pickles.
stand_ins: dict[int, tuple[Any, str]] = {}


def stand_in(copy: Tensor, reason: str) -> Tensor:
    """Have the methods that write in place refuse ``copy`` and its views, and return it."""
    if not is_compiling():
        storage = _storage(copy)
        # What vmap returns may lie in the same memory, and is nobody's stand-in.
        owner, mark = storage if without_transforms(copy) is copy else copy, id(storage)
        stand_ins[mark] = weakref.ref(owner, lambda _: stand_ins.pop(mark, None)), reason
    return copy


def why_refused(leaf: Tensor) -> str | None:
    """Return the reason that was given, if this is such a copy."""
    return stand_ins.get(id(_storage(leaf)), (None, None))[1]


def any_stand_in(leaves: Iterable[Tensor]) -> bool:
    """Tell whether one of these is such a copy."""
    return any(map(why_refused, leaves))


def accept_writes(leaves: Iterable[Tensor]) -> None:
    """Take back ``stand_in``, for a caller that carries the writes to their source."""
    for leaf in leaves if stand_ins else ():
        stand_ins.pop(id(_storage(leaf)), None)


def _storage(leaf: Tensor) -> object:
    leaf = without_transforms(leaf)
    leaf = leaf.values() if leaf.layout is torch.jagged else leaf
    return leaf.untyped_storage() if leaf.layout is torch.strided else leaf
