"""A tensordict that is a module of parameters."""

from tensordict_core import TensorDictParams

__all__ = ["TensorDictParams"]
