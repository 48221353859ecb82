"""All that there is to say about a tensordict, apart from the bytes of its tensors.

- Tensors of one dtype and shape form a *slab*. They lie side by side in the order of the tree, so
  one call of torch copies them all, or makes all their views. Tensors are numbered slab by slab.
- Slabs of one dtype lie side by side too, so one kernel covers each dtype.
- What containers have in common is a *frame*, stored once.
- A ``Layout`` is made from the *tree* of ``docs/formats.rst``. It never changes, and all
  tensordicts of that structure share it.
"""

from __future__ import annotations

import itertools
import math
import operator
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, Final, NamedTuple, TypeAlias

import torch
from torch import Size

from tensordict_consolidate.common import checks
from tensordict_consolidate.common.checksums import crc32
from tensordict_consolidate.common.dtypes import ALIGNMENT, aligned
from tensordict_consolidate.common.errors import KeyPath, brief
from tensordict_consolidate.common.ragged import JAGGED_PARTS, Form
from tensordict_core.backend import Kind, Names

# What stored trees call ``Kind.DENSE``.
LEVEL: Final = "level"
PADDING: Final = [bytes(size) for size in range(ALIGNMENT)]

# The position of a slab, or a list whose first item says what the others are.
Tree: TypeAlias = Any

_SEQUENCES = (list, tuple)
_itemsize = operator.attrgetter("itemsize")
_ONLY_STR = frozenset({str})


class Frame(NamedTuple):
    """The attributes of a container. A lazy stack gives the batch size of one member."""

    batch_size: Size
    names: Names | None
    device: torch.device | None
    locked: bool
    # A class, or the name of one that has not been found. ``None`` is the plain container.
    cls: Any


class Slab(NamedTuple):
    """``rows`` tensors of ``size`` bytes, ``step`` apart. Number ``first`` is at byte ``start``."""

    dtype: torch.dtype
    shape: Size
    rows: int
    start: int
    first: int
    size: int
    step: int


class Entry(NamedTuple):
    """Any entry but a dense tensor, for which its number stands.

    Attributes:
        kind: ``LEVEL``, or one of ``Kind``.
        frame: The position of its frame. A tensor has that of its parent.
        parts: The parts that ``split`` gives, apart from objects and sizes.
        detail: The dimension and its name for a stack, the position of the cells for objects, the
            ragged dimension for a jagged tensor, and the shapes of the rows for a nested one.
    """

    kind: str
    frame: int
    parts: dict[Any, Any]
    detail: Any


