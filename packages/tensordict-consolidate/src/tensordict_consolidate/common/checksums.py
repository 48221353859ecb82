"""CRC-32 of data and metadata. It finds accidents; it does not prove who wrote the data."""

from __future__ import annotations

import json
from collections.abc import Iterable

from zlib_ng.zlib_ng import crc32 as crc32

from tensordict_consolidate.common.errors import ChecksumError, KeyPath, show_key


def checksum_of(chunks: Iterable[bytes | memoryview]) -> int:
    """Return the checksum of some bytes that come in pieces."""
    crc = 0
    for chunk in chunks:
        crc = crc32(chunk, crc)
    return crc


def json_checksum(value: object) -> int:
    """Return the checksum of a value as JSON without spaces."""
    return crc32(json.dumps(value, separators=(",", ":")).encode())


def damaged_leaf(source: object, path: KeyPath) -> ChecksumError:
    """Return the error for a leaf that differs from its checksum."""
    return ChecksumError(
        source,
        f"the data of {show_key(path)} does not match its checksum: it is damaged, or was "
        "written in place after it was saved",
    )


def no_checksum(source: object) -> ChecksumError:
    """Return the error for ``verify=True`` on data that cannot be verified."""
    return ChecksumError(
        source, "it holds no checksum of its data to verify: write it with checksum=True"
    )


def missing_checksum(source: object, path: KeyPath) -> ChecksumError:
    """Return the error for one entry that cannot be verified, among others that can."""
    return ChecksumError(source, f"{show_key(path)} was added without a checksum")


def altered_metadata(source: object, path: KeyPath) -> ChecksumError:
    """Return the error for metadata that differs from its checksum."""
    return ChecksumError(source, f"the metadata of {show_key(path)} does not match its checksum")
