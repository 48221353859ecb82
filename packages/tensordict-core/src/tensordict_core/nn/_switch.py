"""A value that a ``with`` block or a decorator changes for a while.

It holds for the whole process, unless a thread has opened a block of its own. It is kept in plain
attributes and a thread-local, because the compiler can trace those.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any, Generic, TypeVar, cast

from tensordict_core._torch_private import context_decorator

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])


class _ThreadValue(threading.local):
    def __init__(self) -> None:
        # One item while the thread has a value of its own, which may be ``None``.
        self.held: tuple[Any, ...] = ()


class Mode(Generic[T]):
    """The current value of one switch."""

    def __init__(self, value: T) -> None:
        self.shared = value
        self.thread = _ThreadValue()

    def get(self) -> T:
        held: tuple[T, ...] = self.thread.held
        return held[0] if held else self.shared


class ModeBlock(Generic[T]):
    """Gives a mode a value inside a ``with`` block or a decorated function."""

    def __init__(self, switch: Mode[T], mode: T, thread_local: bool) -> None:
        self.mode = mode
        self.thread_local = thread_local
        self._switch = switch
        self._replaced: list[tuple[bool, Any]] = []

    def __enter__(self) -> None:
        switch = self._switch
        if self.thread_local or switch.thread.held:
            self._replaced.append((True, switch.thread.held))
            switch.thread.held = (self.mode,)
        else:
            self._replaced.append((False, switch.shared))
            switch.shared = self.mode

    def __exit__(self, *exception: object) -> None:
        in_thread, previous = self._replaced.pop()
        if in_thread:
            self._switch.thread.held = previous
        else:
            self._switch.shared = previous

    def clone(self) -> ModeBlock[T]:
        """Return a block with the same value that has not been entered."""
        return ModeBlock(self._switch, self.mode, self.thread_local)

    def __call__(self, func: F) -> F:
        """Return ``func`` with each call, or each step of a generator, inside such a block."""
        return cast(F, context_decorator(self.clone, func))
