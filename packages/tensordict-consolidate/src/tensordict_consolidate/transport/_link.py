"""Messages to and from one other rank."""

from __future__ import annotations

import zlib
from typing import Any

import torch.distributed as dist
from torch import Tensor

from tensordict_consolidate.common.dtypes import CPU
from tensordict_consolidate.transport._group import Group, blank, tensor_text, text_tensor
from tensordict_consolidate.transport._parcels import Header, check_sent
from tensordict_consolidate.transport._work import wait_for

# A tag with this bit carries the answer to the transfer that has the tag without it.
_ANSWER = 1 << 30
_ANSWER_BYTES = 1024


class Link:
    """One rank of a group, under one tag. The messages of a transfer keep their order.

    Attributes:
        answers: Whether a receiver tells the sender how it went. NCCL has no tags, so there an
            answer could be taken for a message of a transfer in the other direction.
    """

    def __init__(
        self,
        role: str,
        handle: Any,
        global_rank: int | None,
        group_rank: int | None = None,
        tag: int = 0,
        scramble: bool = False,
    ) -> None:
        if (global_rank is None) == (group_rank is None):
            raise ValueError(f"Pass exactly one of {role} and group_{role}.")
        if group_rank is not None and handle is None:
            raise ValueError(f"group_{role} needs the group that it is a rank of.")
        if not 0 <= tag < _ANSWER:
            raise ValueError(f"init_tag must be at least 0 and less than 2**30, got {tag}.")
        self.group = group = Group(handle)
        self.place = group_rank if global_rank is None else group.place_of(global_rank)
        if self.place == group.rank or self.place not in range(group.size):
            given = group_rank if global_rank is None else global_rank
            raise ValueError(f"{role} must be another rank of the group, got {given}.")
        self._global_rank = global_rank
        self.name = (
            f"rank {group_rank} of the group" if global_rank is None else f"rank {global_rank}"
        )
        self.tag = zlib.crc32(tag.to_bytes(4, "little")) % _ANSWER if scramble else tag
        self.answers = group.control == CPU

    def post(self, *tensors: Tensor, answer: bool = False) -> list[Any]:
        """Start sending each tensor that is not empty."""
        handle, tag = self.group.handle, self.tag | _ANSWER * answer
        if self._global_rank is None:
            return [handle.send([t], self.place, tag) for t in tensors if t.numel()]
        return [dist.isend(t, self._global_rank, handle, tag) for t in tensors if t.numel()]

    def expect(self, tensor: Tensor, answer: bool = False) -> Any:
        """Start receiving into a tensor."""
        handle, tag = self.group.handle, self.tag | _ANSWER * answer
        if self._global_rank is None:
            return handle.recv([tensor], self.place, tag)
        return dist.irecv(tensor, self._global_rank, handle, tag)

    def receive(self, tensor: Tensor) -> Tensor:
        if tensor.numel():
            self.expect(tensor).wait()
        return tensor

    def post_opening(self, header: Header, text: bytes) -> list[Any]:
        return self.post(header.tensor(self.group), text_tensor(text, self.group.control))

    def receive_opening(self, kind: int) -> tuple[Header, bytes]:
        """Return what ``post_opening`` sends, or raise if the sender has failed."""
        header = Header.read(self.receive(Header.blank(self.group)), kind, self.name)
        text = tensor_text(self.receive(blank(header.text_bytes, self.group.control)))
        check_sent(header, text, self.name)
        return header, text

    def answer(self, complaint: bytes) -> None:
        if self.answers:
            text = complaint[:_ANSWER_BYTES].ljust(_ANSWER_BYTES)
            wait_for(self.post(text_tensor(text, CPU), answer=True))

    def expect_answer(self) -> tuple[list[Any], Tensor]:
        """Return the work to wait for, and the text that then says what the receiver refused."""
        text = blank(_ANSWER_BYTES if self.answers else 0, CPU)
        return [self.expect(text, answer=True)] if self.answers else [], text
