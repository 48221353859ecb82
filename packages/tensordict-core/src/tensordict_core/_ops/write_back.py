"""The ``with`` blocks that carry what was written into a result back to its source."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator
from typing import Any, Self

import torch
from torch import Tensor
from torch.compiler import is_compiling

from tensordict_core._index import whole
from tensordict_core._node.kernels import is_branch
from tensordict_core._node.walks import counterparts
from tensordict_core._ops.locking import Locking
from tensordict_core._torch_private import in_transform


class WriteBack(Locking):
    """Makes the result of an operation that has a reverse usable in a ``with`` statement."""

    def _writing_back(self, source: Any, reverse: Callable[[Any], Any], cast: bool = False) -> Self:
        """Have a block over this result end by storing ``reverse(result)`` in ``source``.

        With ``cast``, an entry that the source has goes back to its device and dtype.
        """
        # A strong reference would keep every earlier result of ``td = td.to(...)`` alive.
        reference = weakref.ref(source)

        def undo(result: Any, failed: bool) -> None:
            target = reference()
            if target is not None and not failed:
                _store_changes(target, reverse(result), cast)

        self._undo = undo
        return self


def _store_changes(target: Any, result: Any, cast: bool) -> None:
    """Copy into the levels that are locked, all or none, and rebind the entries of the others."""
    changes = list(_changes(target, result, cast))

    def copy(plan: Any) -> None:
        for level, key, new in changes:
            if level._locked:
                level._plan_entry(key, whole(level._batch_size), new, plan, True)

    if any([level._locked for level, _, _ in changes]):
        target._run_plan(copy, True, False)
    for level, key, new in changes:
        if not level._locked:
            level._set_path((key,), new, False, False)


def _changes(target: Any, result: Any, cast: bool) -> Iterator[tuple[Any, str, Any]]:
    for key, new in counterparts(target, result).items():
        old = target._members()[key] if type(key) is int else target._get(key)
        if is_branch(old) and is_branch(new):
            yield from _changes(old, new, cast)
            continue
        if isinstance(old, Tensor) and isinstance(new, Tensor):
            if _is_unchanged(old, new, cast):
                continue
            new = new.to(old.device, old.dtype) if cast else new
        elif getattr(old, "_is_objects", False) and old._holds_the_same(new):
            continue
        yield target, key, new


def _is_unchanged(old: Tensor, new: Tensor, cast: bool) -> bool:
    """Tell whether ``old`` can stay, with its identity and the precision that a cast would cost."""
    if old is new:
        return True
    if is_compiling() or in_transform() or old.is_nested or new.is_nested or old.shape != new.shape:
        return False
    if new.is_meta:
        return True
    same_kind = old.dtype == new.dtype and old.device == new.device
    if same_kind and old.data_ptr() == new.data_ptr() and old.stride() == new.stride():
        return old.requires_grad == new.requires_grad or not torch.is_grad_enabled()
    if not (cast or same_kind) or (new.requires_grad and not old.is_leaf):
        return False
    if new.requires_grad != old.requires_grad and torch.is_grad_enabled():
        return False
    went = old.detach().to(new.device, new.dtype)
    return bool(((went == new) | ((went != went) & (new != new))).all())
