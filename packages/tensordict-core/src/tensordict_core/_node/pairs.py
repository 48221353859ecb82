"""Pairs the leaves of two trees that hold nothing but ordinary tensors, for one list kernel.

These are shortcuts: they report failure before anything has changed, and the caller then takes the
general path, which handles every container and names what is wrong.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Size, Tensor
from torch.compiler import is_compiling
from torch.nn import Parameter

from tensordict_core._index import Index
from tensordict_core._node.kernels import Node
from tensordict_core._node.overlap import are_apart, has_addresses, overlapping
from tensordict_core._node.writable import take_any_write
from tensordict_core._torch_private import any_requires_grad, foreach, in_transform

ORDINARY = frozenset([Tensor, Parameter])
_copy_each: Any = foreach("copy_")


def pair_plain(
    node: Node, other: Node, mine: list[Tensor], theirs: list[Tensor], exact: bool, by_ndim: bool
) -> bool:
    """Add each leaf of ``other`` to ``theirs``, and the leaf that ``node`` has there to ``mine``.

    With ``exact``, the keys must be the same on both sides.
    ``by_ndim`` refuses leaves of which torch would broadcast one along the batch dimensions.
    """
    targets: Any = node._data
    values: Any = other._data
    if type(targets) is not dict or type(values) is not dict:
        return False
    if exact and len(targets) != len(values):
        return False
    try:
        for key, value in values.items():
            target = targets[key]
            if (type(value) is Tensor or type(value) is Parameter) and (
                type(target) is Tensor or type(target) is Parameter
            ):
                if by_ndim and target.ndim != value.ndim:
                    return False
                mine.append(target)
                theirs.append(value)
                continue
            if target._batch_size != node._batch_size and _lost_rows(target, node):
                return False
            if not pair_plain(target, value, mine, theirs, exact, by_ndim):
                return False
    except (AttributeError, KeyError):  # A leaf of another kind, or a key that is missing.
        return False
    return True


def _lost_rows(level: Node, parent: Node) -> bool:
    """Tell whether a nested level was resized on its own."""
    return level._batch_size[: len(parent._batch_size)] != parent._batch_size


def needs_no_graph(leaves: list[Tensor]) -> bool:
    """Tell whether a list kernel may run.

    It would tie all its results into one autograd node, which runs backward only once.
    """
    if is_compiling() or in_transform():
        return False
    return not (torch.is_grad_enabled() and any_requires_grad(*leaves))


def copy_each(targets: list[Tensor], values: list[Tensor], non_blocking: bool) -> bool:
    """Copy ordinary tensors in one kernel, if none can be refused or shares its memory."""
    # The list kernel has no derivative, for what it reads or for what it overwrites.
    if not needs_no_graph(targets + values):
        return False
    try:
        if not all(map(Tensor.is_same_size, targets, values)):
            return False
        if not (take_any_write(targets) and are_apart(targets, values)):
            return False
        _copy_each(targets, values, non_blocking)
    except RuntimeError:  # There is no leaf, or a sparse or nested one.
        return False
    return True


def copy_one(target: Tensor, value: Tensor, non_blocking: bool) -> bool:
    """Act as ``copy_each`` for one tensor, which torch itself takes whole or not at all."""
    try:
        if not has_addresses() or target.shape != value.shape or target.is_inference():
            return False
        read = value.untyped_storage()
        may_share = read is target.untyped_storage() or not read.resizable()
        if may_share and overlapping([target], [value]):
            return False
        target.copy_(value, non_blocking)
    except RuntimeError:  # The general path names the key.
        return False
    return True


def copy_plain(node: Node, source: Node, non_blocking: bool) -> bool:
    """Copy ``source`` into ``node``."""
    targets: list[Tensor] = []
    values: list[Tensor] = []
    return (
        source._batch_size == node._batch_size
        and pair_plain(node, source, targets, values, False, False)
        and copy_each(targets, values, non_blocking)
    )


def copy_rows_plain(node: Node, source: Node, item: Any, size: Size, non_blocking: bool) -> bool:
    """Copy ``source`` into the views ``leaf[item]``, of batch size ``size``, if it fits."""
    leaves: list[Tensor] = []
    values: list[Tensor] = []
    if source._batch_size != size or not pair_plain(node, source, leaves, values, False, False):
        return False
    try:
        views = [leaf[item] for leaf in leaves] if has_addresses() else []
    except (IndexError, RuntimeError):
        return False
    return len(views) > 0 and copy_each(views, values, non_blocking)


def scatter_plain(node: Node, source: Node, rows: Index) -> bool:
    """Write ``source`` into the ``rows`` of an advanced index, if no leaf needs converting."""
    targets: list[Tensor] = []
    values: list[Tensor] = []
    if source._batch_size != rows.size or not pair_plain(
        node, source, targets, values, False, False
    ):
        return False
    if not needs_no_graph(targets + values):
        return False
    before, after, items = rows.ndim, len(rows.size), rows.items
    picks = [item for item in items if isinstance(item, Tensor)]
    try:
        for target, value in zip(targets, values):
            if (
                target.dtype is not value.dtype
                or target.device != value.device
                or target.shape[before:] != value.shape[after:]
            ):
                return False
        if not (take_any_write(targets) and are_apart(targets, values + picks)):
            return False
        for target, value in zip(targets, values):
            target[items] = value
    except (IndexError, RuntimeError):
        return False
    return True
