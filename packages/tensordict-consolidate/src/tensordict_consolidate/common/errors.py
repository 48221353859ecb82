"""A name for each way in which stored data can be bad, and in which a value cannot be stored."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

# The way to an entry. An integer is a position in a lazy stack, or among the parts of a tensor.
KeyPath: TypeAlias = tuple[str | int, ...]


class FormatError(ValueError, RuntimeError):
    """Stored data cannot be read. The message names where the data is, and the cause.

    Args:
        source: The file, folder, buffer or server that holds the data.
        cause: What is wrong with it.
    """

    def __init__(self, source: object, cause: str) -> None:
        self.source = str(source)
        self.cause = cause
        super().__init__(self.source, cause)

    def __str__(self) -> str:
        return f"Cannot read {self.source}: {self.cause}"


class ForeignDataError(FormatError):
    """The data is not in the expected format, or its writer never finished."""


class TruncatedError(FormatError):
    """Bytes or files that the metadata promises are missing."""


class MetadataError(FormatError):
    """The metadata is malformed or contradicts itself."""


class LimitError(FormatError):
    """The metadata is larger or deeper than a reader accepts."""


class VersionError(FormatError):
    """A later version of the format wrote the data."""


class ChecksumError(FormatError):
    """The bytes differ from their checksum, or there is no checksum to compare them with."""


class PickleRefusedError(FormatError):
    """The data holds a pickle, and the caller did not pass ``allow_pickle=True``."""


class UnknownClassError(FormatError):
    """No reader raises this: a level whose class is not defined loads as a plain container."""


class UnstorableError(TypeError, RuntimeError):
    """A format cannot hold one of the entries. Nothing was written."""


class TooDeepError(ValueError, RuntimeError):
    """A tensordict has more levels than a reader accepts, or contains itself."""


def brief(value: object, width: int = 80) -> str:
    """Return a ``repr`` that is fit for a message, whatever the size of stored data."""
    text = repr(value)
    return text if len(text) <= width else text[: width - 3] + "..."


def show_key(path: Sequence[str | int]) -> str:
    """Return a path as a message shows it."""
    if not path:
        return "the root"
    return brief(path[0] if len(path) == 1 else tuple(path), 200)
