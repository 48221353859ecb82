"""Maps the leaves of a description, and builds the tensordict over them."""

from __future__ import annotations

import os
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Size, Tensor

from tensordict_consolidate.common.classes import unknown_class
from tensordict_consolidate.common.dtypes import CPU
from tensordict_consolidate.common.errors import LimitError
from tensordict_consolidate.common.mapped import (
    FileOrigin,
    Mode,
    map_anonymous,
    map_file,
    origin_of,
    spare_mappings,
)
from tensordict_consolidate.common.objects import join_objects
from tensordict_consolidate.common.streaming import chunks_of
from tensordict_consolidate.memmap._mirror import FolderCells
from tensordict_consolidate.memmap._names import FIELDS, META, final_root
from tensordict_consolidate.memmap._placement import is_writable, lives_at
from tensordict_consolidate.memmap._read import read_copy
from tensordict_consolidate.memmap._tensor import MemoryMappedTensor, mapped
from tensordict_consolidate.memmap._tree import (
    OBJECT_FOLDERS,
    Folder,
    Kind,
    Leaf,
    Level,
    Objects,
    leaves_of,
)
from tensordict_consolidate.memmap._views import fill, view
from tensordict_core import (
    LazyStackedTensorDict,
    TensorCollection,
    TensorDict,
    UnbatchedTensor,
)
from tensordict_core.backend import find_class, jagged_from_parts

Tensors = dict[Leaf, Tensor]

# Counting the mappings of the process costs more than making a few.
_FEW_FILES = 1000


def map_leaves(tree: Folder, root: str, mode: Mode, kept: Tensors | None = None) -> Tensors:
    """Map the file of each leaf, but for those that are ``kept``."""
    tensors, home = dict(kept or {}), final_root(root)
    leaves = [leaf for leaf in leaves_of(tree, tables=False) if leaf not in tensors]
    for leaf in _past_the_limit(leaves, root, mode):
        copy = read_copy(os.path.join(root, leaf.file), leaf)
        tensors[leaf] = view(copy.untyped_storage(), leaf.dtype, _shape(leaf))
    for leaf in leaves:
        if leaf not in tensors:
            storage = map_file(
                os.path.join(root, leaf.file),
                leaf.nbytes,
                mode,
                None,
                os.path.join(home, leaf.file),
            )
            tensors[leaf] = mapped(view(storage, leaf.dtype, _shape(leaf)))
    return tensors


def _past_the_limit(leaves: list[Leaf], root: str, mode: Mode) -> list[Leaf]:
    """Return the smallest leaves, as many as the system has no mappings left for."""
    files = [leaf for leaf in leaves if leaf.nbytes]
    excess = len(files) - spare_mappings() if len(files) > _FEW_FILES else 0
    if excess <= 0:
        return []
    cause = f"it has {len(files)} files, {excess} more than vm.max_map_count lets this process map"
    if mode == "r+":
        raise LimitError(root, cause)
    if mode is None:
        warnings.warn(
            f"{root}: {cause}. The {excess} smallest tensors are read into memory instead, and "
            "writes to them do not reach their files.",
            RuntimeWarning,
            stacklevel=2,
        )
    return sorted(files, key=lambda leaf: leaf.nbytes)[:excess]


def share_leaves(tree: Folder, keep_files: bool) -> Tensors:
    """Put each leaf in anonymous shared memory, unless it is there or may stay in its file."""
    tensors: Tensors = {}
    moving = []
    for leaf in leaves_of(tree, tables=False):
        old = leaf.original
        if isinstance(old, MemoryMappedTensor) and (
            lives_at(old, None) or (keep_files and old.untyped_storage().is_shared())
        ):
            tensors[leaf] = old
        else:
            moving.append(leaf)
    storages = map_anonymous([leaf.nbytes for leaf in moving]) if moving else []
    for leaf, storage in zip(moving, storages, strict=True):
        if leaf.source is not None:
            fill(storage, chunks_of(leaf.source))
        tensors[leaf] = mapped(view(storage, leaf.dtype, _shape(leaf)))
    return tensors


