"""Modules that read and write the entries of a tensordict, and distributions over them."""

from tensordict_core import TensorDictParams
from tensordict_core.nn._base import TensorDictModuleBase
from tensordict_core.nn._composite import CompositeDistribution
from tensordict_core.nn._cudagraph import CudaGraphModule
from tensordict_core.nn._dispatch import dispatch
from tensordict_core.nn._distributions import (
    Delta,
    OneHotCategorical,
    TruncatedNormal,
    rand_one_hot,
)
from tensordict_core.nn._ensemble import EnsembleModule, functional_vmap
from tensordict_core.nn._fx import TDGraphModule, symbolic_trace
from tensordict_core.nn._modes import (
    InteractionType,
    composite_lp_aggregate,
    interaction_type,
    set_composite_lp_aggregate,
    set_interaction_type,
)
from tensordict_core.nn._module import TensorDictModule, as_tensordict_module
from tensordict_core.nn._probabilistic import ProbabilisticTensorDictModule
from tensordict_core.nn._probabilistic_sequence import ProbabilisticTensorDictSequential
from tensordict_core.nn._scales import (
    AddStateIndependentNormalScale,
    NormalParamExtractor,
    add_custom_mapping,
    biased_softplus,
    expln,
    inv_softplus,
    mappings,
)
from tensordict_core.nn._sequence import TensorDictSequential
from tensordict_core.nn._skipping import set_skip_existing, skip_existing
from tensordict_core.nn._wrappers import TensorDictModuleWrapper, WrapModule

__all__ = [
    "AddStateIndependentNormalScale",
    "CompositeDistribution",
    "CudaGraphModule",
    "Delta",
    "EnsembleModule",
    "InteractionType",
    "NormalParamExtractor",
    "OneHotCategorical",
    "ProbabilisticTensorDictModule",
    "ProbabilisticTensorDictSequential",
    "TDGraphModule",
    "TensorDictModule",
    "TensorDictModuleBase",
    "TensorDictModuleWrapper",
    "TensorDictParams",
    "TensorDictSequential",
    "TruncatedNormal",
    "WrapModule",
    "add_custom_mapping",
    "as_tensordict_module",
    "biased_softplus",
    "composite_lp_aggregate",
    "dispatch",
    "expln",
    "functional_vmap",
    "interaction_type",
    "inv_softplus",
    "mappings",
    "rand_one_hot",
    "set_composite_lp_aggregate",
    "set_interaction_type",
    "set_skip_existing",
    "skip_existing",
    "symbolic_trace",
]
