"""Maps files and anonymous memory as torch storages, and remembers where each came from.

The origin is kept on the storage, so that every view of it, however it was made, knows it.
A mapped file holds no descriptor open.
"""

from __future__ import annotations

import errno
import mmap
import os
import stat
import sys
from collections.abc import Callable, Sequence
from multiprocessing.heap import Arena
from multiprocessing.reduction import ForkingPickler
from typing import Any, Literal, NamedTuple, Self, cast

import torch
from torch import Tensor, UntypedStorage

from tensordict_consolidate.common.dtypes import aligned
from tensordict_consolidate.common.errors import TruncatedError
from tensordict_consolidate.common.files import Identity, identity_of
from tensordict_core.backend import write_count

Mode = Literal["r", "r+"] | None
Recipe = tuple[Callable[..., UntypedStorage], tuple[Any, ...]]

_LINUX_MAP_NORESERVE = 0x4000
_DESCRIPTORS = "/proc/self/fd"
_HAS_DESCRIPTORS = sys.platform == "linux" and os.path.isdir(_DESCRIPTORS)


class FileOrigin(NamedTuple):
    """The file behind a storage. Writes reach it if it is ``shared``, else they are private."""

    path: str
    shared: bool
    # None where there is nothing to map, because the tensor is empty.
    identity: Identity | None

    def is_current(self) -> bool:
        """Tell whether the path still names the file that was mapped."""
        return self.identity is None or self.is_at(self.path)

    def is_at(self, path: str) -> bool:
        """Tell whether ``path`` is a name of the file that was mapped."""
        return self.identity is not None and identity_of(path) == self.identity


class ArenaOrigin(NamedTuple):
    """A place in a block of anonymous memory, which another process reaches by a handle."""

    arena: Arena
    start: int


Origin = FileOrigin | ArenaOrigin


class MappedStorage(UntypedStorage):
    """The storage of a mapping. Even a plain tensor over it reaches a worker by reference."""

    _origin: Origin | None = None
    _address = 0
    # The tensor that was made over it, whose count of writes its views share.
    first_view: Callable[[], Tensor | None] | None = None

    def origin(self) -> Origin | None:
        """Return where the memory comes from."""
        # torch can move a storage to other memory, and the Python object stays.
        return self._origin if self._address == self.data_ptr() else None

    def is_shared(self) -> bool:
        """Tell whether another process that receives this storage shares its writes."""
        origin = self.origin()
        if isinstance(origin, FileOrigin):
            return origin.shared and origin.is_current()
        return origin is not None

    def share_memory_(self, *args: Any, **kwargs: Any) -> Self:
        """Return this storage. Moving it to other memory would part it from its file."""
        return self

    def new(self) -> UntypedStorage:
        """Return an empty storage. torch's own method crashes on a mapping."""
        return UntypedStorage(0, device="cpu")

    def clone(self) -> UntypedStorage:
        """Return a copy in ordinary memory."""
        copy = UntypedStorage(self.nbytes(), device="cpu")
        copy.copy_(self)
        return copy

    def __reduce__(self) -> Any:
        return cast(Any, self.clone()).__reduce__()

    def reference(self, view: Tensor | None, between_processes: bool) -> Recipe | None:
        """Return how to map the same values again, if there is a way."""
        origin = self.origin()
        if isinstance(origin, ArenaOrigin):
            return (map_arena, (*origin, self.nbytes())) if between_processes else None
        if origin is None or not origin.is_current():
            return None
        # Pointing a tensor at its storage counts as its first write.
        if origin.shared or (view is not None and write_count(view) <= 1):
            return map_file, (origin.path, self.nbytes(), None if origin.shared else "r")
        return None


def _send(storage: MappedStorage) -> Recipe:
    view = None if storage.first_view is None else storage.first_view()
    return storage.reference(view, True) or (_same, (storage.clone(),))


def _same(storage: UntypedStorage) -> UntypedStorage:
    return storage


ForkingPickler.register(MappedStorage, _send)


def origin_of(tensor: Tensor) -> Origin | None:
    """Return the file or the anonymous block that ``tensor`` views, if it was mapped here."""
    if tensor.layout is not torch.strided or not tensor.is_cpu:
        return None
    storage = tensor.untyped_storage()
    return storage.origin() if isinstance(storage, MappedStorage) else None


