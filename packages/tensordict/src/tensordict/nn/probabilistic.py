"""Modules that sample."""

from tensordict_core.nn import (
    InteractionType,
    ProbabilisticTensorDictModule,
    ProbabilisticTensorDictSequential,
    interaction_type,
    set_interaction_type,
)
from tensordict_core.nn.compat import _use_generator

__all__ = [
    "InteractionType",
    "ProbabilisticTensorDictModule",
    "ProbabilisticTensorDictSequential",
    "_use_generator",
    "interaction_type",
    "set_interaction_type",
]
