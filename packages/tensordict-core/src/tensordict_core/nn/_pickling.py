"""The state of a module in a pickle: nameless functions, and the PyPI release's attributes."""

from __future__ import annotations

import functools
import inspect
import operator
import pickle
import sys
from typing import Any

from torch import nn

from tensordict_core._pickle.trees import is_importable
from tensordict_core._stored_names import Unused
from tensordict_core._upward import optional_import

# What the release derives from other attributes.
_DERIVED = ("_complete_out_keys", "_select_before_return", "_ordered_dict", "_det_part")


class ByValue:
    """A callable that ``pickle`` cannot find by name. Copies of the module share it."""

    def __init__(self, function: Any) -> None:
        self.function = function

    def __deepcopy__(self, memo: dict[int, Any]) -> ByValue:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        # These store functions themselves, and so keep what a closure shares with the module.
        if {"cloudpickle", "dill"} & {*sys._getframe(1).f_globals.get("__name__", "").split(".")}:
            return operator.getitem, ([self.function], 0)
        hint = "it with `pip install cloudpickle`, to pickle a lambda or a local function"
        return pickle.loads, (optional_import("cloudpickle", hint).dumps(self.function),)


def to_pickle(state: dict[str, Any]) -> dict[str, Any]:
    """Return the attributes of a module in a form that can be pickled."""
    return {name: ByValue(value) if _is_nameless(value) else value for name, value in state.items()}


def _is_nameless(value: Any) -> bool:
    if isinstance(value, functools.partial):
        return any(map(_is_nameless, [value.func, *value.args, *value.keywords.values()]))
    return inspect.isfunction(value) and not is_importable(value)


def restore_module(module: Any, state: dict[str, Any]) -> None:
    """Give an empty module its attributes, which may be those of the PyPI release."""
    state = {k: v.function if isinstance(v, ByValue) else v for k, v in state.items()}
    nn.Module.__setstate__(module, state)
    if state.keys() & {"_out_keys_apparent", "_log_prob_keys"}:
        _rename_attributes(module, vars(module))


def _rename_attributes(module: Any, state: dict[str, Any]) -> None:
    for name in _DERIVED:
        state.pop(name, None)
    if type(state.get("module")) is bytes:
        state["module"] = pickle.loads(state["module"])
    if "_kwargs" in state:
        state["method_kwargs"] = state.get("method_kwargs") or None
        state["_get_kwargs"] = state.get("_get_kwargs") or None
        state["_parameter_names"] = state.pop("_kwargs")
    if "_log_prob_keys" in state:
        keys, key = state.pop("_log_prob_keys"), state.pop("_log_prob_key", None)
        state["_custom_log_prob_keys"] = [key] if key is not None else keys
        state["_generator"] = state.pop("_generator_key", None) or state.get("_generator")
    if "vmapped_forward" in state:
        in_dims = state.pop("vmapped_forward").arguments[1]
        state["expand_input"] = isinstance(in_dims, tuple) and in_dims[0] is None
    for number, hook in list(module._forward_hooks.items()):
        if isinstance(hook, Unused):  # It enforced a selection of keys.
            del module._forward_hooks[number]
            module._forward_hooks_with_kwargs.pop(number, None)
    selected = state.pop("_out_keys_apparent", None)
    if selected is not None and selected != state["_out_keys"]:
        state["_all_out_keys"], state["_out_keys"] = state["_out_keys"], selected
        module._enforce_selection()
    if "_parameter_names" in state:
        state["_has_options"] = True  # The path that looks at every option.