def check_mode(mode: Mode) -> None:
    """Raise ``ValueError`` for an unknown way to map a file."""
    if mode not in (None, "r", "r+"):
        raise ValueError(f"mode must be None, 'r' or 'r+', got {mode!r}.")


def map_file(path: str, nbytes: int, mode: Mode, known_as: str | None = None) -> UntypedStorage:
    """Map the first ``nbytes`` of an existing file. The file is never made or grown.

    ``known_as`` is another name of the file, if that is the one that will last.
    """
    if not nbytes:
        return _tagged(
            UntypedStorage(0, device="cpu"), FileOrigin(known_as or path, mode != "r", None)
        )
    descriptor, shared = _open(path, mode)
    try:
        found = os.fstat(descriptor)
        if not stat.S_ISREG(found.st_mode) or found.st_size < nbytes:
            raise TruncatedError(path, f"it is not a file of at least {nbytes} bytes")
        # torch opens the file again, and would make or grow one that a writer has just replaced.
        name = f"{_DESCRIPTORS}/{descriptor}" if _HAS_DESCRIPTORS else path
        try:
            storage = cast(Any, UntypedStorage).from_file(name, shared, nbytes)
        except RuntimeError as error:
            if shared or sys.platform != "linux":
                raise OSError(f"Cannot map {path}: {error}") from None
            # By default, Linux refuses a copy-on-write mapping that is larger than memory.
            storage = _over(mmap.mmap(descriptor, nbytes, mmap.MAP_PRIVATE | _LINUX_MAP_NORESERVE))
    finally:
        os.close(descriptor)
    return _tagged(storage, FileOrigin(known_as or path, shared, (found.st_dev, found.st_ino)))


def _open(path: str, mode: Mode) -> tuple[int, bool]:
    """Return a descriptor, and whether it is open for writing."""
    # Opening a pipe would wait for its other end.
    flags = getattr(os, "O_NONBLOCK", 0)
    if mode != "r":
        try:
            return os.open(path, os.O_RDWR | flags), True
        except OSError as error:
            if error.errno not in (errno.EACCES, errno.EPERM, errno.EROFS):
                raise
            if mode == "r+":
                raise PermissionError(
                    error.errno, "mode='r+' needs a writable file", path
                ) from None
    return os.open(path, os.O_RDONLY | flags), False


def is_writable(path: str) -> bool:
    """Tell whether this process may write to a file or directory."""
    return os.access(path, os.W_OK, effective_ids=os.access in os.supports_effective_ids)


def map_anonymous(sizes: Sequence[int]) -> list[UntypedStorage]:
    """Return one zeroed storage per size, all in one block, so that they need one handle."""
    starts, total = [], 0
    for nbytes in sizes:
        starts.append(total)
        total += aligned(nbytes)
    arena = Arena(max(total, 1))
    return [map_arena(arena, start, nbytes) for start, nbytes in zip(starts, sizes, strict=True)]


def map_arena(arena: Arena, start: int, nbytes: int) -> UntypedStorage:
    """Return part of an anonymous block as a storage of its own."""
    part = memoryview(arena.buffer)[start : start + nbytes]
    storage = _over(part) if nbytes else UntypedStorage(0, device="cpu")
    return _tagged(storage, ArenaOrigin(arena, start))


def spare_mappings() -> int:
    """Return how many more files this process should map, given the limit of the system."""
    try:
        with open("/proc/sys/vm/max_map_count") as limit, open("/proc/self/maps", "rb") as used:
            # The allocator and the threads need mappings too.
            return max(0, int(limit.read()) * 7 // 8 - sum(1 for _ in used))
    except OSError:
        return sys.maxsize


def _over(buffer: mmap.mmap | memoryview) -> UntypedStorage:
    return torch.frombuffer(buffer, dtype=torch.uint8).untyped_storage()


def _tagged(storage: UntypedStorage, origin: Origin) -> UntypedStorage:
    storage.__class__ = MappedStorage
    assert isinstance(storage, MappedStorage)
    storage._origin, storage._address = origin, storage.data_ptr()
    return storage
