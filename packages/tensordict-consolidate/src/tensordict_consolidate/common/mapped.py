"""Finds the files that other libraries have mapped under some tensors.

safetensors, NumPy and ``torch.load`` map files and do not say which. Writing into such a file
would change a tensor that is still to be read.
"""

from __future__ import annotations

import bisect
from collections.abc import Iterable
from typing import TypeGuard

import torch
from torch import Tensor

_MAPPINGS = "/proc/self/maps"


def inodes_under(tensors: Iterable[object]) -> set[int] | None:
    """Return the inodes of the files that hold the tensors, or ``None`` if there is no telling."""
    addresses = sorted(tensor.data_ptr() for tensor in tensors if _may_be_mapped(tensor))
    if not addresses:
        return set()
    try:
        with open(_MAPPINGS, "rb") as file:
            lines = file.readlines()
    except OSError:
        return None
    inodes = set()
    for line in lines:
        span, _, _, _, inode, *_ = line.split(None, 5)
        if inode != b"0":
            start, stop = span.split(b"-")
            at = bisect.bisect_left(addresses, int(start, 16))
            if at < len(addresses) and addresses[at] < int(stop, 16):
                inodes.add(int(inode))
    return inodes


def _may_be_mapped(tensor: object) -> TypeGuard[Tensor]:
    """Torch can resize only memory that it has allocated."""
    return (
        isinstance(tensor, Tensor)
        and tensor.is_cpu
        and tensor.layout is torch.strided
        and not tensor.untyped_storage().resizable()
    )
