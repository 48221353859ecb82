"""Tells whether tensors share memory."""

from __future__ import annotations

from torch import Tensor


def overlaps_itself(leaf: Tensor) -> bool:
    """Tell whether several elements lie at one address, as those of an expanded tensor do."""
    return any(size > 1 and not step for size, step in zip(leaf.shape, leaf.stride(), strict=True))
