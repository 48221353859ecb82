"""A whole tensordict on its way: a header of fixed size, its metadata, and its one block.

A rank that cannot pack its tensordict sends the reason instead, so that no other is left waiting.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from tensordict_consolidate.block.message import from_message, read_message, to_message
from tensordict_consolidate.common.dtypes import CPU
from tensordict_consolidate.transport._group import Group, blank
from tensordict_consolidate.transport._outline import refuse_dtensor
from tensordict_core import TensorCollection
from tensordict_core.backend import DeviceLike, as_device, is_branch

# What a header starts with: for a whole tensordict, and for values to be written in place.
WHOLE, IN_PLACE = 0x7464_0001_0001, 0x7464_0001_0002


class Header(NamedTuple):
    """What a receiver has to know in order to allocate. If ``failed``, the text is the reason."""

    kind: int
    failed: int
    text_bytes: int
    data_bytes: int
    accelerated: int

    def tensor(self, group: Group) -> Tensor:
        return torch.tensor(self, dtype=torch.int64, device=group.control)

    @classmethod
    def blank(cls, group: Group) -> Tensor:
        return torch.zeros(len(cls._fields), dtype=torch.int64, device=group.control)

    @classmethod
    def read(cls, tensor: Tensor, kind: int, sender: str) -> Header:
        header = cls(*tensor.tolist())
        if header.kind != kind:
            raise RuntimeError(
                f"What {sender} sent is not for this operation. send() goes with recv(), and "
                "init_remote() with from_remote_init(), between the same version of this package."
            )
        return header


class Parcel(NamedTuple):
    """What one rank sends. ``block`` is on a device that the group can send from."""

    metadata: bytes
    block: Tensor
    error: Exception | None = None

    @classmethod
    def of(cls, td: TensorCollection, group: Group, device: DeviceLike | None = None) -> Parcel:
        try:
            if not is_branch(td):
                raise TypeError(f"Expected a tensordict, got {type(td).__name__}.")
            if td._packed is None and not td._remote:
                for path, leaf in td._named_leaves():
                    refuse_dtensor(leaf, path)
            wire = None if device is None else group.device_for(torch.device(device))
            metadata, block = to_message(td, device=wire or _only_device(group))
            return cls(metadata, block.to(group.device_for(block.device)))
        except Exception as error:
            return cls.failure(error, group)

    @classmethod
    def failure(cls, error: Exception, group: Group) -> Parcel:
        return cls(reason(error), blank(0, group.control), error)

    def header(self) -> Header:
        accelerated = self.block.device != CPU
        return Header(
            WHOLE, self.error is not None, len(self.metadata), len(self.block), accelerated
        )

    def check(self) -> None:
        """Raise the error that kept this rank from packing, now that the others were told."""
        if self.error is not None:
            raise self.error


def _only_device(group: Group) -> torch.device | None:
    """Return the one device that a group can send from, or ``None`` if it has two."""
    return group.control if group.accelerator in (None, group.control) else None


def reason(error: Exception) -> bytes:
    return f"{type(error).__name__}: {error}".encode(errors="backslashreplace")


def check_sent(header: Header, text: bytes, sender: str) -> None:
    if header.failed:
        raise RuntimeError(f"Nothing came from {sender}, which failed with {text.decode()}")


def opened(metadata: bytes, block: Tensor, sender: str, device: DeviceLike | None = None) -> Any:
    """Return the tensordict that has arrived, over its block."""
    description = read_message(metadata, f"the message from {sender}")
    return from_message(description, block if device is None else block.to(as_device(device)))
