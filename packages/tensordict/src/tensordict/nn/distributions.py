"""Distributions, and the modules that prepare their parameters."""

from tensordict_core.nn import (
    AddStateIndependentNormalScale,
    CompositeDistribution,
    Delta,
    InteractionType,
    NormalParamExtractor,
    OneHotCategorical,
    TruncatedNormal,
    add_custom_mapping,
    mappings,
    rand_one_hot,
    set_interaction_type,
)

__all__ = [
    "AddStateIndependentNormalScale",
    "CompositeDistribution",
    "Delta",
    "InteractionType",
    "NormalParamExtractor",
    "OneHotCategorical",
    "TruncatedNormal",
    "add_custom_mapping",
    "mappings",
    "rand_one_hot",
    "set_interaction_type",
]
