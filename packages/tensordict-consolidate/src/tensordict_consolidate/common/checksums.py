"""CRC-32 of leaves. It finds accidents; it does not prove who wrote the data."""

from __future__ import annotations

import zlib

from torch import Tensor

from tensordict_consolidate.common.checks import KeyPath
from tensordict_consolidate.common.dtypes import byte_chunks
from tensordict_consolidate.common.errors import ChecksumError, show_key


def checksum_of(tensor: Tensor) -> int:
    """Return the CRC-32 of the row-major bytes of a tensor, in bounded memory."""
    crc = 0
    for chunk in byte_chunks(tensor):
        crc = zlib.crc32(chunk, crc)
    return crc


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
