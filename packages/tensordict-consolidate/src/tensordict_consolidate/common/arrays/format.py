"""How dtypes, Python objects and the facts of a level are stored in groups and arrays."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Size

from tensordict_consolidate.common.checks import check_version, read_names, read_shape
from tensordict_consolidate.common.checksums import altered_metadata, json_checksum
from tensordict_consolidate.common.errors import KeyPath
from tensordict_consolidate.common.values import encode_values
from tensordict_core.backend import Names

Array: TypeAlias = NDArray[Any]

VERSION = 1
# Every attribute of ours starts with this.
OUR_ATTRIBUTES = "__tensordict_"
GROUP_ATTRIBUTE = "__tensordict__"
ENTRY_ATTRIBUTE = "__tensordict_entry__"
STACK_ATTRIBUTE = "__tensordict_stack__"
# Encodings: each element is a JSON text, or all of them are one list of numbers.
JSON = "json"
LIST = "list"

# This is how h5py spells UTF-8 of any length.
STRING = np.dtype(object, metadata={"vlen": str})
_NUMPY_NAMES = (
    "bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 float16 float32 float64 "
    "complex64 complex128"
)
TORCH_DTYPES = {np.dtype(name): getattr(torch, name) for name in _NUMPY_NAMES.split()}
NUMPY_DTYPES = {dtype: name for name, dtype in TORCH_DTYPES.items()}


def stored_dtype(dtype: torch.dtype) -> np.dtype[Any]:
    """Return the dtype of an array. Opaque bytes keep other readers from misreading the rest."""
    return NUMPY_DTYPES.get(dtype) or np.dtype(f"V{dtype.itemsize}")


def is_plain_text(text: object) -> bool:
    """Tell whether this is a string that comes back unchanged from UTF-8 that ends at NUL."""
    if type(text) is not str or "\0" in text:
        return False
    return text.isascii() or text == text.encode(errors="replace").decode()


class Encoded(NamedTuple):
    """Python objects as an array, with their encoding if its dtype does not tell it."""

    array: Array
    encoding: str | None = None
    attributes: Mapping[str, Any] = {}


def json_rows(values: list[Any], shape: Sequence[int], path: KeyPath) -> Encoded:
    """Return one JSON text per value.

    Raises:
        UnstorableError: If a value could be stored only as a pickle.
    """
    texts = [json.dumps(value) for value in encode_values(values, path)]
    return Encoded(np.array(texts, STRING).reshape(shape), JSON)


class GroupFacts(NamedTuple):
    """What the attribute of a group says. ``version`` is ``None`` if we did not write it."""

    batch_size: Size
    names: Names | None
    checksum: bool = False
    version: int | None = VERSION

    def attributes(self) -> dict[str, Any]:
        """Return the attribute, by its name."""
        facts: dict[str, Any] = {"batch_size": list(self.batch_size), "version": 1}
        if self.names is not None:
            facts["names"] = list(self.names)
        crc = json_checksum([self.batch_size, self.names])
        facts["extension"] = {"version": VERSION, "checksum": self.checksum, "crc32": crc}
        return {GROUP_ATTRIBUTE: facts}


def read_group_facts(facts: dict[str, Any], source: str, path: KeyPath) -> GroupFacts:
    """Undo ``GroupFacts.attributes``."""
    size = read_shape(facts.get("batch_size"), source, path)
    names = read_names(facts.get("names"), len(size), source, path)
    extension = facts.get("extension")
    if type(extension) is not dict:
        return GroupFacts(size, names, version=None)
    check_version(extension.get("version"), VERSION, source)
    if extension.get("crc32") != json_checksum([size, names]):
        raise altered_metadata(source, path)
    return GroupFacts(size, names, extension.get("checksum") is True)
