"""The dtypes that can be stored, and the bytes of a tensor."""

from __future__ import annotations

import re
from collections.abc import Sequence

import torch
from torch import Tensor

from tensordict_consolidate.common.errors import KeyPath, UnstorableError, show_key

CPU = torch.device("cpu")
# Tensors that share memory start at multiples of this, as those of torch's allocator do.
ALIGNMENT = 64

# A quantized tensor keeps its scale outside its bytes, and torch cannot copy int1 to uint7.
DTYPES: dict[str, torch.dtype] = {
    str(dtype): dtype
    for dtype in vars(torch).values()
    if isinstance(dtype, torch.dtype) and not re.fullmatch(r"torch\.(q.*|u?int[1-7])", str(dtype))
}


def aligned(size: int) -> int:
    """Round a size up to the next place where a tensor may start."""
    return -(-size // ALIGNMENT) * ALIGNMENT


def check_storable(tensor: Tensor, path: KeyPath) -> None:
    """Refuse a tensor whose values are not a plain array of bytes.

    Raises:
        UnstorableError: If it is sparse, quantized or on the meta device.
    """
    if tensor.layout is not torch.strided:
        raise UnstorableError(f"Cannot store {show_key(path)}: its layout is {tensor.layout}.")
    if str(tensor.dtype) not in DTYPES:
        kind = "quantized, as " if tensor.is_quantized else ""
        raise UnstorableError(f"Cannot store {show_key(path)}: it is {kind}{tensor.dtype}.")
    if tensor.is_meta:
        raise UnstorableError(f"Cannot store {show_key(path)}: a meta tensor has no data.")


def is_wrapper(tensor: Tensor) -> bool:
    """Tell whether a tensor stands for others, as a ``DTensor`` does, and so may have no bytes."""
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


def as_bytes(tensor: Tensor) -> Tensor:
    """Return the row-major bytes of a tensor as a flat ``uint8`` tensor on the same device.

    This is a view wherever the tensor already lies in memory that way.
    """
    if not tensor.numel():
        return torch.empty(0, dtype=torch.uint8, device=tensor.device)
    plain = tensor.detach().as_subclass(Tensor).resolve_conj().resolve_neg().contiguous()
    # A dimension of size 1 may have any stride, which ``view(dtype)`` refuses.
    return plain.as_strided((plain.numel(),), (1,)).view(torch.uint8)


def byte_view(tensor: Tensor) -> memoryview:
    """Return the row-major bytes of a tensor, with no copy if it is contiguous on the CPU."""
    if type(tensor) is Tensor and tensor.numel() and tensor.is_contiguous():
        try:
            return tensor.numpy().data.cast("B")
        except (TypeError, RuntimeError, ValueError):  # NumPy cannot show it as it is.
            pass
    return as_bytes(tensor).cpu().numpy().data


def from_buffer(data: bytes | memoryview, dtype: torch.dtype, shape: Sequence[int]) -> Tensor:
    """Return a new tensor with a copy of ``data``, whose length the caller has checked."""
    tensor = torch.empty(tuple(shape), dtype=dtype, device="cpu")
    if tensor.numel():
        byte_view(tensor)[:] = data
    return tensor
