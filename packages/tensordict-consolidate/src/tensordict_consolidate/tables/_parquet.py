"""Parquet files."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from typing import Any

from tensordict_consolidate.common.errors import FormatError, TruncatedError, show_key
from tensordict_consolidate.tables._columns import Path, to_table
from tensordict_consolidate.tables._entries import Reader, note_of
from tensordict_consolidate.tables._io import name_of, named_errors, pa, pq, reading, writing
from tensordict_keys import NestedKey, key_path

_GROUP_BYTES, _GROUP_ROWS = 128 << 20, 1 << 20
_SAMPLE_ROWS = 4096


def write_parquet(td: Any, path: Any, separator: str | None = None, **options: Any) -> None:
    """Write a Parquet file, by default with a checksum for each page."""
    options.setdefault("write_page_checksum", True)
    table = to_table(td, separator, True, checksums=options["write_page_checksum"])
    # A reader of some rows decodes their whole group, so wide rows get smaller groups.
    rows = _GROUP_BYTES * len(table) // max(table.get_total_buffer_size(), 1)
    options.setdefault("row_group_size", min(max(rows, 1), _GROUP_ROWS))
    if "column_encoding" not in options:
        first = table[:_SAMPLE_ROWS].to_batches()
        columns = zip(table.column_names, first[0].columns) if first else []
        options.setdefault("use_dictionary", [path for c in columns for path in _repeating(*c)])
    with writing(path) as draft:
        pq.write_table(table, draft, **options)


def _repeating(name: str, sample: Any) -> Iterator[str]:
    """Yield the leaves that a dictionary may shorten. To try one on measured floats takes long."""
    sample = getattr(sample, "storage", sample)
    if pa.types.is_struct(sample.type):
        for field, child in zip(sample.type, sample.flatten()):
            yield from _repeating(f"{name}.{field.name}", child)
    elif pa.types.is_nested(sample.type):
        yield from _repeating(f"{name}.list.element", sample.values[:_SAMPLE_ROWS])
    elif sample.type not in (pa.float32(), pa.float64()) or len(sample.unique()) < 0.9 * len(
        sample
    ):
        yield name


def read_parquet(
    path: Any, how: dict[str, Any], columns: Sequence[NestedKey] | None = None, **options: Any
) -> Any:
    """Read a file, or a directory of them. ``how`` has the options of a ``Reader``."""
    reader = Reader(name_of(path), **how)
    options = {"page_checksum_verification": True} | options
    if not hasattr(path, "read") and os.path.isdir(path):
        return _read_dataset(os.fspath(path), reader, columns, options)
    with reading(path) as file:
        if len(options) > 1:
            return _read_dataset(file, reader, columns, options)
        parquet = pq.ParquetFile(file, **options)
        chosen = _choose(reader, parquet.schema_arrow, columns)
        table = parquet.read(_dotted(chosen))
        check_rows(len(table), parquet.metadata.num_rows, reader.source)
        return reader.table(table)


def check_rows(found: int, listed: int, source: str) -> None:
    """The header of a page has no checksum, and pyarrow passes over a page of an unknown type."""
    if found != listed:
        raise TruncatedError(source, f"it lists {listed} rows, and its pages hold {found}")


def _read_dataset(
    source: Any, reader: Reader, columns: Sequence[NestedKey] | None, options: dict[str, Any]
) -> Any:
    dataset = pq.ParquetDataset(source)
    # Left to itself, pyarrow takes the columns and the notes of the first file for those of all.
    schemas = [dataset.schema, *[part.physical_schema for part in dataset.fragments]]
    if len(schemas) > 2 and "schema" not in options:
        with named_errors(reader.source):
            options["schema"] = pa.unify_schemas(schemas, promote_options="permissive")
    chosen = _choose(reader, options.get("schema") or dataset.schema, columns)
    notes: dict[Path, Any] = {}
    for path, field in [pair for schema in schemas for pair in _fields(schema, ())]:
        note = note_of(field, reader.source, path) | {"kind": None}
        if (chosen is None or path in chosen) and notes.setdefault(path, note) != note:
            cause = f"its files store {show_key(path)} in different ways. Read them one by one"
            raise FormatError(reader.source, cause)
    names = _dotted(chosen and [path[:1] for path in chosen])
    return reader.table(pq.read_table(source, columns=names, **options))


def iterate_parquet(
    path: Any, how: dict[str, Any], columns: Sequence[NestedKey] | None, rows: int
) -> Iterator[Any]:
    """Yield the rows of a file in batches, and hold one at a time."""
    reader = Reader(name_of(path), **how)
    with reading(path) as file:
        parquet = pq.ParquetFile(
            file, page_checksum_verification=True, buffer_size=1 << 20, pre_buffer=False
        )
        chosen = _choose(reader, parquet.schema_arrow, columns)
        found = 0
        for batch in parquet.iter_batches(rows, columns=_dotted(chosen)):
            found += len(batch)
            yield reader.table(pa.table(batch))
        check_rows(found, parquet.metadata.num_rows, reader.source)


def _choose(reader: Reader, schema: Any, columns: Sequence[NestedKey] | None) -> list[Path] | None:
    """Return where the file has each of the columns, and have the reader take no others."""
    if columns is None:
        return None
    if isinstance(columns, str):
        raise TypeError(f"columns must be a list of keys, such as [{columns!r}].")
    separator = reader.separator
    known = {
        (*(path[0].split(separator) if separator else path[:1]), *path[1:]): path
        for path, _ in _fields(schema, ())
    }
    reader.wanted, chosen = [], []
    for column in columns:
        key = key_path(column)
        if key not in known:
            key = tuple(part for name in key for part in name.split(separator or "."))
        found = [path for place, path in known.items() if place[: len(key)] == key]
        if not found:
            raise ValueError(f"{reader.source} has no column {column!r}, only {schema.names}.")
        reader.wanted.append(key)
        chosen += found
    return chosen


def _dotted(paths: list[Path] | None) -> list[str] | None:
    return None if paths is None else list(dict.fromkeys(map(".".join, paths)))


def _fields(fields: Any, above: Path) -> Iterator[tuple[Path, Any]]:
    for field in fields:
        yield (*above, field.name), field
        if pa.types.is_struct(field.type):
            yield from _fields(field.type, (*above, field.name))
