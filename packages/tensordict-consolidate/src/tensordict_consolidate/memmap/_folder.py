"""A stored folder and its files of elements, as its ``meta.json`` describes them."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Size

from tensordict_consolidate.common.checks import (
    MAX_DIMS,
    check_depth,
    malformed,
    read_dtype,
    read_shape,
)
from tensordict_consolidate.common.errors import KeyPath, MetadataError, brief
from tensordict_consolidate.memmap._files import Files
from tensordict_consolidate.memmap._meta import TENSORCLASS, Json, entries_of, extension_of, kind_of
from tensordict_consolidate.memmap._names import (
    FIELDS,
    META,
    TABLE_SUFFIX,
    TENSOR_SUFFIX,
    below,
    stem_of,
)


@dataclass(slots=True)
class Leaf:
    """One file of elements, which belongs to the entry ``path``.

    Attributes:
        record: What the ``meta.json`` says of it, with its checksum as ``crc_item``.
    """

    name: str
    dtype: torch.dtype
    shape: Size
    path: KeyPath
    record: Json
    crc_item: str = "crc32"

    @property
    def nbytes(self) -> int:
        """The size of the data."""
        return self.shape.numel() * self.dtype.itemsize

    def table(self) -> Leaf:
        """Return the file with the shapes of the rows of a nested tensor."""
        name = self.name.removesuffix(TENSOR_SUFFIX) + TABLE_SUFFIX
        return Leaf(name, torch.int64, self.shape, self.path, self.record, "shape_crc32")


class Folder:
    """The folder ``name``, which holds the entry ``path``. Making this reads its ``meta.json``."""

    def __init__(self, files: Files, name: str = "", path: KeyPath = ()) -> None:
        # A tensorclass adds a folder but no key, so only the folders bound the recursion.
        check_depth(path, files.root)
        check_depth(tuple(name.split("/")[2::2]), files.root)
        self.files, self.name, self.path = files, name, path
        self.meta, self.source = files.meta(name, path), files.at(below(name, META))
        self.kind, self.extension = kind_of(self.meta), extension_of(self.meta)

    def fields(self) -> Folder:
        """Return the folder of the fields if this is a tensorclass, or else this one."""
        if self.kind != TENSORCLASS:
            return self
        return Folder(self.files, below(self.name, FIELDS), self.path).fields()

    def bad(self, cause: str) -> MetadataError:
        """Return the error for a fault in the metadata."""
        return malformed(self.source, self.path, cause)

    def shape(self, value: Any) -> Size:
        """Return an item of the metadata that must be a shape."""
        return read_shape(value, self.source, self.path)

    @cached_property
    def entries(self) -> dict[str, tuple[str, Json]]:
        """The stored key and the record of each key."""
        return entries_of(self.meta, self.source, self.path)

    def entry(self, key: str) -> Folder | Leaf:
        """Return where an entry of a tensordict is stored."""
        stored, record = self.entries[key]
        stem = stem_of(self.name, stored, "type" not in record, self.files.size)
        if "type" in record:
            return Folder(self.files, stem, (*self.path, key))
        return self._leaf(record, stem, (*self.path, key))

    def part(self, key: str) -> Leaf:
        """Return a part of a jagged or an unbatched tensor."""
        return self._leaf(self.entries.get(key, (key, {}))[1], below(self.name, key), self.path)

    def _leaf(self, record: Json, stem: str, path: KeyPath) -> Leaf:
        """Check the record of a tensor. Of a nested one, the shape is that of its table."""
        source, is_nested = self.source, record.get("is_nested", False)
        dtype = read_dtype(record.get("dtype"), source, path)
        shape = read_shape(record.get("shape"), source, path)
        if type(is_nested) is not bool:
            raise malformed(source, path, f"is_nested is {brief(is_nested)}")
        if is_nested and (len(shape) != 2 or not shape[0] or shape[1] >= MAX_DIMS):
            raise malformed(source, path, f"{list(shape)} is not the shape of a table of shapes")
        return Leaf(stem + TENSOR_SUFFIX, dtype, shape, path, record)
