"""The one mapped storage: a file, or anonymous memory, that torch takes for its own.

The origin is kept on the storage, so that every view of it, however it was made, knows it.
A mapped file holds no descriptor open.
"""

from __future__ import annotations

import bisect
import contextlib
import errno
import functools
import mmap
import os
import stat
import sys
import warnings
from collections.abc import Callable, Iterable, Sequence
from multiprocessing.heap import Arena
from multiprocessing.reduction import ForkingPickler
from typing import Any, Literal, NamedTuple, Self, TypeAlias, cast

import numpy as np
import torch
from torch import Tensor, UntypedStorage
from torch.multiprocessing.reductions import reduce_storage

from tensordict_consolidate.common.dtypes import CPU, aligned
from tensordict_consolidate.common.errors import FormatError, TruncatedError
from tensordict_consolidate.common.files import Identity, identity_of, stamp_of
from tensordict_core.backend import write_count

# Writes reach the file ("r+"), stay in this process ("r"), or reach it if it is writable (None).
Mode: TypeAlias = Literal["r", "r+"] | None
# With "read", a write is a fault. Unlike "r", it counts against no limit on memory.
Access: TypeAlias = Mode | Literal["read"]
Recipe: TypeAlias = tuple[Callable[..., UntypedStorage], tuple[Any, ...]]

_LINUX_MAP_NORESERVE = 0x4000
_DESCRIPTORS = "/proc/self/fd"
_MAPPINGS = "/proc/self/maps"
_PAGES = "/proc/self/pagemap"
_PAGES_AT_ONCE = 1 << 20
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
    """The storage of a mapping. Even a plain tensor over it reaches a worker by reference.

    A slice of the storage has this class too, but no origin.
    """

    _origin: Origin | None = None
    _address = 0
    # Core reads this: two mappings of one file overlap, though their addresses do not.
    file_identity: Identity | None = None
    # That of the witness, when the file was last found in its place.
    _stamp: object = None
    # The tensor that was made over it, whose count of writes its views share.
    first_view: Callable[[], Tensor | None] | None = None

    def origin(self) -> Origin | None:
        """Return where the memory comes from."""
        # torch can move a storage to other memory, and the Python object stays.
        return self._origin if self._address == self.data_ptr() else None

    @property
    def writes_through(self) -> bool:
        """Whether a write to this storage changes a file."""
        origin = self.origin()
        return isinstance(origin, FileOrigin) and origin.shared

    @functools.cached_property
    def _witness(self) -> str | None:
        """The file that every save renews if it replaces this one, where writes reach a file."""
        origin = self._origin
        if not (isinstance(origin, FileOrigin) and origin.shared and origin.identity):
            return None
        meta = os.path.join(os.path.dirname(origin.path), "meta.json")
        return meta if origin.path.endswith(".memmap") and os.path.exists(meta) else origin.path

    def was_replaced(self) -> bool:
        """Tell whether writes go to a file that a save, by any process, has put out of its place.

        One that was only moved or removed does not count: no reader expects those writes.
        """
        if self._witness is None:
            return False
        path, _, identity = cast(FileOrigin, self._origin)
        found = identity_of(path)
        return found != identity and (found is not None or os.path.exists(self._witness))

    @staticmethod
    def any_replaced(storages: Iterable[UntypedStorage]) -> bool:
        """Ask ``was_replaced`` of many, with one system call for a folder that has not changed."""
        stamps: dict[str, object] = {}
        for storage in storages:
            if type(storage) is MappedStorage and (witness := storage._witness):
                stamp = stamps.get(witness) or stamps.setdefault(witness, stamp_of(witness))
                if stamp is None or stamp != storage._stamp:
                    if storage.was_replaced():
                        return True
                    storage._stamp = stamp
        return False

    def check_current(self) -> None:
        """Refuse a write that nobody who opens the path would find."""
        if self.was_replaced():
            raise lost_write(cast(FileOrigin, self._origin).path)

    def is_shared(self) -> bool:
        """Tell whether another process that receives this storage shares its writes."""
        origin = self.origin()
        if isinstance(origin, FileOrigin):
            return origin.shared and origin.is_current()
        return origin is not None or bool(cast(Any, super()).is_shared())

    def share_memory_(self, *args: Any, **kwargs: Any) -> Self:
        """Move a private mapping to shared memory. Any other is shared already, and never moves."""
        origin = self.origin()
        if origin is None or (isinstance(origin, FileOrigin) and not origin.shared):
            cast(Any, super()).share_memory_(*args, **kwargs)
        elif isinstance(origin, FileOrigin) and not origin.is_current():
            raise RuntimeError(
                f"These tensors map a file that is no longer at {origin.path}, so no other "
                "process can reach them. Share a clone of them."
            )
        return self

    def new(self) -> UntypedStorage:
        """Return an empty storage. torch's own method crashes on a mapping."""
        return UntypedStorage(0, device="cpu")

    def clone(self) -> UntypedStorage:
        """Return a copy in ordinary memory."""
        return bytes_of(self).clone().untyped_storage()

    def __reduce__(self) -> Any:
        # ``torch.save`` comes here for the newer dtypes, and knows only torch's own classes.
        return load_storage, (plain_alias(self).untyped_storage(),)

    def reference(self, view: Tensor | None, between_processes: bool) -> Recipe | None:
        """Return how to map the same values again, if there is a way."""
        origin = self.origin()
        if isinstance(origin, ArenaOrigin):
            return (map_arena, (*origin, self.nbytes())) if between_processes else None
        if origin is None or not origin.is_current():
            return None
        # Pointing a tensor at its storage counts as its first write.
        if origin.shared or (view is not None and write_count(view) <= 1 and _is_clean(view)):
            # A stored pickle may be read on another machine, which numbers its devices otherwise.
            identity = origin.identity if between_processes else None
            return map_file, (origin.path, self.nbytes(), "r+" if origin.shared else "r", identity)
        return None


