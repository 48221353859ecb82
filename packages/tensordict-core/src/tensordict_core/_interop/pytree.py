"""Registers containers as pytree nodes, which is all that ``torch.func`` and export need."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from torch.compiler import is_compiling

from tensordict_core._pytree.flatten import flatten
from tensordict_core._pytree.layout import Layout, dump_layout, load_layout
from tensordict_core._pytree.unflatten import unflatten
from tensordict_core._pytree.vmap import Argument, Chunk, Mapped, Result
from tensordict_core._registry import register_class
from tensordict_core._torch_private import (
    GetAttrKey,
    MappingKey,
    SequenceKey,
    never_compiled_alone,
    pytree_nodes,
    pytree_purpose,
    register_pytree_node,
)

_registered: list[type] = []
_IN_VMAP: dict[Any, type[Mapped]] = {"argument": Argument, "result": Result, "chunk": Chunk}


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
    def rebuild(children: Iterable[Any], context: Layout | Mapped) -> Any:
        if isinstance(context, Mapped):
            return context.rebuilt(*children)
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
def _flatten(node: Any) -> tuple[list[Any], Layout | Mapped]:
    # A tracer has to see what vmap does to each leaf.
    purpose = None if is_compiling() else pytree_purpose(node)
    if purpose in _IN_VMAP:
        context = _IN_VMAP[purpose](node)
        return [context.stand_in()], context
    children, layout = flatten(node)
    if purpose == "tangents":  # Each child loses its first dimension, and gains those of an input.
        size, names = layout.batch_size[1:], layout.names and layout.names[1:]
        layout = layout._replace(batch_size=size, names=names, shapes=[None] * len(children))
    return children, layout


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
