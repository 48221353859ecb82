"""A tree that describes each tensor of another, and casts that follow it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from tensordict_core._arguments import NO_BATCH
from tensordict_core._jagged import leaf_shape
from tensordict_core._kinds import class_of, is_tensor_class
from tensordict_core._node.kernels import is_branch
from tensordict_core._node.protocol import Stub
from tensordict_core._node.reading import refuse_exclusive_keys
from tensordict_core._node.tree import restore_class
from tensordict_core._registry import containers

ALL_FIELDS = ("device", "dtype", "shape")
# Without tensordict-typed, which defines it, a description is a plain level with the same keys.
_CLASS = "tensordict_typed._attrs.TensorAttrs"


def describe_tensor(leaf: Any, fields: Sequence[str]) -> Any:
    """Return a plain level that holds some attributes of a tensor, or of a stub."""
    if unknown := [name for name in fields if name not in ALL_FIELDS]:
        raise ValueError(f"fields takes some of {ALL_FIELDS}, not {unknown}.")
    shape = leaf.shape if isinstance(leaf, Stub) else leaf_shape(leaf)
    found = {"device": leaf.device, "dtype": leaf.dtype, "shape": shape}
    entries = {f"tgt_{name}": containers.shared_object(found[name]) for name in fields}
    return containers.dense._of(entries, NO_BATCH, None, None)


def describe_tensors(node: Any, fields: Sequence[str], each: Callable[..., Any] = map) -> Any:
    """Do ``TensorDictBase.attrs``. ``each`` maps a function over the entries of this level."""

    def describe(key: str, value: Any) -> Any:
        if is_branch(value):
            return describe_tensors(value, fields)
        if is_tensor_class(class_of(value)):
            return restore_class(describe_tensor(value, fields), _CLASS)
        return node._get(key)._broadcast_rows(NO_BATCH)._copy()

    refuse_exclusive_keys(node, "attrs")
    outline = node._outline()
    entries = dict(zip(outline, each(describe, outline, outline.values()), strict=True))
    return node._like(entries, NO_BATCH, None, None)


def targets_of(described: Any) -> dict[tuple[str, ...], tuple[Any, Any]]:
    """Return the device and the dtype that a result of ``attrs`` gives each key."""
    if any(f"tgt_{name}" in described._keys() for name in ALL_FIELDS):
        return {(): tuple([described.get_non_tensor(f"tgt_{n}", None) for n in ALL_FIELDS[:2]])}
    return {
        (key, *path): target
        for key, level in described._outline().items()
        if is_branch(level)
        for path, target in targets_of(level).items()
    }
