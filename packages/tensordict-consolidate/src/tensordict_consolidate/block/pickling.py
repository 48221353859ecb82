"""How a description and a block go into a pickle.

Stored pickles name the functions here, so their names and arguments never change.
"""

from __future__ import annotations

import pickle
from multiprocessing.reduction import ForkingPickler
from typing import Any, SupportsIndex

import torch
from torch import Size, Tensor

from tensordict_consolidate.block.description import Description, Frame, Slab
from tensordict_consolidate.block.document import frame_record, slab_record
from tensordict_consolidate.block.memory import (
    BackingFile,
    block_over,
    map_block,
)
from tensordict_consolidate.common.dtypes import DTYPES
from tensordict_consolidate.common.files import Identity
from tensordict_consolidate.common.mapped import MappedStorage, plain_alias

_VERSION = 1
# ``torch.save`` uses a protocol up to this one, and knows only how to store and map tensors.
_TORCH_SAVE_PROTOCOL = 3


def to_state(description: Description) -> tuple[Any, ...]:
    """Return a description in the plain types that ``torch.load(weights_only=True)`` takes."""
    frames = [[*frame_record(frame), frame.cls] for frame in description.frames]
    slabs = [slab_record(slab) for slab in description.slabs]
    return (_VERSION, description.tree, frames, slabs, description.objects, description.nbytes)


def from_state(state: tuple[Any, ...]) -> Description:
    """Undo ``to_state``."""
    if state[0] != _VERSION:
        raise pickle.UnpicklingError(
            f"This consolidated tensordict was pickled in version {state[0]} of the format. "
            "Upgrade tensordict-consolidate."
        )
    _, tree, frames, slabs, objects, nbytes = state
    frames = [
        Frame(Size(size), names and tuple(names), device and torch.device(device), locked, cls)
        for size, names, device, locked, cls in frames
    ]
    slabs = [Slab(DTYPES[dtype], Size(shape), rows, start) for dtype, shape, rows, start in slabs]
    return Description(tree, frames, slabs, objects, nbytes)


def for_pickle(
    block: Tensor, dtype: torch.dtype, file: BackingFile | None, protocol: int
) -> object:
    """Return what to pickle in place of a block. It loads as a tensor, or a tensor and a file."""
    if block.is_cpu and protocol > _TORCH_SAVE_PROTOCOL:
        return _Bytes(block, file)
    storage = block.untyped_storage()
    if storage.nbytes() > len(block):
        block = block.clone()
    elif isinstance(storage, MappedStorage):
        block = plain_alias(storage)
    # ``torch.save`` refuses one storage under two dtypes, and a leaf may be saved beside the block.
    return block.view(dtype) if len(block) else block


class _Bytes:
    """A block on the CPU. It learns only now which pickler is at work."""

    def __init__(self, block: Tensor, file: BackingFile | None) -> None:
        self.block, self.file = block, file

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        array = self.block.numpy().data
        return load_bytes, (pickle.PickleBuffer(array) if int(protocol) >= 5 else array.tobytes(),)

    def for_process(self) -> tuple[Any, ...]:
        """Send a file as its path and shared memory as its handle, so that both stay shared."""
        if self.file is not None and self.file.writes_through:
            if self.file.is_intact():
                return load_mapped, (len(self.block), *self.file)
        elif len(self.block) and self.block.is_shared():
            return load_shared, (self.block,)
        return self.__reduce_ex__(pickle.DEFAULT_PROTOCOL)


ForkingPickler.register(_Bytes, _Bytes.for_process)


def load_bytes(data: Any) -> Tensor:
    """Return a block that travelled as bytes. A writable buffer is not copied."""
    return block_over(data)


def load_shared(block: Tensor) -> Tensor:
    """Return a block that torch has sent as a handle."""
    return block


def load_mapped(nbytes: int, path: str, identity: Identity, *how: bool) -> tuple[Tensor, Any]:
    """Return a block that travelled as the path of its file."""
    return map_block(path, identity, nbytes, "r+"), BackingFile(path, identity, *how)
