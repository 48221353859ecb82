"""Describes a directory. The writer and the reader both make this, and then map it.

Files and folders are relative to the root, with ``""`` for the root itself.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Size, Tensor

from tensordict_consolidate.common.errors import KeyPath
from tensordict_consolidate.common.objects import COLUMN, METADATA, OBJECT
from tensordict_consolidate.common.streaming import Source
from tensordict_core.backend import Names


class Kind(enum.Enum):
    """What a folder holds. The value is the ``_type`` of its ``meta.json``."""

    DENSE = "tensordict._td.TensorDict"
    LAZY = "tensordict._lazy.LazyStackedTensorDict"
    SHARED = "tensordict.tensorclass.NonTensorData"
    META_DATA = "tensordict.tensorclass.MetaData"
    COLUMN = "tensordict.tensorclass.NonTensorStack"
    JAGGED = "tensordict.JaggedTensor"
    UNBATCHED = "tensordict.UnbatchedTensor"
    # The ``_type`` of this one is the name of the user's class.
    TENSORCLASS = "tensorclass"


# The kinds of folder that hold a non-tensor entry, each with the kind of that entry.
OBJECT_FOLDERS = {Kind.SHARED: OBJECT, Kind.META_DATA: METADATA, Kind.COLUMN: COLUMN}


@dataclass(slots=True, eq=False)
class Leaf:
    """One file of raw elements. A nested tensor has a flat ``shape``, and a ``table`` of rows."""

    file: str
    path: KeyPath
    dtype: torch.dtype
    shape: Size
    checksum: int | None = None
    table: Leaf | None = None
    rows: Tensor | None = None
    source: Source | None = None
    # The tensor that is being saved, which may be in its place already.
    original: Tensor | None = None

    @property
    def nbytes(self) -> int:
        """The size of the data."""
        return self.shape.numel() * self.dtype.itemsize


@dataclass(slots=True, eq=False)
class Objects:
    """A folder of Python objects: one for all rows, or one for each in row-major order."""

    folder: str
    path: KeyPath
    kind: Kind
    values: list[Any]
    batch_size: Size
    parent_ndim: int
    checksummed: bool = False
    # The CRC-32 of the ``meta.json`` that was read or written.
    stamp: int = 0


@dataclass(slots=True, eq=False)
class Level:
    """A folder with entries: by key, or by position in a lazy stack."""

    folder: str
    path: KeyPath
    kind: Kind
    batch_size: Size
    names: Names | None = None
    entries: dict[Any, Leaf | Objects | Level] = field(default_factory=dict)
    # The key that each entry is stored under.
    stored_keys: dict[str, str] = field(default_factory=dict)
    # The stack dimension, or the ragged one.
    dim: int = 0
    dim_name: str | None = None
    class_name: str | None = None
    wrap: Callable[[Any], Any] | None = None
    version: int | None = None


Folder = Level | Objects


def folders_of(folder: Folder) -> Iterator[Folder]:
    """Yield every folder, each after all that lie below it."""
    if isinstance(folder, Level):
        for entry in folder.entries.values():
            if not isinstance(entry, Leaf):
                yield from folders_of(entry)
    yield folder


def leaves_of(root: Folder, tables: bool = True) -> list[Leaf]:
    """Return every file of elements, with or without the shape tables of nested tensors."""
    leaves = [
        entry
        for folder in folders_of(root)
        if isinstance(folder, Level)
        for entry in folder.entries.values()
        if isinstance(entry, Leaf)
    ]
    return leaves + [leaf.table for leaf in leaves if leaf.table is not None] if tables else leaves
