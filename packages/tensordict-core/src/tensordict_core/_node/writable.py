"""Says ahead of a write what torch would refuse only when it comes to that leaf."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import Size, Tensor

from tensordict_core._node.overlap import has_addresses, overlaps_itself
from tensordict_core._node.protocol import ORDINARY
from tensordict_core._stand_ins import any_stand_in, stand_ins, why_refused
from tensordict_core._torch_private import forbids_recorded_writes, is_compiling


class WriteError(RuntimeError, ValueError):
    """A value does not fit the entry that it should be written into."""


def any_replaced(first: Any, leaves: Iterable[Tensor]) -> bool:
    """Tell whether leaves map a file that was replaced, if the ``first`` storage is a mapping."""
    ask = getattr(first, "any_replaced", None)
    return ask is not None and ask(map(Tensor.untyped_storage, leaves))


def take_any_write(leaves: list[Tensor]) -> bool:
    """Tell quickly whether ordinary tensors pass ``check_writable``, gradients aside."""
    if stand_ins and any_stand_in(leaves):
        return False
    if leaves and any_replaced(leaves[0].untyped_storage(), leaves):
        return False
    if not torch.is_inference_mode_enabled() and any(map(Tensor.is_inference, leaves)):
        return False
    if all(map(Tensor.is_contiguous, leaves)) or all(map(all, map(Tensor.stride, leaves))):
        return True
    return not any(map(overlaps_itself, leaves))


def check_writable(leaf: Tensor, needs_grad: bool, whole: bool = True) -> None:
    """Raise unless ``leaf`` can be changed in place.

    Args:
        leaf: The target.
        needs_grad: Whether what is written requires gradients.
        whole: Whether all of its elements are written by one kernel.
    """
    if not is_compiling() and stand_ins and (reason := why_refused(leaf)):
        raise WriteError(reason)
    if not has_addresses():
        return
    if leaf.is_inference() and not torch.is_inference_mode_enabled():
        raise WriteError(
            "Inplace update to inference tensor outside InferenceMode is not allowed. Write in "
            "inference mode, or into a clone()."
        )
    is_dense = leaf.layout is torch.strided and not leaf.is_nested
    if is_dense and type(leaf) in ORDINARY:
        getattr(leaf.untyped_storage(), "check_current", bool)()
    if whole and is_dense and not leaf.is_contiguous() and overlaps_itself(leaf):
        raise WriteError(
            "Cannot write into an expanded tensor, where more than one element refers to a single "
            "memory location. Call contiguous() first."
        )
    is_recorded = torch.is_grad_enabled() and (needs_grad or leaf.requires_grad)
    if is_recorded and forbids_recorded_writes(leaf):
        raise WriteError(
            "Autograd allows no in-place operation on a leaf Variable that requires grad, on a "
            "view of one, or on a view that came from unbind(), split() or no_grad mode. Write "
            "under torch.no_grad(), or into a clone()."
        )


def check_broadcasts(shape: Size, target: Size) -> None:
    """Raise unless an operand of that shape leaves the shape of its target as it is."""
    pairs = zip(reversed(shape), reversed(target), strict=False)
    if shape != target and (len(shape) > len(target) or any(n not in (1, m) for n, m in pairs)):
        raise WriteError(
            f"The size of an operand, {list(shape)}, must match the size of its target, "
            f"{list(target)}, or broadcast to it."
        )
