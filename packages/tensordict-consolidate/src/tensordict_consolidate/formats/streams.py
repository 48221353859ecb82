"""Messages one after another, in a file, a pipe or a socket."""

from __future__ import annotations

import errno
import io
import struct
from collections.abc import Iterator
from typing import Any, BinaryIO

from tensordict_consolidate.common.checksums import crc32
from tensordict_consolidate.common.errors import (
    ChecksumError,
    ForeignDataError,
    LimitError,
    TruncatedError,
    UnstorableError,
    brief,
)
from tensordict_consolidate.formats.consolidated import from_bytes
from tensordict_consolidate.formats.writing import message_parts
from tensordict_core import TensorCollection

MAX_MESSAGE_BYTES = 4 << 30

_MAGIC = b"\x89TDMSG\r\n"
# The magic number, the length and the CRC-32 of the message, and the CRC-32 of these three.
_HEADER = struct.Struct("<8sQII")
_CHECKED = _HEADER.size - 4
_READ_BYTES = 1 << 20


def write_stream(
    file: BinaryIO, td: TensorCollection, *, max_bytes: int = MAX_MESSAGE_BYTES
) -> None:
    """Add one checksummed message to a stream, and flush it.

    Args:
        file: Open for writing bytes, in blocking mode: a file, a pipe or ``socket.makefile("wb")``.
        td: Any tensordict or tensorclass.
        max_bytes: The largest message that the readers take.

    Raises:
        UnstorableError: If an entry cannot be stored, or the message is too large. Nothing has been
            written.

    Examples:
        >>> import io, torch
        >>> from tensordict import TensorDict, read_stream, write_stream
        >>> log = io.BytesIO()
        >>> for step in range(2):
        ...     write_stream(log, TensorDict(step=torch.tensor(step)))
        >>> _ = log.seek(0)
        >>> [int(td["step"]) for td in read_stream(log)]
        [0, 1]
    """
    if not isinstance(td, TensorCollection):
        raise TypeError(f"write_stream takes a file and a tensordict, got {type(td).__name__}.")
    _check_file(file, "write")
    parts = message_parts(td, False, None)
    if (length := sum(map(len, parts))) > max_bytes:
        raise UnstorableError(
            f"The message takes {length} bytes, and max_bytes is {max_bytes}. Send fewer "
            "rows at once, or raise that limit on both sides."
        )
    # One write, so that threads which share a buffered file do not mix their messages.
    rest = memoryview(bytearray().join([bytes(_HEADER.size), *parts]))
    fields = _MAGIC, length, crc32(rest[_HEADER.size :])
    _HEADER.pack_into(rest, 0, *fields, crc32(_HEADER.pack(*fields, 0)[:_CHECKED]))
    while rest:
        rest = rest[_unblocked(file.write(rest)) :]
    file.flush()


def read_stream(file: BinaryIO, *, max_bytes: int = MAX_MESSAGE_BYTES) -> Iterator[Any]:
    """Yield the tensordicts that :func:`write_stream` wrote, until the stream ends.

    It holds one message at a time, and reads no byte of the next one before that is asked for.

    Args:
        file: Open for reading bytes, in blocking mode. Reads may be short.
        max_bytes: The largest message to take. A longer one is refused before it is read.

    Raises:
        FormatError: At a message that is torn, damaged or too long, after all before it. It is a
            ``ValueError``, and says at which byte the whole messages end.
    """
    _check_file(file, "read")
    name, start = getattr(file, "name", None), 0
    while True:
        source = f"the message at byte {start} of {name if isinstance(name, str) else 'the stream'}"
        if not (header := _read(file, _HEADER.size, source)):
            return
        if not _MAGIC.startswith(header[: len(_MAGIC)]):
            raise ForeignDataError(source, "it is damaged, or write_stream did not write it")
        if len(header) < _HEADER.size:
            raise TruncatedError(source, "the stream ends inside its header")
        _, length, crc, header_crc = _HEADER.unpack(header)
        if crc32(header[:_CHECKED]) != header_crc:
            raise ChecksumError(source, "its header does not match its checksum")
        if length > max_bytes:
            raise LimitError(source, f"it takes {length} bytes, and max_bytes is {max_bytes}")
        yield _message(_read(file, length, source), length, crc, source)
        start += _HEADER.size + length


def _check_file(file: object, method: str) -> None:
    if isinstance(file, io.TextIOBase) or not hasattr(file, method):
        how = f'open(path, "{method[0]}b") or socket.makefile("{method[0]}b")'
        raise TypeError(f"{method}_stream takes a binary file, as {how} gives, got {brief(file)}.")


def _message(data: bytearray, length: int, crc: int, source: str) -> Any:
    if len(data) < length:
        raise TruncatedError(source, f"the stream ends after {len(data)} of its {length} bytes")
    if crc32(data) != crc:
        raise ChecksumError(source, "it does not match its checksum")
    return from_bytes(data, source=source)


def _read(file: BinaryIO, count: int, source: str) -> bytearray:
    """Return ``count`` bytes, or fewer at the end. Memory is taken only for those that come."""
    data = bytearray()
    try:
        while (size := min(count - len(data), _READ_BYTES)) and (
            more := _unblocked(file.read(size))
        ):
            data += more
    except EOFError as error:  # A compressed file that was never closed.
        raise TruncatedError(source, str(error)) from error
    return data


def _unblocked(result: Any) -> Any:
    if result is None:
        raise BlockingIOError(errno.EAGAIN, "A stream needs a file in blocking mode")
    return result
