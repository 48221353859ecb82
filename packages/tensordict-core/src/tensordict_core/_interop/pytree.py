"""Registers containers as pytree nodes, which is all that ``torch.func`` and export need."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from tensordict_core._pytree.flatten import flatten
from tensordict_core._pytree.layout import Layout, dump_layout, load_layout
from tensordict_core._pytree.unflatten import unflatten
from tensordict_core._pytree.whole import Whole, flatten_whole, unflatten_whole
from tensordict_core._registry import register_class
from tensordict_core._torch_private import (
    GetAttrKey,
    MappingKey,
    SequenceKey,
    never_compiled_alone,
    pytree_nodes,
    register_pytree_node,
)

_registered: list[type] = []


def register_pytree(cls: Any) -> None:
    """Make a container class known to torch's pytree functions, and by name to ``torch.load``.

    A wrapper is rebuilt by its classmethod ``_around(source)``, and another backend as a dense
    container. A non-tensor entry stays a leaf.

    Args:
        cls: The class. Registering it again does nothing.
    """
    register_class(cls)
    if cls._is_objects or cls in pytree_nodes:
        return

    @never_compiled_alone
    def rebuild(children: Iterable[Any], context: Layout | Whole) -> Any:
        if isinstance(context, Whole):
            return unflatten_whole(cls, list(children), context)
        return unflatten(cls, list(children), context)

    register_pytree_node(
        cls,
        _flatten,
        rebuild,
        serialized_type_name=f"{cls.__module__}.{cls.__qualname__}",
        to_dumpable_context=dump_layout,
        from_dumpable_context=load_layout,
        flatten_with_keys_fn=_flatten_with_keys,
    )
    _registered.append(cls)


@contextmanager
def exclude_from_pytree() -> Iterator[None]:
    """Make every container one pytree leaf, in all threads, for the length of a ``with`` block."""
    removed = {cls: pytree_nodes.pop(cls) for cls in _registered if cls in pytree_nodes}
    try:
        yield
    finally:
        pytree_nodes.update(removed)


# Compiled on their own after a graph break, these would not see what vmap is doing.
@never_compiled_alone
def _flatten(node: Any) -> tuple[list[Any], Layout | Whole]:
    whole = flatten_whole(node)
    return flatten(node) if whole is None else whole


@never_compiled_alone
def _flatten_with_keys(node: Any) -> tuple[list[tuple[Any, Any]], Layout]:
    children, layout = flatten(node)
    named = GetAttrKey if node._is_tensorclass else MappingKey
    keys = [
        SequenceKey(key) if type(key) is int else named(key)
        for key in layout.keys
        if key not in layout.fixed
    ]
    return list(zip(keys, children, strict=True)), layout
