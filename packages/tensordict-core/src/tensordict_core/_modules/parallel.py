"""Shows the tensors of a container to DDP and FSDP.

Both look for the outputs of a module in lists, dictionaries and dataclasses only, and do not train
what they do not find. So to them, and to no other caller, a container is a dataclass whose one
field lists its tensors.

FSDP builds a dataclass anew to cast it, through its constructor. A module writes into its input, so
such a copy passes each new entry on to the original. For the same reason an input is hidden from
FSDP's search for gradients, which would tie every entry that is only carried along into the graph.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, TypeVar

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from tensordict_core._node.kernels import Node, is_branch
from tensordict_core._registry import containers
from tensordict_core._torch_private import data_parallel_walk

F = TypeVar("F", bound=Callable[..., Any])

FIELD = "_tensors_for_torch"
_FIELDS = {spec.name: spec for spec in dataclasses.fields(dataclasses.make_dataclass("_", [FIELD]))}


class FieldsForTorch(dict[str, Any]):
    """The ``__dataclass_fields__`` of a container class.

    Args:
        fields: What other callers see. Without it, the class is no dataclass to them.
    """

    def __init__(self, fields: dict[str, Any] | None = None) -> None:
        super().__init__(fields or {})
        self._fields = fields

    def __get__(self, instance: object, owner: Any) -> dict[str, Any]:
        walk = None if is_dynamo_compiling() or owner._is_objects else data_parallel_walk()
        if walk is None and self._fields is not None:
            return self._fields
        if walk is not None:
            of_inputs, rebuilds = walk
            if hasattr(owner.__init__, FIELD) if rebuilds else not of_inputs:
                return _FIELDS
            if not of_inputs:
                raise TypeError(
                    f"FSDP cannot build a {owner.__name__} anew, as it must for output_dtype in "
                    "fully_shard and for every output in FSDP1. Return its to_tensordict()."
                )
        raise AttributeError("__dataclass_fields__")


def rebuilds_for_torch(init: F) -> F:
    """Mark a constructor that calls ``took_tensors``."""
    setattr(init, FIELD, True)
    return init


def tensors_for_torch(node: Node) -> tuple[Callable[..., Any], list[Tensor]]:
    """Return the value of the field: how to build ``node`` over other tensors, and its own."""
    return partial(_over, node), _held(node)


def took_tensors(new: Any, keywords: Mapping[str, Any]) -> bool:
    """Finish an instance, if ``dataclasses.replace`` has called its constructor with the field."""
    if FIELD not in keywords:
        return False
    build, tensors = keywords[FIELD]
    object.__setattr__(new, "__dict__", vars(build(iter(tensors))))
    return True


def _held(entry: Any) -> list[Tensor]:
    """Return the tensors in memory that reads come from. A file or a server has none."""
    if isinstance(entry, Tensor):
        return [entry]
    if entry._remote:
        source = entry._unwrapped()
        return _held(source._parent) if isinstance(source, containers.view) else []
    return [leaf for part in entry._parts().values() for leaf in _held(part)]


def _over(entry: Any, tensors: Iterator[Tensor]) -> Any:
    """Return ``entry`` over other tensors, in the order of ``_held``, or itself if none differs."""
    if isinstance(entry, Tensor):
        return next(tensors)
    if not is_branch(entry) or entry._remote:
        if any([next(tensors) is not leaf for leaf in _held(entry)]):
            raise TypeError("FSDP cannot cast a view of some rows. Call its to_tensordict() first.")
        return entry
    old = entry._parts()
    parts = {key: _over(part, tensors) for key, part in old.items()}
    if all(parts[key] is part for key, part in old.items()):
        return entry
    copy = entry._rebuild(parts, entry._device)
    if copy._stack_dim is None:
        copy._unwrapped()._data = _Echo(parts, entry)
    return copy._locked_like(entry)


class _Echo(dict[str, Any]):
    """The entries of a copy. What is stored or removed here is also stored or removed there."""

    def __init__(self, entries: dict[str, Any], original: Any) -> None:
        super().__init__(entries)
        self._original = original

    def __setitem__(self, key: str, value: Any) -> None:
        self._original._put(key, value)
        super().__setitem__(key, value)

    def __delitem__(self, key: str) -> None:
        if key in self._original._keys():
            self._original._drop(key)
        super().__delitem__(key)

    def update(self, entries: Any) -> None:  # type: ignore[override]
        for key, value in dict(entries).items():
            self[key] = value

    def pop(self, key: str, *default: Any) -> Any:
        if key in self and key in self._original._keys():
            self._original._drop(key)
        return super().pop(key, *default)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)
