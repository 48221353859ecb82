"""A tensordict as two messages: its metadata, and one block."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from tensordict_consolidate.block import document
from tensordict_consolidate.block.filling import new_block
from tensordict_consolidate.block.layout import Description
from tensordict_consolidate.block.packed import PackedBlock, taken_apart
from tensordict_consolidate.common.checks import check_write_size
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
    description, data = taken_apart(td)
    layout, frames, objects = description
    values = [document.write_values(description, at) for at in range(len(objects))]
    head = document.write_head(layout, frames)
    metadata = b"%b%b%b}" % (head, document.OBJECTS, document.as_json(values))
    check_write_size(len(metadata), ())
    if isinstance(data, Tensor):
        return metadata, data if device is None else data.to(device)
    return metadata, new_block(layout, data, device or td._device or CPU)


def read_message(metadata: bytes, source: object) -> Description:
    """Validate metadata that has arrived.

    Raises:
        FormatError: If it is invalid.
    """
    head, fields = document.parse(metadata, source)
    return document.read_objects(head, fields.get("objects"), source, document.read_values)


def from_message(description: Description, block: Tensor, source: object = "the message") -> Any:
    """Return the tensordict, unlocked and consolidated in ``block``, which has arrived whole.

    Raises:
        FormatError: If the block does not fit the description.
    """
    if len(block) != (nbytes := description.layout.nbytes):
        raise TruncatedError(source, f"it has {len(block)} bytes, not {nbytes}")
    if block.storage_offset() % ALIGNMENT:
        block = block.clone()
    packed = PackedBlock(description.with_frames(locked=False), block)
    packed.check_offsets(source)
    return packed.root()
