"""Reads an index once, against a batch size, as torch would read it against a shape."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any

import numpy as np
import torch
from torch import Size, Tensor

from tensordict_core._arguments import NO_BATCH
from tensordict_core._move import DimensionError, Move
from tensordict_core._torch_private import in_transform, is_compiling

EVERYTHING = slice(None)
# torch reads a shorter list that holds slices or arrays as if it were a tuple.
_LONGEST_LIST_READ_AS_TUPLE = 31
_BASIC = frozenset([int, slice, type(...)])
# Up to here, Python looks at positions sooner than torch or NumPy starts a kernel.
_FEW = 100
_SAME_BITS = {
    torch.uint16: torch.int16,
    torch.uint32: torch.int32,
    torch.uint64: torch.int64,
    **{kind: torch.int8 for name, kind in vars(torch).items() if name.startswith("float8_")},
}


class Index(Move):
    """An index into the batch dimensions. ``leaf[index.items]`` gives its rows of any leaf.

    Attributes:
        items: Integers, slices, ``None``, booleans and integer tensors. The ellipsis is written
            out and masks are turned into positions. Dimensions past the last item are taken whole.
        advanced: Whether a tensor or a boolean is among the items, so that a read is a copy.
        source: The batch size that it was read against.
    """

    __slots__ = ("_has_no_negative", "_is_checked", "_is_mask", "advanced", "items", "source")

    def __init__(
        self,
        items: tuple[Any, ...],
        source: Size,
        size: Size,
        dims: Sequence[int | None],
        changed: Sequence[int],
        advanced: bool,
    ) -> None:
        # The constructor of Move is written out: a call to it would cost as much as a leaf.
        self.fn = self.quick = (
            _reader(items) if advanced else itemgetter(items[0] if len(items) == 1 else items)
        )
        self.ndim = len(source)
        self.size = size
        self.dims = dims
        self.changed = changed
        self.spreads = self.mixes = False
        self.items = items
        self.source = source
        self.advanced = advanced
        self._is_checked = self._has_no_negative = self._is_mask = False

    def of_mask(self) -> Index:
        """Note that the positions came from one mask: they are in range, and none comes twice."""
        self._is_checked = self._has_no_negative = self._is_mask = True
        return self

    def over(self, batch_size: Size) -> Index:
        """Return the same index, read against the longer batch size of a nested container."""
        return self if batch_size == self.source else parse_index(self.items, batch_size)

    def items_on(self, device: torch.device) -> tuple[Any, ...]:
        """Return the items in a form that can index a tensor on ``device``."""
        return _items_on(self.items, device) if self.advanced else self.items

    def positions(self) -> Tensor:
        """Return the row-major number of each selected row, on the CPU, shaped as the result.

        The cost follows the number of rows selected, not the number that exist.
        """
        items = self.items_on(torch.device("cpu"))
        total, stride = torch.zeros(self.size, dtype=torch.long, device="cpu"), 1
        picked = [item for item in items if item is not None and type(item) is not bool]
        for dim in reversed(range(self.ndim)):
            length = self.source[dim]
            item = picked[dim] if dim < len(picked) else EVERYTHING
            if isinstance(item, slice):
                along = torch.arange(*slice_bounds(item, length), device="cpu")
                shape = [-1 if old == dim else 1 for old in self.dims]
                total += along.view(shape) * stride if along.numel() else 0
            else:
                rows = torch.as_tensor(item, device="cpu").long()
                check_bounds(rows, dim, length)
                after = self._dims_after_advanced() if rows.ndim else 0
                total += (rows % max(length, 1)).reshape((*rows.shape, *[1] * after)) * stride
            stride *= length
        return total

    def run_of_rows(self) -> range | None:
        """Act as ``positions`` without a tensor, if all the items are integers."""
        start = 0
        for item, length in zip(self.items, self.source):
            if type(item) is not int:
                return None
            start = start * length + item % length
        if len(self.items) + len(self.size) != self.ndim:
            return None
        count = self.size.numel()
        return range(start * count, (start + 1) * count)

    def _dims_after_advanced(self) -> int:
        start, width = advanced_span(self.items)
        return len(self.size) - start - width

    def check_bounds(self) -> None:
        """Raise ``IndexError`` for a position out of range, where that costs no synchronisation."""
        if self._is_checked:
            return
        dim = 0
        for item in self.items:
            if type(item) is Tensor and can_be_read(item):
                check_bounds(item, dim, self.source[dim])
            dim += item is not None and type(item) is not bool
        self._is_checked = True

    def for_writing(self) -> Index:
        """Check the bounds, and copy the tensors: one may be a leaf that the write changes."""
        if not any(isinstance(item, Tensor) for item in self.items):
            return self
        self.check_bounds()
        items = tuple([item.clone() if isinstance(item, Tensor) else item for item in self.items])
        own = Index(items, self.source, self.size, self.dims, self.changed, self.advanced)
        own._is_checked = self._is_checked
        return own

    def scatter(self, targets: list[Tensor], values: list[Tensor]) -> None:
        """Write values that fit exactly, or scalars, at these checked rows of each target."""
        items = self.items_on(targets[0].device)
        first = items[0]
        is_vector = len(items) == 1 and can_be_read(first) and first.ndim == 1 and first.numel()
        if is_vector and first.dtype is torch.long and values[0].ndim and targets[0].is_cpu:
            # This kernel is the quicker, by several times for long rows.
            rows = first if self._has_no_negative else first % self.source[0]
            for target, value in zip(targets, values):
                if target.dtype in _SAME_BITS:
                    put_rows(target, items, value)
                else:
                    Tensor.index_copy_(target, 0, rows, value)
            return
        for target, value in zip(targets, values):
            put_rows(target, items, value)

    def last_of_repeats(self) -> Index | None:
        """If a row is named twice, return the index that gives each its last value among the rows.

        Threads write such a row in any order, and so could leave leaves from different values.
        """
        if self._is_mask or is_compiling():
            return None
        if not all(can_be_read(i) for i in self.items if isinstance(i, Tensor)):
            return None
        first = self.items[0]
        if len(self.items) == 1 and isinstance(first, Tensor) and first.numel():
            if first.ndim == 1 and first.numel() <= _FEW:
                few = first.tolist()
                if min(few) >= 0 and max(few) < self.source[0] and len(set(few)) == len(few):
                    self._is_checked = self._has_no_negative = True
                    return None
            size, rows = first.shape, first.numpy().reshape(-1)
            ordered = rows if (rows[1:] > rows[:-1]).all() else np.sort(rows)
            for extreme in (ordered[0], ordered[-1]):
                check_position(int(extreme), 0, self.source[0])
            self._is_checked, self._has_no_negative = True, bool(ordered[0] >= 0)
            if ordered[0] >= 0 and (ordered[1:] != ordered[:-1]).all():
                return None
            rows = rows % max(self.source[0], 1)
        elif -1 in self.source:
            return None
        else:
            size, rows = self.size, self.positions().numpy().reshape(-1)
        _, from_end, group = np.unique(rows[::-1], return_index=True, return_inverse=True)
        if len(from_end) == len(rows):
            return None
        last = torch.from_numpy(len(rows) - 1 - from_end[group[::-1]]).view(size)
        return parse_index(torch.unravel_index(last, size), self.size)


def put_rows(target: Tensor, items: tuple[Any, ...], value: Tensor) -> None:
    """Do ``target[items] = value``, also for the dtypes that torch has no such kernel for."""
    bits = _SAME_BITS.get(target.dtype)
    if bits is None or target.requires_grad or value.requires_grad:
        target[items] = value
    else:
        target.view(bits)[items] = value.view(bits)


def can_be_read(item: Any) -> bool:
    """Tell whether the positions of a tensor are at hand, with no waiting for a device."""
    return type(item) is Tensor and item.is_cpu and not (is_compiling() or in_transform())


def is_basic(index: Any) -> bool:
    """Tell quickly whether an index has only integers and slices, and so gives a view."""
    return type(index) in _BASIC or (type(index) is tuple and _BASIC.issuperset(map(type, index)))


def whole(batch_size: Size) -> Index:
    """Return the index that selects everything."""
    return Index((), batch_size, batch_size, range(len(batch_size)), (), False)


def parse_index(index: Any, batch_size: Size) -> Index:
    """Read anything that indexes a tensor.

    Raises:
        IndexError: If a tensor of shape ``batch_size`` would refuse the index.
    """
    kind = type(index)
    is_numbers = kind is range or (kind is list and set(map(type, index)) == {int})
    if is_numbers and batch_size and len(index) and not is_compiling():
        return _listed_rows(index, batch_size)
    if batch_size and (kind is int or kind is slice or kind is Tensor):
        found = _first_dim_only(index, batch_size)
        if found is not None:
            return found
    if isinstance(index, Index):
        return index.over(batch_size)
    items = _written_out(index, batch_size)
    size: list[int] = []
    dims: list[int | None] = []
    changed: list[int] = []
    picked: list[int | None] = []
    shapes: list[Size] = []
    dim = 0
    for item in items:
        if item is None:
            size.append(1)
            dims.append(None)
            continue
        if type(item) is bool:
            shapes.append(Size([int(item)]))
            picked.append(None)
            continue
        length = batch_size[dim]
        if isinstance(item, slice):
            size.append(slice_length(item, length))
            dims.append(dim)
        elif type(item) is int or not isinstance(item, Tensor):
            check_position(item, dim, length)
        elif item.ndim:
            shapes.append(item.shape)
            picked.append(dim)
        if item is not EVERYTHING:
            changed.append(dim)
        dim += 1
    if shapes:
        shape = shapes[0] if shapes.count(shapes[0]) == len(shapes) else _broadcast(shapes)
        start = advanced_span(items)[0]
        size[start:start] = shape
        dims[start:start] = [*[None] * (len(shape) - 1), picked[0] if len(picked) == 1 else None]
    size += batch_size[dim:]
    dims += range(dim, len(batch_size))
    parsed = Index(items, batch_size, Size(size), dims, changed, bool(shapes))
    return parsed.of_mask() if kind is Tensor and index.dtype is torch.bool else parsed


def _first_dim_only(item: Any, source: Size) -> Index | None:
    """Read the commonest indices in few steps: an integer, a slice or a vector."""
    length, rest, ndim = source[0], tuple(source)[1:], len(source)
    if type(item) is int:
        if not -length <= item < length:
            return None
        return Index((item,), source, Size(rest) if rest else NO_BATCH, range(1, ndim), (0,), False)
    if type(item) is slice:
        item = plain_slice(item)
        if item is EVERYTHING:
            return Index((item,), source, source, range(ndim), (), False)
        return Index(
            (item,), source, Size((slice_length(item, length), *rest)), range(ndim), (0,), False
        )
    if item.ndim != 1:
        return None
    if is_mask := item.dtype is torch.bool and item.shape[0] == length:
        item = item.nonzero().view(-1)
    elif item.dtype is not torch.long:
        return None
    index = Index((item,), source, Size((item.shape[0], *rest)), range(ndim), (0,), True)
    if item.is_cpu and not is_compiling():
        # Several times quicker than indexing. It raises for negative rows, and on other devices.
        index.quick = lambda leaf: torch.index_select(leaf, 0, item)
    return index.of_mask() if is_mask else index


def advanced_span(items: Sequence[Any]) -> tuple[int, int]:
    """Return where the dimensions that the advanced items make begin, and how many they are."""
    starts, width, made = [], 0, 0
    for item in items:
        if item is None or isinstance(item, slice):
            made += 1
        elif type(item) is bool or (isinstance(item, Tensor) and item.ndim):
            starts.append(made)
            width = max(width, 1 if type(item) is bool else item.ndim)
    # They stay in place only if no slice parts them. Integers are applied first and part nothing.
    return (starts[0] if starts and starts[0] == starts[-1] else 0), width


def slice_bounds(item: slice, length: int) -> tuple[int, int, int]:
    """Act as ``slice.indices``, in arithmetic that leaves a symbolic ``length`` symbolic."""
    start, stop, step = item.start, item.stop, 1 if item.step is None else item.step
    if step <= 0:
        raise ValueError("step must be greater than zero")
    start = 0 if start is None else max(start + length, 0) if start < 0 else min(start, length)
    stop = length if stop is None else max(stop + length, 0) if stop < 0 else min(stop, length)
    return start, max(start, stop), step


def slice_length(item: slice, length: int) -> int:
    """Return how many of ``length`` rows a slice takes. A size that varies stays -1."""
    if item is EVERYTHING or length < 0:
        return length
    start, stop, step = slice_bounds(item, length)
    return (stop - start + step - 1) // step


def check_position(position: int, dim: int, length: int) -> None:
    if length >= 0 and not -length <= position < length:
        raise IndexError(
            f"index {position} is out of bounds for dimension {dim} with size {length}"
        )


def check_bounds(positions: Tensor, dim: int, length: int) -> None:
    # A graph cannot read the positions. torch checks them when it runs.
    if not is_compiling() and (count := positions.numel()):
        few = positions.tolist() if count <= _FEW and positions.ndim == 1 else None
        for extreme in torch.aminmax(positions) if few is None else (min(few), max(few)):
            check_position(int(extreme), dim, length)


def _broadcast(shapes: list[Size]) -> Size:
    try:
        return Size(torch.broadcast_shapes(*shapes))
    except RuntimeError:
        raise IndexError(
            "shape mismatch: indexing tensors could not be broadcast together with shapes "
            f"{[list(shape) for shape in shapes]}"
        ) from None


def _written_out(index: Any, batch_size: Size) -> tuple[Any, ...]:
    """Return the items of an index, with no ellipsis, mask or sequence left among them."""
    if not isinstance(index, tuple) and not _is_list_read_as_tuple(index):
        index = (index,)
    items: list[Any] = []
    spare, is_plain = len(batch_size), True
    for item in index:
        if type(item) is int or type(item) is slice:
            items.append(plain_slice(item) if type(item) is slice else item)
            spare -= 1
        else:
            items.append(item := _item(item))
            spare, is_plain = spare - _dims_taken(item), False
    if spare < 0:
        why = "" if batch_size else ": indexing a tensordict with td.batch_dims==0 is not permitted"
        raise DimensionError(
            f"too many indices for a tensordict with batch size {list(batch_size)}{why}"
        )
    items = items if is_plain else _without_masks(items, batch_size, spare)
    while len(items) > 1 and items[-1] is EVERYTHING:
        items.pop()
    return tuple(items)


def _without_masks(given: list[Any], batch_size: Size, spare: int) -> list[Any]:
    """Return the items with positions for each mask, and ``spare`` slices for the ellipsis."""
    items: list[Any] = []
    dim, has_ellipsis = 0, False
    for item in given:
        taken = 1 if type(item) is int else _dims_taken(item)
        if item is Ellipsis:
            if has_ellipsis:
                raise DimensionError("An index can only have one ellipsis at most.")
            items += [EVERYTHING] * spare
            taken, has_ellipsis = spare, True
        elif type(item) not in _BASIC and isinstance(item, Tensor) and item.dtype is torch.bool:
            if item.shape != batch_size[dim : dim + taken]:
                raise IndexError(
                    f"The shape of the mask {list(item.shape)} does not match the batch size "
                    f"{list(batch_size)} from dimension {dim} on"
                )
            items += item.nonzero(as_tuple=True)
        else:
            items.append(item)
        dim += taken
    return items


def _is_list_read_as_tuple(index: Any) -> bool:
    if not isinstance(index, list) or len(index) > _LONGEST_LIST_READ_AS_TUPLE:
        return False
    return any(
        item is None or item is Ellipsis or type(item) is slice or getattr(item, "ndim", 0)
        for item in index
    )


def _dims_taken(item: Any) -> int:
    if type(item) is slice:
        return 1
    if item is None or item is Ellipsis or type(item) is bool:
        return 0
    return item.ndim if isinstance(item, Tensor) and item.dtype is torch.bool else 1


def _item(item: Any) -> Any:
    if item is None or item is Ellipsis or isinstance(item, (int, torch.SymInt)):
        return item
    if isinstance(item, slice):
        return plain_slice(item)
    if not isinstance(item, Tensor):
        if isinstance(item, np.integer):
            return int(item)
        item = _as_index_tensor(item)
    if item.dtype is torch.long or item.dtype is torch.int32:
        return item
    if item.dtype is torch.bool or item.dtype is torch.uint8:
        return item.bool() if item.ndim else bool(item)
    if item.is_floating_point() or item.is_complex():
        raise IndexError(f"an index must hold integers or booleans, not {item.dtype}")
    return item.long()


def plain_slice(item: slice) -> slice:
    """Return a slice whose bounds are integers, or ``EVERYTHING``."""
    start, stop, step = item.start, item.stop, item.step
    if step is None:
        if start is None and stop is None:
            return EVERYTHING
        if (start is None or type(start) is int) and (stop is None or type(stop) is int):
            return item
    bounds, plain = (start, stop, step), (int, torch.SymInt)
    return slice(*[b if b is None or isinstance(b, plain) else operator.index(b) for b in bounds])


def _listed_rows(rows: Sequence[int], source: Size) -> Index:
    """Read a list of integers. NumPy does so several times sooner than torch."""
    for extreme in (min(rows), max(rows)):
        check_position(extreme, 0, source[0])
    index = parse_index(torch.from_numpy(np.array(rows, np.int64)), source)
    index._is_checked = True
    return index


def _as_index_tensor(item: Any) -> Tensor:
    if isinstance(item, (np.ndarray, np.generic)):
        # The copy mends negative strides and read-only arrays, which torch refuses.
        return torch.as_tensor(item) if is_compiling() else torch.from_numpy(np.array(item))
    if isinstance(item, (list, tuple, range)):
        try:
            rows = torch.tensor(item, device="cpu")
        except (TypeError, ValueError, RuntimeError) as error:
            raise IndexError(f"cannot use {item!r:.80} as an index: {error}") from None
        return rows if rows.numel() else rows.long()
    raise IndexError(
        "only keys, integers, slices, None, the ellipsis, and sequences, arrays or tensors of "
        f"integers or booleans are valid indices (got {type(item).__name__})"
    )


def _items_on(items: tuple[Any, ...], device: torch.device) -> tuple[Any, ...]:
    return tuple(
        [
            item.to(device) if isinstance(item, Tensor) and not item.is_cpu else item
            for item in items
        ]
    )


def _reader(items: tuple[Any, ...]) -> Callable[[Tensor], Tensor]:
    for item in items:
        if isinstance(item, Tensor) and not item.is_cpu:
            return lambda leaf: leaf[_items_on(items, leaf.device)]
    return itemgetter(items)
