"""Python values as strict JSON, with their exact types and without pickle.

What JSON holds as it is stays as it is. Anything else becomes ``{"$": tag, "v": payload}``.
Only exact types are recognised: a subclass would not come back as itself.
"""

from __future__ import annotations

import base64
import collections
import datetime
import itertools
import math
import pathlib
import re
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np
import torch

from tensordict_consolidate.common.checks import MAX_DEPTH, MAX_DIMS, malformed, read_shape
from tensordict_consolidate.common.dtypes import DTYPES, byte_view, check_storable, from_buffer
from tensordict_consolidate.common.errors import (
    FormatError,
    KeyPath,
    LimitError,
    UnstorableError,
    brief,
    show_key,
)
from tensordict_consolidate.common.pickles import pickled, unpickled

_ATOMS = frozenset({str, bool, type(None)})
# Between two lone surrogates whose escapes JSON would read as one character.
_SEAM = re.compile("(?<=[\ud800-\udbff])(?=[\udc00-\udfff])")
_PAIR = re.compile("[\ud800-\udbff][\udc00-\udfff]")
# Past this, Python refuses to convert between an integer and its decimal digits.
_MAX_INT_BITS = 2000
_ARRAY_KINDS = "biufcSUVmM"


def _text(data: Any) -> str:
    return base64.b64encode(data).decode("ascii")


def _data(text: str) -> bytes:
    return base64.b64decode(text, validate=True)


def is_numpys_own(dtype: np.dtype[Any]) -> bool:
    """Tell a dtype from one that a library has added, whose type string names only raw bytes."""
    return dtype.isbuiltin != 2


def _array_parts(array: Any) -> list[Any]:
    if array.dtype.names:
        fields = {name: np.asarray(array)[name] for name in array.dtype.names}
        return ["records", list(array.shape), fields]
    if array.dtype.kind == "O":
        return ["objects", list(array.shape), array.reshape(-1).tolist()]
    is_known = array.dtype.kind in _ARRAY_KINDS and is_numpys_own(array.dtype)
    if not is_known or (array.shape and not array.itemsize):
        raise LookupError
    return [array.dtype.str, list(array.shape), _text(array.tobytes())]


def _array(parts: list[Any]) -> Any:
    name, shape, text = parts
    if name == "objects":
        return np.fromiter(text, object, len(text)).reshape(shape)
    if name == "records":
        return _records(shape, text)
    if name[1] not in _ARRAY_KINDS or "," in name or len(shape) > MAX_DIMS or -1 in shape:
        raise ValueError("not a plain array")
    if not (dtype := np.dtype(name)).itemsize and not shape:  # Such as an empty ``np.str_``.
        return np.zeros((), dtype)
    return np.frombuffer(_data(text), dtype).reshape(shape).copy()


def _records(shape: list[int], fields: dict[str, Any]) -> Any:
    if any(list(field.shape[: len(shape)]) != shape for field in fields.values()):
        raise ValueError("a field does not have the shape of its records")
    array = np.empty(shape, [(name, x.dtype, x.shape[len(shape) :]) for name, x in fields.items()])
    for name, field in fields.items():
        array[name] = field
    return array


def _tensor_parts(tensor: torch.Tensor) -> list[Any]:
    if tensor.is_nested:
        raise LookupError
    check_storable(tensor, ())
    return [str(tensor.dtype), list(tensor.shape), _text(byte_view(tensor))]


def _tensor(parts: list[Any]) -> torch.Tensor:
    dtype, shape, data = DTYPES[parts[0]], read_shape(parts[1], "", ()), _data(parts[2])
    if len(data) != shape.numel() * dtype.itemsize:
        raise ValueError("the length does not fit the shape")
    return from_buffer(data, dtype, shape)


def _pairs(mapping: Any) -> list[Any]:
    return [item for pair in mapping.items() for item in pair]


def _unpaired(items: list[Any]) -> Any:
    return zip(items[::2], items[1::2], strict=True)


def _iso(moment: Any) -> Any:
    if not isinstance(getattr(moment, "tzinfo", None), datetime.timezone | None):
        raise LookupError  # Its text would keep the offset and lose the zone.
    return [moment.isoformat(), 1] if getattr(moment, "fold", 0) else moment.isoformat()


def _datetime(payload: Any) -> datetime.datetime:
    text, fold = (payload, 0) if type(payload) is str else payload
    return datetime.datetime.fromisoformat(text).replace(fold=fold)


# tag: (type, to its payload, from its payload). A payload is encoded in its turn.
_TAGGED: dict[str, tuple[type, Callable[[Any], Any], Callable[[Any], Any]]] = {
    "str": (str, _SEAM.split, "".join),
    "int": (int, hex, lambda text: int(text, 16)),
    "float": (float, repr, float),
    "complex": (complex, lambda z: [z.real, z.imag], lambda parts: complex(*parts)),
    "bytes": (bytes, _text, _data),
    "bytearray": (bytearray, _text, lambda text: bytearray(_data(text))),
    "tuple": (tuple, list, tuple),
    "set": (set, list, set),
    "frozenset": (frozenset, list, frozenset),
    "dict": (dict, _pairs, lambda items: dict(_unpaired(items))),
    "ordered_dict": (
        collections.OrderedDict,
        _pairs,
        lambda items: collections.OrderedDict(_unpaired(items)),
    ),
    "range": (range, lambda r: [r.start, r.stop, r.step], lambda parts: range(*parts)),
    "slice": (slice, lambda s: [s.start, s.stop, s.step], lambda parts: slice(*parts)),
    "path": (type(pathlib.Path()), str, pathlib.Path),
    "date": (datetime.date, _iso, datetime.date.fromisoformat),
    "datetime": (datetime.datetime, _iso, _datetime),
    "size": (torch.Size, list, torch.Size),
    "dtype": (torch.dtype, str, DTYPES.__getitem__),
    "device": (torch.device, str, lambda name: torch.device(str(name))),
    "tensor": (torch.Tensor, _tensor_parts, _tensor),
    "array": (np.ndarray, _array_parts, _array),
    "scalar": (np.generic, _array_parts, lambda parts: _array(parts)[()]),
}
_TAG_OF = {kind: tag for tag, (kind, _, _) in _TAGGED.items()}


