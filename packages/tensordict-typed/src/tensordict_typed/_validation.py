"""Checks the fields of a typed container against their annotations."""

from __future__ import annotations

import numbers
import sys
import typing
import warnings
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from torch import Tensor

from tensordict_core.backend import Node, class_of, is_branch, walk
from tensordict_keys import NestedKey, shortest_key
from tensordict_typed._annotations import runtime_class
from tensordict_typed._schema import Field, Schema

Problems = dict[tuple[str, ...], str]


class ValidationError(TypeError, ValueError):
    """Some fields contradict their annotations.

    Args:
        title: The name of the class.
        problems: What is wrong, by the key of each field at fault.

    Attributes:
        problems: As given.
    """

    def __init__(self, title: str, problems: dict[NestedKey, str]) -> None:
        super().__init__(title, problems)
        self.problems = problems

    def __str__(self) -> str:
        lines = [f"  {key!r}: {problem}" for key, problem in self.problems.items()]
        return "\n".join([f"{self.args[0]} has {len(lines)} invalid field(s):", *lines])


def validate(root: Any) -> None:
    """Raise ``ValidationError`` if a field of ``root``, or of a typed class in it, is invalid."""
    if problems := _problems_in(root):
        by_key: dict[NestedKey, str] = {shortest_key(path): p for path, p in problems.items()}
        raise ValidationError(type(root).__name__, by_key)


def _problems_in(node: Any) -> Problems:
    problems: Problems = {}
    for path, level in walk(node):
        if is_branch(level) and isinstance(schema := getattr(type(level), "_schema", None), Schema):
            # The members of a lazy stack are numbered, and have no key of their own.
            prefix = tuple([key for key in path if isinstance(key, str)])
            problems |= {prefix + key: p for key, p in _own_problems(level, schema).items()}
    return problems


def _own_problems(node: Any, schema: Schema) -> Problems:
    problems: Problems = {}
    shaped = []
    for name, field in schema.fields.items():
        entries = _stored(node, name)
        if any(entry is None for entry in entries) and not _may_be_unset(field, node):
            some = any(entry is not None for entry in entries)
            problems[(name,)] = "it is not set in every member" if some else "it is not set"
        elif not field.hints and field.evaluate({}) is None:
            warnings.warn(
                f"validate() skips the field {name!r} of {field.owner.__name__}: its "
                f"annotation {field.annotation!r} cannot be evaluated at run time.",
                stacklevel=5,
            )
        elif name in node._keys() and any(map(_is_array_hint, field.hints)):
            shaped.append(field)
        # The members of a lazy stack hold one item each of what was given as a list.
        elif node._stack_dim is None or not any(map(_is_sequence_hint, field.hints)):
            for entry in entries:
                if entry is not None:
                    problems |= {(name, *at): p for at, p in _misfit(entry, field.hints).items()}
    if shaped:
        found = _ShapeChecker(node, sys.modules["jaxtyping"]).check(shaped)
        problems |= {(name,): problem for name, problem in found.items()}
    order = {name: position for position, name in enumerate(schema.names)}
    problems = dict(sorted(problems.items(), key=lambda item: order[item[0][0]]))
    if node._is_tensorclass:
        problems |= {(key,): "it is not a field" for key in node._all_keys() if key not in order}
    return problems


def _stored(node: Any, name: str) -> list[Any]:
    """Return the entry, or that of each member of a lazy stack. No tensor is read from a file."""
    if node._stack_dim is not None:
        return [entry for member in node._members() for entry in _stored(member, name)]
    entry = node._describe(name)
    is_unread_object = not isinstance(entry, Node) and issubclass(class_of(entry), Node)
    return [node._get(name) if is_unread_object else entry]


def _may_be_unset(field: Field, node: Any) -> bool:
    # The field of a tensorclass then reads as None, whatever its default.
    return may_be_none(field) if node._is_tensorclass else not field.required


def may_be_none(field: Field) -> bool:
    """Tell whether the annotation or the default of a field allows ``None``."""
    if not field.required and field.default is None and field.factory is None:
        return True
    return not field.settled().hints or any(_allows(hint, None) for hint in field.hints)


def _misfit(entry: Any, hints: tuple[Any, ...]) -> Problems:
    """Return what is wrong with an entry, or nothing if one of ``hints`` allows it."""
    if is_branch(entry):
        return _level_misfit(entry, hints)
    if isinstance(entry, Node):
        objects: Any = entry
        if any(_is_subclass(type(entry), runtime_class(hint)) for hint in hints):
            return {}
        if not objects._is_shared_object and any(map(_is_sequence_hint, hints)):
            return {}
        cells = [objects.data] if objects._is_shared_object else objects._flat()
        wrong = [cell for cell in cells if not any(_allows(hint, cell) for hint in hints)]
        return _expected(hints, f"a value of type {type(wrong[0]).__name__}") if wrong else {}
    for hint in hints:
        cls = runtime_class(hint)
        # Numbers and lists of them are stored as tensors.
        was_cast = _is_subclass(cls, (numbers.Number, np.generic)) or _is_sequence_hint(hint)
        if cls is None or was_cast or _is_subclass(class_of(entry), cls):
            return {}
    return _expected(hints, "a tensor")


