"""The options that say what a printed tensordict shows."""

from __future__ import annotations

from contextlib import ContextDecorator
from typing import Any

_current: dict[str, Any] = {
    "show_batch_size": True,
    "show_device": True,
    "show_is_shared": True,
    "show_shape": True,
    "show_field_device": True,
    "show_dtype": True,
    "show_field_is_shared": True,
    "show_grad": False,
    "show_is_contiguous": False,
    "show_is_view": False,
    "show_storage_size": False,
    "plain": False,
    "sort_keys": "alphabetical",
    "compact": True,
    "html": True,
    "max_entries": 500,
}

# What ``verbose=False`` hides.
_VERBOSE = [name for name in _current if name.endswith(("_device", "_dtype", "_is_shared"))]
_IN_BOTH_FORMS = {"show_batch_size", "show_device", "show_dtype", "sort_keys", "max_entries"}
_DETAILED_ONLY = _current.keys() - _IN_BOTH_FORMS - {"compact", "html"}


class set_printoptions(ContextDecorator):
    """Change what ``repr`` shows: in a ``with`` block, in a decorated function, or for good.

    Options that are left out stay as they are. An option that only the detailed form has also
    selects that form, unless ``compact`` is given.

    Args:
        verbose: ``False`` hides devices, dtypes and ``is_shared``, except those that are named.
        **kwargs: Any of the keys of :func:`get_printoptions`.

    Raises:
        TypeError: If there is no such option.
        ValueError: If ``sort_keys`` or ``max_entries`` has a value that means nothing.

    Examples:
        >>> import torch
        >>> from tensordict import TensorDict, set_printoptions
        >>> with set_printoptions(show_dtype=False):
        ...     print(TensorDict({"x": torch.zeros(2, 3)}, batch_size=[2]))
        TensorDict(batch_size=[2], fields={x: [3]})
    """

    def __init__(self, *, verbose: bool = True, **kwargs: Any) -> None:
        _check(kwargs)
        self._changes = kwargs if verbose else dict.fromkeys(_VERBOSE, False) | kwargs
        if _DETAILED_ONLY & kwargs.keys():
            self._changes.setdefault("compact", False)
        # A stack, because a decorated function may call itself.
        self._replaced: list[dict[str, Any]] = []

    def set(self) -> None:
        """Apply the options for the rest of the program."""
        _current.update(self._changes)

    def __enter__(self) -> None:
        self._replaced.append(get_printoptions())
        self.set()

    def __exit__(self, *exception: object) -> None:
        _current.update(self._replaced.pop())


def get_printoptions() -> dict[str, Any]:
    """Return a copy of the options of :class:`set_printoptions` that are in force."""
    return dict(_current)


def _check(options: dict[str, Any]) -> None:
    if unknown := options.keys() - _current.keys():
        raise TypeError(f"Unknown printoptions: {unknown}. Valid options: {sorted(_current)}")
    order = options.get("sort_keys", "insertion")
    if not callable(order) and order not in ("alphabetical", "insertion"):
        raise ValueError(
            f"sort_keys must be 'alphabetical', 'insertion' or a key function, got {order!r}"
        )
    limit = options.get("max_entries")
    if limit is not None and (not isinstance(limit, int) or limit < 0):
        raise ValueError(f"max_entries must be a count or None, got {limit!r}")
