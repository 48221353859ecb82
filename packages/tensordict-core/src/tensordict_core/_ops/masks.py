"""The choices that a mask over the rows makes."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Self

import torch
from torch import Tensor

from tensordict_core._arguments import check_tensor
from tensordict_core._errors import blame
from tensordict_core._jagged import where_nested
from tensordict_core._node.kernels import Node, is_branch
from tensordict_core._node.operands import shaper, with_ndim
from tensordict_core._node.protocol import ORDINARY
from tensordict_core._node.walks import counterparts
from tensordict_core._ops.elementwise import Kernel, Leading, compute_in_place, kernel
from tensordict_core._ops.pointwise import Pointwise
from tensordict_core._ops.update import Update
from tensordict_core._registry import containers
from tensordict_core._unbatched import UnbatchedTensor


def _fill_in_place(leaf: Tensor, mask: Tensor, value: Any) -> Tensor:
    if leaf.is_nested:  # torch has no in-place kernel for it.
        return leaf.copy_(leaf.masked_fill(mask, value))
    return leaf.masked_fill_(mask, value)


_MASKED_FILL, _MASKED_FILL_ = kernel("masked_fill"), Kernel(_fill_in_place)


class Masks(Pointwise, Update):
    """A mask covers the first batch dimensions."""

    def masked_fill(self, mask: Tensor, value: Any) -> Self:
        """Return a copy whose tensors hold ``value`` in the rows where ``mask`` is true.

        Args:
            mask: Booleans over the first batch dimensions.
            value: A number.

        Raises:
            RuntimeError: If the mask does not fit the batch size.
        """
        return self._computed(_MASKED_FILL, Leading(self._per_row(mask)), value)

    def masked_fill_(self, mask: Tensor, value: Any) -> Self:
        """Act as ``masked_fill``, with its arguments and errors, in place."""
        compute_in_place(self, _MASKED_FILL_, (Leading(self._per_row(mask)), value), {})
        return self

    def where(
        self,
        condition: Tensor,
        other: Any,
        *,
        out: Self | None = None,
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
            RuntimeError: If the condition does not fit the batch size.

        Examples:
            >>> import torch
            >>> from tensordict import TensorDict
            >>> td = TensorDict(x=torch.ones(2), batch_size=[2])
            >>> td.where(torch.tensor([True, False]), 0)["x"]
            tensor([1., 0.])
        """
        size = self._batch_size
        rows = self._per_row(condition)
        if not isinstance(other, Node) and isinstance(other, Mapping):
            other = self._as_source(other, size)
        if isinstance(other, Masks) and other._batch_size[: len(size)] != size:
            other = other._filling(size, self)
        result = self._chosen(rows, other, pad)
        if out is not None and update_batch_size:
            return out.update_atomic(result, update_batch_size=True)
        return result._into(out)

    def _per_row(self, mask: Tensor) -> Tensor:
        """Return a mask over the first batch dimensions with one dimension for each of them."""
        check_tensor(mask, "mask")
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

    def _chosen(self, rows: Tensor, other: Any, pad: float | None, in_stack: bool = False) -> Self:
        dim = self._stack_dim
        if dim is not None and not (isinstance(other, Tensor) and other.ndim):
            size = self._batch_size
            masks = with_ndim(rows, len(size), rows.ndim).unbind(dim)
            others = counterparts(self, other) if isinstance(other, Node) else {}
            parts = {
                at: member._chosen(masks[at % len(masks)], others.get(at, other), pad, True)
                for at, member in self._parts().items()
            }
            return self._rebuild(parts, self._device)
        if isinstance(other, Node):
            mine, theirs = _padded_level(self, other, pad), _padded_level(other, self, pad)
        else:
            mine, theirs = self._dense_entries(), {}
        entries, shaped, scalar = {}, shaper(rows), other
        if type(other) in (int, float) and abs(other) < 2**63:  # Or torch casts it for each leaf.
            scalar = torch.scalar_tensor(other, dtype=torch.float32, device="cpu")
        try:
            for key, value in mine.items():
                partner = theirs.get(key, other)
                if key in theirs and isinstance(value, Tensor) and isinstance(partner, Tensor):
                    if in_stack or self._batch_size:
                        value, partner = _by_row(value, partner, len(self._batch_size))
                elif in_stack and type(value) in ORDINARY and isinstance(other, Tensor):
                    # With the dimension of its stack, the leaf has its say on the dtype.
                    partner = other.to(torch.result_type(value[None], other))
                elif partner is other and type(value) in ORDINARY and value.dtype is torch.float32:
                    partner = scalar
                is_plain = type(value) in ORDINARY and type(partner) in ORDINARY
                if is_plain and value.is_cpu and rows.is_cpu and not value.is_nested:
                    entries[key] = torch.where(shaped(value.ndim), value, partner)
                else:
                    entries[key] = _choose(rows, value, partner, pad, in_stack)
        except Exception as error:
            blame(error, key, value, theirs.get(key))
            raise
        return self._like(entries, self._batch_size, self._device, self._names)


def _by_row(first: Tensor, second: Tensor, ndim: int) -> tuple[Tensor, Tensor]:
    """Give two leaves equally many dimensions, or torch would pair rows with features."""
    if first.ndim == second.ndim:
        return first, second
    if any(leaf.is_nested or isinstance(leaf, UnbatchedTensor) for leaf in (first, second)):
        return first, second
    return with_ndim(first, second.ndim, ndim), with_ndim(second, first.ndim, ndim)


def _choose(rows: Tensor, value: Any, other: Any, pad: float | None, in_stack: bool) -> Any:
    if isinstance(value, Masks):
        return value._chosen(rows, other, pad, in_stack)
    if isinstance(value, UnbatchedTensor):
        return value
    if value.dtype is torch.bool and not isinstance(other, Tensor):
        other = bool(other)
    if value.is_nested and rows.numel() == (rows.shape[0] if rows.ndim else 1):
        return where_nested(rows, value, other)
    return torch.where(with_ndim(rows, value.ndim, rows.ndim).to(value.device), value, other)


def _padded_level(node: Any, model: Any, pad: float | None) -> dict[str, Any]:
    """Return the entries of ``node``, with a stand-in for each that only ``model`` has."""
    entries: dict[str, Any] = node._dense_entries().copy()
    for key in [key for key in model._keys() if key not in entries]:
        value = model._get(key)
        if is_branch(value):
            entries[key] = value._select({}, False)
        elif isinstance(value, Node):
            entries[key] = containers.shared_object(None, batch_size=value._batch_size)
        elif pad is None:
            raise KeyError(f"Key {key} not found and no pad value provided to stand in for it.")
        else:
            entries[key] = torch.full_like(value, pad)
    return entries
