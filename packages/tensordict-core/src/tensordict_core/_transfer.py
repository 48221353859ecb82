"""Copies tensors between devices without waiting for each, and waits once if it must."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.compiler import is_compiling

_HOST = torch.device("cpu")


class Transfer:
    """A series of copies. Call ``finish`` after the last.

    Args:
        non_blocking: ``True`` never waits and ``False`` waits for each copy. ``None`` lets copies
            between CUDA and the host overlap, and waits once at the end if the host could otherwise
            see or spoil one that is under way. Other backends promise too little for that: MPS
            reads the host's pages later, and cannot wait for a stream.
    """

    __slots__ = ("_automatic", "_busy", "_non_blocking")

    def __init__(self, non_blocking: bool | None) -> None:
        self._automatic = non_blocking is None and not is_compiling()
        self._non_blocking = bool(non_blocking)
        self._busy: set[torch.device] = set()

    def start(self, leaf: Tensor, device: torch.device) -> bool:
        """Record that ``leaf`` is about to be copied to ``device``, and return ``non_blocking``."""
        if not self._automatic:
            return self._non_blocking
        if leaf.is_cuda and device.type == "cpu":
            self._busy.add(leaf.device)
            return True
        if leaf.is_cpu and device.type == "cuda":
            # Pageable memory is staged before the call returns. Pinned memory is read later.
            if leaf.is_pinned():
                self._busy.add(device)
            return True
        return False

    def move(self, leaf: Tensor, device: torch.device) -> Tensor:
        """Return ``leaf`` on ``device``."""
        return leaf.to(as_tensors_report(device), non_blocking=self.start(leaf, device))

    def finish(self) -> None:
        """Wait for the copies that need it."""
        for device in self._busy:
            torch.cuda.current_stream(device).synchronize()


def as_tensors_report(device: torch.device) -> torch.device:
    """Drop the index of the CPU, for which torch would copy a tensor that is there already."""
    return _HOST if device.type == "cpu" else device


BLOCKING = Transfer(False)
NON_BLOCKING = Transfer(True)
