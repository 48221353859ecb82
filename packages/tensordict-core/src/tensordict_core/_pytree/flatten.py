"""Takes one level of a container apart.

The children are its tensors, its per-row objects, and the nested containers that hold either. Those
of a lazy stack are its members. A traced vmap needs the batch dimensions in every child, so for it:

- unbatched tensors and per-row objects are no children, and go around it;
- a lazy stack gives its stacked entries, unless the members differ in keys or shapes.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Size, Tensor
from torch.compiler import is_dynamo_compiling

from tensordict_core._jagged import leaf_shape
from tensordict_core._node.kernels import Node, is_branch
from tensordict_core._node.protocol import ORDINARY
from tensordict_core._pytree.layout import Kept, Layout
from tensordict_core._torch_private import (
    UninitializedTensorMixin,
    flattening_for_vmap,
    innermost_is_vmap,
    is_exporting,
    transform_depth,
)
from tensordict_core._unbatched import UnbatchedTensor

# Marks a non-tensor entry that was a pytree leaf, such as the result of tree_map(len, td).
WAS_LEAF = "_was_pytree_leaf"


def flatten(node: Any) -> tuple[list[Any], Layout]:
    """Return the children of ``node``, and what is needed to build it again."""
    node = node._snapshot()
    dim, size, depth = node._stack_dim, node._batch_size, transform_depth()
    entries = (
        node._entries() if dim is not None and _for_vmap() and _is_even(node) else node._parts()
    )
    shapes: list[Size | None] = []
    children, fixed = [], {}
    for key, value in entries.items():
        if type(value) in ORDINARY and not value.is_nested:
            children.append(value)
            shapes.append(value.shape)
            continue
        if type(key) is int:
            child = value
        elif not _is_child(value):
            fixed[key] = kept(value, len(size))
            continue
        else:
            child = value.data if was_leaf(value) else value
        children.append(child)
        shapes.append(shape_of(value))
    if children and not depth and is_exporting():
        size, shapes = _static(size), [shape and _static(shape) for shape in shapes]
    return children, Layout(
        list(entries), fixed, shapes, size, node._device, node._names, dim, depth
    )


def shape_of(child: Any) -> Size | None:
    """Return the shape with which a child has to fit the batch size, if it has one."""
    if type(child) in ORDINARY and not child.is_nested:
        return child.shape  # type: ignore[no-any-return]
    if isinstance(child, Node):
        return None if was_leaf(child) else child._batch_size
    if isinstance(child, (UnbatchedTensor, UninitializedTensorMixin)):
        return None
    return leaf_shape(child) if isinstance(child, Tensor) else None


def was_leaf(entry: Any) -> bool:
    """Tell whether an entry only wraps a pytree leaf that is not a tensor."""
    return isinstance(entry, Node) and entry._is_objects and getattr(entry, WAS_LEAF, False)


def _is_child(entry: Any) -> bool:
    if not isinstance(entry, Node):
        return not isinstance(entry, UnbatchedTensor) or not _for_vmap()
    if not entry._is_objects:
        return any(_is_child(value) for value in entry._layout().values())
    return was_leaf(entry) if _is_shared(entry) else not _for_vmap()


def _is_shared(entry: Any) -> bool:
    return bool(entry._is_objects and entry._is_shared_object)


def kept(entry: Any, ndim: int) -> Any:
    """Return what a layout holds of an entry that is no child."""
    if isinstance(entry, Tensor):
        return entry
    extra = entry._batch_size[ndim:]
    if is_branch(entry):
        inner = {key: kept(value, ndim + len(extra)) for key, value in entry._entries().items()}
        return Kept(type(entry), inner, extra)
    return Kept(type(entry), entry.data, extra) if _is_shared(entry) else entry


def _for_vmap() -> bool:
    if not is_dynamo_compiling():
        return flattening_for_vmap()
    # The compiler cannot say who asks. vmap takes its inputs apart before it starts, whereas the
    # other transforms do so once they run. A wrong guess is caught when the tree is rebuilt.
    return innermost_is_vmap() if transform_depth() else not is_exporting()


def _is_even(stack: Any) -> bool:
    """Tell whether each entry of a lazy stack can be stacked at this level without loss."""
    levels = [member._outline() for member in stack._members()]
    if not levels or -1 in stack._batch_size or _holds_other_leaves(stack):
        return False
    first = levels[0]
    return all(
        sorted(level) == sorted(first) and all(_alike(first[key], level[key]) for key in level)
        for level in levels[1:]
    )


def _holds_other_leaves(node: Any) -> bool:
    """Tell whether a tree was built from leaves that are not tensors, and must give those back."""
    return any(
        was_leaf(value) or (is_branch(value) and _holds_other_leaves(value))
        for value in node._layout().values()
    )


def _alike(first: Any, second: Any) -> bool:
    if isinstance(first, Node) or isinstance(second, Node):
        both = isinstance(first, Node) and isinstance(second, Node)
        return both and is_branch(first) == is_branch(second)
    if getattr(first, "is_nested", False) or getattr(second, "is_nested", False):
        return False
    return bool(first.shape == second.shape and first.dtype == second.dtype)


def _static(shape: Size) -> Size:
    """Replace the dynamic sizes of an export by -1: the layout outlives what they refer to."""
    unknown = is_dynamo_compiling()  # It does not tell a dynamic size from a number.
    return Size([-1 if unknown or isinstance(size, torch.SymInt) else size for size in shape])
