"""The bytes of a safetensors file: a length, a JSON header, and the tensors end to end.

The safetensors package opens a path twice, holds all tensors at once to write them, and reads no
byte ranges. So it could mix two versions of a file, and would serve neither large data nor URLs.
"""

from __future__ import annotations

import contextlib
import json
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Size, Tensor

from tensordict_consolidate.common import checks, sources
from tensordict_consolidate.common.dtypes import CPU, DTYPES
from tensordict_consolidate.common.errors import (
    ForeignDataError,
    FormatError,
    KeyPath,
    MetadataError,
    TruncatedError,
    UnstorableError,
    brief,
    show_key,
)
from tensordict_consolidate.common.files import PathLike, replacing
from tensordict_consolidate.common.mapped import bytes_of, map_file
from tensordict_consolidate.common.streaming import Progress, Source, chunks_of, reported

METADATA = "__metadata__"

_NAMES = """
    BOOL:bool U8:uint8 U16:uint16 U32:uint32 U64:uint64 I8:int8 I16:int16 I32:int32 I64:int64
    F16:float16 BF16:bfloat16 F32:float32 F64:float64 C64:complex64 F4:float4_e2m1fn_x2
    F8_E4M3:float8_e4m3fn F8_E5M2:float8_e5m2 F8_E8M0:float8_e8m0fnu
    F8_E4M3FNUZ:float8_e4m3fnuz F8_E5M2FNUZ:float8_e5m2fnuz
"""
_DTYPES = {
    code: DTYPES[f"torch.{name}"]
    for code, name in (pair.split(":") for pair in _NAMES.split())
    if f"torch.{name}" in DTYPES
}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}
# torch counts bytes along the last dimension, and the format counts their halves.
_HALVES = "F4"
_LENGTH_BYTES = 8


class _Record(NamedTuple):
    dtype: torch.dtype
    shape: Size
    start: int
    stop: int


class TensorFile:
    """The checked header of an open file.

    Attributes:
        records: What it says of each tensor, by name.
    """

    def __init__(self, source: sources.Source) -> None:
        self._source, name = source, source.name
        first = source.read_at(0, _LENGTH_BYTES + 1)
        if first[_LENGTH_BYTES:] != b"{":
            raise ForeignDataError(name, "it is not a safetensors file")
        length = int.from_bytes(first[:_LENGTH_BYTES], "little")
        checks.check_metadata_size(length, name)
        self._start = _LENGTH_BYTES + length
        if self._start > source.size:
            raise TruncatedError(name, f"it has {source.size} bytes, and ends within its header")
        header = checks.parse_json(source.read_at(_LENGTH_BYTES, length), name)
        self.metadata: dict[str, str] = header.pop(METADATA, None) or {}
        if type(self.metadata) is not dict or {*map(type, self.metadata.values())} - {str}:
            raise MetadataError(name, f"its {METADATA} does not map strings to strings")
        self.records = {key: _read_record(record, name, key) for key, record in header.items()}
        self._check_extents()

    def _check_extents(self) -> None:
        name, end, size = self._source.name, 0, self._source.size - self._start
        for key, record in sorted(self.records.items(), key=lambda item: item[1][2:]):
            if record.start != end:
                raise checks.malformed(name, (key,), "its bytes do not follow those before them")
            if record.stop > size:
                raise TruncatedError(name, f"it ends before the last byte of {brief(key)}")
            end = record.stop
        if end != size:
            raise MetadataError(name, f"{size - end} byte(s) follow its last tensor")

    def tensors(self, read: bool) -> dict[str, Tensor]:
        """Return the tensors, mapped privately if they can be. Unless ``read``, on ``meta``."""
        if not read:
            return {
                key: torch.empty(record.shape, dtype=record.dtype, device="meta")
                for key, record in self.records.items()
            }
        data = self._data()
        return {key: _tensor(record, data) for key, record in self.records.items()}

    def _data(self) -> NDArray[np.uint8]:
        source = self._source
        if source.path is not None:
            # If another file has taken the path meanwhile, the one that is open can still be read.
            with contextlib.suppress(FormatError):
                storage = map_file(source.path, source.size, "r", source.identity)
                return bytes_of(storage).numpy()[self._start :]
        data = np.empty(source.size - self._start, np.uint8)
        source.read_into(data, self._start)
        return data


