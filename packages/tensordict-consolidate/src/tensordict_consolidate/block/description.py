"""All that there is to say about a tensordict, apart from the bytes of its tensors.

- Tensors of one dtype and shape form a *slab*. They lie side by side in the order of the tree, so
  one call of torch copies them all, or makes all their views.
- Slabs of one dtype lie side by side too, so one kernel covers each dtype.
- What containers have in common is a *frame*, stored once.
- The tree is plain data that JSON and pickle take as it is. An entry is one of these:

====================================================  ============================================
``slab``                                              The next tensor of that slab.
``(LEVEL, frame, keys, entries)``                     A tensordict.
``(LAZY, frame, stack_dim, stack_dim_name, members)``  A lazy stack.
``(OBJECT | METADATA | COLUMN, frame, index)``        Python objects: ``objects[index]``.
``(UNBATCHED, slab)``                                 An unbatched tensor.
``(JAGGED, ragged_dim, slabs)``                       Values, offsets and perhaps lengths.
``(NESTED, slab, shapes)``                            A strided nested tensor, rows end to end.
====================================================  ============================================
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, Final, NamedTuple, TypeAlias

import torch
from torch import Size

from tensordict_consolidate.common.dtypes import aligned
from tensordict_consolidate.common.errors import KeyPath
from tensordict_core.backend import Names

LEVEL: Final = "level"
LAZY: Final = "lazy"
UNBATCHED: Final = "unbatched"
JAGGED: Final = "jagged"
NESTED: Final = "nested"

# An entry of the table above. Its first item says what the others are.
Tree: TypeAlias = Any


class Frame(NamedTuple):
    """The attributes of a container. A lazy stack gives the batch size of one member."""

    batch_size: Size
    names: Names | None
    device: torch.device | None
    locked: bool
    # A class, or the name of one that has not been looked up. ``None`` is the plain container.
    cls: Any


class Slab(NamedTuple):
    """``rows`` tensors of one dtype and shape, the first of them at byte ``start``."""

    dtype: torch.dtype
    shape: Size
    rows: int
    start: int

    @property
    def leaf_bytes(self) -> int:
        """The size of one tensor."""
        return self.shape.numel() * self.dtype.itemsize

    @property
    def step(self) -> int:
        """The bytes from the start of one tensor to that of the next."""
        return aligned(self.shape.numel() * self.dtype.itemsize)

    def starts(self) -> Sequence[int]:
        """Return the first byte of each tensor."""
        step = self.step
        if not step:
            return [self.start] * self.rows
        return range(self.start, self.start + self.rows * step, step)


class Description(NamedTuple):
    """A tensordict over a block of ``nbytes`` bytes."""

    tree: Tree
    frames: list[Frame]
    slabs: list[Slab]
    # The rows of each column, or the one value of an entry that all rows share.
    objects: list[list[Any]]
    nbytes: int
    # The CRC-32 of each tensor of each slab.
    checksums: list[list[int]] | None = None
    # Whether an entry is jagged or nested. It saves a walk, and a pickle does not keep it.
    has_ragged: bool = False

    @property
    def root(self) -> Frame:
        """The frame of the outermost container."""
        frame: Frame = self.frames[self.tree[1]]
        return frame


def plan(forms: Sequence[tuple[torch.dtype, Size]], rows: Sequence[int]) -> tuple[list[Slab], int]:
    """Place slabs in a block, grouped by dtype. Return them in the order given, and its size."""
    sizes = [
        aligned(shape.numel() * dtype.itemsize) * count
        for (dtype, shape), count in zip(forms, rows, strict=True)
    ]
    cursor: dict[torch.dtype, int] = {}
    for (dtype, _), size in zip(forms, sizes, strict=True):
        cursor[dtype] = cursor.get(dtype, 0) + size
    total = 0
    for dtype, size in cursor.items():
        cursor[dtype], total = total, total + size
    slabs = []
    for (dtype, shape), count, size in zip(forms, rows, sizes, strict=True):
        slabs.append(Slab(dtype, shape, count, cursor[dtype]))
        cursor[dtype] += size
    return slabs, total


def children(entry: Tree) -> list[tuple[str | int, Tree]]:
    """Return the keys and entries of a tensordict, or the positions and members of a stack."""
    if type(entry) is int or entry[0] not in (LEVEL, LAZY):
        return []
    if entry[0] == LAZY:
        return list(enumerate(entry[4]))
    return list(zip(entry[2], entry[3], strict=True))


def walk(entry: Tree, path: KeyPath = ()) -> Iterator[tuple[KeyPath, Tree]]:
    """Yield an entry and all below it, depth first, each with its path."""
    yield path, entry
    for key, child in children(entry):
        yield from walk(child, (*path, key))


def slabs_of(entry: Tree) -> Sequence[int]:
    """Return the slabs from which an entry itself takes a tensor, in order."""
    if type(entry) is int:
        return (entry,)
    if entry[0] == JAGGED:
        return tuple(entry[2])
    return (entry[1],) if entry[0] in (UNBATCHED, NESTED) else ()


def tensor_paths(description: Description) -> list[list[KeyPath]]:
    """Return the path of each tensor of each slab."""
    paths: list[list[KeyPath]] = [[] for _ in description.slabs]
    for path, entry in walk(description.tree):
        for slab in slabs_of(entry):
            paths[slab].append(path)
    return paths
