"""Tensordicts in HDF5 files."""

from tensordict_consolidate import PersistentTensorDict

__all__ = ["PersistentTensorDict"]
