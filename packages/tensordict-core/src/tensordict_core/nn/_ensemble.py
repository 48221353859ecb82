"""Runs one module under several sets of weights at once."""

from __future__ import annotations

from typing import Any

import torch

from tensordict_core import (
    TensorCollection,
    TensorDict,
    TensorDictBase,
    TensorDictParams,
    lazy_stack,
)
from tensordict_core.nn._base import TensorDictModuleBase


class EnsembleModule(TensorDictModuleBase):
    """Copies of a module, each initialised on its own, that run in one vectorised call.

    The weights of the copies are stacked in ``params_td``. Those of ``module`` itself stay among
    the parameters, but take no part.

    Args:
        module: Gives the computation and the keys.
        num_copies: The size of the dimension that the result gets in front.
        expand_input: Give every copy the same input. With ``False`` the input already has that
            dimension, as the result of another ensemble does.

    Raises:
        ValueError: If ``num_copies`` is below one.

    Examples:
        >>> import torch
        >>> from tensordict import TensorDict
        >>> from tensordict.nn import EnsembleModule, TensorDictModule
        >>> critics = EnsembleModule(TensorDictModule(torch.nn.Linear(4, 1), "state", "value"), 5)
        >>> critics(TensorDict(state=torch.zeros(8, 4), batch_size=[8]))["value"].shape
        torch.Size([5, 8, 1])
    """

    # A pickle of the PyPI release looks this up before the module has its state.
    _func_module_call = None

    def __init__(
        self, module: TensorDictModuleBase, num_copies: int, expand_input: bool = True
    ) -> None:
        super().__init__()
        if num_copies < 1:
            raise ValueError(f"num_copies must be at least 1, got {num_copies}.")
        self.in_keys = module.in_keys
        self.out_keys = module.out_keys
        self.module = module
        self.expand_input = expand_input
        copies = TensorDict.from_module(module).expand(num_copies)._map(_copy_of_same_kind)
        self.reset_parameters_recursive(copies)
        self.params_td = TensorDictParams(copies, no_convert=True)

    def forward(self, tensordict: Any) -> Any:
        """Return a new tensordict with one row for each copy."""
        run = torch.vmap(self._run_copy, randomness="different")
        if self.expand_input:
            return run(self.params_td, tensordict=tensordict)  # vmap leaves keywords alone.
        return run(self.params_td, tensordict)

    def _run_copy(self, weights: Any, tensordict: TensorCollection) -> Any:
        with weights.to_module(self.module):
            return self.module(tensordict.copy())

    def reset_parameters_recursive(
        self, parameters: TensorDictBase | None = None
    ) -> TensorDictBase | None:
        """Initialise each row of ``parameters`` on its own, in place, and return the rows.

        Args:
            parameters: Stacked weights of ``module``, such as ``params_td``.

        Raises:
            ValueError: If there are none.
        """
        if parameters is None:
            raise ValueError("An ensemble resets the parameters that it is given: pass params_td.")
        if not parameters.ndim:
            return self.module.reset_parameters_recursive(parameters)
        rows = parameters._map(torch.Tensor.detach).unbind(0)
        stack: TensorDictBase = lazy_stack([self.reset_parameters_recursive(row) for row in rows])
        return stack


def _copy_of_same_kind(tensor: torch.Tensor) -> torch.Tensor:
    copy = tensor.detach().clone(memory_format=torch.contiguous_format)
    return torch.nn.Parameter(copy) if tensor.requires_grad else copy
