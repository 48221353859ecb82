"""Reads a consolidated file, and the same format in memory."""

from __future__ import annotations

import contextlib
import os
import stat
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor

from tensordict_consolidate.block.capture import capture, check_sources
from tensordict_consolidate.block.description import Description
from tensordict_consolidate.block.memory import Access, BackingFile, block_over, map_file
from tensordict_consolidate.block.packed import attach, packed_block
from tensordict_consolidate.block.rebuild import check_offsets, rebuild, with_classes
from tensordict_consolidate.block.views import leaf_views
from tensordict_consolidate.common.dtypes import CPU
from tensordict_consolidate.common.errors import ForeignDataError
from tensordict_consolidate.common.files import Identity, PathLike
from tensordict_consolidate.formats.trailer import (
    Read,
    Trailer,
    read_trailer,
    verify_data,
    write_trailer,
)
from tensordict_consolidate.formats.writing import pieces_of
from tensordict_core import TensorCollection

_TAIL_BYTES = 8 << 10


class OpenFile(NamedTuple):
    """A consolidated file whose trailer is valid."""

    path: str
    identity: Identity
    read: Read
    trailer: Trailer

    def load(self, description: Description, access: Access) -> Any:
        """Return the tensordict over a mapping of the file, given its description with classes."""
        path = self.path if os.path.isabs(self.path) else os.path.realpath(self.path)
        block = map_file(path, self.identity, description.nbytes, access)
        was_locked = description.frames[description.tree[1]].locked
        file = BackingFile(path, self.identity, False, bool(description.checksums), was_locked)
        return _over_stored(description, block, self.path, file)


@contextlib.contextmanager
def open_file(filename: PathLike) -> Iterator[OpenFile]:
    """Open a consolidated file, and read its trailer."""
    path = os.fspath(filename)
    if not stat.S_ISREG(os.stat(path).st_mode):
        hint = ": load_memmap opens a directory" if os.path.isdir(path) else ""
        raise ForeignDataError(path, f"it is not a regular file{hint}")
    with open(path, "rb", buffering=0) as file:
        status = os.fstat(file.fileno())
        # A trailer is read backwards, in pieces. For a small one, this is the only system call.
        tail_start = file.seek(max(status.st_size - _TAIL_BYTES, 0))
        tail = file.read(_TAIL_BYTES)

        def read(start: int, count: int) -> bytes:
            if tail_start <= start <= tail_start + len(tail) - count:
                return tail[start - tail_start : start - tail_start + count]
            file.seek(start)
            data = file.read(count)
            while len(data) < count and (more := file.read(count - len(data))):
                data += more
            return data

        trailer = read_trailer(read, status.st_size, path)
        yield OpenFile(path, (status.st_dev, status.st_ino), read, trailer)


def from_consolidated(filename: PathLike, *, verify: bool = False) -> Any:
    """Open a file that ``consolidate(filename)`` wrote, here or in the PyPI release.

    The tensors are views of a private mapping: their data is read when it is used, and writes
    to them do not reach the file. The result is locked if the source of the file was. The root is
    a plain container; ``MyClass.from_consolidated`` gives it a class.

    Args:
        filename: The file.
        verify: Read all the data now, and compare it with the checksums of ``checksum=True``.

    Raises:
        FormatError: If the file is damaged, unfinished or of another kind, if it names a class that
            is not defined, or if ``verify`` finds a difference or no checksums.
        OSError: If it cannot be opened.

    Examples:
        >>> import torch
        >>> from tensordict import TensorDict, from_consolidated
        >>> _ = TensorDict(gain=torch.ones(2)).consolidate("gains.td")
        >>> from_consolidated("gains.td")["gain"]
        tensor([1., 1.])
    """
    with open_file(filename) as file:
        description = file.trailer.description
        if verify:
            verify_data(description, file.read, file.path)
        return file.load(with_classes(_with_plain_root(description), file.path), "private")


def to_bytes(td: TensorCollection, *, checksum: bool = False) -> bytes:
    """Return what a consolidated file of ``td`` would contain. No pickle is involved.

    Args:
        td: Any tensordict or tensorclass.
        checksum: Store a checksum of each tensor, for ``from_bytes(..., verify=True)``.

    Raises:
        UnstorableError: If a tensor or a non-tensor value cannot be stored.

    Examples:
        >>> import torch
        >>> from tensordict import TensorDict
        >>> data = TensorDict(ids=torch.arange(3), split="train").to_bytes()
        >>> TensorDict.from_bytes(data)["split"]
        'train'
    """
    description, members = capture(td)
    check_sources(description, members)
    trailer = write_trailer(description, members, checksum)
    packed = packed_block(td)
    if packed is not None and packed.is_laid_out_as(description, members):
        return b"".join([packed.block.cpu().numpy().data, trailer])
    chunks = [chunk for piece in pieces_of(description, members) for chunk in piece.chunks()]
    return b"".join([*chunks, trailer])


def from_bytes(data: bytes | bytearray | memoryview, *, verify: bool = False) -> Any:
    """Undo ``to_bytes``, or read the content of a consolidated file.

    The tensors are views of ``data`` if it is writable and starts at a multiple of 16 bytes, as a
    ``bytearray`` does. Otherwise they are views of one copy. The root gets its typed class back
    if that is defined.

    Args:
        data: Any contiguous buffer.
        verify: Compare the tensors with the checksums of ``checksum=True``.

    Raises:
        FormatError: As for ``from_consolidated``.
        TypeError: If ``data`` is not a contiguous buffer.
    """
    view, source = memoryview(data).cast("B"), "the buffer"

    def read(start: int, count: int) -> bytes:
        return view[start : start + count].tobytes()

    description = read_trailer(read, len(view), source).description
    if verify:
        verify_data(description, read, source)
    description = with_classes(description, source)
    return _over_stored(description, block_over(view[: description.nbytes]), source, None)


def _with_plain_root(description: Description) -> Description:
    kind, frame, *rest = description.tree
    frames = description.frames
    if frames[frame].cls is None:
        return description
    plain = frames[frame]._replace(cls=None)
    return description._replace(tree=[kind, len(frames), *rest], frames=[*frames, plain])


def _over_stored(
    description: Description, block: Tensor, source: object, file: BackingFile | None
) -> Any:
    views = leaf_views(block, description.slabs)
    check_offsets(description, views, source)
    return attach(rebuild(description, views, CPU, keep_locks=True), block, description, file)
