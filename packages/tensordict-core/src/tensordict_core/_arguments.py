"""Reads the arguments that many operations take in several spellings."""

from __future__ import annotations

import enum
import operator
from collections.abc import Sequence
from typing import Any, Final, TypeAlias, cast

import torch
from torch import Size

from tensordict_core._errors import MixedKindsError
from tensordict_core._move import Names, names_or_none

DeviceLike: TypeAlias = torch.device | str | int
SizeLike: TypeAlias = Sequence[int] | int


class NoDefault(enum.Enum):
    """Marks an argument that was left out, where ``None`` has a meaning of its own."""

    NO_DEFAULT = 0

    def __repr__(self) -> str:
        return "NO_DEFAULT"

    def __bool__(self) -> bool:
        return False


NO_DEFAULT: Final = NoDefault.NO_DEFAULT
NO_BATCH: Final = Size()
_CPU: Final = torch.device("cpu")


def as_size(size: Any) -> Size:
    """Return a batch size, given as ``None``, one integer or a sequence of them.

    Raises:
        ValueError: If it is none of these.
    """
    if type(size) is Size:
        return size
    if size is None:
        return NO_BATCH
    try:
        if type(size) is list:
            return Size(size)
        if isinstance(size, (int, torch.SymInt)):
            return Size([cast(int, size)])
        if isinstance(size, (list, tuple)) or getattr(size, "ndim", None) != 0:
            return Size(size)
        return Size([operator.index(size)])
    except TypeError:
        raise MixedKindsError(
            f"batch_size must be an integer or a sequence of integers, got {size!r}"
        ) from None


def check_tensor(value: object, name: str) -> None:
    """Raise ``TypeError`` unless the argument called ``name`` is a tensor."""
    if not isinstance(value, torch.Tensor):
        raise TypeError(f"The {name} must be a tensor, not {type(value).__name__}.")


def as_dims(given: tuple[Any, ...]) -> list[int]:
    """Return the integers of a call that takes either ``f(2, 3)`` or ``f((2, 3))``."""
    if len(given) == 1 and type(given[0]) is not int:
        return list(as_size(given[0]))
    return list(given)


def as_device(device: DeviceLike | None) -> torch.device | None:
    """Return a device as the tensors on it report it, so that the two compare equal.

    The CPU keeps an index, which programs give it to try their moves between devices.
    """
    if device is None:
        return None
    if type(device) is str and device == "cpu":
        return _CPU
    found = device if isinstance(device, torch.device) else torch.device(device)
    kind = found.type
    if kind == "meta":
        return found if found.index is None else torch.device(kind)
    if kind == "cpu" or found.index is not None or not torch.accelerator.is_available():
        return found
    if kind != getattr(torch.accelerator.current_accelerator(), "type", None):
        return found
    return torch.device(kind, torch.accelerator.current_device_index())


def as_names(names: Sequence[str | None] | None, ndim: int) -> Names | None:
    """Return the checked names of ``ndim`` dimensions.

    Raises:
        ValueError: If their number is wrong, or a name comes twice.
    """
    if names is None:
        return None
    if len(names) == ndim == len(set(names)) and None not in names:
        return tuple(names) if ndim else None
    given = [name for name in names if name is not None]
    if len(set(given)) != len(given):
        raise ValueError(f"Some dimension names are non-unique: {list(names)}.")
    if given and len(names) != ndim:
        raise ValueError(
            f"the length of the dimension names must equate batch_dims={ndim}, got {names}"
        )
    return names_or_none(tuple(names))
