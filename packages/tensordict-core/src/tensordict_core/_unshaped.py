"""Stacks of the parameters of lazy modules, which have no shape before the first call.

Inside vmap such a stack shows as one uninitialized row. When the module that holds the row is first
called, it initializes every row in turn, and then goes on with the mapped stack.
"""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from tensordict_core._torch_private import (
    UninitializedTensorMixin,
    add_batch_dim,
    module_tables,
    outside_transforms,
)


class Unshaped(UninitializedTensorMixin):  # type: ignore[misc]
    """Stands for ``count`` uninitialized tensors. It takes the shape of one, and stacks it."""

    count: int

    def materialize(self, shape: Any, device: Any = None, dtype: Any = None) -> None:
        """Become a tensor of ``count`` rows of that shape, whose values are not set."""
        sizes = (shape,) if isinstance(shape, int) else shape
        count = self.count
        del self.count
        UninitializedTensorMixin.materialize(self, (count, *sizes), device, dtype)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _unshaped_like, (self._row(), self.count)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return memo.setdefault(id(self), _unshaped_like(self._row(), self.count))

    def mapped_row(self, level: int) -> Tensor:
        """Return what stands for this stack inside the vmap at ``level``."""
        with outside_transforms():
            row: Any = self._row()
        row.row_of = (self, level)
        result: Tensor = row
        return result

    def _row(self: Any) -> Any:
        options: dict[str, Any] = {"device": self.data.device, "dtype": self.data.dtype}
        if isinstance(self, nn.Parameter):
            return nn.UninitializedParameter(**options, requires_grad=self.requires_grad)
        return nn.UninitializedBuffer(**options)


class UnshapedParameter(Unshaped, nn.UninitializedParameter):
    """A stack of uninitialized parameters."""


class UnshapedBuffer(Unshaped, nn.UninitializedBuffer):
    """A stack of uninitialized buffers."""


def initialize_rows(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Give their values to the stacks whose rows a lazy module holds. It is a forward pre-hook."""
    rows: list[tuple[Any, ...]] = [
        (table, key, *value.row_of)
        for table in module_tables(module)[:2]
        for key, value in table.items()
        if isinstance(value, UninitializedTensorMixin) and "row_of" in vars(value)
    ]
    if not rows:
        return
    with outside_transforms(), torch.no_grad():
        blanks = [stack._row() for _, _, stack, _ in rows if isinstance(stack, Unshaped)]
        for at in range(rows[0][2].count if blanks else 0):
            for (table, key, _, _), blank in zip(rows, blanks, strict=True):
                table[key] = copy.deepcopy(blank)
            module.initialize_parameters(*args, **kwargs)
            for table, key, stack, _ in rows:
                if at == 0:
                    stack.materialize(table[key].shape)
                stack[at] = table[key]
    for table, key, stack, level in rows:
        table[key] = add_batch_dim(stack, 0, level)


def stack_unshaped(values: Sequence[Tensor]) -> Tensor:
    """Return what stands for the stack of uninitialized tensors."""
    if not all(isinstance(value, UninitializedTensorMixin) for value in values):
        raise RuntimeError(
            "Only some of the lazy modules are initialized. Call each of them once, or none."
        )
    return _unshaped_like(values[0], len(values))


def _unshaped_like(row: Tensor, count: int) -> Tensor:
    kind: Any = UnshapedParameter if isinstance(row, nn.Parameter) else UnshapedBuffer
    stack = kind(requires_grad=row.requires_grad, device=row.data.device, dtype=row.data.dtype)
    stack.count = count
    result: Tensor = stack
    return result