class Layout:
    """Where each tensor of a tree lies in a block of ``nbytes`` bytes.

    Args:
        tree: It may be malformed, and ``source`` is then named.
        slabs: The dtype, shape, number of tensors and first byte of each slab.
        nbytes: The size of the block.
        frame_count: How many frames there are.
        source: Where the tree came from.

    Attributes:
        objects: The path and the entry for each position of cells.
        ragged: The same for the jagged and nested tensors.
        footprint: An upper estimate of the memory that this takes, with all that it works out.
    """

    def __init__(
        self, tree: Tree, slabs: list[Any], nbytes: int, frame_count: int, source: object
    ) -> None:
        dtypes, shapes, counts, starts = zip(*slabs) if slabs else [()] * 4
        sizes = list(map(operator.mul, map(math.prod, shapes), map(_itemsize, dtypes)))
        steps = [size + -size % ALIGNMENT for size in sizes]
        *self._firsts, self.count = itertools.accumulate(counts, initial=0)
        fields = zip(dtypes, shapes, counts, starts, self._firsts, sizes, steps)
        self.slabs: list[Slab] = list(map(tuple.__new__, itertools.repeat(Slab), fields))
        self.nbytes, self.counts = nbytes, list(counts)
        numbering = _Numbering(self._firsts, frame_count, source)
        self.root = numbering.entry(tree, (), None)
        if numbering.next != [*self._firsts, self.count][1:]:
            raise checks.malformed(source, (), "its entries do not use each tensor once")
        self.objects, self.ragged = numbering.objects, numbering.ragged
        self.footprint = 2048 + 280 * len(self.slabs) + 200 * self.count + numbering.footprint

    def slab_at(self, number: int) -> int:
        """Return the position of the slab that a tensor belongs to."""
        return bisect_right(self._firsts, number) - 1

    def place(self, number: int) -> tuple[Slab, int]:
        """Return the slab of a tensor, and its first byte."""
        slab = self.slabs[bisect_right(self._firsts, number) - 1]
        return slab, slab[3] + (number - slab[4]) * slab[6]

    def path(self, number: int) -> KeyPath:
        """Return the path of the entry that a tensor is, or is a part of."""
        return next(path for path, found in _numbers(self.root, ()) if found == number)

    @cached_property
    def spans(self) -> list[slice]:
        """The bytes of each tensor."""
        return [
            slice(start + row * step, start + row * step + size)
            for _, _, rows, start, _, size, step in self.slabs
            for row in range(rows)
        ]

    @cached_property
    def padded(self) -> list[Any]:
        """The parts of the block in their order: the number of a tensor, its padding, and so on."""
        spans = sorted(enumerate(self.spans), key=lambda pair: pair[1].start)
        return [
            part
            for at, span in spans
            for part in (at, PADDING[(span.start - span.stop) % ALIGNMENT])
        ]

    def checksums(self, block: memoryview) -> list[int]:
        """Return the checksum of each tensor of a block."""
        return list(map(crc32, map(block.__getitem__, self.spans)))

    @cached_property
    def main_dtype(self) -> torch.dtype:
        """The dtype of most slabs, if the block holds whole elements of it."""
        counts = Counter([slab.dtype for slab in self.slabs])
        dtype = max(counts, key=counts.__getitem__, default=torch.uint8)
        return torch.uint8 if self.nbytes % dtype.itemsize else dtype

    @cached_property
    def checksums_text(self) -> bytes:
        """The template of the JSON that lists a number for each tensor, slab by slab."""
        return b"[%b]" % b",".join([b"[%b]" % b",".join([b"%d"] * n) for n in self.counts])

    @cached_property
    def runs(self) -> dict[torch.dtype, slice] | None:
        """The bytes of each dtype, if the slabs lie as ``plan`` puts them, and so leave no hole."""
        planned, nbytes = plan([slab[:2] for slab in self.slabs], self.counts)
        if nbytes != self.nbytes or planned != [slab[:4] for slab in self.slabs]:
            return None
        runs: dict[torch.dtype, slice] = {}
        for dtype, _, rows, start, _, _, step in self.slabs:
            runs[dtype] = slice(runs[dtype].start if dtype in runs else start, start + rows * step)
        return runs

    def tree(self, entry: Entry) -> Tree:
        """Return an entry in the form that the constructor takes."""
        kind, frame, parts, detail = entry
        below = [self.slab_at(p) if type(p) is int else self.tree(p) for p in parts.values()]
        if kind == LEVEL:
            return kind, frame, list(parts), below
        if kind == Kind.LAZY:
            return kind, frame, *detail, below
        if kind == Kind.JAGGED:
            return kind, detail, below
        if kind == Kind.UNBATCHED:
            return kind, *below
        return (kind, *below, detail) if kind == Kind.NESTED else (kind, frame, detail)


class Description(NamedTuple):
    """A tensordict, but for its tensors. ``objects`` has the cells of each non-tensor entry."""

    layout: Layout
    frames: tuple[Frame, ...]
    objects: list[Any]

    def with_frames(self, **fields: Any) -> Description:
        """Return this with the same value of some fields in all frames."""
        return self._replace(frames=tuple([frame._replace(**fields) for frame in self.frames]))


