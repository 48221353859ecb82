"""Where the pickles of the PyPI release look for the lazy stack."""

from tensordict_core import LazyStackedTensorDict

__all__ = ["LazyStackedTensorDict"]
