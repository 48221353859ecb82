"""Runs one module under several sets of weights at once."""

from __future__ import annotations

from typing import Any, Literal

import torch

from tensordict_core import (
    TensorCollection,
    TensorDict,
    TensorDictBase,
    TensorDictParams,
    lazy_stack,
)
from tensordict_core._move import batch_dim
from tensordict_core._node.kernels import is_branch
from tensordict_core._torch_private import tree_map
from tensordict_core.nn._base import TensorDictModuleBase


def functional_vmap(
    module: torch.nn.Module,
    *,
    params: TensorDictBase,
    args: tuple[Any, ...] = (),
    kwargs: dict[str, Any] | None = None,
    in_dims: dict[str, int] | None = None,
    randomness: Literal["error", "different", "same"] = "error",
    chunk_size: int | None = None,
    method: str | None = None,
    loop: bool = False,
) -> Any:
    """Run a module with each row of ``params``. Every output starts with their batch size.

    Args:
        module: Gives the computation, and keeps its own weights.
        params: Its weights, stacked along any number of batch dimensions.
        args: Positional inputs, the same for all rows. A tensordict among them is not changed.
        kwargs: Inputs by name.
        in_dims: For an input of ``kwargs`` that differs from row to row, the dimension at which
            it has the batch size of ``params``.
        randomness: As for ``torch.vmap``.
        chunk_size: How many rows run at once.
        method: The name of a method to call in place of the module.
        loop: Run the rows one by one, for code that vmap refuses. Each draws its own numbers.

    Raises:
        KeyError: If ``in_dims`` names an input that is not in ``kwargs``.
        ValueError: If that input lacks the rows, or ``loop`` comes with ``randomness="same"``.

    Examples:
        >>> import torch
        >>> from tensordict import from_modules
        >>> from tensordict.nn import functional_vmap
        >>> heads = [torch.nn.Linear(4, 2) for _ in range(3)]
        >>> functional_vmap(heads[0], params=from_modules(*heads), args=(torch.ones(4),)).shape
        torch.Size([3, 2])
    """
    if loop and randomness == "same":
        raise ValueError('loop=True does not support randomness="same".')
    shared, size = dict(kwargs or {}), params.batch_size
    by_row = {name: _rows_first(shared, name, dim, size) for name, dim in (in_dims or {}).items()}
    call = module if method is None else getattr(module, method)

    def run(weights: Any, own: dict[str, Any]) -> Any:
        given, named = _each(lambda x: x.copy() if is_branch(x) else x, (args, shared | own))
        with weights.to_module(module):
            return call(*given, **named)

    if not size:
        return run(params, {})
    rows = params.flatten(0, -1) if len(size) > 1 else params
    if loop:
        each = [run(rows[at], {k: x[at] for k, x in by_row.items()}) for at in range(len(rows))]
        result = _each(lambda *outputs: torch.stack(list(outputs)), *each)
    else:
        result = torch.vmap(run, randomness=randomness, chunk_size=chunk_size)(rows, by_row)
    return _each(lambda output: output.unflatten(0, size), result) if len(size) > 1 else result


def _each(fn: Any, *trees: Any) -> Any:
    return tree_map(fn, *trees, is_leaf=is_branch)


def _rows_first(kwargs: dict[str, Any], name: str, dim: int, size: torch.Size) -> Any:
    if name not in kwargs:
        raise KeyError(f"in_dims names {name!r}, which is not in kwargs: {list(kwargs)}.")
    value = kwargs[name]
    start = batch_dim(dim, value.ndim)
    if not size or value.shape[start : start + len(size)] != size:
        raise ValueError(
            f"in_dims expects the batch size of params, {list(size)}, at dimension {dim} of "
            f"{name!r}, which has the shape {list(value.shape)}."
        )
    flat = value.flatten(start, start + len(size) - 1) if len(size) > 1 else value
    return flat.movedim(start, 0)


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
