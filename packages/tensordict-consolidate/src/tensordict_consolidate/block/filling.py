"""Copies tensors into a block."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias, TypeVar

import torch
from torch import Tensor

from tensordict_consolidate.block.capture import Leaves
from tensordict_consolidate.block.layout import Layout, Slab
from tensordict_consolidate.block.memory import allocate
from tensordict_consolidate.block.views import Views
from tensordict_consolidate.common.future import run_jobs, wait_for_devices
from tensordict_core.backend import no_subclass_dispatch

T = TypeVar("T")
# A function that copies, its target and its source.
Copy: TypeAlias = tuple[Callable[..., object], Tensor, object]

# Small tensors are gathered this many bytes at a time: one call then serves many of them.
_GATHER_BYTES = 256 << 10
_FEWEST_TO_GATHER = 8


def pieces_of(slab: Slab) -> list[Slab]:
    """Cut a slab into those that are copied at once: many small tensors, or one that is not."""
    dtype, shape, rows, start, first, size, step = slab
    if rows == 1:
        return [slab]
    count = _GATHER_BYTES // max(step, 1)
    count = count if min(count, rows) >= _FEWEST_TO_GATHER else 1
    return [
        Slab(dtype, shape, min(count, rows - row), start + row * step, first + row, size, step)
        for row in range(0, rows, count)
    ]


def gather(target: Tensor, sources: Sequence[Tensor], non_blocking: bool = False) -> None:
    """Copy tensors into the rows of ``target``."""
    try:
        if target.is_contiguous() and sources[0].device == target.device:
            torch.stack(tuple(sources), out=target)
        else:
            target.copy_(torch.stack(tuple(sources)), non_blocking)
    except RuntimeError:  # They are on several devices, or of a dtype that has only ``copy_``.
        for row, source in zip(target.unbind(0), sources, strict=True):
            row.copy_(source.resolve_conj().resolve_neg(), non_blocking)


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
    layout: Layout,
    leaves: Leaves,
    device: torch.device,
    *,
    shared: bool = False,
    pinned: bool = False,
    num_threads: int = 0,
    non_blocking: bool = False,
) -> Tensor:
    """Return a block that holds a copy of ``leaves``."""
    block = allocate(layout.nbytes, device, shared=shared, pinned=pinned)
    if block.is_meta:
        return block
    threads = max(num_threads, 1)
    copies = list(_copies(Views(block), layout, leaves, threads))

    def run(share: list[Copy]) -> None:
        with copying(block.is_inference()):
            for copy, target, source in share:
                copy(target, source, non_blocking)

    if threads == 1:
        run(copies)
        return block
    shares = split_evenly(copies, [target.nbytes for _, target, _ in copies], threads)
    # Other threads queue their work on the default stream, which need not be the caller's.
    wait_for_devices([block, *leaves])
    run_jobs([functools.partial(run, share) for share in shares], threads)
    wait_for_devices([block, *leaves])
    return block


def _copies(views: Views, layout: Layout, leaves: Leaves, threads: int) -> Iterator[Copy]:
    share, is_cpu = max(layout.nbytes // threads, _GATHER_BYTES), views.base.is_cpu
    for slab in itertools.chain.from_iterable(map(pieces_of, layout.slabs)):
        if slab.rows > 1:
            yield gather, views.stacked(slab), leaves[slab.first : slab.first + slab.rows]
            continue
        target, source = views.leaf(slab, slab.start), leaves[slab.first]
        if not (is_cpu and source.is_cpu):
            # Between devices, torch can lose the pending sign of a strided view.
            source = source.resolve_conj().resolve_neg()
        if threads > 1 and slab.size > share:
            dim = slab.shape.index(max(slab.shape))
            parts = zip(target.chunk(threads, dim), source.chunk(threads, dim), strict=True)
            yield from ((Tensor.copy_, *part) for part in parts)
        else:
            yield Tensor.copy_, target, source
