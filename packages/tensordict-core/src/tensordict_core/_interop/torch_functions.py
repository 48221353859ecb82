"""Lets functions of torch take containers, by naming the method that does each."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from tensordict_core._arguments import NO_DEFAULT, as_device
from tensordict_core._base import TensorCollection
from tensordict_core._node.kernels import Node
from tensordict_core._registry import torch_functions

# Each has a method of its name that takes the same arguments after the first.
_METHODS = """
    abs acos add addcdiv addcmul all amax amin any asin atan atleast_1d atleast_2d atleast_3d
    bitwise_and broadcast_to ceil chunk clamp clamp_max clamp_min clone cos cosh cummax cummin
    detach div erf erfc exp expm1 flatten flip fliplr flipud floor frac gather isfinite isnan
    isneginf isposinf isreal lerp lgamma log log10 log1p log2 logical_and logsumexp masked_fill
    masked_select max maximum mean min minimum moveaxis movedim mul nanmean nansum narrow neg
    numel permute pow prod quantile reciprocal repeat_interleave reshape roll rot90 round rsub
    sigmoid sign sin sinh softmax split sqrt squeeze std sub sum swapaxes swapdims tan tanh
    tensor_split tile transpose trunc unbind unflatten unsqueeze var
"""
_LIKE = "empty_like full_like ones_like rand_like randn_like zeros_like"


def _method(name: str) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        first, rest = (args[0], args[1:]) if args else (kwargs.pop("input"), ())
        return getattr(first, name)(*rest, **kwargs) if isinstance(first, Node) else NotImplemented

    return call


def _like(make: Callable[..., torch.Tensor]) -> Callable[..., Any]:
    def call(input: Any, *args: Any, **kwargs: Any) -> Any:
        device = as_device(kwargs.get("device")) or NO_DEFAULT
        each = (lambda leaf: make(leaf, *args, **kwargs)) if args or kwargs else make
        return input._map(each, device)

    return call


def _stack(tensors: Sequence[Any], dim: int = 0, *, out: Any = None) -> Any:
    return TensorCollection.stack(tensors, dim, out=out)


def _cat(tensors: Sequence[Any], dim: int = 0, *, out: Any = None) -> Any:
    return TensorCollection.cat(tensors, dim, out=out)


def _where(condition: torch.Tensor, input: Any, other: Any, *, out: Any = None) -> Any:
    if isinstance(input, TensorCollection):
        return input.where(condition, other, out=out)
    return other.where(~condition, input, out=out)


def dense_stack_tds(td_list: Any, dim: int | None = None) -> Any:
    """Stack tensordicts densely where they agree. Lazy stacks inside them stay lazy.

    Args:
        td_list: A list of tensordicts, or a lazy stack, whose members are then stacked. A
            tensordict that is dense already is returned.
        dim: Where the new dimension goes. A lazy stack has its own.

    Raises:
        ValueError: If a list comes without ``dim``.
    """
    if isinstance(td_list, Node):
        if td_list._stack_dim is None:
            return td_list
        td_list, dim = td_list._members(), td_list._stack_dim
    if dim is None:
        raise ValueError("dense_stack_tds needs dim, unless it is given a lazy stack.")
    return TensorCollection.maybe_dense_stack(td_list, dim)


stack = TensorCollection.stack
cat = TensorCollection.cat
lazy_stack = TensorCollection.lazy_stack
maybe_dense_stack = TensorCollection.maybe_dense_stack

torch_functions.update({getattr(torch, name): _method(name) for name in _METHODS.split()})
torch_functions.update(
    {getattr(torch, name): _like(getattr(torch, name)) for name in _LIKE.split()}
)
torch_functions.update({torch.stack: _stack, torch.where: _where})
torch_functions.update(dict.fromkeys([torch.cat, torch.concat, torch.concatenate], _cat))
