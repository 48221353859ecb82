"""Builds a tree from the parameters and buffers of one module, or of several."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Size, Tensor, nn

from tensordict_core._arguments import NO_BATCH
from tensordict_core._errors import blame
from tensordict_core._node.kernels import Node, is_branch
from tensordict_core._node.protocol import Entry
from tensordict_core._registry import containers
from tensordict_core._torch_private import (
    FSDP_MARK,
    UninitializedTensorMixin,
    module_tables,
    reshard_if_idle,
)
from tensordict_core._unshaped import stack_unshaped


def read_module(module: nn.Module, use_state_dict: bool, filter_empty: bool) -> Any:
    """Return the tensors of ``module`` in an unlocked tree that mirrors its submodules."""
    if not isinstance(module, nn.Module):
        raise TypeError(f"Expected a torch.nn.Module, got {type(module).__name__}.")
    if not use_state_dict:
        return _registered(module, filter_empty)
    tree = tree_of_state(_detached(module.state_dict(keep_vars=True)))
    if not filter_empty:
        for name, _ in module.named_modules(remove_duplicate=False):
            if name:
                tree.setdefault(tuple(name.split(".")), {})
    return tree


def _detached(state: Mapping[str, Any]) -> dict[str, Any]:
    """Detach each tensor once, so that tied weights are still one tensor."""
    once = {
        id(value): value if isinstance(value, UninitializedTensorMixin) else value.detach()
        for value in state.values()
        if isinstance(value, Tensor)
    }
    return {name: once.get(id(value), value) for name, value in state.items()}


def tree_of_state(state: Mapping[str, Any]) -> Any:
    """Return the tree that the dotted names of a state dict describe."""
    tree = containers.dense._of({}, NO_BATCH, None, None)
    for name, value in state.items():
        entry = value if isinstance(value, (Tensor, Node)) else containers.shared_object(value)
        tree._set_path(tuple(name.split(".")), entry, False, False)
    return tree


def _registered(module: nn.Module, filter_empty: bool) -> Any:
    if isinstance(module, containers.params):
        return module.copy()
    if FSDP_MARK in module.__dict__:
        reshard_if_idle(module)
    parameters, buffers, children = module_tables(module)
    entries = {key: value for key, value in parameters.items() if value is not None}
    for key, value in buffers.items():
        if value is not None:
            entries[key] = value
    for key, child in children.items():
        if child is not None:
            tree = _registered(child, filter_empty)
            if not filter_empty or tree._keys():
                entries[key] = tree
    return containers.dense._of(entries, NO_BATCH, None, None)


class Stacker:
    """Stacks the trees of several modules into new parameters and buffers.

    Weights that are tied in every module are stacked once, and so stay tied.
    """

    def __init__(self, expand_identical: bool) -> None:
        self._expand_identical = expand_identical
        self._stacked: dict[tuple[int, ...], Tensor] = {}

    def stack(self, trees: Sequence[Any]) -> Any:
        """Return one tree with a leading dimension that runs over ``trees``."""
        levels = [tree._entries() for tree in trees]
        for position, level in enumerate(levels):
            if level.keys() != levels[0].keys():
                raise RuntimeError(
                    f"Modules 0 and {position} cannot be stacked: only one of them has "
                    f"{sorted(level.keys() ^ levels[0].keys())}. Pass lazy_stack=True."
                )
        entries = {}
        for key in levels[0]:
            try:
                entries[key] = self._entry([level[key] for level in levels])
            except Exception as error:
                blame(error, key)
                raise
        return containers.dense._of(entries, Size((len(trees), *trees[0]._batch_size)), None, None)

    def _entry(self, values: list[Entry]) -> Entry:
        if all(is_branch(value) for value in values):
            return self.stack(values)
        if not all(isinstance(value, Tensor) for value in values):
            return torch.stack(values)
        identity = tuple(map(id, values))
        if identity not in self._stacked:
            self._stacked[identity] = self._leaf(values)
        return self._stacked[identity]

    def _leaf(self, values: list[Tensor]) -> Tensor:
        first = values[0]
        if any(isinstance(value, UninitializedTensorMixin) for value in values):
            return stack_unshaped(values)
        if self._expand_identical and all(value is first for value in values):
            return first.expand(len(values), *first.shape)
        stacked = torch.stack([value.detach() for value in values])
        if isinstance(first, nn.Parameter):
            return nn.Parameter(stacked, first.requires_grad)
        return nn.Buffer(stacked)
