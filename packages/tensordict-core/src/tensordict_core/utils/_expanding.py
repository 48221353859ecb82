"""Broadcasting that lines dimensions up from the left, as batch dimensions are."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeVar

from torch import Tensor

from tensordict_core import TensorCollection

T = TypeVar("T", bound=Tensor | TensorCollection)


def expand_right(tensor: T, shape: Sequence[int]) -> T:
    """Expand a tensor or tensordict to ``shape`` with no copy, adding dimensions at the end.

    Args:
        tensor: What to expand. A tensordict is expanded in its batch dimensions.
        shape: The shape of the result.

    Raises:
        RuntimeError: If its dimensions do not broadcast to the first ones of ``shape``.

    Examples:
        >>> import torch
        >>> from tensordict.utils import expand_right
        >>> expand_right(torch.tensor([1, 2]), (2, 3))
        tensor([[1, 1, 1],
                [2, 2, 2]])
    """
    value: Any = tensor
    for _ in range(len(shape) - tensor.ndim):
        value = value.unsqueeze(-1)
    expanded: T = value.expand(tuple(shape))
    return expanded


def expand_as_right(tensor: T, dest: Tensor | TensorCollection) -> T:
    """Expand ``tensor`` as :func:`expand_right` does, to the shape of ``dest``.

    Args:
        tensor: What to expand.
        dest: A tensor, or a tensordict whose batch size is taken.

    Raises:
        RuntimeError: If its dimensions do not broadcast to the first ones of ``dest``.
    """
    pairs = zip(tensor.shape, dest.shape, strict=False)
    if tensor.ndim > dest.ndim or any(have not in (1, want) for have, want in pairs):
        raise RuntimeError(
            f"tensor shape is incompatible with dest shape: {list(tensor.shape)} does not "
            f"broadcast to the start of {list(dest.shape)}."
        )
    return expand_right(tensor, dest.shape)
