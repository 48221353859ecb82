"""The ``meta.json`` of a folder with entries: writing it, and finding things in one."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable
from typing import Any

from tensordict_consolidate.common.checks import (
    check_metadata_size,
    check_version,
    check_write_size,
    malformed,
    parse_json,
)
from tensordict_consolidate.common.checksums import json_checksum
from tensordict_consolidate.common.classes import class_in, class_text
from tensordict_consolidate.common.errors import (
    ForeignDataError,
    KeyPath,
    TruncatedError,
    brief,
    show_key,
)
from tensordict_consolidate.memmap._names import EXTENSION, INCOMPLETE, META
from tensordict_consolidate.memmap._raw import regular_size
from tensordict_consolidate.memmap._tree import Kind, Leaf, Level, Objects

VERSION = 1
Json = dict[str, Any]

_KINDS = {kind.value.rpartition(".")[2]: kind for kind in Kind if kind is not Kind.TENSORCLASS}


def type_items(kind: Kind) -> Json:
    """Return the items by which the PyPI release knows one of its own classes."""
    name = kind.value.rpartition(".")[2]
    return {
        "_type": class_text(kind.value),
        "_format_version": 1,
        "_class": f"tensordict:{name}",
    }


def encoded(meta: Json, path: KeyPath) -> bytes:
    """Return the text of a ``meta.json``, unless a reader would refuse its size."""
    text = json.dumps(meta).encode()
    check_write_size(len(text), path)
    return text


def level_text(level: Level) -> bytes:
    """Return the ``meta.json`` of a level."""
    if level.kind is Kind.TENSORCLASS:
        return encoded({"_type": class_text(str(level.class_name))}, level.path)
    extension: Json = {"version": VERSION, "count": len(level.entries)}
    if level.class_name is not None:
        extension["class"] = level.class_name
    if level.kind is Kind.LAZY:
        if not level.entries:
            extension["batch_size"] = list(level.batch_size)
        meta = {**type_items(Kind.LAZY), "stack_dim": level.dim, "stack_dim_name": level.dim_name}
        return encoded({**meta, EXTENSION: extension}, level.path)
    if level.kind is Kind.JAGGED:
        extension["ragged_dim"] = level.dim
    records = {level.stored_keys[key]: record_of(entry) for key, entry in level.entries.items()}
    extension["keys"] = {alias: key for key, alias in level.stored_keys.items() if alias != key}
    meta = {**records, "shape": list(level.batch_size), "device": "cpu"}
    if level.names is not None:
        meta["_names"] = list(level.names)
    for name, value in type_items(level.kind).items():
        meta.setdefault(name, value)
    return encoded(sealed(meta, extension), level.path)


def sealed(meta: Json, extension: Json) -> Json:
    """Return ``meta`` with our extension, which counts its records and holds their checksum."""
    records = records_of(meta)
    crc = structure_checksum(meta, records.items(), extension)
    return {**meta, EXTENSION: {**extension, "count": len(records), "crc32": crc}}


def structure_checksum(meta: Json, records: Iterable[tuple[str, Json]], extension: Json) -> int:
    """Return the CRC-32 of what decides how the files of a level are read."""
    names = meta.get("_names")
    facts = [
        meta.get("shape"),
        names if type(names) is list else None,
        extension.get("keys"),
        extension.get("ragged_dim"),
        [
            [key, record.get("dtype"), record.get("shape"), record.get("is_nested")]
            for key, record in sorted(records, key=lambda pair: pair[0])
        ],
    ]
    return json_checksum(facts)


def record_of(entry: Leaf | Objects | Level) -> Json:
    """Return what the ``meta.json`` of its parent says about an entry."""
    if not isinstance(entry, Leaf):
        is_class = isinstance(entry, Level) and entry.kind is Kind.TENSORCLASS
        name = entry.class_name if isinstance(entry, Level) and is_class else entry.kind.value
        return {"type": str(name).rpartition(".")[2]}
    table = entry.table
    record: Json = {
        "device": "cpu",
        "shape": list((table or entry).shape),
        "dtype": str(entry.dtype),
        "is_nested": table is not None,
    }
    if entry.checksum is not None:
        record["crc32"] = entry.checksum
        if table is not None:
            record["shape_crc32"] = table.checksum
    return record


def read_text(folder: str, path: KeyPath) -> bytes:
    """Return the text of the ``meta.json`` in ``folder``."""
    file = os.path.join(folder, META)
    size = regular_size(file)
    if size is None:
        if os.path.lexists(os.path.join(folder, INCOMPLETE)):
            raise ForeignDataError(folder, "a write to it was interrupted, or is still going on")
        raise TruncatedError(folder, f"the {META} of {show_key(path)} is missing")
    check_metadata_size(size, file)
    with open(file, "rb") as opened:
        return opened.read(size)


def parse_meta(text: bytes, source: str, path: KeyPath) -> Json:
    """Parse a ``meta.json``, and refuse one that this version does not know."""
    meta = parse_json(text, source)
    if type(meta) is not dict or type(meta.get("_type")) is not str:
        raise ForeignDataError(source, "it does not describe a tensordict")
    for version in (meta.get("_format_version", 1), extension_of(meta).get("version", VERSION)):
        if type(version) is int and version > VERSION:
            check_version(version, VERSION, source)
        # An entry named "_format_version" takes the place of that item.
        if version != VERSION and type(version) is not dict:
            raise malformed(source, path, f"{brief(version)} is not a format version")
    return meta


def extension_of(meta: Json) -> Json:
    """Return what we add to the PyPI release's layout. It is empty where that release wrote."""
    holder = (
        meta["_metadata"]
        if kind_of(meta) in (Kind.SHARED, Kind.META_DATA) and "_metadata" in meta
        else meta
    )
    extension = holder.get(EXTENSION) if type(holder) is dict else None
    return extension if type(extension) is dict and not _is_record(extension) else {}


def class_name_of(meta: Json) -> str:
    """Return the ``module.Name`` in ``_type``."""
    return class_in(meta["_type"]) or str(meta["_type"])


def kind_of(meta: Json) -> Kind:
    """Return what a folder holds."""
    module, _, name = class_name_of(meta).rpartition(".")
    if module.partition(".")[0] == "tensordict" and name in _KINDS:
        return _KINDS[name]
    # A subclass of TensorDict is stored under its own name.
    return Kind.DENSE if type(meta.get("shape")) is list and "device" in meta else Kind.TENSORCLASS


def records_of(meta: Json) -> dict[str, Json]:
    """Return the record of each entry, by stored key. Items that are no record are passed over."""
    return {key: item for key, item in meta.items() if type(item) is dict and _is_record(item)}


def _is_record(item: Json) -> bool:
    return "type" in item or "dtype" in item or "is_nested" in item
