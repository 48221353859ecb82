"""Writes state dicts, in the layout of the PyPI release.

The items are the tensors. All else is in the attribute ``_metadata``, one record for each level
and for each column of objects, under the key that a tensor in its place would have.
"""

from __future__ import annotations

from collections import OrderedDict
from typing import Any, TypeAlias

from torch import Tensor, UntypedStorage, nn
from torch.compiler import is_compiling

from tensordict_core._convert.checkpointed import StateWithObjects
from tensordict_core._node.kernels import Node
from tensordict_core._node.reading import all_entries
from tensordict_core._node.tree import is_dense_tensor, split
from tensordict_core._registry import containers
from tensordict_core._torch_private import in_transform

SHARED = "_non_tensor"
# The PyPI release stores no per-row objects, and passes over this name.
PER_ROW = "_rows"

# By the id of a leaf, that leaf and its copy: tied entries stay tied.
_Copies: TypeAlias = dict[int, tuple[Tensor, Tensor]]


def write_state(node: Node, state: Any, prefix: str, keep_vars: bool, flatten: bool) -> None:
    """Add the tree to a state dict that may hold other things, or raise before it changes."""
    own = state_of(node, keep_vars, flatten)
    if hasattr(state, "__dict__"):
        records = vars(state).setdefault("_metadata", OrderedDict())
        for key, record in own._metadata.items():
            records[prefix + key if key else prefix.removesuffix(".")] = record
    elif lost := [key for key, record in own._metadata.items() if _holds_objects(record)]:
        raise TypeError(
            f"A {type(state).__name__} cannot take the non-tensor data at {lost}. Pass an "
            "OrderedDict as destination."
        )
    for key, value in own.items():
        state[prefix + key] = value


def state_of(node: Node, keep_vars: bool, flatten: bool, copies: _Copies | None = None) -> Any:
    """Return the state dict of a tree, or of a column of objects."""
    if copies is None and not (keep_vars or is_compiling() or in_transform()):
        copies = {}
    state: Any = OrderedDict()
    state._metadata = records = OrderedDict()
    records[""] = _record(node)
    if not node._is_objects:
        _add_level(node, state, "", keep_vars, flatten, copies)
    for record in records.values():
        if len(record) > 2 and _holds_objects(record):
            state = StateWithObjects(state)
            state._metadata = records
            break
    return state


def _add_level(
    node: Node, state: Any, prefix: str, keep_vars: bool, flatten: bool, copies: _Copies | None
) -> None:
    records = state._metadata
    for key, value in all_entries(node, "state_dict").items():
        name = prefix + key
        is_tensor = type(value) is Tensor or not isinstance(value, Node)
        if not is_tensor and node._is_tensorclass and value._is_objects and value._is_shared_object:
            records[prefix[:-1]][SHARED][key] = value.data
        elif name in state or (name in records and (name or (flatten and not is_tensor))):
            raise KeyError(
                f"Two entries would both be called {name!r} in a flat state dict. "
                "Pass flatten=False."
            )
        elif not is_tensor and flatten:
            records[name] = _record(value)
            if not value._is_objects:
                _add_level(value, state, f"{name}.", keep_vars, flatten, copies)
        elif not is_tensor:
            state[name] = state_of(value, keep_vars, flatten, copies)
        elif copies is not None and _is_borrowed(value):
            state[name] = _copied(value, copies)
        else:
            state[name] = value if keep_vars else value.detach()


def _is_borrowed(leaf: Tensor) -> bool:
    """Tell whether ``torch.save`` would write other data with a leaf, or a file could change it."""
    if type(leaf) is not Tensor or leaf.is_nested:
        if is_dense_tensor(leaf):
            return hasattr(leaf, "_is_memmap")
        return any(map(_is_borrowed, split(leaf)[1].values()))
    try:
        storage = leaf.untyped_storage()
    except NotImplementedError:  # It is sparse.
        return False
    if type(storage) is UntypedStorage and storage.nbytes() <= leaf.nbytes:
        return False
    # Callers write to a module through its state dict.
    return not (vars(leaf) and isinstance(leaf, nn.Buffer))


def _copied(leaf: Tensor, copies: _Copies) -> Tensor:
    if id(leaf) not in copies:
        copy = (leaf.detach() if leaf.requires_grad else leaf).clone()
        copies[id(leaf)] = leaf, copy.as_subclass(Tensor) if hasattr(copy, "_is_memmap") else copy
    return copies[id(leaf)][1]


def _holds_objects(record: dict[str, Any]) -> bool:
    return PER_ROW in record or any(value is not None for value in record.get(SHARED, {}).values())


def _type_name(node: Any) -> str:
    """Name a subclass of a non-tensor entry, such as ``MetaData[str]``, by what readers know."""
    if not node._is_objects:
        return type(node).__name__
    return "MetaData" if isinstance(node, containers.metadata) else "NonTensorData"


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
    return record | {"_type": _type_name(node), SHARED: held}
