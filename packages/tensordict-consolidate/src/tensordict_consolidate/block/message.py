"""A tensordict as two messages: its metadata, and one block."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from tensordict_consolidate.block import document
from tensordict_consolidate.block.capture import capture, check_sources
from tensordict_consolidate.block.description import Description
from tensordict_consolidate.block.filling import fill
from tensordict_consolidate.block.memory import allocate
from tensordict_consolidate.block.packed import attach, packed_block
from tensordict_consolidate.block.rebuild import check_offsets, rebuild, with_classes
from tensordict_consolidate.block.views import leaf_views
from tensordict_consolidate.common.dtypes import ALIGNMENT, CPU
from tensordict_consolidate.common.errors import TruncatedError


def describe(td: Any, device: torch.device | None = None) -> tuple[Description, Tensor]:
    """Return the description of ``td``, and a block with its values.

    That is the very block of a consolidated tensordict, unless it has to change device.

    Args:
        td: Any container.
        device: Where the block must be. By default where it is, or the tensordict's, or the CPU.
    """
    description, members = capture(td)
    packed = packed_block(td)
    if packed is not None and packed.is_laid_out_as(description, members):
        return description, packed.block if device is None else packed.block.to(device)
    check_sources(description, members)
    block = allocate(description.nbytes, device or td._device or CPU)
    fill(block, description.slabs, members, leaf_views(block, description.slabs))
    return description, block


def to_message(
    td: Any, *, device: torch.device | None = None, allow_pickle: bool = False
) -> tuple[bytes, Tensor]:
    """Return the metadata of ``td`` and the block that ``describe`` gives.

    Raises:
        UnstorableError: If an entry cannot be encoded.
    """
    description, block = describe(td, device)
    return document.encode(description, allow_pickle=allow_pickle), block


def read_message(metadata: bytes, source: object, *, allow_pickle: bool = False) -> Description:
    """Validate metadata that has arrived. Its ``nbytes`` is the size of the block to expect.

    Raises:
        FormatError: If it is invalid, or names a nested class that is not defined here.
    """
    return with_classes(document.decode(metadata, source, allow_pickle=allow_pickle), source)


def from_message(description: Description, block: Tensor, source: object = "the message") -> Any:
    """Return the tensordict, unlocked and consolidated in ``block``, which has arrived whole.

    Raises:
        FormatError: If the block does not fit the description.
    """
    if len(block) != description.nbytes:
        raise TruncatedError(source, f"it has {len(block)} bytes, not {description.nbytes}")
    if block.storage_offset() % ALIGNMENT:
        block = block.clone()
    views = leaf_views(block, description.slabs)
    check_offsets(description, views, source)
    return attach(rebuild(description, views, block.device), block, description, None)
