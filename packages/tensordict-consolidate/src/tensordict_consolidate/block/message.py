"""A tensordict as two messages: its metadata, and one block."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from tensordict_consolidate.block import document
from tensordict_consolidate.block.capture import capture, check_sources
from tensordict_consolidate.block.description import Description
from tensordict_consolidate.block.filling import new_block
from tensordict_consolidate.block.packed import over_stored, packed_block
from tensordict_consolidate.block.rebuild import with_classes
from tensordict_consolidate.common.dtypes import ALIGNMENT, CPU
from tensordict_consolidate.common.errors import TruncatedError
from tensordict_core import TensorCollection


def to_message(td: TensorCollection, *, device: torch.device | None = None) -> tuple[bytes, Tensor]:
    """Return the metadata of ``td``, and a block with its values.

    That is the very block of a consolidated tensordict, unless it has to change device.

    Args:
        td: Any container.
        device: Where the block must be. By default where it is, or the tensordict's, or the CPU.

    Raises:
        UnstorableError: If an entry cannot be encoded.
    """
    description, members = capture(td)
    metadata, packed = document.encode(description), packed_block(td)
    if packed is not None and packed.is_laid_out_as(description, members):
        return metadata, packed.block if device is None else packed.block.to(device)
    check_sources(description, members)
    return metadata, new_block(description, members, device or td._device or CPU)[0]


def read_message(metadata: bytes, source: object) -> Description:
    """Validate metadata that has arrived. Its ``nbytes`` is the size of the block to expect.

    Raises:
        FormatError: If it is invalid, or names a nested class that is not defined here.
    """
    return with_classes(document.decode(metadata, source), source)


def from_message(description: Description, block: Tensor, source: object = "the message") -> Any:
    """Return the tensordict, unlocked and consolidated in ``block``, which has arrived whole.

    Raises:
        FormatError: If the block does not fit the description.
    """
    if len(block) != description.nbytes:
        raise TruncatedError(source, f"it has {len(block)} bytes, not {description.nbytes}")
    if block.storage_offset() % ALIGNMENT:
        block = block.clone()
    return over_stored(description, block, source)
