"""Compares, copies and nests the Python objects that a column holds."""

from __future__ import annotations

import copy
import datetime
import decimal
import functools
from collections.abc import Callable, Sequence
from typing import Any, SupportsIndex

import numpy as np
from torch import Size, Tensor
from torch.compiler import is_dynamo_compiling

from tensordict_core._base import TensorCollection
from tensordict_core._registry import containers

IMMUTABLE = frozenset([str, bytes, int, float, bool, complex, type(None)])
# Two of these can be equal and still differ: in the sign of a zero, a time zone or their digits.
_EQUAL_YET_DISTINCT = (float, complex, datetime.datetime, datetime.time, decimal.Decimal)


def _unlinking(method: Callable[..., Any]) -> Any:
    """Return ``method`` of a list that no longer lines up with the rows after it."""

    @functools.wraps(method)
    def call(self: LinkedList, *args: Any, **kwargs: Any) -> Any:
        self._container = None
        return method(self, *args, **kwargs)

    return call


class LinkedList(list[Any]):
    """The rows of a container as a list. Assigning an item also writes it into the container.

    Any other change to the list ends that link.

    Args:
        rows: The items.
        td: The container.
    """

    def __init__(self, rows: Any = (), td: Any = None) -> None:
        super().__init__(rows)
        self._container = td

    def __getitem__(self, index: SupportsIndex | slice) -> Any:
        item = super().__getitem__(index)
        owner = self._container
        if type(item) is list and type(index) is int and owner is not None and owner.ndim > 1:
            item = LinkedList(item, owner[index])
            super().__setitem__(index, item)
        return item

    def __setitem__(self, index: Any, value: Any) -> None:
        if self._container is not None:
            self._container[index] = value
        super().__setitem__(index, value)

    def tolist(self) -> list[Any]:
        """Return the items as plain lists, which write into nothing."""
        return [
            item.tolist() if isinstance(item, LinkedList) else item for item in list.__iter__(self)
        ]

    append = _unlinking(list.append)
    extend = _unlinking(list.extend)
    insert = _unlinking(list.insert)
    pop = _unlinking(list.pop)
    remove = _unlinking(list.remove)
    clear = _unlinking(list.clear)
    sort = _unlinking(list.sort)
    reverse = _unlinking(list.reverse)
    __delitem__ = _unlinking(list.__delitem__)
    __iadd__ = _unlinking(list.__iadd__)
    __imul__ = _unlinking(list.__imul__)

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)


def nest_rows(rows: list[Any], size: Sequence[int]) -> Any:
    """Return a flat, row-major list as nested lists of the given shape."""
    if not size:
        return rows[0]
    if len(size) == 1:
        return list(rows)
    step = Size(size[1:]).numel()
    return [nest_rows(rows[at * step : (at + 1) * step], size[1:]) for at in range(size[0])]


def same_object(first: Any, second: Any, exact: bool = False) -> bool:
    """Tell whether two objects are equal, also where ``==`` gives an array.

    With ``exact``, one must be able to stand for the other, which ``1`` cannot for ``True``.
    """
    if first is second:
        return True
    if exact and type(first) is not type(second):
        return False
    if exact and isinstance(first, _EQUAL_YET_DISTINCT):
        return repr(first) == repr(second)
    if isinstance(first, (np.ndarray, Tensor)) or isinstance(second, (np.ndarray, Tensor)):
        alike = type(first) is type(second) and first.shape == second.shape
        return (
            alike and (not exact or first.dtype == second.dtype) and bool((first == second).all())
        )
    if type(first) is type(second) and isinstance(first, (list, tuple)):
        return len(first) == len(second) and all(
            same_object(a, b, exact) for a, b in zip(first, second, strict=True)
        )
    if isinstance(first, dict) and isinstance(second, dict):
        return first.keys() == second.keys() and all(
            same_object(first[k], second[k], exact) for k in first
        )
    try:
        return bool(first == second)
    except (RuntimeError, ValueError):
        return False


class _NoConstant:
    """Goes before the cells that are made in a graph, and is no row.

    The compiler reads a new list up to the first item that is no constant, and compiles again
    whenever an item that it has read differs.
    """


NO_CONSTANT = _NoConstant()


def deep_copies(rows: list[Any]) -> list[Any]:
    """Return a deep copy of each object, in a new list."""
    if not is_dynamo_compiling() and IMMUTABLE.issuperset(map(type, rows)):
        return list(rows)
    return [row if type(row) in IMMUTABLE else _own_copy(row) for row in rows]


def _own_copy(value: Any) -> Any:
    # deepcopy() refuses a tensor that is part of a graph.
    return value.clone() if isinstance(value, (Tensor, TensorCollection)) else copy.deepcopy(value)


containers.linked_list = LinkedList
