"""How keys, dtypes and the facts that HDF5 has no place for are stored."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterator
from typing import Any, NamedTuple
from urllib.parse import quote, unquote

import numpy as np
import torch
from torch import Size

from tensordict_consolidate.common.checks import (
    check_version,
    malformed,
    parse_json,
    read_names,
    read_shape,
)
from tensordict_consolidate.common.checksums import altered_metadata, json_checksum
from tensordict_consolidate.common.errors import (
    ForeignDataError,
    FormatError,
    KeyPath,
    brief,
    show_key,
)
from tensordict_consolidate.common.extras import extra
from tensordict_core.backend import Names

VERSION = 1
GROUP_ATTRIBUTE = "__tensordict__"
ENTRY_ATTRIBUTE = "__tensordict_entry__"
STRING_ATTRIBUTE = "__tensordict_str__"
STACK_ATTRIBUTE = "__tensordict_stack__"
# Where a replacement is written before it takes the place of the old entry.
PENDING = "%key:%pending"

# Keys keep their order. From version 1.8 on, HDF5 checksums the dtypes and shapes that it stores.
FILE_OPTIONS = {"track_order": True, "libver": ("v108", "latest")}


_ESCAPED = "%key:"
_NUMPY_NAMES = (
    "bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 float16 float32 float64 "
    "complex64 complex128"
)
TORCH_DTYPES = {np.dtype(name): getattr(torch, name) for name in _NUMPY_NAMES.split()}
NUMPY_DTYPES = {dtype: name for name, dtype in TORCH_DTYPES.items()}


def h5py() -> Any:
    """Return the h5py module, which is imported on first use."""
    return extra("h5py")


def is_plain_text(text: str) -> bool:
    """Tell whether HDF5 gives a string back unchanged: it ends one at NUL, and wants UTF-8."""
    return "\0" not in text and (text.isascii() or text == text.encode(errors="replace").decode())


def name_of(key: str) -> str:
    """Return the name of the link that stores a key."""
    is_path = key in ("", ".") or "/" in key
    if is_path or key.startswith(_ESCAPED) or not is_plain_text(key):
        return _ESCAPED + quote(key, safe="", errors="surrogatepass")
    return key


def key_of(name: bytes) -> str:
    """Undo ``name_of``. Any other name is its own key."""
    text = name.decode(errors="surrogateescape")
    if text.startswith(_ESCAPED):
        with contextlib.suppress(UnicodeError):
            key = unquote(text.removeprefix(_ESCAPED), errors="surrogatepass")
            if name_of(key) == text:
                return key
    return text


def stored_dtype(dtype: torch.dtype) -> np.dtype[Any]:
    """Return the dtype of a dataset. Opaque bytes keep other readers from misreading the rest."""
    return NUMPY_DTYPES.get(dtype) or np.dtype(f"V{dtype.itemsize}")


class GroupFacts(NamedTuple):
    """What the attribute of a group says. ``version`` is ``None`` if we did not write it."""

    batch_size: Size
    names: Names | None
    version: int | None = VERSION
    checksum: bool = False

    def store(self, group: Any) -> None:
        """Write the attribute."""
        facts: dict[str, Any] = {"batch_size": list(self.batch_size), "version": 1}
        if self.names is not None:
            facts["names"] = list(self.names)
        facts["extension"] = {"version": VERSION, "checksum": self.checksum, "crc32": self.crc32()}
        _store_json(group, GROUP_ATTRIBUTE, facts)

    def crc32(self) -> int:
        """Return the checksum of the batch size and the names."""
        return json_checksum([self.batch_size, self.names])


def store_entry_facts(dataset: Any, facts: dict[str, Any]) -> None:
    """Write the attribute of a dataset, if there is anything to say."""
    if facts:
        _store_json(dataset, ENTRY_ATTRIBUTE, facts)


def _store_json(item: Any, name: str, facts: dict[str, Any]) -> None:
    # A string of fixed length lies in the header, where the checksum of HDF5 covers it.
    item.attrs[name] = np.bytes_(json.dumps(facts))


def read_group_facts(group: Any, source: str, path: KeyPath) -> GroupFacts | None:
    """Return the facts of a group, if it has them."""
    facts = read_attribute(group, GROUP_ATTRIBUTE, source, path)
    if not facts:
        return None
    size = read_shape(facts.get("batch_size"), source, path)
    names = read_names(facts.get("names"), len(size), source, path)
    extension = facts.get("extension")
    if type(extension) is not dict:
        return GroupFacts(size, names, None)
    check_version(extension.get("version"), VERSION, source)
    found = GroupFacts(size, names, VERSION, extension.get("checksum") is True)
    if extension.get("crc32") != found.crc32():
        raise altered_metadata(source, path)
    return found


def read_attribute(item: Any, name: str, source: str, path: KeyPath) -> dict[str, Any]:
    """Return an attribute that holds a JSON object. It is empty if there is none."""
    if name not in item.attrs:
        return {}
    text = item.attrs[name]
    if isinstance(text, str):
        text = text.encode(errors="surrogateescape")
    facts = parse_json(text, source) if isinstance(text, bytes) else None
    if type(facts) is not dict:
        raise malformed(source, path, f"its attribute {name} is not a JSON object")
    return facts


# h5py has no exception of its own: it turns each error of the library into a built-in one.
LIBRARY_ERRORS = (OSError, KeyError, RuntimeError, TypeError, ValueError, OverflowError)


@contextlib.contextmanager
def reading(source: str, path: KeyPath) -> Iterator[None]:
    """Give an error of the library the name of the file and of the entry."""
    try:
        yield
    except FormatError:
        raise
    except LIBRARY_ERRORS as error:
        raise unreadable(source, path, error) from error


def unreadable(source: str, path: KeyPath, error: Exception) -> FormatError:
    """Return the error for something that the library could not read."""
    return ForeignDataError(source, f"HDF5 cannot read {show_key(path)}: {brief(error, 300)}")
