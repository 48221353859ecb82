"""Turns the annotation of a field, which may be a string, into the types that it allows."""

from __future__ import annotations

import inspect
import re
import sys
import types
import typing
from collections.abc import Mapping
from typing import Annotated, Any, NotRequired, Required, Union

import torch

_NOT_REQUIRED = re.compile(r"""["']?(\w+\.)*NotRequired\[""")
# Their frames lie between a class statement and the code that reads the class.
_CLASS_MACHINERY = frozenset({"abc", "types", "typing", __name__.partition(".")[0]})


def resolve(annotation: object, owner: type, scope: Mapping[str, object]) -> Any:
    """Evaluate the strings in an annotation that ``owner`` declares.

    Returns:
        The type hint, or ``None`` if it names something that does not exist at run time.
    """
    module = sys.modules.get(owner.__module__)
    holder = types.SimpleNamespace(__annotations__={"field": annotation})
    try:
        hints = typing.get_type_hints(
            holder,
            vars(module) if module else {},
            {**scope, owner.__name__: owner},
            include_extras=True,
        )
    except (NameError, AttributeError, TypeError, SyntaxError):
        return None
    return hints["field"]


def defining_scope() -> Mapping[str, object]:
    """Return the names that the running class statement can see, besides those of its module."""
    frame = inspect.currentframe()
    while frame is not None:
        name = str(frame.f_globals.get("__name__"))
        in_module = getattr(sys.modules.get(name), "__dict__", None) is frame.f_globals
        is_machinery = in_module and name.partition(".")[0] in _CLASS_MACHINERY
        if not is_machinery and frame.f_code.co_name != "__init_subclass__":
            if not in_module:  # A doctest, for one, has globals of its own.
                return {**frame.f_globals, **frame.f_locals}
            return {} if frame.f_locals is frame.f_globals else dict(frame.f_locals)
        frame = frame.f_back
    return {}


def alternatives(hint: Any) -> tuple[Any, ...]:
    """Return the members of a union, without ``Annotated``, ``Required`` and ``NotRequired``."""
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin in (Annotated, Required, NotRequired):
        return alternatives(arguments[0])
    if origin in (Union, types.UnionType):
        return tuple(member for argument in arguments for member in alternatives(argument))
    return (hint,)


def is_not_required(annotation: object, hint: Any) -> bool:
    """Tell whether a field is marked ``NotRequired``, even if its hint could not be resolved."""
    if hint is None and isinstance(annotation, str):
        return _NOT_REQUIRED.match(annotation) is not None
    hint = annotation if hint is None else hint
    while typing.get_origin(hint) is Annotated:
        hint = typing.get_args(hint)[0]
    return typing.get_origin(hint) is NotRequired


def runtime_class(hint: Any) -> type | None:
    """Return the class of the values that a hint stands for, if it names one."""
    # A jaxtyping hint is a class of its own that only describes instances of ``array_type``.
    found = getattr(hint, "array_type", None) or typing.get_origin(hint) or hint
    if isinstance(found, type(torch.FloatTensor)):  # These are no subclasses of ``Tensor``.
        return torch.Tensor
    return found if isinstance(found, type) and found is not Any else None
