"""Leaves that are spread over processes. Nothing here imports torch's package for them."""

from __future__ import annotations

import sys
from collections.abc import Callable
from importlib import import_module
from typing import Any, cast

import torch
from torch import Tensor


def _package() -> Any:
    # Until somebody has imported it, no DTensor exists.
    return sys.modules.get("torch.distributed.tensor")


def is_dtensor(leaf: object) -> bool:
    """Tell whether a leaf is a ``DTensor``, which has a shape but no memory of its own."""
    return type(leaf) is not Tensor and isinstance(leaf, getattr(_package(), "DTensor", ()))


def local_part(leaf: Tensor) -> Tensor:
    """Return the shard that this process holds of a ``DTensor``, or any other leaf as it is."""
    if not is_dtensor(leaf):
        return leaf
    with torch.no_grad():
        return cast(Tensor, cast(Any, leaf).to_local())


def with_plain_tensors(fn: Callable[[Tensor], Tensor], leaf: Tensor) -> Tensor:
    """Return ``fn(leaf)`` for a ``DTensor``, where the tensors in ``fn`` are alike on all ranks."""
    with import_module("torch.distributed.tensor.experimental").implicit_replication():
        return fn(leaf)


def check_dtensor_write(target: Any, value: Tensor, index: Any) -> None:
    """Raise for a write to or from a ``DTensor`` that torch would refuse, or make into a copy."""
    if is_dtensor(target) != is_dtensor(value) and (value.ndim or is_dtensor(value)):
        raise RuntimeError(
            "Cannot write between a DTensor and a plain tensor. Convert one with "
            "distribute_tensor() or full_tensor()."
        )
    if is_dtensor(target) and index.items:
        sharded = {placement.dim for placement in target.placements if placement.is_shard()}
        if index.advanced or sharded.intersection(index.changed):
            raise RuntimeError(
                "Cannot write into rows of a DTensor by a tensor index, or along a sharded "
                "dimension. Write the whole entry."
            )


def spread_like(value: Tensor, target: Any) -> Tensor:
    """Return ``value`` in a form that ``target.copy_`` takes.

    Of a plain tensor, each process takes its own shard. A ``DTensor`` is gathered for a plain
    target, which all its processes have to ask for.
    """
    if is_dtensor(value) == is_dtensor(target):
        return value
    if is_dtensor(value):
        return cast(Tensor, cast(Any, value).full_tensor())
    spread = _package().distribute_tensor(
        value.detach(), target.device_mesh, target.placements, src_data_rank=None
    )
    return cast(Tensor, spread)
