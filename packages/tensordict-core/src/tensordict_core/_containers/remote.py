"""The base of a backend whose entries lie in a file or on a server."""

from __future__ import annotations

import weakref
from typing import Any

from tensordict_core._base import TensorDictBase


class _Lock:
    """The lock of one handle. Those below keep it, but do not keep the handle."""

    def __init__(self) -> None:
        self.is_set = False
        self.below: weakref.WeakValueDictionary[int, Remote] = weakref.WeakValueDictionary()


class Remote(TensorDictBase):
    """A handle on one level. Reads are copies, and the handle is locked while one above it is."""

    _remote = True
    _checks_leaf_membership = True
    _renames_keys = False

    def _start_below(self, parent: Remote | None) -> None:
        """Make this a handle on a level of ``parent``, or on a root."""
        self._locks: tuple[_Lock, ...] = (*(() if parent is None else parent._locks), _Lock())
        if parent is not None:
            parent._locks[-1].below[id(self)] = self

    @property
    def _locked(self) -> bool:
        return any(lock.is_set for lock in self._locks)

    @_locked.setter
    def _locked(self, value: bool) -> None:
        self._locks[-1].is_set = value
        for handle in [] if value else list(self._locks[-1].below.values()):
            handle._release(None)

    def _is_held(self, apart_from: weakref.ref[Any] | None = None) -> bool:
        return any(lock.is_set for lock in self._locks[:-1]) or super()._is_held(apart_from)
