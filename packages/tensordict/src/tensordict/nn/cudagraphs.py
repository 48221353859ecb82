"""Calls that are recorded as CUDA graphs."""

from tensordict_core.nn import CudaGraphModule

__all__ = ["CudaGraphModule"]
