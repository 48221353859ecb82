"""Two general walks, for the operations that need no speed of their own.

``walk`` visits a tree with the path of each entry. ``map_leaves`` builds a tree from one or more.
Both go through the members of a lazy stack, so their callers need not know of one.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor

from tensordict_core._errors import blame
from tensordict_core._node.kernels import Node, PartPath, is_branch
from tensordict_core._node.protocol import Entry, Parts


def stored_parts(level: Node) -> Parts:
    """Return what a level holds, with stubs for what a file or a server holds."""
    return level._layout()


def walk(
    node: Node, parts_of: Callable[[Any], Parts] = stored_parts, path: PartPath = ()
) -> Iterator[tuple[PartPath, Entry]]:
    """Yield ``node`` and every entry below it, with its path. A level precedes its entries."""
    yield path, node
    for key, value in parts_of(node).items():
        if type(value) is not Tensor and is_branch(value):
            yield from walk(value, parts_of, (*path, key))
        else:
            yield (*path, key), value


def levels(node: Node, parts_of: Callable[[Any], Parts] = stored_parts) -> Iterator[Any]:
    """Yield ``node``, and every level below it."""
    yield node
    for value in parts_of(node).values():
        if type(value) is not Tensor and is_branch(value):
            yield from levels(value, parts_of)


def map_entries(fn: Callable[[str, Any], Any], entries: dict[str, Any]) -> dict[str, Any]:
    """Return ``fn(key, entry)`` for each key of one level. An error gets a note of that key."""
    results = {}
    for key, entry in entries.items():
        try:
            results[key] = fn(key, entry)
        except Exception as error:
            blame(error, key, entry)
            raise
    return results


def counterparts(node: Node, other: Any) -> Parts:
    """Return the parts of ``other`` that go with ``node._parts()``, under the same keys."""
    if node._stack_dim is None:
        parts: Parts = other._parts() if other._stack_dim is None else other._dense_entries()
        return parts
    if len(other._batch_size) <= node._stack_dim:
        other = other._fitted(node._batch_size[: node._stack_dim + 1])
    count, theirs = node._batch_size[node._stack_dim], other._batch_size[node._stack_dim]
    if count != theirs:
        raise RuntimeError(
            f"batch dimension mismatch: the lazy stack has {count} members along dimension "
            f"{node._stack_dim}, but the other batch size is {list(other._batch_size)}."
        )
    return dict(enumerate(other._unbind(node._stack_dim)))


def map_leaves(fn: Callable[..., Entry | None], node: Node, *others: Any) -> Any:
    """Return the tree of ``fn(level, leaf, *partners)``, without the leaves that give ``None``.

    A partner is what another tree has under the same key, or ``None``.
    """
    theirs = [counterparts(node, other) if is_branch(other) else {} for other in others]
    parts = {}
    for key, value in node._parts().items():
        partners = [entries.get(key) for entries in theirs]
        try:
            is_level = is_branch(value)
            new = map_leaves(fn, value, *partners) if is_level else fn(node, value, *partners)
        except Exception as error:
            blame(error, key, value)
            raise
        if new is not None:
            parts[key] = new
    return node._rebuild(parts, node._device)
