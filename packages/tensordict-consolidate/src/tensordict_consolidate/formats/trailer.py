"""What follows the data in a consolidated file.

    [ data ][ gap ][ description ][ footer ][ index, MARK ][ length of index and MARK ]

The PyPI release reads the index alone. The mark is whitespace to it. To us it says that a footer
must be there, so that damage to the footer cannot pass the file off as one without a description.
"""

from __future__ import annotations

import os
import struct
import zlib
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

from tensordict_consolidate.block import document
from tensordict_consolidate.block.capture import Members
from tensordict_consolidate.block.description import Description, tensor_paths
from tensordict_consolidate.common import checks
from tensordict_consolidate.common.checksums import (
    altered_metadata,
    checksum_of,
    damaged_leaf,
    no_checksum,
)
from tensordict_consolidate.common.collector import without_collections
from tensordict_consolidate.common.errors import (
    ForeignDataError,
    MetadataError,
    TruncatedError,
)
from tensordict_consolidate.common.streaming import Progress, chunks_of
from tensordict_consolidate.formats.pypi_index import read_index, write_index

VERSION = 1
MAGIC = b"\x89TDICT\r\n"
LENGTH = struct.Struct("<q")

_MARK = b"\t\n\t\n"
# The CRC-32 of the metadata, the version, the length of the description, and the magic number.
_FOOTER = struct.Struct("<IIQ8s")
_READ_BYTES = 1 << 20

# Returns ``count`` bytes from ``start``, or fewer at the end.
Read: TypeAlias = Callable[[int, int], bytes]


class Trailer(NamedTuple):
    """A validated trailer. ``version`` is ``None`` if the PyPI release wrote it."""

    description: Description
    version: int | None


def write_trailer(description: Description, members: Members, checksum: bool) -> bytes:
    """Return all that follows the data. With ``checksum``, that takes reading each tensor.

    Raises:
        UnstorableError: If a non-tensor value has no encoding.
    """
    if checksum:
        sums = [[checksum_of(chunks_of(tensor)) for tensor in tensors] for tensors in members]
        description = description._replace(checksums=sums)
    own = document.encode(description)
    index = write_index(description, checks.MAX_METADATA_BYTES - len(_MARK)) + _MARK
    footer = _FOOTER.pack(zlib.crc32(index, zlib.crc32(own)), VERSION, len(own), MAGIC)
    return b"".join([own, footer, index, LENGTH.pack(len(index))])


def ends_as_ours(path: str) -> bool:
    """Tell from its last bytes alone whether a file was written here."""
    with open(path, "rb", buffering=0) as file:
        file.seek(max(file.seek(0, os.SEEK_END) - LENGTH.size - len(_MARK), 0))
        return file.read(len(_MARK)) == _MARK


@without_collections
def read_trailer(read: Read, size: int, source: object) -> Trailer:
    """Read and validate the trailer of ``size`` bytes. No leaf data is read.

    Raises:
        FormatError: If they are not a complete and intact consolidated file.
    """
    end = size - LENGTH.size
    last = read(end, LENGTH.size) if end > 0 else b""
    length = LENGTH.unpack(last)[0] if len(last) == LENGTH.size else -1
    if not 0 < length <= end or read(end - length, 1) != b"{":
        cause = "its writer did not finish" if length == 0 else "it is cut short"
        raise ForeignDataError(
            source, f"its {size} bytes do not end as a consolidated file: it is none, or {cause}"
        )
    checks.check_metadata_size(length, source)
    start = end - length
    index = read(start, length)
    footer = read(start - _FOOTER.size, _FOOTER.size) if start >= _FOOTER.size else b""
    has_footer = footer.endswith(MAGIC)
    if index.endswith(_MARK):
        if not has_footer:
            raise MetadataError(source, "its magic number is damaged")
        return Trailer(_read_own(read, start - _FOOTER.size, footer, index, source), VERSION)
    parsed = read_index(checks.parse_json(index, source), start, source)
    description = document.validate(parsed, source)
    if has_footer and all(slab.start + slab.leaf_bytes < start for slab in description.slabs):
        raise altered_metadata(source, ())
    return Trailer(description, None)


def verify_data(
    description: Description,
    read: Read,
    source: object,
    progress: Progress = None,
) -> None:
    """Compare each tensor with its checksum, in bounded memory.

    Raises:
        ChecksumError: Naming the first tensor that differs, or if there are no checksums.
    """
    if description.checksums is None:
        raise no_checksum(source)
    for at, (slab, sums) in enumerate(zip(description.slabs, description.checksums, strict=True)):
        size = slab.leaf_bytes
        for row, (start, expected) in enumerate(zip(slab.starts(), sums, strict=True)):
            crc = 0
            for done in range(0, size, _READ_BYTES):
                chunk = read(start + done, min(_READ_BYTES, size - done))
                crc = zlib.crc32(chunk, crc)
                if progress is not None:
                    progress(len(chunk))
            if crc != expected:
                raise damaged_leaf(source, tensor_paths(description)[at][row])


def _read_own(read: Read, end: int, footer: bytes, index: bytes, source: object) -> Description:
    crc, version, length, _ = _FOOTER.unpack(footer)
    checks.check_version(version, VERSION, source)
    if length > end:
        raise TruncatedError(source, f"its description of {length} bytes starts before it does")
    checks.check_metadata_size(length, source)
    text = read(end - length, length)
    if zlib.crc32(index, zlib.crc32(text)) != crc:
        raise altered_metadata(source, ())
    description = document.decode(text, source)
    if description.nbytes > end - length:
        raise TruncatedError(source, f"it has {end - length} bytes of {description.nbytes} of data")
    return description
