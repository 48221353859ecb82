"""Adds rows before and after the batch dimensions, or with a negative width removes some.

A new row holds the fill value in a tensor, ``None`` in a column of objects, and no element at all
in a nested tensor. A lazy stack stays lazy: along its own dimension it gains members.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias

import torch
from torch import Size, Tensor

from tensordict_core._errors import blame, blame_path
from tensordict_core._jagged import (
    check_fill,
    jagged_parts,
    leaf_shape,
    move_nested,
    nest,
    with_new_offsets,
)
from tensordict_core._move import Move
from tensordict_core._node.kernels import Node, is_branch
from tensordict_core._node.protocol import Entry
from tensordict_core._node.walks import levels
from tensordict_core._registry import containers
from tensordict_core._unbatched import UnbatchedTensor, for_batch

# How many rows come before and after, for each of the first dimensions.
Widths: TypeAlias = list[tuple[int, int]]


def read_widths(pad_size: Sequence[int], batch_size: Size) -> Widths:
    """Return the checked pairs of a flat sequence, without the last ones that change nothing."""
    if len(pad_size) % 2:
        raise RuntimeError("pad_size must have an even number of dimensions")
    if len(pad_size) > 2 * len(batch_size):
        raise RuntimeError("The length of pad_size must be <= 2 * the number of batch dimensions")
    widths = list(zip(pad_size[::2], pad_size[1::2], strict=True))
    for size, (before, after) in zip(batch_size, widths, strict=False):
        if size >= 0 and size + min(before, 0) + min(after, 0) < 0:
            raise RuntimeError(
                f"pad_size={list(pad_size)} gives a negative output size for {list(batch_size)}."
            )
    while widths and widths[-1] == (0, 0):
        widths.pop()
    return widths


def padded(node: Node, widths: Widths, value: float) -> Any:
    """Return a padded copy of a tree."""
    if node._is_objects:
        return _padded_column(node, widths)
    if (dim := node._stack_dim) is not None:
        members = [padded(member, _without(widths, dim), value) for member in node._members()]
        members = _with_blanks(members, widths[dim : dim + 1], value)
        return node._rebuild(dict(enumerate(members)), node._device)
    entries, size = {}, _grown(node._batch_size, widths)
    for key, entry in node._parts().items():
        try:
            if is_branch(entry):
                entries[key] = padded(entry, widths, value)
            else:
                entries[key] = padded_leaf(entry, widths, value, size)
        except Exception as error:
            blame(error, key, entry)
            raise
    return node._like(entries, size, node._device, node._names)


def pad_in_place(node: Any, widths: Widths, value: float, done: set[int]) -> None:
    """Replace the leaves one by one. ``done`` keeps a level held twice from growing twice."""
    if id(node._unwrapped()) in done:
        return
    done.add(id(node._unwrapped()))
    if (dim := node._stack_dim) is not None:
        for member in node._members():
            pad_in_place(member, _without(widths, dim), value, done)
        members = _with_blanks(node._members(), widths[dim : dim + 1], value)
        node._unwrapped()._hold(members)
        return
    size = _grown(node._batch_size, widths)
    for key in list(node._keys()):
        if is_branch(entry := node._get(key)):
            pad_in_place(entry, widths, value, done)
            continue
        try:
            node._put(key, padded_leaf(entry, widths, value, size))
        except Exception as error:
            blame(error, key, entry)
            raise
    node._reshape_batch(size)


def check_can_grow(node: Any) -> None:
    """Raise unless every level of a tree may have its leaves replaced by larger ones."""
    for level in levels(node):
        level._check_unlocked()
        if level._remote or level._is_objects:
            raise NotImplementedError(
                f"A {type(level._unwrapped()).__name__} does not own its rows, so it cannot be "
                "padded in place. Pass inplace=False."
            )


def rehearse(node: Node, widths: Widths, value: float) -> None:
    """Raise what padding a leaf would raise, without the memory that it takes."""
    for path, leaf in node._named_leaves():
        try:
            if leaf.is_nested and not any(isinstance(key, int) for key in path):
                _check_nested(widths)
            elif not leaf.is_nested and not isinstance(leaf, UnbatchedTensor):
                _padded_tensor(
                    torch.empty(0, dtype=leaf.dtype, device=leaf.device), [(1, 0)], value
                )
                if leaf.layout is not torch.strided:
                    _padded_tensor(leaf, widths, value)
        except Exception as error:
            blame_path(error, path, leaf)
            raise


def padded_leaf(leaf: Entry, widths: Widths, value: float, batch_size: Size) -> Entry:
    """Pad a tensor or a column of a container whose batch size becomes ``batch_size``."""
    if isinstance(leaf, Node):
        return _padded_column(leaf, widths)
    if isinstance(leaf, UnbatchedTensor):
        return for_batch(leaf, batch_size)
    return _padded_nested(leaf, widths) if leaf.is_nested else _padded_tensor(leaf, widths, value)


def _padded_column(column: Any, widths: Widths) -> Entry:
    if not widths:
        return column._copy()
    return column._gathered(_padded_tensor(column._positions(), widths, -1))


def _padded_tensor(leaf: Tensor, widths: Widths, value: float) -> Tensor:
    last_first = [0, 0] * (leaf.ndim - len(widths)) + [n for pair in widths[::-1] for n in pair]
    check_fill(value, leaf, max(last_first, default=0))
    # ``functional.pad`` takes its value as a float, which would round a large integer.
    return torch.constant_pad_nd(leaf, last_first, value)


def _check_nested(widths: Widths) -> None:
    if len(widths) > 1:
        raise RuntimeError(
            "A nested tensor can be padded along dimension 0 only. Call to_padded_tensor() first."
        )


def _padded_nested(leaf: Tensor, widths: Widths) -> Tensor:
    _check_nested(widths)
    before, after = widths[0] if widths else (0, 0)
    start, stop = max(-before, 0), leaf.size(0) - max(-after, 0)
    before, after = max(before, 0), max(after, 0)
    # Picking rows by number copies them, and closes any holes between them.
    kept = move_nested(
        leaf, Move(lambda rows: rows[start:stop].clone(), 1, Size([stop - start]), [0])
    )
    if leaf.layout is not torch.jagged:
        shape = list(leaf_shape(leaf)[1:])
        shape = [max(size, 0) for size in shape] if -1 in shape else [0, *shape[1:]]
        empty = torch.empty(shape, dtype=leaf.dtype, device=leaf.device)
        return nest([*[empty] * before, *kept.unbind(0), *[empty] * after], torch.strided)
    values, offsets, _, dim = jagged_parts(kept)
    offsets = torch.cat([offsets[:1].expand(before), offsets, offsets[-1:].expand(after)])
    return with_new_offsets(values, offsets, dim)


def _grown(size: Size, widths: Widths) -> Size:
    grown = [old + before + after for old, (before, after) in zip(size, widths, strict=False)]
    return Size([*grown, *size[len(widths) :]])


def _without(widths: Widths, dim: int) -> Widths:
    rest = widths[:dim] + widths[dim + 1 :]
    return rest if any(pair != (0, 0) for pair in rest) else []


def _with_blanks(members: list[Any], widths: Widths, value: float) -> list[Any]:
    """Return the members of a lazy stack, between blank ones shaped like the first and the last."""
    if not widths:
        return members
    before, after = widths[0]
    if not members:
        raise RuntimeError(
            "Cannot pad a lazy stack without members: the shape of a row is unknown."
        )
    kept = members[max(-before, 0) : len(members) - max(-after, 0)]
    first = [_blank(members[0], value) for _ in range(before)]
    return [*first, *kept, *[_blank(members[-1], value) for _ in range(after)]]


def _blank(member: Node, value: float) -> Any:
    def filled(leaf: Tensor) -> Tensor:
        if isinstance(leaf, UnbatchedTensor):
            return leaf
        check_fill(value, leaf, 1)
        return torch.full_like(leaf, value)

    def nones(column: Any) -> Any:
        return containers.shared_object(None, batch_size=column._batch_size)

    return member._map(filled, objects=nones)
