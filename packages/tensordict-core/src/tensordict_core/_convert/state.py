"""Writes state dicts, in the layout of the PyPI release.

The items are the tensors. All else is in the attribute ``_metadata``, one record for each level
and for each column of objects, under the key that a tensor in its place would have.
"""

from __future__ import annotations

from collections import OrderedDict
from typing import Any

from torch import Tensor

from tensordict_core._node.kernels import Node
from tensordict_core._node.reading import all_entries

SHARED = "_non_tensor"
# The PyPI release stores no per-row objects, and passes over this name.
PER_ROW = "_rows"


def write_state(node: Node, state: Any, prefix: str, keep_vars: bool, flatten: bool) -> Any:
    """Add the tree to ``state``, which is returned."""
    if not hasattr(state, "_metadata"):
        state._metadata = OrderedDict()
    own = state_of(node, keep_vars, flatten)
    state.update((prefix + key, value) for key, value in own.items())
    for key, record in own._metadata.items():
        state._metadata[prefix + key if key else prefix.removesuffix(".")] = record
    return state


def state_of(node: Node, keep_vars: bool, flatten: bool) -> Any:
    """Return the state dict of a tree, or of a column of objects."""
    state: Any = OrderedDict()
    record = _record(node)
    state._metadata = OrderedDict({"": record})
    if node._is_objects:
        return state
    for key, value in all_entries(node, "state_dict").items():
        if isinstance(value, Tensor):
            _add(state, state, key, value if keep_vars else value.detach())
        elif node._is_tensorclass and value._is_objects and value._is_shared_object:
            record[SHARED][key] = value.data
        elif flatten:
            _add_flattened(state, key, state_of(value, keep_vars, flatten))
        else:
            state[key] = state_of(value, keep_vars, flatten)
    return state


def _record(node: Any) -> dict[str, Any]:
    record = {"batch_size": node._batch_size, "device": node._device}
    if node._is_objects and not node._is_shared_object:
        return record | {PER_ROW: list(node._flat())}
    if node._is_objects:
        held = {"data": node.data, "_metadata": None, "_is_non_tensor": True}
    elif node._is_tensorclass:
        held = dict.fromkeys(node._unset_fields())
    else:
        return record
    return record | {"_type": type(node).__name__, SHARED: held}


def _add_flattened(state: Any, key: str, below: Any) -> None:
    for name, record in below._metadata.items():
        _add(state, state._metadata, f"{key}.{name}" if name else key, record)
    for name, value in below.items():
        _add(state, state, f"{key}.{name}", value)


def _add(state: Any, target: dict[str, Any], name: str, value: object) -> None:
    if name in state or (name in state._metadata and (name or target is not state)):
        raise KeyError(
            f"Two entries would both be called {name!r} in a flat state dict. Pass flatten=False."
        )
    target[name] = value
