"""What every module over tensordicts has: its keys, a choice among its outputs, and a reset."""

from __future__ import annotations

import textwrap
import warnings
from collections.abc import Sequence
from typing import Any, Self, cast

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from tensordict_core import TensorCollection, TensorDict, TensorDictBase
from tensordict_core.nn._keys import contains_key, shortest_keys
from tensordict_core.nn._pickling import restore_module, to_pickle
from tensordict_keys import NestedKey, is_key, key_path, unravel_key


class UnknownOutKeyError(ValueError, RuntimeError):
    """A selection names a key that the module does not write."""


class TensorDictModuleBase(nn.Module):
    """A module that takes a tensordict, returns one, and declares which entries it uses.

    A subclass writes ``forward`` and sets ``in_keys`` and ``out_keys``, on the class or on the
    instance. To adapt code that works on tensors, use :class:`TensorDictModule`.

    Examples:
        >>> from tensordict import TensorDict
        >>> from tensordict.nn import TensorDictModuleBase
        >>> class Total(TensorDictModuleBase):
        ...     in_keys, out_keys = ["price", "count"], ["total"]
        ...     def forward(self, order):
        ...         return order.set("total", order["price"] * order["count"])
        >>> Total()(TensorDict(price=4, count=3))["total"]
        tensor(12)
    """

    _in_keys: list[NestedKey]
    _out_keys: list[NestedKey]
    # While ``out_keys`` is a selection, all the keys that the module writes.
    _all_out_keys: list[NestedKey] | None = None
    _selection_hook: RemovableHandle | None = None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        for name in ("in_keys", "out_keys"):
            declared = getattr(type(self), name)
            if isinstance(declared, list):  # Each instance gets a list of its own.
                own = [unravel_key(key) if is_key(key) else key for key in declared]
                vars(self).setdefault(name, own)

    @staticmethod
    def is_tdmodule_compatible(module: object) -> bool:
        """Tell whether ``module`` declares both ``in_keys`` and ``out_keys``."""
        return hasattr(module, "in_keys") and hasattr(module, "out_keys")

    @property
    def in_keys(self) -> list[NestedKey]:
        """The keys of the entries that a call reads."""
        return self._in_keys

    @in_keys.setter
    def in_keys(self, keys: Sequence[NestedKey]) -> None:
        self._in_keys = shortest_keys(keys)

    @property
    def out_keys(self) -> list[NestedKey]:
        """The keys of the entries that a call leaves in its result."""
        return self._out_keys

    @out_keys.setter
    def out_keys(self, keys: Sequence[NestedKey]) -> None:
        self._out_keys = shortest_keys(keys)
        self._all_out_keys = None

    @property
    def out_keys_source(self) -> list[NestedKey]:
        """The keys of all that a call computes, whatever :meth:`select_out_keys` kept."""
        return self.out_keys if self._all_out_keys is None else self._all_out_keys

    def select_out_keys(self, *out_keys: NestedKey) -> Self:
        """Keep only some outputs from now on, and return this module. All are still computed.

        Args:
            *out_keys: The outputs to keep, in the order in which a call on tensors returns them.

        Raises:
            ValueError: If one is not in ``out_keys``.

        Examples:
            >>> from tensordict import TensorDict
            >>> from tensordict.nn import TensorDictModule
            >>> parts = TensorDictModule(lambda x: (x // 10, x % 10), "x", ["tens", "units"])
            >>> list(parts.select_out_keys("units")(TensorDict(x=42)).keys())
            ['x', 'units']
        """
        selected, source = shortest_keys(out_keys), list(self.out_keys_source)
        known = shortest_keys(self.out_keys)
        if unknown := [key for key in selected if key not in known]:
            raise UnknownOutKeyError(
                f"Can't select non existent key: {unknown}. The out_keys of "
                f"{type(self).__name__} are {known}."
            )
        self.out_keys = selected
        self._all_out_keys = source
        self._enforce_selection()
        return self

    def _enforce_selection(self) -> None:
        # A hook, because ``forward`` is the subclass's own.
        if self._selection_hook is None:
            self._selection_hook = self.register_forward_hook(_drop_unselected)

    def reset_out_keys(self) -> Self:
        """Undo :meth:`select_out_keys`, and return this module."""
        if self._all_out_keys is not None:
            self.out_keys = self._all_out_keys
            self._all_out_keys = None
        if self._selection_hook is not None:
            self._selection_hook.remove()
            self._selection_hook = None
        return self

    def reset_parameters_recursive(
        self, parameters: TensorDictBase | None = None
    ) -> TensorDictBase | None:
        """Initialise the weights again, by the ``reset_parameters`` of each submodule.

        Args:
            parameters: Weights laid out as ``from_module`` gives them. They are overwritten in
                place of the module's own.

        Returns:
            The new ``parameters``, over the same memory, or ``None`` if none were given.

        Raises:
            RuntimeError: If ``parameters`` has a batch dimension.
        """
        if parameters is None:
            if not _reset_children(self):
                warnings.warn(
                    f"No submodule of {type(self).__name__} has reset_parameters, so "
                    "reset_parameters_recursive changed nothing.",
                    stacklevel=2,
                )
            return None
        if parameters.ndim:
            raise RuntimeError(
                "reset_parameters_recursive takes one set of parameters, with an empty batch "
                f"size, but got the batch size {list(parameters.batch_size)}."
            )
        with parameters._map(_trainable_alias).to_module(self), torch.no_grad():
            _reset_children(self)
            return TensorDict.from_module(self)

    @property
    def __name__(self) -> str:
        # vmap and its relatives ask a callable for its name.
        return str(type(self).__name__)

    def __getstate__(self) -> dict[str, Any]:
        return to_pickle(super().__getstate__())  # type: ignore[no-untyped-call]

    def __setstate__(self, state: dict[str, Any]) -> None:
        restore_module(self, state)

    def _described(self) -> dict[str, Any]:
        """Return what ``repr`` shows."""
        keys = {name: getattr(self, name, None) for name in ("in_keys", "out_keys")}
        return {**dict(self.named_children()), **keys}

    def __repr__(self) -> str:
        fields = ",\n".join(f"{name}={value}" for name, value in self._described().items())
        return f"{type(self).__name__}(\n{textwrap.indent(fields, '    ')})"


def _drop_unselected(module: Any, args: object, result: Any) -> None:
    if not isinstance(result, TensorCollection):
        return
    kept = shortest_keys([*module.out_keys, *module.in_keys])
    for key in shortest_keys(module.out_keys_source):
        is_needed = key in kept or any(isinstance(k, tuple) and contains_key(key, k) for k in kept)
        if not is_needed and result.pop(key, None) is not None:
            path = key_path(key)[:-1]
            while path and not result.get(path).keys():
                result.del_(path)
                path = path[:-1]


def _reset_children(module: nn.Module) -> bool:
    found = False
    for child in module.children():
        # Children come first, so that a parent's own initialisation has the last word.
        found |= _reset_children(child)
        # Not ``getattr`` alone: a wrapper would answer with the method of the module inside it.
        if "reset_parameters" in vars(child) or hasattr(type(child), "reset_parameters"):
            cast(Any, child).reset_parameters()
            found = True
    return found


def _trainable_alias(tensor: Tensor) -> Tensor:
    return tensor.detach().requires_grad_(tensor.is_floating_point() or tensor.is_complex())
