"""Cells for the objects that go with tensors which other processes see."""

from __future__ import annotations

import contextlib
import os
import pickle
import struct
import sys
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from multiprocessing import reduction
from typing import Any

from tensordict_core._cells import Cells, StoredCells, read_cells, shared_lists
from tensordict_core._containers.object_values import same_object
from tensordict_core._registry import containers

with contextlib.suppress(ImportError):  # Windows has none.
    import fcntl

# The file starts with the number of writes so far, and the end of the space that is taken.
_HEADER = struct.Struct("=2Q")
# Of one cell: the write that it last took (0 for none), and its pickle's start, size and room.
_SLOT = struct.Struct("=4Q")


class FixedCells(StoredCells):
    """Objects that no write can change, because it would not reach those who see the tensors.

    Args:
        cells: The objects.
        reason: Why they cannot change and what to do instead, as whole sentences.
    """

    def __init__(self, cells: Cells, reason: str) -> None:
        self._cells, self._reason = cells, reason

    def __len__(self) -> int:
        return len(self._cells)

    def read(self, positions: Sequence[int]) -> list[Any]:
        """Return the objects at some positions."""
        return read_cells(self._cells, positions)

    def check(self, positions: Sequence[int], values: Sequence[Any]) -> None:
        """Refuse any object but the one that is there."""
        if not all(same_object(a, b, True) for a, b in zip(self.read(positions), values)):
            raise RuntimeError(self._reason)

    write = check

    def check_spread(self, count: int, values: Sequence[Any]) -> None:
        """Refuse."""
        raise RuntimeError(self._reason)

    def for_pickle(self, rows: Callable[[], list[Any]], to_process: bool) -> Cells:
        """Return the rows. They stay fixed in a process that gets the same tensors."""
        return _SentFixedCells(rows(), self._reason) if to_process else rows()


class _SentFixedCells(FixedCells):
    def __reduce__(self) -> tuple[Any, ...]:
        return FixedCells, (self._cells, self._reason)


class _Process:
    """What the heaps of one process have in common."""

    # A record lock belongs to the process, so its threads need a lock of their own.
    lock = threading.RLock()
    forks = 0


def _before_fork() -> None:
    _Process.forks += 1


def _in_forked_child() -> None:
    _Process.lock = threading.RLock()


class _Heap:
    """A file without a name, which lives as long as some process has it open."""

    def __init__(self, descriptor: int | None = None) -> None:
        self._forks = _Process.forks
        self._was_sent = descriptor is not None
        if descriptor is None:
            descriptor = _anonymous_file()
            os.pwrite(descriptor, _HEADER.pack(0, _HEADER.size), 0)
        self.descriptor = descriptor
        weakref.finalize(self, _close, descriptor).atexit = False

    def is_private(self) -> bool:
        """Tell whether no other process can have it."""
        return not self._was_sent and self._forks == _Process.forks

    def header(self) -> tuple[int, int]:
        return _HEADER.unpack(os.pread(self.descriptor, _HEADER.size, 0))

    def put(self, data: bytes, start: int) -> None:
        view = memoryview(data)
        while view:
            done = os.pwrite(self.descriptor, view, start)
            view, start = view[done:], start + done

    def get(self, size: int, start: int) -> bytes:
        # Space that was taken and never written lies past the end of the file.
        return os.pread(self.descriptor, size, start).ljust(size, b"\0")

    def reserve(self, size: int) -> int:
        """Return the start of ``size`` new bytes of zeros."""
        with self.locked():
            writes, end = self.header()
            self.put(_HEADER.pack(writes, end + size), 0)
        return end

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        with _Process.lock:
            fcntl.lockf(self.descriptor, fcntl.LOCK_EX)
            try:
                yield
            finally:
                fcntl.lockf(self.descriptor, fcntl.LOCK_UN)


def _anonymous_file() -> int:
    if sys.platform == "linux":
        return os.memfd_create("tensordict-objects")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


def _close(descriptor: int) -> None:
    # Closing any descriptor of a file ends the lock that another thread has on it.
    with _Process.lock:
        os.close(descriptor)


