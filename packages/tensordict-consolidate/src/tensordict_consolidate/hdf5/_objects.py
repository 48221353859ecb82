"""Python objects as the elements of a dataset, in the form the PyPI release reads if it has one."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tensordict_consolidate.common.checks import malformed, parse_json
from tensordict_consolidate.common.checksums import json_checksum
from tensordict_consolidate.common.errors import KeyPath
from tensordict_consolidate.common.values import decode_values, encode_values
from tensordict_consolidate.hdf5._format import h5py, is_plain_text
from tensordict_consolidate.hdf5._rows import Array

JSON = "json"
LIST = "list"
_NUMBERS = {bool: np.bool_, int: np.int64, float: np.float64}


class Encoded(NamedTuple):
    """The elements of a dataset, and their encoding if their dtype does not tell it."""

    array: Array
    encoding: str | None = None


def encode(
    values: list[Any], shape: Sequence[int], path: KeyPath, as_json: bool = False
) -> Encoded:
    """Return one element per value.

    Raises:
        UnstorableError: If a value could be stored only as a pickle.
    """
    array = None if as_json else _native(values)
    if array is not None:
        return Encoded(array.reshape(shape))
    texts = [json.dumps(value) for value in encode_values(values, path)]
    return Encoded(_strings(texts).reshape(shape), JSON)


def encode_shared(value: Any, path: KeyPath) -> Encoded:
    """Return the dataset of one object that all rows share."""
    array = _numbers(value) if type(value) is list else None
    return encode([value], (), path) if array is None else Encoded(array, LIST)


def decode(array: Array, ndim: int, encoding: str | None, source: str, path: KeyPath) -> list[Any]:
    """Return the value for each position in the first ``ndim`` dimensions, in row-major order."""
    if encoding == JSON:
        texts = array.reshape(-1).tolist()
        if array.ndim != ndim or not all(type(text) is bytes for text in texts):
            raise malformed(source, path, "its elements are not JSON texts")
        return decode_values([parse_json(text, source) for text in texts], source, path)
    string = h5py().check_string_dtype(array.dtype)
    if string is not None and string.encoding == "utf-8":
        texts = [text.decode(errors="surrogateescape") for text in array.reshape(-1).tolist()]
        array = _strings(texts).reshape(array.shape)
    elif array.dtype.metadata and array.dtype.kind in "biufcMm":
        array = array.view(array.dtype.str)
    if ndim == 0 and array.ndim and encoding != LIST:
        return [array]
    rows = array.reshape(int(np.prod(array.shape[:ndim])), *array.shape[ndim:])
    # A record would lose the names of its fields as a tuple, and a date its unit as a number.
    values: list[Any] = list(rows) if array.dtype.kind in "VMm" else rows.tolist()
    return values


def values_checksum(values: list[Any]) -> int:
    """Return the CRC-32 of the values in their JSON encoding."""
    return json_checksum(encode_values(values))


def _native(values: list[Any]) -> Array | None:
    kinds = set(map(type, values))
    if kinds <= {str}:
        return _strings(values) if all(map(is_plain_text, values)) else None
    if kinds == {bytes}:
        # Fixed-length strings are padded with NUL.
        return np.array(values) if all(value and value[-1] for value in values) else None
    return _numbers(values)


def _strings(values: list[str]) -> Array:
    return np.array(values, dtype=h5py().string_dtype())


def _numbers(values: list[Any]) -> Array | None:
    """Return numbers of one type as an opaque array, which tells them from a tensor."""
    kinds = set(map(type, values))
    if len(kinds) != 1 or (kind := kinds.pop()) not in _NUMBERS:
        return None
    if kind is int and not -(2**63) <= min(values) <= max(values) < 2**63:
        return None
    array: Array = np.array(values, dtype=_NUMBERS[kind])
    opaque: np.dtype[Any] = h5py().opaque_dtype(array.dtype)
    return array.view(opaque)
