"""Tensordicts whose entries are on a Redis server."""

from tensordict_consolidate.store._dense import TensorDictStore
from tensordict_consolidate.store._lazy import LazyStackedTensorDictStore
from tensordict_consolidate.store._server import StoreError, StoreUnavailableError

__all__ = ["LazyStackedTensorDictStore", "StoreError", "StoreUnavailableError", "TensorDictStore"]
