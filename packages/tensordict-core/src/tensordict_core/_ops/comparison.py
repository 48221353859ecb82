"""Comparisons, and the choices that a mask makes."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from tensordict_core._elementwise import Kernel, Leading, compute, compute_in_place, kernel
from tensordict_core._errors import blame
from tensordict_core._kinds import class_of, is_non_tensor
from tensordict_core._node.kernels import Node, is_branch
from tensordict_core._node.operands import counterparts, with_ndim
from tensordict_core._ops.pointwise import Pointwise
from tensordict_core._ops.selection import Selection
from tensordict_core._registry import containers
from tensordict_core._unbatched import UnbatchedTensor

_COMPARABLE = (Node, Mapping, Tensor, np.ndarray, np.number, bool, int, float, complex)
_MASKED_FILL, _MASKED_FILL_ = kernel("masked_fill"), kernel("masked_fill_", fusable=False)


class Comparison(Pointwise):
    """A comparison gives a tree of boolean tensors, for ``all`` or ``any`` to reduce."""

    def __eq__(self, other: object) -> Any:
        return self._compared(operator.eq, other) if isinstance(other, _COMPARABLE) else False

    def __ne__(self, other: object) -> Any:
        return self._compared(operator.ne, other) if isinstance(other, _COMPARABLE) else True

    def __lt__(self, other: Any) -> Self:
        return self._compared(operator.lt, other)

    def __le__(self, other: Any) -> Self:
        return self._compared(operator.le, other)

    def __gt__(self, other: Any) -> Self:
        return self._compared(operator.gt, other)

    def __ge__(self, other: Any) -> Self:
        return self._compared(operator.ge, other)

    # As with a tensor, ``==`` is element-wise and the hash is the identity.
    __hash__ = object.__hash__

    def _compared(self, test: Callable[[Any, Any], Any], other: Any) -> Self:
        if isinstance(other, Mapping) and not isinstance(other, Node):
            other = self._as_source(other, self._batch_size)
        if test not in (operator.eq, operator.ne):
            return self._computed(Kernel(test), other)
        result: Self = compute(Selection.filter_non_tensor_data(self), Kernel(test), (other,), {})
        if is_branch(other):
            size = result._batch_size
            mine = self if self._batch_size == size else self._expanded(size, spreads=False)
            theirs = other if other._batch_size == size or not size else other._filling(size, self)
            _compare_objects(mine, theirs, result, test is operator.eq)
        return result

    def masked_fill(self, mask: Tensor, value: Any) -> Self:
        """Return a copy whose tensors hold ``value`` in the rows where ``mask`` is true.

        Args:
            mask: Booleans over the first batch dimensions.
            value: A number.
        """
        return self._computed(_MASKED_FILL, Leading(self._per_row(mask)), value)

    def masked_fill_(self, mask: Tensor, value: Any) -> Self:
        """Act as ``masked_fill``, in place."""
        compute_in_place(self, _MASKED_FILL_, (Leading(self._per_row(mask)), value), {})
        return self

    def where(
        self,
        condition: Tensor,
        other: Any,
        *,
        out: Any = None,
        pad: float | None = None,
        update_batch_size: bool = False,
    ) -> Self:
        """Return the rows of this container where ``condition`` is true, and ``other`` elsewhere.

        Args:
            condition: Booleans over the first batch dimensions.
            other: A tensordict, whose per-row objects are chosen too; or a number or a tensor, as
                ``torch.where`` takes it for each leaf.
            out: A container to write the result into.
            pad: What stands in for a tensor that only one of the two tensordicts has.
            update_batch_size: Passed to ``out.update``.

        Raises:
            KeyError: If only one tensordict has a tensor under some key, and there is no ``pad``.

        Examples:
            >>> import torch
            >>> from tensordict import TensorDict
            >>> td = TensorDict(x=torch.ones(2), batch_size=[2])
            >>> td.where(torch.tensor([True, False]), 0)["x"]
            tensor([1., 0.])
        """
        size = self._batch_size
        rows = self._per_row(condition)
        if isinstance(other, Mapping) and not isinstance(other, Node):
            other = self._as_source(other, size)
        if isinstance(other, Node) and other._batch_size[: len(size)] != size:
            other = other._filling(size, self)  # type: ignore[attr-defined]
        result = self._chosen(rows, other, pad)
        if out is None:
            return result
        out.update(result, inplace=not update_batch_size, update_batch_size=update_batch_size)
        return out  # type: ignore[no-any-return]

    def _per_row(self, mask: Tensor) -> Tensor:
        """Return a mask over the first batch dimensions with one dimension for each of them."""
        size = self._batch_size
        while mask.ndim > len(size) > 0 and mask.shape[-1] == 1:
            mask = mask.squeeze(-1)
        if size and (
            mask.ndim > len(size)
            or any(m not in (1, n) for m, n in zip(mask.shape, size, strict=False))
        ):
            raise RuntimeError(
                f"A mask of shape {list(mask.shape)} does not fit the batch size {list(size)}."
            )
        return with_ndim(mask, len(size), mask.ndim) if mask.ndim else mask

    def _chosen(self, rows: Tensor, other: Any, pad: float | None) -> Self:
        dim = self._stack_dim
        if dim is not None and not (isinstance(other, Tensor) and other.ndim):
            size = self._batch_size
            masks = with_ndim(rows, len(size), rows.ndim).unbind(dim)
            others = counterparts(self, other) if isinstance(other, Node) else {}
            parts = {
                at: member._chosen(masks[at % len(masks)], others.get(at, other), pad)
                for at, member in self._parts().items()
            }
            return self._rebuild(parts, self._device)
        if isinstance(other, Node):
            mine, theirs = _padded_level(self, other, pad), _padded_level(other, self, pad)
        else:
            mine, theirs = self._entries(), {}
        entries = {}
        for key, value in mine.items():
            try:
                entries[key] = _choose(rows, value, theirs.get(key, other), pad)
            except Exception as error:
                blame(error, key, value, theirs.get(key))
                raise
        return self._like(entries, self._batch_size, self._device, self._names)


def _choose(rows: Tensor, value: Any, other: Any, pad: float | None) -> Any:
    if isinstance(value, Node):
        return value._chosen(rows, other, pad)  # type: ignore[attr-defined]
    if isinstance(value, UnbatchedTensor):
        return value
    if value.dtype is torch.bool and not isinstance(other, Tensor):
        other = bool(other)
    return torch.where(with_ndim(rows, value.ndim, rows.ndim).to(value.device), value, other)


def _padded_level(node: Any, model: Any, pad: float | None) -> dict[str, Any]:
    """Return the entries of ``node``, with a stand-in for each that only ``model`` has."""
    entries = dict(node._entries())
    for key, value in model._entries().items():
        if key in entries:
            continue
        if is_branch(value):
            entries[key] = value._select({}, False)
        elif isinstance(value, Node):
            entries[key] = containers.shared_object(None, batch_size=value._batch_size)
        elif pad is None:
            raise KeyError(f"Only one of the two tensordicts has {key!r}. Pass pad to fill it in.")
        else:
            entries[key] = torch.full_like(value, pad)
    return entries


def _compare_objects(mine: Any, theirs: Any, result: Any, equal: bool) -> None:
    """Add to ``result`` whether each row of each non-tensor entry is the same on both sides."""
    if mine._stack_dim is not None:
        others = counterparts(mine, theirs)
        for at, member in mine._parts().items():
            _compare_objects(member, others[at], result._members()[at], equal)
        return
    outline, their_outline = mine._outline(), theirs._outline()
    for key in {**outline, **their_outline}:
        value, other = outline.get(key), their_outline.get(key)
        if is_branch(value) and is_branch(other):
            _compare_objects(value, other, result._get(key), equal)
        elif any(is_non_tensor(class_of(entry)) for entry in (value, other)):
            if value is None or other is None:
                raise KeyError(f"keys in tensordicts mismatch: only one of them has {key!r}")
            same = mine._get(key)._equal_rows(theirs._get(key))
            result._unwrapped()._put(key, (same if equal else ~same).to(mine._device or "cpu"))
