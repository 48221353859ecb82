"""Sorts rows into groups."""

from __future__ import annotations

from typing import Any, TypeVar

import torch
from torch import Tensor

from tensordict_core._base import TensorCollection
from tensordict_core._functions.sets import unique_slices
from tensordict_core._node.kernels import check_container, is_branch
from tensordict_keys import NestedKey, key_path

T = TypeVar("T", bound=TensorCollection)


def group_by(tensordict: T, key: NestedKey) -> tuple[Tensor | list[Any], tuple[T, ...]]:
    """Return the sorted distinct values of an entry, and for each the rows that hold it.

    Rows count along the first dimension, and keep their order. As NaN equals nothing, each row
    with one is a group of its own. The groups are views of one copy.

    Args:
        tensordict: The rows.
        key: A tensor, or objects that can be hashed and sorted. Several values in a row are
            compared together; objects then come as tuples.

    Raises:
        KeyError: If the key is missing.
        TypeError: If the entry is a nested level, or holds other objects.
        ValueError: If there is no batch dimension.

    Examples:
        >>> from tensordict import TensorDict, group_by
        >>> td = TensorDict(task=["lift", "push", "lift"], score=[1, 2, 3], batch_size=[3])
        >>> tasks, groups = group_by(td, "task")
        >>> tasks, [group["score"].tolist() for group in groups]
        (['lift', 'push'], [[1, 3], [2]])
    """
    check_container(tensordict, "tensordict")
    if not tensordict._batch_size:
        raise ValueError("group_by needs a batch dimension, along which it takes the rows.")
    entry = tensordict._require(key_path(key))
    rows = tensordict._batch_size[:1]
    if is_branch(entry) or (isinstance(entry, Tensor) and entry.shape[:1] != rows):
        raise TypeError(f"Cannot group by {key!r}, which is no leaf with a value for each row.")
    if isinstance(entry, Tensor):
        values, groups = unique_slices(entry, 0)
    else:
        values, groups = _distinct_objects(entry.tolist(), entry.ndim, key)
    if not len(groups):
        return values, ()
    ordered = tensordict._along(0, groups.argsort(stable=True))
    return values, ordered.split(groups.bincount().tolist())


def _distinct_objects(rows: list[Any], ndim: int, key: NestedKey) -> tuple[Any, Tensor]:
    rows = [_as_tuples(row, ndim - 1) for row in rows]
    try:
        places = {value: at for at, value in enumerate(sorted(set(rows)))}
    except TypeError as error:
        raise TypeError(f"To group by {key!r}, its objects must hash and sort: {error}") from None
    return list(places), torch.tensor([places[row] for row in rows], dtype=torch.long, device="cpu")


def _as_tuples(row: Any, depth: int) -> Any:
    return tuple([_as_tuples(item, depth - 1) for item in row]) if depth else row
