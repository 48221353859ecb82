"""Guards the stores in which a handle cannot read its level once another has taken the key."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tensordict_consolidate.common.errors import KeyPath, show_key
from tensordict_core.backend import IndexView


def refuse_held(path: KeyPath, held: Sequence[Any], value: Any) -> None:
    """Stop the first half of ``td[a], td[b] = td[b], td[a]``, which would lose ``a``.

    ``held`` has the caller's handles at or below ``path``. It is no swap if ``value`` reads one.
    """
    if held and not any(handle is handle_of(value) for handle in held):
        raise RuntimeError(
            f"Cannot put another stored level in the place of {show_key(path)} while a handle on "
            "it is held: that handle would lose its values. To swap levels, use update({a: td[b], "
            "b: td[a]}). To replace this one, drop the handle, or assign a to_tensordict() copy."
        )


def refuse_outdated(path: KeyPath, value: Any) -> None:
    """Stop the second half of ``td[a], td[b] = new, td[a]``, which would store ``new`` twice."""
    if getattr(handle_of(value), "_is_outdated", False):
        raise RuntimeError(
            f"Cannot store this handle at {show_key(path)}: its level was replaced after the "
            "handle was read, and the old values are gone. To keep a level, take to_tensordict() "
            "or use update() before you replace it. For the new values, read the key again."
        )


def handle_of(value: Any) -> Any:
    """Return the container that a stored level, or a window on one, reads from."""
    while isinstance(value := value._unwrapped(), IndexView):
        value = value._parent
    return value
