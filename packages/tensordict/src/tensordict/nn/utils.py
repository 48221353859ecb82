"""The modes of modules, and the mappings that make a scale positive."""

from tensordict_core.nn import (
    add_custom_mapping,
    biased_softplus,
    composite_lp_aggregate,
    expln,
    inv_softplus,
    mappings,
    set_composite_lp_aggregate,
    set_skip_existing,
    skip_existing,
)
from tensordict_core.nn.compat import _set_dispatch_td_nn_modules, _set_skip_existing_None

__all__ = [
    "_set_dispatch_td_nn_modules",
    "_set_skip_existing_None",
    "add_custom_mapping",
    "biased_softplus",
    "composite_lp_aggregate",
    "expln",
    "inv_softplus",
    "mappings",
    "set_composite_lp_aggregate",
    "set_skip_existing",
    "skip_existing",
]
