"""Pairs the leaves of two trees that hold nothing but ordinary tensors, for one list kernel.

These are shortcuts: they report failure before anything has changed, and the caller then takes the
general path, which handles every container and names what is wrong.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Size, Tensor
from torch.compiler import is_compiling
from torch.nn import Parameter

from tensordict_core._index import Index
from tensordict_core._node.kernels import Node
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


def may_overlap(target: Tensor, value: Tensor) -> bool:
    """Tell whether a copy could overwrite rows before it has read them. torch misses some cases."""
    if is_compiling() or in_transform():
        return True  # Tensors have no address there.
    return value.layout is torch.strided and _same_storage(target, value)


def _same_storage(first: Tensor, second: Tensor) -> bool:
    return first.untyped_storage().data_ptr() == second.untyped_storage().data_ptr()


def share_storage(targets: Sequence[Node], sources: Sequence[Node]) -> bool:
    """Act as ``may_overlap``, for any leaves in memory of two groups of containers."""
    if is_compiling() or in_transform():
        return True
    mine, theirs = [
        {
            leaf.untyped_storage().data_ptr()
            for node in nodes
            if not node._reads_are_copies()
            for leaf in node._leaves()
            if leaf.layout is torch.strided
        }
        for nodes in (targets, sources)
    ]
    return not mine.isdisjoint(theirs)


def copy_plain(node: Node, source: Node, non_blocking: bool) -> bool:
    """Copy ``source`` into ``node``."""
    targets: list[Tensor] = []
    values: list[Tensor] = []
    size = node._batch_size
    return (
        source._batch_size == size
        and pair_plain(node, source, targets, values, False, len(size) > 0)
        # The list kernel has no derivative, for what it reads or for what it overwrites.
        and needs_no_graph(targets + values)
        and _copied(targets, values, non_blocking)
    )


def copy_rows_plain(node: Node, source: Node, item: Any, size: Size, non_blocking: bool) -> bool:
    """Copy ``source`` into the views ``leaf[item]``, of batch size ``size``, if it fits."""
    leaves: list[Tensor] = []
    values: list[Tensor] = []
    if source._batch_size != size or not pair_plain(node, source, leaves, values, False, False):
        return False
    if not needs_no_graph(leaves + values):
        return False
    views = []
    try:
        for leaf, value in zip(leaves, values):
            view = leaf[item]
            # The rows of a sparse tensor are copies.
            if view.shape != value.shape or view.is_sparse:
                return False
            if size and may_overlap(view, value):
                return False
            views.append(view)
    except (IndexError, RuntimeError):
        return False
    return _copied(views, values, non_blocking)


def _copied(targets: list[Tensor], values: list[Tensor], non_blocking: bool) -> bool:
    try:
        _copy_each(targets, values, non_blocking)
    except RuntimeError:  # Also for an empty list.
        return False
    return True


def scatter_plain(node: Node, source: Node, rows: Index) -> bool:
    """Write ``source`` into the ``rows`` of an advanced index, if no leaf needs converting."""
    targets: list[Tensor] = []
    values: list[Tensor] = []
    if is_compiling() or in_transform() or source._batch_size != rows.size:
        return False
    if not pair_plain(node, source, targets, values, False, False):
        return False
    before, after, items = rows.ndim, len(rows.size), rows.items
    try:
        for target, value in zip(targets, values):
            if (
                target.dtype is not value.dtype
                or target.device != value.device
                or target.shape[before:] != value.shape[after:]
                or _same_storage(target, value)  # A sparse tensor has none, and raises.
            ):
                return False
        rows.check_bounds()
        for target, value in zip(targets, values):
            target[items] = value
    except (IndexError, RuntimeError):
        return False
    return True
