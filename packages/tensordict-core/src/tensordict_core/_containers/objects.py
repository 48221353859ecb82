"""What every entry of Python objects has in common.

The objects lie in one flat list, the cells. A tensor of positions says which cell each row shows.
An operation runs on that tensor as on any leaf, so the objects follow their rows through all of
them, and a view of the rows is a view of the objects.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from typing import Any, Self, TypeVar

import numpy as np
import torch
from torch import Size, Tensor
from torch.compiler import is_dynamo_compiling

from tensordict_core._arguments import NO_DEFAULT, NoDefault
from tensordict_core._base import TensorCollection
from tensordict_core._cells import Cells
from tensordict_core._containers.object_rows import RowCells, as_column
from tensordict_core._containers.object_values import (
    LinkedList,
    deep_copies,
    nest_rows,
    same_object,
)
from tensordict_core._containers.object_views import is_expanded
from tensordict_core._errors import no_arithmetic_error
from tensordict_core._index import Index, parse_index, whole
from tensordict_core._move import Names
from tensordict_core._node.operands import with_ndim
from tensordict_core._node.protocol import Entry
from tensordict_core._node.writable import WriteError
from tensordict_core._ops.indexing import is_key_like
from tensordict_core._ops.join import cat_size
from tensordict_core._registry import containers
from tensordict_core._values import as_objects
from tensordict_keys import NestedKey

T = TypeVar("T", bound="ObjectColumn")

# A list of more rows than this takes longer to fill than a small leaf takes to stack.
_LONG_COLUMN = 1024


class ObjectColumn(TensorCollection):
    """An entry that holds Python objects. It has a batch size and no keys."""

    _is_objects = True
    _cells: Cells
    # Laid out as names are. It marks the dimensions along which the rows came in as one object.
    _alike: Names | None = None

    def _flat(self) -> list[Any]:
        """Return the object of each row, in row-major order. Callers do not change the list."""
        raise NotImplementedError

    def _content(self) -> Any:
        """Return what ``td[key]`` gives."""
        raise NotImplementedError

    def _written(self, index: Index, column: ObjectColumn) -> ObjectColumn:
        """Write rows in place, and return this entry."""
        raise NotImplementedError

    def _with(self, convert: Callable[[list[Any]], list[Any]]) -> Self:
        """Return a column with cells of its own, which ``convert`` makes from the rows."""
        raise NotImplementedError

    def _labelled(self, result: T, moved: Callable[[Names], Names | None] = tuple) -> T:
        """Give ``result`` this entry's device, and what ``moved`` makes of its labels."""
        if self._device is not None:
            result._device = self._device
        if self._names is not None:
            result._names = moved(self._names)
        if self._alike is not None:
            result._alike = moved(self._alike)
        return result

    def _is_one_member(self) -> bool:
        """Tell whether these rows went into a stack as one object, and still are one."""
        rows = self._flat() if self._alike is not None and all(self._alike) else ()
        return len(rows) > 0 and all(row is rows[0] for row in rows)

    def _alike_dims(self) -> Names:
        ndim = len(self._batch_size)
        return ("alike",) * ndim if self._is_shared_object else self._alike or (None,) * ndim

    def _positions(self) -> Tensor:
        """Return the place of each row in ``_flat()``."""
        return torch.arange(self._batch_size.numel(), device="cpu").view(self._batch_size)

    def _gathered(self, positions: Tensor) -> Any:
        """Return a new column of the rows at ``positions``. A negative position gives ``None``."""
        return containers.object_column._picking([*self._flat(), None], positions.clamp_min(-1))

    def tolist(
        self,
        *,
        convert_nodes: bool = True,
        convert_tensors: bool | str = False,
        tolist_first: bool = False,
        as_linked_list: bool = False,
    ) -> Any:
        """Return the objects as nested lists, one level per batch dimension.

        Args:
            convert_nodes: If false, give each object in its wrapper.
            convert_tensors: Turn objects that are tensors into lists, or with ``"numpy"`` arrays.
            tolist_first: Concerns nested tensordicts, of which a column has none.
            as_linked_list: Return a list whose item assignment writes into this column.
        """
        rows = self._flat()
        if convert_tensors:
            method = Tensor.numpy if convert_tensors == "numpy" else Tensor.tolist
            rows = [method(row) if isinstance(row, Tensor) else row for row in rows]
        if not convert_nodes:
            rows = [containers.shared_object(row) for row in rows]
        nested = nest_rows(rows, self._batch_size)
        return LinkedList(nested, self) if as_linked_list and self._batch_size else nested

    def to_dict(
        self,
        *,
        retain_none: bool = True,
        convert_tensors: bool | str = False,
        tolist_first: bool = False,
        as_linked_list: bool = False,
    ) -> Any:
        """Return the object that all rows share, or nested lists as ``tolist`` makes them.

        Args:
            retain_none: Concerns fields, of which a column has none.
            convert_tensors: As in ``tolist``.
            tolist_first: Concerns nested tensordicts, of which a column has none.
            as_linked_list: As in ``tolist``.
        """
        rows = self._fitted(Size()) if self._is_shared_object else self
        return rows.tolist(convert_tensors=convert_tensors, as_linked_list=as_linked_list)

    def get(self, key: NestedKey, default: Any = None, **ragged: Any) -> Any:
        """Return the content for the key ``"data"``, as a class with that one field would.

        Args:
            key: The key. A column has no other.
            default: What to return for any other key.
            **ragged: As in :meth:`TensorDictBase.get`.
        """
        return self._content() if key == "data" else super().get(key, default, **ragged)

    def is_empty(self) -> bool:
        """Return false: this entry is a leaf."""
        return False

    def to_tensordict(self, *, retain_none: bool | None = None) -> Any:
        """Return a copy of this entry.

        Args:
            retain_none: Concerns fields, of which a column has none.
        """
        return self._copy()

    def __eq__(self, other: object) -> Any:
        return self._equal_rows(other)

    def __ne__(self, other: object) -> Any:
        return ~self._equal_rows(other)

    __hash__ = object.__hash__

    def __neg__(self) -> Any:
        raise no_arithmetic_error()

    __abs__ = __invert__ = __neg__

    def _as_flags(self) -> Any:
        """Return a boolean tensor if every object is a boolean, and otherwise this entry."""
        rows = [self._content()] if self._is_shared_object else self._flat()
        if not rows or not all(isinstance(row, (bool, np.bool_)) for row in rows):
            return self
        flags = torch.tensor(rows, dtype=torch.bool, device=self._device)
        size = self._batch_size
        return flags[0].expand(size) if self._is_shared_object else flags.view(size)

    def __setitem__(self, index: Any, value: Any) -> None:
        if is_key_like(index):
            self._put(index, value)
        rows = parse_index(index, self._batch_size)
        self._checked_write(rows.for_writing(), as_objects(value, rows.size))()

    def _checked_write(self, rows: Index, column: ObjectColumn) -> Callable[[], object]:
        """Check a write and read its source, and return the function that does it."""
        rows = rows.over(self._batch_size)
        column = column._broadcast_rows(rows.size)._copy()
        self._check_write(rows, column)
        # Looked up late, since an earlier write may turn a shared object into a stack.
        return lambda: self._written(rows, column)

    def _write(self, index: Index, value: Any, may_add: bool, non_blocking: bool = False) -> None:
        if not isinstance(value, ObjectColumn):
            raise TypeError(f"Expected a non-tensor entry, got {type(value).__name__}.")
        self._checked_write(index, value)()

    def _rows_from(self, value: Any, rows: Index) -> Any:
        return value

    def _update(self, source: Any, options: Any, only: Any) -> None:
        self._write(whole(self._batch_size), source, False)

    def _restorer(self) -> Callable[[], object]:
        """Return a function that takes back every write from now on."""
        return partial(self._written, whole(self._batch_size), self._copy())

    def _check_write(self, index: Index, column: ObjectColumn) -> None:
        """Raise if ``_written`` would refuse this."""
        raise NotImplementedError

    def _parts_from_source(self, index: Index, column: ObjectColumn) -> bool:
        """Tell whether this is an expanded view, to which this write would give rows of its own."""
        cells = self._cells
        entry = cells.entry if type(cells) is RowCells else self
        if not entry._is_shared_object or is_dynamo_compiling() or not is_expanded(entry):
            return False
        return 0 not in index.size and not all(same_object(entry.data, v) for v in column._flat())

    def _show_cells_of(self, other: ObjectColumn) -> None:
        """Become another name for ``other``."""
        self.__class__, self.__dict__ = type(other), dict(vars(other))

    def _broadcast_rows(self, size: Size) -> Any:
        """Return this column with the batch size ``size``, to be written into such rows."""
        own = self._batch_size
        if own == size:
            return self
        if self._is_shared_object:
            return self._fitted(size)
        if own[: len(size)] == size:
            # Each row takes a list.
            inner = own[len(size) :]
            rows = nest_rows(self._flat(), Size((size.numel(), *inner)))
            return (containers.object_column if size else containers.shared_object)._of(rows, size)
        positions = self._positions()
        if size[: len(own)] == own:
            positions = with_ndim(positions, len(size), len(own))
        try:
            return self._gathered(positions.expand(size))
        except RuntimeError:
            raise WriteError(
                f"Objects of shape {list(own)} do not fit {list(size)} rows."
            ) from None

    def _equal_rows(self, other: Any) -> Tensor:
        """Return whether each row holds what ``other`` holds there."""
        column = other if isinstance(other, ObjectColumn) else containers.shared_object(other)
        short, long = sorted([column, self], key=lambda entry: len(entry._batch_size))
        size = long._batch_size
        if column is other and short.ndim < long.ndim and list in map(type, short._flat()):
            size = short._batch_size  # One holds as lists what the other has as dimensions.
        if self._is_shared_object and column._is_shared_object:
            return torch.full(size, same_object(self._content(), column._content()))
        pairs = zip(
            self._broadcast_rows(size)._flat(), column._broadcast_rows(size)._flat(), strict=True
        )
        return torch.tensor([same_object(a, b) for a, b in pairs], dtype=torch.bool).view(size)

    def _holds_the_same(self, other: Any) -> bool:
        return isinstance(other, ObjectColumn) and bool(self._equal_rows(other).all())

    # The storage protocol: there are no keys

    def _keys(self) -> Collection[str]:
        return ()

    def _get(self, key: str) -> Entry | None:
        return None

    def _put(self, key: str, value: Entry) -> None:
        raise KeyError(f"A non-tensor entry has no keys, and cannot store {key!r}.")

    def _entries(self) -> dict[str, Entry]:
        return {}

    # The kernels

    def _copy(self) -> Self:
        return self._with(list)

    def _deep_copy(self) -> Self:
        return self._with(deep_copies)

    def _contiguous(self) -> Self:
        return self

    def _stacked(self, fn: Any = None, objects: Any = None) -> Any:
        return self if objects is None else objects(self)

    def _refill(self, leaves: Iterator[Tensor]) -> Self:
        return self._copy()

    def _map(
        self,
        fn: Callable[[Tensor], Tensor],
        device: torch.device | NoDefault | None = NO_DEFAULT,
        objects: Callable[[Any], Any] | None = None,
    ) -> Self:
        column: Self = self._copy() if objects is None else objects(self)
        if device is not NO_DEFAULT and column is not self:
            column._device = device
        return column

    def _rebuild(self, parts: Any, device: torch.device | None) -> Self:
        return self._copy()

    def _applied(self, job: Any, others: Sequence[Any], prefix: Any) -> Any:
        return self._copy()

    def _lock(self, holder: weakref.ref[Any] | None = None) -> None:
        # A container's lock is about its keys, and leaves its leaves alone.
        self._locked = self._locked or holder is None

    def _stack(self, items: list[Any], dim: int, lazily_if_needed: bool = False) -> Any:
        size = self._batch_size
        if any(item._batch_size != size for item in items):
            # Rows hold lists of unequal lengths: keep the dimensions that all have.
            size = _leading_common([item._batch_size for item in items], dim)
            items = [item._broadcast_rows(size) for item in items]
        size = Size((*size[:dim], len(items), *size[dim:]))
        if not is_dynamo_compiling() and size.numel() > _LONG_COLUMN and _hold_one_object(items):
            stack = as_column(containers.shared_object._of([items[0].data], size))
        else:
            stack = _joined(items, dim, torch.stack, size)
        if len(size) > 1 and (alike := _alike_in_all(items)):
            stack._alike = (*alike[:dim], None, *alike[dim:])
        if self._device is not None:
            stack._device = self._device
        return stack

    def _stack_lazily(
        self, items: list[Any], dim: int, name: str | None = None, strict_shape: bool = False
    ) -> Any:
        return self._stack(items, dim % (len(self._batch_size) + 1))

    def _cat(self, items: list[Any], dim: int) -> Any:
        if any(item._batch_size[dim + 1 :] != self._batch_size[dim + 1 :] for item in items):
            tail = _leading_common([item._batch_size[dim + 1 :] for item in items], 0)
            items = [item._broadcast_rows(item._batch_size[: dim + 1] + tail) for item in items]
        size = cat_size(items, dim)
        if _hold_one_object(items):
            return self._fitted(size)
        column = _joined(items, dim, torch.cat, size)
        if len(size) > 1 and (alike := _alike_in_all(items)):
            column._alike = (*alike[:dim], None, *alike[dim + 1 :])
        column._device = self._device
        return column

    def _chosen(self, rows: Tensor, other: Any, pad: float | None, in_stack: bool = False) -> Any:
        if not isinstance(other, ObjectColumn):
            return self._copy()
        if (
            self._is_shared_object
            and other._is_shared_object
            and same_object(self.data, other.data, True)
        ):
            return self._copy()
        # Rows may hold lists of unequal lengths, as in a join.
        size = _leading_common([self._batch_size, other._batch_size], 0)
        size = size if len(size) >= rows.ndim else self._batch_size
        cells = self._broadcast_rows(size)._flat() + other._broadcast_rows(size)._flat()
        both = containers.object_column._of(cells, Size((2, *size)))
        mine, theirs = both._positions()
        return both._gathered(
            torch.where(with_ndim(rows.cpu(), len(size), rows.ndim), mine, theirs)
        )

    def _modelled(self, make: Any, ndim: int, size: Size, device: Any, empty_lazy: bool) -> Any:
        size = Size((*size, *self._batch_size[ndim:]))
        if self._is_shared_object:
            return self._fitted(size)
        return containers.object_column._of([None] * size.numel(), size)


