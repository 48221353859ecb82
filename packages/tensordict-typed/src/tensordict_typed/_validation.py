"""Checks the fields of a typed container against their jaxtyping annotations."""

from __future__ import annotations

import warnings
from typing import Any

from tensordict_core.backend import is_branch, optional_import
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
    jaxtyping = optional_import("jaxtyping", "the jaxtyping extra of tensordict-typed")
    problems = _problems_in(root, jaxtyping)
    if problems:
        by_key: dict[NestedKey, str] = {
            shortest_key(path): problem for path, problem in problems.items()
        }
        raise ValidationError(type(root).__name__, by_key)


def _problems_in(node: Any, jaxtyping: Any) -> Problems:
    problems: Problems = {}
    schema = getattr(type(node), "_schema", None)
    if isinstance(schema, Schema):
        found = _Checker(node, jaxtyping).check(list(schema.fields.values()))
        problems = {(name,): found[name] for name in schema.names if name in found}
    for key, entry in node._layout().items():
        if is_branch(entry):
            # The members of a lazy stack are numbered, and have no key of their own.
            prefix = (key,) if isinstance(key, str) else ()
            problems |= {prefix + path: p for path, p in _problems_in(entry, jaxtyping).items()}
    return problems


class _Checker:
    """Checks one instance. Its fields share the sizes of the named dimensions."""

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
        if not field.hints and field.evaluate({}) is None:
            warnings.warn(
                f"validate() skips the field {field.name!r} of {field.owner.__name__}: its "
                f"annotation {field.annotation!r} cannot be evaluated at run time.",
                stacklevel=2,
            )
            return None
        arrays = [hint for hint in field.hints if self.is_array_hint(hint)]
        if field.name not in self.node._keys():
            may_be_none = self.node._is_tensorclass and (not arrays or type(None) in field.hints)
            return "it is not set" if field.required and not may_be_none else None
        if not arrays:
            return None
        try:
            value = self.node._field_value(field.name)
        except RuntimeError as error:
            return f"it cannot be read as one tensor ({error})"
        for hint in arrays:
            if isinstance(value, hint):
                self.passed.append((field.name, value, hint))
                return None
        others = [runtime_class(hint) for hint in field.hints if hint not in arrays]
        if any(other is None or isinstance(value, other) for other in others):
            return None
        expected = " or ".join(hint.__name__ for hint in arrays)
        return f"expected {expected}, got {_describe(value)}{self.conflict(value, arrays)}"

    def is_array_hint(self, hint: Any) -> bool:
        return isinstance(hint, type) and issubclass(hint, self.jaxtyping.AbstractArray)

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
