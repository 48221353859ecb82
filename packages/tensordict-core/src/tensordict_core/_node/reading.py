"""Reads that must see all of the data: none of them passes over a part of a lazy stack."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from tensordict_core._errors import ExclusiveKeysError
from tensordict_core._jagged import cat_nested
from tensordict_core._node.kernels import Node, is_branch
from tensordict_core._node.protocol import Entry
from tensordict_core._node.walks import walk
from tensordict_core._torch_private import no_subclass_dispatch
from tensordict_core._unbatched import UnbatchedTensor


def all_entries(node: Node, method: str) -> dict[str, Entry]:
    """Return the entries of one level, those of a lazy stack stacked.

    Raises:
        RuntimeError: If the members of a lazy stack differ in their keys.
    """
    if node._stack_dim is None:
        return node._parts()
    refuse_exclusive_keys(node, method)
    return node._entries()


def refuse_exclusive_keys(node: Node, method: str | None = None) -> None:
    """Raise if some members of a lazy stack have keys at this level that others lack."""
    if exclusive := exclusive_keys(node):
        what = f"the method {method}" if method else "A dense result"
        raise ExclusiveKeysError(
            f"{what} cannot complete when there are exclusive keys. Only some members of the lazy "
            f"stack have {exclusive}: keep them with densify(), exclude them, or work on the "
            "members one by one."
        )


def exclusive_keys(node: Node) -> list[str]:
    """Return the keys of this level that some members of a lazy stack have and others lack."""
    if node._stack_dim is None:
        return []
    members = node._members()
    common = set(node._keys())
    found: set[str] = set()
    for member in members:
        if len(keys := member._keys()) != len(common):
            found.update(set(keys) - common)
        if member._stack_dim is not None:
            found.update(exclusive_keys(member))
    return sorted(found)


def keyed_leaves(node: Node, method: str) -> dict[tuple[str, ...], Entry]:
    """Return the tensors and columns of objects by key, depth first, as ``all_entries`` does."""
    entries = walk(node, lambda level: all_entries(level, method))
    return {path: entry for path, entry in entries if path and not is_branch(entry)}


def keyed_tensors(node: Node, method: str) -> dict[tuple[str, ...], Tensor]:
    """Act as ``keyed_leaves``, without the objects."""
    leaves = keyed_leaves(node, method)
    return {path: leaf for path, leaf in leaves.items() if isinstance(leaf, Tensor)}


def flat_values(leaf: Tensor) -> Tensor:
    """Return the elements of any tensor as an ordinary one with a single dimension."""
    if leaf.layout is torch.jagged:
        return cat_nested([leaf], 0).values().flatten()
    if leaf.is_nested:
        return torch.cat([row.flatten() for row in leaf.unbind(0)])
    if isinstance(leaf, UnbatchedTensor):
        with no_subclass_dispatch():
            return leaf.reshape(-1)
    return leaf.flatten()


def python_value(column: Any) -> Any:
    """Return the object that all rows share, or the nested list of one object per row."""
    return column.data if column._is_shared_object or column._is_one_member() else column.tolist()
