"""What the locked containers above a level must be told when its leaves are replaced."""

from __future__ import annotations

from tensordict_core import TensorCollection


def forget_blocks(node: TensorCollection) -> None:
    """Make a level, and each that locks it, forget its block: a lock no longer vouches for it."""
    node = node._unwrapped()
    node._packed = None
    for reference in node._holders:
        if (holder := reference()) is not None:
            forget_blocks(holder)
