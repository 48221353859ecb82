"""Tensordicts in a Redis server."""

from tensordict_consolidate.store import (
    LazyStackedTensorDictStore,
    StoreError,
    StoreUnavailableError,
    TensorDictStore,
)

__all__ = ["LazyStackedTensorDictStore", "StoreError", "StoreUnavailableError", "TensorDictStore"]
