"""Puts a tensordict together over a block. Each entry is made when it is first read."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import Size, Tensor

from tensordict_consolidate.block.layout import LEVEL, Description, Entry, Frame
from tensordict_consolidate.block.memory import BackingFile, Download
from tensordict_consolidate.block.views import Views
from tensordict_consolidate.common.dtypes import CPU
from tensordict_consolidate.common.mapped import plain_alias
from tensordict_consolidate.common.ragged import check_jagged_rows
from tensordict_core import TensorCollection, TensorDict
from tensordict_core.backend import (
    FixedCells,
    Kind,
    Level,
    PendingEntries,
    build,
    find_class,
    outside_modes,
    restore_class,
)

# Gives the tensor of a number.
Leaf: TypeAlias = Callable[[int], Tensor]

_OBJECTS_ARE_FIXED = (
    "The tensors of this tensordict are written through to a consolidated file, where its objects "
    "cannot follow them. Change a clone() and consolidate that, or use a memmap directory."
)


class Builder:
    """The source of the pending entries of one tensordict.

    Args:
        description: Its cells become those of the tensordict.
        block: The bytes, as a flat tensor. Leaves of its dtype are the quickest to make.
        file: The file that the block was written to or read from.
        download: What fills the block, if it comes from a URL.

    Attributes:
        frames: Those of the description, with the device of the block and the classes found.
    """

    last_read: object = None

    def __init__(
        self,
        description: Description,
        block: Tensor,
        file: BackingFile | None = None,
        download: Download | None = None,
    ) -> None:
        self.layout, self.frames, self.objects = description
        self.file, self.download, self.views = file, download, Views(block)
        self._offsets: list[Tensor] = []
        for frame in self.frames:
            if frame[2] is not None or frame[4] is not None:
                self.frames = tuple(map(self._placed, self.frames))
                break
        if file is not None and file.writes_through:
            self.objects = [FixedCells(cells, _OBJECTS_ARE_FIXED) for cells in self.objects]

    @property
    def block(self) -> Tensor:
        """The bytes, as a flat ``uint8`` tensor."""
        views = self.views
        if torch.uint8 not in views:
            outside_modes(views.base, views.__getitem__, torch.uint8)
        return views[torch.uint8]

    def _placed(self, frame: Frame) -> Frame:
        size, names, device, locked, cls = frame
        found = find_class(cls) or cls if type(cls) is str else cls
        return Frame(size, names, device and self.block.device, locked, found)

    def whole_block(self) -> Tensor:
        """Return the block, with all its bytes."""
        if self.download is not None:
            self.download.fetch(0, self.layout.nbytes)
        return self.block

    def leaf(self, number: int) -> Tensor:
        """Return one tensor."""
        slab, start = self.layout.place(number)
        if self.download is not None:
            self.download.fetch(start, start + slab.size)
        return self.views.leaf(slab, start)

    def leaves(self) -> list[Tensor]:
        """Return all tensors, which is quicker than one by one."""
        if self.download is not None:
            self.whole_block()
        return self.views.leaves(self.layout)

    def check_offsets(self, source: object) -> None:
        """Refuse stored jagged tensors whose rows would reach outside their values."""
        for path, (kind, _, parts, dim) in self.layout.ragged:
            if kind == Kind.JAGGED:
                values, *bounds = parts.values()
                total = self.layout.place(values)[0].shape[dim - 1]
                bounds = [outside_modes(self.views.base, self.leaf, number) for number in bounds]
                check_jagged_rows(total, bounds, source, path)

    def make(self, pending: PendingEntries, key: str) -> Any:
        """Return one entry of a level. Those below it stay pending."""
        part = pending.parts[key]
        if type(part) is int:
            return outside_modes(self.views.base, self.leaf, part)
        level = pending.level()
        held = level is not None and level._locked
        if part[0] == LEVEL:
            child = self.pending_level(part, held)
        else:
            child = outside_modes(self.views.base, self.entry, part, None, held)
        if held and isinstance(child, TensorCollection):
            child._lock(pending.level)
        return child

    def make_all(self, pending: PendingEntries) -> list[Any]:
        """Return the entries of a level, with all below them."""
        level = pending.level()
        held = level is not None and level._locked
        children: list[Any] = outside_modes(self.views.base, self._children, pending.parts, held)
        for child in children if held else ():
            if type(child) is not Tensor and isinstance(child, TensorCollection):
                child._lock(pending.level)
        return children

    def _children(self, parts: dict[str, Any], held: bool) -> list[Any]:
        leaf = self.leaves().__getitem__ if parts is self.layout.root.parts else self.leaf
        return [leaf(p) if type(p) is int else self.entry(p, leaf, held) for p in parts.values()]

    def pending_level(self, entry: Entry, held: bool = False) -> Any:
        """Act as ``entry``, for a level that is to make none of its entries yet."""
        size, names, device, locked, cls = self.frames[entry[1]]
        pending: Any = PendingEntries(self, entry[2])
        node = inner = TensorDict._of(pending, size, device, names)
        if cls is not None:
            node = restore_class(node, cls)
            inner = node._unwrapped()
        pending.level = weakref.ref(inner)
        if locked and not held:
            node._lock()
        return node

    def entry(self, entry: Entry, leaf: Leaf | None = None, held: bool = False) -> Any:
        """Return an entry.

        Args:
            entry: What to make.
            leaf: Gives the tensors. Without it, the entries of levels stay pending.
            held: Whether the caller is going to lock it.
        """
        kind, frame, parts, detail = entry
        if leaf is None and kind == LEVEL:
            return self.pending_level(entry, held)
        size, names, device, locked, cls = self.frames[frame]
        take, made = leaf or self.leaf, parts.copy()
        for key, part in parts.items():
            made[key] = take(part) if type(part) is int else self.entry(part, leaf, held or locked)
        if kind == LEVEL:
            node = TensorDict._of(made, size, device, names)
            node = node if cls is None else restore_class(node, cls)
        elif kind == Kind.LAZY:
            dim, name = detail
            size, names = Size((*size[:dim], 0, *size[dim:])), (*[None] * dim, name)
            node = build(Level(kind, size, names, device, dim, cls), made)
        elif kind in Kind.OBJECTS:
            return build(Level(kind, size, names, device), {"cells": self.objects[detail]})
        elif kind == Kind.NESTED:
            sizes = torch.tensor(detail or [[]], dtype=torch.int64, device=CPU)[: len(detail)]
            return build(Level(kind), {"values": self._alone(made["values"]), "sizes": sizes})
        else:
            return build(Level(kind, size, dim=detail), made, self._offsets)
        if locked and not held:
            node._lock()
        return node

    def _alone(self, flat: Tensor) -> Tensor:
        """Give the values a storage of their own: torch's nested kernels run over all of one."""
        # torch may move any other block to shared memory, and an alias would be left dangling.
        if not (self.file and self.file.writes_through and flat.numel()):
            return flat.clone()
        start = flat.data_ptr() - self.block.data_ptr()
        return plain_alias(flat.untyped_storage(), start, start + flat.nbytes).view(flat.dtype)
