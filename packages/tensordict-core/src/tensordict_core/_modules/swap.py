"""Puts the leaves of a tree into a module, and takes them out again.

Everything is looked up and checked before the module changes, so a refused swap changes nothing.
Tensors go straight into the module's tables, as in ``torch.func.functional_call``.
"""

from __future__ import annotations

from typing import Any, TypeAlias, cast

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.nn import Parameter
from torch.nn.modules.lazy import LazyModuleMixin

from tensordict_core._arguments import NO_BATCH
from tensordict_core._errors import blame
from tensordict_core._node.kernels import Node
from tensordict_core._registry import containers
from tensordict_core._torch_private import (
    UninitializedTensorMixin,
    in_transform,
    module_tables,
    refresh_flat_weights,
)
from tensordict_core._unshaped import initialize_rows

Table: TypeAlias = Any
# The table that holds the old value, the table that takes the new one, the name in both, the old
# value, the new value, and the level of the tree that it came from.
Slot: TypeAlias = tuple[Table, Table, str, Any, Any, Any]

EXTRA_STATE = "_extra_state"


class Swap:
    """One exchange of tensors between a tree and a module.

    Args:
        preserve: A parameter stays a parameter, and a buffer a buffer.
    """

    def __init__(self, preserve: bool) -> None:
        self._preserve = preserve
        # The compiler can make no parameter, nor move an attribute from one table to another.
        self._compiling = is_compiling()
        self._wraps = preserve and not self._compiling and not in_transform()
        self._slots: list[Slot] = []
        self._orders: list[tuple[Table, list[str]]] = []
        self._special: list[nn.Module] = []
        self._hooks: list[Any] = []
        self._tied: dict[int, tuple[Tensor, Parameter]] = {}

    def plan(self, tree: Any, module: nn.Module) -> Any:
        """Find the place of each leaf, and return what those places hold now, as a tree."""
        parameters, buffers, children = module_tables(module)
        slots, before = self._slots, {}
        is_tree = isinstance(module, Node)
        for key, new in tree._entries().items():
            if isinstance(new, Node) and not new._is_objects:
                try:
                    child = children[key] if key in children else _child(module, key)
                    before[key] = self.plan(new, child)
                except Exception as error:
                    blame(error, key)
                    raise
                continue
            if isinstance(new, Node):
                source = target = _table_of_object(module, key)
                old, new = source[key], cast(Any, new)._content()
                before[key] = containers.shared_object(old)
            elif key in parameters:
                source = target = parameters
                old = before[key] = parameters[key]
                if self._wraps:
                    new = self._as_parameter(key, old, new)
                elif not (self._preserve or is_tree or isinstance(new, Parameter)):
                    target = self._moved(parameters, module.__dict__)
            else:
                source = target = buffers if key in buffers else _table_of_tensor(module, key)
                old = before[key] = source[key]
                stays = self._preserve and source is buffers
                if isinstance(new, Parameter) and not stays:
                    target = source if is_tree else self._moved(source, parameters)
            if old is None and not isinstance(before[key], Node):
                before[key] = containers.shared_object(None)
            slots.append((source, target, key, old, new, tree))
        if isinstance(module, (nn.RNNBase, LazyModuleMixin)):
            self._special.append(module)
        return containers.dense._of(before, NO_BATCH, None, None)

    def apply(self) -> None:
        """Put the new values in place. A module that appears twice takes the first."""
        for source, target, key, _, new, _ in self._slots[::-1]:
            if target is source:
                source[key] = new
        if self._orders:
            for source, target, key, _, new, _ in self._slots:
                if target is not source and key in source:
                    del source[key]
                    target[key] = new
        if self._special:
            self._refresh()
            self._hooks = [
                module.register_forward_pre_hook(initialize_rows, prepend=True, with_kwargs=True)
                for module in self._special
                if isinstance(module, LazyModuleMixin) and in_transform()
            ]

    def undo(self, result: object, failed: bool) -> None:
        """Put the old values back, after the tree has taken those that the module rebound."""
        slots = self._slots
        if not (failed or self._compiling):
            for _, target, key, _, new, tree in slots:
                if key in target and target[key] is not new:
                    self._keep(tree, key, target[key], new)
        for source, target, key, old, _, _ in slots:
            if target is not source and key in target:
                del target[key]
            source[key] = old
        for table, order in self._orders:
            if list(table) != order:
                for key in order:
                    if key in table:  # A lazy module drops attributes in its first call.
                        table[key] = table.pop(key)
        for hook in self._hooks:
            hook.remove()
        self._refresh()

    def copy(self, non_blocking: bool) -> None:
        """Copy the new values into the old tensors, which then take the place of the new."""
        for _, _, key, old, new, _ in self._slots:
            if isinstance(new, Tensor) and (not isinstance(old, Tensor) or old.shape != new.shape):
                held = f"the shape {list(old.shape)}" if isinstance(old, Tensor) else repr(old)
                raise RuntimeError(
                    f"Cannot copy a tensor of shape {list(new.shape)} into {key!r}, for which the "
                    f"module has {held}."
                )
        with torch.no_grad():
            for source, _, key, old, new, _ in self._slots[::-1]:
                if isinstance(new, Tensor):
                    old.copy_(new, non_blocking)
                else:
                    source[key] = new

    def _refresh(self) -> None:
        for module in self._special:
            if isinstance(module, nn.RNNBase):
                refresh_flat_weights(module)

    def _moved(self, source: Table, target: Table) -> Table:
        """Return the table for a value that changes its kind, and note the order of the old one."""
        if self._compiling or not isinstance(source, dict):
            return source
        if not self._orders or self._orders[-1][0] is not source:
            self._orders.append((source, list(source)))
        return target

    def _as_parameter(self, key: str, old: Tensor | None, new: Tensor) -> Tensor:
        """Return what can take the place of a parameter, over the memory of ``new``."""
        if type(new) is Tensor and new.requires_grad:
            return new  # A new parameter would cut it off from its graph.
        trained = old.requires_grad if isinstance(old, Parameter) else new.requires_grad
        if isinstance(new, Parameter):
            if new.requires_grad == trained or isinstance(new, UninitializedTensorMixin):
                return new
        elif new.requires_grad or isinstance(new, UninitializedTensorMixin):
            return new
        tied = self._tied.get(id(old))
        if tied is not None and _same_memory(tied[0], new):
            return tied[1]
        try:
            parameter = Parameter(new, trained)
        except RuntimeError as error:
            blame(error, key, new)
            raise
        self._tied[id(old)] = (new, parameter)
        return parameter

    def _keep(self, tree: Any, key: str, value: object, placed: object) -> None:
        """Store a tensor that the module bound during the block, such as a running count."""
        if not (isinstance(value, Tensor) and isinstance(placed, Tensor)) or tree._locked:
            return
        if isinstance(placed, UninitializedTensorMixin) or _same_memory(value, placed):
            return
        if any(value is slot[4] for slot in self._slots):
            return
        if value.shape[: len(tree._batch_size)] == tree._batch_size:
            tree._set_path((key,), value, False, False)


