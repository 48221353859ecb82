"""Shared memory, and which kind of memory the tensors are in."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from tensordict_core._jagged import jagged_parts
from tensordict_core._kinds import is_non_tensor
from tensordict_core._node.walks import walk
from tensordict_core._ops.locking import Locking
from tensordict_core._pickle.leaves import lent_leaves
from tensordict_core._registry import containers
from tensordict_core._unbatched import UnbatchedTensor


class Memory(Locking):
    """Memory that another process can see."""

    # Set by ``share_memory_``, for the levels that have no tensor to tell.
    _was_shared = False

    def share_memory_(self) -> Self:
        """Move every tensor to shared memory, lock this container, and return it.

        Another process then receives handles, and sees every write, to tensors and to objects.

        Raises:
            RuntimeError: If the tensors are memory-mapped, in a file or in a store.
        """
        found: list[Tensor] = []
        remote: list[Any] = []
        self._collect(found, remote)
        if remote or any(_is_mapped(leaf) for leaf in found):
            raise RuntimeError(
                "memmap and shared memory are mutually exclusive, and so are a file or a store and "
                "shared memory. Call to_tensordict() first."
            )
        parts = [part for leaf in found for part in _dense_parts(leaf)]
        if lent_leaves(parts):
            raise BufferError(
                "The out-of-band buffers of a pickle still show this memory, so it cannot move. "
                "Drop them first, or share a clone."
            )
        for part in parts:
            part.share_memory_()
        self._share_objects()
        for _, entry in walk(self):
            if isinstance(entry, Memory) and entry._all_leaves(_is_shared) is None:
                entry._unwrapped()._was_shared = True
        self._lock()
        return self._on_exit(None)

    def _share_objects(self) -> None:
        """Put the non-tensor entries in shared memory."""
        containers.share_objects(self._columns())

    def _columns(self) -> list[Any]:
        return [entry for _, entry in walk(self) if is_non_tensor(entry)]

    def is_shared(self) -> bool:
        """Tell whether all tensors are in shared memory or on a CUDA device.

        Without any tensor, tell whether ``share_memory_`` was called.
        """
        found = self._all_leaves(_is_shared)
        return bool(self._unwrapped()._was_shared) if found is None else found

    def is_memmap(self) -> bool:
        """Tell whether the tensors are memory-mapped."""
        found = self._all_leaves(_lies_in_mapping)
        return self._directory is not None if found is None else found

    @property
    def saved_path(self) -> Path | None:
        """The directory that the tensors are mapped from, or ``None`` if they are mapped from none.

        If they are not memory-mapped, reading it raises ``AttributeError``.
        """
        if self._directory is None and not self.is_memmap():
            raise AttributeError(
                "This tensordict has no saved path: it is not mapped from a folder."
            )
        return self._directory

    def _all_leaves(self, test: Callable[[Tensor], bool]) -> bool | None:
        """Tell whether all tensors pass, up to the first that fails. ``None`` means no tensor."""
        if self._remote:
            return False
        found = None
        for value in self._parts().values():
            passed = value._all_leaves(test) if isinstance(value, Memory) else test(value)
            if passed is False:
                return False
            found = found or passed
        return found


def _is_mapped(leaf: Tensor) -> bool:
    return getattr(leaf, "_is_memmap", False)


def _lies_in_mapping(leaf: Tensor) -> bool:
    if _is_mapped(leaf):
        return True
    # These have a class of their own, so only their storage can tell.
    is_special = leaf.layout is torch.jagged or isinstance(leaf, UnbatchedTensor)
    return is_special and hasattr(_dense_parts(leaf)[0].untyped_storage(), "writes_through")


def _is_shared(leaf: Tensor) -> bool:
    if type(leaf) is Tensor:
        return bool(leaf.is_shared())
    return not _is_mapped(leaf) and all(part.is_shared() for part in _dense_parts(leaf))


def _dense_parts(leaf: Tensor) -> list[Tensor]:
    if leaf.layout is not torch.jagged:
        return [leaf]
    return [part for part in jagged_parts(leaf) if isinstance(part, Tensor)]
