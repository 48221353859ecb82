"""Tensordicts in a Redis server."""

from tensordict_consolidate import (
    LazyStackedTensorDictStore,
    StoreError,
    StoreUnavailableError,
    TensorDictStore,
)

__all__ = ["LazyStackedTensorDictStore", "StoreError", "StoreUnavailableError", "TensorDictStore"]
