"""Names that TorchRL and other programs import from inner modules. Nothing here uses them."""

from functools import partial

from tensordict_core.nn._distributions import TruncatedStandardNormal
from tensordict_core.nn._generators import use_generator
from tensordict_core.nn._keys import with_suffix
from tensordict_core.nn._modes import set_dispatch
from tensordict_core.nn._skipping import set_skip_existing

_add_suffix = with_suffix
_set_dispatch_td_nn_modules = set_dispatch
_set_skip_existing_None = partial(set_skip_existing, None)
_use_generator = use_generator

__all__ = [
    "TruncatedStandardNormal",
    "_add_suffix",
    "_set_dispatch_td_nn_modules",
    "_set_skip_existing_None",
    "_use_generator",
]
