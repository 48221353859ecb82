"""Teaches ``torch.utils.data.default_collate`` to stack containers, through its own table."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from tensordict_core._base import TensorCollection
from tensordict_core._torch_private import collate_functions


def _stack_samples(batch: Sequence[Any] | TensorCollection, **_: object) -> Any:
    # A data loader over a container has read the whole batch in one step already.
    return batch if isinstance(batch, TensorCollection) else torch.stack(list(batch))


collate_functions[TensorCollection] = _stack_samples
