"""What both kinds of typed class share: fields as attributes, over any container.

- An instance holds nothing but its source, so wrapping and unwrapping copy nothing.
- The methods of ``object`` are spelt out at each use, since ``torch.compile`` knows no alias.
- A fast path takes a plain tensor in a dense source, and hands anything else to the general one.
"""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Callable, Collection, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, Self

import torch
from torch import Size, Tensor

from tensordict_core import TensorCollection, TensorDict
from tensordict_core.backend import (
    ExclusiveKeysError,
    MixedKindsError,
    Wrapper,
    allocate,
    is_branch,
    register_pytree,
)
from tensordict_keys import is_key
from tensordict_typed._schema import Schema
from tensordict_typed._validation import validate


def _field_property(name: str, unwraps: bool) -> property:
    def read_entry(self: Declared) -> Any:
        try:
            return self._tensordict._data[name]
        except (KeyError, TypeError):  # It is not set, or the source has no dictionary.
            pass
        return self._field_value(name)

    def read_plain_value(self: Declared) -> Any:
        try:
            if type(value := self._tensordict._data[name]) is Tensor:
                return value
        except (KeyError, TypeError):
            pass
        return self._field_value(name)

    def write(self: Declared, value: Any) -> None:
        self._set_field(name, value)

    def delete(self: Declared) -> None:
        self._tensordict.exclude(name, inplace=True)

    read = read_plain_value if unwraps else read_entry
    return property(read, write, delete, f"The field ``{name}``.")


def _is_field_property(attribute: Any) -> bool:
    # A subclass of property would tell more simply, but beartype cannot decorate one.
    return getattr(attribute.fget, "__module__", None) == __name__


def _of_source(name: str) -> Any:
    """Return a property that stands for a member of the wrapped container."""
    doc = f"``{name}`` of the wrapped container, if it has that member."
    return property(lambda self: getattr(self._tensordict, name), doc=doc)


