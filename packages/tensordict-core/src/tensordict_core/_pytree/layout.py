"""What a pytree remembers of one level of a container, besides its children."""

from __future__ import annotations

import ast
from typing import Any

import torch
from torch import Size, Tensor

from tensordict_core._move import Names
from tensordict_core._registry import containers


class Layout:
    """The context of a pytree node.

    Two layouts are equal when their keys and fixed entries are. Shapes are only hints from which
    the batch size is worked out again, so that trees of different sizes have the same structure.

    Attributes:
        keys: Every key, in order. They are positions if the children are the members of a stack.
        fixed: The entries that are not children, by key.
        shapes: For each child its shape or batch size, or ``None`` if it has no batch dimensions.
        stack_dim: Set if the container is a lazy stack.
        unshaped: Stacks of uninitialized parameters, by key. vmap gets a stand-in for each.
        depth: How many transforms were running when the container was taken apart.
    """

    def __init__(
        self,
        keys: list[Any],
        fixed: dict[str, Any],
        shapes: list[Size | None],
        batch_size: Size,
        device: torch.device | None,
        names: Names | None,
        stack_dim: int | None,
        depth: int,
    ) -> None:
        self.keys = keys
        self.fixed = fixed
        self.shapes = shapes
        self.batch_size = batch_size
        self.device = device
        self.names = names
        self.stack_dim = stack_dim
        self.depth = depth
        self.unshaped: dict[str, Any] = {}

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Layout)
            and self.keys == other.keys
            and _same_entries(self.fixed, other.fixed)
        )

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(tuple(self.keys))

    def __repr__(self) -> str:
        return f"Layout(keys={self.keys}, fixed={list(self.fixed)})"

    def dump(self) -> str:
        """Return the text that stands for this layout in a saved ``torch.export`` program."""
        fixed = {key: _dumped(key, entry) for key, entry in self.fixed.items()}
        shapes = [None if shape is None else tuple(shape) for shape in self.shapes]
        device = None if self.device is None else str(self.device)
        size = tuple(self.batch_size)
        return repr((self.keys, fixed, shapes, size, device, self.names, self.stack_dim))

    @staticmethod
    def load(text: str) -> Layout:
        """Undo ``dump``."""
        keys, fixed, shapes, size, device, names, stack_dim = ast.literal_eval(text)
        return Layout(
            keys,
            {key: _loaded(*record) for key, record in fixed.items()},
            [None if shape is None else Size(shape) for shape in shapes],
            Size(size),
            None if device is None else torch.device(device),
            names,
            stack_dim,
            0,
        )


def _same_entries(mine: dict[str, Any], theirs: dict[str, Any]) -> bool:
    return mine.keys() == theirs.keys() and all([_same(mine[key], theirs[key]) for key in mine])


def _same(first: Any, second: Any) -> bool:
    if first is second:
        return True
    if isinstance(first, Tensor) or isinstance(second, Tensor):
        return False
    if not (first._is_objects and second._is_objects):
        alike = first._is_objects == second._is_objects
        return alike and _same_entries(first._entries(), second._entries())
    if first._is_shared_object and second._is_shared_object:
        if first.data is second.data or type(first.data) is str is type(second.data):
            return bool(first.data is second.data or first.data == second.data)
        first, second = first._fitted(Size()), second._fitted(Size())
    return first._batch_size == second._batch_size and bool(first._holds_the_same(second))


def _dumped(key: str, entry: Any) -> tuple[Any, ...]:
    size = tuple(entry._batch_size)
    if not entry._is_objects:
        return size, {name: _dumped(name, value) for name, value in entry._entries().items()}, None
    try:
        ast.literal_eval(repr(entry.data))
    except (ValueError, SyntaxError):
        raise TypeError(
            f"The non-tensor entry {key!r} cannot be saved with an exported program: a "
            f"{type(entry.data).__name__} is not a Python literal. Exclude it from the input."
        ) from None
    return size, None, entry.data


def _loaded(size: tuple[int, ...], entries: dict[str, Any] | None, data: Any) -> Any:
    if entries is None:
        return containers.shared_object._of([data], Size(size))
    children = {key: _loaded(*record) for key, record in entries.items()}
    return containers.dense._of(children, Size(size), None, None)
