"""Tensors and tensordicts in memory-mapped files."""

from typing import TYPE_CHECKING

from tensordict._loading import on_first_use

if TYPE_CHECKING:
    from tensordict_consolidate import MemoryMappedTensor, memmap
else:
    __getattr__, __dir__ = on_first_use(__name__)

__all__ = ["MemoryMappedTensor", "memmap"]
