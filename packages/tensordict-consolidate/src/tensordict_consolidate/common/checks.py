"""The limits on stored metadata, and the rules for each of its fields. All formats share them.

Each function takes a value as JSON gave it, and either returns it in the form that the code uses
or raises a ``FormatError``. ``source`` names the file, and ``path`` the entry.
"""

from __future__ import annotations

import json
import operator
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Size

from tensordict_consolidate.common.dtypes import DTYPES
from tensordict_consolidate.common.errors import (
    ForeignDataError,
    KeyPath,
    LimitError,
    MetadataError,
    TooDeepError,
    UnstorableError,
    VersionError,
    brief,
    show_key,
)
from tensordict_core.backend import Kind

MAX_METADATA_BYTES = 100_000_000
# Of containers within containers, and separately of lists and dictionaries within one value.
MAX_DEPTH = 100
MAX_DIMS = 64
# Each level of a tree and of a value takes at most three levels of JSON.
_MAX_JSON_DEPTH = 6 * MAX_DEPTH + 20
MAX_ELEMENTS = 2**58


_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))
_STEP = np.zeros(256, np.int8)
_STEP[list(b"[{")], _STEP[list(b"]}")] = 1, -1


def malformed(source: object, path: KeyPath, cause: str) -> MetadataError:
    """Return the error for a fault in the metadata of one entry."""
    return MetadataError(source, f"the metadata of {show_key(path)} is invalid: {cause}")


def refuse_lfs_pointer(first_bytes: bytes, source: object) -> None:
    """Name a file that Git LFS left in place of the data. 64 bytes are enough to tell."""
    if first_bytes.startswith(b"version https://git-lfs."):
        raise ForeignDataError(
            source, "it is a Git LFS pointer, and not the data. Fetch that with `git lfs pull`"
        )


def check_metadata_size(size: int, source: object) -> None:
    """Refuse metadata past the limit. Call this before reading it."""
    if size > MAX_METADATA_BYTES:
        raise LimitError(
            source, f"its metadata takes {size} bytes, and the limit is {MAX_METADATA_BYTES}"
        )


def check_write_size(size: int, path: KeyPath) -> None:
    """Refuse to write more metadata than a reader would accept."""
    if size > MAX_METADATA_BYTES:
        raise UnstorableError(
            f"Cannot store {show_key(path)}: its keys and non-tensor values take {size} bytes, and "
            f"readers accept {MAX_METADATA_BYTES}. Keep bulk data in tensors."
        )


def check_version(found: object, known: int, source: object) -> None:
    """Refuse a version of a format that this release does not read."""
    if found != known:
        raise VersionError(
            source,
            f"it has format version {brief(found)}, and this release reads version {known}. It is "
            "damaged, or needs a later tensordict-consolidate",
        )


def check_depth(path: KeyPath, source: object) -> None:
    """Refuse a stored container that lies too deep."""
    if len(path) > MAX_DEPTH:
        raise LimitError(source, f"it is nested more than {MAX_DEPTH} levels deep")


def check_write_depth(depth: int) -> None:
    """Refuse to write a container that no reader would accept."""
    if depth > MAX_DEPTH:
        raise TooDeepError(
            f"The tensordict is nested more than {MAX_DEPTH} levels deep, or contains itself."
        )


def check_json_limits(text: bytes, source: object) -> None:
    """Refuse metadata that is too large or too deep."""
    check_metadata_size(len(text), source)
    if _is_too_deep(text):
        raise LimitError(source, f"it is nested more than {MAX_DEPTH} levels deep")


def parse_json(text: bytes, source: object) -> Any:
    """Parse metadata, after checking its size and its depth."""
    check_json_limits(text, source)
    try:
        return json.loads(text.decode(errors="surrogatepass"))
    except RecursionError:
        raise LimitError(source, "it is nested too deeply for the free stack space") from None
    except ValueError as error:
        raise MetadataError(source, f"its metadata is not valid JSON ({error})") from None


def parse_versioned(text: bytes, version: int, source: object) -> dict[str, Any]:
    """Parse a JSON object that must have this ``"version"``."""
    document = parse_json(text, source)
    if type(document) is not dict:
        raise MetadataError(source, "its metadata is not a JSON object")
    check_version(document.get("version"), version, source)
    return document


