"""Reads the options of a tensorclass and gives it its members, when the class is defined."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Callable
from typing import Any

from torch import Tensor

from tensordict_core.backend import NO_DEFAULT, FieldsForTorch, NoDefault
from tensordict_typed._casting import check_tensor_only
from tensordict_typed._construction import generated_init, opening_init
from tensordict_typed._dataclass_methods import skip_generated
from tensordict_typed._options import Options
from tensordict_typed._replay import names_in_post_init
from tensordict_typed._schema import Schema, inherited_options, own_schema
from tensordict_typed._storage import FieldStorage

CastFilter = Callable[[tuple[str, ...], Tensor], bool]


class Defined(FieldStorage):
    """Turns each subclass into a tensorclass as it is defined, ``TensorClass`` included."""

    def __init_subclass__(
        cls,
        *,
        autocast: bool | None = None,
        nocast: bool | None = None,
        tensor_only: bool | None = None,
        frozen: bool | None = None,
        shadow: bool | None = None,
        skip_post_init_on_rebuild: bool | None = None,
        cast_filter: CastFilter | NoDefault | None = NO_DEFAULT,
        kw_only: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init_subclass__(**kwargs)
        switches = autocast, nocast, tensor_only, frozen, shadow, skip_post_init_on_rebuild
        given = dict(zip(Options._fields, switches, strict=True))
        options = inherited_options(cls).overridden(**given)
        schema = Schema(cls, options, kw_only=kw_only, private=True)
        schema.keywords = {name: value for name, value in given.items() if value is not None}
        if kw_only:
            schema.keywords["kw_only"] = True
        if cast_filter is not NO_DEFAULT:
            schema.keywords["cast_filter"] = cast_filter
        _check_options(cls, schema)
        skip_generated(cls)
        for name, member in _members(cls, schema).items():
            setattr(cls, name, member)
        cls._declare(schema, may_hide=("data",))


def missing_attribute(self: Any, name: str) -> Any:
    """Serve as ``__getattr__``: loaded data gets the attributes of ``__post_init__`` when asked."""
    if hasattr(type(self), name):
        # A property failed, and Python has dropped its error.
        return object.__getattribute__(self, name)
    has_run = self._is_initialising or self._post_init_extras is not None
    if name in self._post_init_names and not has_run and not self._schema.init_vars:
        self._renew_attributes(())
        return object.__getattribute__(self, name)
    raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")


def _check_options(cls: type, schema: Schema) -> None:
    if schema.options.tensor_only:
        check_tensor_only(schema)
    for base in cls.__mro__[1:]:
        parent = own_schema(base)
        if parent and parent.fields and parent.options.frozen != schema.options.frozen:
            raise TypeError(
                f"{schema.title} and its base {parent.title} must both be frozen, or neither."
            )


def _members(cls: type, schema: Schema) -> dict[str, Any]:
    """Return what a class gets besides its fields."""
    template, options = schema.template, schema.options
    has_post_init = hasattr(cls, "__post_init__")
    has_own_setattr = inspect.getattr_static(cls, "__setattr__") is not FieldStorage.__setattr__
    has_own_init = "__init__" in vars(cls) or any(_writes_init(base) for base in cls.__mro__)
    has_own_code = has_own_init or has_own_setattr or has_post_init
    specs = dataclasses.fields(template)
    members = {
        "__dataclass_fields__": FieldsForTorch(template.__dataclass_fields__),
        "__dataclass_params__": template.__dataclass_params__,
        "__match_args__": vars(cls).get("__match_args__", template.__match_args__),
        "_hidden_fields": tuple(spec.name for spec in specs if not spec.repr),
        "_has_own_setattr": has_own_setattr,
        "_only_stores": not (has_own_code or options.frozen or options.autocast),
        "_is_immutable": options.frozen,
        "_has_post_init": has_post_init,
        "_finishes_results": has_post_init or schema.may_nest,
    }
    if has_post_init:
        members["_post_init_names"] = names_in_post_init(cls)
        if not hasattr(cls, "__getattr__"):
            members["__getattr__"] = missing_attribute
    if "__init__" in vars(cls):
        members["__init__"] = opening_init(vars(cls)["__init__"])
    elif inspect.get_annotations(cls) or not _inherits_written_init(cls):
        members["__init__"] = generated_init(schema)
    if options.frozen and schema.body.get("__hash__") is None:
        members["__hash__"] = _hash_of_fields
    if "cast_filter" in schema.keywords:
        members["_cast_filter"] = staticmethod(schema.keywords["cast_filter"])
    return members


def _inherits_written_init(cls: type) -> bool:
    return _writes_init(next(base for base in cls.__mro__ if "__init__" in vars(base)))


def _writes_init(cls: type) -> bool:
    schema = own_schema(cls)
    return schema is not None and "__init__" in schema.body


def _hash_of_fields(self: FieldStorage) -> int:
    return hash(tuple(self._field_value(name) for name in self._schema.names))
