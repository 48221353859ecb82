"""Reductions over ranks: one collective for each bucket of leaves of one dtype.

Leaves are taken in the order of their keys, so the order in which they were set does not matter.
"""

from __future__ import annotations

import hashlib
import json
import weakref
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from tensordict_consolidate.common.errors import KeyPath, show_key
from tensordict_consolidate.transport._buckets import LARGE_BYTES, Bucket, cut, overlapping
from tensordict_consolidate.transport._group import Group, is_member
from tensordict_consolidate.transport._outline import (
    Outline,
    RankMismatchError,
    Signature,
    difference,
    from_rows,
    to_rows,
)
from tensordict_consolidate.transport._parcels import reason
from tensordict_consolidate.transport._work import Followed, lend, wait_for, wait_one_behind
from tensordict_core import TensorCollection

BUCKET_BYTES = 25 << 20
# No backend reduces int16. Gloo adds the bytes of booleans, which gives others than 0 and 1.
_WIDER = {torch.int16: torch.int32, torch.bool: torch.int32}
# For each group, the kinds of collective that it is known to run. All of its ranks know the same.
_proven: weakref.WeakKeyDictionary[Any, set[tuple[Any, ...]]] = weakref.WeakKeyDictionary()


def reduce(
    td: TensorCollection,
    dst: int | None,
    op: Any,
    group: Any,
    bucket_bytes: int | None,
    at_once: bool,
    wait: bool,
) -> list[Followed] | None:
    """Reduce each tensor in place: on the rank ``dst``, or on all.

    With ``at_once``, all buckets are under way together. Without ``wait`` they are returned.
    """
    works = _reduce(td, dst, op, group, bucket_bytes)
    if not wait:
        return list(works)
    wait_for(list(works)) if at_once else wait_one_behind(works)
    return None


def _reduce(
    td: TensorCollection, dst: int | None, op: Any, handle: Any, bucket_bytes: int | None
) -> Iterator[Followed]:
    """Start one collective each time that the next is asked for."""
    if bucket_bytes is not None and bucket_bytes <= 0:
        raise ValueError(f"bucket_bytes must be positive, got {bucket_bytes}.")
    if not is_member(handle):
        return
    group, op = Group(handle), dist.ReduceOp.SUM if op is None else op
    keeps = dst is None or group.place_of(dst) == group.rank
    limit = bucket_bytes or BUCKET_BYTES
    op_name = getattr(op, "op", op).name
    call = f"op={op_name}, dst={dst}, bucket_bytes={limit}"
    outline, leaves = _agreed_leaves(td, group, call, keeps)
    function = dist.all_reduce if dst is None else partial(dist.reduce, dst=dst)
    collective = partial(function, op=op, group=handle)
    # In a reduction to one rank, the others might not learn of a failure.
    trials = [partial(dist.all_reduce, op=op, group=handle), collective][: 1 if dst is None else 2]
    _try_each_kind(leaves, group, trials, op_name)
    steps = list(_steps(list(leaves.values()), group, limit))
    unfinished = len(steps)

    def finish(write: Callable[[], object]) -> None:
        nonlocal unfinished
        unfinished -= 1
        if keeps:
            write()
            if not unfinished:
                outline.write_back()

    for prepare in steps:
        # Some backends use the buffer of a rank that gets no result as scratch space.
        buffer, write = prepare(not keeps)
        work = collective(lend(buffer), async_op=True)
        yield Followed(work, partial(finish, write))


def _try_each_kind(
    leaves: dict[KeyPath, Tensor], group: Group, trials: Sequence[Any], op_name: str
) -> None:
    """Reduce one number of each new kind. A backend says only then what it cannot reduce."""
    proven = _proven.setdefault(group.handle or dist.group.WORLD, set())
    kinds = {(t.dtype, t.layout, t.device): path for path, t in leaves.items() if t.numel()}
    for (dtype, layout, own_device), path in kinds.items():
        device = group.device_for(own_device)
        if (kind := (dtype, layout, device.type, op_name, len(trials))) in proven:
            continue
        try:
            one = torch.ones(1, 1, device=device).to(_WIDER.get(dtype, dtype))
            for trial in trials:
                trial(
                    lend(one) if layout is torch.strided else one.to(dtype).to_sparse(layout=layout)
                )
        except dist.DistError:
            raise
        except (RuntimeError, TypeError, ValueError) as error:
            raise RuntimeError(
                f"The reduction did not start: {op_name} failed on a trial for {show_key(path)}, "
                f"which is {_kind_name(dtype, layout, False)}, with: {error}"
            ) from error
        proven.add(kind)