def _is_too_deep(text: bytes) -> bool:
    """Count brackets outside strings. The parser recurses in C, where overflow is a crash."""
    if len(text) <= _MAX_JSON_DEPTH or text.count(b"[") + text.count(b"{") <= _MAX_JSON_DEPTH:
        return False
    if b"\\" in text:
        text = text.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = np.frombuffer(text.translate(None, _NOT_STRUCTURE), np.uint8)
    depth, in_string, piece_size = 0, False, 1 << 20
    for start in range(0, len(marks), piece_size):
        piece = marks[start : start + piece_size]
        quoted = np.logical_xor.accumulate(piece == ord('"')) ^ in_string
        depths = np.cumsum(_STEP.take(piece) * ~quoted, dtype=np.int32) + depth
        if depths.max() > _MAX_JSON_DEPTH:
            return True
        depth, in_string = int(depths[-1]), bool(quoted[-1])
    return False


def read_shape(value: Any, source: object, path: KeyPath) -> Size:
    """Return a shape or a batch size."""
    if type(value) is not list or len(value) > MAX_DIMS:
        raise malformed(source, path, f"{brief(value)} is not a list of at most {MAX_DIMS} sizes")
    span = 1
    for size in value:
        if type(size) is not int or size < 0:
            raise malformed(source, path, f"{brief(value)} is not a shape")
        # An empty tensor has strides too, and they must not overflow.
        span *= size or 1
    if span > MAX_ELEMENTS:
        raise malformed(source, path, f"the shape {brief(value)} is too large")
    return Size(value)


def read_dtype(value: Any, source: object, path: KeyPath) -> torch.dtype:
    """Return the dtype with a name such as ``"torch.float32"``."""
    if type(value) is not str or value not in DTYPES:
        raise malformed(source, path, f"{brief(value)} is not a dtype that can be stored")
    return DTYPES[value]


def read_device(value: Any, source: object, path: KeyPath) -> torch.device | None:
    """Return a device, which need not exist on this machine, or ``None``."""
    if value is None:
        return None
    if type(value) is str and value.isascii():
        try:
            return torch.device(value)
        except RuntimeError:
            pass
    raise malformed(source, path, f"{brief(value)} is not a device")


def read_names(
    value: Any, ndim: int, source: object, path: KeyPath
) -> tuple[str | None, ...] | None:
    """Return the names of ``ndim`` batch dimensions, or ``None`` if none has a name."""
    if value is None:
        return None
    if type(value) is list and len(value) == ndim:
        named = [name for name in value if name is not None]
        if all(type(name) is str for name in named) and len(set(named)) == len(named):
            return tuple(value) if named else None
    raise malformed(source, path, f"{brief(value)} does not name {ndim} dimension(s)")


def check_batch(
    shape: Sequence[int], batch_size: Sequence[int], source: object, path: KeyPath
) -> None:
    """Refuse an entry whose shape does not start with the batch size of its container."""
    if tuple(shape[: len(batch_size)]) != tuple(batch_size):
        raise malformed(
            source,
            path,
            f"its shape {list(shape)} does not start with the batch size {list(batch_size)}",
        )


def check_cell_count(count: int, kind: str, size: Size, source: object, path: KeyPath) -> None:
    """Refuse a non-tensor entry unless it has one object or, as a column, one for each row."""
    if count != (size.numel() if kind == Kind.COLUMN else 1):
        raise malformed(source, path, f"its {count} value(s) do not fit its rows, {list(size)}")


def check_extents(
    extents: Iterable[tuple[int, int, KeyPath]], data_size: int, source: object
) -> None:
    """Refuse byte ranges ``(start, stop, path)`` that overlap or leave the data area."""
    end = 0
    previous: KeyPath = ()
    for start, stop, path in sorted(extents, key=operator.itemgetter(0, 1)):
        if not 0 <= start <= stop <= data_size:
            cause = f"its bytes {brief(start)} to {brief(stop)} lie outside the {data_size} of data"
            raise malformed(source, path, cause)
        if start < stop:
            if start < end:
                raise malformed(source, path, f"its bytes overlap those of {show_key(previous)}")
            end, previous = stop, path
