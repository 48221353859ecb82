"""Reads the arguments of a reduction, and picks the walk that they ask for."""

from __future__ import annotations

import operator
import warnings
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

import torch
from torch import Size, Tensor

from tensordict_core._arguments import NO_BATCH, NoDefault
from tensordict_core._errors import blame_path
from tensordict_core._move import DimensionError, batch_dim
from tensordict_core._node.kernels import Node
from tensordict_core._node.reading import flat_values, keyed_tensors
from tensordict_core._reduce import walks
from tensordict_core._registry import containers
from tensordict_core._unbatched import UnbatchedTensor
from tensordict_keys import NestedKey

Dims: TypeAlias = int | Sequence[int] | Literal["feature"] | NoDefault | None
KeyTransform: TypeAlias = Callable[[str], NestedKey] | None
# Takes a tensor, the dimensions to reduce or ``None`` for all of them, and ``keepdim``.
Kernel: TypeAlias = Callable[[Tensor, tuple[int, ...] | None, bool], Any]


class Reduction(NamedTuple):
    """What is computed from each tensor, and the dimensions that this adds in front."""

    name: str
    kernel: Kernel
    lead: Size = NO_BATCH


def run(
    node: Node,
    reduction: Reduction,
    dim: Dims,
    keepdim: bool,
    reduce: bool | None,
    key_transform: KeyTransform = None,
) -> Any:
    """Return the reduced tree, or with ``reduce`` the one result of all leaves together."""
    if node._is_objects and type(node) is containers.object_column:
        raise TypeError(f"Cannot take the {reduction.name} of a column of Python objects.")
    if isinstance(dim, str):
        _check_feature(dim, keepdim)
        if reduce:
            return _features_together(node, reduction)
        result = _features(node, reduction)
    elif reduce:
        return _together(node, reduction, given_dims(dim), keepdim)
    elif dims := batch_dims(node, given_dims(dim)):
        result = _batch(node, reduction, dims, keepdim)
    elif keepdim:
        result = _elements_keeping_dims(node, reduction)
    else:
        result = walks.over_elements(node, lambda leaf: reduction.kernel(leaf, None, False))
    return result if key_transform is None else walks.with_keys(result, key_transform)


def given_dims(dim: Any) -> tuple[int, ...]:
    """Return the dimensions that ``dim`` names. None at all stands for every element."""
    if dim is None or isinstance(dim, NoDefault):
        return ()
    dims = dim if isinstance(dim, (tuple, list)) else (dim,)
    try:
        return tuple([one if type(one) is int else operator.index(one) for one in dims])
    except TypeError:
        raise TypeError(f"dim must be an integer or a sequence of them, got {dim!r}") from None


def batch_dims(node: Node, dims: tuple[int, ...]) -> tuple[int, ...]:
    """Return the non-negative form of distinct batch dimensions."""
    rule = "dim must be greater than or equal to -tensordict.batch_dims, and less than batch_dims"
    found = tuple([batch_dim(dim, len(node._batch_size), rule) for dim in dims])
    if len(set(found)) != len(found):
        raise DimensionError(f"dim={dims} names the same dimension more than once.")
    return found


def one_dim_at_a_time(fn: Callable[..., Any]) -> Kernel:
    """Return the kernel of ``fn(tensor, dim, keepdim)``, which can reduce only one dimension."""

    def kernel(leaf: Tensor, dims: tuple[int, ...] | None, keepdim: bool) -> Any:
        if dims is None:
            return fn(leaf.flatten(), 0, False)
        if len(dims) == 1:
            return fn(leaf, dims[0], keepdim)
        merged = leaf.movedim(dims, tuple(range(-len(dims), 0))).flatten(-len(dims))
        result = fn(merged, -1, False)
        if not keepdim:
            return result
        lead = result.shape[: result.ndim - merged.ndim + 1]
        reduced = [dim % leaf.ndim for dim in dims]
        return result.reshape(*lead, *[1 if d in reduced else n for d, n in enumerate(leaf.shape)])

    return kernel


def both_results(node: Node, fn: Callable[..., Any], walk: Callable[[Any, Any], Any]) -> list[Any]:
    """Return a tree for each result of ``fn``, values and indices, running it once per leaf."""
    node, indices = node._snapshot(), []

    def values_of(*args: Any) -> Any:
        values, positions = fn(*args)
        indices.append(positions)
        return values

    values = walk(node, values_of)
    indices.reverse()
    return [values, walk(node, lambda *args: indices.pop())]


