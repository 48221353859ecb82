"""Turns a read or a move of the rows of a lazy stack into operations on its members."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Size, Tensor
from torch.compiler import is_dynamo_compiling

from tensordict_core._containers.lazy_entries import is_even, restack
from tensordict_core._errors import blame
from tensordict_core._index import EVERYTHING, Index, advanced_span, check_position, parse_index
from tensordict_core._jagged import same_memory
from tensordict_core._move import Move
from tensordict_core._ops.rearrange import Copying
from tensordict_core._ops.split import piece_indices
from tensordict_core._registry import containers
from tensordict_keys import key_tree


def rebatch(stack: Any, move: Move) -> Any:
    """Change the batch dimensions. Views stay lazy, and so do members that cannot be stacked."""
    dim, members = stack._stack_dim, stack._members()
    size = move.size_of(stack._batch_size)
    if not members or (0 in size and not move.keeps(dim) and not move.mixes):
        return _without_rows(stack, move)
    if move.mixes and (dense := stack._stacked_if_plain()) is not None:
        return dense._rebatch(move)
    if not move.keeps(dim):
        # A graph cannot read from a tensor which members are picked.
        if move.mixes or (is_dynamo_compiling() and is_even(stack)):
            return stack._stacked()._rebatch(move)
        return _regroup(stack, move)
    place = move.place_of(dim)
    moved, seen, own = [], None, move
    for position, member in enumerate(members):
        try:
            if member._batch_size != seen:
                seen = member._batch_size
                own = _for_member(move, dim, place, seen)
            is_as_before = place != dim and own.dims == list(range(own.ndim)) and not own.changed
            moved.append(member._copy() if is_as_before else member._rebatch(own))
        except Exception as error:
            blame(error, position)
            raise
    return containers.lazy._of(moved, place, stack._stack_dim_name)


def _for_member(move: Move, dim: int, place: int, own: Size) -> Move:
    """Return ``move`` for a member. It lacks the dimension that goes from ``dim`` to ``place``."""
    if dim >= move.ndim:
        return move
    fn = move.fn
    dims = [old if old is None or old < dim else old - 1 for old in move.dims if old != dim]
    changed = [old - (old > dim) for old in move.changed]
    lengths = [*move.size[:place], *move.size[place + 1 :]]
    # Members may differ in the length of a dimension that is carried over.
    size = [
        n if old is None or old in changed else own[old]
        for n, old in zip(lengths, dims, strict=True)
    ]
    if min(size, default=0) < 0 and -1 not in own:
        # A dimension that varies has changed, and only the move knows what becomes of it.
        size = list(fn(torch.zeros(own).unsqueeze(dim)).shape)
        del size[place]
    added = [at for at, old in enumerate(dims) if old is None]
    only_adds = [old for old in dims if old is not None] == list(range(move.ndim - 1))
    if (
        type(move) is Move
        and only_adds
        and [size[at] for at in added] == [1]
        and not (changed or move.mixes)
    ):
        new = added[0]
        return Move(
            lambda leaf: leaf.unsqueeze(new), len(dims) - 1, Size(size), dims, spreads=move.spreads
        )
    return (Copying if type(move) is Copying else Move)(
        lambda leaf: fn(leaf.unsqueeze(dim)).squeeze(place),
        move.ndim - 1,
        Size(size),
        dims,
        changed,
        spreads=move.spreads,
        mixes=move.mixes,
    )


def _regroup(stack: Any, move: Move) -> Any:
    """Do a move that disturbs the stack dimension, on a grid that numbers the pieces it moves."""
    old = stack._batch_size[: move.ndim]
    moved = [dim for dim in range(move.ndim) if not move.keeps(dim)]
    if any(old[dim] < 0 for dim in moved):
        raise RuntimeError(f"Cannot move rows along a dimension that varies, in {list(old)}.")
    grid = Size([old[dim] if dim in moved else 1 for dim in range(move.ndim)])
    numbers = torch.arange(grid.numel(), device="cpu").view(grid)
    placed = move.fn(numbers)
    is_view, order = same_memory(placed, numbers), placed.reshape(-1).tolist()
    # A copy of single rows would have a member for each, which is slow to make and to use.
    if not is_view and len(moved) > 1 and (dense := stack._stacked_if_plain()) is not None:
        return dense._rebatch(move)
    places = [at for at, dim in enumerate(move.dims) if dim is None or dim in moved]
    names = move.names_of(stack._names)
    if len(moved) == move.ndim and order == list(range(len(order))):
        # A reshape: the last dimensions need no cutting where they stay as they are.
        while len(places) > 1 and moved[-1] > stack._stack_dim:
            if old[moved[-1]] != move.size[places[-1]]:
                break
            order = order[: len(order) // old[moved.pop()]]
            places.pop()
    pieces, are_members = [stack], True
    for taken, dim in enumerate(moved):
        are_members = are_members and pieces[0]._stack_dim == dim - taken
        pieces = [row for piece in pieces for row in piece._unbind(dim - taken)]
    chosen = [pieces[number] for number in order]
    if not is_view:
        chosen = [piece._map(torch.clone) for piece in chosen]
    elif are_members:
        # The members themselves would take a new key at once, even in a block that then fails.
        chosen = [piece._copy() for piece in chosen]
    result = _nested(chosen, [move.size[at] for at in places], places, names)
    if stack._names is not None and result._names != names:
        result = result._copy()
        result._set_names(names)
    return result


def _nested(pieces: list[Any], lengths: Sequence[int], places: Sequence[int], names: Any) -> Any:
    """Stack pieces, given in row-major order, along several new dimensions."""
    for depth in reversed(range(len(lengths))):
        length, place = lengths[depth], places[depth]
        groups = [pieces[start : start + length] for start in range(0, len(pieces), length)]
        pieces = [restack(group, place - depth, names and names[place]) for group in groups]
    return pieces[0]


def _without_rows(stack: Any, move: Move) -> Any:
    """Return a result with no row. It is dense, since there is no member left to keep its keys."""
    size, members = stack._batch_size, stack._members()
    if not members or -1 in size:
        return stack._like({}, move.size_of(size), stack._device, move.names_of(stack._names))
    first = members[0]._select(key_tree(stack.keys(True, True)), True)
    model = stack._rebuild({0: first}, stack._device)._stacked()._expanded(size, spreads=False)
    return model._read(move) if type(move) is Index else model._rebatch(move)


def cut(stack: Any, dim: int, lengths: Sequence[int] | None) -> list[Any]:
    """Cut a dimension into pieces of these lengths, or into single rows that lose it."""
    own, members = stack._stack_dim, stack._members()
    if dim == own and lengths is None:
        return list(members)
    name = stack._stack_dim_name
    if dim == own and lengths is not None and 0 not in lengths:
        bounds = itertools.pairwise([0, *itertools.accumulate(lengths)])
        return [containers.lazy._of(members[start:stop], dim, name) for start, stop in bounds]
    if dim == own or not members:
        return [read(stack, index) for index in piece_indices(stack._batch_size, dim, lengths)]
    if stack._batch_size[dim] < 0:
        raise RuntimeError(f"Cannot cut a dimension that varies, in {list(stack._batch_size)}.")
    columns = [member._cut(dim - (dim > own), lengths) for member in members]
    place = own - (lengths is None and dim < own)
    return [containers.lazy._of(list(row), place, name) for row in zip(*columns, strict=True)]


def allow_backwards(index: Any, length: int) -> Any:
    """Write out a slice with a negative step, which a list of rows takes and a tensor does not."""
    backwards = type(index) is slice and (index.step or 1) < 0
    return list(range(length)[index]) if backwards else index


def split_index(index: Index, dim: int) -> tuple[Any, tuple[Any, ...]]:
    """Return the item for the dimension ``dim``, and the other items."""
    seen = 0
    for at, item in enumerate(index.items):
        if item is not None and type(item) is not bool:
            if seen == dim:
                return item, index.items[:at] + index.items[at + 1 :]
            seen += 1
    return EVERYTHING, index.items


def goes_member_by_member(index: Index, dim: int, item: Any, rest: tuple[Any, ...]) -> bool:
    """Tell whether the other items mean for a member what they mean for the stack."""
    if isinstance(item, Tensor):
        return item.ndim == 0
    if not index.advanced or not isinstance(item, slice):
        return True
    start, place = advanced_span(index.items)[0], list(index.dims).index(dim)
    return advanced_span(rest)[0] == start - (place < start)


def each_pick(index: Index) -> Iterator[tuple[Any, ...]]:
    """Yield the items with an integer in place of each tensor, once for every element picked."""
    start, width = advanced_span(index.items)
    shape = index.size[start : start + width]
    columns = [
        item.expand(shape).reshape(-1).tolist()
        if isinstance(item, Tensor)
        else itertools.repeat(item, shape.numel())
        for item in index.items
        if type(item) is not bool
    ]
    yield from zip(*columns, strict=True) if columns else [()] * shape.numel()


def read(stack: Any, index: Index) -> Any:
    """Return some rows. The members that they come from are shared, unless one comes twice."""
    dim, members = stack._stack_dim, stack._stacked_members
    item, rest = split_index(index, dim)
    if not goes_member_by_member(index, dim, item, rest):
        return _picked(stack, index, item, rest)
    if not isinstance(item, slice):
        return _of_members([members[int(item)]], rest)[0]
    if not members[item]:
        return _without_rows(stack, index)
    chosen = _of_members(members[item], rest)
    return containers.lazy._of(chosen, list(index.dims).index(dim), stack._stack_dim_name)


def _picked(stack: Any, index: Index, item: Any, rest: tuple[Any, ...]) -> Any:
    """Return a stack of the rows that the tensors of an index pick, one by one."""
    if 0 in index.size:
        return _without_rows(stack, index)
    if is_dynamo_compiling() and is_even(stack):
        return stack._stacked()._read(index)
    members = stack._stacked_members
    marks: list[Any]
    if isinstance(item, Tensor) and all(other is EVERYTHING for other in rest):
        marks = (item if item.ndim == 1 else item.reshape(-1)).tolist()
        for extreme in (min(marks), max(marks)):
            check_position(extreme, stack._stack_dim, len(members))
        marks = [at % len(members) for at in marks]
        pieces = [members[at] for at in marks]
    else:
        index.check_bounds()
        picks = list(each_pick(index))
        marks = [tuple(_from_start(items, stack._batch_size)) for items in picks]
        pieces = [_one_pick(stack, items) for items in picks]
    seen = set()
    for at, mark in enumerate(marks):
        if mark in seen:
            pieces[at] = pieces[at]._map(torch.clone)
        seen.add(mark)
    start, width = advanced_span(index.items)
    places = range(start, start + width)
    return _nested(pieces, index.size[start : start + width], places, index.names_of(stack._names))


def _one_pick(stack: Any, items: tuple[Any, ...]) -> Any:
    dim = stack._stack_dim
    if len(items) == 2 > dim and type(items[0]) is type(items[1]) is int:
        return _of_members([stack._stacked_members[items[dim]]], (items[1 - dim],))[0]
    return read(stack, parse_index(items, stack._batch_size))


def _from_start(items: tuple[Any, ...], size: Size) -> list[int]:
    taken = [item for item in items if item is not None]
    return [item % n for item, n in zip(taken, size, strict=False) if isinstance(item, int)]


def _of_members(members: list[Any], items: tuple[Any, ...]) -> list[Any]:
    """Index each member."""
    if all(item is EVERYTHING for item in items):
        return members
    item = items[0] if len(items) == 1 else items
    if type(item) in (int, slice, Tensor) and set(map(type, members)) == {containers.dense}:
        return [member[item] for member in members]
    index = parse_index(item, members[0]._batch_size)
    return [member._index(index.over(member._batch_size)) for member in members]
