"""Stacks of the parameters of lazy modules, which have no shape before the first call."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn
from torch.nn.parameter import UninitializedTensorMixin


class Unshaped(UninitializedTensorMixin):
    """Stands for ``count`` uninitialized tensors. It takes the shape of one, and stacks it."""

    count: int

    def materialize(self, shape: Any, device: Any = None, dtype: Any = None) -> None:
        """Become a tensor of ``count`` rows of that shape, whose values are not set."""
        sizes = (shape,) if isinstance(shape, int) else shape
        count = vars(self).pop("count")
        UninitializedTensorMixin.materialize(self, (count, *sizes), device, dtype)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _unshaped_like, (self._row(), self.count)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return memo.setdefault(id(self), _unshaped_like(self._row(), self.count))

    def _row(self: Any) -> Any:
        options = {"device": self.data.device, "dtype": self.data.dtype}
        if isinstance(self, nn.Parameter):
            return nn.UninitializedParameter(self.requires_grad, **options)
        return nn.UninitializedBuffer(**options)


class UnshapedParameter(Unshaped, nn.UninitializedParameter):
    """A stack of uninitialized parameters."""


class UnshapedBuffer(Unshaped, nn.UninitializedBuffer):
    """A stack of uninitialized buffers."""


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
