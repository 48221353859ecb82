"""Switches that once chose between an old and a new behaviour. Only the new one exists here."""

from __future__ import annotations

from contextlib import ContextDecorator
from typing import Self


class _FixedMode(ContextDecorator):
    _only: bool
    _instead: str

    def __init__(self, mode: bool) -> None:
        _insist(type(self).__name__, mode, self._only, self._instead)

    def set(self) -> None:
        """Keep the mode for the rest of the program, which it is already."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        """Leave the mode as it is: there is no other to go back to."""


class set_lazy_legacy(_FixedMode):
    """Confirm that shape operations run at once. Usable with ``with`` and as a decorator.

    Raises:
        NotImplementedError: If ``mode`` is ``True``.
    """

    _only = False
    _instead = "Use a shape operation in a `with` block to write entries back."


class set_list_to_stack(_FixedMode):
    """Confirm that a list is stored as one item per row. Usable with ``with`` and as a decorator.

    Raises:
        NotImplementedError: If ``mode`` is ``False``.
    """

    _only = True
    _instead = "Use set_non_tensor() to store a list as one value."


class set_capture_non_tensor_stack(_FixedMode):
    """Confirm that equal objects stack into one per row. Usable with ``with`` and as a decorator.

    Raises:
        NotImplementedError: If ``mode`` is ``True``.
    """

    _only = False
    _instead = "Read NonTensorStack.data for the value that all rows share."


def set_get_defaults_to_none(set_to_none: bool = True) -> None:
    """Confirm that ``get`` gives ``None`` for a missing key.

    Raises:
        NotImplementedError: If ``set_to_none`` is ``False``.
    """
    _insist("set_get_defaults_to_none", set_to_none, True, "Use td[key] to get a KeyError.")


def get_defaults_to_none() -> bool:
    """Tell whether ``get`` gives ``None`` for a missing key. It always does."""
    return True


def lazy_legacy(allow_none: bool = False) -> bool:
    """Tell whether shape operations are deferred. They never are.

    ``allow_none`` permits ``None`` as the answer for a mode that is unset; this one is always set.
    """
    return set_lazy_legacy._only


def list_to_stack(allow_none: bool = False) -> bool:
    """Tell whether a list is stored as one item per row. It always is.

    ``allow_none`` permits ``None`` as the answer for a mode that is unset; this one is always set.
    """
    return set_list_to_stack._only


def capture_non_tensor_stack(allow_none: bool = False) -> bool:
    """Tell whether equal objects stack into a single value. They never do.

    ``allow_none`` permits ``None`` as the answer for a mode that is unset; this one is always set.
    """
    return set_capture_non_tensor_stack._only


def _insist(name: str, mode: bool, only: bool, instead: str) -> None:
    if bool(mode) != only:
        raise NotImplementedError(f"{name}({mode}) asks for an old mode that is gone. {instead}")
