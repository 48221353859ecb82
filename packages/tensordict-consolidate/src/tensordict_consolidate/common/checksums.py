"""CRC-32 of leaves. It finds accidents; it does not prove who wrote the data."""

from __future__ import annotations

from tensordict_consolidate.common.checks import KeyPath
from tensordict_consolidate.common.errors import ChecksumError, show_key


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
