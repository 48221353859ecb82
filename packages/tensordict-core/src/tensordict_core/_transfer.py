"""Copies tensors between devices without waiting for each, and waits once if it must."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.compiler import is_compiling

_HOST = torch.device("cpu")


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
        self._busy: set[torch.device] = set()

    def note(self, leaf: Tensor, device: torch.device) -> None:
        """Record that ``leaf`` is about to be copied to ``device``."""
        if not self._automatic:
            return
        if device == _HOST:
            if not (leaf.is_cpu or leaf.is_meta):
                self._busy.add(leaf.device)
        # Pageable memory is staged before the call returns. Pinned memory is read later.
        elif leaf.is_pinned() and device.type != "meta":
            self._busy.add(device)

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
