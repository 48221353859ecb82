"""A tensor that belongs to the batch as a whole."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Size, Tensor
from torch.compiler import is_dynamo_compiling
from torch.overrides import get_default_nowrap_functions

from tensordict_core._arguments import NO_BATCH, SizeLike, as_size
from tensordict_core._torch_private import no_subclass_dispatch

_CUTS = [getattr(owner, name) for owner in (torch, Tensor) for name in ("split", "chunk", "unbind")]


class UnbatchedTensor(Tensor):
    """An entry of any shape, which indexing and shape operations pass along as it is.

    Arithmetic, casts and copies treat it like every other leaf. Combined with an ordinary tensor
    that has dimensions, it gives an ordinary tensor, since that result has rows again.

    Args:
        data: The tensor, or what ``torch.as_tensor`` makes one from. It is not copied.
        batch_size: The batch size of the container that holds it. Storing it sets this.

    Examples:
        >>> import torch
        >>> from tensordict import TensorDict, UnbatchedTensor
        >>> td = TensorDict(table=UnbatchedTensor(torch.zeros(7)), batch_size=[2])
        >>> td[0]["table"].shape
        torch.Size([7])
    """

    batch_size: Size = NO_BATCH

    def __new__(cls, data: Any, batch_size: SizeLike | None = None) -> UnbatchedTensor:
        with no_subclass_dispatch():
            leaf = torch.as_tensor(data).as_subclass(cls)
        leaf.batch_size = as_size(batch_size)
        return leaf

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if not all(issubclass(kind, Tensor) for kind in types):
            return NotImplemented
        with no_subclass_dispatch():
            result = func(*args, **(kwargs or {}))
            is_plain = type(result) is Tensor or (type(result) is tuple and func in _CUTS)
            if not is_plain or func in get_default_nowrap_functions():
                return result
            tensors = list(_tensors_in([*args, *(kwargs or {}).values()]))
            own = [tensor for tensor in tensors if isinstance(tensor, cls)]
            if not own or any(t.ndim for t in tensors if not isinstance(t, cls)):
                return result
        if type(result) is tuple:
            return tuple([_unbatched(piece, own[0].batch_size) for piece in result])
        return _unbatched(result, own[0].batch_size)

    def copy(self) -> UnbatchedTensor:
        """Return another entry over the same memory."""
        return _unbatched(self, self.batch_size)

    def __format__(self, format_spec: str) -> str:
        return format(self.as_subclass(Tensor), format_spec) if format_spec else str(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> UnbatchedTensor:
        twin = UnbatchedTensor(self.detach().clone(), self.batch_size)
        twin.requires_grad_(self.requires_grad)
        memo[id(self)] = twin
        return twin


def for_batch(leaf: Tensor, batch_size: Size) -> UnbatchedTensor:
    """Return ``leaf`` as the unbatched entry of a container with that batch size."""
    if isinstance(leaf, UnbatchedTensor) and leaf.batch_size == batch_size:
        return leaf
    return _unbatched(leaf, batch_size)


def _unbatched(tensor: Tensor, batch_size: Size) -> UnbatchedTensor:
    """Act as the constructor, which the compiler cannot trace."""
    with no_subclass_dispatch():
        leaf = (tensor.view_as(tensor) if is_dynamo_compiling() else tensor).as_subclass(
            UnbatchedTensor
        )
    leaf.batch_size = batch_size
    return leaf


def like_source(result: Any, source: Any) -> Any:
    """Keep unbatched what a function made of an unbatched leaf."""
    if isinstance(source, UnbatchedTensor) and type(result) is Tensor:
        return _unbatched(result, source.batch_size)
    return result


def _tensors_in(values: Any) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, (list, tuple)):
            yield from _tensors_in(value)
