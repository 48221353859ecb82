"""Runs ``__post_init__`` again for the Python attributes that it sets, and for nothing else.

The fields of a result or of loaded data have been through it once. It sees their tensors without a
copy, since they may be a whole dataset, and each write to them is left out.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.overrides import TorchFunctionMode

from tensordict_core.backend import Wrapper, in_transform

_OPERATORS = "add sub mul div truediv floordiv mod pow matmul and or xor lshift rshift"
_WRITERS = frozenset(["__setitem__", "__set__", *[f"__i{name}__" for name in _OPERATORS.split()]])
# Writes through what these return would go unseen.
_EXPORTS = frozenset(["numpy", "__array__", "__dlpack__"])


def replay(instance: Any, extras: Sequence[Any]) -> None:
    """Run ``__post_init__`` on a stand-in for the data of ``instance``."""
    state = instance.__dict__
    source, guard = state["_tensordict"], _KeepValues()
    # Copies cost nothing in compiled code, and transformed tensors show no storage.
    copies = is_compiling() or in_transform()
    stand_in = source._map(torch.clone if copies else guard.watch, objects=_own_objects)
    state.update(
        _tensordict=_FreshReads(stand_in) if copies else stand_in, _keeps_fields=True, _direct=()
    )
    try:
        if copies:
            instance._call_post_init(extras)
        else:
            with guard:
                instance._call_post_init(extras)
    finally:
        state["_tensordict"] = source
        del state["_keeps_fields"], state["_direct"]


def names_in_post_init(cls: type) -> frozenset[str]:
    """Return the names that the ``__post_init__`` of a class mentions, those it sets among them."""
    names: set[str] = set()
    for base in cls.__mro__:
        code = getattr(inspect.unwrap(vars(base).get("__post_init__", None)), "__code__", None)
        if code is not None:
            names.update(name for name in code.co_names + code.co_consts if isinstance(name, str))
    return frozenset(names)


def _own_objects(column: Any) -> Any:
    return column._deep_copy()


class _FreshReads(Wrapper):
    """Gives a new copy at each read, so that a write to an earlier one does not show."""

    _data = None

    def __init__(self, source: Any) -> None:
        self._tensordict = source

    def _wrap(self, source: Any) -> Any:
        return source

    def _get(self, key: str) -> Any:
        entry = self._tensordict._get(key)
        return entry.clone() if isinstance(entry, Tensor) else entry


class _KeepValues(TorchFunctionMode):
    """Leaves out each torch call that would write to the memory of a watched tensor."""

    def __init__(self) -> None:
        self.storages: set[torch.UntypedStorage] = set()

    def watch(self, leaf: Tensor) -> Tensor:
        """Return what stands for a leaf: itself, or a copy if it has no storage of its own."""
        if leaf.layout is not torch.strided:
            return leaf.clone()
        self.storages.add(leaf.untyped_storage())
        return leaf

    def is_watched(self, value: Any) -> bool:
        if isinstance(value, (list, tuple)):
            return any(map(self.is_watched, value))
        is_strided = isinstance(value, Tensor) and value.layout is torch.strided
        return is_strided and value.untyped_storage() in self.storages

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "").partition(".")[0]
        first = next(iter([*args, *kwargs.values()]), None)
        in_place = name.endswith("_") and not name.endswith("__")
        writes = in_place or name in _WRITERS or kwargs.get("inplace")
        target = first if writes else kwargs.get("out")
        if self.is_watched(target):
            return target
        if name in _EXPORTS and self.is_watched(first):
            args = (args[0].clone(), *args[1:])
        return func(*args, **kwargs)
