"""Lets containers into the compiler's operators that call a function with some arguments.

These are ``nested_compile_region`` and activation checkpointing. Each offers its call to any
argument with a ``__torch_function__``, so the arguments go back inside an object that has none.
"""

from __future__ import annotations

from typing import Any

from tensordict_core._torch_private import has_region_options, no_subclass_dispatch

_CHECKPOINT_OPTIONS = (
    "use_reentrant",
    "context_fn",
    "determinism_check",
    "debug",
    "early_stop",
    "preserve_rng_state",
)


class _Call:
    def __init__(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.function, self.args, self.kwargs = function, args, kwargs


def _run(call: _Call) -> Any:
    return call.function(*call.args, **call.kwargs)


def call_region(operator: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Run ``function`` as a nested region."""
    if has_region_options(function):  # The operator reads them from the function that it gets.
        with no_subclass_dispatch():
            return operator(function, *args, **kwargs)
    return operator(_run, _Call(function, args, kwargs))


def call_checkpointed(operator: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Run ``function``, and have the backward pass run it again."""
    options = {name: kwargs.pop(name) for name in _CHECKPOINT_OPTIONS if name in kwargs}
    return operator(_run, _Call(function, args, kwargs), **options)


OPERATORS = {"invoke_subgraph": call_region, "tag_activation_checkpoint": call_checkpointed}
