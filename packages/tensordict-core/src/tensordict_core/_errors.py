"""The errors that several operations share, and the note that names a failing entry."""

from __future__ import annotations

from typing import Any

from torch import Size, Tensor

from tensordict_keys import shortest_key

_LOCKED = (
    "Cannot modify locked TensorDict. For in-place modification, consider using the `set_()` "
    "method and make sure the key is present."
)


class KeyThroughLeafError(KeyError, ValueError):
    """A nested key goes on past a leaf."""

    def __init__(self, leaf_key: str, next_key: str) -> None:
        super().__init__(leaf_key, next_key)

    def __str__(self) -> str:
        return "{!r} is a leaf, not a tensordict, so it has no entry {!r}.".format(*self.args)


class StackError(RuntimeError):
    """The members of a lazy stack hold, under one key, what cannot be stacked."""


class MixedKindsError(RuntimeError, TypeError, ValueError):
    """An argument is of the wrong kind, such as a tensor among containers."""


class ExclusiveKeysError(RuntimeError, KeyError):
    """Containers that should become one differ in their keys."""

    __str__ = RuntimeError.__str__


class _EntryNote(str):
    """A note on an exception that says which entry failed. It grows on the way to the root."""

    path: tuple[str | int, ...] = ()
    detail = ""


def locked_error() -> RuntimeError:
    """Return the error for a change to the keys of a locked container."""
    return RuntimeError(_LOCKED)


def fixed_batch_error(size: Size, reason: str) -> RuntimeError:
    """Return the error for a new batch size that a container cannot take."""
    return MixedKindsError(
        f"Received a new batch size {list(size)}, but {reason}. Modifying the batch size of a lazy "
        "representation takes a copy: call to_tensordict() first."
    )


def no_arithmetic_error() -> TypeError:
    """Return the error for arithmetic on a non-tensor entry itself, which has no tensor."""
    return TypeError(
        "Cannot compute with a non-tensor entry. Take its content with .data or tolist(), or leave "
        "such entries out with filter_non_tensor_data()."
    )


def batch_error(key: Any, batch_size: Size, shape: Size) -> RuntimeError:
    """Return the error for a value that does not start with the batch size."""
    return RuntimeError(
        f"batch dimension mismatch, got self.batch_size={batch_size} and value.shape={shape} "
        f"for key {key!r}. Every entry has to start with the batch dimensions."
    )


def blame(error: BaseException, key: str | int, *leaves: object) -> None:
    """Note on ``error`` that it arose under ``key``. Each level of the tree adds its own key."""
    notes = getattr(error, "__notes__", [])
    path: tuple[str | int, ...] = (key,)
    detail = " and ".join(_summary(leaf) for leaf in leaves if isinstance(leaf, Tensor))
    if notes and isinstance(notes[-1], _EntryNote):
        inner = notes.pop()
        path, detail = (key, *inner.path), inner.detail
    keys = tuple(part for part in path if isinstance(part, str))
    members = [part for part in path if isinstance(part, int)]
    text = f"At the entry {shortest_key(keys)!r}" if keys else "At the root"
    if members:
        text += f" of stack member {', '.join(map(str, members))}"
    note = _EntryNote(f"{text}: {detail}." if detail else f"{text}.")
    note.path, note.detail = path, detail
    error.add_note(note)


def blame_path(error: BaseException, path: tuple[str | int, ...], *leaves: object) -> None:
    """Act as ``blame`` for a whole path."""
    for key in reversed(path):
        blame(error, key, *leaves)


def _summary(leaf: Tensor) -> str:
    shape = "nested" if leaf.is_nested else list(leaf.shape)
    return f"{leaf.dtype} of shape {shape}"
