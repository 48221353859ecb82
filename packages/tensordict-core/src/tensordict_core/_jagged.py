"""Nested tensors as leaves. torch can do little to their rows, so this file does it."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, cast
from weakref import WeakValueDictionary

import torch
from torch import Size, Tensor
from torch.nn.utils.rnn import pad_sequence

from tensordict_core._index import Index, slice_bounds
from tensordict_core._move import Move
from tensordict_core._stand_ins import stand_in
from tensordict_core._torch_private import (
    in_transform,
    is_compiling,
    nested_from_buffer,
    nested_sizes,
    ragged_dim,
)

_offsets_in_use: WeakValueDictionary[Any, Tensor] = WeakValueDictionary()

SLICE_IS_A_COPY = (
    "torch has no view of these rows of a nested tensor, so a write would not reach their source. "
    "Assign to the rows of the source, or write into a clone()."
)


class FillError(RuntimeError, ValueError):
    """A fill value does not fit the dtype of the entry that it should pad."""


def jagged_parts(jagged: Tensor) -> tuple[Tensor, Tensor, Tensor | None, int]:
    """Return the values, offsets, lengths (if it has holes) and ragged dimension."""
    offsets, lengths = jagged.offsets(), jagged.lengths()  # type: ignore[attr-defined]
    return jagged.values(), offsets, lengths, ragged_dim(jagged)


def jagged_from_parts(values: Tensor, offsets: Tensor, lengths: Tensor | None, dim: int) -> Tensor:
    """Undo ``jagged_parts``, without a copy."""
    return torch.nested.nested_tensor_from_jagged(values, offsets, lengths, jagged_dim=dim)


def with_new_offsets(values: Tensor, offsets: Tensor, dim: int) -> Tensor:
    """Return a jagged tensor over offsets that an operation has just worked out."""
    return jagged_from_parts(values, _interned(offsets), None, dim)


def _interned(offsets: Tensor, starts: Tensor | None = None) -> Tensor:
    """Return one tensor for all equal offsets: torch combines only leaves that have the same.

    The lengths of rows with holes between them count as equal only if their ``starts`` are too.
    """
    if type(offsets) is not Tensor or offsets.is_meta or is_compiling() or in_transform():
        return offsets
    content = hash(offsets.numpy(force=True).tobytes())
    places = None if starts is None else starts.numpy(force=True).tobytes()
    mark = content, places, offsets.device, offsets.dtype, offsets.is_inference()
    known = _offsets_in_use.get(mark)
    if known is not None and known.equal(offsets):
        return known
    _offsets_in_use[mark] = offsets
    return offsets


def nested_values(nested: Tensor) -> Tensor:
    """Return the rows of a strided nested tensor, end to end."""
    total = int(nested_sizes(nested).prod(1).sum()) if nested.size(0) else 0
    return nested.contiguous().values()[:total]


def nested_over(values: Tensor, sizes: Tensor) -> Tensor:
    """Undo ``nested_values`` without a copy. ``sizes`` is a table with the shape of each row."""
    if not sizes.size(0):
        return torch.nested.nested_tensor([], dtype=values.dtype, device=values.device)
    counts, strides = sizes.prod(1), torch.ones_like(sizes)
    strides[:, :-1] = sizes[:, 1:].clamp_min(1).flip(1).cumprod(1).flip(1)
    return nested_from_buffer(values, sizes, strides, counts.cumsum(0) - counts)


def leaf_shape(leaf: Tensor) -> Size:
    """Return the shape of any tensor. A ragged dimension of a strided nested tensor is -1."""
    if not leaf.is_nested or leaf.layout is torch.jagged:
        return leaf.shape
    return Size([leaf.size(0), *common_shape(nested_sizes(leaf).tolist())])


def common_shape(shapes: Sequence[Sequence[int]]) -> list[int]:
    """Return the sizes that shapes of one length agree on, and -1 for the others."""
    return [sizes[0] if len(set(sizes)) == 1 else -1 for sizes in zip(*shapes, strict=False)]


def stacked_if_alike(values: list[Any], dim: int) -> Tensor | None:
    """Return the stack of ordinary tensors of one shape, and ``None`` for any other values."""
    if list(map(type, values)).count(Tensor) != len(values):
        return None
    # A graph cannot catch the error of a tensor.
    if is_compiling() and any(value.shape != values[0].shape for value in values):
        return None
    try:
        return None if values[0].is_nested else torch.stack(values, dim)
    except RuntimeError:
        return None


def nest(rows: Sequence[Tensor], layout: torch.layout) -> Tensor:
    """Join tensors of unequal shapes as the rows of a nested tensor."""
    rows = like_the_others(rows)
    if len(dtypes := {row.dtype for row in rows}) > 1:
        dtype = functools.reduce(torch.promote_types, dtypes)
        rows = [row.to(dtype) for row in rows]
    nested = torch.nested.as_nested_tensor(rows, layout=layout)
    if layout is not torch.jagged:
        return nested
    values, offsets, _, dim = jagged_parts(nested)
    shared = _interned(offsets)
    return nested if shared is offsets else jagged_from_parts(values, shared, None, dim)


def like_the_others(rows: Sequence[Tensor], dim: int = 0) -> list[Tensor]:
    """Give empty rows the dtype of the others and, to one made from ``[]``, their features too."""
    model = next((row for row in rows if row.numel()), None)
    if model is None or not model.ndim:
        return list(rows)
    dim %= model.ndim
    shape = (*model.shape[:dim], 0, *model.shape[dim + 1 :])
    return [
        row
        if row.numel()
        else model.new_zeros(shape if row.shape == (0,) else row.shape, requires_grad=False)
        for row in rows
    ]


def same_memory(moved: Tensor, numbers: Tensor) -> bool:
    """Tell whether a move gave a view of the row numbers that it was tried on, and not a copy."""
    return moved.untyped_storage().data_ptr() == numbers.untyped_storage().data_ptr()


def move_nested(leaf: Tensor, move: Move) -> Tensor:
    """Apply ``move`` to a nested tensor, whose first dimension is the one batch dimension."""
    if move.ndim != 1 or move.mixes:
        return move.fn(leaf)
    count = leaf.size(0)
    if isinstance(move, Index) and leaf.layout is torch.jagged and len(move.items) == 1:
        # These cost the same however many rows the leaf has.
        if isinstance(item := move.items[0], Tensor) and item.ndim == 1:
            return _take(leaf, move.positions())
        if isinstance(item, slice) and item.step in (None, 1) and move.size[0]:
            return _narrow(leaf, slice_bounds(item, count)[0], move.size[0])
        if type(item) is int:
            return jagged_rows(leaf, [item % count])[0]
    numbers = torch.arange(count, device="cpu")
    rows = move.fn(numbers)
    if rows.ndim == 0:
        return leaf[int(rows)]
    if rows.ndim > 1 and rows.shape[0] == rows.numel() and rows.view(-1).equal(numbers):
        return move.fn(leaf)
    if rows.ndim > 1:
        raise RuntimeError(
            f"A nested tensor has exactly one batch dimension, and cannot take the batch size "
            f"{list(move.size)}. Pad it first with to_padded_tensor(), or use a lazy stack."
        )
    is_view = same_memory(rows, numbers) and rows.numel() > 0
    if is_view and rows.is_contiguous() and (leaf.layout is torch.jagged or len(rows) == count):
        return _narrow(leaf, int(rows[0]), rows.numel())
    if leaf.layout is torch.jagged:
        copy = _take(leaf, rows)
    else:
        pieces = leaf.unbind(0)
        copy = nest([pieces[row] for row in rows.tolist()], torch.strided)
    return stand_in(copy, SLICE_IS_A_COPY) if is_view else copy


def cat_nested(leaves: Sequence[Tensor], dim: int) -> Tensor:
    """Concatenate nested tensors."""
    model = next(leaf for leaf in leaves if leaf.is_nested)
    if dim == 0:
        # Rows that happen to be equally long may have been stacked as an ordinary tensor.
        leaves = [leaf if leaf.is_nested else _nested_like(leaf, model) for leaf in leaves]
    if dim != 0 or any(leaf.layout is not torch.jagged for leaf in leaves):
        return torch.cat(list(leaves), dim)
    parts = [jagged_parts(without_holes(leaf)) for leaf in leaves]
    ragged = parts[0][3]
    if any(part[3] != ragged for part in parts):
        raise RuntimeError("Cannot concatenate jagged tensors whose ragged dimensions differ.")
    values = torch.cat(like_the_others([part[0] for part in parts], ragged - 1), ragged - 1)
    lengths = torch.cat([part[1].diff() for part in parts])
    return with_new_offsets(values, _offsets_of(lengths), ragged)


def _nested_like(dense: Tensor, model: Tensor) -> Tensor:
    if model.layout is not torch.jagged:
        return nest(dense.unbind(0), model.layout)
    dim = ragged_dim(model)
    if dense.ndim <= dim:
        raise RuntimeError(f"A tensor of shape {list(dense.shape)} has no rows of any length.")
    offsets = torch.arange(len(dense) + 1, device=dense.device) * dense.shape[dim]
    return with_new_offsets(dense.movedim(0, dim - 1).flatten(dim - 1, dim), offsets, dim)


def where_nested(mask: Tensor, leaf: Tensor, other: Tensor | complex) -> Tensor:
    """Return the rows of ``leaf`` where ``mask`` is true, and those of ``other`` elsewhere.

    Each row keeps its own length. A number or a dense ``other`` fills the rows of ``leaf``.
    """
    count = leaf.size(0)
    mask = mask.reshape(-1).expand(count).to(leaf.device)
    is_nested = isinstance(other, Tensor) and other.is_nested
    if isinstance(other, Tensor) and is_nested and leaf.layout is other.layout is torch.jagged:
        rows = torch.arange(count, device=leaf.device)
        return _take(cat_nested([leaf, other], 0), torch.where(mask, rows, rows + count))
    by_row = isinstance(other, Tensor) and other.ndim == leaf.ndim
    if leaf.layout is torch.jagged and not by_row and ragged_dim(leaf) == 1:
        values, offsets, _, _ = jagged_parts(without_holes(leaf))
        keep = mask.repeat_interleave(offsets.diff()).view(-1, *[1] * (values.ndim - 1))
        return jagged_from_parts(torch.where(keep, values, other), offsets, None, 1)
    others = other.unbind(0) if isinstance(other, Tensor) and by_row else [other] * count
    chosen = [
        (row if keep else theirs) if is_nested else torch.where(keep, row, theirs)
        for keep, row, theirs in zip(mask, leaf.unbind(0), others, strict=True)
    ]
    return nest(cast(list[Tensor], chosen), leaf.layout)


def on_offsets_of(leaf: Tensor, other: Tensor) -> Tensor:
    """Give ``other`` the offsets of ``leaf`` if they are equal: torch compares them by identity."""
    if leaf.layout is not torch.jagged or other.layout is not torch.jagged:
        return other
    _, offsets, lengths, dim = jagged_parts(leaf)
    values, theirs, their_lengths, their_dim = jagged_parts(other)
    if lengths is None and their_lengths is None and dim == their_dim:
        return jagged_from_parts(values, offsets, None, dim) if offsets.equal(theirs) else other
    return other


def _offsets_of(lengths: Tensor) -> Tensor:
    return torch.cat([lengths.new_zeros(1), lengths.cumsum(0).to(lengths.dtype)])


def has_holes(leaf: Tensor) -> bool:
    """Tell whether this is a jagged tensor whose rows need not follow each other."""
    return leaf.layout is torch.jagged and cast(Any, leaf).lengths() is not None


def without_holes(leaf: Tensor) -> Tensor:
    """Return a jagged tensor whose values are just its rows: this one, or a copy."""
    values, offsets, lengths, dim = jagged_parts(leaf)
    if lengths is None and int(offsets[-1] - offsets[0]) == values.size(dim - 1):
        return leaf
    return _take(leaf, torch.arange(leaf.size(0), device="cpu"))


def jagged_rows(leaf: Tensor, numbers: Sequence[int]) -> list[Tensor]:
    """Return some rows as views. torch's own indexing looks at the offsets of all."""
    values, offsets, lengths, dim = jagged_parts(leaf)
    rows = []
    for at in numbers:
        first, last = cast(list[int], offsets[at : at + 2].tolist())
        length = last - first if lengths is None else int(lengths[at])
        rows.append(values.narrow(dim - 1, first, length))
    return rows


