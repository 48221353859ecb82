"""Tensors and tensordicts in memory-mapped files."""

from tensordict_consolidate import MemoryMappedTensor, memmap

__all__ = ["MemoryMappedTensor", "memmap"]
