"""Copies tensors into a block."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias, TypeVar

import torch
from torch import Tensor

from tensordict_consolidate.block.capture import Members
from tensordict_consolidate.block.description import Description, Slab
from tensordict_consolidate.block.memory import allocate
from tensordict_consolidate.block.views import leaf_views, slab_view, typed
from tensordict_consolidate.common.future import run_jobs
from tensordict_core.backend import no_subclass_dispatch

T = TypeVar("T")
# A function that copies, its target and its source.
Copy: TypeAlias = tuple[Callable[..., object], Tensor, object]

# Small tensors are gathered this many bytes at a time: one call then serves many of them.
_GATHER_BYTES = 256 << 10
_FEWEST_TO_GATHER = 8


def rows_per_gather(slab: Slab) -> int:
    """Return how many tensors of a slab to gather at once. With 1, each goes on its own."""
    rows = min(slab.rows, _GATHER_BYTES // max(slab.step, 1))
    return rows if rows >= _FEWEST_TO_GATHER else 1


def gather(target: Tensor, sources: Sequence[Tensor], non_blocking: bool = False) -> None:
    """Copy tensors into the rows of ``target``."""
    try:
        stacked = torch.stack(tuple(sources))
    except RuntimeError:  # They are on several devices, or of a dtype that has only ``copy_``.
        for row, source in zip(target.unbind(0), sources, strict=True):
            row.copy_(source.resolve_conj().resolve_neg(), non_blocking)
    else:
        target.copy_(stacked, non_blocking)


@contextlib.contextmanager
def copying(inference: bool) -> Iterator[None]:
    """Set the modes in which to copy raw values. Each thread has modes of its own."""
    with torch.inference_mode(inference), torch.no_grad(), no_subclass_dispatch():
        yield


def split_evenly(items: Sequence[T], sizes: Sequence[int], parts: int) -> list[list[T]]:
    """Cut a sequence into at most ``parts`` runs of about the same total size."""
    runs: list[list[T]] = [[] for _ in range(parts)]
    total, done = sum(sizes) + 1, 0
    for item, size in zip(items, sizes, strict=True):
        runs[(done + size // 2) * parts // total].append(item)
        done += size
    return [run for run in runs if run]


def new_block(
    description: Description,
    members: Members,
    device: torch.device,
    *,
    shared: bool = False,
    pinned: bool = False,
    num_threads: int = 0,
    non_blocking: bool = False,
) -> tuple[Tensor, Members]:
    """Return a block that holds a copy of ``members``, and the views of those copies."""
    block = allocate(description.nbytes, device, shared=shared, pinned=pinned)
    views = leaf_views(block, description.slabs)
    if block.is_meta:
        return block, views
    threads = max(num_threads, 1)
    copies = list(_copies(block, description.slabs, members, views, threads))

    def run(share: list[Copy]) -> None:
        with copying(block.is_inference()):
            for copy, target, source in share:
                copy(target, source, non_blocking)

    if threads == 1:
        run(copies)
        return block, views
    shares = split_evenly(copies, [target.nbytes for _, target, _ in copies], threads)
    # Other threads queue their work on the default stream, which need not be the caller's.
    devices = {block.device, *(tensor.device for tensors in members for tensor in tensors)}
    wait_for(devices)
    run_jobs([functools.partial(run, share) for share in shares], threads)
    wait_for(devices)
    return block, views


def wait_for(devices: set[torch.device]) -> None:
    """Wait until the accelerators among ``devices`` have done all their work."""
    for device in devices:
        if device.type not in ("cpu", "meta"):
            torch.accelerator.synchronize(device)


def _copies(
    block: Tensor, slabs: Sequence[Slab], members: Members, views: Members, threads: int
) -> Iterator[Copy]:
    share = max(len(block) // threads, _GATHER_BYTES)
    for slab, sources, targets in zip(slabs, members, views, strict=True):
        rows = rows_per_gather(slab) if slab.rows > 1 else 1
        if rows > 1:
            whole = slab_view(typed(block, slab.dtype), slab)
            for at in range(0, slab.rows, rows):
                yield gather, whole[at : at + rows], sources[at : at + rows]
            continue
        for target, source in zip(targets, sources, strict=True):
            if not (source.is_cpu and block.is_cpu):
                # Between devices, torch can lose the pending sign of a strided view.
                source = source.resolve_conj().resolve_neg()
            if threads > 1 and target.nbytes > share:
                dim = slab.shape.index(max(slab.shape))
                pieces = zip(target.chunk(threads, dim), source.chunk(threads, dim), strict=True)
                yield from ((Tensor.copy_, *piece) for piece in pieces)
            else:
                yield Tensor.copy_, target, source