def _narrow(leaf: Tensor, start: int, count: int) -> Tensor:
    """Return consecutive rows as a view."""
    if start == 0 and count == leaf.size(0):
        return leaf
    values, offsets, lengths, dim = jagged_parts(leaf)
    offsets = offsets[start : start + count + 1]
    if lengths is not None:
        # torch combines the buffers of leaves that have the same lengths, wherever their rows lie.
        lengths = _interned(lengths[start : start + count], offsets)
        return jagged_from_parts(values, offsets, lengths, dim)
    first, last = cast(list[int], offsets[[0, -1]].tolist())
    return with_new_offsets(values.narrow(dim - 1, first, last - first), offsets - first, dim)


def _take(leaf: Tensor, rows: Tensor) -> Tensor:
    """Return a copy of any rows, in one gather."""
    values, offsets, lengths, dim = jagged_parts(leaf)
    rows = rows.to(offsets.device)
    lengths = offsets[rows + 1] - offsets[rows] if lengths is None else lengths[rows]
    packed = _offsets_of(lengths)
    shift = (offsets[rows] - packed[:-1]).repeat_interleave(lengths)
    picks = torch.arange(shift.numel(), device=shift.device) + shift
    return with_new_offsets(values.index_select(dim - 1, picks), packed, dim)


