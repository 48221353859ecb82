"""Trees of tensors that share batch dimensions: an independent implementation of the API.

This package only re-exports. ``_exports.py`` has the table of its modules and their names.
"""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tensordict import base as base
    from tensordict import nn as nn
    from tensordict import utils as utils
    from tensordict_consolidate import *
    from tensordict_core import *
    from tensordict_core.nn import as_tensordict_module as as_tensordict_module
    from tensordict_core.utils import parse_tensor_dict_string as parse_tensor_dict_string
    from tensordict_keys import *
    from tensordict_typed import *
    from tensordict_typed.nn import *

    __version__: str
else:
    # Importing the containers makes them known to torch's pytree, collation and ``torch.load``.
    import tensordict_typed  # noqa: F401
    from tensordict import _loading

    _loading.install()
    __version__ = _loading.installed_version()