def plan(forms: Sequence[Form], counts: Sequence[int]) -> tuple[list[Any], int]:
    """Place slabs in a block, by dtype. Return them as ``Layout`` takes them, and its size."""
    sizes = [
        aligned(shape.numel() * dtype.itemsize) * n for (dtype, shape), n in zip(forms, counts)
    ]
    totals: dict[torch.dtype, int] = {}
    for (dtype, _), size in zip(forms, sizes):
        totals[dtype] = totals.get(dtype, 0) + size
    cursor = dict(zip(totals, itertools.accumulate(totals.values(), initial=0)))
    slabs = []
    for (dtype, shape), count, size in zip(forms, counts, sizes):
        slabs.append((dtype, shape, count, cursor[dtype]))
        cursor[dtype] += size
    return slabs, sum(sizes)


def _numbers(entry: Entry, path: KeyPath) -> Iterator[tuple[KeyPath, int]]:
    for key, part in entry.parts.items():
        here = (*path, key) if entry.kind in (LEVEL, Kind.LAZY) else path
        yield from [(here, part)] if type(part) is int else _numbers(part, here)


class _Numbering:
    """Reads a tree, and gives each mention of a slab the next of its tensors."""

    def __init__(self, firsts: list[int], frame_count: int, source: object) -> None:
        self.next, self.frame_count, self.source = firsts.copy(), frame_count, source
        self.objects: list[tuple[KeyPath, Entry]] = []
        self.ragged: list[tuple[KeyPath, Entry]] = []
        self.footprint = 0

    def entry(self, tree: Tree, path: KeyPath, frame: Any) -> Entry:
        kind, length = (tree[0], len(tree)) if type(tree) in _SEQUENCES and tree else (None, 0)
        keys: Any = ()
        children: Any = ()
        detail: Any = None
        if kind == LEVEL and length == 4:
            _, frame, keys, children = tree
            if type(keys) not in _SEQUENCES or not _ONLY_STR.issuperset(map(type, keys)):
                raise checks.malformed(self.source, path, f"{brief(keys)} are not keys")
            self.footprint += 4 * sum(map(len, keys))
        elif kind == Kind.LAZY and length == 5:
            frame, detail, children = tree[1], (tree[2], tree[3]), tree[4]
            keys = range(len(children)) if type(children) in _SEQUENCES else ()
        elif kind in Kind.OBJECTS and length == 3 and tree[2] == len(self.objects):
            frame, detail = tree[1], len(self.objects)
        elif kind == Kind.JAGGED and length == 3 and type(tree[2]) in _SEQUENCES:
            _, detail, children = tree
            keys = JAGGED_PARTS[: max(len(children), 2)]
        elif kind == Kind.NESTED and length == 3 and type(tree[2]) in _SEQUENCES:
            keys, children, detail = ["values"], [tree[1]], tree[2]
            self.footprint += 256 * len(detail)
        elif kind == Kind.UNBATCHED and length == 2:
            keys, children = ["data"], [tree[1]]
        else:
            frame = None
        if type(frame) is not int or not 0 <= frame < self.frame_count:
            raise checks.malformed(self.source, path, f"{brief(tree)} is not an entry")
        if len(path) > checks.MAX_DEPTH and kind in (LEVEL, Kind.LAZY):
            checks.check_depth(path, self.source)
        parts: dict[Any, Any] = {}
        numbers = self.next
        for key, child in zip(keys, children) if type(children) in _SEQUENCES else ():
            if type(child) is int and 0 <= child < len(numbers) and kind != Kind.LAZY:
                parts[key] = numbers[child]
                numbers[child] += 1
            elif kind in (LEVEL, Kind.LAZY):
                parts[key] = self.entry(child, (*path, key), frame)
        if type(children) not in _SEQUENCES or not len(parts) == len(keys) == len(children):
            cause = f"{brief(keys)} is not one distinct key for each of {brief(children)}"
            raise checks.malformed(self.source, path, cause)
        entry = tuple.__new__(Entry, (kind, frame, parts, detail))
        self.footprint += 400 + 8 * len(path)
        if kind in Kind.OBJECTS:
            self.objects.append((path, entry))
        elif kind in (Kind.JAGGED, Kind.NESTED):
            self.ragged.append((path, entry))
        return entry