def lost_write(path: str) -> RuntimeError:
    """Return the error for a write to a mapping whose file has been replaced."""
    return RuntimeError(
        f"{path} was replaced after it was mapped, so this write would be lost. Open it again "
        "(for a directory, call memmap_refresh_()), or write to a clone()."
    )


def _is_clean(view: Tensor) -> bool:
    """Ask Linux whether the pages of a private view are still those of the file.

    torch does not count the writes that go through ``.data`` or NumPy.
    """
    storage = view.untyped_storage()
    start, nbytes = storage.data_ptr(), storage.nbytes()
    if not view.is_nested and view.numel():
        span = 1 + sum((size - 1) * step for size, step in zip(view.shape, view.stride()))
        start, nbytes = view.data_ptr(), span * view.element_size()
    pages = range(start // mmap.PAGESIZE, -(-(start + nbytes) // mmap.PAGESIZE))
    with contextlib.suppress(OSError), open(_PAGES, "rb", buffering=0) as table:
        for first in pages[::_PAGES_AT_ONCE]:
            table.seek(8 * first)
            entries = table.read(8 * min(_PAGES_AT_ONCE, pages.stop - first))
            # The top three bits say: present, swapped, backed by a file.
            flags = np.frombuffer(entries, np.uint64) >> np.uint64(61)
            if ((flags == 0b100) | (flags == 0b010)).any():
                return False
    return True


def load_storage(storage: UntypedStorage) -> UntypedStorage:
    """Return a storage that travelled by value."""
    return storage


def _send(storage: MappedStorage) -> Any:
    view = None if storage.first_view is None else storage.first_view()
    if recipe := storage.reference(view, True):
        return recipe
    if storage.writes_through:
        return load_storage, (storage.clone(),)
    return cast(Any, reduce_storage)(storage)


def _open_named_arena(size: int, name: str) -> Arena:
    arena: Any = Arena.__new__(Arena)
    arena.__setstate__((size, name))
    return cast(Arena, arena)


def _send_named_arena(arena: Any) -> Any:
    return _open_named_arena, (arena.size, arena.name)


ForkingPickler.register(MappedStorage, _send)
# On Windows a block has a name, which Python itself passes on only while a process starts.
if "__setstate__" in vars(Arena):
    ForkingPickler.register(Arena, _send_named_arena)
torch.serialization.add_safe_globals([load_storage])


def origin_of(tensor: Tensor) -> Origin | None:
    """Return the file or the anonymous block that ``tensor`` views, if it was mapped here."""
    if tensor.layout is not torch.strided or not tensor.is_cpu:
        return None
    storage = tensor.untyped_storage()
    return storage.origin() if isinstance(storage, MappedStorage) else None


def bytes_of(storage: UntypedStorage) -> Tensor:
    """Return a whole storage as a tensor of bytes."""
    return torch.empty(0, dtype=torch.uint8, device=CPU).set_(storage)


def plain_alias(storage: UntypedStorage, start: int = 0, stop: int | None = None) -> Tensor:
    """Return some bytes of a storage as a tensor whose storage is torch's own, and just those.

    It dangles if the storage moves, which one that writes through never does.
    """
    return torch.from_numpy(bytes_of(storage)[start:stop].numpy())


def first_bytes(storage: UntypedStorage, nbytes: int) -> UntypedStorage:
    """Return the start of a mapping as one of its own. torch can move it, and leave the rest."""
    origin = cast(MappedStorage, storage)._origin
    return _tagged(plain_alias(storage, 0, nbytes).untyped_storage(), cast(Origin, origin))


def map_file(
    path: str,
    nbytes: int,
    access: Access,
    identity: Identity | None = None,
    known_as: str | None = None,
) -> UntypedStorage:
    """Map the first ``nbytes`` of an existing file. The file is never made or grown.

    Args:
        path: The file.
        nbytes: How much to map.
        access: Where writes go.
        identity: That of the file which is meant, if the caller has seen it before.
        known_as: Another name of the file, if that is the one that will last.

    Raises:
        FormatError: If the file is too short, or another has taken its place.
    """
    name = known_as or path
    if not nbytes:
        shared = access in (None, "r+")
        return _tagged(UntypedStorage(0, device="cpu"), FileOrigin(name, shared, None))
    if identity is not None and identity_of(path) is None:
        raise _replaced(path)
    descriptor, shared = _open(path, access)
    try:
        found = os.fstat(descriptor)
        if identity not in (None, (found.st_dev, found.st_ino)):
            raise _replaced(path)
        if not stat.S_ISREG(found.st_mode) or found.st_size < nbytes:
            raise TruncatedError(path, f"it is not a file of at least {nbytes} bytes")
        origin = FileOrigin(name, shared, (found.st_dev, found.st_ino))
        return map_descriptor(descriptor, path, nbytes, access, origin)
    finally:
        os.close(descriptor)


def map_descriptor(
    descriptor: int, path: str, nbytes: int, access: Access, origin: FileOrigin
) -> UntypedStorage:
    """Act as ``map_file``, for a file that is open and is known to be long enough."""
    if access != "read":
        return _tagged(_map(path, descriptor, nbytes, origin.shared), origin)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given buffer is not writable")
        return _tagged(_over(mmap.mmap(descriptor, nbytes, access=mmap.ACCESS_READ)), origin)


def _map(path: str, descriptor: int, nbytes: int, shared: bool) -> UntypedStorage:
    # torch opens the file again, and would make or grow one that a writer has just replaced.
    name = f"{_DESCRIPTORS}/{descriptor}" if _HAS_DESCRIPTORS else path
    try:
        pages = torch.from_file(name, shared, nbytes, dtype=torch.uint8, device=CPU)
    except RuntimeError as error:
        if shared or sys.platform != "linux":
            raise OSError(f"Cannot map {path}: {error}") from None
        # By default, Linux refuses a copy-on-write mapping that is larger than memory.
        return _over(mmap.mmap(descriptor, nbytes, mmap.MAP_PRIVATE | _LINUX_MAP_NORESERVE))
    if not _HAS_DESCRIPTORS and identity_of(path) != identity_of(descriptor):
        raise _replaced(path)
    # torch would take a private mapping of its own for shared memory, and never move it.
    return (pages if shared else torch.from_numpy(pages.numpy())).untyped_storage()


class ReplacedError(FormatError):
    """Another file has taken the path. A reader can start again."""


def _replaced(path: str) -> FormatError:
    return ReplacedError(path, "it was replaced or removed while it was being opened")


def _open(path: str, access: Access) -> tuple[int, bool]:
    """Return a descriptor, and whether it is open for writing."""
    # Opening a pipe would wait for its other end.
    flags = getattr(os, "O_NONBLOCK", 0)
    if access in (None, "r+"):
        try:
            return os.open(path, os.O_RDWR | flags), True
        except OSError as error:
            if error.errno not in (errno.EACCES, errno.EPERM, errno.EROFS):
                raise
            if access == "r+":
                raise PermissionError(
                    error.errno, "mode='r+' needs a writable file", path
                ) from None
    return os.open(path, os.O_RDONLY | flags), False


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
        with open("/proc/sys/vm/max_map_count") as limit, open(_MAPPINGS, "rb") as used:
            # The allocator and the threads need mappings too.
            return max(0, int(limit.read()) * 7 // 8 - sum(1 for _ in used))
    except OSError:
        return sys.maxsize


def mapped_inodes(tensors: Iterable[object]) -> set[int] | None:
    """Return the inodes of the files that hold tensors or arrays, or ``None`` if that is unknown.

    safetensors, NumPy and ``torch.load`` map files and do not say which, so the system is asked.
    Writing into such a file would change a tensor that is still to be read.
    """
    inodes, addresses = set(), []
    for tensor in tensors:
        if isinstance(tensor, np.ndarray):
            addresses.append(tensor.ctypes.data)
        if not (isinstance(tensor, Tensor) and tensor.is_cpu and tensor.layout is torch.strided):
            continue
        origin = origin_of(tensor)
        if isinstance(origin, FileOrigin) and origin.identity is not None:
            inodes.add(origin.identity[1])
        # torch can resize only memory that it has allocated.
        elif origin is None and not tensor.untyped_storage().resizable():
            addresses.append(tensor.data_ptr())
    if not addresses:
        return inodes
    addresses.sort()
    try:
        with open(_MAPPINGS, "rb") as file:
            lines = file.readlines()
    except OSError:
        return None
    for line in lines:
        span, _, _, _, inode, *_ = line.split(None, 5)
        if inode != b"0":
            start, stop = span.split(b"-")
            at = bisect.bisect_left(addresses, int(start, 16))
            if at < len(addresses) and addresses[at] < int(stop, 16):
                inodes.add(int(inode))
    return inodes


def _over(buffer: mmap.mmap | memoryview) -> UntypedStorage:
    return torch.frombuffer(buffer, dtype=torch.uint8).untyped_storage()


def _tagged(storage: UntypedStorage, origin: Origin) -> UntypedStorage:
    storage.__class__ = MappedStorage
    assert isinstance(storage, MappedStorage)
    storage._origin, storage._address = origin, storage.data_ptr()
    storage.file_identity = getattr(origin, "identity", None)
    return storage
