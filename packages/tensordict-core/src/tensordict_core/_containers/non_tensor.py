"""The entries that hold Python objects: one for all rows, or one for each."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, Self, cast

import torch
from torch import Size, Tensor
from torch.compiler import is_dynamo_compiling

from tensordict_core._arguments import (
    NO_BATCH,
    NO_DEFAULT,
    DeviceLike,
    SizeLike,
    as_device,
    as_names,
    as_size,
)
from tensordict_core._cells import Cells, as_shared, read_cells, write_cells
from tensordict_core._containers.lazy_builders import StackBuilders
from tensordict_core._containers.lazy_rows import allow_backwards
from tensordict_core._containers.object_fields import DataField
from tensordict_core._containers.object_rows import RowCells, as_column
from tensordict_core._containers.object_stores import FixedCells
from tensordict_core._containers.object_values import NO_CONSTANT, same_object
from tensordict_core._containers.object_views import (
    Origin,
    detach,
    detach_copies,
    family_of,
    gave_view,
    owner_of,
    restorer,
    spread_cells,
    strided,
    view_of,
    window_of,
)
from tensordict_core._containers.objects import ObjectColumn
from tensordict_core._index import EVERYTHING, Index, check_position
from tensordict_core._interop.pytree import register_pytree
from tensordict_core._jagged import nest
from tensordict_core._move import Move, batch_dim
from tensordict_core._ops.rearrange import Copying
from tensordict_core._ops.split import piece_names
from tensordict_core._pickle.pypi_release import allow_classes
from tensordict_core._registry import containers
from tensordict_keys import NestedKey


class NonTensorDataBase(DataField):
    """The base of the entries that hold one object for all rows.

    Args:
        data: The object. It is not copied.
        batch_size: The rows that it stands for. A container that stores it sets this.
        device: Recorded only: the object does not move.
        names: The names of the batch dimensions.
    """

    _is_shared_object = True
    _is_tensorclass = True
    # A row of a NonTensorStack shows one of its cells, so that a write to the row reaches it.
    _at = 0
    _origin: Origin | None = None
    # The views of this entry. Dead ones are swept out when there are ``_room`` of them.
    _views: list[weakref.ref[Any]] | None = None
    _room = 8

    def __init__(
        self,
        data: Any,
        *,
        batch_size: SizeLike | None = None,
        device: DeviceLike | None = None,
        names: Sequence[str | None] | None = None,
    ) -> None:
        self._cells = [data.data if isinstance(data, ObjectColumn) else data]
        self._batch_size = as_size(batch_size)
        if device is not None or names is not None:
            self._device = as_device(device)
            self._names = as_names(names, len(self._batch_size))

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        register_pytree(cls)

    @classmethod
    def _of(cls, cells: Cells, batch_size: Size) -> Self:
        entry = object.__new__(cls)
        entry._cells, entry._batch_size = cells, batch_size
        return entry

    def _holding_one(self, data: Any, batch_size: Size) -> Self:
        """Return an entry of this class with a cell of its own."""
        if not is_dynamo_compiling():
            return self._of([data], batch_size)
        entry = self._of([NO_CONSTANT, data], batch_size)
        entry._at = 1
        return entry

    @property
    def data(self) -> Any:
        """The object."""
        if type(self._cells) is not list and self._was_spread():
            return self.data
        return self._cells[self._at]

    @data.setter
    def data(self, value: Any) -> None:
        self[...] = NonTensorData(value)

    def maybe_to_stack(self) -> Any:
        """Return a ``NonTensorStack`` with the object in each row, if it has batch dimensions."""
        return NonTensorStack._of(self._flat(), self._batch_size) if self._batch_size else self

    def _flat(self) -> list[Any]:
        if type(self._cells) is not list and self._was_spread():
            return self._flat()
        return [self.data] * self._batch_size.numel()

    def _content(self) -> Any:
        if type(self._cells) is not list and self._was_spread():
            return self._content()
        return self._cells[self._at]

    def _with(self, convert: Callable[[list[Any]], list[Any]]) -> Self:
        if type(self._cells) is not list and self._was_spread():
            return self._with(convert)
        twin = self._holding_one(convert([self.data])[0], self._batch_size)
        return self._labelled(twin) if self._device or self._names else twin

    def _fitted(self, size: Size) -> Self:
        twin = self._holding_one(self.data, size)
        if self._device is not None:
            twin._device = self._device
        return twin

    def _resized(self, size: Size) -> Self:
        twin = self._fitted(size)
        if self._origin is None:
            twin._cells, twin._at = self._cells, self._at
        return twin

    def _rebatch(self, move: Move) -> Any:
        if type(self._cells) is not list and self._was_spread():
            return self._rebatch(move)
        size = move.size_of(self._batch_size)
        if type(move) is Index and not move.advanced:
            result = view_of(self, size, move.items)
        # A function cannot leave a graph.
        elif isinstance(move, (Index, Copying)) or move.mixes or is_dynamo_compiling():
            result = self._fitted(size)
        else:
            result = view_of(self, size, move.fn)
        if self._names is not None:
            result._names = move.names_of(self._names)
        if move.spreads:
            result = result._spread(size.numel() > self._batch_size.numel())
            result._alike = move.names_of(self._alike_dims())
        return result

    def _strided(self, *layout: Any) -> Any:
        """Return the view of a shape, strides and an offset."""
        return view_of(self, Size(layout[0]), strided(*layout))

    def _window(self) -> tuple[Any, Tensor]:
        """Return the entry that owns the rows of this one, and which of its rows these are."""
        return window_of(self)

    def _spread(self, repeats: bool) -> Any:
        return self

    def _cut(self, dim: int, lengths: Sequence[int] | None) -> list[Self]:
        before, after = self._batch_size[:dim], self._batch_size[dim + 1 :]
        if lengths is None:
            sizes = [before + after] * self._batch_size[dim]
        else:
            sizes = [Size((*before, length, *after)) for length in lengths]
        pieces, whole_dims, start = [], (EVERYTHING,) * dim, 0
        for size in sizes:
            stop = start + (1 if lengths is None else size[dim])
            item = start if lengths is None else slice(start, stop)
            pieces.append(view_of(self, size, (*whole_dims, item)))
            start = stop
        return pieces

    def _contiguous(self) -> Self:
        if self._origin is None or is_dynamo_compiling() or window_of(self)[1].is_contiguous():
            return self
        return self._copy()

    def _replacement(self, index: Index, column: ObjectColumn) -> list[Any] | None:
        """Return the one object, in a list, that all rows of the owner hold after this write."""
        size = owner_of(self)._batch_size
        if not size:
            return column._flat()[-1:]
        # An advanced index may name a row twice, so only one row is sure to be covered.
        count = 1 if index.advanced else index.size.numel()
        return [column._content()] if column._is_shared_object and count == size.numel() else None

    def _is_unchanged_by(self, index: Index, column: ObjectColumn) -> bool:
        if 0 in index.size and (self._origin is not None or 0 not in self._batch_size):
            return True
        if not column._is_shared_object:
            return False
        old, new = self.data, column._content()
        covers_all = self._origin is None and not index.items
        # An equal object is another one, which only a write of all rows can put in its place.
        return old is new or (not covers_all and same_object(old, new, True))

    def _check_write(self, index: Index, column: ObjectColumn) -> None:
        if type(self._cells) is not list and self._was_spread():
            return self._check_write(index, column)
        if isinstance(self._cells, list) or self._is_unchanged_by(index, column):
            return
        values, owner = self._replacement(index, column), owner_of(self)
        if isinstance(cells := owner._cells, list):
            return
        if values is not None:
            cells.check((owner._at,), values)
        elif len(cells) == 1:
            cells.check_spread(owner._batch_size.numel(), column._flat())
        else:
            raise RuntimeError("These rows are all one stored row, and cannot take two objects.")

    def _written(self, index: Index, column: ObjectColumn) -> ObjectColumn:
        if type(self._cells) is not list and self._was_spread():
            return self._written(index, column)
        if self._is_unchanged_by(index, column):
            return self
        values, owner = self._replacement(index, column), owner_of(self)
        if values is not None:
            detach_copies(owner)
            write_cells(owner._cells, (owner._at,), values)
            return self
        cells, count = owner._cells, owner._batch_size.numel()
        # Read first: it may be a view of this entry.
        column = column._copy()
        spread_cells(self, owner._flat() if isinstance(cells, list) else cells.spread(count))
        return self._written(index, column)

    def _was_spread(self) -> bool:
        """Become a column, with all views, if another process has made the stored object one."""
        cells = None if isinstance(self._cells, list) else self._cells.spread_elsewhere()
        owner = self if cells is None else owner_of(self)
        if (
            cells is None
            or isinstance(owner._cells, list)
            or len(cells) != owner._batch_size.numel()
        ):
            return False
        spread_cells(self, cells)
        return True

    def _show(self, cells: Cells, rows: Tensor | None) -> None:
        """Show one cell in each row. It happens in place, so that every container sees it."""
        self._cells, self._at, self._origin, self._views = cells, 0, None, None
        if rows is not None and not rows.ndim:
            self._at = int(rows)
            return
        stack: Any = self
        stack.__class__, stack._rows, stack._alike = NonTensorStack, rows, None

    def _own_cells(self) -> Cells:
        """Return the cells, once it is settled whether this is a view."""
        owner = owner_of(self)
        if type(owner._cells) is list and owner._cells[0] is NO_CONSTANT and len(owner._cells) == 2:
            detach(owner)
        cells: Cells = owner._cells
        return cells

    def _move_cells(self, cells: Cells) -> None:
        """Keep the same objects in other cells."""
        owner = owner_of(self)
        detach_copies(owner)
        for entry in (*family_of(owner), self):
            entry._cells = cells

    def _restorer(self) -> Callable[[], object]:
        return restorer(self) if isinstance(self._cells, list) else super()._restorer()


class NonTensorData(NonTensorDataBase):
    """One Python object that all rows share. Writing another into some rows makes it a stack.

    Args:
        data: The object. It is not copied.
        batch_size: The rows that it stands for. A container that stores it sets this.
        device: Recorded only: the object does not move.
        names: The names of the batch dimensions.

    Examples:
        >>> from tensordict import TensorDict
        >>> td = TensorDict(split="train", batch_size=[3])
        >>> type(td.get("split")).__name__, td["split"]
        ('NonTensorData', 'train')
        >>> td[0] = {"split": "test"}
        >>> td["split"]
        ['test', 'train', 'train']
    """

    def _spread(self, repeats: bool) -> Any:
        return self.maybe_to_stack() if is_dynamo_compiling() else as_column(self, repeats)


class MetaData(NonTensorDataBase):
    """One Python object about the batch as a whole. It stays one when rows are added or stacked.

    The arguments are those of ``NonTensorData``. ``MetaData[cls]`` is a subclass that raises
    ``TypeError`` for an object that is no ``cls``.
    """

    _expected: Any = object

    def __init__(self, data: Any, **options: Any) -> None:
        super().__init__(data, **options)
        if not isinstance(self.data, self._expected):
            raise TypeError(f"Expected {self._expected}, got {type(self.data).__name__}.")

    def __class_getitem__(cls, item: Any) -> Any:
        if item not in _typed_meta_data:
            name = f"MetaData[{getattr(item, '__name__', item)}]"
            expected = getattr(item, "__origin__", item)
            _typed_meta_data[item] = type(name, (MetaData,), {"_expected": expected})
        return _typed_meta_data[item]

    def _stack(self, items: list[Any], dim: int, lazily_if_needed: bool = False) -> Any:
        if all(isinstance(item, MetaData) and item.data is self.data for item in items):
            old = self._batch_size
            return self._of([self.data], Size((*old[:dim], len(items), *old[dim:])))
        return super()._stack(items, dim, lazily_if_needed)


_typed_meta_data: dict[Any, type] = {}


class NonTensorStack(ObjectColumn, StackBuilders):
    """One Python object for each row. They follow their rows through every operation.

    Args:
        *items: The objects, or non-tensor entries to stack.
        stack_dim: Where the new dimension goes among those of such entries.
        stack_dim_name: The name of that dimension.

    Examples:
        >>> import torch
        >>> from tensordict import NonTensorStack, TensorDict
        >>> td = TensorDict(word=NonTensorStack("a", "b", "c"), batch_size=[3])
        >>> td[torch.tensor([2, 0])]["word"]
        ['c', 'a']
    """

    # The cell of each row. ``None`` means that the rows are the cells, in order.
    _rows: Tensor | range | None = None
    # A copy that was made in a graph, which cannot read ``_rows``: two rows may show one cell.
    _unsettled = False

    def __init__(self, *items: Any, stack_dim: int = 0, stack_dim_name: str | None = None) -> None:
        self._cells, self._batch_size = list(items), Size([len(items)])
        if any(issubclass(kind, ObjectColumn) for kind in set(map(type, items))):
            columns = [
                item if isinstance(item, ObjectColumn) else NonTensorData(item) for item in items
            ]
            dim = batch_dim(stack_dim, len(columns[0]._batch_size) + 1)
            stack = ObjectColumn._stack(columns[0], columns, dim)
            self._cells, self._batch_size = stack._flat(), stack._batch_size
            stack._labelled(self)
        else:
            dim = batch_dim(stack_dim, 1)
        if stack_dim_name is not None:
            self._names = tuple([stack_dim_name if d == dim else None for d in range(self.ndim)])

    @classmethod
    def _of(cls, values: Cells, batch_size: Size) -> Self:
        """Build one around a row-major list, which it keeps."""
        stack = object.__new__(cls)
        stack._cells, stack._batch_size = values, batch_size
        return stack

    @classmethod
    def _picking(cls, cells: Cells, numbers: Tensor) -> Any:
        """Return a new entry of the cells that a tensor names."""
        if numbers.ndim and is_dynamo_compiling():
            stack = cls._of([NO_CONSTANT, *cells], numbers.shape)
            stack._rows, stack._unsettled = numbers + (numbers >= 0), True
            return stack
        cells, positions = as_shared(cells), numbers.reshape(-1).tolist()
        if not isinstance(cells, list):
            positions = [at % len(cells) for at in positions]
        rows = read_cells(cells, positions)
        return cls._of(rows, numbers.shape) if numbers.ndim else NonTensorData._of(rows, NO_BATCH)

    @classmethod
    def from_list(cls, non_tensors: Sequence[Any]) -> Self:  # type: ignore[override]
        """Build one from nested lists. Each level whose lists have one length is a dimension.

        Args:
            non_tensors: The objects, one for each row.
        """
        rows, size = list(non_tensors), [len(non_tensors)]
        while rows and all(
            isinstance(row, list) and row and len(row) == len(rows[0]) for row in rows
        ):
            size.append(len(rows[0]))
            rows = [item for row in rows for item in row]
        flat = cls(*rows)
        return cls._of(flat._cells, Size((*size, *flat._batch_size[1:])))

    @classmethod
    def from_nontensordata(cls, non_tensor: NonTensorDataBase) -> Self:
        """Build one with the same object in each row.

        Args:
            non_tensor: The entry that gives the object and the batch size.
        """
        return cls._of(non_tensor._flat(), non_tensor._batch_size)

    @property
    def data(self) -> Any:
        """The object that every row holds. If they differ, ``AttributeError``."""
        rows = self._flat()
        if not rows or not all(same_object(rows[0], row) for row in rows):
            raise AttributeError(
                "Cannot get the non-unique data of a NonTensorStack. Use .tolist() instead."
            )
        return rows[0]

    @data.setter
    def data(self, value: Any) -> None:
        self[...] = NonTensorData(value)

    @property
    def tensordicts(self) -> tuple[Any, ...]:
        """The entries along the first dimension. To change one, assign to that row."""
        return tuple(self._unbind(0))

    @property
    def stack_dim(self) -> int:
        """The dimension that ``tensordicts`` and ``append`` work along: the first."""
        return 0

    def maybe_to_stack(self) -> Self:
        """Return this entry, which is a stack already."""
        return self

    def get_nestedtensor(
        self, key: NestedKey, default: Any = NO_DEFAULT, *, layout: torch.layout | None = None
    ) -> Any:
        """Return rows that are arrays or lists of numbers as a nested tensor.

        Args:
            key: ``"data"``, as in ``get``.
            default: What to return for any other key.
            layout: That of the result. By default, ``torch.strided``.
        """
        if key != "data":
            return self.get(key, default)
        return nest([torch.as_tensor(row) for row in self.tolist()], layout or torch.strided)

    def insert(self, index: int, tensordict: Any) -> None:
        """Add a row before position ``index``. Views of the old rows no longer follow.

        Args:
            index: The position that the new row gets.
            tensordict: An object, or a non-tensor entry with the batch size of one row.

        Raises:
            RuntimeError: If this entry is locked.
        """
        rows = self._unbind(0)
        rows.insert(index, tensordict)
        self._hold(NonTensorStack(*rows))

    def append(self, tensordict: Any) -> None:
        """Add a row at the end. The errors are those of ``insert``.

        Args:
            tensordict: The row, as ``insert`` takes it.
        """
        self.extend([tensordict])

    def extend(self, tensordict: Iterable[Any]) -> None:
        """Add rows at the end. The errors are those of ``insert``.

        Args:
            tensordict: The rows, each as ``insert`` takes it.
        """
        items = list(tensordict)
        new = NonTensorStack(*items)
        if new._batch_size[1:] == self._batch_size[1:]:
            self._hold(self._cat([self, new], 0))
        else:
            self._hold(NonTensorStack(*self._unbind(0), *items))

    if not TYPE_CHECKING:  # Type checkers go by the overloads of the general method.

        def __getitem__(self, index):
            return super().__getitem__(allow_backwards(index, len(self)))

    def _hold(self, stack: Any) -> None:
        self._check_unlocked()
        if not isinstance(self._cells, (list, RowCells)):
            raise RuntimeError("A stored or shared column keeps its rows. Add to a clone() of it.")
        self._cells, self._rows, self._batch_size = stack._cells, None, stack._batch_size
        self._alike = None

    def _flat(self) -> list[Any]:
        cells, rows = as_shared(self._cells), self._rows
        if rows is None:
            return cells if isinstance(cells, list) else cells.read(range(len(cells)))
        return read_cells(cells, rows if isinstance(rows, range) else rows.reshape(-1).tolist())

    def _own_cells(self) -> Cells:
        self._settle()
        if type(cells := self._cells) is RowCells:
            if cells.entry._is_shared_object or cells.entry._rows is not None:
                # The views of this column go through the same object, and so follow.
                cells.entry = NonTensorStack._of(list(cells), cells.entry._batch_size)
            self._cells = cells.entry._own_cells()
        return self._cells

    def _move_cells(self, cells: Cells) -> None:
        self._cells = cells

    def _settle(self) -> None:
        if self._unsettled and not is_dynamo_compiling():
            self._cells, self._rows, self._unsettled = self._flat(), None, False

    def _content(self) -> Any:
        return self.data if self._is_one_member() else self.tolist(as_linked_list=True)

    def _with(self, convert: Callable[[list[Any]], list[Any]]) -> Self:
        twin = self._of(convert(self._flat()), self._batch_size)
        if is_dynamo_compiling() and len(self._batch_size) == 1:
            twin._cells, twin._rows = [NO_CONSTANT, *twin._cells], range(1, len(twin._cells) + 1)
        return self._labelled(twin) if self._device or self._names or self._alike else twin

    def _copy(self) -> Self:
        if isinstance(self._rows, Tensor) and is_dynamo_compiling():
            return cast(Self, self._picking(self._cells, self._rows))
        return self._with(list)

    def _contiguous(self) -> Self:
        cells = self._cells
        if type(cells) is RowCells and (
            cells.repeats or cells.entry._contiguous() is not cells.entry
        ):
            return self._copy()
        return self if self._rows is None or self._cell_numbers().is_contiguous() else self._copy()

    def _check_batch_size(self, size: Size) -> None:
        raise RuntimeError(f"The batch size of a NonTensorStack cannot be set to {list(size)}.")

    def _cell_numbers(self) -> Tensor:
        """Return the cell that each row shows."""
        self._settle()
        rows = self._rows
        if isinstance(rows, range):
            stop = rows.start + len(rows) * rows.step
            return torch.arange(rows.start, stop, device="cpu")[:: rows.step]
        return self._positions() if rows is None else rows

    def _run(self) -> range | None:
        """Act as ``_cell_numbers`` without a tensor, if the rows are one even run of cells."""
        if self._rows is None:
            return range(len(self._cells)) if len(self._batch_size) == 1 else None
        return self._rows if isinstance(self._rows, range) else None

    def _rebatch(self, move: Move) -> Any:
        rows = None if move.mixes else self._moved(move)
        if rows is None or not (self._device or self._names or self._alike):
            return rows
        return self._labelled(rows, move.names_of)

    def _moved(self, move: Move) -> Any:
        if type(move) is Index and len(move.items) == 1 and (run := self._run()) is not None:
            item = move.items[0]
            if type(item) is int:
                return self._cell(run[item])
            if type(item) is slice:
                return self._view(run[item])
            if isinstance(item, Tensor) and item.ndim and not is_dynamo_compiling():
                # Numbering every row would cost more than a small sample of a long column.
                return self._of(read_cells(as_shared(self._cells), _picks(run, item)), item.shape)
        if type(move) is Index and self._rows is None and not is_dynamo_compiling():
            return self._few_rows(move.over(self._batch_size))
        old = self._cell_numbers()
        cells = move.fn(old)
        return (
            self._view(cells) if gave_view(move, cells, old) else self._picking(self._cells, cells)
        )

    def _few_rows(self, index: Index) -> Any:
        """Index a whole column, at a cost that follows the rows chosen and not those that exist."""
        if index.advanced:
            return self._picking(self._cells, index.positions())
        if len(index.size) <= 1 and (run := index.run_of_rows()) is not None:
            return self._view(run) if index.size else self._cell(run[0])
        if not index.size:
            return self._cell(int(index.positions()))
        # Later moves tell a view from a copy by the strides, so the numbers keep theirs.
        layout = index.fn(torch.empty(self._batch_size, dtype=torch.long, device="meta"))
        start, strides = int(layout.storage_offset()), layout.stride()
        span = 1 + sum([(n - 1) * step for n, step in zip(layout.shape, strides) if n])
        numbers = torch.arange(start, start + span, device="cpu")
        return self._view(numbers.as_strided(layout.shape, strides))

    def _view(self, cells: Tensor | range) -> Any:
        """Return an entry whose rows are these cells of this one."""
        if self._unsettled and isinstance(cells, Tensor):
            return self._picking(self._cells, cells)
        if isinstance(cells, Tensor) and not cells.ndim:
            return self._cell(int(cells))
        view = self._of(
            self._cells, cells.shape if isinstance(cells, Tensor) else Size([len(cells)])
        )
        view._rows = cells
        return view

    def _cell(self, at: int) -> NonTensorData:
        row = NonTensorData._of(as_shared(self._cells), NO_BATCH)
        row._at = at
        return row

    def _cut(self, dim: int, lengths: Sequence[int] | None) -> list[Any]:
        pieces = self._pieces(dim, lengths)
        if not (self._device or self._names or self._alike):
            return pieces
        return [self._labelled(p, lambda old: piece_names(old, dim, lengths)) for p in pieces]

    def _pieces(self, dim: int, lengths: Sequence[int] | None) -> list[Any]:
        if (run := self._run()) is not None:
            if lengths is None:
                return [self._cell(at) for at in run]
            bounds = itertools.pairwise([0, *itertools.accumulate(lengths)])
            return [self._view(run[start:stop]) for start, stop in bounds]
        old = self._cell_numbers()
        if lengths is None and old.ndim == 1:
            return [self._cell(at) for at in old.tolist()]
        pieces = old.unbind(dim) if lengths is None else old.split_with_sizes(lengths, dim)
        return [self._view(piece) for piece in pieces]

    def _cells_at(self, index: Index) -> Sequence[int]:
        self._settle()
        if self._rows is None and (run := index.run_of_rows()) is not None:
            return run
        run, item = self._run(), index.items[0] if len(index.items) == 1 else None
        if run is not None and type(item) is int:
            return [run[item]]
        if run is not None and type(item) is slice:
            return run[item]
        if run is not None and isinstance(item, Tensor):
            return _picks(run, item)
        numbers = index.positions() if self._rows is None else index.fn(self._cell_numbers())
        cells: list[int] = numbers.reshape(-1).tolist()
        return cells

    def _check_write(self, index: Index, column: ObjectColumn) -> None:
        if not isinstance(self._cells, list):
            index = index.over(self._batch_size)
            self._cells.check(self._cells_at(index), column._broadcast_rows(index.size)._flat())

    def _written(self, index: Index, column: ObjectColumn) -> ObjectColumn:
        index = index.over(self._batch_size)
        positions = self._cells_at(index)
        # Copied first, as the two may share cells.
        write_cells(self._cells, positions, list(column._broadcast_rows(index.size)._flat()))
        return self


def _picks(run: range, rows: Tensor) -> list[int]:
    """Return the items of ``run`` that a tensor of positions names."""
    positions: list[int] = rows.reshape(-1).tolist()
    if not positions:
        return positions
    lowest = min(positions)
    for extreme in (lowest, max(positions)):
        check_position(extreme, 0, len(run))
    is_same = lowest >= 0 and run.start == 0 and run.step == 1
    return positions if is_same else [run[at] for at in positions]


containers.shared_object = NonTensorData
containers.metadata = MetaData
containers.fixed_cells = FixedCells
allow_classes(NonTensorData, MetaData, NonTensorStack)
containers.object_column = NonTensorStack
register_pytree(NonTensorStack)
