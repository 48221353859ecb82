"""Transfers from one rank to one other.

The sender describes its entries and its messages first. A receiver that disagrees still takes the
messages, into scratch memory, so that the next transfer starts in step.
"""

from __future__ import annotations

import json
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from tensordict_consolidate.common.checks import parse_json
from tensordict_consolidate.common.dtypes import CPU, check_storable
from tensordict_consolidate.common.errors import KeyPath, show_key
from tensordict_consolidate.common.values import decode_values, encode_values
from tensordict_consolidate.transport._buckets import LARGE_BYTES, Bucket, cut, lies_flat
from tensordict_consolidate.transport._collectives import broadcast, receive_broadcast
from tensordict_consolidate.transport._group import Group, blank, tensor_text
from tensordict_consolidate.transport._link import Link
from tensordict_consolidate.transport._outline import (
    Outline,
    RankMismatchError,
    difference,
    from_rows,
    to_rows,
)
from tensordict_consolidate.transport._parcels import (
    IN_PLACE,
    WHOLE,
    Header,
    Parcel,
    opened,
    reason,
)
from tensordict_consolidate.transport._work import Background, Followed, wait_for
from tensordict_core import TensorCollection
from tensordict_core.backend import DeviceLike, Kind, Level, build, split, whole

# The latest receive in the background on each link. The next one has to wait for it.
_receiving: weakref.WeakValueDictionary[tuple[int, int | None, int], Background]
_receiving = weakref.WeakValueDictionary()


class Message(NamedTuple):
    """One buffer of a transfer: which tensors it holds, by their number, and where each starts."""

    nbytes: int
    numbers: list[int]
    starts: list[int]


def send(td: TensorCollection, route: Sequence[Any], background: bool, as_one: bool) -> Any:
    """Send all entries. ``route`` has the arguments of a ``Link``, after its role."""
    link = Link("dst", *route)
    finish = _start_sending(td, link, as_one)
    if background:
        return [Background(finish, link.group.accelerator)]
    finish()
    return None if as_one else link.tag


def recv(td: TensorCollection, route: Sequence[Any], background: bool, consolidated: bool) -> Any:
    """Write what ``send`` sends into the entries of ``td``."""
    link = Link("src", *route)
    if not background:
        _await_turn(link)
        _receive(td, link, consolidated)
        return None if consolidated else link.tag
    earlier = _receiving.get(_queue_of(link))
    work = Background(lambda: _receive(td, link, consolidated), link.group.accelerator, earlier)
    _receiving[_queue_of(link)] = work
    return [work]


def init_remote(
    td: TensorCollection,
    dst: int | None,
    group: Any,
    device: DeviceLike | None,
    use_broadcast: bool,
) -> None:
    """Send a tensordict to a rank that does not know its structure."""
    if use_broadcast:
        broadcast(td, dist.get_rank(), group, device)
        return
    if dst is None:
        raise ValueError("init_remote needs dst, or use_broadcast=True.")
    link = Link("dst", group, dst)
    parcel = Parcel.of(td, link.group, device)
    wait_for(link.post_opening(parcel.header(), parcel.metadata) + link.post(parcel.block))
    parcel.check()


def from_remote_init(src: int, group: Any, device: DeviceLike | None, use_broadcast: bool) -> Any:
    """Return what ``init_remote`` sends, consolidated."""
    if use_broadcast:
        return receive_broadcast(Group(group), src, device)
    link = Link("src", group, src)
    _await_turn(link)
    header, metadata = link.receive_opening(WHOLE)
    block = link.receive(blank(header.data_bytes, link.group.device(bool(header.accelerated))))
    return opened(metadata, block, link.name, device)


def _queue_of(link: Link) -> tuple[int, int | None, int]:
    handle = link.group.handle or dist.group.WORLD
    # An accelerator's backend takes messages in the order of the calls, whatever their tags.
    return id(handle), link.place, link.tag if link.group.accelerator is None else 0


def _await_turn(link: Link) -> None:
    if (earlier := _receiving.get(_queue_of(link))) is not None:
        earlier.join()


def _start_sending(td: TensorCollection, link: Link, as_one: bool) -> Callable[[], None]:
    """Post every message, and return the function that waits for them."""
    try:
        text, buffers = _packed(td, link, as_one)
    except Exception as error:
        failure, text = error, reason(error)
        told = link.post_opening(Header(IN_PLACE, True, len(text), 0, False), text)

        def fail() -> None:
            wait_for(told)
            raise failure

        return fail
    accelerated = any(buffer.device != CPU for buffer in buffers)
    header = Header(IN_PLACE, False, len(text), sum(map(len, buffers)), accelerated)
    answered, answer = link.expect_answer()
    works = link.post_opening(header, text) + link.post(*buffers) + answered

    def finish() -> None:
        wait_for(works)
        if complaint := tensor_text(answer).decode(errors="replace").rstrip():
            raise RankMismatchError(f"The transfer was refused by {link.name}, with {complaint}")

    return finish


