"""What has to be known of a tensor before it becomes the weight of a module."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import Parameter

from tensordict_core._dtensor import is_dtensor, local_part
from tensordict_core._node.overlap import has_addresses, overlaps_itself
from tensordict_core._torch_private import UninitializedTensorMixin, in_transform


def same_memory(first: Tensor, second: Tensor) -> bool:
    """Tell whether two tensors show the same elements. ``False`` if that cannot be known."""
    if first is second:
        return True
    if is_dtensor(first) and is_dtensor(second):
        first, second = local_part(first), local_part(second)
    plain = type(first) in (Tensor, Parameter) and type(second) in (Tensor, Parameter)
    comparable = plain and first.device == second.device and not (first.is_meta or in_transform())
    return comparable and _is_dense(first) and _is_dense(second) and first.is_set_to(second)


def same_values(first: Tensor, second: Tensor) -> bool:
    """Tell whether either tensor can stand for the other. A NaN equals a NaN."""
    if isinstance(first, UninitializedTensorMixin) or isinstance(second, UninitializedTensorMixin):
        return type(first) is type(second)
    if (first.shape, first.dtype, first.is_meta) != (second.shape, second.dtype, second.is_meta):
        return False
    # The processes of a DTensor have to agree on whether to compare, and on the outcome.
    if first is second or first.is_meta or (not is_dtensor(first) and same_memory(first, second)):
        return True
    first, second = first.detach(), second.detach().to(first.device)
    if first.is_sparse:
        first, second = first.to_dense(), second.to_dense()
    return torch.equal(first, second) or torch.equal(
        first != second, first.isnan() & second.isnan()
    )


def goes_in_as_it_is(new: Tensor, old: Parameter) -> bool:
    """Tell quickly whether a leaf needs neither a copy nor a wrapper to replace a parameter."""
    kind = type(new)
    if kind is Parameter:
        fits = new.requires_grad == old.requires_grad
    else:
        fits = kind is Tensor and new.requires_grad
    return fits and not _writes_through(new)


def _writes_through(leaf: Tensor) -> bool:
    return leaf.layout is torch.strided and getattr(leaf.untyped_storage(), "writes_through", False)


def off_file(leaf: Tensor) -> Tensor:
    """Return ``leaf``, or a copy if a write to it would change a file. Gradients reach ``leaf``."""
    if isinstance(leaf, UninitializedTensorMixin):
        return leaf  # type: ignore[no-any-return]
    if getattr(leaf, "_is_memmap", False):
        leaf = leaf.as_subclass(Tensor)
    if _writes_through(leaf.values() if leaf.layout is torch.jagged else leaf):
        with torch.enable_grad():
            return torch.clone(leaf)
    return leaf


def storage_of(leaf: Tensor) -> int | None:
    """Return the address of the memory that a tensor lies in, if it has one."""
    leaf = local_part(leaf)
    return leaf.untyped_storage().data_ptr() if _is_dense(leaf) and not in_transform() else None


def obstacle_to_copy(old: object, new: Tensor) -> str | None:
    """Say what ``old`` is, if ``old.copy_(new)`` would fail or would store nothing."""
    if not isinstance(old, Tensor) or isinstance(old, UninitializedTensorMixin):
        return repr(old)
    if old.shape != new.shape:
        return f"the shape {list(old.shape)}"
    if old.is_meta != new.is_meta:
        return f"a tensor on {old.device}, while this one is on {new.device}"
    if old.layout is not new.layout:
        return f"the layout {old.layout}"
    if _is_dense(old) and overlaps_itself(old):
        return "an expanded tensor"
    if has_addresses() and old.is_inference() and not torch.is_inference_mode_enabled():
        return "an inference tensor"
    return None


def _is_dense(leaf: Tensor) -> bool:
    return leaf.layout is torch.strided and not leaf.is_nested
