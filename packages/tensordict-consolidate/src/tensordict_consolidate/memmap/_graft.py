"""Moves the content of a new tensordict into one that the caller holds."""

from __future__ import annotations

from typing import Any

from tensordict_consolidate.common.holders import forget_blocks
from tensordict_core import TensorCollection
from tensordict_core.backend import is_branch


def can_graft(target: TensorCollection, new: TensorCollection) -> bool:
    """Tell whether ``target`` can take the content of ``new`` and stay the object that it is."""
    if not (is_branch(target) and is_branch(new)) or target._remote:
        return False
    if target._stack_dim is None or new._stack_dim is None:
        return target._stack_dim is None and new._stack_dim is None
    return (target._stack_dim, target._batch_size) == (new._stack_dim, new._batch_size) and all(
        map(can_graft, target._members(), new._members())
    )


def graft(target: TensorCollection, new: TensorCollection) -> None:
    """Give ``target`` the leaves of ``new``, whatever its lock. Nested containers are kept."""
    if not is_branch(target):
        _take_objects(target, new)
        return
    forget_blocks(target)
    target._directory, target._device = new._directory, new._device
    if target._stack_dim is not None:
        for member, new_member in zip(target._members(), new._members(), strict=True):
            graft(member, new_member)
        return
    entries = new._entries()
    for key in [key for key in target._keys() if key not in entries]:
        target._drop(key)
    target._reshape_batch(new._batch_size)
    target._rename_dims(new._names)
    for key, value in entries.items():
        old = target._get(key)
        if can_graft(old, value) and (type(old) is type(value) or not value._is_tensorclass):
            graft(old, value)
        else:
            target._put(key, value)


def _take_objects(target: Any, new: Any) -> None:
    target._cells, target._mirror, target._rows, target._at = new._cells, new._mirror, None, 0
