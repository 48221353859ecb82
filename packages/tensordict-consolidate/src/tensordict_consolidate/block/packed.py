"""The link from a consolidated tensordict to its block.

Nothing about the tensordict is taken on trust. An entry that was never read cannot have changed,
and each use of the block looks at all the others as they are now, through torch's public calls.
"""

from __future__ import annotations

import contextlib
import operator
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from tensordict_consolidate.block import pickling
from tensordict_consolidate.block.builder import Builder, Leaf
from tensordict_consolidate.block.capture import Leaves, capture, check_sources, comes_back_as_it_is
from tensordict_consolidate.block.document import layout_text
from tensordict_consolidate.block.filling import new_block
from tensordict_consolidate.block.layout import LEVEL, Description, Entry, Layout
from tensordict_consolidate.block.rows import MIN_BLOCK_BYTES, Rows
from tensordict_consolidate.common.errors import TooDeepError, UnstorableError
from tensordict_core import TensorCollection, TensorDict
from tensordict_core.backend import (
    Kind,
    PendingEntries,
    any_requires_grad,
    deep_copies,
    in_forward_ad,
    outside_modes,
    runs_plainly,
    split,
)

# Each tensor of a clone is copied twice. Up to this size, that costs less than making the tensor.
_SMALL_LEAF_BYTES = 16 << 10
# All that can be changed about the way in which a tensor shows its memory.
_QUESTIONS = (
    Tensor.data_ptr,
    Tensor.is_contiguous,
    Tensor.is_neg,
    Tensor.size,
    operator.attrgetter("dtype"),
)


class Contents(NamedTuple):
    """What a tensordict holds now. Of its tensors, only those that exist are listed."""

    description: Description
    numbers: Sequence[int]
    leaves: Leaves


class _Fusion(NamedTuple):
    """Contents that lay in place, and how their leaves and the block looked then."""

    contents: Contents
    last_read: object
    answers: list[Any] | None
    runs: list[Tensor]


