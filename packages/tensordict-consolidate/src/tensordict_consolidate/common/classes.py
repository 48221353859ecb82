"""How stored data names a typed class, and finds it again without importing anything."""

from __future__ import annotations

from typing import Any

from tensordict_consolidate.common.errors import KeyPath, UnknownClassError, brief, show_key
from tensordict_core import TensorCollection
from tensordict_core.backend import find_class


def class_name(cls: type | str) -> str:
    """Return ``module.Name``. A name that was never looked up stays as it is."""
    return cls if isinstance(cls, str) else f"{cls.__module__}.{cls.__qualname__}"


def stored_name(cls: type | str | None) -> str | None:
    """Return the name of a class, if a reader could find the class by it."""
    if cls is None or isinstance(cls, str):
        return cls
    return class_name(cls) if find_class(class_name(cls)) else None


def is_typed(cls: object) -> bool:
    """Tell whether a class is one that is put around a plain container."""
    return hasattr(cls, "_around")


def typed_name(node: object) -> str | None:
    """Return the name by which ``as_typed`` finds the class of a container, if it is typed."""
    return stored_name(type(node)) if is_typed(type(node)) else None


def as_typed(node: TensorCollection, name: str | None) -> Any:
    """Put a typed class around a container, if this process has defined that class."""
    cls: Any = find_class(name) if name else None
    return cls._around(node) if is_typed(cls) else node


def class_text(name: str) -> str:
    """Return a name as the PyPI release stores it, which is the ``repr`` of the class."""
    return f"<class '{name}'>"


def class_in(text: str) -> str | None:
    """Undo ``class_text``, or return ``None`` if the text is no such thing."""
    return text[8:-2] if text.startswith("<class '") and text.endswith("'>") else None


def tensorclass_text(cls: type | str | None) -> str | None:
    """Return the ``class_text`` of a tensorclass. The PyPI release stores no other class."""
    return class_text(class_name(cls)) if cls and getattr(cls, "_is_tensorclass", False) else None


def unknown_class(source: object, path: KeyPath, name: str | None) -> UnknownClassError:
    """Return the error for a container whose class this process has not defined."""
    return UnknownClassError(
        source,
        f"{show_key(path)} is of class {brief(name, 200)}, which is not defined. Import the module "
        "that defines it first",
    )
