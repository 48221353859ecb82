"""Where a block comes from: fresh memory, a buffer or a file."""

from __future__ import annotations

import contextlib
import mmap
import threading
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tensordict_consolidate.common.dtypes import CPU
from tensordict_consolidate.common.files import Identity, identity_of
from tensordict_consolidate.common.mapped import (
    Access,
    FileOrigin,
    bytes_of,
    first_bytes,
    map_descriptor,
    map_file,
)
from tensordict_consolidate.common.sources import Source
from tensordict_core.backend import moved_names

# From here on page faults cost more than the copy, and huge pages take most of them away.
# A virtual machine that hands free memory back to its host makes their first use dear again.
_HUGE_BYTES = 8 << 20
_WIDEST_DTYPE = 16
_REQUEST_BYTES = 64 << 10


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


def block_over(data: memoryview, dtype: torch.dtype = torch.uint8) -> Tensor:
    """Return the bytes of a buffer as a block: a view if it is writable and aligned, or a copy."""
    if data and (len(data) < _HUGE_BYTES or not data.readonly):
        block = torch.frombuffer(bytearray(data) if data.readonly else data, dtype=dtype)
        if block.data_ptr() % _WIDEST_DTYPE == 0:
            return block
    block = allocate(len(data))
    block.numpy().data[:] = data
    return block.view(dtype) if len(data) else block


class Download:
    """A block that is filled from a source as its parts are needed. No part is fetched twice."""

    def __init__(self, source: Source, nbytes: int) -> None:
        self.source, self.block = source, allocate(nbytes)
        self._missing = [(0, nbytes)]
        self._lock = threading.Lock()

    def fetch(self, start: int, stop: int) -> None:
        """Make sure that the block has these bytes."""
        # Small neighbours come along, as a request costs more than they do.
        start, stop = start - start % _REQUEST_BYTES, stop + -stop % _REQUEST_BYTES
        with self._lock:
            for first, last in [gap for gap in self._missing if gap[0] < stop and start < gap[1]]:
                low, high = max(first, start), min(last, stop)
                self.source.read_into(self.block.numpy()[low:high], low)
                self.source.check_unchanged()
                self._missing.remove((first, last))
                self._missing += [gap for gap in ((first, low), (high, last)) if gap[0] < gap[1]]


def map_block(
    file: str | Source, identity: Any, access: Access, known_as: str, nbytes: int, end: int = 0
) -> tuple[Tensor, Any]:
    """Return the first ``nbytes`` of a file as a block, and a buffer of its bytes up to ``end``.

    The other arguments are those of ``map_file``.

    Raises:
        FormatError: If another file has taken the place of the one with that identity.
    """
    if not (size := max(nbytes, end)):
        return allocate(0), None
    if isinstance(file, str):
        storage = map_file(file, size, access, identity, known_as)
    else:
        origin = FileOrigin(known_as, False, identity)
        storage = map_descriptor(file.fileno(), known_as, size, access, origin)
    if size == nbytes:
        return bytes_of(storage), None
    block = bytes_of(first_bytes(storage, nbytes)) if nbytes else allocate(0)
    return block, bytes_of(storage).numpy().data


__getattr__ = moved_names(__name__)
