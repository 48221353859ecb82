"""Where the pickles of the PyPI release look for the dense container."""

from tensordict_core import TensorDict

__all__ = ["TensorDict"]
