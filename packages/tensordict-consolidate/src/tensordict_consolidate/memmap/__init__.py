"""The memmap directory: one file of raw bytes per tensor, mapped into memory."""

from tensordict_consolidate.memmap._extend import make_memmap, make_memmap_from_tensor
from tensordict_consolidate.memmap._load import load, load_memmap, open_memmap
from tensordict_consolidate.memmap._save import (
    allocate_memmap,
    memmap,
    memmap_,
    memmap_like,
    save,
    write_memmap,
)
from tensordict_consolidate.memmap._tensor import MemoryMappedTensor

__all__ = [
    "MemoryMappedTensor",
    "allocate_memmap",
    "load",
    "load_memmap",
    "make_memmap",
    "make_memmap_from_tensor",
    "memmap",
    "memmap_",
    "memmap_like",
    "open_memmap",
    "save",
    "write_memmap",
]
