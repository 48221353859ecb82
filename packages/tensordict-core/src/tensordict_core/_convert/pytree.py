"""Nests of lists, tuples and dictionaries, stored so that the nest can be rebuilt.

Each level describes itself in one entry, as JSON text, which every format stores without a pickle.
The item of a key that is not a string is stored as a level of two entries, ``key`` and ``value``.
"""

from __future__ import annotations

import json
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch import Tensor

from tensordict_core._convert.build import named_fields, numbered
from tensordict_core._node.kernels import Node, is_branch
from tensordict_core._node.reading import all_entries, python_value
from tensordict_core._node.tree import class_name
from tensordict_core._registry import containers

_FORM = "_pytree_type"
_ODD_KEY = "<NON_NESTED>"
_BASES: dict[str, type] = {"dict": dict, "list": list, "tuple": tuple, "deque": deque}
_NUMBERS = {bool: torch.bool, int: torch.int64, float: torch.float64, complex: torch.complex128}
_FACTORIES = {kind.__name__: kind for kind in (dict, list, set, int, float, str)}
# Stored data gets only these classes, and those that ``described`` has met in this process.
_classes: WeakValueDictionary[str, type] = WeakValueDictionary(
    {class_name(kind): kind for kind in (OrderedDict, Counter, defaultdict, torch.Size)}
)


def described(tree: Any, is_key: bool = False) -> Any:
    """Return a nest as nested dictionaries with string keys, or a leaf as an entry."""
    if isinstance(tree, (Tensor, Node)) and not is_key:
        return tree
    base = next((name for name, kind in _BASES.items() if isinstance(tree, kind)), None)
    if base is None:
        tensor = None if is_key else _as_tensor(tree)
        return containers.shared_object(tree) if tensor is None else tensor
    kind = _classes[class_name(type(tree))] = type(tree)
    named = base == "tuple" and hasattr(kind, "__match_args__")
    children = tree if base == "dict" else named_fields(tree) if named else numbered(tree)
    entries, numbers = {}, []
    for position, (key, child) in enumerate(children.items()):
        name, entry = key, described(child, is_key)
        if not isinstance(key, str) or key == _FORM or key.startswith(_ODD_KEY):
            name, entry = f"{_ODD_KEY}{position}", {"value": entry, "key": described(key, True)}
        entries[name] = entry
        if type(child) in _NUMBERS:
            numbers.append(name)
    form = {
        "base": base,
        "class": None if kind is _BASES[base] else class_name(kind),
        "order": list(entries) if named or base == "dict" else None,
        "numbers": numbers or None,
        "factory": getattr(getattr(tree, "default_factory", None), "__name__", None),
        "maxlen": tree.maxlen if base == "deque" else None,
    }
    text = json.dumps({name: value for name, value in form.items() if value is not None})
    return entries | {_FORM: containers.shared_object(text)}


def _as_tensor(leaf: object) -> Tensor | None:
    if type(leaf) in _NUMBERS:
        fits = type(leaf) is not int or -(2**63) <= leaf < 2**63
        return torch.tensor(leaf, dtype=_NUMBERS[type(leaf)]) if fits else None
    is_numeric = isinstance(leaf, (np.ndarray, np.generic)) and leaf.dtype.kind in "biufc"
    return torch.as_tensor(leaf) if is_numeric else None


def rebuilt(entry: Any, was_number: bool = False) -> Any:
    """Undo ``described``, on the tensordict that was built from its result."""
    if isinstance(entry, Tensor):
        return entry.item() if was_number and not (entry.ndim or entry.requires_grad) else entry
    if not is_branch(entry):
        return python_value(entry)
    if _FORM not in entry._keys():
        return entry
    entries = dict(all_entries(entry, "to_pytree"))
    form = _form(_constant(entries.pop(_FORM)))
    # Storage may have changed the order of the keys.
    order = form.get("order")
    names = sorted(entries, key=int) if order is None else dict.fromkeys([*order, *entries])
    numbers = set(form.get("numbers", ()))
    items = dict([_item(name, entries[name], name in numbers) for name in names if name in entries])
    return _container(form, items)


def _form(stored: Any) -> dict[str, Any]:
    if isinstance(stored, str):
        form: dict[str, Any] = json.loads(stored)
        return form
    # The PyPI release holds the class itself, and so do older pickles of ours.
    _classes[class_name(stored)] = stored
    base = next(name for name, kind in _BASES.items() if issubclass(stored, kind))
    order = () if base == "dict" else getattr(stored, "__match_args__", None)
    return {"base": base, "class": class_name(stored), "order": order}


def _container(form: dict[str, Any], items: dict[Any, Any]) -> Any:
    base, name = _BASES[form["base"]], form.get("class", "")
    kind: Any = _classes.get(name, base)
    if base is dict:
        is_default = issubclass(kind, defaultdict)
        return kind(_FACTORIES.get(form.get("factory", "")), items) if is_default else kind(items)
    if base is deque:
        return kind(items.values(), form.get("maxlen"))
    if kind is tuple and form.get("order"):
        make: Any = namedtuple
        kind = make(name.rpartition(".")[2], list(items), rename=True)
    return kind(*items.values()) if hasattr(kind, "_fields") else kind(list(items.values()))


def _item(name: str, value: Any, was_number: bool) -> tuple[Any, Any]:
    if name.startswith(_ODD_KEY):
        return _key(value._get("key")), rebuilt(value._get("value"), was_number)
    return name, rebuilt(value, was_number)


def _key(entry: Any) -> Any:
    if not is_branch(entry):
        return _constant(entry)
    return rebuilt(entry[(0,) * entry.ndim])


def _constant(column: Any) -> Any:
    """Return the object of a shared column, which stacking may have given to each row."""
    return column.data if column._is_shared_object else column._flat()[0]
