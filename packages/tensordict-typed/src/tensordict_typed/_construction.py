"""Writes the constructor of each tensorclass."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from tensordict_core import TensorDict
from tensordict_core.backend import as_size, rebuilds_for_torch, took_tensors
from tensordict_typed._casting import storable
from tensordict_typed._flat import flat_source
from tensordict_typed._schema import Schema

_KEYWORDS = ("batch_size", "device", "names", "lock")
Init = Callable[..., None]
# A constructor's title, its arguments, the positional ones, and the fields that it stores. They
# are plain tuples, as ``torch.compile`` accepts nothing richer in the closure of a constructor.
Parameters = tuple[str, tuple[str, ...], tuple[str, ...], tuple[str, ...]]


def generated_init(schema: Schema) -> Init:
    """Return a constructor that takes the fields of ``schema``, as that of a dataclass does."""
    keywords = tuple(name for name in _KEYWORDS if name not in schema.arguments)
    takes_batch_size = "batch_size" in keywords
    names = schema.names if schema.is_plain else None
    title = f"{schema.title}.__init__"
    parameters = title, tuple(schema.arguments), schema.positional, schema.names

    @rebuilds_for_torch
    def __init__(self: Any, /, *args: Any, **values: Any) -> None:
        batch_size = values.pop("batch_size", None) if takes_batch_size else None
        if not args and tuple(values) == names and self._only_stores:
            source = flat_source(values, batch_size)
            if source is not None:
                object.__setattr__(self, "_tensordict", source)
                return
        if took_tensors(self, values):
            return
        given = _take(keywords, values)
        layout = batch_size, given.get("device"), given.get("names")
        extras: list[Any] = []
        if args or tuple(values) != names or not self._only_stores:
            values, extras = _bind(parameters, self._schema, args, values)
        _initialise(self, values, extras, layout, given.get("lock"))

    __init__.__qualname__ = title
    setattr(__init__, "__signature__", _signature(schema, keywords))  # noqa: B010
    return __init__


def opening_init(written: Init) -> Init:
    """Return a constructor that gives the instance its storage, and then runs the author's."""
    declared = inspect.signature(written).parameters
    keywords = tuple(name for name in _KEYWORDS if name not in declared)

    @functools.wraps(written)
    def __init__(self: Any, /, *args: Any, **values: Any) -> None:
        fields = self._schema.fields
        given = _take([name for name in keywords if name not in fields], values)
        layout = given.get("batch_size"), given.get("device"), given.get("names")
        if self._is_initialising:
            _lay_out_again(self, *layout, given.get("lock"))
            written(self, *args, **values)
            return
        object.__setattr__(self, "_tensordict", TensorDict(None, *layout))
        object.__setattr__(self, "_is_initialising", True)
        object.__setattr__(self, "_lock_at_end", given.get("lock", self._is_immutable))
        for name, field in fields.items():
            if field.has_default or field.factory:
                self._set_field(name, field.initial_value())
        written(self, *args, **values)
        object.__setattr__(self, "_is_initialising", False)
        if self._lock_at_end:
            self._lock()

    return __init__


def _take(keywords: Sequence[str], values: dict[str, Any]) -> dict[str, Any]:
    return {name: values.pop(name) for name in keywords if name in values}


def _initialise(
    self: Any, values: dict[str, Any], extras: list[Any], layout: tuple[Any, Any, Any], lock: Any
) -> None:
    if self._is_initialising:
        _lay_out_again(self, *layout, lock)
        _assign_each(self, values)
        self._run_post_init(extras)
        return
    _store(self, values, *layout)
    self._run_post_init(extras)
    if lock or (lock is None and self._is_immutable):
        self._lock()


def _bind(
    parameters: Parameters, schema: Schema, args: tuple[Any, ...], given: dict[str, Any]
) -> tuple[dict[str, Any], list[Any]]:
    """Return the value of each field, and the arguments for ``__post_init__``.

    ``schema`` is that of the instance. Its own constructor may hand further fields to a base's.
    """
    title, arguments, positional, stored = parameters
    if len(args) > len(positional):
        raise TypeError(
            f"{title}() takes {len(positional)} field(s) by position, but got {len(args)}."
        )
    for name, value in zip(positional, args, strict=False):
        if name in given:
            raise ArgumentError(f"{title}() got multiple values for the field {name!r}.")
        given[name] = value
    for name in given:
        if name not in arguments and (name in stored or name not in schema.fields):
            raise ArgumentError(
                f"{title}() got an unexpected keyword argument {name!r}. " + schema.hint_for(name)
            )
    missing = [name for name in arguments if name not in given and schema.declared[name].required]
    if missing:
        raise TypeError(
            f"{title}() missing {len(missing)} required positional argument"
            f"{'s' if len(missing) > 1 else ''}: {', '.join([repr(name) for name in missing])}"
        )
    values = {
        name: given.pop(name) if name in given else schema.fields[name].initial_value()
        for name in stored
    }
    extras = [given.pop(name, field.default) for name, field in schema.init_vars.items()]
    return {**values, **given}, extras


class ArgumentError(TypeError, AttributeError, ValueError):
    """A constructor got a name that it does not take, or got one twice."""


def _store(self: Any, values: dict[str, Any], batch_size: Any, device: Any, names: Any) -> None:
    """Give a new instance its storage, with ``values`` in it."""
    if self._has_own_setattr:
        object.__setattr__(self, "_tensordict", TensorDict(None, batch_size, device, names))
        _assign_each(self, values)
        return
    schema, size = self._schema, as_size(batch_size)
    autocast = schema.options.autocast
    entries = {}
    for name, value in values.items():
        if type(value) is Tensor and not autocast:
            entries[name] = value
        elif value is not None:
            entries[name] = storable(schema.fields[name], value, schema.options, size)
    object.__setattr__(self, "_tensordict", TensorDict(entries, size, device, names))


def _assign_each(self: Any, values: dict[str, Any]) -> None:
    """Store the fields through the ``__setattr__`` of the class, which may be the author's."""
    for name, value in values.items():
        if self._is_immutable:
            self._set_field(name, value)
        else:
            setattr(self, name, value)


def _lay_out_again(self: Any, batch_size: Any, device: Any, names: Any, lock: Any) -> None:
    """Apply the keywords that an author's constructor passed to that of a base class."""
    source = self._tensordict
    if batch_size is not None:
        source.batch_size = batch_size
    if names is not None:
        source.names = names
    if device is not None:
        object.__setattr__(self, "_tensordict", source.to(device=device))
    if lock is not None:
        object.__setattr__(self, "_lock_at_end", lock)


def _signature(schema: Schema, keywords: tuple[str, ...]) -> inspect.Signature:
    fields = inspect.signature(schema.template.__init__)
    # Programs that read the signature take any name but these three for a field.
    shown = [name for name in keywords if name != "lock"]
    extra = [inspect.Parameter(k, inspect.Parameter.KEYWORD_ONLY, default=None) for k in shown]
    return fields.replace(parameters=[*fields.parameters.values(), *extra])
