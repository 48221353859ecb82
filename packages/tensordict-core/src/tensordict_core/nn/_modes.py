"""The switches that change how every module samples, scores and takes its arguments."""

from __future__ import annotations

import enum
import os
from typing import Self

from tensordict_core.nn._switch import Mode, ModeBlock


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
