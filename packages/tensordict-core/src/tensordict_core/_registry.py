"""Lets an operation build a container that is defined in a layer above it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any
from weakref import WeakValueDictionary


class Containers:
    """Each container class enters itself here, where it is defined."""

    dense: Any
    lazy: Any
    view: Any
    params: Any
    shared_object: Any
    object_column: Any
    metadata: Any
    linked_list: Any
    share_objects: Any
    fixed_cells: Any


containers = Containers()

# What ``torch.stack(td, ...)`` and its like call, by torch function.
torch_functions: dict[Callable[..., Any] | str, Callable[..., Any]] = {}

_classes: WeakValueDictionary[str, type] = WeakValueDictionary()


def register_class(cls: type) -> None:
    """Let stored data name a typed class, as ``module.qualname``, without causing an import."""
    _classes[f"{cls.__module__}.{cls.__qualname__}"] = cls


def find_class(name: str) -> Any | None:
    """Return the latest class registered under ``module.qualname``, if there is one."""
    return _classes.get(name)


def classes_called(name: str) -> list[Any]:
    """Return the registered classes of that name, in whichever module."""
    return [cls for cls in list(_classes.values()) if cls.__name__ == name]
