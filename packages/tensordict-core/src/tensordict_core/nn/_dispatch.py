"""Lets a function over a tensordict be called with plain tensors too."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from inspect import Parameter
from typing import Any

from tensordict_core import TensorCollection, TensorDict
from tensordict_core._arguments import NO_DEFAULT
from tensordict_core.nn._keys import DISCARD
from tensordict_core.nn._modes import dispatching
from tensordict_keys import NestedKey, key_path


class dispatch:
    """Decorates a function or method of a tensordict, so that it also takes and returns tensors.

    A call that starts with a tensordict goes through untouched. In any other call, the arguments
    fill the input keys in order or by name, and the entries at the output keys come back: one
    value, or a tuple of several. Arguments that match no key are handed on.

    Args:
        separator: Joins the parts of a nested key into the name of its argument.
        source: The input keys, or the name of the module's attribute that has them.
        dest: The output keys, likewise.
        auto_batch_size: Give the tensordict the leading dimensions that the inputs share.

    Raises:
        RuntimeError: If the function's first parameter is not called ``tensordict``, or a call
            gives one input both by position and by name.

    Examples:
        >>> import torch
        >>> from tensordict.nn import dispatch
        >>> @dispatch(source=[("box", "width"), ("box", "height")], dest=["area"])
        ... def area(tensordict):
        ...     box = tensordict["box"]
        ...     return tensordict.set("area", box["width"] * box["height"])
        >>> area(torch.tensor(2.0), box_height=torch.tensor(4.0))
        tensor(8.)
    """

    def __new__(cls, separator: Any = "_", *args: Any, **kwargs: Any) -> Any:
        # ``@dispatch`` with no parentheses passes the function as the first argument.
        return cls()(separator) if callable(separator) else super().__new__(cls)

    def __init__(
        self,
        separator: str = "_",
        source: str | Sequence[NestedKey] = "in_keys",
        dest: str | Sequence[NestedKey] = "out_keys",
        auto_batch_size: bool = True,
    ) -> None:
        self.separator = separator
        self.source = source
        self.dest = dest
        self.auto_batch_size = auto_batch_size

    def __call__(self, func: Callable[..., Any]) -> Callable[..., Any]:
        """Return ``func`` with both ways to call it."""
        names = list(inspect.signature(func).parameters)
        start = 1 if names[:1] == ["self"] else 0
        if names[start : start + 1] != ["tensordict"]:
            raise RuntimeError(
                f"dispatch needs a first parameter named 'tensordict', but {func} has {names}."
            )
        if not start and (isinstance(self.source, str) or isinstance(self.dest, str)):
            raise RuntimeError(f"{func} is no method: give source and dest as lists of keys.")

        @functools.wraps(func)
        def call(*args: Any, **kwargs: Any) -> Any:
            if len(args) > start and isinstance(args[start], TensorCollection):
                return func(*args, **kwargs) if kwargs else func(*args)
            return self._call_with_values(func, args[:start], args[start:], kwargs)

        # ``torch.export`` binds its inputs to this, and a call by keywords has no tensordict.
        call.__signature__ = _with_optional(inspect.signature(func), start)  # type: ignore[attr-defined]
        return call

    def _call_with_values(
        self,
        func: Callable[..., Any],
        owner: tuple[Any, ...],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Any:
        if not dispatching.get():
            return func(*owner, *args, **kwargs)
        source = _keys_of(owner, self.source)
        if "tensordict" in kwargs and "tensordict" not in source:
            return func(*owner, *args, **kwargs)
        names = [self.separator.join(key_path(key)) for key in source]
        for name in names[: len(args)]:
            if name in kwargs:
                raise RuntimeError(f"Duplicated argument in args and kwargs: {name!r}.")
        values = [*args[: len(source)], *[kwargs.get(name) for name in names[len(args) :]]]
        inputs = TensorDict({k: v for k, v in zip(source, values, strict=True) if v is not None})
        if self.auto_batch_size:
            inputs.auto_batch_size_()
        others = {name: value for name, value in kwargs.items() if name not in names}
        result = func(*owner, inputs, *args[len(source) :], **others)
        outputs = tuple([result[key] for key in _keys_of(owner, self.dest) if key != DISCARD])
        return outputs[0] if len(outputs) == 1 else outputs


def _with_optional(signature: inspect.Signature, start: int) -> inspect.Signature:
    """Return a signature that also fits the calls on tensors."""
    parameters = list(signature.parameters.values())
    for at, each in enumerate(parameters[start:], start):
        if each.kind is each.POSITIONAL_OR_KEYWORD and each.default is each.empty:
            parameters[at] = each.replace(default=NO_DEFAULT)
    kinds = [each.kind for each in parameters]
    for kind, name in ((Parameter.VAR_POSITIONAL, "_inputs"), (Parameter.VAR_KEYWORD, "_named")):
        if kind not in kinds:
            parameters.append(Parameter(name, kind))
    return signature.replace(parameters=sorted(parameters, key=lambda each: each.kind))


def _keys_of(owner: tuple[Any, ...], keys: str | Sequence[NestedKey]) -> list[NestedKey]:
    return list(getattr(owner[0], keys) if isinstance(keys, str) else keys)
