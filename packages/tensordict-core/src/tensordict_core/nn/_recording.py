"""The fixed buffers of a recorded call: how new inputs get in, and how results get out."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import Tensor

from tensordict_core import TensorCollection
from tensordict_core._node.kernels import is_branch
from tensordict_core.nn._keys import as_argument, contains_key
from tensordict_keys import NestedKey, shortest_key

Path: TypeAlias = tuple[Any, ...]
# Takes a function, and returns its result together with what runs its kernels once more.
Capture: TypeAlias = Callable[[Callable[[], Any]], tuple[Any, Callable[[], None]]]


class Recording:
    """A call of ``func`` on tensors, bare or inside tuples, lists, dicts and tensordicts."""

    def __init__(
        self,
        func: Callable[..., Any],
        args: Any,
        kwargs: Any,
        device: torch.device,
        capture: Capture,
    ) -> None:
        args, kwargs = _copied((args, kwargs))
        self._inputs = _Buffers(_arguments(args, kwargs), device)
        self._result, self._replay = capture(lambda: func(*args, **kwargs))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        given = _arguments(args, kwargs)
        if extra := [path for path in given if path not in self._inputs.held]:
            raise ValueError(f"The input {_name(extra[0])} was not there when the graph was made.")
        self._inputs.fill(given)
        self._replay()
        return _copied(self._result)


class TensorDictRecording:
    """A call of ``func`` on a tensordict, which may write its results into that tensordict."""

    def __init__(
        self,
        func: Callable[..., Any],
        args: Any,
        kwargs: Any,
        device: torch.device,
        capture: Capture,
        keys: tuple[list[NestedKey], list[NestedKey]],
    ) -> None:
        in_keys, out_keys = keys
        kwargs = dict(kwargs)
        destination = kwargs.pop("tensordict_out", None)
        (source, *rest), kwargs = _copied((args, kwargs))
        entries, others = _leaves(source), _arguments(rest, kwargs)
        # Without declared keys, any entry may be read.
        read = {path for path in entries if not in_keys or _is_under(path, in_keys)}
        held = {p: v for p, v in entries.items() if p in read or _is_on(v, device)}
        self._entries, self._others = _Buffers(held, device), _Buffers(others, device)
        if destination is not None:
            kwargs["tensordict_out"] = destination.empty()
        self._has_destination = destination is not None
        self._result, self._replay = capture(lambda: func(source, *rest, **kwargs))
        self._writes_input = self._result is source
        written = [
            path
            for path, value in _leaves(source).items()
            if _is_under(path, out_keys) or _differs(value, entries.get(path))
        ]
        self._optional = {p for p in held if p not in read or (not in_keys and p in written)}
        if self._writes_input:
            self._result = source.select(*written)

    def __call__(self, tensordict: Any, *args: Any, **kwargs: Any) -> Any:
        destination = kwargs.pop("tensordict_out", None)
        if (destination is not None) != self._has_destination:
            raise ValueError("Pass tensordict_out in every call of a graph, or in none.")
        given = _leaves(tensordict)
        self._entries.fill({**{p: self._entries.held[p] for p in self._optional}, **given})
        self._others.fill(_arguments(args, kwargs))
        self._replay()
        result = _copied(self._result)
        if destination is not None:
            return destination.update(result)
        return tensordict.update(result) if self._writes_input else result


class _Buffers:
    """The inputs that a graph reads: tensors at fixed addresses, and constants."""

    def __init__(self, held: dict[Path, Any], device: torch.device) -> None:
        for path, value in held.items():
            if isinstance(value, Tensor) and value.device != device:
                raise ValueError(
                    f"The input {_name(path)} is on {value.device}, but the graph is on {device}."
                )
        self.held = held

    def fill(self, given: dict[Path, Any]) -> None:
        """Copy in the inputs of a new call, once all have been checked."""
        for path, held in self.held.items():
            if path not in given:
                raise KeyError(f"The graph reads the input {_name(path)}, which is missing.")
            if _signature(given[path]) != _signature(held):
                raise ValueError(
                    f"The input {_name(path)} must stay as it was when the graph was made: "
                    f"{_signature(held)}, not {_signature(given[path])}."
                )
        for path, held in self.held.items():
            if isinstance(held, Tensor) and given[path] is not held:
                held.copy_(given[path].detach())


def check_detached(args: Any, kwargs: Any, in_keys: list[NestedKey] | None) -> None:
    """Raise ``RuntimeError`` for an input that expects a gradient, which a replay cannot give."""
    inputs = _arguments(args, kwargs)
    if in_keys:
        entries = _leaves(args[0])
        inputs = {path: value for path, value in entries.items() if _is_under(path, in_keys)}
    for path, value in inputs.items():
        if isinstance(value, Tensor) and value.requires_grad:
            raise RuntimeError(
                f"CudaGraphModule cannot be part of a graph of gradients, but {_name(path)} "
                "requires one. Let the function find its weights itself, not among its arguments."
            )


def _leaves(value: Any, path: Path = ()) -> dict[Path, Any]:
    if is_branch(value) or isinstance(value, dict):
        items = list(value.items())
    elif isinstance(value, (tuple, list)):
        items = list(enumerate(value))
    else:
        return {path: as_argument(value)}
    return {p: leaf for key, item in items for p, leaf in _leaves(item, (*path, key)).items()}


def _arguments(args: Any, kwargs: Any) -> dict[Path, Any]:
    return _leaves({**dict(enumerate(args)), **kwargs})


def _copied(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.detach().clone()
    if isinstance(value, TensorCollection):
        return (value if value._stack_dim is None else value.to_tensordict())._map(_copied)
    if isinstance(value, dict):
        return type(value)((key, _copied(item)) for key, item in value.items())
    if isinstance(value, (tuple, list)):
        items = [_copied(item) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    return value


def _signature(value: Any) -> Any:
    return (value.dtype, list(value.shape)) if isinstance(value, Tensor) else value


def _differs(value: Any, before: Any) -> bool:
    return value is not before if isinstance(value, Tensor) else _signature(before) != value


def _is_on(value: Any, device: torch.device) -> bool:
    return isinstance(value, Tensor) and value.device == device


def _is_under(path: Path, keys: list[NestedKey]) -> bool:
    return any(contains_key(key, path) for key in keys)


def _name(path: Path) -> str:
    return repr(shortest_key(path))
