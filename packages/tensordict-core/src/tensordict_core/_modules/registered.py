"""Shows the leaves of a tree as the parameters and buffers of a module.

The tables keep no list of their own. They read the tree each time, so no write can make them stale.
"""

from __future__ import annotations

from collections.abc import Iterator, MutableMapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.nn import Parameter

from tensordict_core._node.kernels import Node, is_branch
from tensordict_core._node.tree import forget_block
from tensordict_core._torch_private import UninitializedTensorMixin, in_transform

_TRAINED = (torch.float16, torch.float32, torch.float64)


class Register:
    """Decides which leaves of a tree are parameters. All others are buffers.

    Attributes:
        trains: A plain floating-point tensor becomes a parameter.
        guests: Tensors that were swapped in and must stay as they are, by full name, each with
            whether it took the place of a parameter.
    """

    def __init__(self, tree: Any, trains: bool) -> None:
        self.tree = tree
        self.trains = trains
        self.guests: dict[str, tuple[Tensor, bool]] = {}
        self.prefix = ""

    def below(self, key: str) -> Register:
        """Return the register of a nested container."""
        register = Register(self.tree._get(key), self.trains)
        register.guests, register.prefix = self.guests, f"{self.prefix}{key}."
        return register

    def is_parameter(self, name: str, leaf: Tensor) -> bool:
        """Tell whether the leaf of that name counts as a parameter."""
        guest = self.guests.get(self.prefix + name)
        return guest[1] if guest is not None and guest[0] is leaf else isinstance(leaf, Parameter)

    def named(self, parameters: bool) -> dict[str, Tensor]:
        """Return the parameters, or else the buffers, by dotted name."""
        found: dict[str, Tensor] = {}
        if not self._gather(self.tree, "", parameters, found):
            self.settle()
            found = {}
            self._gather(self.tree, "", parameters, found)
        return found

    def _gather(self, node: Any, prefix: str, parameters: bool, found: dict[str, Tensor]) -> bool:
        """Add the leaves of one role to ``found``, and tell whether none was a plain tensor."""
        settled = True
        for key, value in node._parts().items():
            if type(value) is Parameter and not self.guests:
                if parameters:
                    found[prefix + key] = value
            elif isinstance(value, Node):
                settled = self._gather(value, f"{prefix}{key}.", parameters, found) and settled
            else:
                settled = settled and not _is_plain(value)
                if self.is_parameter(prefix + key, value) == parameters:
                    found[prefix + key] = value
        return settled

    def settle(self, path: tuple[str, ...] = ()) -> None:
        """Turn the plain tensors at or below ``path`` into parameters and buffers."""
        if is_compiling() or in_transform():
            return
        holder = self.tree._branch(path[:-1])
        if not path or holder is None or holder._stack_dim is not None:
            self._settle(self.tree, self.prefix, None, {})
        else:
            self._settle(holder, self.prefix + "".join(f"{k}." for k in path[:-1]), path[-1], {})

    def _settle(self, node: Any, prefix: str, only: str | None, made: dict[int, Any]) -> None:
        parts = node._parts()
        for key, value in list(parts.items()) if only is None else [(only, parts[only])]:
            if type(value) is Parameter:
                continue
            if isinstance(value, Node):
                self._settle(value, f"{prefix}{key}.", None, made)
            elif _is_plain(value) and self.guests.get(prefix + key, (None,))[0] is not value:
                if id(value) not in made:  # Tied leaves stay tied.
                    made[id(value)] = (value, self._converted(value))
                node._unwrapped()._put(key, made[id(value)][1])
                forget_block(node)

    def _converted(self, leaf: Tensor) -> Tensor:
        if not (self.trains and leaf.dtype in _TRAINED):
            return as_buffer(leaf)
        return as_parameter(leaf, True)

    def find(self, name: str) -> tuple[Any, str] | None:
        """Return the level that holds the tensor of that dotted name, and its key there."""
        return _find(self.tree, name)

    def place(self, name: str, leaf: Tensor, is_parameter: bool) -> None:
        """Store a tensor under a dotted name, as a module would: neither locks nor shapes count."""
        holder, key = self.find(name) or (self.tree, name)
        if not (is_parameter or is_compiling() or in_transform()) and _is_plain(leaf):
            leaf = as_buffer(leaf)
        if is_parameter != isinstance(leaf, Parameter) or _is_plain(leaf):
            self.guests[self.prefix + name] = (leaf, is_parameter)
        elif self.prefix + name in self.guests:
            del self.guests[self.prefix + name]
        holder._unwrapped()._put(key, leaf)
        forget_block(holder)


class Table(MutableMapping[str, Tensor]):
    """The parameters or the buffers of a register, by dotted name."""

    def __init__(self, register: Register, of_parameters: bool) -> None:
        self._register = register
        self._of_parameters = of_parameters

    def _now(self) -> dict[str, Tensor]:
        return self._register.named(self._of_parameters)

    def _find(self, name: object) -> tuple[Any, str] | None:
        place = self._register.find(name) if isinstance(name, str) else None
        if place is None:
            return None
        is_parameter = self._register.is_parameter(str(name), place[0]._get(place[1]))
        return place if is_parameter == self._of_parameters else None

    def items(self) -> Any:
        return self._now().items()

    def values(self) -> Any:
        return self._now().values()

    def copy(self) -> dict[str, Tensor]:
        """Return the present content, as ``dict.copy`` does."""
        return self._now()

    def __iter__(self) -> Iterator[str]:
        return iter(self._now())

    def __len__(self) -> int:
        return len(self._now())

    def __contains__(self, name: object) -> bool:
        return self._find(name) is not None

    def __getitem__(self, name: str) -> Tensor:
        place = self._find(name)
        if place is None:
            raise KeyError(name)
        leaf: Tensor = place[0]._unwrapped()._get(place[1])
        return leaf

    def __setitem__(self, name: str, leaf: Tensor) -> None:
        if not isinstance(leaf, Tensor):
            raise TypeError(f"{name!r} must be a tensor, not {type(leaf).__name__}.")
        self._register.place(name, leaf, self._of_parameters)

    def __delitem__(self, name: str) -> None:
        place = self._find(name)
        if place is None:
            raise KeyError(name)
        place[0].del_(place[1])


def as_parameter(leaf: Tensor, requires_grad: bool) -> Tensor:
    """Return a parameter over the same memory. An unbatched or jagged tensor keeps its class."""
    if getattr(leaf, "_is_memmap", False):
        leaf = leaf.as_subclass(Tensor)
    return Parameter(leaf, requires_grad)


def as_buffer(leaf: Tensor) -> Tensor:
    """Return a buffer over the same memory, or ``leaf`` if that would cut it from its graph."""
    return leaf if leaf.requires_grad or type(leaf) is not Tensor else nn.Buffer(leaf)


def _is_plain(leaf: Tensor) -> bool:
    return not isinstance(leaf, (Parameter, nn.Buffer, UninitializedTensorMixin))


def _find(node: Any, name: str) -> tuple[Any, str] | None:
    parts = node._parts()
    if isinstance(parts.get(name), Tensor):
        return node, name
    # A key may hold dots itself, so each dot is tried as the end of the first key.
    pieces = name.split(".")
    for count in range(1, len(pieces)):
        head = ".".join(pieces[:count])
        child = parts.get(int(head) if node._stack_dim is not None and head.isdigit() else head)
        place = _find(child, ".".join(pieces[count:])) if is_branch(child) else None
        if place is not None:
            return place
    return None
