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
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Size, Tensor

from tensordict_consolidate.common.checks import malformed
from tensordict_consolidate.common.dtypes import check_storable
from tensordict_consolidate.common.errors import FormatError, KeyPath, brief, show_key
from tensordict_consolidate.common.files import PathLike, sync_directory
from tensordict_consolidate.common.mapped import FileOrigin, origin_of
from tensordict_consolidate.common.pickles import pickles_allowed
from tensordict_consolidate.common.ragged import jagged_values
from tensordict_consolidate.common.streaming import chunks_of
from tensordict_consolidate.common.strings import encode_rows
from tensordict_consolidate.memmap._draft import one_writer
from tensordict_consolidate.memmap._files import Files
from tensordict_consolidate.memmap._folder import Folder, Leaf
from tensordict_consolidate.memmap._meta import (
    OBJECT_FOLDERS,
    TEXT,
    encoded,
    records_of,
    sealed,
    type_name,
)
from tensordict_consolidate.memmap._names import EXTENSION, META, TENSOR_SUFFIX, below, stem_of
from tensordict_consolidate.memmap._objects import Objects, read_objects, replace_with_text
from tensordict_consolidate.memmap._plan import Plan, TensorFile, suffixes
from tensordict_consolidate.memmap._raw import (
    Pieces,
    create_like,
    entry_at,
    replace_file,
    write_file,
)
from tensordict_consolidate.memmap._tensor import absolute
from tensordict_consolidate.memmap._text import text_leaves
from tensordict_core import TensorCollection, UnbatchedTensor
from tensordict_core.backend import Kind, is_branch, is_dense_tensor, same_object, split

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
        folder = Folder(Files(root)).fields()
        if "appended" not in folder.extension or not data._batch_size:
            return
        rows = folder.shape(folder.meta.get("shape"))[:1].numel()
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
        self._writes: list[tuple[Leaf, int, Pieces]] = []
        self._folders: list[tuple[Folder, int]] = []
        self.conversions: list[Callable[[], None]] = []
        self.has_leftovers = False
        if files.size(META) is None:
            raise AppendError(f"{files.root} has no {META}. Start a log with rows.save(directory).")
        root = Folder(files).fields()
        if root.kind != Kind.DENSE:
            raise self._misfit((), f"a {type_name(root.kind)} cannot grow")
        size, given = root.shape(root.meta.get("shape")), rows._batch_size
        if not size or not given or size[1:] != given[1:]:
            cause = f"the batch size is {list(size)} there, and {list(given)} in the rows"
            raise self._misfit((), f"{cause}. Both need a first dimension, and only it may differ")
        self._have, self._total = size[0], size[0] + (0 if is_empty else given[0])
        self._level(root, rows)

    def run(self) -> None:
        """Write the data, and then the metadata."""
        files, sync = self._files, self._sync
        for leaf, start, pieces in self._writes:
            file, crc = files.at(leaf.name), leaf.record.get(leaf.crc_item)
            if not start:
                create_like(file, files.at(META))
            if (crc := write_file(file, pieces, at=start, crc=crc, sync=sync)) is not None:
                leaf.record[leaf.crc_item] = crc
            if sync and not start:
                sync_directory(os.path.dirname(file))
        for folder, nbytes in self._folders:
            text = encoded(sealed(folder.meta), ()).ljust(nbytes)
            if len(text) <= _PAGE_BYTES:
                write_file(folder.source, (text,), at=0, sync=sync)
            else:
                replace_file(folder.source, (text,), sync=sync)
                if sync:
                    sync_directory(files.at(folder.name))

    def _misfit(self, path: KeyPath, cause: str) -> AppendError:
        return AppendError(f"Cannot append {show_key(path)} to {self._files.root}: {cause}.")

    def _own_size(self, name: str, path: KeyPath) -> int:
        """Return the size of a file that is about to change, and that nothing else shares."""
        found = entry_at(self._files.at(name))
        if found is not None and (found.st_nlink > 1 or not stat.S_ISREG(found.st_mode)):
            raise self._misfit(path, f"{name} is a link, and what it leads to would change too")
        return 0 if found is None else found.st_size

    def _commit(self, folder: Folder, stored: int) -> None:
        """Note that a folder, which counts ``stored`` rows, takes its new metadata."""
        if stored < self._have or (stored > self._have and "appended" not in folder.extension):
            raise folder.bad(f"it has {stored} rows of {self._have}")
        self.has_leftovers |= stored > self._have
        folder.meta[EXTENSION] = folder.extension
        folder.extension["appended"] = True
        self._folders.append((folder, self._own_size(below(folder.name, META), folder.path)))

    def _write(self, leaf: Leaf, kept: int, pieces: Pieces) -> None:
        """Note what follows the first ``kept`` rows of a file. Its checksum covers all of them."""
        files, name, record, item = self._files, leaf.name, leaf.record, leaf.crc_item
        start, stored = kept * leaf.shape[1:].numel() * leaf.dtype.itemsize, leaf.nbytes
        if self._own_size(name, leaf.path) < start:
            files.require(name, start, leaf.path)
        if type(record.get(item, 0)) is not int:
            raise malformed(files.at(name), leaf.path, "its checksum is no number")
        # A checksum that does not fit stays, so that the damage still shows.
        if start != stored and item in record and record[item] == files.checksum(name, stored):
            record[item] = files.checksum(name, start)
        self.has_leftovers |= start != stored
        if not self._is_empty:
            self._writes.append((leaf, start, pieces))

    def _level(self, folder: Folder, rows: Any) -> None:
        entries, size = folder.entries, folder.shape(folder.meta.get("shape"))
        keys = rows._keys() if rows._stack_dim is None else rows._all_keys()
        for key in entries.keys() ^ set(keys):
            where = "in the rows" if key in entries else "there"
            raise self._misfit((*folder.path, key), f"it is not {where}")
        names = folder.meta.get("_names")
        pairs = zip(names, rows._names) if type(names) is list and rows._names else ()
        if any(stored and given and stored != given for stored, given in pairs):
            raise self._misfit(folder.path, f"its dimensions are {names}, not {list(rows._names)}")
        for key in entries:
            entry = folder.entry(key)
            if isinstance(entry, Folder):
                self._folder(entry.fields(), rows, size)
            elif entry.record.get("is_nested"):
                self._nested(entry, _ragged(rows, key, torch.strided))
            else:
                self._dense(entry, self._entry(rows, entry.path), self._have)
        folder.meta["shape"] = [self._total, *size[1:]]
        self._commit(folder, size[0] if size else -1)

    def _entry(self, rows: Any, path: KeyPath) -> Any:
        try:
            return rows._get(path[-1])
        except (RuntimeError, KeyError) as error:
            raise self._misfit(path, f"the members of the rows differ in it ({error})") from None

    def _folder(self, folder: Folder, rows: Any, parent: Size) -> None:
        kind, path = folder.kind, folder.path
        if kind == Kind.JAGGED:
            self._jagged(folder, _ragged(rows, path[-1], torch.jagged))
            return
        value = self._entry(rows, path)
        if kind == Kind.DENSE and is_branch(value):
            self._level(folder, value)
        elif kind in OBJECT_FOLDERS and getattr(value, "_is_objects", False):
            self._objects(folder, value, parent)
        elif kind == Kind.UNBATCHED and isinstance(value, UnbatchedTensor):
            leaf = folder.part("data")
            self._files.require(leaf.name, leaf.nbytes, path)
            stored = leaf.dtype, leaf.shape, self._files.buffer(leaf.name, leaf.nbytes)[:]
            if stored != (value.dtype, value.shape, b"".join(chunks_of(value.as_subclass(Tensor)))):
                raise self._misfit(path, "an unbatched tensor has to equal the stored one")
        else:
            cause = "cannot grow" if kind == Kind.LAZY else f"cannot take a {type(value).__name__}"
            raise self._misfit(path, f"a {type_name(kind)} {cause}")

    def _dense(self, leaf: Leaf, value: Any, kept: int) -> None:
        """Note that ``value`` follows the first ``kept`` rows of a file."""
        path, row = leaf.path, leaf.shape[1:]
        if suffixes(value) != (TENSOR_SUFFIX,):
            raise self._misfit(path, f"a dense tensor cannot take a {_name_of(value)}")
        if value.dtype != leaf.dtype or value.shape[1:] != row or not (value.shape and leaf.shape):
            stored, given = f"{leaf.dtype} {list(row)}", f"{value.dtype} {list(value.shape[1:])}"
            raise self._misfit(path, f"the dtype and shape of a row are {stored}, not {given}")
        check_storable(value, path)
        self._write(leaf, kept, chunks_of(value))
        leaf.record["shape"] = [kept + (0 if self._is_empty else value.shape[0]), *row]

    def _jagged(self, folder: Folder, value: Any) -> None:
        path, is_packed = folder.path, folder.entries.keys() == {"values", "offsets"}
        if not is_packed or folder.extension.get("ragged_dim") != 1:
            raise self._misfit(path, "only jagged rows that lie end to end can grow")
        values, offsets = folder.part("values"), folder.part("offsets")
        if getattr(value, "layout", None) is not torch.jagged or split(value)[0].dim != 1:
            raise self._misfit(path, f"jagged rows cannot take this {_name_of(value)}")
        (data, lengths), kept = jagged_values(value), self._offset(offsets, self._have)
        if kept + len(data) > torch.iinfo(offsets.dtype).max:
            raise self._misfit(path, f"its offsets would not fit {offsets.dtype}")
        self._dense(values, data, kept)
        self._dense(offsets, (lengths.cumsum(0) + kept).to(offsets.dtype), self._have + 1)
        self._commit(folder, offsets.shape[0] - 1)

    def _offset(self, leaf: Leaf, position: int) -> int:
        where, width = self._files.at(leaf.name), leaf.dtype.itemsize
        self._files.require(leaf.name, (position + 1) * width, leaf.path)
        with open(where, "rb", buffering=0) as file:
            file.seek(position * width)
            offset = int.from_bytes(file.read(width), sys.byteorder, signed=True)
        if offset < 0:
            raise malformed(where, leaf.path, "an offset is negative")
        return offset

    def _nested(self, leaf: Leaf, value: Any) -> None:
        path, table, (count, ndim) = leaf.path, leaf.table(), leaf.shape
        if not getattr(value, "is_nested", False) or value.layout is not torch.strided:
            raise self._misfit(path, f"a nested tensor cannot take a {_name_of(value)}")
        parts, counted = split(value)[1], leaf.record.get("numel")
        if value.dtype != leaf.dtype or parts["sizes"].shape[1] != ndim:
            raise self._misfit(path, f"its rows are {leaf.dtype}, of {ndim} dimension(s)")
        check_storable(parts["values"], path)
        if type(counted) is list and counted[:1] == [self._have] == [count]:
            kept = stored = int(counted[1])
        else:
            sizes = (
                self._files.integers(table.name, count * ndim, path).reshape(count, ndim).prod(1)
            )
            kept, stored = int(sizes[: self._have].sum()), int(sizes.sum())
        self._write(table, self._have, chunks_of(parts["sizes"]))
        self._write(replace(leaf, shape=Size([stored])), kept, chunks_of(parts["values"]))
        added = 0 if self._is_empty else parts["values"].numel()
        leaf.record.update(shape=[self._total, ndim], numel=[self._total, kept + added])

    def _objects(self, folder: Folder, value: Any, parent: Size) -> None:
        path, old = folder.path, None if folder.kind == TEXT else read_objects(folder)
        if old is None:
            size = folder.shape(folder.extension.get("batch_size"))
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
            self.conversions.append(partial(self._convert, folder, old, size))
            return
        count, (offsets, data) = self._have * size[1:].numel(), text_leaves(folder, size.numel())
        kept = self._offset(offsets, count)
        data.shape = Size([kept if count == size.numel() else self._offset(offsets, size.numel())])
        folder.extension["batch_size"] = [self._total, *size[1:]]
        self._commit(folder, size[0])
        self._write(data, kept, [text for _, text in pieces])
        self._write(offsets, count + 1, [(ends + kept).tobytes() for ends, _ in pieces])

    def _convert(self, folder: Folder, old: Objects, size: Size) -> None:
        size = Size([self._have, *size[1:]])
        cells = old.cells * size.numel() if old.is_one else old.cells
        rows = encode_rows(cells, folder.path, allow_pickle=True)
        replace_with_text(self._files.at(folder.name), old, size, rows, appended=True)


def _ragged(rows: Any, key: Any, layout: torch.layout) -> Any:
    """Return an entry in a ragged layout, also if its rows happen to be even or lie in members."""
    if rows._stack_dim == 0 and rows._members():
        value: Any = [member._get(key) for member in rows._members()]
    else:
        value = rows._get(key)
    pieces = value if isinstance(value, list) else [value]
    if all(map(is_dense_tensor, pieces)) and len({(t.dtype, t.ndim) for t in pieces}) == 1:
        with contextlib.suppress(RuntimeError, ValueError):
            return torch.nested.as_nested_tensor(list(value), layout=layout)
    return value


def _name_of(value: Any) -> str:
    return "nested tensor" if getattr(value, "is_nested", False) else type(value).__name__
