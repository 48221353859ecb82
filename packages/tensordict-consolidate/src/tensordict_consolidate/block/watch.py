"""Notices when one of many tensors is pointed at other memory, reshaped or given a gradient.

torch reports none of these, and asking each tensor costs ten times the fused kernel that the answer
permits. All of them do change a few words of the tensor's C++ object, and NumPy reads those words
of a thousand tensors in one gather. Nothing is ever written there.

No layout of that object is assumed. Trials on scratch tensors find the words at first use, and if
any trial changes none, every tensor is asked through the public API instead.
"""

from __future__ import annotations

import ctypes
import functools
import types
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tensordict_core.backend import any_requires_grad, impl_address

_WORD = 8
# The first two words are the class and the reference counts. No release has had a smaller object.
_CANDIDATES = range(2, 22)


class _Words(NamedTuple):
    """The positions of the words to compare. ``autograd`` is zero until autograd takes part."""

    watched: tuple[int, ...]
    autograd: int


class Watch:
    """Remembers the state of some tensors.

    Attributes:
        may_need_grad: The tensors that can come to require grad while ``unchanged`` stays true.
    """

    def __init__(self, tensors: list[Tensor]) -> None:
        self._tensors = self.may_need_grad = tensors
        self._state: Callable[[], object] = functools.partial(_ask_each, tensors)
        words = find_words() if tensors else None
        if words is not None:
            # While these exist, ``swap_tensors`` refuses to take an object from under its address.
            self._pins = [weakref.ref(tensor) for tensor in tensors]
            memory, starts = _memory_of(tensors)
            places = (starts[:, None] + words.watched).ravel()
            self._state = lambda: memory.take(places, mode="wrap").tobytes()
            self.may_need_grad = [
                tensors[at] for at in memory[starts + words.autograd].nonzero()[0]
            ]
        self._seen = self._state()

    def unchanged(self) -> bool:
        """Tell whether every tensor still shows the same memory in the same way."""
        return self._state() == self._seen

    def needs_grad(self) -> bool:
        """Tell whether one of the tensors, which are unchanged, requires grad."""
        return any_requires_grad(self.may_need_grad)


def _ask_each(tensors: list[Tensor]) -> object:
    return [(t.data_ptr(), t.dtype, t.shape, t.stride()) for t in tensors]


def _memory_of(tensors: list[Tensor]) -> tuple[Any, Any]:
    """Return an array over the addresses that the objects span, and where each one starts."""
    addresses = np.array([impl_address(tensor) for tensor in tensors], dtype=np.uint64)
    lowest = int(addresses.min())
    starts = ((addresses - np.uint64(lowest)) // np.uint64(_WORD)).astype(np.intp)
    length = int(starts.max()) + _CANDIDATES.stop
    span = {"data": (lowest, True), "shape": (length,), "typestr": np.dtype("u8").str, "version": 3}
    return np.asarray(types.SimpleNamespace(__array_interface__=span)), starts


@functools.cache
def find_words() -> _Words | None:
    """Find the fewest words that show every kind of change, or ``None`` if some kind has none."""
    if ctypes.sizeof(ctypes.c_void_p) != _WORD:
        return None
    with torch.inference_mode(False):
        base = torch.zeros(3, 2, 2, device="cpu", dtype=torch.float32)
        others = [base.clone()[0], base[1], base[0].t(), base[0, :1], base[0].view(torch.int32)]
        trials = [_changed_by(base, lambda t, o=other: setattr(t, "data", o)) for other in others]
        autograd = _changed_by(base, Tensor.requires_grad_)
    if len(autograd) != 1 or not all(trials) or any(autograd.values()):
        return None
    watched = set(autograd)
    for trial in sorted(trials, key=len):
        if watched.isdisjoint(trial):
            watched.add(max(trial, key=lambda word: sum(word in other for other in trials)))
    return _Words(tuple(sorted(watched)), *autograd)


def _changed_by(base: Tensor, change: Callable[..., object]) -> dict[int, int]:
    """Return the words of a scratch tensor that ``change`` alters, with their old values."""
    tensor = base[0].detach()
    memory, _ = _memory_of([tensor])
    before = memory.tolist()
    change(tensor)
    return {word: before[word] for word in _CANDIDATES if memory[word] != before[word]}
