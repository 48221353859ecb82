"""Keeps Python's cycle collector out of steps that make an object or two for every leaf.

Those objects are all alive, so a collection frees none. Yet each few hundred set one off, and some
of these walk the whole heap: with 100,000 leaves, that took as long as the work.
"""

from __future__ import annotations

import functools
import gc
from collections.abc import Callable
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")


def without_collections(step: Callable[P, T]) -> Callable[P, T]:
    """Pause the collector while ``step`` runs. That is global, so it must not copy the data."""

    @functools.wraps(step)
    def paused(*args: P.args, **kwargs: P.kwargs) -> T:
        if not gc.isenabled():
            return step(*args, **kwargs)
        gc.disable()
        try:
            return step(*args, **kwargs)
        finally:
            gc.enable()

    return paused