class SharedCells(StoredCells):
    """Objects in shared memory. Each process keeps them in a list, and learns of others' writes.

    Only an object that is written gets pickled. It takes the place of the one before it if it fits.
    """

    def __init__(self, heap: _Heap, values: list[Any], table: int | None = None) -> None:
        self._heap, self._values = heap, values
        self._table = heap.reserve(len(values) * _SLOT.size) if table is None else table
        # The write that each object of the list came from.
        self._seen: dict[int, int] = {}

    def __len__(self) -> int:
        return len(self._values)

    def _slot(self, at: int) -> tuple[int, ...]:
        return _SLOT.unpack(self._heap.get(_SLOT.size, self._table + at * _SLOT.size))

    def read(self, positions: Sequence[int]) -> list[Any]:
        """Return the objects at some positions."""
        heap, seen = self._heap, self._seen
        if heap.header()[0] and not heap.is_private():
            with heap.locked():
                for at in positions:
                    write, start, size, _ = self._slot(at)
                    if write != seen.get(at, 0):
                        self._values[at], seen[at] = pickle.loads(heap.get(size, start)), write
        return read_cells(self._values, positions)

    def check(self, positions: Sequence[int], values: Sequence[Any]) -> None:
        """Refuse an object that cannot be pickled."""
        _pickles(values)

    def write(self, positions: Sequence[int], values: Sequence[Any]) -> None:
        """Store one object at each position."""
        heap, pickles = self._heap, _pickles(values)
        with heap.locked():
            write, end = heap.header()
            write += 1
            # First, so that a writer that dies leaves no slot in space that counts as free.
            heap.put(_HEADER.pack(write, end + 2 * sum(map(len, pickles))), 0)
            for at, value, data in zip(positions, values, pickles, strict=True):
                _, start, _, room = self._slot(at)
                if len(data) > room:
                    start, room = end, min(len(data) + room, 2 * len(data))
                    end += room
                heap.put(data, start)
                heap.put(_SLOT.pack(write, start, len(data), room), self._table + at * _SLOT.size)
                self._values[at], self._seen[at] = value, write
            heap.put(_HEADER.pack(write, end), 0)

    def check_spread(self, count: int, values: Sequence[Any]) -> None:
        """Refuse once another process may have the entry, which would not learn of the change."""
        if not self._heap.is_private():
            super().check_spread(count, values)
        _pickles(values)

    def for_pickle(self, rows: Callable[[], list[Any]], to_process: bool) -> Cells | None:
        """Return the rows, unless another process is to share them."""
        return None if to_process else rows()

    def spread(self, count: int) -> StoredCells:
        """Return ``count`` cells that hold the only object of these."""
        return SharedCells(self._heap, self._values * count)


def _pickles(values: Sequence[Any]) -> list[bytes]:
    try:
        return [pickle.dumps(value, pickle.HIGHEST_PROTOCOL) for value in values]
    except (AttributeError, TypeError, pickle.PicklingError) as error:
        raise RuntimeError(
            f"An object in shared memory reaches other processes as a pickle, but: {error}"
        ) from error


def share_objects(columns: Sequence[Any]) -> None:
    """Let other processes see what is written into these entries, and they what others write."""
    heap = None
    shared: dict[int, StoredCells] = {}
    for column in columns:
        cells = column._own_cells()
        if not isinstance(cells, list):
            continue
        if sys.platform == "win32":
            shared[id(cells)] = FixedCells(cells, _NOT_ON_WINDOWS)
        elif id(cells) not in shared:
            heap = heap or _Heap()
            shared[id(cells)] = shared_lists[id(cells)] = SharedCells(heap, cells)
        column._move_cells(shared[id(cells)])


_NOT_ON_WINDOWS = (
    "On Windows, objects in shared memory cannot change. Use a memmap directory, which shares them."
)


def _send_heap(heap: _Heap) -> tuple[Any, ...]:
    heap._was_sent = True
    return _receive_heap, (reduction.DupFd(heap.descriptor),)


def _receive_heap(duplicate: Any) -> _Heap:
    return _Heap(duplicate.detach())


def _send_cells(cells: SharedCells) -> tuple[Any, ...]:
    return SharedCells, (cells._heap, cells._values, cells._table), {"_seen": cells._seen}


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_child=_in_forked_child)
    reduction.ForkingPickler.register(_Heap, _send_heap)
    reduction.ForkingPickler.register(SharedCells, _send_cells)

containers.share_objects = share_objects
