"""Puts a tensordict together, from its description and its tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Size, Tensor

from tensordict_consolidate.block.description import (
    JAGGED,
    LAZY,
    LEVEL,
    NESTED,
    UNBATCHED,
    Description,
    Frame,
    Tree,
    slabs_of,
    walk,
)
from tensordict_consolidate.common.classes import is_typed, unknown_class
from tensordict_consolidate.common.collector import without_collections
from tensordict_consolidate.common.dtypes import CPU
from tensordict_consolidate.common.mapped import MappedStorage, plain_alias
from tensordict_consolidate.common.objects import COLUMN, join_objects
from tensordict_consolidate.common.ragged import check_jagged_rows, nested_over
from tensordict_core import (
    LazyStackedTensorDict,
    TensorCollection,
    TensorDict,
    UnbatchedTensor,
)
from tensordict_core.backend import find_class, jagged_from_parts


@without_collections
def rebuild(
    description: Description,
    tensors: Sequence[Sequence[Tensor]],
    device: torch.device,
    *,
    set_device: bool = False,
    keep_locks: bool = False,
) -> Any:
    """Return the tensordict.

    Args:
        description: Its classes have been looked up.
        tensors: The tensors of each slab.
        device: Where the tensors are. A container that had a device gets this one.
        set_device: A container that had no device gets it too.
        keep_locks: Lock the containers that were locked.
    """
    frames = [
        Frame(size, names, device if set_device or had_device else None, locked, cls)
        for size, names, had_device, locked, cls in description.frames
    ]
    builder = _Builder(frames, description.objects, tensors)
    root = builder.entry(description.tree, Size())
    if keep_locks:
        # Parents come after their children, and lock them too.
        for node in reversed(builder.were_locked):
            if not node._locked or node._stack_dim is not None:
                node._lock()
    return root


def with_classes(description: Description, source: object, *, strict: bool = True) -> Description:
    """Look up the classes that stored data names. No module is imported.

    A root whose class is unknown becomes a plain container, and without ``strict`` any does.

    Raises:
        UnknownClassError: If a nested container's class has not been defined.
    """
    if not any(frame.cls for frame in description.frames):
        return description
    frames = [f._replace(cls=f.cls and find_class(f.cls)) for f in description.frames]
    unknown = {at for at, f in enumerate(description.frames) if f.cls and not frames[at].cls}
    for path, entry in walk(description.tree) if unknown and strict else ():
        if path and type(entry) is not int and entry[0] in (LEVEL, LAZY) and entry[1] in unknown:
            raise unknown_class(source, path, description.frames[entry[1]].cls)
    return description._replace(frames=frames)


def check_offsets(
    description: Description, tensors: Sequence[Sequence[Tensor]], source: object
) -> None:
    """Refuse stored jagged tensors whose rows would reach outside their values."""
    if not description.has_ragged:
        return
    unused = [iter(slab) for slab in tensors]
    for path, entry in walk(description.tree):
        parts = [next(unused[slab]) for slab in slabs_of(entry)]
        if len(parts) > 1:
            check_jagged_rows(parts[0].size(entry[1] - 1), parts[1:], source, path)


class _Builder:
    def __init__(
        self, frames: list[Frame], objects: list[list[Any]], tensors: Sequence[Sequence[Tensor]]
    ) -> None:
        self.frames = frames
        self.objects = objects
        self.unused = [iter(slab) for slab in tensors]
        self.were_locked: list[Any] = []

    def entry(self, entry: Tree, outer: Size) -> Any:
        kind, unused = entry[0], self.unused
        if kind == LEVEL:
            size, names, device, locked, cls = self.frames[entry[1]]
            entries = {}
            for key, child in zip(entry[2], entry[3]):
                entries[key] = (
                    next(unused[child]) if type(child) is int else self.entry(child, size)
                )
            node = TensorDict._of(entries, size, device, names)
            if cls is not None:
                node = _dressed(node, cls)
            if locked:
                self.were_locked.append(node)
            return node
        if kind == LAZY:
            return self.lazy(*entry[1:])
        if kind == UNBATCHED:
            return UnbatchedTensor(next(unused[entry[1]]), outer)
        if kind == JAGGED:
            values, offsets, *lengths = [next(unused[slab]) for slab in entry[2]]
            return jagged_from_parts(values, offsets, lengths[0] if lengths else None, entry[1])
        if kind == NESTED:
            return _nested(next(unused[entry[1]]), entry[2])
        return self.column(kind, self.frames[entry[1]], self.objects[entry[2]])

    def lazy(self, frame: int, dim: int, name: str | None, members: Sequence[Tree]) -> Any:
        size, _, device, locked, cls = self.frames[frame]
        node: Any
        if members:
            node = LazyStackedTensorDict._of([self.entry(m, size) for m in members], dim, name)
        else:
            node = LazyStackedTensorDict(
                stack_dim=dim, batch_size=size, device=device, stack_dim_name=name
            )
        if cls is not None:
            node = _dressed(node, cls)
        if locked:
            self.were_locked.append(node)
        return node

    def column(self, kind: str, frame: Frame, values: list[Any]) -> Any:
        entry = join_objects(kind, values, frame.batch_size)
        if kind != COLUMN:
            entry._device, entry._names = frame.device, frame.names
        return entry


def _dressed(node: TensorCollection, cls: Any) -> Any:
    """Give a plain container its class. No code of the user's runs, so no leaf is replaced."""
    if is_typed(cls):
        return cls._around(node)
    if node._stack_dim is None:
        return cls._of(node._parts(), node._batch_size, node._device, node._names)
    members, dim = node._members(), node._stack_dim
    return cls._of(members, dim, node.names[dim]) if members else node


def _nested(flat: Tensor, shapes: Sequence[Sequence[int]]) -> Tensor:
    if not shapes:
        return torch.nested.nested_tensor([], dtype=flat.dtype, device=flat.device)
    return nested_over(_alone(flat), torch.tensor(shapes, dtype=torch.int64, device=CPU))


def _alone(flat: Tensor) -> Tensor:
    """Give the values a storage of their own: torch's nested kernels run over all of one."""
    storage = flat.untyped_storage()
    # torch may move any other block to shared memory, and an alias would be left dangling.
    if not (isinstance(storage, MappedStorage) and storage.writes_through and flat.numel()):
        return flat.clone()
    start = flat.data_ptr() - storage.data_ptr()
    return plain_alias(storage, start, start + flat.nbytes).view(flat.dtype)
