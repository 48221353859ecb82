"""Appends rows to a directory, at a cost that does not depend on how many it has.

The new bytes go after the old ones. Then each folder takes its new count of rows, children first.
Readers go by the count of the root, so the last of these small writes is the one that counts.
"""

from __future__ import annotations

import contextlib
import os
import stat
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Size, Tensor

from tensordict_consolidate.common.checks import check_depth, malformed, read_shape
from tensordict_consolidate.common.dtypes import check_storable
from tensordict_consolidate.common.errors import FormatError, KeyPath, brief, show_key
from tensordict_consolidate.common.files import PathLike, sync_directory
from tensordict_consolidate.common.mapped import FileOrigin, origin_of
from tensordict_consolidate.common.pickles import pickles_allowed
from tensordict_consolidate.common.streaming import chunks_of
from tensordict_consolidate.common.strings import encode_rows
from tensordict_consolidate.memmap._draft import one_writer
from tensordict_consolidate.memmap._files import Files
from tensordict_consolidate.memmap._meta import (
    OBJECT_FOLDERS,
    TEXT,
    TYPES,
    Json,
    encoded,
    entries_of,
    extension_of,
    kind_of,
    records_of,
    sealed,
)
from tensordict_consolidate.memmap._names import (
    EXTENSION,
    META,
    TABLE_SUFFIX,
    TENSOR_SUFFIX,
    below,
    stem_of,
)
from tensordict_consolidate.memmap._objects import Objects, read_objects, replace_with_text
from tensordict_consolidate.memmap._plan import Plan, TensorFile, suffixes
from tensordict_consolidate.memmap._raw import (
    Pieces,
    create_like,
    entry_at,
    replace_file,
    write_file,
)
from tensordict_consolidate.memmap._read import Leaf, leaf_of
from tensordict_consolidate.memmap._tensor import absolute
from tensordict_consolidate.memmap._text import text_names
from tensordict_core import TensorCollection, UnbatchedTensor
from tensordict_core.backend import Kind, is_branch, same_object, split

# A kill can come between two pages of one write, but not within one.
_PAGE_BYTES = 4096


class AppendError(ValueError, RuntimeError):
    """Some rows do not fit the directory that they should be appended to."""


def append_memmap(
    prefix: PathLike,
    rows: TensorCollection,
    *,
    allow_pickle: bool | None = None,
    sync: bool = False,
) -> None:
    """Add rows to a saved directory, along its first batch dimension.

    A reader, or the next call after a kill, finds all of these rows or none. Calls from several
    processes take turns. A tensordict that is already loaded keeps its number of rows.

    Args:
        prefix: A directory that :meth:`TensorDictBase.save` or a relative has written.
        rows: The same keys, dtypes and trailing shapes as there, with any number of rows.
        allow_pickle: Load the stored objects that are pickles, where they have to be compared
            with the new ones, or rewritten.
        sync: Return only once the disk has the rows, so that they outlast a power failure.

    Raises:
        ValueError: If nothing is saved there, or the rows do not fit. The message names the key,
            and nothing has changed.

    Examples:
        >>> import torch
        >>> from tensordict import TensorDict, append_memmap
        >>> _ = TensorDict(x=torch.zeros(1), note=["start"], batch_size=[1]).save("log")
        >>> append_memmap("log", TensorDict(x=torch.ones(2), note=["a", "b"], batch_size=[2]))
        >>> TensorDict.load("log")["note"]
        ['start', 'a', 'b']
    """
    root, pickles = absolute(prefix), pickles_allowed(allow_pickle)
    if not is_branch(rows):
        raise TypeError(f"The rows must be a tensordict, not {type(rows).__name__}.")
    if not os.path.isdir(root):
        raise AppendError(f"{root} is not a directory. Start a log with rows.save(directory).")
    with one_writer(root):
        _refuse_level_of_a_batch(os.path.realpath(root) if os.path.islink(root) else root)
        files = Files(root, pickles)
        append = _Append(files, rows, sync)
        if append.conversions or append.has_leftovers:
            for convert in append.conversions:
                convert()
            # The counts and checksums that a killed append has left go back first.
            _Append(files, rows, sync, is_empty=True).run()
            append = _Append(files, rows, sync)
        append.run()


