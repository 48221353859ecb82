"""Reads a leaf whose shape differs between the members of a lazy stack."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tensordict_core._jagged import like_the_others, nest, stack_padded
from tensordict_core._kinds import class_of, is_tensor_class
from tensordict_core._node.kernels import Node


def read_ragged(
    root: Node,
    path: Sequence[str],
    *,
    as_list: bool = False,
    as_padded_tensor: bool = False,
    as_nested_tensor: bool = False,
    padding_side: str = "right",
    layout: torch.layout | None = None,
    padding_value: float = 0.0,
) -> Any:
    """Return the entry at ``path`` in the form asked for, or ``None`` if there is none."""
    forms = as_list + as_padded_tensor + as_nested_tensor
    if forms > 1:
        raise ValueError("Pass only one of as_list, as_padded_tensor and as_nested_tensor.")
    check_side(padding_side)
    parent, key = root._branch(path[:-1]), path[-1]
    entry = None if parent is None else parent._describe(key)
    if entry is None:
        return None
    if not forms or parent._stack_dim is None or not is_tensor_class(class_of(entry)):
        return parent._get(key)
    if as_list:
        return _as_list(parent, key)
    if as_padded_tensor:
        return _padded(parent, key, padding_value, padding_side)
    return nest([member._get(key) for member in parent._members()], layout or torch.jagged)


def check_side(padding_side: str) -> None:
    """Refuse a side that is neither left nor right."""
    if padding_side not in ("left", "right"):
        raise ValueError(f"padding_side must be 'left' or 'right', got {padding_side!r}")


def _as_list(node: Node, key: str) -> Any:
    if node._stack_dim is None:
        return node._get(key)
    return [_as_list(member, key) for member in node._members()]


def _padded(node: Node, key: str, value: float, side: str) -> Any:
    if node._stack_dim is None:
        return node._get(key)
    rows: list[Tensor] = [_padded(member, key, value, side) for member in node._members()]
    rows = like_the_others(rows)
    if len({row.ndim for row in rows}) > 1:
        shapes = [list(row.shape) for row in rows]
        raise RuntimeError(f"Cannot pad {key!r}: its numbers of dimensions differ, in {shapes}.")
    return stack_padded(rows, value, node._stack_dim, side == "left")
