"""A process group: who is in it, and on which devices it can send."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from tensordict_consolidate.common.dtypes import CPU
from tensordict_consolidate.transport._work import lend


class Group:
    """What a transfer needs to know of a process group.

    Attributes:
        handle: The group as ``torch.distributed`` takes it.
        accelerator: The device of this rank, if the group has a backend of its own for it.
        control: Where headers and descriptions travel: the CPU if the group can, else the other.
    """

    def __init__(self, handle: Any) -> None:
        if not is_member(handle):
            raise ValueError("This rank is not in the process group.")
        self.handle = handle
        group = dist.group.WORLD if handle is None else handle
        assert group is not None
        self.rank: int = group.rank()
        self.size: int = group.size()
        backends = _backends(group)
        # Gloo takes CUDA tensors in only some operations, and stages them on the CPU anyway.
        kinds = [kind for kind, name in backends.items() if name != backends.get("cpu")]
        self.accelerator = _device_of(group, kinds)
        self.control = CPU if "cpu" in backends or self.accelerator is None else self.accelerator

    def device_for(self, device: torch.device) -> torch.device:
        """Return where data that is on ``device`` has to be in order to travel."""
        return self.device(self.accelerator is not None and device.type == self.accelerator.type)

    def device(self, accelerated: bool) -> torch.device:
        return self.accelerator if accelerated and self.accelerator else self.control

    def place_of(self, global_rank: int) -> int:
        """Return the rank within the group."""
        ranks = self.global_ranks()
        if global_rank not in ranks:
            raise ValueError(f"Rank {global_rank} is not in the process group, which has {ranks}.")
        return ranks.index(global_rank)

    def global_ranks(self) -> list[int]:
        return dist.get_process_group_ranks(self.handle or dist.group.WORLD)

    def names(self) -> list[str]:
        """Return how a message calls each rank."""
        return [f"rank {rank}" for rank in self.global_ranks()]

    def all_gather(self, tensor: Tensor) -> list[Tensor]:
        gathered = [torch.empty_like(tensor) for _ in range(self.size)]
        if tensor.numel():
            dist.all_gather([*map(lend, gathered)], lend(tensor), self.handle)
        return gathered

    def all_gather_text(self, text: bytes, lengths: list[int] | None = None) -> list[bytes]:
        """Return the text of each rank. Unless their ``lengths`` are known, those go first."""
        if lengths is None:
            own = torch.tensor([len(text)], device=self.control)
            lengths = [int(length) for length in self.all_gather(own)]
        texts = self.all_gather(text_tensor(text.ljust(max(lengths)), self.control))
        return [tensor_text(tensor)[:length] for tensor, length in zip(texts, lengths)]


def is_member(handle: Any) -> bool:
    """Tell whether this rank is in a group. With no default group, torch says what to do."""
    return dist.get_rank() >= 0 if handle is None else handle != dist.GroupMember.NON_GROUP_MEMBER


def blank(nbytes: int, device: torch.device) -> Tensor:
    return torch.empty(nbytes, dtype=torch.uint8, device=device)


def text_tensor(text: bytes, device: torch.device) -> Tensor:
    if not text:
        return blank(0, device)
    return torch.frombuffer(bytearray(text), dtype=torch.uint8).to(device)


def tensor_text(tensor: Tensor) -> bytes:
    return tensor.cpu().numpy().tobytes()


def _backends(group: Any) -> dict[str, str]:
    """Return the name of the backend for each kind of device."""
    try:
        config = dist.get_backend_config(group)
    except (TypeError, ValueError, RuntimeError):
        # A group that was built on a store, and never registered.
        name = group.name()
        config = str(dist.BackendConfig(dist.Backend("gloo" if name == "undefined" else name)))
    return dict(pair.split(":") for pair in config.split(","))


def _device_of(group: Any, kinds: list[str]) -> torch.device | None:
    present = torch.accelerator.current_accelerator() if kinds else None
    if present is None or present.type not in kinds:
        return None
    bound: torch.device | None = getattr(group, "bound_device_id", None)
    return bound or torch.device(present.type, torch.accelerator.current_device_index())