class PackedBlock(Builder):
    """The block of one tensordict. It is what core's ``Packed`` protocol asks for."""

    _fusion: _Fusion | None = None
    _rows: Rows | None = None
    _root: weakref.ref[Any]

    @property
    def has_objects(self) -> bool:
        """Whether the tensordict has non-tensor entries."""
        return bool(self.objects)

    def root(self, leaf: Leaf | None = None, entry: Entry | None = None) -> Any:
        """Return the tensordict, consolidated in this block."""
        entry = entry or self.layout.root
        if leaf is None and entry[0] == LEVEL:
            root = self.pending_level(entry)
        else:
            root = outside_modes(self.views.base, self.entry, entry, leaf)
        if type(root) is TensorDict:
            self._root, root._packed = weakref.ref(root), self
        else:
            self.hand_over(root)
        return root

    def hand_over(self, root: TensorCollection) -> None:
        """Become the block of ``root``, which has just taken the entries of the old root."""
        inner = root._unwrapped()
        self._root, inner._packed = weakref.ref(inner), self

    def contents(self, root: TensorCollection, *, exact: bool = False) -> Contents:
        """Describe ``root`` as it is now. If it is as it was built, that makes no entry."""
        return self._as_built(root) or _captured(root, exact)

    def _as_built(self, root: Any) -> Contents | None:
        found = Contents(Description(self.layout, self.frames, self.objects.copy()), [], [])
        if self.layout.ragged or not self._survey(root, self.layout.root, root._locked, found):
            return None
        if root._locked and not all(frame.locked for frame in self.frames):
            return found._replace(description=found.description.with_frames(locked=True))
        return found

    def _survey(self, node: Any, entry: Entry, held: bool, found: Any) -> bool:
        """Tell whether an entry is still what was built, and list its leaves and cells."""
        kind, frame, parts, detail = entry
        size, names, device, locked, cls = self.frames[frame]
        if kind in Kind.OBJECTS and getattr(node, "_is_objects", False):
            level, cells = split(node)
            found.description.objects[detail] = cells["cells"]
            return level[:4] == (kind, size, names, device)
        if (
            kind != LEVEL
            or type(node) is not (cls or TensorDict)
            or (node._batch_size, node._names, node._device) != (size, names, device)
            or node._locked != (locked or held)
            or not (cls is None or comes_back_as_it_is(node))
        ):
            return False
        data = node._data
        if type(data) is PendingEntries and data.complete is None:
            if data.source is not self or data.parts is not parts:
                return False
            data = data.made.copy()
        elif data is None or list(data) != list(parts):
            return False
        for key, value in data.items():
            part = parts[key]
            if type(part) is int and type(value) is Tensor and not value.is_nested:
                found.numbers.append(part)
                found.leaves.append(value)
            elif type(part) is int or not self._survey(value, part, held, found):
                return False
        return True

    def is_block_of(self, contents: Contents) -> bool:
        """Tell whether the block is, byte for byte, what packing ``contents`` would give."""
        layout, block = contents.description.layout, self.block
        if layout.nbytes != block.numel() or layout.runs is None or block.is_meta:
            return False
        base = block.data_ptr()
        try:
            for number, leaf in zip(contents.numbers, contents.leaves):
                slab, start = layout.place(number)
                if leaf.dtype is not slab.dtype or leaf.shape != slab.shape:
                    return False
                is_plain = leaf.is_contiguous() and not (leaf.is_conj() or leaf.is_neg())
                if slab.size and not (is_plain and leaf.data_ptr() == base + start):
                    # Jagged leaves share one tensor of offsets, and each has a place for it.
                    is_shared = any(leaf is offsets for offsets in self._offsets)
                    if not (is_shared and leaf.equal(self.views.leaf(slab, start))):
                        return False
        except RuntimeError:  # One of them has no storage.
            return False
        return True

    def holds(self, contents: Contents) -> bool:
        """Tell whether these are as many tensors as were packed, and all lie in the block."""
        if contents.description.layout.count != self.layout.count:
            return False
        start, device = self.block.data_ptr(), self.block.device
        span = range(start, start + len(self.block))
        return all(
            leaf.layout is torch.strided
            and leaf.device == device
            and (leaf.is_meta or not leaf.numel() or leaf.data_ptr() in span)
            for leaf in contents.leaves
        )

    def _current(self, root: TensorCollection) -> tuple[Description, Tensor] | None:
        """Return the description of ``root`` and one block with its values, if it is that simple.

        A block in another order, such as a file of the PyPI release, is packed anew.
        """
        try:
            contents = self.contents(root, exact=True)
        except (TooDeepError, UnstorableError):
            return None
        if in_forward_ad() or any_requires_grad(contents.leaves):
            return None
        if self.is_block_of(contents):
            return contents.description, self.whole_block()
        if not self.holds(contents):
            return None
        description, leaves = capture(root)
        return description, new_block(description.layout, leaves, self.block.device)

    def reduce(self, root: TensorCollection, protocol: int) -> tuple[Any, ...] | None:
        """Return the pickle recipe of ``root``, or ``None`` to pickle it leaf by leaf."""
        found = self._current(root)
        if found is None or (state := pickling.to_state(found[0], protocol)) is None:
            return None
        (layout, _, _), block = found
        dtype = layout.slabs[0].dtype if layout.slabs else torch.uint8
        file = self.file if block is self.block else None
        return root._unpickle_block, (state, pickling.for_pickle(block, dtype, file, protocol))

    def to(self, root: TensorCollection, device: torch.device, non_blocking: bool) -> Any | None:
        """Return ``root`` over a copy of the block on ``device``, or ``None`` if it cannot."""
        if (found := self._current(root)) is None:
            return None
        description, block = found[0].with_frames(device=device), found[1]
        moved = block.to(device, non_blocking=non_blocking)
        if moved is not block:
            return PackedBlock(with_own_cells(description), moved).root()
        # It is there already, and its leaves stay the same tensors.
        if block is not self.block or description.layout.ragged or self.has_objects:
            return None
        description, leaves = capture(root)
        twin = PackedBlock(description.with_frames(device=device), block, self.file)
        return twin.root(leaves.__getitem__)

    def pin(self, root: TensorCollection) -> Any | None:
        """Return ``root`` over a pinned copy of the block, or ``None`` if it cannot."""
        found = self._current(root)
        return found and PackedBlock(with_own_cells(found[0]), found[1].pin_memory()).root()

    def clone(self, root: Any) -> Any | None:
        """Return a clone by one copy of the block, or ``None`` if that would not be quicker."""
        layout = self.layout
        if (
            type(root._data) is not PendingEntries
            or not self.block.is_cpu
            or layout.nbytes > _SMALL_LEAF_BYTES * layout.count
            or (contents := self._as_built(root)) is None
            or any_requires_grad(contents.leaves)
            or not runs_plainly()
            or not self._shows(contents)
        ):
            return None
        frames = tuple([frame._replace(locked=False) for frame in self.frames])
        objects = [deep_copies(list(cells)) for cells in contents.description.objects]
        return _Snapshot(Description(layout, frames, objects), self.whole_block().clone()).root()

    def take(self, root: TensorCollection, index: Tensor) -> Any | None:
        """Return ``root[index]``, or ``None`` if there is no quicker way."""
        found = self._rows_for(root, index)
        return None if found is None else found[0].take(index)

    def put(self, root: TensorCollection, index: Tensor, source: Any) -> bool:
        """Do ``root[index] = source``, unless there is no quicker way."""
        is_frozen = self.block.is_inference() and not torch.is_inference_mode_enabled()
        if (
            is_frozen
            or self._is_cut_off()
            or not (found := self._rows_for(root, index))
            or not found[0].put(index, source)
        ):
            return False
        increment_version(found[1])
        return True

    def _is_cut_off(self) -> bool:
        """Tell whether writes would miss the file. The general path then refuses them."""
        return self.file is not None and self.file.writes_through and not self.file.is_intact()

    def _rows_for(self, root: TensorCollection, index: Tensor) -> tuple[Rows, Leaves] | None:
        block, rows = self.block, self._rows
        if (
            self.layout.nbytes < MIN_BLOCK_BYTES
            or not (index.dtype is torch.long and index.ndim == 1 and index.numel())
            or not (block.is_cpu and index.is_cpu and self.download is None and runs_plainly())
        ):
            return None
        if rows is None or rows.address != block.data_ptr():
            rows = self._rows = outside_modes(block, Rows, self)
        contents = self._as_built(root) if rows.arrays else None
        if contents is None or any_requires_grad(contents.leaves) or not self.is_block_of(contents):
            return None
        return rows, contents.leaves

    def _shows(self, contents: Contents) -> bool:
        """Tell whether the block has the values of ``contents``, to be read."""
        return self.is_block_of(contents)

    def runs(self, others: Sequence[Any]) -> list[list[Tensor]] | None:
        """Return one flat tensor per dtype, for this block and then for each of ``others``.

        ``None`` means that an element-wise kernel over these would not equal one per leaf.
        Otherwise the caller writes to the first, and autograd has been told so.
        """
        mine = None if in_forward_ad() or self._is_cut_off() else self._fusable()
        if mine is None or (mine.contents.leaves and type(self) is _Snapshot):
            return None
        runs, layout = [mine.runs], mine.contents.description.layout
        for other in others:
            theirs = other._fusable()
            if theirs is None or self._clashes(other, layout, theirs.contents.description.layout):
                return None
            runs.append(theirs.runs)
        increment_version(mine.contents.leaves)
        return runs

    def _fusable(self) -> _Fusion | None:
        root, fusion, last_read = self._root(), self._fusion, self.last_read
        if root is None or root._packed is not self:
            return None
        is_known = fusion and fusion.answers and fusion.last_read is last_read
        if not (fusion and is_known and fusion.answers == self._ask(fusion.contents)):
            contents = self.contents(root)
            layout, _, objects = contents.description
            # The offsets of a ragged tensor lie in the block, and are not values.
            if not layout.count or layout.ragged or len(objects) != len(self.objects):
                return None
            if not self._shows(contents):
                return None
            is_same = fusion and fusion.contents.description.layout is layout
            runs = (
                fusion.runs if fusion and is_same else outside_modes(self.block, self._runs, layout)
            )
            # Only a lock keeps the entries the same, and unlocking drops this object.
            if root._locked and root._stack_dim is not None:
                root._lock()  # A stack also counts as locked if each member was locked on its own.
            answers = self._ask(contents) if root._locked and type(self) is PackedBlock else None
            fusion = self._fusion = _Fusion(contents, last_read, answers, runs)
        return None if torch.is_grad_enabled() and any_requires_grad(fusion[0].leaves) else fusion

    def _ask(self, contents: Contents) -> list[Any]:
        leaves = contents.leaves
        answers: list[Any] = [self.block.data_ptr()]
        if leaves:
            with contextlib.suppress(RuntimeError):  # One of them was swapped for a sparse tensor.
                answers += [list(map(question, leaves)) for question in _QUESTIONS]
            if any(dtype.is_complex for dtype in contents.description.layout.runs or ()):
                answers += map(Tensor.is_conj, leaves)
        return answers

    def _runs(self, layout: Layout) -> list[Tensor]:
        self.whole_block()
        return [
            self.views[dtype][span.start // dtype.itemsize : span.stop // dtype.itemsize]
            for dtype, span in (layout.runs or {}).items()
        ]

    def _clashes(self, other: PackedBlock, mine: Layout, theirs: Layout) -> bool:
        """Tell whether two blocks differ in layout or batch size, or overlap in part."""
        if mine is not theirs and layout_text(mine) != layout_text(theirs):
            return True
        first: Any = self._root()
        second: Any = other._root()
        distance = abs(self.block.data_ptr() - other.block.data_ptr())
        return 0 < distance < mine.nbytes or first._batch_size != second._batch_size


class _Snapshot(PackedBlock):
    """A copy of a block, which stands for the leaves of a clone until they are read.

    A leaf is copied out of it, and is then a tensor like any other, with a storage of its own.
    """

    def leaf(self, number: int) -> Tensor:
        return super().leaf(number).clone()

    def leaves(self) -> list[Tensor]:
        if (root := self._root()) is not None and root._packed is self:
            root._packed = None  # Nothing needs the block from now on.
        return list(map(Tensor.clone, super().leaves()))

    def is_block_of(self, contents: Contents) -> bool:
        return False

    holds = is_block_of

    def _current(self, root: TensorCollection) -> None:
        return None

    def _shows(self, contents: Contents) -> bool:
        """Bring the block up to date with the leaves that have left it."""
        if contents.description.layout is not self.layout or any_requires_grad(contents.leaves):
            return False
        places = [Builder.leaf(self, number) for number in contents.numbers]
        form = operator.attrgetter("dtype", "shape", "device", "layout")
        if list(map(form, places)) != list(map(form, contents.leaves)):
            return False
        with torch.inference_mode(self.block.is_inference()):
            for place, leaf in zip(places, contents.leaves):
                place.copy_(leaf)
        return True


def _captured(root: TensorCollection, exact: bool) -> Contents:
    description, leaves = capture(root, exact=exact)
    return Contents(description, range(len(leaves)), leaves)


def with_own_cells(description: Description) -> Description:
    """Return a description whose cells are new lists, for another tensordict."""
    return description._replace(objects=list(map(list, description.objects)))


def packed_block(td: TensorCollection) -> PackedBlock | None:
    """Return the block that ``td`` was given, whether or not it still matches."""
    packed = td._packed
    return packed if type(packed) is PackedBlock else None


def taken_apart(td: TensorCollection, *, streaming: bool = False) -> tuple[Description, Any]:
    """Return the description of ``td``, and its very block if that fits, or else its tensors.

    Raises:
        UnstorableError: If a tensor has no bytes to store.
    """
    if (packed := packed_block(td)) is not None:
        contents = packed.contents(td)
        if packed.is_block_of(contents):
            return contents.description, packed.whole_block()
    description, leaves = capture(td, streaming=streaming)
    check_sources(description.layout, leaves)
    return description, leaves


def from_pickle(state: tuple[Any, ...], data: Any) -> Any:
    """Return the tensordict that ``PackedBlock.reduce`` described. It is not locked.

    Args:
        state: The description, in the plain types of a pickle.
        data: The block, or the block and the file that it maps.
    """
    block, file = data if isinstance(data, tuple) else (data, None)
    block = block.view(torch.uint8)
    return PackedBlock(pickling.from_state(state, len(block)), block, file).root()
