"""The fields of a typed class, gathered once, when the class is defined.

- ``dataclasses`` decides what is a field, so ``ClassVar``, ``InitVar``, ``KW_ONLY`` and ``field``
  mean what they mean there. It works on a scratch class, which has no methods to mistake for
  defaults.
- Annotations are evaluated at once, so that compiled code never has to. One that names a class
  defined further down is tried again at its first use.
"""

from __future__ import annotations

import copy
import dataclasses
import inspect
from collections.abc import Collection, Mapping
from dataclasses import MISSING
from typing import Any

from torch import Tensor
from torch.compiler import is_compiling

from tensordict_core.backend import Node
from tensordict_keys import missing_key_error
from tensordict_typed._annotations import (
    alternatives,
    defining_scope,
    is_not_required,
    resolve,
    runtime_class,
)
from tensordict_typed._options import Options


class Field:
    """One declared field.

    Attributes:
        hints: The members of the annotation, or ``()`` while it cannot be evaluated.
        classes: The classes that ``hints`` name, but for ``NoneType``.
    """

    def __init__(self, spec: dataclasses.Field[Any], owner: type, scope: Mapping[str, object]):
        self.name = spec.name
        self.annotation = spec.type
        self.owner = owner
        self.has_default = spec.default is not MISSING
        self.default = spec.default if self.has_default else None
        self.factory = None if spec.default_factory is MISSING else spec.default_factory
        self.in_init = spec.init
        self.keyword_only = spec.kw_only is True
        self.hints: tuple[Any, ...] = ()
        self.classes: tuple[type, ...] = ()
        hint = self.evaluate(scope)
        self.pending = hint is None
        self.required = not (
            self.has_default or self.factory or not spec.init or is_not_required(spec.type, hint)
        )

    def evaluate(self, scope: Mapping[str, object]) -> Any:
        """Try to evaluate the annotation, and return the hint or ``None``."""
        hint = resolve(self.annotation, self.owner, scope)
        if hint is not None:
            self.hints = alternatives(hint)
            classes = [runtime_class(member) for member in self.hints]
            self.classes = tuple(c for c in classes if c is not None and c is not type(None))
        return hint

    def settled(self) -> Field:
        """Return this field, after one more try at an annotation that looked ahead."""
        if self.pending and not is_compiling():
            self.pending = False
            self.evaluate({})
        return self

    def initial_value(self) -> Any:
        """Return the value for an instance that was given none."""
        return own_copy(self.default) if self.factory is None else self.factory()

    @property
    def container(self) -> Any | None:
        """The container class that this field is annotated with, if it allows nothing else."""
        classes = self.settled().classes
        if len(classes) == 1 and issubclass(classes[0], Node) and not classes[0]._is_objects:
            return classes[0]
        return None


def own_copy(default: Any) -> Any:
    """Copy a default that can be changed in place. ``dataclasses`` refuses lists and the like."""
    if isinstance(default, Node):
        return default._map(own_copy, objects=lambda column: column._deep_copy())
    if not isinstance(default, Tensor):
        return default
    # A clone of a parameter is none, and would send its gradient to the default.
    return copy.deepcopy(default) if default.requires_grad and default.is_leaf else default.clone()


