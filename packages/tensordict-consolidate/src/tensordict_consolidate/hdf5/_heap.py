"""Checks the heaps that hold strings. HDF5 has no checksum there, and can loop on a bad one.

Only the library knows which heaps a read will visit. So such a read is done on a second opening of
the file, whose bytes pass through Python, where each heap is checked as it is fetched.
"""

from __future__ import annotations

import contextlib
import os
import struct
import weakref
from collections.abc import Callable
from typing import Any

from tensordict_consolidate.common.extras import extra
from tensordict_consolidate.common.sources import Source

_MAGIC = b"GCOL\x01\0\0\0"
_HEADER = struct.Struct("<8xQ")
_OBJECT = struct.Struct("<H6xQ")


class DamagedHeapError(Exception):
    """HDF5 could not walk a heap to its end."""


class _WatchedBytes(Source):
    def __init__(self, name: str, size: int, read: Callable[[int, int], bytes]) -> None:
        self.name, self.size, self._read = name, size, read

    def _fetch(self, start: int, count: int) -> bytes:
        data = self._read(start, count)
        if data.startswith(_MAGIC) and len(data) >= _HEADER.size:
            (size,) = _HEADER.unpack_from(data)
            if start + size > self.size or not _is_sound(self._read(start, size)):
                raise DamagedHeapError("the heap that holds its items is damaged")
        return data


def _is_sound(heap: bytes) -> bool:
    at = _HEADER.size
    while at + _OBJECT.size <= len(heap):
        number, length = _OBJECT.unpack_from(heap, at)
        # Number 0 is the free space, whose length includes its header.
        taken = _OBJECT.size + (length + 7) // 8 * 8 if number else length
        if not taken:
            return False
        at += taken
    return at <= len(heap)


class HeapGuard:
    """Does the reads of variable-length items for one open file, and for those that it links to.

    Args:
        source: The bytes of the file, if it has no path.
    """

    def __init__(self, source: Source | None = None) -> None:
        self._source = source
        self._twins: dict[Any, Any] = {}
        # HDF5 must not call into Python after Python has ended.
        self.close = weakref.finalize(self, _close_all, self._twins)

    def read(self, node: Any, read: Callable[[Any], Any]) -> Any:
        """Return ``read(node)``, or raise ``DamagedHeapError``."""
        file, number = node.file, node.id.fileno
        if file.mode == "r" and not file.swmr_mode:
            if number not in self._twins:
                self._twins[number] = self._twin(file)
            return read(self._twins[number][node.name] if self._twins[number] else node)
        # The file changes, so its twin is good for one trial only. Some refuse a second opening.
        with contextlib.suppress(OSError, KeyError, RuntimeError):
            file.flush()
            if node.name and (twin := self._twin(file)) is not None:
                with twin:
                    read(twin[node.name])
        return read(node)

    def _twin(self, file: Any) -> Any:
        if file.id.get_create_plist().get_sizes()[1] != 8:
            return None
        if self._source is not None:
            watched = _WatchedBytes(file.filename, self._source.size, self._source.read_at)
        elif file.driver == "sec2" and hasattr(os, "pread"):
            handle = file.id.get_vfd_handle()
            size = os.fstat(handle).st_size
            watched = _WatchedBytes(file.filename, size, lambda at, n: os.pread(handle, n, at))
        else:
            return None
        return extra("h5py").File(watched, "r")


def _close_all(twins: dict[Any, Any]) -> None:
    for twin in filter(None, twins.values()):
        twin.close()
