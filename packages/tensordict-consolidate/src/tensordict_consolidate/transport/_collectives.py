"""Collectives that move whole tensordicts. Each one travels as its metadata and one block."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from tensordict_consolidate.transport._group import Group, blank, tensor_text, text_tensor
from tensordict_consolidate.transport._outline import Outline, RankMismatchError, difference
from tensordict_consolidate.transport._parcels import (
    WHOLE,
    Header,
    Parcel,
    check_sent,
    opened,
    reason,
)
from tensordict_consolidate.transport._work import lend
from tensordict_core import TensorCollection, TensorDict, lazy_stack
from tensordict_core.backend import DeviceLike


def broadcast(td: TensorCollection, src: int, group: Any, device: DeviceLike | None) -> Any:
    """Return the tensordict of one rank on every rank, consolidated."""
    ranks = Group(group)
    if ranks.place_of(src) != ranks.rank:
        return receive_broadcast(ranks, src, device)
    parcel = Parcel.of(td, ranks, device)
    header = parcel.header().tensor(ranks)
    for tensor in (header, text_tensor(parcel.metadata, ranks.control), parcel.block):
        _broadcast(tensor, src, ranks)
    parcel.check()
    if td.is_consolidated() and device is None:
        return td
    # After the sending, so that it overlaps with the same work on the other ranks.
    return opened(
        parcel.metadata, parcel.block, "this rank", td.device if device is None else device
    )


def receive_broadcast(ranks: Group, src: int, device: DeviceLike | None) -> Any:
    sender = f"rank {src}"
    header = Header.read(_broadcast(Header.blank(ranks), src, ranks), WHOLE, sender)
    metadata = tensor_text(_broadcast(blank(header.text_bytes, ranks.control), src, ranks))
    check_sent(header, metadata, sender)
    block = blank(header.data_bytes, ranks.device(bool(header.accelerated)))
    return opened(metadata, _broadcast(block, src, ranks), sender, device)


def all_gather(td: TensorCollection, group: Any) -> list[Any]:
    """Return a consolidated copy of the tensordict of each rank."""
    ranks = Group(group)
    parcel = Parcel.of(td, ranks)
    headers, texts = _exchange_openings(parcel, ranks)
    return _opened_all(headers, texts, ranks.all_gather(_padded(parcel, headers, ranks)), ranks)


def scatter(
    src: int, tensordicts: Sequence[Any] | None, group: Any, device: DeviceLike | None
) -> Any:
    """Return, on each rank, its own item of the list that one rank gives."""
    ranks, sender = Group(group), f"rank {src}"
    parcels = _parcels(tensordicts, ranks) if ranks.place_of(src) == ranks.rank else []
    table = torch.stack(
        [p.header().tensor(ranks) for p in parcels] or [Header.blank(ranks)] * ranks.size
    )
    headers = [Header.read(row, WHOLE, sender) for row in _broadcast(table, src, ranks)]
    own, longest = headers[ranks.rank], max(header.text_bytes for header in headers)
    texts = [text_tensor(parcel.metadata.ljust(longest), ranks.control) for parcel in parcels]
    metadata = tensor_text(_scatter(blank(longest, ranks.control), texts, src, ranks))
    metadata = metadata[: own.text_bytes]
    if parcels:
        parcels[0].check()
    check_sent(own, metadata, sender)
    blocks = [_padded(parcel, headers, ranks) for parcel in parcels]
    block = _scatter(blank(*_common_buffer(headers, ranks)), blocks, src, ranks)
    return opened(metadata, _trimmed(block, own), sender, device)


def gather_and_stack(td: TensorCollection, dst: int, group: Any) -> Any:
    """Write the other ranks into the rows of one. Return ``td`` there, and ``None`` elsewhere."""
    ranks = Group(group)
    receives = ranks.place_of(dst) == ranks.rank
    parcel = Parcel.of(TensorDict() if receives else td, ranks)
    headers, texts = _exchange_openings(parcel, ranks)
    block = _padded(parcel, headers, ranks)
    blocks = [torch.empty_like(block) for _ in headers] if receives else []
    if len(block):
        dist.gather(lend(block), [*map(lend, blocks)] or None, dst, ranks.handle)
    error = None
    if receives:
        try:
            rows = dict(zip(ranks.names(), _opened_all(headers, texts, blocks, ranks)))
            del rows[f"rank {dst}"]
            _write_rows(td, rows, f"rank {dst}")
        except Exception as caught:
            error = caught
    complaint = b"".join(ranks.all_gather_text(b"" if error is None else reason(error)))
    if error is not None:
        raise error
    if complaint:
        raise RankMismatchError(f"Rank {dst} refused the rows, with {complaint.decode()}")
    return td if receives else None


def _write_rows(td: TensorCollection, rows: dict[str, Any], name: str) -> None:
    if td.batch_size[:1] != (len(rows),):
        raise RankMismatchError(
            f"gather_and_stack needs one row for each of the {len(rows)} other ranks, but the "
            f"batch size on {name} is {list(td.batch_size)}."
        )
    signatures = {sender: Outline(row).signature() for sender, row in rows.items()}
    if td.keys():
        for number, sender in enumerate(rows):
            own = {f"row {number} of {name}": Outline(td[number]).signature()}
            if problem := difference(own | {sender: signatures[sender]}):
                raise RankMismatchError(problem)
    elif rows and (problem := difference(signatures)):
        raise RankMismatchError(problem)
    if not rows:
        return
    stack = lazy_stack(list(rows.values()))
    with torch.no_grad():
        # As one write, which checks every row before it changes any.
        td.update_at_(stack, slice(None)) if td.keys() else td.update(stack.contiguous())


def _parcels(tensordicts: Sequence[Any] | None, ranks: Group) -> list[Parcel]:
    """Pack one parcel for each rank. If one cannot be packed, all carry its error."""
    if tensordicts is None or len(tensordicts) != ranks.size:
        error = ValueError(f"scatter needs one tensordict for each of the {ranks.size} ranks.")
        return [Parcel.failure(error, ranks)] * ranks.size
    parcels = [Parcel.of(td, ranks) for td in tensordicts]
    failed = [parcel for parcel in parcels if parcel.error is not None]
    return failed[:1] * ranks.size or parcels


def _exchange_openings(parcel: Parcel, ranks: Group) -> tuple[list[Header], list[bytes]]:
    """Return the header and the metadata of each rank. If one failed to pack, all raise."""
    names = ranks.names()
    tensors = ranks.all_gather(parcel.header().tensor(ranks))
    headers = [Header.read(tensor, WHOLE, name) for tensor, name in zip(tensors, names)]
    texts = ranks.all_gather_text(parcel.metadata, [header.text_bytes for header in headers])
    parcel.check()
    for header, text, name in zip(headers, texts, names):
        check_sent(header, text, name)
    return headers, texts


def _opened_all(
    headers: list[Header], texts: list[bytes], blocks: list[Tensor], ranks: Group
) -> list[Any]:
    return [
        opened(text, _trimmed(block, header), name)
        for header, text, block, name in zip(headers, texts, blocks, ranks.names())
    ]


def _common_buffer(headers: list[Header], ranks: Group) -> tuple[int, torch.device]:
    """Return the size and the device of buffers that fit every block: a collective needs that."""
    accelerated = any(header.accelerated for header in headers)
    return max(header.data_bytes for header in headers), ranks.device(accelerated)


def _padded(parcel: Parcel, headers: list[Header], ranks: Group) -> Tensor:
    nbytes, device = _common_buffer(headers, ranks)
    block = parcel.block.to(device)
    return (
        block if len(block) == nbytes else torch.nn.functional.pad(block, (0, nbytes - len(block)))
    )


def _trimmed(block: Tensor, header: Header) -> Tensor:
    return block if len(block) == header.data_bytes else block[: header.data_bytes].clone()


def _broadcast(tensor: Tensor, src: int, ranks: Group) -> Tensor:
    if tensor.numel():
        dist.broadcast(lend(tensor), src, ranks.handle)
    return tensor


def _scatter(tensor: Tensor, parts: list[Tensor], src: int, ranks: Group) -> Tensor:
    if tensor.numel():
        dist.scatter(lend(tensor), [*map(lend, parts)] or None, src, ranks.handle)
    return tensor
