"""Table files for the command line, which reads them in parts and changes nothing."""

from __future__ import annotations

import functools
from collections.abc import Collection
from typing import Any

import numpy as np
from torch import Size

from tensordict_consolidate.tables._columns import Path, to_table
from tensordict_consolidate.tables._entries import Reader, note_of
from tensordict_consolidate.tables._io import name_of, named_errors, pa, pq, reading, writing
from tensordict_consolidate.tables._parquet import check_rows
from tensordict_core import TensorDictBase
from tensordict_core.backend import Entry, Index, Stub, is_branch, is_dense_tensor


def open_parquet(source: Any) -> tuple[Any, bool]:
    """Return the tensordict of an open file, and whether each read compares checksums."""
    file = _ParquetFile(source)
    return ParquetLevel(file, (), file.empty), file.note.get("checksums") is True


class _ParquetFile:
    def __init__(self, source: Any) -> None:
        self._name = source.name
        with named_errors(self._name):
            self._file = pq.ParquetFile(source, page_checksum_verification=True)
            schema, metadata = self._file.schema_arrow, self._file.metadata
        self.empty = Reader(self._name).table(pa.Table.from_batches([], schema))
        self.note = note_of(schema, self._name)
        groups = [metadata.row_group(n) for n in range(metadata.num_row_groups)]
        self.starts = np.cumsum([0, *[group.num_rows for group in groups]])
        chunks = [group.column(n) for group in groups for n in range(group.num_columns)]
        # With nulls or times, the kind of an entry depends on the values.
        self.unsure = {
            f"{chunk.path_in_schema}."
            for chunk in chunks
            if not chunk.is_stats_set
            or chunk.statistics.null_count != 0
            or chunk.statistics.logical_type.type == "TIMESTAMP"
        }
        self.read = functools.lru_cache(1)(self._read)

    def _read(self, path: Path, groups: range | None) -> Entry:
        groups = range(len(self.starts) - 1) if groups is None else groups
        with named_errors(self._name):
            table = self._file.read_row_groups(groups, [".".join(path)])
        check_rows(len(table), self.starts[groups.stop] - self.starts[groups.start], self._name)
        return Reader(self._name, wanted=[path]).table(table).get(path)


class ParquetLevel(TensorDictBase):
    """A level of a Parquet file. A dense leaf is read by groups of rows, and any other whole."""

    _remote = True

    def __init__(self, file: _ParquetFile, path: Path, empty: Any) -> None:
        self._file, self._path, self._empty = file, path, empty
        rows = int(file.starts[-1]) or (0 if file.empty._keys() else len(file.empty))
        self._batch_size, self._names = Size([rows, *empty.batch_size[1:]]), empty._names

    def _keys(self) -> Collection[str]:
        return list(self._empty._keys())

    def _get(self, key: str) -> Entry | None:
        path, empty = (*self._path, key), self._empty._get(key)
        if is_branch(empty):
            return ParquetLevel(self._file, path, empty)
        return None if empty is None else self._file.read(path, None)

    def _describe(self, key: str) -> Entry | Stub | None:
        empty, name = self._empty._get(key), ".".join((*self._path, key, ""))
        if not is_dense_tensor(empty) or any(c.startswith(name) for c in self._file.unsure):
            return self._get(key)
        return Stub(type(empty), Size([len(self), *empty.shape[1:]]), empty.dtype, empty.device)

    def _get_at(self, key: str, index: Index) -> Entry:
        path, starts = (*self._path, key), self._file.starts
        first, *rest = index.items or [slice(None)]
        if type(first) is int:
            rows = range(first % len(self), first % len(self) + 1)
        elif type(first) is not slice or not (rows := range(len(self))[first]):
            return self._file.read(path, None)[index.items]
        low, high = np.searchsorted(starts, [rows[0], rows[-1]], "right").tolist()
        start, stop = rows.start - int(starts[low - 1]), rows.stop - int(starts[low - 1])
        first = start if type(first) is int else slice(start, stop, rows.step)
        return self._file.read(path, range(low - 1, high))[(first, *rest)]


def write_ipc(td: Any, path: Any) -> None:
    """Write an Arrow file, which is also known as Feather."""
    table = to_table(td)
    with writing(path) as draft, pa.ipc.new_file(draft, table.schema) as file:
        file.write_table(table)


def read_ipc(path: Any) -> Any:
    """Read an Arrow file or stream. The tensors may be a mapping that must not be written to."""
    with reading(path) as file:
        file = pa.memory_map(path) if isinstance(file, pa.OSFile) else file
        opener = pa.ipc.open_file if file.read(6) == b"ARROW1" else pa.ipc.open_stream
        file.seek(0)
        table = opener(file).read_all()
        # Unlike Parquet's reader, this one trusts the offsets.
        table.validate(full=True)
        return Reader(name_of(path), copy=False).table(table)