def _hold_one_object(items: list[Any]) -> bool:
    first = items[0]
    return all(
        item._is_shared_object and same_object(item.data, first.data, True) for item in items
    )


def _alike_in_all(items: list[Any]) -> Names | None:
    alike: Names = items[0]._alike_dims()
    return alike if any(alike) and all(item._alike_dims() == alike for item in items) else None


def _leading_common(sizes: list[Size], at_least: int) -> Size:
    count = 0
    while all(len(size) > count and size[count] == sizes[0][count] for size in sizes):
        count += 1
    if count < at_least:
        raise RuntimeError(f"Cannot stack objects of the shapes {[list(size) for size in sizes]}.")
    return sizes[0][:count]


def _joined(items: list[Any], dim: int, join: Callable[..., Tensor], size: Size) -> Any:
    cells: list[Any] = []
    if is_dynamo_compiling():
        places = []
        for item in items:
            stack = (
                containers.object_column.from_nontensordata(item)
                if item._is_shared_object
                else item
            )
            places.append(stack._cell_numbers() + len(cells))
            cells += stack._cells
        return containers.object_column._picking(cells, join(places, dim))
    starts = []
    for item in items:
        starts.append(len(cells))
        cells += item._flat()
    if dim == 0:
        return containers.object_column._of(cells, size)
    places = [item._positions() + start for item, start in zip(items, starts, strict=True)]
    return containers.object_column._picking(cells, join(places, dim))
