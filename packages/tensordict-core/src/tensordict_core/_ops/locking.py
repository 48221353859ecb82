"""Locks, and the ``with`` blocks that undo an operation.

A locked container holds the lock of each child. A child stays locked while any holder that is
still alive is locked. Holders are weak references, so a child never keeps its parent alive.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from types import TracebackType
from typing import Any, Self, TypeAlias

from torch import Tensor

from tensordict_core._errors import locked_error
from tensordict_core._node.kernels import Node
from tensordict_core._node.pending import PendingEntries

# Called with the container of the block, and with whether the block raised.
Undo: TypeAlias = Callable[[Any, bool], object]


class Locking(Node):
    """Fixes the set of keys, and runs what a ``with`` block has to undo."""

    # By the id of each. A reference that is dead counts for nothing.
    _holders: dict[int, weakref.ref[Any]] | None = None
    _holder_room = 8
    _undo: Undo | None = None
    _open_blocks: tuple[Undo | None, ...] = ()

    @property
    def is_locked(self) -> bool:
        """Whether entries can be neither added, replaced nor removed. It can be assigned."""
        return self._locked

    @is_locked.setter
    def is_locked(self, value: bool) -> None:
        if value:
            self._lock()
        else:
            self._unlock()

    def lock_(self) -> Self:
        """Lock this container and all below it, and return it. Values can still change in place.

        In a ``with`` statement, the lock lasts for the block.

        Examples:
            >>> import torch
            >>> from tensordict import TensorDict
            >>> td = TensorDict(speed=torch.zeros(2))
            >>> with td.lock_():
            ...     td.is_locked
            True
            >>> td.is_locked
            False
        """
        self._undo = None if self._locked else _unlock_again
        # A dense level that is locked holds its children already.
        if not (self._locked and self._data is not None and self._unwrapped() is self):
            self._lock()
        return self

    def unlock_(self) -> Self:
        """Unlock this container and all below it, and return it.

        A child that another locked container holds stays locked. In a ``with`` statement, the lock
        comes back after the block.

        Raises:
            RuntimeError: If a locked container holds this one.
        """
        undo = _lock_again if self._locked else None
        self._unlock()
        self._undo = undo
        return self

    def __enter__(self) -> Self:
        self._open_blocks = (*self._open_blocks, self._undo)
        self._undo = None
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        trace: TracebackType | None,
    ) -> None:
        undo = self._open_blocks[-1]
        self._open_blocks = self._open_blocks[:-1]
        if undo is not None:
            undo(self, kind is not None)

    def _on_exit(self, undo: Undo | None) -> Self:
        """Say what a ``with`` block over this result does at its end."""
        self._undo = undo
        return self

    def _check_unlocked(self) -> None:
        if self._locked:
            raise locked_error()

    def _locked_like(self, source: Node) -> Self:
        """Lock this new result if ``source`` is locked."""
        if source._locked:
            self._lock()
        return self

    def _lock(self, holder: weakref.ref[Any] | None = None) -> None:
        if holder is not None:
            holders = self._holders
            if not holders:
                self._holders = {id(holder()): holder}
            else:
                holders[id(holder())] = holder
                # Swept each time that it has doubled, which keeps locking linear.
                if len(holders) >= self._holder_room:
                    self._holders = {id(h): weakref.ref(h) for h in self._live_holders()}
                    self._holder_room = 2 * len(self._holders) + 8
        self._locked = True
        if self._remote:
            return
        me = weakref.ref(self)
        data: Any = self._data
        is_pending = type(data) is PendingEntries
        for value in data.made_for(self) if is_pending else (data or self._parts()).values():
            if type(value) is not Tensor and isinstance(value, Locking):
                value._lock(me)

    def _unlock(self) -> None:
        if self._is_held():
            raise RuntimeError(
                "Cannot unlock a tensordict that is part of a locked graph. Call unlock_() on the "
                "root that holds it."
            )
        self._release(None)

    def _is_held(self, apart_from: weakref.ref[Any] | None = None) -> bool:
        """Tell whether a locked container holds this one."""
        if not self._holders:
            return False
        other = None if apart_from is None else apart_from()
        return any(ref() is not None and ref() is not other for ref in self._holders.values())

    def _release(self, holder: weakref.ref[Any] | None) -> None:
        """Let go of one holder, and unlock if it was the last."""
        if self._holders:
            if holder is not None:
                self._holders.pop(id(holder()), None)
            # From the end, since a dictionary is slow to start where keys were taken out.
            while self._holders:
                mark, other = self._holders.popitem()
                if other() is not None:
                    self._holders[mark] = other
                    return
            self._holders = None
        self._locked = False
        self._packed = self._directory = None
        if self._remote:
            return
        me = weakref.ref(self)
        for value in (self._data or self._parts()).values():
            if type(value) is not Tensor and isinstance(value, Locking):
                value._release(me)

    def _live_holders(self) -> list[Any]:
        """Return the locked containers that hold this one."""
        holders = [reference() for reference in (self._holders or {}).values()]
        return [holder for holder in holders if holder is not None]


def _lock_again(node: Locking, failed: bool) -> None:
    node._lock()


def _unlock_again(node: Locking, failed: bool) -> None:
    node._unlock()
