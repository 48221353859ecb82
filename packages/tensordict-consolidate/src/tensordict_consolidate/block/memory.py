"""Where a block comes from: fresh memory, a buffer or a file."""

from __future__ import annotations

import contextlib
import mmap
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tensordict_consolidate.common.dtypes import CPU
from tensordict_consolidate.common.files import Identity, identity_of
from tensordict_consolidate.common.mapped import Access, bytes_of, map_file
from tensordict_core.backend import moved_names

# From here on page faults cost more than the copy, and huge pages take most of them away.
# A virtual machine that hands free memory back to its host makes their first use dear again.
_HUGE_BYTES = 8 << 20
_WIDEST_DTYPE = 16


class BackingFile(NamedTuple):
    """The file that a block was written to or read from, and how it was written."""

    path: str
    identity: Identity | None
    writes_through: bool
    has_checksums: bool
    was_locked: bool

    def is_intact(self) -> bool:
        """Tell whether the path still leads to that file."""
        return identity_of(self.path) == self.identity


def allocate(
    nbytes: int, device: torch.device = CPU, *, shared: bool = False, pinned: bool = False
) -> Tensor:
    """Return a block of zeros, so that no padding carries old memory into a file or a message."""
    if device.type != "cpu" or pinned:
        return torch.zeros(nbytes, dtype=torch.uint8, device=device, pin_memory=pinned)
    if nbytes >= _HUGE_BYTES and hasattr(mmap, "MADV_HUGEPAGE"):
        pages = mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        with contextlib.suppress(OSError):  # The kernel may have been built without them.
            pages.madvise(mmap.MADV_HUGEPAGE)
        block = torch.frombuffer(pages, dtype=torch.uint8)
    else:
        block = torch.zeros(nbytes, dtype=torch.uint8, device=CPU)
    return block.share_memory_() if shared else block


def block_over(buffer: Any) -> Tensor:
    """Return the bytes of a buffer as a block: a view if it is writable and aligned, or a copy."""
    data = memoryview(buffer).cast("B")
    if len(data) and not data.readonly:
        block = torch.frombuffer(data, dtype=torch.uint8)
        if block.data_ptr() % _WIDEST_DTYPE == 0:
            return block
    block = allocate(len(data))
    block.numpy().data[:] = data
    return block


def map_block(path: str, identity: Identity | None, nbytes: int, access: Access) -> Tensor:
    """Return the start of a file as a block.

    Raises:
        FormatError: If another file has taken the place of the one with that identity.
    """
    return bytes_of(map_file(path, nbytes, access, identity)) if nbytes else allocate(0)


__getattr__ = moved_names(__name__)
