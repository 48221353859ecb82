"""Remembers layouts and their texts, so that a stream of like tensordicts pays for them once.

A key holds all that its value depends on, and no value changes, so nothing here can be stale.
"""

from __future__ import annotations

import threading
from collections import OrderedDict
from typing import Any, TypeVar

T = TypeVar("T")

MAX_BYTES = 64 << 20

_values: dict[Any, Any] = {}
_sizes: OrderedDict[Any, int] = OrderedDict()
_total = 0
_lock = threading.Lock()

recall = _values.get


def remember(key: Any, value: T, nbytes: int) -> T:
    """Return ``value``, and keep it. With its key it takes ``nbytes``. The oldest ones go first."""
    global _total
    # Nobody waits for the lock: a forked child may have got it in a state that never ends.
    if nbytes <= MAX_BYTES and _lock.acquire(blocking=False):
        try:
            _total += nbytes - _sizes.get(key, 0)
            _values[key], _sizes[key] = value, nbytes
            while _total > MAX_BYTES:
                oldest, size = _sizes.popitem(last=False)
                _total -= size
                del _values[oldest]
        finally:
            _lock.release()
    return value
