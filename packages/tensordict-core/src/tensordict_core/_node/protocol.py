"""The storage protocol: what a backend must say about one level of the tree.

- A backend sees only string keys and values that were already converted and checked.
- Nested keys, locks, batch checks and error texts are the business of the operations.
- An entry is a tensor, a nested container or a column of Python objects. It is never ``None``.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol, Self, TypeAlias, TypeVar, cast

import torch
from torch import Size, Tensor
from torch.nn import Parameter

from tensordict_core._index import Index
from tensordict_core._move import Names
from tensordict_core._registry import containers

T = TypeVar("T")

# Which of the three kinds an entry is depends on the data, so no static type is narrower.
Entry: TypeAlias = Any
# A string names an entry. An integer is the position of a member in a lazy stack.
Parts: TypeAlias = dict[Any, Entry]

# The classes of tensor that torch's functions and list kernels treat as they treat a plain one.
ORDINARY: set[type] = {Tensor, Parameter}


class Stub(NamedTuple):
    """What is known of a leaf without reading it. A dimension that varies has size -1."""

    kind: type
    shape: Size
    dtype: torch.dtype | None
    device: torch.device | None


class Packed(Protocol):
    """The block of memory that holds every tensor of a consolidated container."""

    @property
    def has_objects(self) -> bool:
        """Whether the container has non-tensor entries."""

    def reduce(self, root: Any, protocol: int) -> tuple[Any, ...] | None:
        """Return the pickle recipe of ``root``, or ``None`` to pickle it leaf by leaf."""

    def to(self, root: Any, device: torch.device, non_blocking: bool) -> Any | None:
        """Return ``root`` over a copy of the block on ``device``, or ``None`` if it cannot."""

    def pin(self, root: Any) -> Any | None:
        """Return ``root`` over a pinned copy of the block, or ``None`` if it cannot."""

    def clone(self, root: Any) -> Any | None:
        """Return ``root.clone()``, or ``None`` if it has no quicker way."""

    def take(self, root: Any, index: Tensor) -> Any | None:
        """Return ``root[index]``, or ``None`` if it has no quicker way."""

    def put(self, root: Any, index: Tensor, source: Any) -> bool:
        """Do ``root[index] = source`` and return true, unless it has no quicker way."""

    def runs(self, others: Sequence[Packed]) -> list[list[Tensor]] | None:
        """Return one flat tensor per dtype, for this block and then for each of ``others``.

        ``None`` means that an element-wise kernel over these would not equal one per leaf.
        """


class Storage:
    """One level of a tree of tensors. A backend writes the first four methods, or more."""

    _batch_size: Size
    _device: torch.device | None = None
    _names: Names | None = None
    _locked = False
    # Set on what ``exclude`` makes of a locked level, which is itself not locked.
    _is_part_of_locked = False

    # The entries, where they lie in one dictionary. Some kernels then take a shorter way.
    _data: dict[str, Entry] | None = None
    # Reads are copies, so a write counts only once it went through ``_put`` or ``_put_at``.
    _remote = False
    # Set where the parts are the members of a lazy stack.
    _stack_dim: int | None = None
    # A column of Python objects: it has a batch size but no keys, and counts as a leaf.
    _is_objects = False
    _is_tensorclass = False

    # Both are dropped on unlock, because the entries may change from then on.
    _packed: Packed | None = None
    _directory: Path | None = None

    def _keys(self) -> Collection[str]:
        """Return the keys of this level, in order."""
        raise NotImplementedError

    def _get(self, key: str) -> Entry | None:
        """Return an entry, or ``None`` if there is none. A nested container is live."""
        raise NotImplementedError

    def _put(self, key: str, value: Entry) -> None:
        """Add or replace an entry."""
        raise NotImplementedError

    def _drop(self, key: str) -> None:
        """Remove an entry that exists."""
        raise NotImplementedError

    def _entries(self) -> dict[str, Entry]:
        """Return every entry of this level. Callers do not change the dictionary."""
        return {key: self._get(key) for key in self._keys()}

    def _describe(self, key: str) -> Entry | Stub | None:
        """Act as ``_get``, but a ``Stub`` may stand for a leaf that is costly to read."""
        return self._get(key)

    def _outline(self) -> dict[str, Entry | Stub]:
        """Act as ``_entries``, with the stubs of ``_describe``."""
        return {key: self._describe(key) for key in self._keys()}

    def _skeleton(self) -> dict[str, Entry]:
        """Act as ``_outline`` for a caller that only tells nested levels from leaves."""
        return self._outline()

    def _get_at(self, key: str, index: Index) -> Entry:
        """Return some rows of a leaf that exists. ``index`` covers its leading dimensions."""
        raise NotImplementedError

    def _put_at(self, key: str, index: Index, value: Entry) -> None:
        """Write some rows of a leaf that exists. Required of a remote backend.

        A tensor has the dtype of the leaf and the exact shape of the rows. A column of objects
        has their batch size. ``index.items == ()`` means the whole leaf.
        """
        raise NotImplementedError

    def _check_at(self, key: str, index: Index, value: Entry) -> None:
        """Raise if ``_put_at`` would refuse this. No leaf of the write has changed yet."""

    def _put_zeros(self, key: str, shape: Size, dtype: torch.dtype, device: torch.device) -> None:
        """Add a leaf of zeros to a remote backend, which may have a way not to build it first."""
        self._put(key, torch.zeros((), dtype=dtype, device=device).expand(shape).clone())

    def _atomically(self, action: Callable[[], T]) -> T:
        """Run one whole write, its checks included. A remote backend may send it as one.

        It may also run ``action`` again, if another writer came between the checks and the end.
        Calls nest.
        """
        return action()

    def _reads_are_copies(self) -> bool:
        """Tell whether a leaf that is read shares no memory with anything else."""
        return self._remote

    @classmethod
    def _declares(cls, keys: Collection[str]) -> bool:
        """Tell whether this is a typed class whose fields suit a level with these keys."""
        return False

    def _unset_fields(self) -> Sequence[str]:
        """Return the fields of a tensorclass that hold ``None``, and so have no entry."""
        return ()

    def _like(
        self,
        entries: dict[str, Entry],
        batch_size: Size,
        device: torch.device | None,
        names: Names | None,
    ) -> Self:
        """Build the unlocked result of an operation from checked entries, which it keeps."""
        return cast(Self, containers.dense._of(entries, batch_size, device, names))

    def _parts(self) -> Parts:
        """Return what this level really holds: its entries, or the members of a lazy stack."""
        return self._entries()

    def _rebuild(self, parts: Parts, device: torch.device | None) -> Self:
        """Return an unlocked container like this one that holds other parts."""
        return self._like(parts, self._batch_size, device, self._names)

    def _unwrapped(self) -> Any:
        """Return the container that stores the data: this one, unless it is a wrapper."""
        return self
