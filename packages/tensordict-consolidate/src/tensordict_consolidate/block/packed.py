"""The link from a consolidated tensordict to its block.

No description is kept, so none can go stale. Each use describes the tensordict as it is now, and
takes the block only if every tensor is where that description puts it.
"""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tensordict_consolidate.block import pickling
from tensordict_consolidate.block.capture import Members, capture
from tensordict_consolidate.block.description import Description
from tensordict_consolidate.block.filling import new_block
from tensordict_consolidate.block.fusion import Fusion
from tensordict_consolidate.block.memory import BackingFile
from tensordict_consolidate.block.rebuild import check_offsets, rebuild
from tensordict_consolidate.block.views import leaf_views
from tensordict_consolidate.common.collector import without_collections
from tensordict_consolidate.common.errors import TooDeepError, UnstorableError
from tensordict_core import TensorCollection
from tensordict_core.backend import any_requires_grad

_address, _is_contiguous = Tensor.data_ptr, Tensor.is_contiguous


class PackedBlock:
    """The block of one tensordict. It is what core's ``Packed`` protocol asks for.

    Attributes:
        block: The bytes, as a flat ``uint8`` tensor.
        file: The file that it was written to or read from, if any.
        has_objects: Whether the tensordict has non-tensor entries.
    """

    def __init__(
        self,
        root: TensorCollection,
        block: Tensor,
        description: Description,
        file: BackingFile | None,
    ) -> None:
        self.block, self.file = block, file
        self.has_objects = bool(description.objects)
        self._root = weakref.ref(root._unwrapped())
        self._tensor_count = sum([slab.rows for slab in description.slabs])
        self._fusion: Fusion | None = None

    def hand_over(self, root: TensorCollection) -> None:
        """Become the block of ``root``, which has just taken the entries of the old root."""
        self._root = weakref.ref(root._unwrapped())
        root._unwrapped()._packed = self

    def holds(self, members: Members) -> bool:
        """Tell whether these are as many tensors as were packed, and all lie in the block."""
        tensors = [tensor for slab in members for tensor in slab]
        if len(tensors) != self._tensor_count:
            return False
        if self.block.is_meta:
            return all(tensor.is_meta for tensor in tensors)
        start, device = self.block.data_ptr(), self.block.device
        span = range(start, start + len(self.block))
        return all(
            tensor.layout is torch.strided
            and tensor.device == device
            and (not tensor.numel() or tensor.data_ptr() in span)
            for tensor in tensors
        )

    def is_laid_out_as(self, description: Description, members: Members) -> bool:
        """Tell whether the block is, byte for byte, what packing ``members`` would give."""
        if description.nbytes != len(self.block) or self.block.is_meta:
            return False
        base = self.block.data_ptr()
        for slab, tensors in zip(description.slabs, members, strict=True):
            step, first = slab.step, base + slab.start
            if not step:
                continue
            try:
                addresses = list(map(_address, tensors))
            except RuntimeError:  # One of them has no storage.
                return False
            if addresses != list(range(first, first + step * slab.rows, step)):
                return False
            if not all(map(_is_contiguous, tensors)):
                return False
            if slab.dtype.is_complex and any(tensor.is_conj() for tensor in tensors):
                return False
        return True

    def current(self, root: TensorCollection) -> tuple[Description, Tensor] | None:
        """Return the description of ``root`` and one block with its values, if it is that simple.

        A block in another order, such as a file of the PyPI release, is packed anew.
        """
        try:
            description, members = capture(root, exact=True)
        except (TooDeepError, UnstorableError):
            return None
        if any(map(any_requires_grad, members)):
            return None
        if self.is_laid_out_as(description, members):
            return description, self.block
        if not self.holds(members):
            return None
        return description, new_block(description, members, self.block.device)[0]

    def reduce(self, root: TensorCollection, protocol: int) -> tuple[Any, ...] | None:
        """Return the pickle recipe of ``root``, or ``None`` to pickle it leaf by leaf."""
        found = self.current(root)
        if found is None:
            return None
        description, block = found
        dtype = description.slabs[0].dtype if description.slabs else torch.uint8
        data = pickling.for_pickle(block, dtype, self._file_of(block), protocol)
        return root._unpickle_block, (pickling.to_state(description), data)

    def to(self, root: TensorCollection, device: torch.device, non_blocking: bool) -> Any | None:
        """Return ``root`` over a copy of the block on ``device``, or ``None`` if it cannot."""
        found = self.current(root)
        if found is None:
            return None
        description, block = found
        moved = block.to(device, non_blocking=non_blocking)
        if moved is block and block is not self.block:
            return None  # It is there already, and its leaves must stay the same tensors.
        return over_block(description, moved, self._file_of(moved), set_device=True, locks=True)

    def pin(self, root: TensorCollection) -> Any | None:
        """Return ``root`` over a pinned copy of the block, or ``None`` if it cannot."""
        found = self.current(root)
        return found and over_block(found[0], found[1].pin_memory(), locks=True)

    def runs(self, others: Sequence[Any]) -> list[list[Tensor]] | None:
        """Return one flat tensor per dtype, for this block and then for each of ``others``.

        ``None`` means that an element-wise kernel over these would not equal one per leaf.
        """
        mine = self._fusable()
        if mine is None:
            return None
        runs = [mine.runs]
        for other in others:
            theirs = other._fusable()
            if theirs is None or theirs.signature is not mine.signature or self._clashes(other):
                return None
            runs.append(theirs.runs)
        return runs

    def _fusable(self) -> Fusion | None:
        # Only a lock keeps the entries the same, and unlocking drops this object.
        root: Any = self._root()
        if root is None or not root._locked:
            return None
        fusion = self._fusion
        if fusion is None or not fusion.watch.unchanged():
            if root._stack_dim is not None:
                root._lock()  # A stack also counts as locked if each member was locked on its own.
            description, members = capture(root)
            in_place = self.is_laid_out_as(description, members)
            fusion = self._fusion = Fusion(self.block, description, members, in_place)
            self.has_objects = bool(description.objects)
        if fusion.signature is None:
            return None
        watch = fusion.watch
        if watch.may_need_grad and torch.is_grad_enabled() and watch.needs_grad():
            return None
        return fusion

    def _clashes(self, other: PackedBlock) -> bool:
        """Tell whether two blocks of one layout overlap in part, or need broadcasting."""
        mine: Any = self._root()
        theirs: Any = other._root()
        distance = abs(self.block.data_ptr() - other.block.data_ptr())
        return 0 < distance < self.block.numel() or mine._batch_size != theirs._batch_size

    def _file_of(self, block: Tensor) -> BackingFile | None:
        return self.file if block is self.block else None


