"""Turns a write into the rows of a lazy stack into writes into its members."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Size, Tensor
from torch.compiler import is_dynamo_compiling

from tensordict_core._containers.lazy_entries import is_even
from tensordict_core._containers.lazy_rows import each_pick, goes_member_by_member, split_index
from tensordict_core._errors import blame
from tensordict_core._index import (
    EVERYTHING,
    Index,
    advanced_span,
    check_position,
    parse_index,
    whole,
)
from tensordict_core._node.kernels import Node, is_branch
from tensordict_core._node.operands import with_ndim
from tensordict_core._node.pairs import NUMBERS, copy_one, write_plainly
from tensordict_core._node.protocol import Stub
from tensordict_core._ops.split import Split
from tensordict_core._ops.writes import Plan, Writes
from tensordict_core._unbatched import UnbatchedTensor
from tensordict_keys import key_tree


def write_members(stack: Any, index: Index, value: Any, non_blocking: bool) -> bool:
    """Act as ``write_plainly`` on the members that the rows lie in."""
    is_rows = isinstance(value, Split) and value._batch_size == index.size and not value._remote
    if is_dynamo_compiling() or not (is_rows or type(value) in NUMBERS):
        return False
    members = stack._stacked_members
    if stack._stack_dim == 0 and len(index.items) == 1 and type(row := index.items[0]) is int:
        return write_plainly([(members[row], whole(members[row]._batch_size), value)], non_blocking)
    try:
        writes = [(members[at], rows, part) for at, rows, part in route(stack, index, value)]
    except (IndexError, RuntimeError):
        return False
    return write_plainly(writes, non_blocking)


def write_one_member(stack: Any, key: str, index: Index, value: Any, non_blocking: bool) -> bool:
    """Act as ``copy_one``, if the rows of a leaf are a view of one member's."""
    item, rest = split_index(index, stack._stack_dim)
    if type(item) is not int or index.advanced:
        return False
    data = stack._stacked_members[item]._data
    return data is not None and copy_one(data.get(key), rest or ..., value, non_blocking)


def plan_rows(stack: Any, index: Index, source: Any, plan: Plan) -> None:
    """Plan the write of a container, or of one value for all leaves."""
    if _picks_unknown_members(stack, index):
        part = stack
        if isinstance(source, Split):
            part = stack._select(key_tree(source.keys(True, True)), False)
        if _overwrites_tensors(part, source):
            _plan_masked(part, index, plan, lambda dense, now: dense._plan(index, source, now))
            return
    if isinstance(source, Tensor) and source.ndim and is_even(stack):
        # It broadcasts to each leaf, whose shape decides which of its parts a member takes.
        Writes._plan(stack, index, source, plan)
        return
    members = stack._stacked_members
    # The source may be members of this stack, which gain keys as the write is planned.
    writes = [
        (at, rows, part._copy() if is_branch(part) and not part._remote else part)
        for at, rows, part in route(stack, index, source)
    ]
    for position, rows, part in writes:
        try:
            members[position]._plan(rows, part, plan)
        except Exception as error:
            blame(error, position)
            raise


def plan_entry(stack: Any, key: str, index: Index, value: Any, plan: Plan, aligned: bool) -> None:
    """Plan the write of one entry."""
    if _picks_unknown_members(stack, index) and isinstance(value, (Tensor, int, float)):
        part = stack._select({key: None}, True)
        if _overwrites_tensors(part, value):
            _plan_masked(
                part, index, plan, lambda dense, p: dense._plan_entry(key, index, value, p, aligned)
            )
            return
    if not aligned and isinstance(value, Tensor) and value.ndim and not value.is_nested:
        if is_branch(entry := stack._describe(key)):
            entry._plan(index.over(entry._batch_size), value, plan)
            return
        if isinstance(entry, Stub) and entry.dtype is not None and -1 not in entry.shape:
            index = index.over(entry.shape)
    for position, rows, part in route(stack, index, value):
        stack._stacked_members[position]._plan_entry(key, rows, part, plan, aligned)


def _picks_unknown_members(stack: Any, index: Index) -> bool:
    """Tell whether a tensor decides on the members inside a graph, which cannot read it."""
    if not (index.advanced and is_dynamo_compiling()):
        return False
    item, rest = split_index(index, stack._stack_dim)
    return not goes_member_by_member(index, stack._stack_dim, item, rest)