def has_surrogate_pair(text: str) -> bool:
    """Tell whether two lone surrogates are neighbours that JSON's escapes would join."""
    return not text.isascii() and _PAIR.search(text) is not None


def are_plain_atoms(values: Collection[Any]) -> bool:
    """Tell, with no Python call for each, whether all are ``None``, booleans or plain strings."""
    if not _ATOMS.issuperset(map(type, values)):
        return False
    texts = filter(str.__instancecheck__, values)
    return not any(map(_PAIR.search, itertools.filterfalse(str.isascii, texts)))


def is_plain_json(value: Any, depth: int = 0) -> bool:
    """Tell whether Python's ``json`` gives a value back unchanged. It writes ``NaN`` bare."""
    kind = type(value)
    if kind in _ATOMS or kind is float:
        return kind is not str or not has_surrogate_pair(value)
    if kind is int:
        return bool(value.bit_length() <= _MAX_INT_BITS)
    if depth >= MAX_DEPTH:
        return False
    if kind is dict:
        return _has_plain_keys(value) and all(is_plain_json(v, depth + 1) for v in value.values())
    return kind is list and all(is_plain_json(item, depth + 1) for item in value)


def _has_plain_keys(mapping: dict[Any, Any]) -> bool:
    return all(type(key) is str and not has_surrogate_pair(key) for key in mapping)


def encode_value(value: Any, path: KeyPath = (), allow_pickle: bool = False, depth: int = 0) -> Any:
    """Return a value in a form that ``json.dumps`` takes and ``decode_value`` undoes.

    Args:
        value: Any Python value.
        path: The entry that holds it, for messages.
        allow_pickle: Pickle the parts that have no other encoding.
        depth: How many lists and dictionaries hold it.

    Raises:
        UnstorableError: If a part of it cannot be encoded.
    """
    kind = type(value)
    if (
        (kind in _ATOMS and (kind is not str or not has_surrogate_pair(value)))
        or (kind is int and value.bit_length() <= _MAX_INT_BITS)
        or (kind is float and math.isfinite(value))
    ):
        return value
    if depth >= MAX_DEPTH:
        raise UnstorableError(
            f"Cannot store {show_key(path)}: its value is nested more than {MAX_DEPTH} levels "
            "deep, or contains itself."
        )
    if kind is list:
        return [encode_value(item, path, allow_pickle, depth + 1) for item in value]
    if kind is dict and "$" not in value and _has_plain_keys(value):
        return {k: encode_value(v, path, allow_pickle, depth + 1) for k, v in value.items()}
    try:
        tag = "scalar" if isinstance(value, np.generic) else _TAG_OF[kind]
        payload = _TAGGED[tag][1](value)
    except (LookupError, UnstorableError):
        if not allow_pickle:
            raise UnstorableError(
                f"Cannot store {show_key(path)}: a value of type {kind.__qualname__} has no "
                "encoding without pickle."
            ) from None
        return {"$": "pickle", "v": _text(pickled(value, path, 5))}
    return {"$": tag, "v": encode_value(payload, path, allow_pickle, depth)}


def encode_values(values: Sequence[Any], path: KeyPath = ()) -> list[Any]:
    """Encode each value of a column. A column of strings costs one pass."""
    if are_plain_atoms(values):
        return list(values)
    return [encode_value(value, path) for value in values]


def decode_value(
    encoded: Any, source: object, path: KeyPath = (), allow_pickle: bool = False, depth: int = 0
) -> Any:
    """Undo ``encode_value``.

    Raises:
        FormatError: If the encoding is malformed, or holds a pickle that is not allowed.
    """
    kind = type(encoded)
    if kind is not list and kind is not dict:
        return encoded
    if depth >= MAX_DEPTH:
        raise LimitError(source, f"{show_key(path)} is nested more than {MAX_DEPTH} levels deep")
    if kind is list:
        return [decode_value(item, source, path, allow_pickle, depth + 1) for item in encoded]
    if "$" not in encoded:
        return {
            k: decode_value(v, source, path, allow_pickle, depth + 1) for k, v in encoded.items()
        }
    tag, payload = encoded["$"], encoded.get("v")
    if type(tag) is not str or type(payload) not in (str, list):
        raise malformed(source, path, f"{brief(encoded)} is not an encoded value")
    if tag == "pickle":
        return unpickled(lambda: _data(payload), source, path, allow_pickle)
    payload = decode_value(payload, source, path, allow_pickle, depth)
    try:
        return _TAGGED[tag][2](payload)
    except Exception as error:  # Each constructor has errors of its own for a bad payload.
        cause = error.cause if isinstance(error, FormatError) else brief(error)
        raise malformed(source, path, f"bad {brief(tag)} value: {cause}") from error


def decode_values(
    encoded: list[Any], source: object, path: KeyPath = (), *, allow_pickle: bool = False
) -> list[Any]:
    """Undo ``encode_values``."""
    if {list, dict}.isdisjoint(map(type, encoded)):
        return encoded
    return [decode_value(item, source, path, allow_pickle) for item in encoded]
