"""One module under several sets of weights."""

from tensordict_core.nn import EnsembleModule

__all__ = ["EnsembleModule"]
