"""``from_module`` and ``from_modules`` as functions."""

from __future__ import annotations

from torch import nn

from tensordict_core._base import TensorDictBase
from tensordict_core._containers.dense import TensorDict


def from_module(
    module: nn.Module,
    as_module: bool = False,
    lock: bool = True,
    use_state_dict: bool = False,
    filter_empty: bool = True,
) -> TensorDictBase:
    """Act as :meth:`TensorDict.from_module`, but lock the result unless ``lock`` is false.

    The arguments and the errors are otherwise the same.

    Examples:
        >>> from torch import nn
        >>> from tensordict import from_module
        >>> list(from_module(nn.Linear(3, 2)).keys())
        ['weight', 'bias']
    """
    return TensorDict.from_module(module, as_module, lock, use_state_dict, filter_empty)


from_modules = TensorDict.from_modules
