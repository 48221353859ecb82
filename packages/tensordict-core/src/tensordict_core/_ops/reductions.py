"""Sums, extremes, norms and their like: per leaf, or over all leaves together."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Self, cast

import torch
from torch import Tensor

from tensordict_core._arguments import NO_BATCH
from tensordict_core._errors import MixedKindsError
from tensordict_core._move import batch_dim
from tensordict_core._ops.writes import Writes
from tensordict_core._reduce import walks
from tensordict_core._reduce.factories import extreme, limit, running_extreme, spread, total, truth
from tensordict_core._reduce.norms import norms
from tensordict_core._reduce.run import (
    Dims,
    KeyTransform,
    Reduction,
    given_dims,
    one_dim_at_a_time,
    run,
)


class Reductions(Writes):
    """Reductions. ``dim`` counts batch dimensions, and their names follow.

    Examples:
        >>> import torch
        >>> from tensordict import TensorDict
        >>> td = TensorDict({"x": torch.ones(2, 3), "y": torch.ones(2)}, batch_size=[2])
        >>> td.sum()["x"], td.sum(0)["x"], td.sum("feature")["x"]
        (tensor(6.), tensor([2., 2., 2.]), tensor([3., 3.]))
        >>> td.sum(reduce=True)
        tensor(8.)
    """

    sum = total("sum", "sum")
    nansum = total("nansum", "sum without the NaNs")
    mean = total("mean", "mean")
    nanmean = total("nanmean", "mean without the NaNs")
    prod = total("prod", "product")
    std = spread("std", "standard deviation")
    var = spread("var", "variance")
    amax = limit("amax", "largest value")
    amin = limit("amin", "smallest value")
    max = extreme("max", "largest value")
    min = extreme("min", "smallest value")
    cummax = running_extreme("cummax", "running maximum")
    cummin = running_extreme("cummin", "running minimum")
    all = truth("all", decisive=False)
    any = truth("any", decisive=True)

    def quantile(
        self,
        q: float | Tensor,
        dim: Dims = None,
        keepdim: bool = False,
        *,
        interpolation: str = "linear",
        reduce: bool | None = None,
        key_transform: KeyTransform = None,
    ) -> Any:
        """Return a quantile of each tensor, as :func:`torch.quantile` computes it.

        Args:
            q: A number from 0 to 1. A tensor of several gives the result a new first dimension.
            dim: As in :meth:`sum`.
            keepdim: As in :meth:`sum`.
            interpolation: How to choose between two elements, as in :func:`torch.quantile`.
            reduce: As in :meth:`sum`.
            key_transform: As in :meth:`sum`.

        Raises:
            IndexError: If ``dim`` is not a batch dimension.
        """

        def of_leaf(leaf: Tensor, at: int, keep: bool) -> Tensor:
            levels = q.to(leaf) if isinstance(q, Tensor) and leaf.is_floating_point() else q
            return torch.quantile(leaf, levels, at, keep, interpolation=interpolation)

        lead = q.shape if isinstance(q, Tensor) else NO_BATCH
        reduction = Reduction("quantile", one_dim_at_a_time(of_leaf), lead)
        return run(self, reduction, dim, keepdim, reduce, key_transform)

    def norm(
        self,
        *,
        out: Self | None = None,
        dtype: torch.dtype | None = None,
        key_transform: KeyTransform = None,
    ) -> Self:
        """Return the Euclidean norm of each tensor, over all of its elements.

        Args:
            out: Takes the norms, in place where it has their keys, and is returned.
            dtype: The dtype in which to compute, and of the result.
            key_transform: As in :meth:`sum`.

        Raises:
            RuntimeError: If a leaf holds integers or booleans, and no ``dtype`` is given.

        Examples:
            >>> import torch
            >>> from tensordict import TensorDict
            >>> grads = TensorDict({"weight": torch.tensor([3.0, 4.0])})
            >>> grads.norm(key_transform=lambda key: f"{key}_norm").to_dict()
            {'weight_norm': tensor(5.)}
        """
        result = norms(self, dtype)
        if key_transform is not None:
            result = walks.with_keys(result, key_transform)
        return cast(Self, result._into(out))

    def logsumexp(
        self,
        dim: int | Sequence[int] | None = None,
        keepdim: bool = False,
        *,
        out: Self | None = None,
    ) -> Self:
        """Return :func:`torch.logsumexp` of each tensor. Feature dimensions are never reduced.

        Args:
            dim: One batch dimension or several. By default all of them.
            keepdim: Leave the reduced dimensions in place, with size 1.
            out: Takes the result, in place where it has its keys, and is returned.

        Raises:
            ValueError: If ``dim`` is not a batch dimension, or there is none.
        """
        dims = given_dims(dim) or tuple(range(len(self._batch_size))) or (0,)
        result = run(self, _LOGSUMEXP, dims, keepdim, False)
        return cast(Self, result._into(out))

    def softmax(self, dim: int, dtype: torch.dtype | None = None) -> Self:
        """Return :func:`torch.softmax` of each tensor along a batch dimension.

        Args:
            dim: The dimension along which the results add up to 1.
            dtype: The dtype in which to compute, and of the result.

        Raises:
            IndexError: If ``dim`` is not a batch dimension.
        """
        if not hasattr(dim, "__index__"):
            raise MixedKindsError(f"Expected dim of type int, got {dim!r}.")
        dim = batch_dim(dim, len(self._batch_size))
        result = walks.along(self, dim, lambda leaf, at: leaf.softmax(at, dtype), "softmax")
        return cast(Self, result)


_LOGSUMEXP = Reduction("logsumexp", lambda leaf, dims, keep: leaf.logsumexp(dims or (), keep))
