"""The memmap directory, with one file of raw bytes per tensor, and its zip archive."""

from tensordict_consolidate.memmap._append import append_memmap
from tensordict_consolidate.memmap._extend import add_tensor, make_memmap
from tensordict_consolidate.memmap._load import load, load_memmap, open_memmap, read_memmap
from tensordict_consolidate.memmap._packing import (
    is_memmap_archive,
    pack_memmap,
    refresh_archive_checksums,
    unpack_memmap,
)
from tensordict_consolidate.memmap._save import convert_to_memmap, memmap, save, write_memmap
from tensordict_consolidate.memmap._tensor import MemoryMappedTensor

__all__ = [
    "MemoryMappedTensor",
    "add_tensor",
    "append_memmap",
    "convert_to_memmap",
    "is_memmap_archive",
    "load",
    "load_memmap",
    "make_memmap",
    "memmap",
    "open_memmap",
    "pack_memmap",
    "read_memmap",
    "refresh_archive_checksums",
    "save",
    "unpack_memmap",
    "write_memmap",
]
