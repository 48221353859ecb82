"""Modules that run in turn."""

from tensordict_core.nn import TensorDictSequential

__all__ = ["TensorDictSequential"]