class _ExtraState:
    """The extra state of a module, as a table with one name."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module

    def __contains__(self, key: str) -> bool:
        return key == EXTRA_STATE

    def __getitem__(self, key: str) -> Any:
        return self._module.get_extra_state()

    def __setitem__(self, key: str, value: Any) -> None:
        self._module.set_extra_state(value)


def _child(module: nn.Module, key: str) -> nn.Module:
    """Return a submodule that is not in the table of submodules."""
    child = module._submodule(key) if isinstance(module, containers.params) else None
    if child is None:
        child = getattr(module, key, None)
    if not isinstance(child, nn.Module):
        raise KeyError(f"{type(module).__name__} has no submodule {key!r}.")
    return child


def _table_of_tensor(module: nn.Module, key: str) -> Table:
    """Return the table for a name that is neither a parameter nor a buffer."""
    if key == EXTRA_STATE:
        return _ExtraState(module)
    if key in module.__dict__ and isinstance(module.__dict__[key], (Tensor, type(None))):
        return module.__dict__
    raise KeyError(f"{type(module).__name__} has no parameter, buffer or tensor {key!r}.")


def _table_of_object(module: nn.Module, key: str) -> Table:
    """Return the table for a non-tensor entry: extra state, or a ``None`` that is given back."""
    if key == EXTRA_STATE:
        return _ExtraState(module)
    if isinstance(module, containers.params):
        return module
    parameters, buffers, _ = module_tables(module)
    for table in (parameters, buffers, module.__dict__):
        if key in table:
            return table
    raise KeyError(f"{type(module).__name__} has no attribute {key!r}.")


def _same_memory(first: Tensor, second: Tensor) -> bool:
    if first is second:
        return True
    plain = type(first) in (Tensor, Parameter) and type(second) in (Tensor, Parameter)
    comparable = plain and first.device == second.device and not (first.is_meta or in_transform())
    return comparable and first.is_set_to(second)
