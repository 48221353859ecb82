"""What a pytree remembers of one level of a container, besides its children.

Both classes are named tuples of plain values, which is what a strict export can keep.
"""

from __future__ import annotations

import ast
from typing import Any, NamedTuple

import torch
from torch import Size, Tensor

from tensordict_core._move import Names
from tensordict_core._registry import containers, find_class


class Kept(NamedTuple):
    """An entry that follows any batch size: one shared object, or a container without leaves.

    Attributes:
        content: The object, or what is kept of each entry of the container.
        extra: The batch dimensions that it has beyond those of its parent.
    """

    kind: Any
    content: Any
    extra: Size


class Layout(NamedTuple):
    """The context of a pytree node.

    Two layouts are equal when their keys and fixed entries are. Shapes are only hints from which
    the batch size is worked out again, so that trees of different sizes have the same structure.
    A size that an export keeps dynamic is -1.

    Attributes:
        keys: Every key, in order. They are positions if the children are the members of a stack.
        fixed: What is not a child, by key: a ``Kept``, or an entry that vmap must not see.
        shapes: For each child its shape or batch size, or ``None`` if it has no batch dimensions.
        stack_dim: Set if the container is a lazy stack.
        depth: How many transforms were running when the container was taken apart.
    """

    keys: list[Any]
    fixed: dict[str, Any]
    shapes: list[Size | None]
    batch_size: Size
    device: torch.device | None
    names: Names | None
    stack_dim: int | None
    depth: int

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Layout)
            and self.keys == other.keys
            # Members are paired by position, which means another thing along another dimension.
            and (self.keys[:1] != [0] or self.stack_dim == other.stack_dim)
            and _same_entries(self.fixed, other.fixed)
        )

    def __ne__(self, other: object) -> bool:
        return not self.__eq__(other)

    def __hash__(self) -> int:
        return hash(tuple(self.keys))

    def __repr__(self) -> str:
        shown = {key: getattr(kept, "content", "...") for key, kept in self.fixed.items()}
        return f"Layout(keys={self.keys}, fixed={shown})"


def _same_entries(mine: dict[str, Any], theirs: dict[str, Any]) -> bool:
    return list(mine) == list(theirs) and all(_same(mine[key], theirs[key]) for key in mine)


def _same(first: Any, second: Any) -> bool:
    if not (isinstance(first, Kept) and isinstance(second, Kept)):
        return first is second
    if first.kind._is_objects != second.kind._is_objects:
        return False
    mine, theirs = first.content, second.content
    if not first.kind._is_objects:
        return _same_entries(mine, theirs)
    if mine is theirs or not (hasattr(mine, "shape") or isinstance(mine, (list, tuple, dict))):
        return mine is theirs or bool(mine == theirs)
    return bool(containers.shared_object(mine)._holds_the_same(containers.shared_object(theirs)))


def dump_layout(layout: Layout) -> str:
    """Return the text that stands for a layout in a saved ``torch.export`` program."""
    fixed = {key: _dumped(key, kept) for key, kept in layout.fixed.items()}
    shapes = [None if shape is None else tuple(shape) for shape in layout.shapes]
    device = None if layout.device is None else str(layout.device)
    size = tuple(layout.batch_size)
    return repr((layout.keys, fixed, shapes, size, device, layout.names, layout.stack_dim))


def load_layout(text: str) -> Layout:
    """Undo ``dump_layout``."""
    keys, fixed, shapes, size, device, names, stack_dim = ast.literal_eval(text)
    fixed = {key: _loaded(*record) for key, record in fixed.items()}
    shapes = [None if shape is None else Size(shape) for shape in shapes]
    device = None if device is None else torch.device(device)
    return Layout(keys, fixed, shapes, Size(size), device, names, stack_dim, 0)


def _dumped(key: str, kept: Kept | Tensor) -> tuple[Any, ...]:
    if isinstance(kept, Kept):
        name, content = f"{kept.kind.__module__}.{kept.kind.__qualname__}", kept.content
        if not kept.kind._is_objects:
            content = {inner: _dumped(inner, value) for inner, value in content.items()}
        if _is_literal(content):
            return name, kept.kind._is_objects, content, tuple(kept.extra)
    raise TypeError(
        f"The entry {key!r} cannot be saved with an exported program, as it is not a Python "
        "literal. Exclude it from the input."
    )


def _is_literal(value: object) -> bool:
    try:
        ast.literal_eval(repr(value))
    except (ValueError, SyntaxError):
        return False
    return True


def _loaded(name: str, is_object: bool, content: Any, extra: tuple[int, ...]) -> Kept:
    kind = find_class(name) or (containers.shared_object if is_object else containers.dense)
    if not is_object:
        content = {key: _loaded(*record) for key, record in content.items()}
    return Kept(kind, content, Size(extra))