def _steps(
    leaves: list[Tensor], group: Group, limit: int
) -> Iterator[Callable[[bool], tuple[Tensor, Callable[[], object]]]]:
    """Yield for each collective a function that gives its buffer, and what writes that back."""
    kinds: dict[tuple[torch.dtype, torch.device], list[Tensor]] = {}
    tied: dict[int, Tensor] = {}
    shared = overlapping(leaves)
    for number, leaf in enumerate(leaves):
        device = group.device_for(leaf.device)
        if leaf.layout is not torch.strided:
            # Copied before any result is written: it has no address that would show a tie.
            yield partial(_prepare_sparse, leaf, leaf.detach().to(device, copy=True))
        elif leaf.numel():
            if number in shared:
                # It must be read before the result for another leaf is written over it.
                copy = leaf.clone()
                tied[id(copy)], leaf = leaf, copy
            kinds.setdefault((leaf.dtype, device), []).append(leaf)
    for (_, device), tensors in kinds.items():
        if device.type == "cpu":
            for tensor in tensors:
                if tensor.nbytes >= LARGE_BYTES:
                    yield partial(_prepare, [tensor], tied, device)
            tensors = [tensor for tensor in tensors if tensor.nbytes < LARGE_BYTES]
        for part in cut([tensor.nbytes for tensor in tensors], limit):
            yield partial(_prepare, tensors[part.start : part.stop], tied, device)


def _prepare(
    tensors: list[Tensor], tied: dict[int, Tensor], device: torch.device, copy: bool
) -> tuple[Tensor, Callable[[], object]]:
    bucket = Bucket(tensors, device, raw=False)
    packed = bucket.packed(copy)
    buffer = packed.to(_WIDER.get(packed.dtype, packed.dtype))

    def write() -> None:
        bucket.unpack(buffer.to(packed.dtype))
        for tensor in tensors if tied else ():
            if id(tensor) in tied:
                tied[id(tensor)].copy_(tensor)

    return buffer, write


def _prepare_sparse(
    leaf: Tensor, buffer: Tensor, _copy: bool
) -> tuple[Tensor, Callable[[], object]]:
    """Act as ``_prepare``, for a ``buffer`` that is always a copy."""

    @torch.no_grad()
    def write() -> None:
        leaf.copy_(buffer)

    return buffer, write


def _agreed_leaves(
    td: TensorCollection, group: Group, call: str, keeps: bool
) -> tuple[Outline, dict[KeyPath, Tensor]]:
    """Return the tensors in the order that all ranks share. Unless they agree, all raise."""
    try:
        outline = Outline(td)
        if keeps:
            outline.check_writable()
    except Exception as error:
        _compare(group, call, {}, reason(error).decode())
        raise
    tensors = outline.tensors
    # Siblings are all keys or all positions, so any two paths of one tree can be compared.
    paths = sorted(tensors)
    leaves = [tensors[path] for path in paths]
    # Where a group has two backends, the device of a leaf chooses between them.
    two = group.accelerator not in (None, group.control)
    kinds = [(leaf.dtype, leaf.layout, two and leaf.is_cpu) for leaf in leaves]
    names = {kind: _kind_name(*kind) for kind in set(kinds)}
    signature: Signature = {
        path: (names[kind] + outline.lengths.get(path, ""), list(leaf.shape))
        for path, kind, leaf in zip(paths, kinds, leaves)
    }
    _compare(group, call, signature)
    return outline, dict(zip(paths, leaves))


def _kind_name(dtype: torch.dtype, layout: torch.layout, on_cpu: bool) -> str:
    return f"{dtype}{'' if layout is torch.strided else ' (sparse)'}{' (on the CPU)' * on_cpu}"


def _compare(group: Group, call: str, signature: Signature, error: str = "") -> None:
    """Compare a digest of every rank's report, and only if those differ the reports themselves."""
    text = json.dumps([error, call, to_rows(signature)]).encode()
    digest = int.from_bytes(hashlib.blake2b(text, digest_size=7).digest(), "little")
    extremes = torch.tensor([digest, -digest], device=group.control)
    dist.all_reduce(lend(extremes), dist.ReduceOp.MAX, group.handle)
    if extremes.tolist() == [digest, -digest]:
        return
    reports = dict(zip(group.names(), map(json.loads, group.all_gather_text(text))))
    if error:
        return
    for name, (failure, other_call, _) in reports.items():
        if failure:
            raise RuntimeError(f"The reduction did not start: {name} failed with {failure}")
        if other_call != call:
            raise RankMismatchError(f"This rank passed {call}, and {name} passed {other_call}.")
    raise RankMismatchError(difference({n: from_rows(r[2]) for n, r in reports.items()}))
