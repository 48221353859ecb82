"""The ``meta.json`` of a folder: writing one, and finding things in one."""

from __future__ import annotations

import json
from typing import Any, Final, TypeAlias

from tensordict_consolidate.common.checks import (
    check_version,
    check_write_size,
    malformed,
    parse_json,
    refuse_lfs_pointer,
)
from tensordict_consolidate.common.checksums import altered_metadata, json_checksum
from tensordict_consolidate.common.errors import ForeignDataError, KeyPath, brief
from tensordict_consolidate.common.values import has_surrogate_pair
from tensordict_consolidate.memmap._names import EXTENSION
from tensordict_core.backend import Kind

Json: TypeAlias = dict[str, Any]

# Two kinds of folder besides those of core. Only ``TEXT`` needs format version 2.
TENSORCLASS: Final = "tensorclass"
TEXT: Final = "text"
OBJECT_FOLDERS: Final = (*Kind.OBJECTS, TEXT)
TYPES: Final = {
    Kind.DENSE: "tensordict._td.TensorDict",
    Kind.LAZY: "tensordict._lazy.LazyStackedTensorDict",
    Kind.OBJECT: "tensordict.tensorclass.NonTensorData",
    Kind.METADATA: "tensordict.tensorclass.MetaData",
    Kind.COLUMN: "tensordict.tensorclass.NonTensorStack",
    Kind.JAGGED: "tensordict.JaggedTensor",
    Kind.UNBATCHED: "tensordict.UnbatchedTensor",
    TEXT: "tensordict.StringColumn",
}
_KINDS = {name.rpartition(".")[2]: kind for kind, name in TYPES.items()}


def type_name(kind: str) -> str:
    """Return the name of the class for a kind of folder."""
    return TYPES[kind].rpartition(".")[2]


def type_items(kind: str) -> Json:
    """Return the items by which the PyPI release knows one of its own classes."""
    return {
        "_type": f"<class '{TYPES[kind]}'>",
        "_format_version": 2 if kind == TEXT else 1,
        "_class": f"tensordict:{type_name(kind)}",
    }


def encoded(meta: Json, path: KeyPath) -> bytes:
    """Return the text of a ``meta.json``, unless a reader would refuse its size."""
    text = json.dumps(meta).encode()
    if b"\\ud" in text and has_surrogate_pair(raw := json.dumps(meta, ensure_ascii=False)):
        text = raw.encode(errors="surrogatepass")  # It is in a key or a name.
    check_write_size(len(text), path)
    return text


def sealed(meta: Json) -> Json:
    """Let the extension of a level count its records and hold their checksum, and return it."""
    if "shape" not in meta:  # It is no level, and has no records.
        return meta
    records = list(records_of(meta).items())
    extension = meta[EXTENSION] = {"version": 1, "keys": {}, **extension_of(meta)}
    extension.update(count=len(records), crc32=_structure_checksum(meta, records, extension))
    return meta


def _structure_checksum(meta: Json, records: list[tuple[str, Json]], extension: Json) -> int:
    """Return the CRC-32 of what decides how the files of a level are read."""
    names = meta.get("_names")
    facts = [
        [key, record.get("dtype"), record.get("shape"), record.get("is_nested")]
        for key, record in sorted(records)
    ]
    level = meta.get("shape"), names if type(names) is list else None
    return json_checksum([*level, extension.get("keys"), extension.get("ragged_dim"), facts])


def entries_of(meta: Json, source: str, path: KeyPath) -> dict[str, tuple[str, Json]]:
    """Return the stored key and the record of each key, after checking them."""
    records, extension = list(records_of(meta).items()), extension_of(meta)
    count, aliases = extension.get("count"), extension.get("keys", {})
    # Records that another program has added come after ours.
    if extension and (
        type(count) is not int
        or extension.get("crc32") != _structure_checksum(meta, records[:count], extension)
    ):
        raise altered_metadata(source, path)
    if type(aliases) is dict and all(type(key) is str for key in aliases.values()):
        entries = {aliases.get(stored, stored): (stored, record) for stored, record in records}
        if len(entries) == len(records):
            return entries
    raise malformed(source, path, f"{brief(aliases)} does not give each entry a key of its own")


def parse_meta(text: bytes, source: str, path: KeyPath) -> Json:
    """Parse a ``meta.json``, and refuse one that this version does not know."""
    refuse_lfs_pointer(text, source)
    meta = parse_json(text, source)
    if type(meta) is not dict or type(meta.get("_type")) is not str:
        raise ForeignDataError(source, "it does not describe a tensordict")
    known = 2 if meta["_type"].endswith(f"{TYPES[TEXT]}'>") else 1
    for version in (meta.get("_format_version", known), extension_of(meta).get("version", known)):
        if type(version) is int and version > known:
            check_version(version, known, source)
        # An entry named "_format_version" takes the place of that item.
        if version != known and type(version) is not dict:
            raise malformed(source, path, f"{brief(version)} is not a format version")
    return meta


def extension_of(meta: Json) -> Json:
    """Return what we add to the PyPI release's layout. It is empty where that release wrote."""
    is_shared = "_metadata" in meta and kind_of(meta) in (Kind.OBJECT, Kind.METADATA)
    holder = meta["_metadata"] if is_shared else meta
    extension = holder.get(EXTENSION) if type(holder) is dict else None
    return extension if type(extension) is dict and not _is_record(extension) else {}


def type_of(meta: Json) -> str:
    """Return the ``module.Name`` in ``_type``."""
    return str(meta["_type"]).removeprefix("<class '").removesuffix("'>")


def kind_of(meta: Json) -> str:
    """Return what a folder holds."""
    module, _, name = type_of(meta).rpartition(".")
    if module.partition(".")[0] == "tensordict" and name in _KINDS:
        return _KINDS[name]
    # A subclass of TensorDict is stored under its own name.
    return Kind.DENSE if type(meta.get("shape")) is list and "device" in meta else TENSORCLASS


def records_of(meta: Json) -> dict[str, Json]:
    """Return the record of each entry, by stored key. Items that are no record are passed over."""
    return {key: item for key, item in meta.items() if type(item) is dict and _is_record(item)}


def _is_record(item: Json) -> bool:
    return "type" in item or "dtype" in item or "is_nested" in item
