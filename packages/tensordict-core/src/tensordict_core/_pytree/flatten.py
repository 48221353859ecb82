"""Takes one level of a container apart.

- The children are its tensors, its per-row objects, and the nested containers that hold either.
- vmap would cut up an unbatched tensor and refuse per-row objects, so it is not shown those.
- A lazy stack gives its stacked entries, since vmap could not map over a list of members. Only if
  the members differ in keys or shapes are they the children.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Size, Tensor
from torch.compiler import is_dynamo_compiling, is_exporting
from torch.nn.parameter import UninitializedTensorMixin

from tensordict_core._jagged import leaf_shape
from tensordict_core._node.kernels import Node, is_branch
from tensordict_core._pytree.layout import Layout
from tensordict_core._torch_private import flattening_for_vmap, transform_depth
from tensordict_core._unbatched import UnbatchedTensor
from tensordict_core._unshaped import Unshaped

# Marks a non-tensor entry that was a pytree leaf, such as the result of tree_map(len, td).
WAS_LEAF = "_was_pytree_leaf"


def flatten(node: Any) -> tuple[list[Any], Layout]:
    """Return the children of ``node``, and what is needed to build it again."""
    if node._remote:
        node = node._snapshot()
    dim = node._stack_dim
    entries = node._entries() if dim is None or _is_even(node) else node._parts()
    children, shapes, fixed, unshaped = [], [], {}, {}
    size = node._batch_size
    for key, value in entries.items():
        if type(value) is not Tensor:
            if type(key) is not int and not _is_child(value):
                fixed[key] = value._copy() if isinstance(value, Node) else value
                continue
            if isinstance(value, Unshaped) and _for_vmap():
                unshaped[key], value = value, torch.empty(size)
        children.append(value.data if _was_leaf(value) else value)
        shapes.append(shape_of(value))
    if is_exporting():
        size = _without_symbols(size)
        shapes = [shape and _without_symbols(shape) for shape in shapes]
        for entry in fixed.values():
            _forget_symbols(entry)
    depth = transform_depth()
    layout = Layout(list(entries), fixed, shapes, size, node._device, node._names, dim, depth)
    layout.unshaped = unshaped
    return children, layout


def shape_of(child: Any) -> Size | None:
    """Return the shape that a child has to start with the batch size, if it has one."""
    if type(child) is Tensor and not child.is_nested:
        return child.shape
    if isinstance(child, Node):
        return None if _was_leaf(child) else child._batch_size
    if not isinstance(child, Tensor) or isinstance(
        child, (UnbatchedTensor, UninitializedTensorMixin)
    ):
        return None
    return leaf_shape(child)


def _was_leaf(entry: Any) -> bool:
    return isinstance(entry, Node) and entry._is_objects and getattr(entry, WAS_LEAF, False)


def _is_child(entry: Any) -> bool:
    if isinstance(entry, Tensor):
        return not isinstance(entry, UnbatchedTensor) or not _for_vmap()
    if not entry._is_objects:
        for value in entry._layout().values():
            if not isinstance(value, (Tensor, Node)) or _is_child(value):
                return True
        return False
    return _was_leaf(entry) if entry._is_shared_object else not _for_vmap()


def _for_vmap() -> bool:
    # The compiler cannot say who asks, and vmap is the caller that it could get wrong silently.
    return is_dynamo_compiling() or flattening_for_vmap()


def _is_even(stack: Any) -> bool:
    """Tell whether each entry of a lazy stack can be stacked at this level without loss."""
    levels = [member._outline() for member in stack._members()]
    if not levels or -1 in stack._batch_size:
        return False
    first = levels[0]
    for level in levels[1:]:
        if level.keys() != first.keys():
            return False
        if not all([_alike(first[key], value) for key, value in level.items()]):
            return False
    return True


def _alike(first: Any, second: Any) -> bool:
    if isinstance(first, Node) or isinstance(second, Node):
        both = isinstance(first, Node) and isinstance(second, Node)
        return both and is_branch(first) == is_branch(second)
    if isinstance(first, Tensor) and (first.is_nested or getattr(second, "is_nested", False)):
        return False
    return bool(first.shape == second.shape and first.dtype == second.dtype)


def _without_symbols(shape: Size) -> Size:
    """Replace the dynamic sizes of an export by -1: the layout outlives what they refer to."""
    return Size([-1 if isinstance(size, torch.SymInt) else size for size in shape])


def _forget_symbols(entry: Any) -> None:
    if isinstance(entry, Node) and entry._stack_dim is None:
        entry._batch_size = _without_symbols(entry._batch_size)
        for value in entry._entries().values():
            _forget_symbols(value)
