"""Tensordicts with declared fields."""

from tensordict_typed import TypedTensorDict

__all__ = ["TypedTensorDict"]