def meta_leaves(tree: Folder, root: str) -> Tensors:
    """Return tensors with no data. A nested tensor has no such form, and stays mapped."""
    dense = [leaf for leaf in leaves_of(tree, tables=False) if leaf.rows is None]
    blank = {leaf: torch.empty(leaf.shape, dtype=leaf.dtype, device="meta") for leaf in dense}
    return map_leaves(tree, root, "r", blank)


def _shape(leaf: Leaf) -> Size | Tensor:
    return leaf.shape if leaf.rows is None else leaf.rows


@dataclass
class Builder:
    """Builds the containers of a description.

    Attributes:
        tensors: The tensor of each leaf.
        root: The directory, if there is one.
        writes_through: Whether the result belongs to the directory, or is only a copy of it.
        allow_pickle: Whether pickles that are written there later may be loaded.
        needs_classes: If false, a tensorclass that is not defined becomes a plain tensordict.
    """

    tensors: Tensors
    root: str | None
    writes_through: bool
    device: torch.device = CPU
    allow_pickle: bool = False
    needs_classes: bool = True

    def build(self, entry: Leaf | Folder, parent: Size | None = None) -> Any:
        """Return the tensor, the column or the container for ``entry``."""
        if isinstance(entry, Leaf):
            return self.tensors[entry]
        if isinstance(entry, Objects):
            return self._column(entry)
        parts = {key: self.build(part, entry.batch_size) for key, part in entry.entries.items()}
        if entry.kind is Kind.UNBATCHED:
            return UnbatchedTensor(parts["data"], parent)
        if entry.kind is Kind.JAGGED:
            plain = {key: part.as_subclass(Tensor) for key, part in parts.items()}
            return jagged_from_parts(
                plain["values"], plain["offsets"], plain.get("lengths"), entry.dim
            )
        if entry.kind is Kind.TENSORCLASS:
            td = parts[FIELDS]
        elif entry.kind is Kind.LAZY:
            td = self._lazy(entry, list(parts.values()))
        else:
            td = TensorDict._of(parts, entry.batch_size, self.device, entry.names)
        if self.root is not None and self.writes_through:
            td._directory = Path(final_root(self.root), entry.folder)
        return self._wrapped(entry, td)

    def _lazy(self, level: Level, members: list[Any]) -> Any:
        dim, size = level.dim, level.batch_size
        if members:
            return LazyStackedTensorDict._of(members, dim, level.dim_name)
        inner = (*size[:dim], *size[dim + 1 :])
        return LazyStackedTensorDict(
            stack_dim=dim, stack_dim_name=level.dim_name, batch_size=inner, device=self.device
        )

    def _wrapped(self, level: Level, td: TensorCollection) -> Any:
        if level.wrap is not None:
            return level.wrap(td)
        cls = None if level.class_name is None else find_class(level.class_name)
        if cls is not None:
            return cls._from_tensordict(td)
        if level.kind is Kind.TENSORCLASS and self.needs_classes:
            source = os.path.join(self.root or "", level.folder, META)
            raise unknown_class(source, level.path, level.class_name)
        return td

    def _column(self, entry: Objects) -> Any:
        cells = list(entry.values)
        column = join_objects(OBJECT_FOLDERS[entry.kind], cells, entry.batch_size)
        if self.root is not None and self.writes_through and entry.stamp:
            where = os.path.join(final_root(self.root), entry.folder)
            witness = self._witness()
            # Where the tensors are read-only, writes stay in memory, and so do these.
            if is_writable(where) if witness is None else witness.shared:
                column._cells = FolderCells(
                    final_root(self.root), entry, witness, self.allow_pickle
                )
        return column

    def _witness(self) -> FileOrigin | None:
        origins = (origin_of(tensor) for leaf, tensor in self.tensors.items() if leaf.nbytes)
        return next((origin for origin in origins if isinstance(origin, FileOrigin)), None)
