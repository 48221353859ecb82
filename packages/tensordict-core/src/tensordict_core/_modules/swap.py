"""Puts the leaves of a tree into a module, and takes them out again.

Everything is looked up and checked before the module changes, so a refused swap changes nothing.
Tensors go straight into the module's tables, as in ``torch.func.functional_call``.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import Any, TypeAlias, cast

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.nn import Parameter
from torch.nn.modules.lazy import LazyModuleMixin

from tensordict_core._arguments import NO_BATCH
from tensordict_core._dtensor import is_dtensor, spread_like
from tensordict_core._errors import blame
from tensordict_core._modules.weights import (
    goes_in_as_it_is,
    obstacle_to_copy,
    off_file,
    same_memory,
    same_values,
    storage_of,
)
from tensordict_core._node.kernels import Node
from tensordict_core._node.pairs import copy_each
from tensordict_core._registry import containers
from tensordict_core._torch_private import (
    FSDP_MARK,
    UninitializedTensorMixin,
    in_transform,
    module_tables,
    refresh_flat_weights,
    reshard_if_idle,
)
from tensordict_core._unshaped import initialize_rows
from tensordict_keys import KeyPath, shortest_key

Table: TypeAlias = Any
# The table that holds the old value, the table that takes the new one, the name in both, the old
# value, the new value, and the level of the tree that it came from, if the tree has that name.
Slot: TypeAlias = tuple[Table, Table, str, Any, Any, Any]

EXTRA_STATE = "_extra_state"


class Swap:
    """One exchange of tensors between a tree and a module.

    Args:
        preserve: A parameter stays a parameter, and a buffer a buffer.
        copies: The values go into the tensors that the module has.
        gives_back: The tree holds what an earlier swap displaced, which returns as it was.
    """

    def __init__(self, preserve: bool, copies: bool, gives_back: bool) -> None:
        self._preserve, self._copies = preserve and not copies, copies
        # The compiler can make no parameter, nor move an attribute from one table to another.
        self._compiling = is_compiling()
        # Values and addresses cannot be read in a graph or under a transform.
        self._eager = not self._compiling and not in_transform()
        self._inspects = self._eager and not gives_back
        self._swaps_plainly = self._preserve and self._eager
        self._slots: list[Slot] = []
        self._orders: list[tuple[Table, list[str]]] = []
        self._special: list[nn.Module] = []
        self._hooks: list[Any] = []
        # For each old tensor: the first leaf for it, what takes its place, and that leaf's key.
        self._taken: dict[Any, tuple[Tensor, Tensor, KeyPath]] = {}
        # The modules that have more names than the tree gives them, with the names given.
        self._partial: list[tuple[nn.Module, Collection[str]]] = []
        # A tied buffer as it went in, and an equal leaf that stayed out.
        self._twins: list[tuple[Tensor, Tensor]] = []

    def plan(self, tree: Any, module: nn.Module) -> Any:
        """Find the place of each leaf, and return what those places hold now, as a tree."""
        before = self._plan(tree, module, ())
        for owner, given in self._partial:
            self._follow_ties(owner, given)
        return before

    def _plan(self, tree: Any, module: nn.Module, above: KeyPath) -> Any:
        if FSDP_MARK in module.__dict__:
            self._check_sharded(tree, module)
        parameters, buffers, children = module_tables(module)
        before, taken = {}, self._taken
        for key, new in tree._entries().items():
            old = parameters[key] if self._swaps_plainly and key in parameters else None
            if type(old) is Parameter and id(old) not in taken and goes_in_as_it_is(new, old):
                # The usual case, which the next branch would serve too, only slower.
                before[key], taken[id(old)] = old, (new, new, above + (key,))  # noqa: RUF005
                self._slots.append((parameters, parameters, key, old, new, tree))
            elif not isinstance(new, Node):
                if key in parameters:
                    source = parameters
                else:
                    source = buffers if key in buffers else _table_of_tensor(module, key)
                old = before[key] = source[key]
                if old is None:
                    before[key] = containers.shared_object(None)
                new = self._placed(old, new, source is parameters, source is buffers, above, key)
                self._add(module, source, key, old, new, tree)
            elif new._is_objects:
                source = _table_of_object(module, key)
                old = source[key]
                before[key] = containers.shared_object(old)
                self._slots.append((source, source, key, old, cast(Any, new)._content(), tree))
            else:
                try:
                    child = children[key] if key in children else _child(module, key)
                    before[key] = self._plan(new, child, (*above, key))
                except Exception as error:
                    blame(error, key)
                    raise
        names = len(parameters) + len(buffers) + len(children)
        if len(before) != names or isinstance(module, Node):
            self._partial.append((module, before))
        if isinstance(module, (nn.RNNBase, LazyModuleMixin)):
            self._special.append(module)
        return containers.dense._of(before, NO_BATCH, None, None)

    def _add(self, module: Any, source: Table, key: str, old: Any, new: Any, tree: Any) -> None:
        """Note a tensor's slot. Unless roles are preserved, its class decides on the table."""
        target = source
        if not (self._preserve and source is not module.__dict__) and not isinstance(module, Node):
            parameters = module_tables(module)[0]
            if isinstance(new, Parameter):
                target = source if source is parameters else self._moved(source, parameters)
            elif source is parameters:
                target = self._moved(source, module.__dict__)
        self._slots.append((source, target, key, old, new, tree))

    def _placed(
        self, old: Any, new: Tensor, is_parameter: bool, is_buffer: bool, above: KeyPath, key: str
    ) -> Tensor:
        """Return what takes the place of ``old``. All the names of a tied weight get one tensor."""
        mark = old if self._compiling else id(old)
        first = self._taken.get(mark) if isinstance(old, Tensor) else None
        if first is not None and (first[0] is new or self._is_twin(first, new, (*above, key))):
            if is_buffer and self._inspects and same_memory(first[0], first[1]):
                self._twins.append((first[1], new))
            return first[1]
        placed = new
        if new is not old and not self._copies and isinstance(new, Tensor):
            if self._inspects:
                placed = off_file(new)
            if self._preserve and is_parameter and self._eager:
                placed = _as_parameter(key, old, placed)
            elif self._preserve and is_buffer and isinstance(new, Parameter):
                placed = placed if isinstance(new, UninitializedTensorMixin) else placed.detach()
        if first is None and isinstance(old, Tensor):
            self._taken[mark] = new, placed, (*above, key)
        return placed

    def _is_twin(self, first: tuple[Tensor, Tensor, KeyPath], new: Tensor, path: KeyPath) -> bool:
        """Tell whether the first leaf for a tied weight can stand for ``new`` too."""
        if not self._inspects:
            return False
        if not same_values(first[0], new):
            raise RuntimeError(
                f"The module ties {shortest_key(first[2])!r} and {shortest_key(path)!r}, but the "
                "tensordict has different values for them. Exclude one of the two keys, or untie "
                "the weights in the module."
            )
        # Each result of a computation has to get its own share of the gradient.
        return new.grad_fn is None

    def _follow_ties(self, module: Any, given: Collection[str]) -> None:
        """Give the names that the tree lacks the new value of a tensor that they are tied to."""
        parameters, buffers, children = module_tables(module)
        for table in (parameters, buffers):
            for key, old in table.items():
                # A TensorDictParams lists nested leaves too, under dotted names.
                if old is not None and key not in given and key.partition(".")[0] not in given:
                    first = self._taken.get(old if self._compiling else id(old))
                    if first is not None:
                        self._add(module, table, key, old, first[1], None)
                        if isinstance(module, nn.RNNBase):
                            self._special.append(module)
        for key, child in children.items():
            if child is not None and key not in given:
                self._follow_ties(child, ())

    def _check_sharded(self, tree: Any, module: nn.Module) -> None:
        """Refuse what FSDP would not see: each call puts its own parameters into the module."""
        reshard_if_idle(module)
        parameters = module_tables(module)[0]
        for key, new in tree._entries().items():
            old = parameters.get(key)
            if old is None or new is old:
                continue
            if not self._copies:
                raise RuntimeError(
                    f"The parameter {key!r} is sharded by FSDP, which would go on using its own. "
                    "Pass inplace=True to copy the values, or call to_module before fully_shard."
                )
            if not is_dtensor(old):
                raise RuntimeError(
                    f"FSDP has gathered the parameter {key!r} into a tensor that it will drop. "
                    "Call reshard() on the module that fully_shard was given."
                )

    def apply(self) -> None:
        """Put the new values in place. If the module refuses one, the old ones come back."""
        try:
            self._apply()
        except Exception:
            self.undo(None, True)
            raise

    def _apply(self) -> None:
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
                if tree is not None and key in target and target[key] is not new:
                    self._keep(tree, key, target[key], new)
            for used, twin in self._twins:
                if not same_values(used, twin):  # Running statistics have changed.
                    twin.detach().copy_(used.detach())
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
        olds, news = [slot[3] for slot in self._slots], [slot[4] for slot in self._slots]
        with torch.no_grad():
            if not self._special and copy_each(olds[::-1], news[::-1], non_blocking):
                self._slots = []
                return
        pairs, others = [], []
        for slot in self._slots:
            _, _, key, old, new, _ = slot
            if not isinstance(new, Tensor):
                others.append(slot)
            elif (obstacle := obstacle_to_copy(old, new)) is not None:
                raise RuntimeError(
                    f"Cannot copy a tensor of shape {list(new.shape)} into {key!r}, for which the "
                    f"module has {obstacle}."
                )
            else:
                pairs.append((old, new))
        with torch.no_grad():
            if self._eager:
                pairs = _apart_from_targets(pairs)
            # Extra state goes first: only the module's own code can still refuse.
            self._slots = others
            self.apply()
            for old, new in pairs[::-1]:
                old.copy_(new, non_blocking)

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

    def _keep(self, tree: Any, key: str, value: object, placed: object) -> None:
        """Store a tensor that the module bound during the block, such as a running count."""
        if not (isinstance(value, Tensor) and isinstance(placed, Tensor)) or tree._locked:
            return
        if isinstance(placed, UninitializedTensorMixin) or same_memory(value, placed):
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


def _as_parameter(key: str, old: Tensor | None, new: Tensor) -> Tensor:
    """Return what can take the place of a parameter, over the memory of ``new``."""
    if type(new) is Tensor and new.requires_grad:
        return new  # A new parameter would cut it off from its graph.
    trained = old.requires_grad if isinstance(old, Parameter) else new.requires_grad
    if isinstance(new, Parameter):
        if new.requires_grad == trained or isinstance(new, UninitializedTensorMixin):
            return new
    elif new.requires_grad or isinstance(new, UninitializedTensorMixin):
        return new
    try:
        return Parameter(new, trained)
    except RuntimeError as error:
        blame(error, key, new)
        raise


def _apart_from_targets(pairs: list[tuple[Tensor, Tensor]]) -> list[tuple[Tensor, Tensor]]:
    """Return each target with its value, copied if an earlier write could change it."""
    written = {storage_of(old) for old, _ in pairs}
    return [
        (old, spread_like(new.clone() if storage_of(new) in written else new, old))
        for old, new in pairs
        if is_dtensor(old) or not same_memory(old, new)
    ]
