"""A short way through eager vmap for a tree of dense levels and ordinary tensors.

vmap takes each argument apart twice and builds it twice, at a cost for every pytree node. Such a
tree is therefore one node here, with all its leaves as children. Whatever is not a plain entry to
vmap or a plain exit from it is built level by level. A test holds the two ways equal.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from torch import Size, Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn import Parameter

from tensordict_core._arguments import NO_BATCH
from tensordict_core._node.kernels import Node
from tensordict_core._pytree.flatten import flatten, was_leaf
from tensordict_core._pytree.rows import as_instance
from tensordict_core._pytree.unflatten import as_asked_by_vmap, unflatten
from tensordict_core._registry import containers
from tensordict_core._torch_private import (
    flattening_for_vmap,
    in_transform,
    mapped_dim,
    transform_depth,
)


class Whole:
    """The context of such a node. It never outlives the call of vmap that made it.

    Attributes:
        tree: A copy of the levels, over the old leaves.
        leaves: Those leaves, depth first.
        depth: How many transforms were running when the tree was taken apart.
    """

    def __init__(self, tree: Any, leaves: list[Any]) -> None:
        self.tree, self.leaves, self.depth = tree, leaves, transform_depth()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Whole) and _keys(self.tree) == _keys(other.tree)

    def __repr__(self) -> str:
        return f"Whole(keys={_keys(self.tree)})"


def flatten_whole(node: Node) -> tuple[list[Any], Whole] | None:
    """Return all leaves and their context, or ``None`` if the tree has to go level by level."""
    if is_dynamo_compiling() or node._data is None:
        return None
    if not in_transform() and containers.dense not in map(type, node._data.values()):
        return None  # Asking who the caller is would slow the last level of every other pytree.
    leaves: list[Any] = []
    tree = _copied(node, leaves) if flattening_for_vmap() else None
    return None if tree is None or not leaves else (leaves, Whole(tree, leaves))


def unflatten_whole(cls: Any, values: list[Any], whole: Whole) -> Any:
    """Undo ``flatten_whole``, for leaves whose shapes may have changed."""
    tree = whole.tree
    if set(map(type, values)) == {int}:
        # vmap only counts these numbers, to line its dimensions up with the leaves.
        return as_asked_by_vmap(as_instance(cls, _resized(tree, iter(values), 0, NO_BATCH)), whole)
    size = _new_size(values, whole)
    if size is None:
        return _by_levels(cls, tree, iter(values), whole.depth)
    return as_instance(cls, _resized(tree, iter(values), len(tree._batch_size), size))


def _copied(node: Any, leaves: list[Any]) -> Any | None:
    """Return a copy of the levels and add to ``leaves``, or ``None`` if an entry needs care."""
    if node._names is not None:
        return None
    entries = node._data.copy()
    for key, value in entries.items():
        kind = type(value)
        if kind is containers.dense:
            entries[key] = below = _copied(value, leaves)
            if below is None:
                return None
        elif kind is int or ((kind is Tensor or kind is Parameter) and not value.is_nested):
            leaves.append(value)
        elif was_leaf(value):
            leaves.append(value.data)
        else:
            return None
    return containers.dense._of(entries, node._batch_size, node._device, None)


def _keys(tree: Any) -> list[Any]:
    return [
        (key, _keys(value)) if type(value) is containers.dense else key
        for key, value in tree._data.items()
    ]


def _new_size(values: list[Any], whole: Whole) -> Size | None:
    """Return the batch size of the root, if vmap treated all leaves alike and no feature moved."""
    old: Size = whole.tree._batch_size
    if not {*map(type, values), *map(type, whole.leaves)} <= {Tensor, Parameter}:
        return None
    level, ndim = transform_depth(), len(old)
    if level > whole.depth:
        dim, *others = {mapped_dim(value, level) for value in values}
        if others or (dim is not None and dim >= ndim):
            return None
        return old if dim is None else old[:dim] + old[dim + 1 :]
    size: Size = values[0].shape[: ndim + 1]
    for value, leaf in zip(values, whole.leaves, strict=True):
        if value.shape != size + leaf.shape[ndim:]:
            return None
    return size if level else None


def _resized(level: Any, values: Iterator[Any], ndim: int, size: Size) -> Any:
    """Return the tree over ``values``, with ``size`` for its first ``ndim`` batch dimensions."""
    dense, entries = containers.dense, {}
    for key, old in level._data.items():
        entries[key] = _resized(old, values, ndim, size) if type(old) is dense else next(values)
    own = size if len(level._batch_size) == ndim else size + level._batch_size[ndim:]
    return dense._of(entries, own, level._device, None)


def _by_levels(cls: Any, level: Any, values: Iterator[Any], depth: int) -> Any:
    dense = containers.dense
    children, layout = flatten(level)
    children = [
        _by_levels(dense, child, values, depth) if type(child) is dense else next(values)
        for child in children
    ]
    return unflatten(cls, children, layout._replace(depth=depth))
