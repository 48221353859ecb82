"""What both kinds of typed class share: fields as attributes, over any container.

- An instance holds nothing but its source, so wrapping and unwrapping copy nothing.
- ``object.__setattr__`` is spelt out at each use, since ``torch.compile`` knows no alias of it.
- A fast path takes a plain tensor in a dense source, and hands anything else to the general one.
"""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Collection
from typing import TYPE_CHECKING, Any, ClassVar, Self

from torch import Tensor

from tensordict_core import TensorCollection, TensorDict
from tensordict_core.backend import Wrapper, register_pytree
from tensordict_typed._schema import Schema
from tensordict_typed._validation import validate


def _field_property(name: str) -> property:
    def read(self: Declared) -> Any:
        source = self._tensordict
        if type(source) is TensorDict:
            value = source._data.get(name)
            if type(value) is Tensor:
                return value
        return self._field_value(name)

    def write(self: Declared, value: Any) -> None:
        self._assign(name, value)

    def delete(self: Declared) -> None:
        self._source.exclude(name, inplace=True)

    return property(read, write, delete, f"The field ``{name}``.")


def _is_field_property(attribute: Any) -> bool:
    # A subclass of property would tell more simply, but beartype cannot decorate one.
    return getattr(attribute.fget, "__module__", None) == __name__


class Declared(Wrapper):
    """A container with a schema."""

    _schema: ClassVar[Schema]
    # The fields whose assignment needs no code of the subclass and no conversion of a tensor.
    _direct: ClassVar[frozenset[str]] = frozenset()
    _is_immutable: ClassVar[bool] = False
    # The source. TorchRL reads and replaces it in the instance dictionary under this name.
    _tensordict: Any

    @property
    def _source(self) -> Any:
        return self._tensordict

    @_source.setter
    def _source(self, source: Any) -> None:
        object.__setattr__(self, "_tensordict", source)

    @classmethod
    def _declare(cls, schema: Schema, may_hide: Collection[str] = ()) -> None:
        """Give a class that is being defined its schema, and an attribute for each field."""
        for name in schema.names:
            _check_name(schema, name, may_hide)
            owner = next((base for base in cls.__mro__ if name in vars(base)), None)
            found = None if owner is None else vars(owner)[name]
            inherited = owner is not cls and name not in inspect.get_annotations(cls)
            is_core_member = owner is not None and issubclass(Declared, owner)
            is_property = isinstance(found, property) and not is_core_member
            if not (is_property and (inherited or owner is cls)):
                setattr(cls, name, _field_property(name))
        cls._schema = schema
        plain = () if cls._is_immutable or schema.options.autocast else schema.names
        cls._direct = frozenset(name for name in plain if _is_field_property(getattr(cls, name)))
        register_pytree(cls)

    @classmethod
    def _around(cls, source: Any) -> Self:
        """Return an instance over ``source``. Nothing is checked, and no code of the class runs."""
        node = object.__new__(cls)
        object.__setattr__(node, "_tensordict", source)
        return node

    def _field_value(self, name: str) -> Any:
        """Return what the attribute of a field gives."""
        raise NotImplementedError

    def _assign(self, name: str, value: Any) -> None:
        """Do what assigning to the attribute of a field does."""
        raise NotImplementedError

    def validate(self) -> Self:
        """Check the fields against their jaxtyping annotations, and return this container.

        An annotation covers the whole tensor, batch dimensions included. A named dimension has one
        size in all the fields of an instance. Typed containers further down are checked too, each
        with its own names. A required field has to be set.

        Raises:
            ValidationError: With every field at fault.
            ImportError: If jaxtyping is not installed.

        Examples:
            >>> import torch
            >>> from jaxtyping import Float
            >>> from tensordict_typed import TypedTensorDict
            >>> class Rays(TypedTensorDict):
            ...     origin: Float[torch.Tensor, "n 3"]
            ...     length: Float[torch.Tensor, "n"]
            >>> Rays(origin=torch.zeros(5, 2), length=torch.ones(5)).validate()
            Traceback (most recent call last):
                ...
            tensordict_typed._validation.ValidationError: Rays has 1 invalid field(s):
              'origin': expected Float[Tensor, 'n 3'], got torch.float32 of shape [5, 2]
        """
        validate(self)
        return self

    def _set_attribute(self, name: str, value: Any) -> None:
        is_field = name in self._schema.fields
        # The operations keep their own state in attributes with an underscore.
        if is_field or not name.startswith("_"):
            self._check_mutable(name, "assign to")
            if not is_field and not hasattr(getattr(type(self), name, None), "__set__"):
                raise self._schema.unknown_field(name)
        object.__setattr__(self, name, value)

    def _check_mutable(self, name: str, verb: str) -> None:
        if self._is_immutable:
            raise dataclasses.FrozenInstanceError(f"cannot {verb} field {name!r}")

    def _find_attribute(self, name: str) -> Any:
        """Return a member that only the backend has, such as ``stack_dim`` or ``close``."""
        cls = type(self)
        if name.startswith("_") and name not in self._schema.fields:
            raise AttributeError(f"{cls.__name__!r} object has no attribute {name!r}")
        if hasattr(cls, name):
            # A property failed, and Python has dropped its error. Get that error again.
            return object.__getattribute__(self, name)
        if hasattr(self._tensordict, name):
            return getattr(self._tensordict, name)
        raise AttributeError(
            f"{cls.__name__!r} object has no attribute or field {name!r}. "
            + self._schema.hint_for(name)
        )

    # Hidden from type checkers, which would otherwise accept any misspelt attribute.
    if not TYPE_CHECKING:

        def __getattr__(self, name):
            return self._find_attribute(name)

        def __setattr__(self, name, value):
            if type(value) is Tensor and name in self._direct:
                source = self._tensordict
                if type(source) is TensorDict and source._set_tensor(name, value):
                    return
            self._set_attribute(name, value)

        def __delattr__(self, name):
            self._check_mutable(name, "delete")
            object.__delattr__(self, name)

        def __getitem__(self, index):
            if type(index) is int:
                return self._wrap(self._tensordict[index])
            return super().__getitem__(index)


def _check_name(schema: Schema, name: str, may_hide: Collection[str]) -> None:
    if name.startswith("_"):
        if hasattr(Declared, name) or name in ("_tensordict", "_schema"):
            raise AttributeError(f"{schema.title} cannot have a field {name!r}: that is reserved.")
    elif hasattr(TensorCollection, name) and not (schema.options.shadow or name in may_hide):
        raise AttributeError(
            f"The field {name!r} of {schema.title} shadows the tensordict attribute of that name. "
            "Rename it, or define the class with shadow=True."
        )