def _refuse_level_of_a_batch(root: str) -> None:
    """Rows that the parent of a level does not count would never be read."""
    above, name = os.path.split(root)
    with contextlib.suppress(FormatError, OSError):  # Any other parent is no tensordict.
        meta = (files := Files(above)).meta("", ())
        stems = (stem_of("", key, False, files.size) for key in records_of(meta))
        if meta.get("shape") and name in stems:
            raise AppendError(f"{root} shares its rows with the rest of {above}. Append to that.")


def refuse_outgrown(data: Any, plan: Plan, root: str) -> None:
    """Keep a tensordict that was loaded from ``root`` from saving over rows appended since."""
    with contextlib.suppress(FormatError):  # A save mends a damaged directory.
        meta = Files(root).fields("", ())[1]
        if "appended" not in extension_of(meta) or not data._batch_size:
            return
        rows = read_shape(meta.get("shape"), root, ())[:1].numel()
        is_own = str(data._directory) == root or any(_is_outgrown(f, root) for f in plan.tensors)
        if is_own and rows > data._batch_size[0]:
            raise RuntimeError(f"{root} has grown to {rows} rows. Load or refresh it first.")


def _is_outgrown(file: TensorFile, root: str) -> bool:
    """Tell whether a tensor is all that was mapped of a file that has grown.

    A slice of it is not: that cuts a log on purpose.
    """
    tensor = file.original
    if tensor is None or not isinstance(origin := origin_of(tensor), FileOrigin):
        return False
    path, mapped = f"{root}/{file.name}", tensor.untyped_storage().nbytes()
    return origin.is_at(path) and file.nbytes == mapped < os.path.getsize(path)