def _read_record(record: Any, source: str, key: str) -> _Record:
    match record:
        case {"dtype": str(code), "shape": sizes, "data_offsets": [int(start), int(stop)]}:
            shape = checks.read_shape(sizes, source, (key,))
        case _:
            raise checks.malformed(source, (key,), f"{brief(record)} does not describe a tensor")
    if code == _HALVES and shape and shape[-1] % 2 == 0:
        shape = Size((*shape[:-1], shape[-1] // 2))
    elif code == _HALVES or code not in _DTYPES:
        cause = f"torch has no tensor of {brief(code)} and shape {list(shape)}"
        raise checks.malformed(source, (key,), cause)
    if stop - start != shape.numel() * _DTYPES[code].itemsize:
        raise checks.malformed(source, (key,), f"its bytes are not those of {code} {list(shape)}")
    return _Record(_DTYPES[code], shape, start, stop)


def _tensor(record: _Record, data: NDArray[np.uint8]) -> Tensor:
    """Return a tensor with a storage of its own, so that a pickle of it holds no other."""
    if record.start == record.stop:
        return torch.empty(record.shape, dtype=record.dtype, device=CPU)
    raw = torch.from_numpy(data[record.start : record.stop])
    if raw.data_ptr() % record.dtype.itemsize:  # The format does not demand alignment.
        raw = raw.clone()
    return raw.view(record.dtype).view(record.shape)


def check_tensor(name: str, source: Source, path: KeyPath) -> None:
    """Raise ``UnstorableError`` unless a file can hold the tensor at ``path`` under that name."""
    if source.dtype not in _CODES:
        cause = f"safetensors has no {source.dtype}"
    elif _CODES[source.dtype] == _HALVES and not source.shape:
        cause = f"safetensors holds {source.dtype} only with at least one dimension"
    elif name != name.encode(errors="replace").decode():
        cause = "a name in a safetensors file must be valid UTF-8"
    elif len(source.shape) > checks.MAX_DIMS:
        cause = f"readers accept {checks.MAX_DIMS} dimensions"
    else:
        return
    raise UnstorableError(f"Cannot store {show_key(path)}: {cause}.")


def plan_file(
    tensors: Mapping[str, Source], metadata: Mapping[str, str]
) -> tuple[bytes, dict[str, Source]]:
    """Return how a file of checked tensors starts, and those in the order in which they follow."""
    # With the widest elements first, each tensor starts at a multiple of its own.
    ordered = sorted(tensors.items(), key=lambda item: -item[1].dtype.itemsize)
    header: dict[str, Any] = {METADATA: metadata}
    end = 0
    for name, (dtype, shape, *_) in ordered:
        start, end = end, end + shape.numel() * dtype.itemsize
        sizes = (*shape[:-1], 2 * shape[-1]) if _CODES[dtype] == _HALVES else tuple(shape)
        header[name] = {"dtype": _CODES[dtype], "shape": sizes, "data_offsets": (start, end)}
    text = json.dumps(header, ensure_ascii=False, separators=(",", ":")).encode()
    text += b" " * (-len(text) % _LENGTH_BYTES)
    checks.check_write_size(len(text), ())
    return len(text).to_bytes(_LENGTH_BYTES, "little") + text, dict(ordered)


def write_tensors(
    path: PathLike, tensors: Mapping[str, Source], metadata: Mapping[str, str], progress: Progress
) -> None:
    """Write checked tensors to a file, a few megabytes at a time."""
    header, ordered = plan_file(tensors, metadata)
    with replacing(path) as draft, open(draft, "wb") as file:
        file.write(header)
        for source in ordered.values():
            file.writelines(reported(chunks_of(source), progress))