class Declared(Wrapper):
    """A container with a schema."""

    _schema: ClassVar[Schema]
    __expected_keys__: ClassVar[frozenset[str]]
    _takes_twins = True
    # The fields that the author has put no property in front of, and those of them that take a
    # tensor as it is.
    _plain: ClassVar[frozenset[str]] = frozenset()
    _direct: ClassVar[frozenset[str]] = frozenset()
    _is_immutable: ClassVar[bool] = False
    _finishes_results: ClassVar[bool] = False
    # The instance's own copies of the defaults that it has shown without storing them.
    _own_defaults: Mapping[str, Any] = {}

    # A ``__getattr__`` would forward these too, but it slows down every attribute of the class.
    stack_dim = _of_source("stack_dim")
    stack_dim_name = _of_source("stack_dim_name")
    tensordicts = _of_source("tensordicts")
    append = _of_source("append")
    extend = _of_source("extend")
    insert = _of_source("insert")
    get_nestedtensor = _of_source("get_nestedtensor")
    close = _of_source("close")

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
                setattr(cls, name, _field_property(name, cls._is_tensorclass))
        cls._schema, cls.__expected_keys__ = schema, frozenset(schema.names)
        cls._plain = frozenset(k for k in schema.names if _is_field_property(getattr(cls, k)))
        cls._direct = frozenset() if cls._is_immutable or schema.options.autocast else cls._plain
        register_pytree(cls)

    @classmethod
    def _declares(cls, keys: Collection[str]) -> bool:
        return set(cls._schema.required) <= set(keys) <= set(cls._schema.names)

    @classmethod
    def _around(cls, source: Any) -> Self:
        """Return an instance over ``source``. Nothing is checked, and no code of the class runs."""
        node: Self = allocate(cls)
        object.__setattr__(node, "_tensordict", source)
        return node

    def _wrap(self, source: Any) -> Self:
        cls = type(self)
        # A lazy stack may have been given members of this class.
        if type(source) is cls:
            return source
        node: Self = allocate(cls)
        object.__setattr__(node, "_tensordict", source)
        if cls._finishes_results:
            self._finish_result(node)
        return node

    def _finish_result(self, result: Self) -> None:
        """Give the result of an operation on this instance what its source does not hold."""
        if self._tensordict._remote:
            self._restore_nested(result._tensordict)

    @classmethod
    def _adopt(cls, dense: Any) -> Any:
        """Give loaded data this class and the nested ones that it declares. No user code runs."""
        node = dense if isinstance(dense, cls) else cls._around(dense._unwrapped())
        node._restore_nested(node._tensordict)
        return node

    @classmethod
    def _restore_nested(cls, source: Any) -> None:
        """Put the declared classes on the levels of a tree that nobody else holds yet."""
        if source._remote or not cls._schema.may_nest:
            return
        if source._stack_dim is not None:
            for member in source._members():
                cls._restore_nested(member._unwrapped())
            return
        for name, field in cls._schema.fields.items():
            if hasattr(field.container, "_schema") and is_branch(entry := source._describe(name)):
                if (target := cls._declared_class(name, entry)) is not None:
                    source._put(name, target._adopt(entry))
                elif isinstance(entry, Declared):
                    entry._restore_nested(entry._tensordict)

    @classmethod
    def _declared_class(cls, name: str, entry: Any) -> Any | None:
        """Return the typed class of a field, if ``entry`` is a level that lacks it and suits it."""
        field = cls._schema.fields.get(name)
        target: Any = field and field.container
        if not (hasattr(target, "_schema") and is_branch(entry)) or isinstance(entry, target):
            return None
        # The class of a script has a twin once that script is imported.
        if isinstance(entry, Declared) and type(entry).__name__ != target.__name__:
            return None
        fits = all(key in target._schema.fields for key in entry._all_keys())
        return target if fits or not target._is_tensorclass else None

    def _as_declared(self, name: str, value: Any) -> Any:
        """Put its class on a level of a file or a store, which cannot hold the instance."""
        if not (self._schema.may_nest and self._tensordict._remote):
            return value
        target = self._declared_class(name, value)
        return value if target is None else target._around(value._unwrapped())

    def _model_of(self, items: list[Any]) -> Any:
        # No instance is to become one of a class that it is not.
        classes = {type(item) for item in items if isinstance(item, Declared)}
        if len(classes) == 1:
            return self
        for item in items:
            if type(item) in classes and all(issubclass(cls, type(item)) for cls in classes):
                return item
        if not any(cls._is_tensorclass for cls in classes):
            return self._unwrapped()
        raise MixedKindsError(
            f"Cannot join instances of different classes: {sorted(c.__name__ for c in classes)}. "
            "Convert them with to_tensordict(), or keep them as they are with lazy_stack()."
        )

    def _stack(self, items: list[Any], dim: int, lazily_if_needed: bool = False) -> Any:
        try:
            return super()._stack(items, dim, lazily_if_needed)
        except MixedKindsError:
            if not lazily_if_needed:
                raise
        return self._stack_lazily(items, dim)

    def _field_value(self, name: str) -> Any:
        """Return what the attribute of a field gives."""
        raise NotImplementedError

    def _set_field(self, name: str, value: Any) -> None:
        """Do what assigning to the attribute of a field does."""
        raise NotImplementedError

    def validate(self) -> Self:
        """Check the fields against their annotations, and return this container.

        A required field has to be set, and each value has to be of the declared kind: a tensor, a
        container or a Python class. A nested level is checked against the class that is declared
        for it, even if it came as a plain tensordict.

        A jaxtyping annotation also checks the dtype and the whole shape, batch dimensions included.
        A named dimension has one size in all the fields of an instance.

        Raises:
            ValidationError: With every field at fault.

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
            if not is_field and not _is_settable(getattr(type(self), name, None)):
                raise self._schema.unknown_field(name)
        if name in self._plain:
            self._set_field(name, value)
        else:
            object.__setattr__(self, name, value)

    def _check_mutable(self, name: str, verb: str) -> None:
        if self._is_immutable:
            raise dataclasses.FrozenInstanceError(f"cannot {verb} field {name!r}")

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if func is torch.stack and len(args) == 1 and not kwargs and type(args[0][0]) is cls:
            items, sources = args[0], []
            first = items[0]._tensordict
            size = first._batch_size
            for item in items:
                if type(item) is cls and item._tensordict._batch_size == size:
                    sources.append(item._tensordict)
            if type(first) is TensorDict and len(sources) == len(items):
                size = Size((len(items), *size))
                try:
                    return items[0]._wrap(first._joined(sources, func, 0, size))
                except ExclusiveKeysError:
                    pass  # A field may be ``None`` in some, which the general way takes.
        return super().__torch_function__(func, types, args, kwargs)

    # Hidden from type checkers, which would otherwise accept any misspelt attribute.
    if not TYPE_CHECKING:

        def __setattr__(self, name, value):
            if type(value) is Tensor and name in self._direct:
                source = self._tensordict
                if type(source) is TensorDict and not source._locked:
                    size = source._batch_size
                    try:
                        if (
                            value.shape[0] == size[0]
                            if len(size) == 1
                            else value.shape[: len(size)] == size
                        ) and (source._device is None or value.device == source._device):
                            source._data[name] = value
                            return
                    except (IndexError, RuntimeError):  # It is a scalar, or a nested tensor.
                        pass
            self._set_attribute(name, value)

        def __delattr__(self, name):
            self._check_mutable(name, "delete")
            object.__delattr__(self, name)

        def __getitem__(self, index):
            source = self._tensordict
            if type(source) is TensorDict:
                if type(index) is int and (row := source._first_rows(index)) is not None:
                    return self._wrap(row)
                if not is_key(index):
                    return self._wrap(source[index])
            return super().__getitem__(index)


def _is_settable(member: object) -> bool:
    return isinstance(member, property) or hasattr(member, "__set__")


def _check_name(schema: Schema, name: str, may_hide: Collection[str]) -> None:
    if name.startswith("_"):
        if hasattr(Declared, name) or name in ("_tensordict", "_schema"):
            raise AttributeError(f"{schema.title} cannot have a field {name!r}: that is reserved.")
    elif hasattr(TensorCollection, name) and not (schema.options.shadow or name in may_hide):
        raise AttributeError(
            f"The field {name!r} of {schema.title} shadows the tensordict attribute of that name. "
            "Rename it, or define the class with shadow=True."
        )
