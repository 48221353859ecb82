"""Where a block comes from: fresh memory, a buffer or a file."""

from __future__ import annotations

import contextlib
import mmap
import warnings
import weakref
from collections.abc import Iterable
from multiprocessing.reduction import ForkingPickler
from typing import Any, Literal, NamedTuple, Self, TypeAlias

import torch
from torch import Tensor, UntypedStorage

from tensordict_consolidate.common.dtypes import CPU
from tensordict_consolidate.common.errors import FormatError
from tensordict_consolidate.common.files import Identity, identity_of

# From here on page faults cost more than the copy, and huge pages take most of them away.
# A virtual machine that hands free memory back to its host makes their first use dear again.
_HUGE_BYTES = 8 << 20
_WIDEST_DTYPE = 16

# Writes reach the file, stay in this process, or are a fault.
Access: TypeAlias = Literal["shared", "private", "read"]

_mapped_files: weakref.WeakKeyDictionary[Any, Identity] = weakref.WeakKeyDictionary()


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


class FileStorage(UntypedStorage):
    """The storage of a block that writes through to its file. Its memory never moves.

    torch would send a tensor over it to another process by a descriptor that it has closed.
    With this class, any view of the block travels as the path of the file.
    """

    # A slice of the storage has this class too, but no file.
    path: str = ""
    identity: Identity | None = None

    def is_shared(self) -> bool:
        """Tell whether a process that receives this storage shares its writes."""
        return self.identity is not None and identity_of(self.path) == self.identity

    def share_memory_(self, *args: Any, **kwargs: Any) -> Self:
        """Return this storage, which is shared through its file."""
        if not self.is_shared():
            raise RuntimeError(
                f"These tensors map a file that is no longer at {self.path}, so no other process "
                "can reach them. Share a clone of them."
            )
        return self

    def new(self) -> UntypedStorage:
        """Return an empty storage. torch's own method crashes on a mapping."""
        return UntypedStorage(0, device="cpu")

    def clone(self) -> UntypedStorage:
        """Return a copy in ordinary memory."""
        return plain_alias(self).clone().untyped_storage()

    def __reduce__(self) -> Any:
        # ``torch.save`` comes here for the newer dtypes, and knows only torch's own classes.
        return load_storage, (plain_alias(self).untyped_storage(),)

    def for_process(self) -> tuple[Any, ...]:
        """Send the path, or a copy if it no longer leads to the file."""
        if self.is_shared():
            return map_storage, (self.path, self.identity, self.nbytes())
        return load_storage, (self.clone(),)


def plain_alias(storage: FileStorage, start: int = 0, stop: int | None = None) -> Tensor:
    """Return some bytes of a file's storage as a tensor whose storage is just those bytes."""
    whole = torch.empty(0, dtype=torch.uint8, device=CPU).set_(storage)
    return torch.from_numpy(whole[start:stop].numpy())


def load_storage(storage: UntypedStorage) -> UntypedStorage:
    """Return a storage that travelled by value. Stored pickles name this function."""
    return storage


def map_storage(path: str, identity: Identity, nbytes: int) -> UntypedStorage:
    """Return a storage that travelled as the path of its file."""
    return map_file(path, identity, nbytes, "shared").untyped_storage()


ForkingPickler.register(FileStorage, FileStorage.for_process)
torch.serialization.add_safe_globals([load_storage])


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


def map_file(path: str, identity: Identity | None, nbytes: int, access: Access) -> Tensor:
    """Map the start of a file. No descriptor stays open, unless ``access`` is ``"read"``.

    Raises:
        FormatError: If another file has taken the place of the one with that identity.
    """
    # torch would create or grow a file that it is to share, so that one is checked first.
    if access == "shared":
        _check_identity(path, identity)
    if not nbytes:
        return allocate(0)
    try:
        if access == "read":
            block = _map_read_only(path, nbytes)
        else:
            block = torch.from_file(path, access == "shared", nbytes, dtype=torch.uint8, device=CPU)
    finally:
        identity = _check_identity(path, identity)
    if access == "shared":
        storage: Any = block.untyped_storage()
        storage.__class__, storage.path, storage.identity = FileStorage, path, identity
    elif access == "private":
        # torch would take this storage for shared memory, and send it to no other process.
        block = torch.from_numpy(block.numpy())
    _mapped_files[block.untyped_storage()] = identity
    return block


def any_maps(tensors: Iterable[object], identity: Identity | None) -> bool:
    """Tell whether one of the tensors lies in a mapping of that file."""
    spans = [
        range(storage.data_ptr(), storage.data_ptr() + storage.nbytes())
        for storage, file in list(_mapped_files.items())
        if file == identity
    ]
    addresses = (tensor.data_ptr() for tensor in tensors if isinstance(tensor, Tensor))
    return bool(spans) and any(address in span for address in addresses for span in spans)


def _check_identity(path: str, identity: Identity | None) -> Identity:
    if identity is None or identity_of(path) != identity:
        raise FormatError(path, "it was replaced or removed while it was being opened")
    return identity


def _map_read_only(path: str, nbytes: int) -> Tensor:
    """Unlike a private mapping, this one counts against no limit on memory."""
    with open(path, "rb") as file, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given buffer is not writable")
        pages = mmap.mmap(file.fileno(), nbytes, access=mmap.ACCESS_READ)
        return torch.frombuffer(pages, dtype=torch.uint8)
