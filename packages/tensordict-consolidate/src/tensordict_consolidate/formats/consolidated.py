"""Reads a consolidated file, and the same format in memory."""

from __future__ import annotations

import os
import stat
from typing import Any, Self

from tensordict_consolidate.block.capture import capture, check_sources
from tensordict_consolidate.block.description import Description
from tensordict_consolidate.block.memory import BackingFile, block_over, map_block
from tensordict_consolidate.block.packed import over_stored, packed_block
from tensordict_consolidate.block.rebuild import with_classes
from tensordict_consolidate.common.errors import ForeignDataError
from tensordict_consolidate.common.files import PathLike
from tensordict_consolidate.common.mapped import Access
from tensordict_consolidate.formats.trailer import (
    read_trailer,
    verify_data,
    write_trailer,
)
from tensordict_consolidate.formats.writing import pieces_of
from tensordict_core import TensorCollection

_TAIL_BYTES = 8 << 10
# Opening a pipe would wait for its other end.
_READ_FLAGS = os.O_RDONLY | getattr(os, "O_NONBLOCK", 0) | getattr(os, "O_BINARY", 0)


class ConsolidatedFile:
    """A consolidated file, open until the end of a ``with`` block. Its trailer is valid.

    Attributes:
        description: Its classes are still names.
        version: That of the format, or ``None`` if the PyPI release wrote the file.
    """

    def __init__(self, filename: PathLike) -> None:
        self.path = path = os.fspath(filename)
        self._descriptor = os.open(path, _READ_FLAGS)
        try:
            status = os.fstat(self._descriptor)
            if not stat.S_ISREG(status.st_mode):
                hint = ": load_memmap opens a directory" if stat.S_ISDIR(status.st_mode) else ""
                raise ForeignDataError(path, f"it is not a regular file{hint}")
            self._identity = status.st_dev, status.st_ino
            # A trailer is read backwards, in pieces. For a small one, this is the only read.
            self._tail_start = max(status.st_size - _TAIL_BYTES, 0)
            self._tail = self._fetch(self._tail_start, status.st_size - self._tail_start)
            self.description, self.version = read_trailer(self.read, status.st_size, path)
        except BaseException:
            os.close(self._descriptor)
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        os.close(self._descriptor)

    def read(self, start: int, count: int) -> bytes:
        """Return ``count`` bytes from ``start``, or fewer at the end."""
        at = start - self._tail_start
        return self._tail[at : at + count] if at >= 0 else self._fetch(start, count)

    def load(self, description: Description, access: Access) -> Any:
        """Return the tensordict over a mapping of the file, given its description with classes."""
        path = self.path if os.path.isabs(self.path) else os.path.realpath(self.path)
        block = map_block(path, self._identity, description.nbytes, access)
        has_checksums = bool(description.checksums)
        file = BackingFile(path, self._identity, False, has_checksums, description.root.locked)
        return over_stored(description, block, self.path, file, locks=True)

    def _fetch(self, start: int, count: int) -> bytes:
        os.lseek(self._descriptor, start, os.SEEK_SET)
        data = os.read(self._descriptor, count)
        while len(data) < count and (more := os.read(self._descriptor, count - len(data))):
            data += more
        return data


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
    with ConsolidatedFile(filename) as file:
        if verify:
            verify_data(file.description, file.read, file.path)
        return file.load(with_classes(_with_plain_root(file.description), file.path), "r")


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
    return over_stored(description, block_over(view[: description.nbytes]), source, locks=True)


def _with_plain_root(description: Description) -> Description:
    if description.root.cls is None:
        return description
    kind, _, *rest = description.tree
    frames, plain = description.frames, description.root._replace(cls=None)
    return description._replace(tree=[kind, len(frames), *rest], frames=[*frames, plain])