def _packed(td: TensorCollection, link: Link, as_one: bool) -> tuple[bytes, list[Tensor]]:
    """Return the description of a transfer and its buffers."""
    outline, group = Outline(td), link.group
    for path, tensor in outline.tensors.items():
        check_storable(tensor, path)
    tensors = list(outline.tensors.values())
    numbers = [number for number, tensor in enumerate(tensors) if tensor.numel()]
    tensors = [tensors[number] for number in numbers]
    device = group.device_for(tensors[0].device) if tensors else group.control
    if (found := _block_of(td, tensors)) is not None:
        buffers, messages = [found[0].to(device)], [Message(len(found[0]), numbers, found[1])]
    else:
        sizes = [tensor.nbytes for tensor in tensors]
        buffers, messages = [], []
        for part in cut(sizes, sum(sizes) if as_one else LARGE_BYTES):
            *starts, total = accumulate(sizes[part.start : part.stop], initial=0)
            buffers.append(Bucket(tensors[part.start : part.stop], device, raw=True).packed())
            messages.append(Message(total, numbers[part.start : part.stop], starts))
    objects = [_encoded(path, entry) for path, entry in outline.objects.items()]
    parts = [link.tag, to_rows(outline.signature()), messages, objects]
    text = json.dumps(parts, separators=(",", ":"), ensure_ascii=False)
    return text.encode(errors="surrogatepass"), buffers


def _encoded(path: KeyPath, entry: Any) -> tuple[KeyPath, str, list[Any]]:
    level, parts = split(entry)
    return path, level.kind, encode_values(list(parts["cells"]), path)


def _object_writes(outline: Outline, objects: list[Any], source: str) -> list[Callable[[], object]]:
    """Return the writes of the objects that have arrived, or raise if one would be refused."""
    writes: list[Callable[[], object]] = []
    for path, kind, encoded in objects:
        target, cells = outline.objects[tuple(path)], decode_values(encoded, source, path)
        kind = kind if kind == Kind.COLUMN else Kind.OBJECT
        rows = whole(target.batch_size)
        new = build(Level(kind, target.batch_size), {"cells": cells})
        try:
            target._check_write(rows, new)
        except RuntimeError as error:
            raise RuntimeError(f"Cannot write into {show_key(path)}: {error}") from None
        writes.append(partial(target._written, rows, new))
    return writes


def _block_of(td: TensorCollection, tensors: list[Tensor]) -> tuple[Tensor, list[int]] | None:
    """Return the bytes of a consolidated tensordict, and where each of its tensors starts."""
    if not tensors or not td.is_consolidated():
        return None
    storage = tensors[0].untyped_storage()
    addresses = [tensor.data_ptr() for tensor in tensors]
    first = min(addresses)
    last = max(address + tensor.nbytes for address, tensor in zip(addresses, tensors))
    start = first - storage.data_ptr()
    if start < 0 or start + last - first > storage.nbytes() or not all(map(lies_flat, tensors)):
        return None
    block = blank(0, tensors[0].device).set_(storage, start, (last - first,), (1,))
    return block, [address - first for address in addresses]


def _receive(td: TensorCollection, link: Link, consolidated: bool) -> None:
    header, text = link.receive_opening(IN_PLACE)
    source = f"the message from {link.name}"
    tag, rows, listed, objects = parse_json(text, source)
    signature, messages = from_rows(rows), [Message(*message) for message in listed]
    device = link.group.device(bool(header.accelerated))
    try:
        if tag != link.tag:
            raise RankMismatchError(
                f"The next transfer from {link.name} has the tag {tag}, and this call wants "
                f"{link.tag}. This backend has no tags: receive in the order of sending."
            )
        if consolidated and not td.is_consolidated():
            raise RuntimeError("consolidated=True needs a consolidated tensordict to receive into.")
        outline = Outline(td)
        if problem := difference({"the sender": signature, "the receiver": outline.signature()}):
            raise RankMismatchError(problem)
        for path, tensor in outline.tensors.items():
            check_storable(tensor, path)
        outline.check_writable()
        writes = _object_writes(outline, objects, source)
    except Exception as error:
        for message in messages:
            link.receive(blank(message.nbytes, device))
        link.answer(reason(error))
        raise
    paths, works = list(signature), []
    for message in messages:
        tensors = [outline.tensors[paths[number]] for number in message.numbers]
        works.append(_expect(td if len(messages) == 1 else None, tensors, message, link, device))
    wait_for(works)
    try:
        for write in writes:
            write()
        outline.write_back()
    except Exception as error:
        link.answer(reason(error))
        raise
    link.answer(b"")


def _expect(
    whole: Any, tensors: list[Tensor], message: Message, link: Link, device: torch.device
) -> Followed:
    """Start taking one message. ``whole`` is the tensordict, if these are all of its tensors."""
    found = None if whole is None else _block_of(whole, tensors)
    if found is not None and found[1] == message.starts and found[0].device == device:
        return Followed(link.expect(found[0]), lambda: None)
    bucket = Bucket(tensors, device, raw=True)
    buffer = bucket.packed() if len(tensors) == 1 else blank(message.nbytes, device)
    has_gaps = sum([tensor.nbytes for tensor in tensors]) != message.nbytes
    starts = message.starts if has_gaps or message.starts != sorted(message.starts) else None
    return Followed(link.expect(buffer), lambda: bucket.unpack(buffer, starts))
