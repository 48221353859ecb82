"""Turns an operation on the rows of a lazy stack into operations on its members."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Size, Tensor
from torch.compiler import is_dynamo_compiling

from tensordict_core._errors import blame
from tensordict_core._index import EVERYTHING, Index, advanced_span, check_position, parse_index
from tensordict_core._move import Move
from tensordict_core._node.kernels import Node
from tensordict_core._ops.split import Split, piece_indices
from tensordict_core._registry import containers
from tensordict_core._unbatched import UnbatchedTensor
from tensordict_keys import key_tree


def rebatch(stack: Any, move: Move) -> Any:
    """Change the batch dimensions, and stay lazy."""
    dim, members = stack._stack_dim, stack._members()
    size = move.size_of(stack._batch_size)
    if not members or (0 in size and not move.keeps(dim)):
        return _without_rows(stack, move)
    if not move.keeps(dim):
        # A graph cannot read from a tensor which members are picked.
        return stack._stacked()._rebatch(move) if is_dynamo_compiling() else _regroup(stack, move)
    place = move.place_of(dim)
    moved = []
    for position, member in enumerate(members):
        try:
            moved.append(member._rebatch(_for_member(move, dim, place, member._batch_size)))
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
    return Move(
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
    is_view = placed.untyped_storage().data_ptr() == numbers.untyped_storage().data_ptr()
    pieces = [stack]
    for taken, dim in enumerate(moved):
        pieces = [row for piece in pieces for row in piece._unbind(dim - taken)]
    chosen = [pieces[number] for number in placed.reshape(-1).tolist()]
    if not is_view:
        chosen = [piece._map(torch.clone) for piece in chosen]
    places = [at for at, dim in enumerate(move.dims) if dim is None or dim in moved]
    names = move.names_of(stack._names)
    return _nested(chosen, [move.size[at] for at in places], places, names)


def _nested(pieces: list[Any], lengths: Sequence[int], places: Sequence[int], names: Any) -> Any:
    """Stack pieces, given in row-major order, along several new dimensions."""
    for depth in reversed(range(len(lengths))):
        length, place = lengths[depth], places[depth]
        groups = [pieces[start : start + length] for start in range(0, len(pieces), length)]
        pieces = [g[0]._stack_lazily(g, place - depth, names and names[place]) for g in groups]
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
    if dim == own or not members:
        return [read(stack, index) for index in piece_indices(stack._batch_size, dim, lengths)]
    if stack._batch_size[dim] < 0:
        raise RuntimeError(f"Cannot cut a dimension that varies, in {list(stack._batch_size)}.")
    columns = [member._cut(dim - (dim > own), lengths) for member in members]
    place = own - (lengths is None and dim < own)
    name = stack._stack_dim_name
    return [containers.lazy._of(list(row), place, name) for row in zip(*columns, strict=True)]


def _split(index: Index, dim: int) -> tuple[Any, tuple[Any, ...]]:
    """Return the item for the dimension ``dim``, and the other items."""
    seen = 0
    for at, item in enumerate(index.items):
        if item is not None and type(item) is not bool:
            if seen == dim:
                return item, index.items[:at] + index.items[at + 1 :]
            seen += 1
    return EVERYTHING, index.items


def _goes_member_by_member(index: Index, dim: int, item: Any, rest: tuple[Any, ...]) -> bool:
    """Tell whether the other items mean for a member what they mean for the stack."""
    if isinstance(item, Tensor):
        return item.ndim == 0
    if not index.advanced or not isinstance(item, slice):
        return True
    start, place = advanced_span(index.items)[0], list(index.dims).index(dim)
    return advanced_span(rest)[0] == start - (place < start)


def _each_pick(index: Index) -> Iterator[tuple[Any, ...]]:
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
    item, rest = _split(index, dim)
    by_member = _goes_member_by_member(index, dim, item, rest)
    if (
        not members[item]
        if by_member and isinstance(item, slice)
        else not by_member and 0 in index.size
    ):
        return _without_rows(stack, index)
    if not by_member and is_dynamo_compiling():
        return stack._stacked()._read(index)
    if not by_member:
        index.check_bounds()
        pieces, seen = [], set()
        for items in _each_pick(index):
            piece = read(stack, parse_index(items, stack._batch_size))
            mark = tuple(_from_start(items, stack._batch_size))
            pieces.append(piece._map(torch.clone) if mark in seen else piece)
            seen.add(mark)
        start, width = advanced_span(index.items)
        places = range(start, start + width)
        return _nested(
            pieces, index.size[start : start + width], places, index.names_of(stack._names)
        )
    if not isinstance(item, slice):
        return _of_member(members[int(item)], rest)
    chosen = [_of_member(member, rest) for member in members[item]]
    return containers.lazy._of(chosen, list(index.dims).index(dim), stack._stack_dim_name)


def _from_start(items: tuple[Any, ...], size: Size) -> list[int]:
    taken = [item for item in items if item is not None]
    return [item % n for item, n in zip(taken, size, strict=False) if isinstance(item, int)]


def _of_member(member: Any, items: tuple[Any, ...]) -> Any:
    if all(item is EVERYTHING for item in items):
        return member
    return member._index(parse_index(items, member._batch_size))


def route(stack: Any, index: Index, value: Any) -> list[tuple[int, Index, Any]]:
    """Return the writes that one into the stack comes to: a member, its rows and their value."""
    dim, members = stack._stack_dim, stack._stacked_members
    item, rest = _split(index, dim)
    if not _goes_member_by_member(index, dim, item, rest):
        start, width = advanced_span(index.items)
        parts: Sequence[Any] = [_sized(value, index)]
        for length in index.size[start : start + width]:
            parts = [row for part in parts for row in _rows(part, start, length)]
        picks = zip(_each_pick(index), parts, strict=True)
        return [
            w for items, part in picks for w in route(stack, parse_index(items, index.source), part)
        ]
    if isinstance(item, slice):
        positions: Sequence[int] = range(len(members))[item]
        parts = _rows(_sized(value, index), list(index.dims).index(dim), len(positions))
    else:
        check_position(int(item), dim, len(members))
        positions, parts = [int(item) % len(members)], [value]
    return [
        (at, parse_index(rest, _member_shape(members[at], index, dim)), part)
        for at, part in zip(positions, parts, strict=True)
    ]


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
