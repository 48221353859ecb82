"""Switches that change how every module behaves for the length of a block.

A mode holds for the whole process, unless a thread has opened a block of its own. It is kept in
plain attributes and a thread-local, because the compiler can trace those.
"""

from __future__ import annotations

import enum
import functools
import inspect
import os
import threading
from collections.abc import Callable, Generator
from typing import Any, Generic, Self, TypeVar, cast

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

        @functools.wraps(func)
        def call(*args: Any, **kwargs: Any) -> Any:
            with self.clone():
                return func(*args, **kwargs)

        @functools.wraps(func)
        def iterate(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
            steps, sent = func(*args, **kwargs), None
            try:
                while True:
                    with self.clone():
                        item = steps.send(sent)
                    sent = yield item
            except StopIteration as stop:
                return stop.value
            finally:
                with self.clone():
                    steps.close()

        return cast(F, iterate if inspect.isgeneratorfunction(func) else call)


def _environment_flag(name: str, default: bool) -> bool:
    text = os.environ.get(name, "").lower()
    return text in ("1", "true", "yes", "on", "t", "y") if text else default


class InteractionType(enum.StrEnum):
    """How a probabilistic module turns its distribution into a value.

    ``RANDOM`` draws one, with gradients where the distribution allows. ``MODE``, ``MEDIAN`` and
    ``MEAN`` read that statistic. ``DETERMINISTIC`` reads ``deterministic_sample`` if there is
    one, and otherwise the mode of a finite distribution or the mean of any other.

    Examples:
        >>> from tensordict.nn import InteractionType
        >>> InteractionType("Random") is InteractionType.RANDOM
        True
    """

    MODE = "mode"
    MEDIAN = "median"
    MEAN = "mean"
    RANDOM = "random"
    DETERMINISTIC = "deterministic"

    @classmethod
    def from_str(cls, type_str: str) -> Self:
        """Return the member named ``type_str``, whatever its case.

        Raises:
            ValueError: If there is none.
        """
        return cls(type_str)

    @classmethod
    def _missing_(cls, value: object) -> Self | None:
        return cls.__members__.get(value.upper()) if isinstance(value, str) else None


_interaction: Mode[InteractionType | None] = Mode(None)
_aggregate = Mode(_environment_flag("COMPOSITE_LP_AGGREGATE", False))
dispatching = Mode(_environment_flag("DISPATCH_TDNN_MODULES", True))


def as_interaction_type(kind: InteractionType | str) -> InteractionType:
    """Return a member, given itself or its name."""
    return kind if isinstance(kind, InteractionType) else InteractionType(kind)


def interaction_type() -> InteractionType | None:
    """Return what :class:`set_interaction_type` has set, or ``None`` outside such a block."""
    return _interaction.get()


class set_interaction_type(ModeBlock[InteractionType | None]):
    """Overrides the interaction type of every probabilistic module, as a block or a decorator.

    Args:
        type: An :class:`InteractionType` or its name. ``None`` gives each module its own back.
        thread_local: Change it for this thread alone. Blocks nested in this one then do so too.

    Raises:
        ValueError: If no interaction type has that name.

    Examples:
        >>> from tensordict.nn import interaction_type, set_interaction_type
        >>> with set_interaction_type("random"):
        ...     print(interaction_type())
        random
    """

    def __init__(
        self,
        type: InteractionType | str | None = InteractionType.DETERMINISTIC,
        *,
        thread_local: bool = False,
    ) -> None:
        self.type = None if type is None else as_interaction_type(type)
        super().__init__(_interaction, self.type, thread_local)


def composite_lp_aggregate(nowarn: bool = False) -> bool:
    """Tell whether a composite distribution adds its log-probabilities up into one tensor.

    The answer is ``False`` until :class:`set_composite_lp_aggregate`, or the environment variable
    ``COMPOSITE_LP_AGGREGATE`` at import, says otherwise.

    Args:
        nowarn: Asks for no warning, as TorchRL does. There is none with either value.
    """
    return _aggregate.get()


class set_composite_lp_aggregate(ModeBlock[bool]):
    """Chooses between one log-probability per component and their sum, as a block or a decorator.

    The choice also names the keys that a probabilistic module writes, so make it before you build
    the module.

    Args:
        mode: ``True`` for the sum. Entropies follow the same choice.
        thread_local: Change it for this thread alone. Blocks nested in this one then do so too.
    """

    def __init__(self, mode: bool = True, *, thread_local: bool = False) -> None:
        super().__init__(_aggregate, mode, thread_local)

    def set(self) -> None:
        """Keep the value until :meth:`unset`, with no block."""
        self.__enter__()

    def unset(self) -> None:
        """Bring back the value from before :meth:`set`."""
        if self._replaced:
            self.__exit__()


class set_dispatch(ModeBlock[bool]):
    """Turns off, for this thread, the packing of plain arguments by :class:`dispatch`.

    Args:
        mode: With ``False``, a decorated function gets its arguments as they were given.
    """

    def __init__(self, mode: bool) -> None:
        super().__init__(dispatching, mode, thread_local=True)