def concatenated(node: Node, name: str, dim: int) -> Tensor:
    """Return all tensors joined along ``dim``, which counts the dimensions of each leaf."""
    leaves = _tensors_with_rows(node, name)
    has_features = any(leaf.ndim > len(node._batch_size) for leaf in leaves.values())
    if dim < 0 and has_features and not torch.compiler.is_compiling():
        warnings.warn(
            f"With reduce=True, {name} counts dim={dim} from the last dimension of the leaves, not "
            "of the batch size as it does otherwise. This will change: pass a non-negative dim.",
            FutureWarning,
            stacklevel=5,
        )
    return join_leaves(torch.cat, leaves, dim)


def join_leaves(
    join: Callable[..., Tensor], leaves: dict[tuple[str, ...], Tensor], dim: int, **options: Any
) -> Tensor:
    """Concatenate or stack tensors. If that fails, the error names the first that does not fit."""
    try:
        return join(list(leaves.values()), dim, **options)
    except RuntimeError as error:
        first = next(iter(leaves.values()), None)
        for path, leaf in leaves.items():
            if first is not None and not _can_join(join, first, leaf, dim):
                blame_path(error, path, leaf)
                break
        raise


def _can_join(join: Callable[..., Tensor], first: Tensor, other: Tensor, dim: int) -> bool:
    try:
        join([torch.empty(leaf.shape, device="meta") for leaf in (first, other)], dim)
    except (RuntimeError, IndexError):
        return False
    return first.device == other.device


def _check_feature(dim: str, keepdim: bool) -> None:
    if dim != "feature":
        raise TypeError(f"dim must be an integer, a sequence of them or 'feature', got {dim!r}")
    if keepdim:
        raise TypeError("dim='feature' is incompatible with keepdim=True.")


def _batch(node: Node, reduction: Reduction, dims: tuple[int, ...], keepdim: bool) -> Any:
    walks.check_can_mix(node, dims, reduction.name)
    kernel = reduction.kernel
    move = walks.batch_move(
        node, lambda leaf: kernel(leaf, dims, keepdim), dims, keepdim, reduction.lead
    )
    return node._rebatch(move)


def _elements_keeping_dims(node: Node, reduction: Reduction) -> Any:
    def fn(leaf: Tensor) -> Any:
        values = flat_values(leaf) if leaf.is_nested else leaf
        return reduction.kernel(values, None, False).reshape((*reduction.lead, *[1] * leaf.ndim))

    return walks.keeping_dims(node, fn, reduction.lead, reduction.name)


def _features(node: Any, reduction: Reduction) -> Any:
    kernel = reduction.kernel
    if not reduction.lead:
        return walks.over_features(node, lambda leaf: kernel(leaf, (-1,), False))
    # The tree gets the new dimension first, so that its objects and names have it too.
    grown = node.unsqueeze(0)._expanded(Size((*reduction.lead, *node._batch_size)), spreads=False)
    return walks.over_features(grown, lambda leaf: kernel(leaf[0], (-1,), False))


def _features_together(node: Node, reduction: Reduction) -> Any:
    ndim = len(node._batch_size)
    leaves = _tensors_with_rows(node, reduction.name).values()
    features = torch.cat([walks.features_last(leaf, ndim) for leaf in leaves], -1)
    return reduction.kernel(features, (-1,), False)


def _together(node: Node, reduction: Reduction, dims: tuple[int, ...], keepdim: bool) -> Any:
    if dims:
        return reduction.kernel(concatenated(node, reduction.name, dims[0]), dims, keepdim)
    leaves = walks.distinct_tensors(node)
    if not leaves:
        raise _nothing_to_reduce(reduction.name)
    return reduction.kernel(walks.joined(leaves), None, False)


def _tensors_with_rows(node: Node, name: str) -> dict[tuple[str, ...], Tensor]:
    leaves = keyed_tensors(node, name)
    leaves = {path: leaf for path, leaf in leaves.items() if not isinstance(leaf, UnbatchedTensor)}
    if not leaves:
        raise _nothing_to_reduce(name)
    return leaves


def _nothing_to_reduce(name: str) -> ValueError:
    return ValueError(
        f"{name}(reduce=True) needs a tensor, and this tensordict has no tensor leaves."
    )
