"""How a description and a block go into a pickle."""

from __future__ import annotations

import pickle
from multiprocessing.reduction import ForkingPickler
from typing import Any, SupportsIndex

import torch
from torch import Size, Tensor

from tensordict_consolidate.block import document
from tensordict_consolidate.block.layout import Description, Frame, Layout
from tensordict_consolidate.block.memory import BackingFile, block_over, map_block
from tensordict_consolidate.common.dtypes import DTYPES
from tensordict_consolidate.common.errors import TruncatedError, UnstorableError
from tensordict_consolidate.common.files import Identity
from tensordict_consolidate.common.mapped import MappedStorage, plain_alias
from tensordict_core.backend import bytes_to_pickle, is_torch_save, name_of_class

_VERSION = 2
_SOURCE = "the pickle"


def to_state(description: Description, protocol: int) -> tuple[Any, ...] | None:
    """Return a description in types that ``torch.load(weights_only=True)`` takes, if it can."""
    layout, frames, objects = description
    try:
        head = document.write_head(layout, frames).decode("latin-1")
    except UnstorableError:
        return None
    classes = [name_of_class(f.cls, protocol) if isinstance(f.cls, type) else f.cls for f in frames]
    if is_torch_save(protocol):
        objects = list(map(list, objects))
    return _VERSION, head, classes, objects


def from_state(state: tuple[Any, ...], nbytes: int) -> Description:
    """Undo ``to_state``, for a block of that size. No frame is locked.

    Raises:
        pickle.UnpicklingError: If a later release made the pickle.
    """
    if state[0] == _VERSION:
        _, head, classes, objects = state
        layout, frames = document.read_head(head.encode("latin-1"), _SOURCE)
        frames = tuple([Frame(*frame[:3], False, cls) for frame, cls in zip(frames, classes)])
    elif state[0] == 1:
        _, tree, records, slabs, objects, size = state
        frames = tuple(
            Frame(Size(batch), names and tuple(names), device and torch.device(device), False, cls)
            for batch, names, device, _, cls in records
        )
        slabs = [(DTYPES[dtype], Size(shape), rows, start) for dtype, shape, rows, start in slabs]
        layout = Layout(tree, slabs, size, len(frames), _SOURCE)
    else:
        raise pickle.UnpicklingError(
            f"This consolidated tensordict was pickled in version {state[0]} of the format. "
            "Upgrade tensordict-consolidate."
        )
    if nbytes != layout.nbytes:
        raise TruncatedError(_SOURCE, f"its block has {nbytes} bytes, not {layout.nbytes}")
    return Description(layout, frames, objects)


def for_pickle(
    block: Tensor, dtype: torch.dtype, file: BackingFile | None, protocol: int
) -> object:
    """Return what to pickle in place of a block. It loads as a tensor, or a tensor and a file."""
    if block.is_cpu and not is_torch_save(protocol):  # That can store and map only tensors.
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
        return load_bytes, (bytes_to_pickle(self.block, int(protocol)),)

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
    return block_over(memoryview(data).cast("B"))


def load_shared(block: Tensor) -> Tensor:
    """Return a block that torch has sent as a handle."""
    return block


def load_mapped(nbytes: int, path: str, identity: Identity, *how: bool) -> tuple[Tensor, Any]:
    """Return a block that travelled as the path of its file."""
    return map_block(path, identity, "r+", path, nbytes)[0], BackingFile(path, identity, *how)
