"""Writes into leaves that exist. A write is planned and checked whole before any of it is done."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, Self

import torch
from torch import Size, Tensor

from tensordict_core._dtensor import check_dtensor_write
from tensordict_core._errors import blame
from tensordict_core._index import Index, put_rows, whole
from tensordict_core._jagged import jagged_rows, leaf_shape
from tensordict_core._kinds import class_of, is_non_tensor
from tensordict_core._node.kernels import Node, check_container, is_branch
from tensordict_core._node.operands import with_ndim
from tensordict_core._node.overlap import independent, overlaps_itself, same_window
from tensordict_core._node.pairs import write_plainly
from tensordict_core._node.protocol import Entry
from tensordict_core._node.writable import WriteError, check_writable
from tensordict_core._ops.admission import Admission
from tensordict_core._registry import containers
from tensordict_core._torch_private import is_compiling
from tensordict_core._transfer import BLOCKING
from tensordict_core._unbatched import UnbatchedTensor, for_batch
from tensordict_core._values import empty_lists, is_empty_list
from tensordict_keys import missing_key_error, suggest_spelling


class _Step(NamedTuple):
    """``write(value)`` changes ``target``, which is the entry ``key`` or some rows of it."""

    key: str
    target: Entry
    write: Callable[[Any], object]
    value: Any
    records_grad: bool


class Plan:
    """The steps of one write. All are checked, and have read their source, before one is done.

    Attributes:
        may_add: Whether a missing key is allocated. If not, it is an error.
        shares: Whether a write of all rows stores a new entry itself, and not a copy.
        added: The entries allocated so far, each with the one that it replaced, if any. A
            refusal takes them out again.
    """

    __slots__ = ("_steps", "added", "may_add", "non_blocking", "shares")

    def __init__(self, may_add: bool, non_blocking: bool = False, shares: bool = False) -> None:
        self.may_add = may_add
        self.non_blocking = non_blocking
        self.shares = shares
        self._steps: list[_Step] = []
        self.added: list[tuple[Node, str, Entry | None]] = []

    def add(self, key: str, target: Entry, write: Callable[[Any], object], value: Any) -> None:
        """Have ``write(value)`` run later, in the present gradient mode."""
        self._steps.append(_Step(key, target, write, value, torch.is_grad_enabled()))

    def run(self, fill: Callable[[Plan], None]) -> None:
        """Let ``fill`` add the steps, then do them."""
        try:
            fill(self)
            in_memory = [step for step in self._steps if isinstance(step.target, Tensor)]
            values = independent([s.target for s in in_memory], [s.value for s in in_memory])
            # A file, a server or stored objects can still fail, and so go first.
            for step in self._steps:
                if not isinstance(step.target, Tensor):
                    _do(step, step.value)
            for step, value in zip(in_memory, values):
                _do(step, value)
        except BaseException:
            for node, key, old in reversed(self.added):
                if old is not None:
                    node._put(key, old)
                elif key in node._keys():
                    node._drop(key)
            raise


def _do(step: _Step, value: Any) -> None:
    try:
        if step.records_grad or not torch.is_grad_enabled():
            step.write(value)
        else:
            with torch.no_grad():
                step.write(value)
    except Exception as error:
        blame(error, step.key, step.target)
        raise


class Writes(Admission):
    """Plans the writing of rows, for every way of writing in place."""

    def _write(self, index: Index, value: Any, may_add: bool, non_blocking: bool = False) -> None:
        """Write a container, or one tensor or number for all leaves, into some rows."""
        if not self._write_plainly(index, value, non_blocking):
            rows = index.for_writing()
            self._run_plan(lambda plan: self._plan(rows, value, plan), may_add, non_blocking)

    def _write_plainly(self, index: Index, value: Any, non_blocking: bool) -> bool:
        return write_plainly(((self, index, value),), non_blocking)

    def _copy_blocks(self, source: Node, non_blocking: bool) -> bool:
        """Copy with one kernel for each dtype, or return false if the blocks do not allow it."""
        block = self._packed
        if block is None or source._packed is None or block.has_objects or is_compiling():
            return False
        runs = block.runs([source._packed])
        for target, value in zip(runs[0], runs[1], strict=True) if runs else ():
            target.copy_(value, non_blocking)
        return runs is not None

    def _into(self, out: Self | None) -> Self:
        """Return this result, or ``out`` after copying it there. That takes the keys it lacks."""
        if out is None:
            return self
        check_container(out, "out")
        rows = whole(out._batch_size)
        if not (out._copy_blocks(self, False) or out._write_plainly(rows, self, False)):
            plan = partial(out._plan, rows, self)
            out._atomically(lambda: Plan(may_add=True, shares=True).run(plan))
        return out

    def _run_plan(self, fill: Callable[[Plan], None], may_add: bool, non_blocking: bool) -> None:
        self._atomically(lambda: Plan(may_add, non_blocking).run(fill))

    def _plan(self, index: Index, source: Any, plan: Plan) -> None:
        if isinstance(source, Writes):
            pairs = list(source._dense_entries().items())
            own, ndim = len(source._batch_size), len(index.size)
            if 0 < own < ndim:
                # This level has more batch dimensions, and torch would pair the last ones.
                pairs = [(k, with_ndim(v, ndim, own) if type(v) is Tensor else v) for k, v in pairs]
        else:
            outline = self._outline().items()
            pairs = [(key, source) for key, old in outline if _takes_raw_values(old)]
        for key, value in pairs:
            try:
                self._plan_entry(key, index, value, plan, aligned=value is not source)
            except Exception as error:
                blame(error, key)
                raise

    def _plan_entry(self, key: str, index: Index, value: Any, plan: Plan, aligned: bool) -> None:
        """Plan one entry. An ``aligned`` tensor starts with the batch size of the rows."""
        target = self._describe(key)
        if target is None:
            target = self._allocate(key, index, value, plan)
            if target is None:
                return
        if isinstance(target, Admission) and target._batch_size != self._batch_size:
            target._under(key, self._batch_size)
        if is_branch(target):
            if aligned and not is_branch(value):
                raise WriteError(f"Cannot write a leaf into the nested tensordict {key!r}.")
            target._plan(index.over(target._batch_size), value, plan)
            return
        if is_branch(value):
            raise WriteError(f"Cannot write a tensordict into the leaf {key!r}.")
        if isinstance(value, Node) and is_empty_list(target) and plan.may_add and not self._locked:
            # The rows so far had empty lists, which did not tell what their items would be.
            plan.added.append((self, key, target))
            target = empty_lists(target)._broadcast_rows(self._batch_size)
            self._put(key, target)
        if type(target) is not Tensor and is_non_tensor(class_of(target)):
            if aligned and isinstance(value, Tensor):
                value = _one_object_per_row(value, index.size)
            self._plan_objects(key, index, target, value, plan)
        elif isinstance(value, Node):
            raise WriteError(
                f"Cannot write Python objects into the tensor {key!r}. Replace it with set(), or "
                "allocate it as a NonTensorStack, whose rows take any value."
            )
        else:
            self._plan_tensor(key, index, target, value, plan, aligned)

    def _allocate(self, key: str, index: Index, value: Any, plan: Plan) -> Entry | None:
        """Add an entry, and return it unless it holds ``value`` already."""
        if not plan.may_add:
            error = missing_key_error(key, self._keys(), type(self).__name__)
            suggest_spelling(error, (key,), lambda path: self._look_at(path) is not None)
            error.add_note(f"{key} was not found in the dest tensordict. update() adds keys.")
            raise error
        self._check_unlocked()
        ndim = len(index.size)
        is_nested = isinstance(value, Tensor) and value.is_nested
        is_done = not index.items and (plan.shares or is_nested)
        if is_done:
            self._put(key, self._admit(key, value if plan.shares else value.clone(), BLOCKING))
        elif self._remote and type(value) is Tensor and not is_nested:
            shape = Size((*index.source, *value.shape[ndim:]))
            self._put_zeros(key, shape, value.dtype, self._device or value.device)
        elif self._is_tensorclass and index.items and is_non_tensor(value):
            # The field was ``None``, and stays so in the other rows.
            self._put(key, self._admit(key, containers.shared_object(None), BLOCKING))
        else:
            self._put(key, self._admit(key, blank_entry(value, ndim, index.source), BLOCKING))
        plan.added.append((self, key, None))
        return None if is_done else self._describe(key)

    def _plan_tensor(
        self, key: str, index: Index, target: Any, value: Any, plan: Plan, aligned: bool
    ) -> None:
        if not isinstance(value, Tensor):
            value = torch.tensor(value, dtype=target.dtype, device="cpu")
        if value.is_meta and not getattr(target, "is_meta", False):
            raise WriteError(f"Cannot copy out of meta tensor into {key!r}: it has no data.")
        if isinstance(target, UnbatchedTensor):
            index, aligned = whole(Size()), False
        elif not self._remote and target.is_nested:
            check_writable(target, value.requires_grad)
            plan.add(key, target, _nested_write(key, index, target, value, aligned), value)
            return
        if type(target) is not Tensor or type(value) is not Tensor:
            check_dtensor_write(target, value, index)
        shape = index.size_of(target.shape)
        if value.is_nested or value.shape != shape:
            value = _fit(key, value, shape, len(index.size) if aligned else None)
        if self._remote and not isinstance(target, UnbatchedTensor):
            value = value.to(target.dtype).expand(shape)
            self._check_at(key, index, value)
            plan.add(key, None, partial(self._put_at, key, index), value)
            return
        if target.layout is not value.layout or (index.items and value.layout is not torch.strided):
            raise WriteError(
                f"Cannot write into rows of the sparse tensor {key!r}, or between a sparse and a "
                "dense one. Replace it as a whole."
            )
        if index.advanced or (index.items and is_compiling()):
            check_writable(target, value.requires_grad, whole=False)
            # Unlike a copy into a view, a scatter converts neither the dtype nor the device.
            write = partial(put_rows, target, index.items_on(target.device))
            value = value.to(target.device, target.dtype)
            # A value that is the whole target is moved by the index, so it must be a copy.
            plan.add(key, target, write, value.clone() if same_window(target, value) else value)
            return
        check_writable(target, value.requires_grad, whole=not index.items)
        if index.items:
            target = target[index.items]
            check_writable(target, False)
        plan.add(key, target, lambda rows: target.copy_(rows, plan.non_blocking), value)

    def _plan_objects(self, key: str, index: Index, target: Any, value: Any, plan: Plan) -> None:
        column: Any = value if isinstance(value, Node) else containers.shared_object(value)
        shape = target._batch_size if isinstance(target, Node) else target.shape
        if len(shape) > len(index.source):
            column = _as_items(key, column, index.size, shape[len(index.source) :])
        if not self._remote:
            if target._parts_from_source(index, column) and self._has_expanded_leaf():
                raise WriteError(
                    f"Rows of an expanded view share their tensors, but would not share {key!r}. "
                    "Call contiguous() first."
                )
            write = target._checked_write(index, column)
            plan.add(key, None, lambda _: write(), None)
            return
        index = index.over(shape)
        rows = column._broadcast_rows(index.size)._copy()
        self._check_at(key, index, rows)
        plan.add(key, None, partial(self._put_at, key, index), rows)

    def _has_expanded_leaf(self) -> bool:
        dense = [one for one in self._leaves() if one.layout is torch.strided and not one.is_nested]
        return any(map(overlaps_itself, dense))


def _as_items(key: str, column: Any, size: Size, inner: Size) -> Any:
    """Fit rows to an entry whose lists are dimensions, or their items would be repeated."""
    if column._batch_size == size + inner:
        return column
    rows = column._broadcast_rows(size)._flat()
    if not any(isinstance(row, list) for row in rows):
        return column
    items = containers.object_column.from_list(rows)
    if items._batch_size[1:][: len(inner)] != inner:
        raise WriteError(
            f"The rows of {key!r} hold lists of shape {list(inner)}, and take no others. For lists "
            "of any length, store it as NonTensorStack(*rows)."
        )
    cells = items._broadcast_rows(Size((len(rows), *inner)))._flat()
    return containers.object_column._of(cells, size + inner)


def _one_object_per_row(value: Tensor, size: Size) -> Any:
    """Cut a tensor that goes into an entry of objects, or every row would get the whole batch."""
    if is_empty_list(value) and value.ndim > len(size):
        return empty_lists(value)
    if not size or isinstance(value, UnbatchedTensor):
        return value
    rows = value.flatten(0, len(size) - 1).unbind(0)
    return containers.object_column._of(list(rows), size)


def _takes_raw_values(entry: Entry) -> bool:
    kind = class_of(entry)
    return not is_non_tensor(kind) and not issubclass(kind, UnbatchedTensor)


def blank_entry(value: Any, ndim: int, size: Size) -> Entry:
    """Return an entry of zeros for the batch size ``size``, with rows like those of ``value``."""
    if isinstance(value, UnbatchedTensor):
        return for_batch(value.clone(), size)
    if isinstance(value, Tensor):
        if value.is_nested:
            raise WriteError("Cannot allocate a nested tensor by index: its lengths are unknown.")
        return value.new_zeros((*size, *value.shape[ndim:]))
    if value._stack_dim is not None and value._stack_dim >= ndim:
        # Its members may differ in keys and shapes, so each is allocated by its own rows.
        return value._modelled(None, ndim, size, None, empty_lazy=True)
    if value._is_objects and not value._is_shared_object:
        # A list becomes one object, so that other rows can hold longer and shorter ones.
        blank = containers.object_column._of([None] * size.numel(), size)
        return blank if size else containers.shared_object(None)
    size = Size((*size, *value._batch_size[ndim:]))
    return value._copy()._fitted(size) if value._is_objects else value._like({}, size, None, None)


def _fit(key: str, value: Tensor, shape: Size, ndim: int | None) -> Tensor:
    """Return ``value`` in a form that broadcasts to ``shape``, keeping ``ndim`` leading ones."""
    given = leaf_shape(value)
    if not value.is_nested:
        if ndim is not None and value.ndim >= ndim:
            value = with_ndim(value, len(shape), ndim)
        while value.ndim > len(shape) and value.shape[0] == 1:
            value = value[0]
        pairs = zip(reversed(value.shape), reversed(shape), strict=False)
        if value.ndim <= len(shape) and all(have in (1, want) for have, want in pairs):
            return value
    raise WriteError(
        f"Failed to update {key!r}: a value of shape {list(given)} does not fit {list(shape)}."
    )


def _nested_write(
    key: str, index: Index, target: Tensor, value: Tensor, aligned: bool
) -> Callable[[Any], object]:
    """Plan a write into a nested tensor, whose rows keep their lengths."""
    if index.ndim > 1:
        raise WriteError(f"Cannot write into the nested tensor {key!r} by several dimensions.")
    numbers = index.positions().reshape(-1).tolist() if index.ndim else range(target.size(0))
    if target.layout is torch.jagged:
        rows = jagged_rows(target, numbers)
    else:
        everything = target.unbind(0)
        rows = [everything[number] for number in numbers]
    has_rows = value.ndim == target.ndim or (aligned and value.ndim > 0)
    by_row = value.is_nested or (len(index.size) == 1 and has_rows)

    def cut(source: Tensor) -> Sequence[Tensor]:
        return source.unbind(0) if by_row else [source] * len(rows)

    values = cut(value)
    if len(values) != len(rows):
        raise WriteError(f"Failed to update {key!r}: {len(values)} rows do not fit {len(rows)}.")
    for row, new in zip(rows, values, strict=True):
        # A row of length one would otherwise be repeated to fill a longer one.
        if new.ndim and new.shape != row.shape:
            raise WriteError(
                f"Failed to update {key!r}: a row of shape {list(new.shape)} does not fit "
                f"{list(row.shape)}. Rows of a nested tensor keep their lengths."
            )
    if index.advanced and same_window(target, value):
        values = cut(value.clone())
    return lambda new: [
        row.copy_(part) for row, part in zip(rows, values if new is value else cut(new))
    ]
