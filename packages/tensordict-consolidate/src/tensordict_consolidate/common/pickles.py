"""The only place where stored data is pickled or unpickled. It needs ``allow_pickle=True``."""

from __future__ import annotations

import pickle
from collections.abc import Callable
from typing import Any

from tensordict_consolidate.common.checks import malformed
from tensordict_consolidate.common.errors import (
    KeyPath,
    PickleRefusedError,
    UnstorableError,
    brief,
    show_key,
)


def pickles_allowed(allow_pickle: object) -> bool:
    """Check the argument ``allow_pickle``, before anything is read or written.

    Raises:
        TypeError: Unless it is ``True``, ``False`` or ``None``. The string ``"false"`` is true.
    """
    if allow_pickle is not None and type(allow_pickle) is not bool:
        raise TypeError(f"allow_pickle must be True, False or None, got {brief(allow_pickle)}.")
    return allow_pickle is True


def pickled(value: object, path: KeyPath, protocol: int) -> bytes:
    """Return the pickle of what an entry holds.

    Raises:
        UnstorableError: If it has none.
    """
    try:
        return pickle.dumps(value, protocol)
    except Exception as error:  # Each class has an error of its own.
        raise UnstorableError(
            f"Cannot store {show_key(path)}: its value cannot be pickled ({error})."
        ) from error


def check_pickle_allowed(source: object, path: KeyPath, allowed: bool) -> None:
    """Raise ``PickleRefusedError`` for an entry that holds a pickle, unless that is allowed."""
    if not pickles_allowed(allowed):
        raise PickleRefusedError(
            source,
            f"{show_key(path)} holds a pickle, and loading one can run any code. "
            "Only a reader that is given allow_pickle=True does that",
        )


def unpickled(read: Callable[[], bytes], source: object, path: KeyPath, allowed: bool) -> Any:
    """Load the pickle that ``read`` gives. One that is not allowed is not even read.

    Raises:
        FormatError: If it is not allowed, or does not load.
    """
    check_pickle_allowed(source, path, allowed)
    try:
        return pickle.loads(read())
    except Exception as error:  # A pickle can fail in any way.
        raise malformed(source, path, f"its pickle does not load: {brief(error, 200)}") from error