class _Append:
    """One append. Making it checks everything, and changes nothing.

    Attributes:
        conversions: What turns each column into offsets and UTF-8, which has to come first.
        has_leftovers: Whether some folder counts rows that the root does not.
    """

    def __init__(self, files: Files, rows: Any, sync: bool, is_empty: bool = False) -> None:
        self._files, self._sync, self._is_empty = files, sync, is_empty
        self._writes: list[tuple[str, int, Pieces, Json, str]] = []
        self._metas: list[tuple[str, Json, int]] = []
        self.conversions: list[Callable[[], None]] = []
        self.has_leftovers = False
        if files.size(META) is None:
            raise AppendError(f"{files.root} has no {META}. Start a log with rows.save(directory).")
        folder, meta = files.fields("", ())
        size = (
            read_shape(meta.get("shape"), files.root, ()) if kind_of(meta) == Kind.DENSE else None
        )
        if size is None:
            raise self._misfit((), f"a {TYPES[kind_of(meta)].rpartition('.')[2]} cannot grow")
        if not size or not rows._batch_size or size[1:] != rows._batch_size[1:]:
            cause = (
                f"the batch size is {list(size)} there, and {list(rows._batch_size)} in the rows"
            )
            raise self._misfit((), f"{cause}. Both need a first dimension, and only it may differ")
        self._have, self._given = size[0], rows._batch_size[0]
        self._total = size[0] + (0 if is_empty else self._given)
        self._level(folder, meta, (), rows)

    def run(self) -> None:
        """Write the data, and then the metadata."""
        files, sync = self._files, self._sync
        for name, start, pieces, record, item in self._writes:
            if not start:
                create_like(files.at(name), files.at(META))
            crc = write_file(files.at(name), pieces, at=start, crc=record.get(item), sync=sync)
            if crc is not None:
                record[item] = crc
            if sync and not start:
                sync_directory(os.path.dirname(files.at(name)))
        for name, meta, nbytes in self._metas:
            text = encoded(sealed(meta) if "shape" in meta else meta, ()).ljust(nbytes)
            if len(text) <= _PAGE_BYTES:
                write_file(files.at(name), (text,), at=0, sync=sync)
            else:
                replace_file(files.at(name), (text,), sync=sync)
                if sync:
                    sync_directory(os.path.dirname(files.at(name)))

    def _misfit(self, path: KeyPath, cause: str) -> AppendError:
        return AppendError(f"Cannot append {show_key(path)} to {self._files.root}: {cause}.")

    def _own_size(self, name: str, path: KeyPath) -> int:
        """Return the size of a file that is about to change, and that nothing else shares."""
        found = entry_at(self._files.at(name))
        if found is not None and (found.st_nlink > 1 or not stat.S_ISREG(found.st_mode)):
            raise self._misfit(path, f"{name} is a link, and what it leads to would change too")
        return 0 if found is None else found.st_size

    def _commit(self, folder: str, meta: Json, path: KeyPath, stored: int) -> None:
        """Note that a folder, which counts ``stored`` rows, takes its new metadata."""
        if stored < self._have or (stored > self._have and "appended" not in extension_of(meta)):
            raise malformed(self._files.at(folder), path, f"it has {stored} rows of {self._have}")
        self.has_leftovers |= stored > self._have
        meta[EXTENSION] = {**extension_of(meta), "appended": True}
        self._metas.append((name := below(folder, META), meta, self._own_size(name, path)))

    def _write(
        self, name: str, start: int, stored: int, pieces: Pieces, path: KeyPath, *crc_place: Any
    ) -> None:
        """Note what goes into a file from ``start``. Its checksum covers ``stored`` bytes."""
        files, (record, item) = self._files, crc_place
        if self._own_size(name, path) < start:
            files.require(name, start, path)
        if type(record.get(item, 0)) is not int:
            raise malformed(files.at(name), path, "its checksum is no number")
        # A checksum that does not fit stays, so that the damage still shows.
        if start != stored and item in record and record[item] == files.checksum(name, stored):
            record[item] = files.checksum(name, start)
        self.has_leftovers |= start != stored
        if not self._is_empty:
            self._writes.append((name, start, pieces, record, item))

    def _level(self, folder: str, meta: Json, path: KeyPath, rows: Any) -> None:
        files = self._files
        check_depth(path, files.root)
        source = files.at(below(folder, META))
        entries, size = entries_of(meta, source, path), read_shape(meta.get("shape"), source, path)
        keys = rows._keys() if rows._stack_dim is None else rows._all_keys()
        for key in entries.keys() ^ set(keys):
            raise self._misfit(
                (*path, key), f"it is not {'in the rows' if key in entries else 'there'}"
            )
        for key, (name, record) in entries.items():
            stem, here = stem_of(folder, name, "type" not in record, files.size), (*path, key)
            if "type" in record:
                self._folder(stem, here, rows, size)
                continue
            leaf = leaf_of(record, stem, source, here)
            if record.get("is_nested"):
                self._nested(leaf, record, here, _ragged(rows, key, torch.strided))
            else:
                self._dense(leaf, record, here, self._entry(rows, here), self._have)
        meta["shape"] = [self._total, *size[1:]]
        self._commit(folder, meta, path, size[0] if size else -1)

    def _entry(self, rows: Any, path: KeyPath) -> Any:
        try:
            return rows._get(path[-1])
        except (RuntimeError, KeyError) as error:
            raise self._misfit(path, f"the members of the rows differ in it ({error})") from None

    def _folder(self, folder: str, path: KeyPath, rows: Any, parent: Size) -> None:
        folder, meta = self._files.fields(folder, path)
        kind = kind_of(meta)
        if kind == Kind.JAGGED:
            self._jagged(folder, meta, path, _ragged(rows, path[-1], torch.jagged))
            return
        value = self._entry(rows, path)
        if kind == Kind.DENSE and is_branch(value):
            self._level(folder, meta, path, value)
        elif kind in OBJECT_FOLDERS and getattr(value, "_is_objects", False):
            self._objects(folder, meta, path, value, parent)
        elif kind == Kind.UNBATCHED and isinstance(value, UnbatchedTensor):
            leaf = leaf_of(meta.get("data", {}), below(folder, "data"), folder, path)
            self._files.require(leaf.name, leaf.nbytes, path)
            data = b"".join(chunks_of(value.as_subclass(Tensor)))
            if (value.dtype, value.shape, data) != (
                *leaf[1:],
                self._files.buffer(leaf.name, leaf.nbytes)[:],
            ):
                raise self._misfit(path, "an unbatched tensor has to equal the stored one")
        else:
            cause = "cannot grow" if kind == Kind.LAZY else f"cannot take a {type(value).__name__}"
            raise self._misfit(path, f"a {TYPES[kind].rpartition('.')[2]} {cause}")

    def _dense(self, leaf: Leaf, record: Json, path: KeyPath, value: Any, kept: int) -> None:
        """Note that ``value`` follows the first ``kept`` rows of a file."""
        if suffixes(value) != (TENSOR_SUFFIX,):
            raise self._misfit(path, f"a dense tensor cannot take a {_name_of(value)}")
        shape, row = value.shape, leaf.shape[1:]
        if value.dtype != leaf.dtype or shape[1:] != row or not (shape and leaf.shape):
            stored, given = f"{leaf.dtype} {list(row)}", f"{value.dtype} {list(shape[1:])}"
            raise self._misfit(path, f"the dtype and shape of a row are {stored}, not {given}")
        check_storable(value, path)
        start = kept * row.numel() * leaf.dtype.itemsize
        self._write(leaf.name, start, leaf.nbytes, chunks_of(value), path, record, "crc32")
        record["shape"] = [kept + (0 if self._is_empty else shape[0]), *row]

    def _jagged(self, folder: str, meta: Json, path: KeyPath, value: Any) -> None:
        source = self._files.at(below(folder, META))
        records = {key: record for key, (_, record) in entries_of(meta, source, path).items()}
        if records.keys() != {"values", "offsets"} or extension_of(meta).get("ragged_dim") != 1:
            raise self._misfit(path, "only jagged rows that lie end to end can grow")
        values, offsets = (
            leaf_of(records[k], below(folder, k), source, path) for k in ("values", "offsets")
        )
        if getattr(value, "layout", None) is not torch.jagged or split(value)[0].dim != 1:
            raise self._misfit(path, f"jagged rows cannot take this {_name_of(value)}")
        parts = split(value)[1]
        data, bounds = parts["values"], parts["offsets"].cpu().numpy().astype(np.int64)
        if "lengths" in parts:
            data, bounds = torch.cat(value.unbind()), np.append(0, parts["lengths"].cpu()).cumsum()
        kept = self._integer(offsets.name, self._have, offsets.dtype.itemsize, path)
        ends = torch.from_numpy(bounds[1:] + (kept - bounds[0]))
        if kept + bounds[-1] - bounds[0] > torch.iinfo(offsets.dtype).max:
            raise self._misfit(path, f"its offsets would not fit {offsets.dtype}")
        self._dense(values, records["values"], path, data[bounds[0] : bounds[-1]], kept)
        self._dense(offsets, records["offsets"], path, ends.to(offsets.dtype), self._have + 1)
        self._commit(folder, meta, path, offsets.shape[0] - 1)

    def _integer(self, name: str, position: int, width: int, path: KeyPath) -> int:
        """Return one offset."""
        self._files.require(name, (position + 1) * width, path)
        with open(self._files.at(name), "rb", buffering=0) as file:
            file.seek(position * width)
            offset = int.from_bytes(file.read(width), sys.byteorder, signed=True)
        if offset < 0:
            raise malformed(self._files.at(name), path, "an offset is negative")
        return offset

    def _nested(self, leaf: Leaf, record: Json, path: KeyPath, value: Any) -> None:
        if not getattr(value, "is_nested", False) or value.layout is not torch.strided:
            raise self._misfit(path, f"a nested tensor cannot take a {_name_of(value)}")
        parts, (count, ndim) = split(value)[1], leaf.shape
        if value.dtype != leaf.dtype or parts["sizes"].shape[1] != ndim:
            raise self._misfit(path, f"its rows are {leaf.dtype}, of {ndim} dimension(s)")
        check_storable(parts["values"], path)
        table, width = leaf.name.removesuffix(TENSOR_SUFFIX) + TABLE_SUFFIX, leaf.dtype.itemsize
        counted = record.get("numel")
        if type(counted) is list and counted[:1] == [self._have] == [count]:
            kept = stored = int(counted[1])
        else:
            sizes = self._files.integers(table, count * ndim, path).reshape(count, ndim).prod(1)
            kept, stored = int(sizes[: self._have].sum()), int(sizes.sum())
        start, pieces = self._have * ndim * 8, chunks_of(parts["sizes"])
        self._write(table, start, count * ndim * 8, pieces, path, record, "shape_crc32")
        pieces = chunks_of(parts["values"])
        self._write(leaf.name, kept * width, stored * width, pieces, path, record, "crc32")
        added = 0 if self._is_empty else parts["values"].numel()
        record.update(shape=[self._total, ndim], numel=[self._total, kept + added])

    def _objects(self, folder: str, meta: Json, path: KeyPath, value: Any, parent: Size) -> None:
        files, extension = self._files, extension_of(meta)
        old = None if kind_of(meta) == TEXT else read_objects(files, folder, meta, path)
        if old is None:
            size = read_shape(extension.get("batch_size"), files.at(folder), path)
        else:
            size = parent + old.size if old.is_one else old.size
        if not size or value._batch_size[1:] != size[1:]:
            raise self._misfit(path, f"its rows have the shape {list(size[1:])}")
        values = value._flat()
        if old is not None and old.is_one:
            if all(same_object(old.cells[0], new, True) for new in values):
                return
            if old.kind == Kind.METADATA:
                raise self._misfit(path, f"its value for all rows is {brief(old.cells[0])}")
        pieces = list(encode_rows(values, path, allow_pickle=True))
        if old is not None:
            self.conversions.append(partial(self._convert, folder, old, size, path))
            return
        if type(extension.get("generation")) is not int:
            raise malformed(files.at(folder), path, "it does not describe a column of strings")
        offsets, data, _ = (below(folder, name) for name in text_names(extension["generation"]))
        count = self._have * size[1:].numel()
        kept = self._integer(offsets, count, 8, path)
        stored = kept if size.numel() == count else self._integer(offsets, size.numel(), 8, path)
        extension["batch_size"] = [self._total, *size[1:]]
        self._commit(folder, meta, path, size[0])
        ends = [(ends + kept).tobytes() for ends, _ in pieces]
        crcs = meta[EXTENSION]
        self._write(data, kept, stored, [text for _, text in pieces], path, crcs, "crc32")
        self._write(offsets, 8 * count + 8, 8 * size.numel() + 8, ends, path, crcs, "offsets_crc32")

    def _convert(self, folder: str, old: Objects, size: Size, path: KeyPath) -> None:
        size = Size([self._have, *size[1:]])
        cells = old.cells * size.numel() if old.is_one else old.cells
        rows = encode_rows(cells, path, allow_pickle=True)
        replace_with_text(self._files.at(folder), old, size, rows, appended=True)


def _ragged(rows: Any, key: Any, layout: torch.layout) -> Any:
    """Return an entry in a ragged layout, also if its rows happen to be even or lie in members."""
    if rows._stack_dim == 0 and rows._members():
        value: Any = [member._get(key) for member in rows._members()]
        if (
            len({(type(row), getattr(row, "dtype", 0), getattr(row, "ndim", 0)) for row in value})
            > 1
        ):
            return value
    else:
        value = rows._get(key)
    pieces = value if isinstance(value, list) else [value]
    if any(
        suffixes(piece) != (TENSOR_SUFFIX,) or not isinstance(piece, Tensor) for piece in pieces
    ):
        return value
    with contextlib.suppress(RuntimeError, ValueError):
        return torch.nested.as_nested_tensor(list(value), layout=layout)
    return value


def _name_of(value: Any) -> str:
    return "nested tensor" if getattr(value, "is_nested", False) else type(value).__name__