class Schema:
    """What a typed class declares.

    Attributes:
        template: A plain dataclass with the same fields.
        declared: The fields and the ``InitVar`` arguments.
        fields: The fields by name, inherited ones first.
        init_vars: The ``InitVar`` arguments, which go to ``__post_init__`` and are not stored.
        arguments: The names that the constructor takes, in order.
        is_plain: Whether the arguments are the fields, no more and no less.
        body: The body of the class as it was written, and ``keywords`` its class keywords. They
            let the decorator define it again.
    """

    def __init__(self, cls: type, options: Options, *, kw_only: bool, private: bool) -> None:
        """Read ``cls``. ``private`` says whether a name with an underscore can be a field."""
        self.title = cls.__name__
        self.options = options
        self.body = dict(vars(cls))
        self.keywords: dict[str, Any] = {}
        inherited = _inherited_specs(cls)
        self.template: Any = _template(cls, inherited, options.frozen, kw_only, private)
        specs = self.template.__dataclass_fields__
        stored = {spec.name for spec in dataclasses.fields(self.template)}
        taken = list(inspect.signature(self.template.__init__).parameters)[1:]
        scope = defining_scope()
        self.declared = declared = {
            name: _field(spec, cls, scope)
            for name, spec in specs.items()
            if name in stored or name in taken
        }
        self.fields = {name: field for name, field in declared.items() if name in stored}
        self.init_vars = {name: field for name, field in declared.items() if name not in stored}
        self.arguments = {name: declared[name] for name in taken}
        self.positional = tuple(name for name in taken if not declared[name].keyword_only)
        self.names = tuple(self.fields)
        fields = self.fields.values()
        self.required = tuple(f.name for f in fields if f.required)
        self.factories = tuple(f.name for f in fields if f.factory)
        self.none_by_default = tuple(f.name for f in fields if f.has_default and f.default is None)
        self.mutable_defaults = [f.name for f in fields if isinstance(f.default, (Tensor, Node))]
        self.may_nest = any(f.pending or hasattr(f.container, "_schema") for f in fields)
        self.is_plain = tuple(self.arguments) == self.names

    def missing(self, keys: Collection[str]) -> list[str]:
        """Return the required fields that are not among ``keys``."""
        return [name for name in self.required if name not in keys]

    def hint_for(self, name: str) -> str:
        """Return the end of an error about ``name``, which is not a field."""
        guesses = getattr(missing_key_error(name, self.fields, self.title), "__notes__", [])
        return " ".join([f"Its fields are {sorted(self.fields)}.", *guesses])

    def unknown_field(self, name: str) -> UnknownFieldError:
        """Return the error for a write to something that is not a field."""
        return UnknownFieldError(
            f"Cannot set the attribute {name!r}: {self.title} has no such field. "
            + self.hint_for(name)
        )


class UnknownFieldError(AttributeError, ValueError):
    """A name that is not a field. Callers catch either base class, by operation."""


def own_schema(cls: type) -> Schema | None:
    """Return the schema that ``cls`` itself declares, if it is a typed class."""
    found = vars(cls).get("_schema")
    return found if isinstance(found, Schema) else None


def inherited_options(cls: type) -> Options:
    """Return the options that the bases of ``cls`` set between them."""
    options = Options()
    for base in reversed(cls.__bases__):
        schema = getattr(base, "_schema", None)
        if isinstance(schema, Schema):
            options = options.overridden(**dict.fromkeys(schema.options.chosen(), True))
    return options


def _specs_of(cls: type) -> dict[str, dataclasses.Field[Any]]:
    schema = own_schema(cls)
    return dict(vars(schema.template if schema else cls).get("__dataclass_fields__", {}))


def _inherited_specs(cls: type) -> dict[str, dataclasses.Field[Any]]:
    return {name: spec for base in cls.__mro__[:0:-1] for name, spec in _specs_of(base).items()}


def _field(spec: dataclasses.Field[Any], cls: type, scope: Mapping[str, object]) -> Field:
    """Describe a field in the terms of the class that declared it."""
    for base in cls.__mro__[:0:-1]:
        if _specs_of(base).get(spec.name) is spec:
            schema = own_schema(base)
            if schema and spec.name in schema.fields:
                return schema.fields[spec.name]
            return Field(spec, base, scope)
    return Field(spec, cls, scope)


def _template(
    cls: type,
    inherited: dict[str, dataclasses.Field[Any]],
    frozen: bool,
    kw_only: bool,
    private: bool,
) -> Any:
    body = vars(cls)
    annotations = {
        name: annotation
        for name, annotation in inspect.get_annotations(cls).items()
        if private or not name.startswith("_")
    }
    # A new default without an annotation would otherwise hide the field behind a constant.
    for name, spec in inherited.items():
        if name in body and not hasattr(body[name], "__get__"):
            annotations.setdefault(name, spec.type)
    namespace: dict[str, Any] = {
        "__module__": cls.__module__,
        "__doc__": "-",
        "__annotations__": annotations,
    }
    for name in annotations:
        if name in body and not isinstance(body[name], property):
            namespace[name] = body[name]
        elif name in inherited and inherited[name].default is not MISSING:
            namespace[name] = inherited[name].default
    parent = type("Inherited", (_ROOTS[frozen],), {"__dataclass_fields__": inherited})
    scratch = type(cls.__name__, (parent,), namespace)
    return dataclasses.dataclass(repr=False, frozen=frozen, kw_only=kw_only)(scratch)


# A dataclass and its bases have to agree on being frozen.
_ROOTS = {
    frozen: dataclasses.make_dataclass("Root", [], frozen=frozen, init=False, repr=False, eq=False)
    for frozen in (False, True)
}
