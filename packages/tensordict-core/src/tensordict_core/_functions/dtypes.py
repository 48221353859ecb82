"""Tests of a leaf's dtype, usable both as ``test(value)`` and as ``test(key, value)``."""

from __future__ import annotations

import torch


def _dtype_of_last(args: tuple[object, ...]) -> torch.dtype | None:
    if not args:
        raise TypeError("Expected a value, or a key and a value, but got no argument.")
    dtype = getattr(args[-1], "dtype", None)
    return dtype if isinstance(dtype, torch.dtype) else None


def is_bool(*args: object) -> bool:
    """Tell whether a value is a tensor of booleans.

    Args:
        *args: The value, or a key and then the value.
    """
    return _dtype_of_last(args) == torch.bool


def is_floating(*args: object) -> bool:
    """Tell whether a value is a tensor of real floating-point numbers.

    Args:
        *args: The value, or a key and then the value.

    Examples:
        >>> import torch
        >>> from tensordict import is_floating
        >>> is_floating(torch.zeros(2)), is_floating("steps", torch.arange(2))
        (True, False)
    """
    dtype = _dtype_of_last(args)
    return dtype is not None and dtype.is_floating_point


def is_inexact(*args: object) -> bool:
    """Tell whether a value is a tensor of floating-point numbers, real or complex.

    Args:
        *args: The value, or a key and then the value.
    """
    dtype = _dtype_of_last(args)
    return dtype is not None and (dtype.is_floating_point or dtype.is_complex)


def is_integer(*args: object) -> bool:
    """Tell whether a value is a tensor of integers. Booleans do not count.

    Args:
        *args: The value, or a key and then the value.
    """
    return _dtype_of_last(args) not in (None, torch.bool) and not is_inexact(*args)
