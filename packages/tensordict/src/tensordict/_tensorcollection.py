"""The class that tensordicts and tensorclasses share."""

from tensordict_core import TensorCollection

__all__ = ["TensorCollection"]
