"""Writes into leaves that exist. A write is planned and checked whole before any of it is done."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Size, Tensor

from tensordict_core._errors import blame
from tensordict_core._index import Index
from tensordict_core._jagged import leaf_shape
from tensordict_core._kinds import class_of, is_non_tensor
from tensordict_core._node.kernels import Node, is_branch
from tensordict_core._node.operands import with_ndim
from tensordict_core._node.pairs import may_overlap
from tensordict_core._node.protocol import Entry
from tensordict_core._ops.admission import Admission
from tensordict_core._registry import containers
from tensordict_core._transfer import BLOCKING
from tensordict_core._unbatched import UnbatchedTensor, for_batch
from tensordict_keys import missing_key_error


class WriteError(RuntimeError, ValueError):
    """A value does not fit the entry that it should be copied into."""


class Plan:
    """The steps of one write.

    Attributes:
        may_add: Whether a missing key is allocated. If not, it is an error.
        steps: What remains to do, each with the key and the target to name if it fails.
        added: The entries allocated so far, which a refusal takes out again.
    """

    __slots__ = ("added", "may_add", "non_blocking", "steps")

    def __init__(self, may_add: bool, non_blocking: bool = False) -> None:
        self.may_add = may_add
        self.non_blocking = non_blocking
        self.steps: list[tuple[Callable[[], object], str, Entry]] = []
        self.added: list[tuple[Node, str]] = []

    def run(self, fill: Callable[[Plan], None]) -> None:
        """Let ``fill`` add the steps, then do them."""
        try:
            fill(self)
        except BaseException:
            for node, key in reversed(self.added):
                node._drop(key)
            raise
        for step, key, target in self.steps:
            try:
                step()
            except Exception as error:
                blame(error, key, target)
                raise


class Writes(Admission):
    """Plans the writing of rows, for every way of writing in place."""

    def _write(self, index: Index, value: Any, may_add: bool, non_blocking: bool = False) -> None:
        """Write a container, or one tensor or number for all leaves, into some rows."""
        if index.advanced:
            index.check_bounds()
        self._run_plan(lambda plan: self._plan(index, value, plan), may_add, non_blocking)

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
        if isinstance(target, Admission) and target._batch_size != self._batch_size:
            target._under(key, self._batch_size)
        if is_branch(target):
            if aligned and not is_branch(value):
                raise WriteError(f"Cannot write a leaf into the nested tensordict {key!r}.")
            target._plan(index.over(target._batch_size), value, plan)
            return
        if is_branch(value):
            raise WriteError(f"Cannot write a tensordict into the leaf {key!r}.")
        if type(target) is not Tensor and is_non_tensor(class_of(target)):
            if aligned and isinstance(value, Tensor):
                value = _one_object_per_row(value, index.size)
            step = self._objects_step(key, index, target, value)
        elif isinstance(value, Node):
            raise WriteError(f"Cannot write Python objects into the tensor {key!r}.")
        else:
            step = self._tensor_step(key, index, target, value, plan, aligned)
        plan.steps.append((step, key, target))

    def _allocate(self, key: str, index: Index, value: Any, plan: Plan) -> Entry:
        if not plan.may_add:
            raise missing_key_error(key, self._keys(), type(self).__name__)
        self._check_unlocked()
        ndim = len(index.size)
        if self._remote and type(value) is Tensor and not value.is_nested:
            shape = Size((*index.source, *value.shape[ndim:]))
            self._put_zeros(key, shape, value.dtype, self._device or value.device)
        else:
            self._put(key, self._admit(key, blank_entry(value, ndim, index.source), BLOCKING))
        plan.added.append((self, key))
        return self._describe(key)

    def _tensor_step(
        self, key: str, index: Index, target: Any, value: Any, plan: Plan, aligned: bool
    ) -> Callable[[], object]:
        if not isinstance(value, Tensor):
            value = torch.tensor(value, dtype=target.dtype, device="cpu")
        if isinstance(target, UnbatchedTensor):
            return partial(target.copy_, _fit(key, value, target.shape, None), plan.non_blocking)
        if not self._remote and target.is_nested:
            return _nested_step(key, index, target, value)
        shape = index.size_of(target.shape)
        if value.is_nested or value.shape != shape:
            value = _fit(key, value, shape, len(index.size) if aligned else None)
        if self._remote:
            return partial(self._put_at, key, index, value.to(target.dtype).expand(shape))
        if not index.items:
            return partial(target.copy_, value, plan.non_blocking)
        if target.layout is not torch.strided:
            raise WriteError(
                f"Cannot write into rows of the sparse tensor {key!r}. Replace it as a whole."
            )
        if may_overlap(target, value):
            value = value.clone()
        if index.advanced:
            # Unlike a copy into a view, a scatter converts neither the dtype nor the device.
            value = value.to(target.device, target.dtype)
        elif plan.non_blocking:
            return partial(target[index.items].copy_, value, True)
        return partial(target.__setitem__, index.items_on(target.device), value)

    def _objects_step(
        self, key: str, index: Index, target: Any, value: Any
    ) -> Callable[[], object]:
        column: Any = value if isinstance(value, Node) else containers.shared_object(value)
        index = index.over(target._batch_size if isinstance(target, Node) else target.shape)
        column = column._broadcast_rows(index.size)._copy()
        if self._remote:
            return partial(self._put_at, key, index, column)
        target._check_write(index, column)
        # Looked up late, since an earlier step may turn a shared object into a stack.
        return lambda: target._written(index, column)


def _one_object_per_row(value: Tensor, size: Size) -> Any:
    """Cut a tensor that goes into an entry of objects, or every row would get the whole batch."""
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
    size = Size((*size, *value._batch_size[ndim:]))
    if value._is_shared_object:
        return value._copy()._fitted(size)
    if value._is_objects:
        return containers.object_column._of([None] * size.numel(), size)
    return value._like({}, size, None, None)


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


def _nested_step(key: str, index: Index, target: Tensor, value: Tensor) -> Callable[[], object]:
    """Plan a write into a nested tensor, whose rows keep their lengths."""
    if index.ndim > 1:
        raise WriteError(f"Cannot write into the nested tensor {key!r} by several dimensions.")
    everything = target.unbind(0)
    numbers = index.positions().reshape(-1).tolist() if index.ndim else range(len(everything))
    rows = [everything[number] for number in numbers]
    by_row = value.is_nested or (len(index.size) == 1 and value.ndim == target.ndim)
    values = value.unbind(0) if by_row else [value] * len(rows)
    if len(values) != len(rows):
        raise WriteError(f"Failed to update {key!r}: {len(values)} rows do not fit {len(rows)}.")
    for row, new in zip(rows, values, strict=True):
        # A row of length one would otherwise be repeated to fill a longer one.
        if new.ndim and new.shape != row.shape:
            raise WriteError(
                f"Failed to update {key!r}: a row of shape {list(new.shape)} does not fit "
                f"{list(row.shape)}. Rows of a nested tensor keep their lengths."
            )
    return lambda: [row.copy_(new) for row, new in zip(rows, values, strict=True)]