def _level_misfit(level: Any, hints: tuple[Any, ...]) -> Problems:
    found = None
    for cls in map(runtime_class, hints):
        schema = getattr(cls, "_schema", None)
        if cls is None or _is_subclass(type(level), cls):
            return {}
        if isinstance(schema, Schema):
            if not hasattr(level, "_schema"):
                found = _own_problems(typing.cast(Any, cls)._around(level), schema)
                if not found:
                    return {}
        elif issubclass(cls, Mapping) or (issubclass(cls, Node) and not cls._is_objects):
            return {}
    return found or _expected(hints, f"a {type(level).__name__}")


def _allows(hint: Any, value: Any) -> bool:
    """Tell whether a Python value is of the class that a hint names. Its items are not checked."""
    if typing.get_origin(hint) is typing.Literal:
        return any(type(value) is type(one) and value == one for one in typing.get_args(hint))
    cls = runtime_class(hint)
    if cls is None or (cls in (float, complex) and isinstance(value, numbers.Real)):
        return True
    if typing.is_typeddict(cls):
        return isinstance(value, Mapping)
    return _is_subclass(type(value), cls)


def _is_subclass(cls: Any, base: Any) -> bool:
    if cls is None or base is None:
        return False
    try:
        return issubclass(cls, base)
    except TypeError:  # A protocol that cannot be tested at run time.
        return True


def _is_sequence_hint(hint: Any) -> bool:
    cls = runtime_class(hint)
    return _is_subclass(cls, Collection) and not _is_subclass(
        cls, (str, bytes, Mapping, Tensor, Node)
    )


def _is_array_hint(hint: Any) -> bool:
    # A class with such a hint has imported jaxtyping.
    base = getattr(sys.modules.get("jaxtyping"), "AbstractArray", None)
    return isinstance(hint, type) and _is_subclass(hint, base)


def _expected(hints: tuple[Any, ...], got: str) -> Problems:
    names = [hint.__name__ if isinstance(hint, type) else str(hint) for hint in hints]
    return {(): f"expected {' or '.join(names).replace('NoneType', 'None')}, got {got}"}


class _ShapeChecker:
    """Checks the jaxtyping hints of one instance, which share the sizes of named dimensions."""

    def __init__(self, node: Any, jaxtyping: Any) -> None:
        self.node = node
        self.jaxtyping = jaxtyping
        self.passed: list[tuple[str, Any, Any]] = []

    def check(self, fields: list[Field]) -> dict[str, str]:
        problems: dict[str, str | None] = {}
        later = []
        with self.jaxtyping.jaxtyped("context"):
            for field in fields:
                try:
                    problems[field.name] = self.problem_of(field)
                except self.jaxtyping.AnnotationError:
                    # A size such as "n+1" has to wait for the field that gives n.
                    later.append(field)
            for field in later:
                try:
                    problems[field.name] = self.problem_of(field)
                except self.jaxtyping.AnnotationError:
                    problems[field.name] = "its shape uses a dimension that no valid field gives"
        return {name: problem for name, problem in problems.items() if problem}

    def problem_of(self, field: Field) -> str | None:
        arrays = [hint for hint in field.hints if _is_array_hint(hint)]
        try:
            value = self.node._field_value(field.name)
        except RuntimeError as error:
            return f"it cannot be read as one tensor ({error})"
        for hint in arrays:
            if isinstance(value, hint):
                self.passed.append((field.name, value, hint))
                return None
        others = tuple(hint for hint in field.hints if hint not in arrays)
        if others and not any(_misfit(entry, others) for entry in _stored(self.node, field.name)):
            return None
        expected = " or ".join(hint.__name__ for hint in arrays)
        return f"expected {expected}, got {_describe(value)}{self.conflict(value, arrays)}"

    def conflict(self, value: Any, arrays: list[Any]) -> str:
        """Name the earlier field that disagrees with a value which would pass on its own."""
        for hint in arrays:
            if self.holds((value, hint)):
                for name, other, other_hint in self.passed:
                    if self.holds((other, other_hint)) and not self.holds(
                        (other, other_hint), (value, hint)
                    ):
                        return f", which disagrees with {name!r}, {_describe(other)}"
        return ""

    def holds(self, *pairs: tuple[Any, Any]) -> bool:
        with self.jaxtyping.jaxtyped("context"):
            try:
                return all(isinstance(value, hint) for value, hint in pairs)
            except self.jaxtyping.AnnotationError:
                return False


def _describe(value: Any) -> str:
    if is_branch(value) or not hasattr(value, "dtype") or not hasattr(value, "shape"):
        return f"a value of type {type(value).__name__}"
    return f"{value.dtype} of shape {list(value.shape)}"
