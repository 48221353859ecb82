"""One factory for each family of reductions that differ only in the torch function they call."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor

from tensordict_core._move import batch_dim
from tensordict_core._node.kernels import Node
from tensordict_core._reduce import signatures, walks
from tensordict_core._reduce.run import (
    Dims,
    KeyTransform,
    Reduction,
    batch_dims,
    both_results,
    concatenated,
    given_dims,
    one_dim_at_a_time,
    run,
)

_DIM = """dim: One batch dimension or several. ``"feature"`` stands for the feature dimensions
        of each leaf, and keeps the batch size. By default every element takes part, and the
        result has no batch dimensions.
    keepdim: Leave the reduced dimensions in place, with size 1."""
_REDUCE = """reduce: Join all leaves first, along ``dim`` if it is given, and return one result
        instead of a tensordict."""
_KEY_TRANSFORM = "key_transform: Gives the key of the result for each key, at every level."
_DTYPE = "dtype: The dtype in which to compute, and of the result."
_CORRECTION = "correction: What is taken from the number of elements in the divisor."
_INDICES = "return_indices: Along a dimension, return the named tuple ``(values, indices)``."
_RAISES = """Raises:
    IndexError: If ``dim`` is not a batch dimension.
    ValueError: If ``reduce`` is set and there is no tensor."""


def total(name: str, what: str) -> signatures.Total:
    """Return ``sum``, ``mean`` or one of their like, which take a dtype."""
    fn = getattr(torch, name)

    def method(
        self: Node,
        dim: Dims = None,
        keepdim: bool = False,
        *,
        dtype: torch.dtype | None = None,
        reduce: bool | None = None,
        key_transform: KeyTransform = None,
    ) -> Any:
        def kernel(leaf: Tensor, dims: Any, keep: bool) -> Any:
            return fn(leaf, dtype=dtype) if dims is None else fn(leaf, dims, keep, dtype=dtype)

        reduction = Reduction(name, one_dim_at_a_time(kernel) if name == "prod" else kernel)
        return run(self, reduction, dim, keepdim, reduce, key_transform)

    arguments = (_DIM, _DTYPE, _REDUCE, _KEY_TRANSFORM)
    return cast(signatures.Total, _documented(method, name, what, arguments))


def spread(name: str, what: str) -> signatures.Spread:
    """Return ``std`` or ``var``."""
    fn = getattr(torch, name)

    def method(
        self: Node,
        dim: Dims = None,
        keepdim: bool = False,
        *,
        correction: float = 1,
        reduce: bool | None = None,
        key_transform: KeyTransform = None,
    ) -> Any:
        def kernel(leaf: Tensor, dims: Any, keep: bool) -> Any:
            return fn(leaf, dims, correction=correction, keepdim=keep)

        return run(self, Reduction(name, kernel), dim, keepdim, reduce, key_transform)

    arguments = (_DIM, _CORRECTION, _REDUCE, _KEY_TRANSFORM)
    return cast(signatures.Spread, _documented(method, name, what, arguments))


def limit(name: str, what: str) -> signatures.Limit:
    """Return ``amax`` or ``amin``."""
    reduction = _limit_reduction(name)

    def method(
        self: Node, dim: Dims = None, keepdim: bool = False, *, reduce: bool | None = None
    ) -> Any:
        return run(self, reduction, dim, keepdim, reduce)

    return cast(signatures.Limit, _documented(method, name, what, (_DIM, _REDUCE)))


def extreme(name: str, what: str) -> signatures.Extreme:
    """Return ``max`` or ``min``, which also say where the value is."""
    fn, pair = getattr(torch, name), getattr(torch.return_types, name)
    values_only = _limit_reduction(f"a{name}")._replace(name=name)

    def kernel(leaf: Tensor, dims: Any, keep: bool) -> Any:
        return fn(leaf, dims[0], keep)

    def method(
        self: Node,
        dim: Dims = None,
        keepdim: bool = False,
        *,
        reduce: bool | None = None,
        return_indices: bool = True,
    ) -> Any:
        count = 1 if isinstance(dim, str) else len(given_dims(dim))
        if count == 0 or (count > 1 and not return_indices):
            return run(self, values_only, dim, keepdim, reduce)
        if count > 1:
            raise TypeError(
                f"{name} has indices along one dimension only, got {dim=}. Use a{name}."
            )
        if not return_indices:
            first = Reduction(name, lambda leaf, dims, keep: kernel(leaf, dims, keep)[0])
            return run(self, first, dim, keepdim, reduce)
        if reduce:
            return run(self, Reduction(name, kernel), dim, keepdim, True)

        def walk(node: Node, one: Any) -> Any:
            return run(node, Reduction(name, one), dim, keepdim, False)

        return pair(both_results(self, kernel, walk))

    return cast(signatures.Extreme, _documented(method, name, what, (_DIM, _REDUCE, _INDICES)))


def running_extreme(name: str, what: str) -> signatures.RunningExtreme:
    """Return ``cummax`` or ``cummin``."""
    fn, pair = getattr(torch, name), getattr(torch.return_types, name)

    def method(
        self: Node, dim: int, *, reduce: bool | None = None, return_indices: bool = True
    ) -> Any:
        if reduce:
            both = fn(concatenated(self, name, dim), dim)
            return both if return_indices else both[0]
        dim = batch_dim(dim, len(self._batch_size))
        if not return_indices:
            return walks.along(self, dim, lambda leaf, at: fn(leaf, at)[0], name)
        return pair(both_results(self, fn, lambda node, one: walks.along(node, dim, one, name)))

    arguments = ("dim: The batch dimension to run along.", _REDUCE, _INDICES)
    return cast(signatures.RunningExtreme, _documented(method, name, what, arguments))


def truth(name: str, decisive: bool) -> signatures.Truth:
    """Return ``all`` or ``any``. One leaf that gives ``decisive`` settles the answer."""
    fn = getattr(Tensor, name)
    reduction = Reduction(name, fn)

    def method(self: Node, dim: int | Sequence[int] | None = None) -> Any:
        if dim is not None and (dims := batch_dims(self, given_dims(dim))):
            return run(self, reduction, dims, False, False)
        return decisive if walks.some_leaf_gives(self, fn, decisive) else not decisive

    method.__name__ = method.__qualname__ = name
    method.__doc__ = f"""Tell whether {name} of the elements of the tensors are non-zero.

Args:
    dim: Batch dimensions to reduce, which gives a tensordict of the answers instead of a bool.

Raises:
    RuntimeError: If ``dim`` is not a batch dimension.
"""
    return cast(signatures.Truth, method)


def _limit_reduction(name: str) -> Reduction:
    fn = getattr(torch, name)
    return Reduction(name, lambda leaf, dims, keep: fn(leaf, dims or (), keep))


def _documented(method: Any, name: str, what: str, arguments: Sequence[str]) -> object:
    method.__name__ = method.__qualname__ = name
    listed = "\n    ".join(arguments)
    method.__doc__ = (
        f"Return the {what} of each tensor, as :func:`torch.{name}` computes it.\n\n"
        f"Args:\n    {listed}\n\n{_RAISES}\n"
    )
    return method
