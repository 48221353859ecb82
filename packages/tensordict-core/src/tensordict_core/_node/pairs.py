"""Pairs the leaves of two trees that hold nothing but ordinary tensors, for one list kernel.

These are shortcuts: they report failure before anything has changed, and the caller then takes the
general path, which handles every container and names what is wrong.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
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
    targets, values = node._data, other._data
    if (
        type(targets) is not dict
        or type(values) is not dict
        or (exact and len(targets) != len(values))
    ):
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
            size, below = node._batch_size, target._batch_size
            if below != size and below[: len(size)] != size:  # It was resized on its own.
                return False
            if not pair_plain(target, value, mine, theirs, exact, by_ndim):
                return False
    except (AttributeError, KeyError):  # A leaf of another kind, or a key that is missing.
        return False
    return True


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


def copy_plain(node: Node, source: Node, non_blocking: bool, rows: Index | None = None) -> bool:
    """Copy ``source`` into ``node``, or into a view of some ``rows``, if all shapes are equal."""
    targets: list[Tensor] = []
    values: list[Tensor] = []
    size = node._batch_size if rows is None else rows.size
    if source._batch_size != size or not pair_plain(
        node, source, targets, values, False, rows is None and bool(size)
    ):
        return False
    # The list kernel has no derivative, for what it reads or for what it overwrites.
    if not targets or not needs_no_graph(targets + values):
        return False
    try:
        if rows is not None:
            targets = list(map(rows.quick, targets))
            # Rows are written whole or not at all.
            for target, value in zip(targets, values):
                # The rows of a sparse tensor are copies.
                if target.is_sparse or not target.is_same_size(value):
                    return False
                if size and may_overlap(target, value):
                    return False
        _copy_each(targets, values, non_blocking)
    except (IndexError, RuntimeError):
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
