"""Functions that build, merge and pad tensordicts."""

from tensordict_core import dense_stack_tds

__all__ = ["dense_stack_tds"]