def packed_block(td: TensorCollection) -> PackedBlock | None:
    """Return the block that ``td`` was given, whether or not it still matches."""
    packed = td._packed
    return packed if isinstance(packed, PackedBlock) else None


def attach(
    root: TensorCollection, block: Tensor, description: Description, file: BackingFile | None
) -> Any:
    """Mark ``root`` as consolidated in ``block``, and return it."""
    root._unwrapped()._packed = PackedBlock(root, block, description, file)
    return root


@without_collections
def over_block(
    description: Description,
    block: Tensor,
    file: BackingFile | None = None,
    *,
    set_device: bool = False,
    locks: bool = False,
) -> Any:
    """Return the consolidated tensordict whose tensors are views of ``block``."""
    views = leaf_views(block, description.slabs)
    root = rebuild(description, views, block.device, set_device=set_device, keep_locks=locks)
    return attach(root, block, description, file)


@without_collections
def over_stored(
    description: Description,
    block: Tensor,
    source: object,
    file: BackingFile | None = None,
    *,
    locks: bool = False,
) -> Any:
    """Act as ``over_block``, for bytes that come from ``source`` and are not trusted."""
    views = leaf_views(block, description.slabs)
    check_offsets(description, views, source)
    root = rebuild(description, views, block.device, keep_locks=locks)
    return attach(root, block, description, file)


def from_pickle(state: tuple[Any, ...], data: Tensor | tuple[Tensor, BackingFile]) -> Any:
    """Return the tensordict that ``PackedBlock.reduce`` described. It is not locked.

    Args:
        state: The description, in the plain types of a pickle.
        data: The block, or the block and the file that it maps.

    Raises:
        pickle.UnpicklingError: If a later release made the pickle.
    """
    block, file = data if isinstance(data, tuple) else (data, None)
    return over_block(pickling.from_state(state), block.view(torch.uint8), file)
