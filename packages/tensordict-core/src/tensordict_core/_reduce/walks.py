"""The ways in which a reduction can run over a tree, whatever it computes.

- An object that all rows share is kept. Per-row objects are kept where their rows are.
- An unbatched tensor is passed along, unless all leaves are reduced to one result.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Size, Tensor

from tensordict_core._arguments import NO_BATCH
from tensordict_core._errors import blame
from tensordict_core._jagged import stacked_if_alike
from tensordict_core._move import Move
from tensordict_core._node.kernels import Node, is_branch, move_entry
from tensordict_core._node.pairs import needs_no_graph
from tensordict_core._node.protocol import ORDINARY, Entry
from tensordict_core._node.reading import all_entries, flat_values, refuse_exclusive_keys
from tensordict_core._registry import containers
from tensordict_core._torch_private import flatten_together
from tensordict_core._unbatched import UnbatchedTensor, for_batch

LeafFunction = Callable[[Tensor], Tensor]


def over_elements(node: Any, fn: LeafFunction, levels: Sequence[Node] | None = None) -> Any:
    """Return a tree with no batch dimensions, of what ``fn`` makes of all elements of each key.

    The members of a lazy stack are pooled by key, so they may differ in shapes and in keys.
    ``levels`` are the containers to pool, where ``node`` is one of several under the same key.
    """
    if node._is_objects:
        return _reduced_pool([node], fn)
    if levels is None and node._stack_dim is not None:
        dense = node._stacked_if_plain()
        node = node if dense is None else dense
    entries = {}
    for key, values in _pooled(levels or [node]).items():
        try:
            first = values[0]
            if type(first) in ORDINARY and len(values) == 1 and not first.is_nested:
                entries[key] = fn(first)
            elif (entry := _reduced_pool(values, fn)) is not None:
                entries[key] = entry
        except Exception as error:
            blame(error, key, first)
            raise
    return node._like(entries, NO_BATCH, node._device, None)


def _pooled(levels: Sequence[Node]) -> dict[str, list[Entry]]:
    pools: dict[str, list[Entry]] = {}
    for level in levels:
        for one in level._keyed_levels():
            for key, value in one._parts().items():
                pools.setdefault(key, []).append(value)
    return pools


def _reduced_pool(values: list[Entry], fn: LeafFunction) -> Entry | None:
    first = values[0]
    if (stacked := stacked_if_alike(values, 0)) is not None:
        return fn(stacked)
    if is_branch(first) and (len(set(map(type, values))) == 1 or all(map(is_branch, values))):
        return over_elements(first, fn, values)
    if all(isinstance(value, Tensor) for value in values):
        if isinstance(first, UnbatchedTensor):
            return for_batch(first, NO_BATCH)
        return fn(joined(values))
    if any(isinstance(value, Tensor) or is_branch(value) for value in values):
        raise TypeError("The members of the lazy stack hold different kinds of entry here.")
    if len(values) == 1 and first._is_shared_object:
        return first._rebatch(Move(torch.sum, len(first._batch_size), NO_BATCH, (), mixes=True))
    return None


def joined(leaves: Sequence[Tensor]) -> Tensor:
    """Return the elements of several tensors as one with a single dimension."""
    if needs_no_graph(list(leaves)) and ORDINARY.issuperset(map(type, leaves)):
        try:
            return flatten_together(leaves)
        except RuntimeError:  # One is sparse or nested.
            pass
    flat = [flat_values(leaf) for leaf in leaves]
    return flat[0] if len(flat) == 1 else torch.cat(flat)


def distinct_tensors(node: Node) -> list[Tensor]:
    """Return the tensors of a tree. An unbatched one counts once, not once per stack member."""
    leaves = node._leaves()
    if not any([isinstance(leaf, UnbatchedTensor) for leaf in leaves if type(leaf) is not Tensor]):
        return leaves
    found, unbatched = [], {}
    for path, leaf in node._named_leaves():
        if isinstance(leaf, UnbatchedTensor):
            unbatched[tuple([key for key in path if isinstance(key, str)])] = leaf
        else:
            found.append(leaf)
    return [*found, *unbatched.values()]


def some_leaf_gives(node: Node, fn: LeafFunction, answer: bool) -> bool:
    """Tell whether ``fn`` gives ``answer`` for a tensor. It stops at the first that does."""
    for value in node._parts().values():
        if type(value) is not Tensor and isinstance(value, Node):
            if some_leaf_gives(value, fn, answer):
                return True
        elif fn(flat_values(value) if value.is_nested else value).item() == answer:
            return True
    return False


def batch_move(
    node: Node, fn: LeafFunction, dims: Sequence[int], keepdim: bool, lead: Size = NO_BATCH
) -> Move:
    """Return the move by which ``fn`` reduces ``dims``, and puts the dimensions ``lead`` first."""
    old = node._batch_size
    left = [dim for dim in range(len(old)) if keepdim or dim not in dims]
    size = Size([*lead, *[1 if dim in dims else old[dim] for dim in left]])
    return Move(fn, len(old), size, [*[None] * len(lead), *left], dims, mixes=True)


def check_can_mix(node: Node, dims: Sequence[int], method: str) -> None:
    """Raise if reducing ``dims`` would mix members of a lazy stack that differ in their keys."""
    dim = node._stack_dim
    if dim is not None and dim not in dims:
        for member in node._members():
            check_can_mix(member, [one - (one > dim) for one in dims], method)
        return
    refuse_exclusive_keys(node, method)
    # The first member says which entries are levels: describing a leaf would visit all members.
    model = node if dim is None else next(iter(node._members()), node)
    for key, value in model._outline().items():
        if (
            type(value) is not Tensor
            and is_branch(value)
            and is_branch(child := node._describe(key))
        ):
            check_can_mix(child, dims, method)


def keeping_dims(node: Node, fn: LeafFunction, lead: Size, method: str) -> Any:
    """Return the tree of ``fn(leaf)``, which has the dimensions ``lead`` and then only ones."""
    move = batch_move(node, fn, range(len(node._batch_size)), True, lead)
    entries, given = {}, all_entries(node, method)
    for key, value in given.items():
        try:
            if is_branch(value):
                entries[key] = keeping_dims(value, fn, lead, method)
            elif (entry := move_entry(value, move, move.size)) is not None:
                entries[key] = entry
        except Exception as error:
            blame(error, key, value)
            raise
    return node._like(entries, move.size, node._device, move.names_of(node._names))


def over_features(node: Any, fn: LeafFunction) -> Any:
    """Return the tree of what ``fn`` makes of each leaf, whose features are its last dimension."""
    if node._stack_dim is not None and (dense := node._stacked_if_plain()) is not None:
        node = dense
    parts, ndim = {}, len(node._batch_size)
    for key, value in node._parts().items():
        try:
            if is_branch(value):
                parts[key] = over_features(value, fn)
            elif not _has_rows(value):
                parts[key] = _passed_along(value)
            elif value.is_nested:
                parts[key] = _over_ragged_features(value, fn, ndim)
            else:
                parts[key] = fn(features_last(value, ndim))
        except Exception as error:
            blame(error, key, value)
            raise
    return node._rebuild(parts, node._device)


def _over_ragged_features(leaf: Tensor, fn: LeafFunction, ndim: int) -> Tensor:
    if not ndim:
        return fn(flat_values(leaf))
    rows = [fn(features_last(row, ndim - 1)) for row in leaf.unbind(0)]
    return (
        torch.stack(rows) if ndim == 1 else torch.nested.as_nested_tensor(rows, layout=leaf.layout)
    )


def features_last(leaf: Tensor, ndim: int) -> Tensor:
    """Return ``leaf`` with exactly one dimension after its ``ndim`` batch dimensions."""
    return leaf.flatten(ndim) if leaf.ndim > ndim else leaf.unsqueeze(-1)


def along(node: Node, dim: int, fn: Callable[[Tensor, int], Tensor], method: str) -> Any:
    """Return the tree of ``fn(leaf, dim)``, which keeps the shape and so every row."""
    stack_dim = node._stack_dim
    if stack_dim is not None and stack_dim != dim:
        inner = dim - 1 if dim > stack_dim else dim
        return node._each_member(lambda member: along(member, inner, fn, method))
    entries, given = {}, all_entries(node, method)
    for key, value in given.items():
        try:
            if is_branch(value):
                entries[key] = along(value, dim, fn, method)
            else:
                entries[key] = fn(value, dim) if _has_rows(value) else _passed_along(value)
        except Exception as error:
            blame(error, key, value)
            raise
    return node._like(entries, node._batch_size, node._device, node._names)


def with_keys(node: Node, rename: Callable[[str], Any]) -> Any:
    """Return the tree with each key renamed, as plain tensordicts: fields cannot be renamed."""
    node = node._unwrapped()
    if node._stack_dim is not None:
        return node._each_member(lambda member: with_keys(member, rename))
    renamed = containers.dense._of({}, node._batch_size, node._device, node._names)
    for key, value in node._parts().items():
        new_key = rename(key)
        if new_key in renamed:
            raise KeyError(f"key_transform turns both {key!r} and another key into {new_key!r}.")
        renamed.set(new_key, with_keys(value, rename) if is_branch(value) else value)
    return renamed


def _has_rows(leaf: Entry) -> bool:
    return isinstance(leaf, Tensor) and not isinstance(leaf, UnbatchedTensor)


def _passed_along(leaf: Entry) -> Entry:
    return leaf._copy() if isinstance(leaf, Node) else leaf