def _overwrites_tensors(stack: Any, source: Any) -> bool:
    """Tell whether the write changes only tensors that exist, and that can be stacked."""
    if not isinstance(source, Node):
        return is_even(stack) and not stack.non_tensor_items(True)
    return (
        is_even(stack)
        and is_even(source)
        and all(
            _overwrites_tensors(target, value)
            if is_branch(target := stack._describe(key))
            else target is not None and not isinstance(value, Node)
            for key, value in source._outline().items()
        )
    )


def _plan_masked(stack: Any, index: Index, plan: Plan, write: Any) -> None:
    """Write into a dense copy, and have each member take the rows of it that were written."""
    dense = stack._stacked()._map(torch.clone)
    Plan(False).run(partial(write, dense))
    written = torch.zeros(index.source, dtype=torch.bool, device="cpu")
    written[index.items_on(written.device)] = True
    plan.add("", None, partial(_take_rows, stack, dense), written)


def _take_rows(node: Any, dense: Any, written: Tensor) -> None:
    if (dim := node._stack_dim) is not None:
        masks = written.unbind(dim) if dim < written.ndim else [written] * node._batch_size[dim]
        for member, row, mask in zip(node._members(), dense._unbind(dim), masks, strict=True):
            _take_rows(member, row, mask)
        return
    for key, old in node._entries().items():
        new = dense._get(key)
        if is_branch(old):
            _take_rows(old, new, written)
        elif isinstance(old, UnbatchedTensor):
            old.copy_(new)
        elif isinstance(old, Tensor):
            # The other rows are read only now, since two members may be the same.
            mask = with_ndim(written, old.ndim, written.ndim).to(old.device)
            old.copy_(torch.where(mask, new, old.clone()))


def route(stack: Any, index: Index, value: Any) -> list[tuple[int, Index, Any]]:
    """Return the writes that one into the stack comes to: a member, its rows and their value."""
    dim, members = stack._stack_dim, stack._stacked_members
    item, rest = split_index(index, dim)
    if not goes_member_by_member(index, dim, item, rest):
        start, width = advanced_span(index.items)
        parts: Sequence[Any] = [_sized(value, index)]
        for length in index.size[start : start + width]:
            parts = [row for part in parts for row in _rows(part, start, length)]
        index.check_bounds()
        picks = zip(each_pick(index), parts, strict=True)
        return [
            w for items, part in picks for w in route(stack, parse_index(items, index.source), part)
        ]
    if isinstance(item, slice):
        positions: Sequence[int] = range(len(members))[item]
        parts = _rows(_sized(value, index), list(index.dims).index(dim), len(positions))
    else:
        check_position(int(item), dim, len(members))
        positions, parts = [int(item) % len(members)], [value]
    writes, size, rows = [], None, index
    picks_rows = any(other is not EVERYTHING for other in rest)
    for at, part in zip(positions, parts, strict=True):
        if members[at]._batch_size != size:
            size = members[at]._batch_size
            shape = _member_shape(members[at], index, dim)
            rows = parse_index(rest, shape) if picks_rows else whole(shape)
        writes.append((at, rows, part))
    return writes


def _member_shape(member: Any, index: Index, dim: int) -> Size:
    """Return the shape that ``index`` covers in a member: its batch size, or a leaf's shape."""
    own = member._batch_size
    return Size((*own, *index.source[len(own) + 1 :]))


def _sized(value: Any, index: Index) -> Any:
    """Return ``value`` with a dimension for each of those of the rows, so that it can be cut."""
    ndim = len(index.size)
    if isinstance(value, Node):
        node: Any = value
        if node._is_objects:
            return node._broadcast_rows(index.size)
        return node if len(node._batch_size) >= ndim else node._fitted(index.size)
    if (
        isinstance(value, Tensor)
        and 0 < value.ndim < ndim
        and not isinstance(value, UnbatchedTensor)
    ):
        return value[(None,) * (ndim - value.ndim)]
    return value


def _rows(value: Any, dim: int, count: int) -> Sequence[Any]:
    if isinstance(value, Split):
        rows: Sequence[Any] = value._unbind(dim)
    elif isinstance(value, Tensor) and value.ndim and not isinstance(value, UnbatchedTensor):
        rows = value.unbind(dim)
    else:
        rows = [value]
    if len(rows) not in (1, count):
        raise RuntimeError(f"Cannot write {len(rows)} rows into {count} members of a lazy stack.")
    return rows if len(rows) == count else [rows[0]] * count
