"""Checks the heaps that hold strings. HDF5 has no checksum there, and can loop on a bad one."""

from __future__ import annotations

import os
import struct
from typing import Any

import numpy as np

_REFERENCE = np.dtype([("length", "<u4"), ("heap", "<u8"), ("number", "<u4")])
_HEADER = struct.Struct("<4s4xQ")
_OBJECT = struct.Struct("<H6xQ")
_REFERENCES_PER_READ = 1 << 16


def heaps_are_sound(dataset: Any) -> bool:
    """Tell whether HDF5 can walk each heap that a dataset of variable-length items refers to.

    Only an unchunked dataset of a plain, read-only file can be looked at. Any other passes.
    """
    file, start = dataset.file, dataset.id.get_offset()
    is_plain = file.driver == "sec2" and file.mode == "r" and not file.userblock_size
    if not is_plain or start is None or file.id.get_create_plist().get_sizes() != (8, 8):
        return True
    descriptor, heaps = file.id.get_vfd_handle(), set()
    end, step = (
        start + dataset.size * _REFERENCE.itemsize,
        _REFERENCES_PER_READ * _REFERENCE.itemsize,
    )
    file_size = os.fstat(descriptor).st_size
    if end > file_size:
        return False
    for at in range(start, end, step):
        references = np.frombuffer(os.pread(descriptor, min(step, end - at), at), _REFERENCE)
        heaps.update(np.unique(references["heap"]).tolist())
    return all(_is_sound(descriptor, heap, file_size) for heap in heaps if heap)


def _is_sound(descriptor: int, start: int, file_size: int) -> bool:
    if start + _HEADER.size > file_size:
        return False
    magic, size = _HEADER.unpack(os.pread(descriptor, _HEADER.size, start))
    if magic != b"GCOL" or start + size > file_size:
        return False
    heap, at = os.pread(descriptor, size, start), _HEADER.size
    while at + _OBJECT.size <= size:
        number, length = _OBJECT.unpack_from(heap, at)
        # Number 0 is the free space, whose length includes its header.
        taken = _OBJECT.size + (length + 7) // 8 * 8 if number else length
        if not taken:
            return False
        at += taken
    return bool(at <= size)
