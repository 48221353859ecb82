"""Builds one level of a container from children whose shapes may have changed.

On the way into vmap, torch tells which dimension is mapped. Everywhere else the batch size is
worked out from the shapes, by the first rule that applies:

1. Outside of a transform, the old batch size stays if it still fits.
2. If all children gained or lost the same number of dimensions and kept their feature dimensions,
   or if all kept their number of dimensions, it is what comes before the features.
3. Otherwise it is as much of the old batch size as still fits.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Size, Tensor
from torch.compiler import is_compiling, is_dynamo_compiling

from tensordict_core._node.kernels import Node, is_branch
from tensordict_core._node.protocol import ORDINARY
from tensordict_core._pytree.flatten import WAS_LEAF, shape_of
from tensordict_core._pytree.layout import Layout
from tensordict_core._pytree.rows import Change, as_instance
from tensordict_core._registry import containers
from tensordict_core._torch_private import (
    dims_being_spread,
    in_transform,
    mapped_dim,
    transform_depth,
    unwrap_batched,
)
from tensordict_core._unbatched import UnbatchedTensor, for_batch


def unflatten(cls: Any, children: list[Any], layout: Layout) -> Any:
    """Return a container of the class ``cls``, or a dense one if that cannot hold the children."""
    of_members = layout.stack_dim is not None and (not layout.keys or type(layout.keys[0]) is int)
    node = as_instance(cls, (_stack_of_members if of_members else _level)(children, layout))
    if children and not is_dynamo_compiling() and _first_tensor(children[0]) is None:
        return as_asked_by_vmap(node, layout)
    return node


def as_asked_by_vmap(node: Any, context: object) -> Any:
    """Have vmap take ``out_dims=(0,)`` for one container, as it does for one tensor."""
    dims = dims_being_spread(context)
    return (node,) if isinstance(dims, tuple) and len(dims) == 1 else node


def _level(children: list[Any], layout: Layout) -> Any:
    device = _device(children, layout.device)
    if _fit_as_before(children, layout):
        entries = dict(zip(layout.keys, children))
        return containers.dense._of(entries, layout.batch_size, device, layout.names)
    change = _change(children, layout)
    size, names = change.new, change.names_of(layout.names)
    entries, at = {}, 0
    for key in layout.keys:
        if key in layout.fixed:
            entries[key] = change.carry(key, layout.fixed[key], size, names, device)
            continue
        child, before = children[at], layout.shapes[at]
        at += 1
        if type(child) is Tensor:
            entries[key] = child
        elif isinstance(child, Node):
            entries[key] = _aligned(child, before, change)
        elif not isinstance(child, Tensor):
            entries[key] = containers.shared_object._of([child], size)
            setattr(entries[key], WAS_LEAF, True)
        else:
            entries[key] = for_batch(child, size) if isinstance(child, UnbatchedTensor) else child
    node = containers.dense._of(entries, size, device, names)
    if layout.stack_dim is None or change.dropped is not None:
        return node
    if all(_first_tensor(child) is None for child in children):
        return node  # vmap has put numbers in the place of the tensors, to line in_dims up.
    dim = layout.stack_dim + bool(change.added and change.added[0] <= layout.stack_dim)
    if dim >= len(size) or not size[dim]:
        return node
    return containers.lazy._of(node._unbind(dim), dim, names and names[dim])


def _fit_as_before(children: list[Any], layout: Layout) -> bool:
    """Tell whether there are only tensors and levels, and each has the shape that it had."""
    if layout.fixed or layout.stack_dim is not None or is_compiling() or in_transform():
        return False
    # For a tracer, whose tensors are of other classes, comparing would pin a dynamic size.
    if not children or type(_first_tensor(children[0])) not in ORDINARY:
        return False
    for child, before in zip(children, layout.shapes):
        if type(child) in ORDINARY:
            if child.is_nested or child.shape != before:
                return False
        elif not is_branch(child) or child._batch_size != before:
            return False
    return True


def _change(children: list[Any], layout: Layout) -> Change:
    old, level = layout.batch_size, transform_depth()
    entering = _entering_vmap(children, layout, level) if level > layout.depth else None
    if entering is not None:
        return entering
    shapes = [shape_of(child) for child in children]
    # For a tracer, whose tensors are of other classes, this comparison would pin a dynamic size.
    is_real = not is_dynamo_compiling() and children and type(_first_tensor(children[0])) is Tensor
    if is_real and shapes == layout.shapes:
        return Change(old, old, level)
    pairs = [
        (now if before is None else before, now)
        for before, now in zip(layout.shapes, shapes)
        if now is not None
    ]
    return Change(old, _batch_size(old, pairs, level > 0) if pairs else old, level)


def _entering_vmap(children: list[Any], layout: Layout, level: int) -> Change | None:
    """Return what the vmap at ``level`` does to the batch size, if it maps over this container."""
    ndim = len(layout.batch_size)
    tensors = [leaf for leaf in map(_first_tensor, children) if leaf is not None]
    dims = [mapped_dim(tensor, level) for tensor in tensors]
    if not ndim or all(dim is None for dim in dims):
        return None
    dim = dims[0]
    if dim is None or dim >= ndim or any(other != dim for other in dims):
        raise RuntimeError(
            f"vmap has to run over one of the {ndim} batch dimensions of a tensordict, but got the "
            f"dimensions {dims} of its tensors. A negative in_dims counts from the end of each "
            "tensor in traced code: give the dimension as a number from 0 up."
        )
    if any(was is None and isinstance(now, Tensor) for was, now in zip(layout.shapes, children)):
        raise RuntimeError("A compiled vmap inside grad or export cannot take an unbatched entry.")
    size = tensors[0].shape[: ndim - 1]
    count = unwrap_batched(tensors[0], level)[0].shape[dim]
    return Change(layout.batch_size, size, level, dim, count)


def _batch_size(old: Size, pairs: list[tuple[Size, Size]], transformed: bool) -> Size:
    """Apply the rules to the old and the new shape of each child."""
    ndim, gained = len(old), len(pairs[0][1]) - len(pairs[0][0])
    size = pairs[0][1][: max(ndim + gained, 0)]
    # Sizes are compared with the old ones only if need be: that would pin a dynamic size.
    if gained and not transformed and all(now[:ndim] == old for _, now in pairs):
        return old
    if ndim + gained >= 0 and all(
        len(now) - len(before) == gained
        and now[: len(size)] == size
        and (not gained or _matches(now[len(size) :], before[ndim:]))
        for before, now in pairs
    ):
        return size
    while not all(now[:ndim] == old[:ndim] for _, now in pairs):
        ndim -= 1
    return old[:ndim]


def _matches(shape: Size, hint: Size) -> bool:
    return all(known in (-1, size) for size, known in zip(shape, hint))


def _aligned(child: Any, before: Size | None, change: Change) -> Any:
    """Give a nested container the batch size of its parent, where its shapes left that open."""
    if before is None or len(change.old) == len(change.new) or not is_branch(child):
        return child
    wanted = Size((*change.new, *before[len(change.old) :]))
    if len(child._batch_size) == len(wanted) or child._stack_dim is not None:
        return child
    shapes = [shape_of(leaf) for leaf in child._leaves()]
    if all(shape is None or shape[: len(wanted)] == wanted for shape in shapes):
        child = child._copy()
        child._set_batch_size(wanted)
    return child


def _first_tensor(child: Any) -> Tensor | None:
    if type(child) in ORDINARY:
        return child  # type: ignore[no-any-return]
    if not isinstance(child, Node):
        return child if isinstance(child, Tensor) and shape_of(child) is not None else None
    for value in child._parts().values():
        tensor = _first_tensor(value)
        if tensor is not None:
            return tensor
    return None


def _device(children: list[Any], old: torch.device | None) -> torch.device | None:
    """Return the device that all children are on, for a container that had one."""
    if old is None:
        return None
    devices = [child.device for child in children if isinstance(child, Tensor) or is_branch(child)]
    device: torch.device | None = devices[0] if devices else old
    return device if all(other == device for other in devices) else None


def _stack_of_members(members: list[Any], layout: Layout) -> Any:
    dim, old, level = layout.stack_dim or 0, layout.batch_size, transform_depth()
    name = layout.names and layout.names[dim]
    if not members:
        inner = old[:dim] + old[dim + 1 :]
        return containers.lazy(
            stack_dim=dim, batch_size=inner, device=layout.device, stack_dim_name=name
        )
    ndim = len(members[0]._batch_size)
    if level > layout.depth:
        tensors = [leaf for leaf in map(_first_tensor, members) if leaf is not None]
        through_vmap = any(mapped_dim(tensor, level) is not None for tensor in tensors)
    else:
        through_vmap = level > 0 and ndim != len(old) - 1
    if through_vmap:
        raise RuntimeError(
            "vmap cannot run over this lazy stack, because it cannot stack its entries. Select or "
            "pad those that differ between the members, and call to_tensordict()."
        )
    if any(len(member._batch_size) != ndim for member in members):
        raise RuntimeError("The members of a lazy stack got different numbers of batch dimensions.")
    return containers.lazy._of(members, min(dim, ndim), name)
