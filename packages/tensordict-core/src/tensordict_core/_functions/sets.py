"""Treats the rows of a tensordict as a set, with one of its tensors as their identity."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from tensordict_core._base import TensorCollection
from tensordict_core._move import batch_dim
from tensordict_keys import NestedKey, key_path


def isin(
    input: TensorCollection, reference: TensorCollection, key: NestedKey, dim: int = 0
) -> Tensor:
    """Tell for each row of ``input`` whether some row of ``reference`` has the same ``key``.

    Args:
        input: The rows to look for.
        reference: The rows to look among.
        key: The tensor whose slices are compared.
        dim: The batch dimension along which the rows lie.

    Raises:
        KeyError: If either has no tensor under ``key``.
        ValueError: If their numbers of batch dimensions differ, or ``dim`` is none of them.

    Examples:
        >>> import torch
        >>> from tensordict import TensorDict
        >>> from tensordict.utils import isin
        >>> rows = TensorDict(id=torch.tensor([4, 7, 9]), batch_size=[3])
        >>> isin(rows, rows[1:], "id")
        tensor([False,  True,  True])
    """
    wanted, known = _identity(input, key), _identity(reference, key)
    if input.ndim != reference.ndim:
        raise ValueError(
            "The number of dimensions in the batch size of the input and reference must be the "
            f"same, got {input.ndim} and {reference.ndim}."
        )
    dim = batch_dim(dim, input.ndim, f"The specified dimension '{dim}' is invalid")
    groups = unique_slices(torch.cat([wanted, known], dim), dim)[1]
    return torch.isin(groups[: wanted.shape[dim]], groups[wanted.shape[dim] :])


def remove_duplicates(
    input: TensorCollection, key: NestedKey, dim: int = 0, *, return_indices: bool = False
) -> Any:
    """Return a copy of the first row for each value of ``key``, in the order of those values.

    Args:
        input: The rows.
        key: The tensor whose slices are compared.
        dim: The batch dimension along which the rows lie.
        return_indices: Also return, for each row of ``input``, the row that stands for it.

    Raises:
        KeyError: If there is no tensor under ``key``.
        ValueError: If ``dim`` is not a batch dimension.

    Examples:
        >>> import torch
        >>> from tensordict import TensorDict
        >>> from tensordict.utils import remove_duplicates
        >>> rows = TensorDict(id=torch.tensor([7, 4, 7]), x=torch.arange(3), batch_size=[3])
        >>> remove_duplicates(rows, "id")["x"]
        tensor([1, 0])
    """
    identity = _identity(input, key)
    dim = batch_dim(dim, input.ndim, f"The specified dimension '{dim}' is invalid")
    distinct, groups = unique_slices(identity, dim)
    rows = torch.arange(groups.numel(), device=groups.device)
    firsts = rows.new_zeros(distinct.shape[dim])
    firsts.scatter_reduce_(0, groups, rows, "amin", include_self=False)
    unique = input[(*[slice(None)] * dim, firsts)]._snapshot()
    return (unique, groups) if return_indices else unique


def _identity(td: TensorCollection, key: NestedKey) -> Tensor:
    leaf = td._lookup(key_path(key))
    if not isinstance(leaf, Tensor):
        fault = "does not exist" if leaf is None else "does not point to a tensor"
        raise KeyError(f"The key {key!r} {fault}: it is not found, or not a tensor.")
    return leaf.detach()


def unique_slices(leaf: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """Return the sorted distinct slices, and the rank of each slice. NaN equals nothing."""
    if leaf.ndim > 1 and leaf.is_floating_point():
        # Along a dimension, one NaN upsets torch's order of all slices. So ranks are sorted.
        numbers, ranks = leaf.unique(return_inverse=True)
        distinct, groups = unique_slices(ranks, dim)
        return numbers[distinct], groups
    distinct, groups = leaf.unique(return_inverse=True, dim=dim if leaf.ndim > 1 else None)
    return distinct, groups