def check_fill(fill: float, leaf: Tensor, places: int) -> None:
    """Refuse to put into some places what torch would wrap, as it makes 156 of -100 in uint8."""
    if not leaf.dtype.is_signed and leaf.dtype is not torch.bool and fill < 0 < places:
        raise FillError(f"The fill value {fill} does not fit {leaf.dtype}. Cast the entry.")


def stack_padded(rows: list[Tensor], fill: float, dim: int = 0, left: bool = False) -> Tensor:
    """Stack tensors that may differ in any dimension, filled up to the largest."""
    rows = like_the_others(rows)
    alike = () if is_compiling() or in_transform() or type(fill) not in (int, float) else rows
    kinds = {(row.dtype, row.device, row.requires_grad, row.shape[1:]) for row in alike}
    # torch's loop takes the fill value as a float, and its backward pass is quadratic.
    if len(kinds) == 1 and rows[0].ndim and not rows[0].requires_grad and abs(fill) < 2**53:
        if len({row.shape[0] for row in rows}) == 1:
            return torch.stack(rows, dim)
        check_fill(fill, rows[0], 1)
        padded_rows = pad_sequence(rows, True, float(fill), "left" if left else "right")
        return padded_rows.movedim(0, dim).contiguous()
    largest = [max(sizes) for sizes in zip(*[row.shape for row in rows], strict=True)]
    padded = []
    for row in rows:
        widths: list[int] = []
        for have, want in zip(reversed(row.shape), reversed(largest), strict=True):
            widths += (want - have, 0) if left else (0, want - have)
        check_fill(fill, row, sum(widths))
        padded.append(torch.constant_pad_nd(row, widths, fill))
    return torch.stack(padded, dim)
