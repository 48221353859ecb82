"""Lets the losses of ``torch.nn.functional`` and ``torch.autograd.grad`` take containers."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from tensordict_core._arguments import NO_BATCH
from tensordict_core._node.kernels import Node, is_branch
from tensordict_core._node.operands import match
from tensordict_core._node.reading import all_entries
from tensordict_core._registry import containers, torch_functions


def _loss(func: Callable[..., Tensor], input: Any, target: Any, **options: Any) -> Any:
    """Return the loss of each leaf. A reduced one has no rows, and so no per-row objects."""
    if not (is_branch(input) and is_branch(target)):
        return NotImplemented
    if options.get("reduction") == "none" or options.get("reduce") is False:
        return input.apply(lambda *pair: func(*pair, **options), target)
    entries: dict[str, Any] = all_entries(input, func.__name__).copy()
    for key, value in list(entries.items()):
        if is_branch(value):
            entries[key] = _loss(func, value, target[key], **options)
        elif isinstance(value, Tensor):
            entries[key] = func(value, target[key], **options)
        elif entries.pop(key)._is_shared_object:
            entries[key] = containers.shared_object(value.data)
    return containers.dense._of(entries, NO_BATCH, input._device, None)


def _grad(outputs: Any, inputs: Any, grad_outputs: Any = None, **options: Any) -> Any:
    """Return the gradients of each input, in its shape. Those of one container come alone."""
    if options.get("is_grads_batched"):
        raise ValueError("is_grads_batched takes no tensordict. Use vmap over torch.func.vjp.")
    if grad_outputs is not None:
        given = (grad_outputs,) if isinstance(grad_outputs, (Tensor, Node)) else grad_outputs
        grad_outputs = [g for pair in zip(outputs, given, strict=True) for g in _paired(*pair)]
    grads = iter(torch.autograd.grad(_flat(outputs), _flat(inputs), grad_outputs, **options))
    results = tuple([_filled(each, grads) for each in inputs])
    return results[0] if len(results) == 1 and is_branch(results[0]) else results


def _flat(values: Any) -> list[Tensor]:
    return [leaf for each in values for leaf in (each._leaves() if is_branch(each) else [each])]


def _paired(output: Any, grad: Any) -> list[Any]:
    if not is_branch(output):
        return [grad]
    leaves = output._leaves()
    if grad is None:
        return [None] * len(leaves)
    if not is_branch(grad):
        raise ValueError("The grad_outputs of a tensordict must be a tensordict with its keys.")
    found: list[Tensor] = []
    match(output, grad, leaves, found)
    return found


def _filled(entry: Any, grads: Iterator[Tensor | None]) -> Any:
    """Return the gradients in the shape of ``entry``, without the keys of unused leaves."""
    if not isinstance(entry, Node):
        return next(grads)
    if entry._is_objects:
        return entry._copy()
    parts = {key: _filled(part, grads) for key, part in entry._parts().items()}
    return entry._rebuild({k: part for k, part in parts.items() if part is not None}, entry._device)


for _func in (F.mse_loss, F.l1_loss, F.smooth_l1_loss, F.huber_loss):
    torch_functions[_func] = partial(_loss, _func)
torch_functions[torch.autograd.grad] = _grad
