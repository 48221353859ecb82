"""Copies tensors between devices without waiting for each, and waits once if it must."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.compiler import is_compiling


class Transfer:
    """A series of copies. Call ``finish`` after the last.

    Args:
        non_blocking: ``True`` never waits and ``False`` waits for each copy. ``None`` waits once
            at the end, if the host could otherwise see or spoil a copy that is under way.
    """

    __slots__ = ("_automatic", "_busy", "non_blocking")

    def __init__(self, non_blocking: bool | None) -> None:
        self._automatic = non_blocking is None and not is_compiling()
        self.non_blocking = self._automatic or bool(non_blocking)
        self._busy: list[torch.device] = []

    def note(self, leaf: Tensor, device: torch.device) -> None:
        """Record that ``leaf`` is about to be copied to ``device``."""
        if not self._automatic or leaf.is_meta or device.type == "meta":
            return
        if device.type == "cpu":
            if not leaf.is_cpu and leaf.device not in self._busy:
                self._busy.append(leaf.device)
        # Pageable memory is staged before the call returns. Pinned memory is read later.
        elif leaf.is_cpu and device not in self._busy and leaf.is_pinned():
            self._busy.append(device)

    def move(self, leaf: Tensor, device: torch.device) -> Tensor:
        """Return ``leaf`` on ``device``."""
        self.note(leaf, device)
        return leaf.to(device, non_blocking=self.non_blocking)

    def finish(self) -> None:
        """Wait for the copies that need it."""
        for device in self._busy:
            torch.accelerator.current_stream(device).synchronize()


BLOCKING = Transfer(False)
NON_BLOCKING = Transfer(True)
