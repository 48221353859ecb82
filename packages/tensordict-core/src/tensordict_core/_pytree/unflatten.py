"""Builds one level of a container from children whose shapes may have changed.

On the way into vmap, torch tells which dimension is mapped. Everywhere else the batch size is
worked out from the shapes, by the first rule that applies:

1. Outside of a transform, the old batch size stays if it still fits.
2. If all children gained or lost the same number of dimensions and kept their feature dimensions,
   or if all kept their number of dimensions, it is what comes before the features.
3. Otherwise it is as much of the old batch size as still fits.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import Size, Tensor
from torch.nn.parameter import UninitializedTensorMixin

from tensordict_core._node.kernels import Node, is_branch
from tensordict_core._pytree.flatten import WAS_LEAF, shape_of
from tensordict_core._pytree.layout import Layout
from tensordict_core._pytree.rows import Change
from tensordict_core._registry import containers
from tensordict_core._torch_private import mapped, mapped_dim, mapped_size, transform_depth
from tensordict_core._unbatched import UnbatchedTensor, for_batch


def unflatten(cls: Any, values: Iterable[Any], layout: Layout) -> Any:
    """Return a container of the class ``cls``, or a dense one if that cannot hold the values."""
    children = list(values)
    if layout.stack_dim is not None and (not layout.keys or type(layout.keys[0]) is int):
        node = _stack_of_members(children, layout)
    else:
        node = _level(children, layout)
    if hasattr(cls, "_around"):
        return cls._around(node)
    if cls is type(node) or not issubclass(cls, type(node)):
        return node
    if node._stack_dim is None:
        return cls._of(node._entries(), node._batch_size, node._device, node._names)
    return cls._of(node._members(), node._stack_dim, node._stack_dim_name)


def _level(children: list[Any], layout: Layout) -> Any:
    change = _change(children, layout)
    size, rest = change.new, iter(zip(children, layout.shapes, strict=True))
    entries, stackable = {}, layout.stack_dim is not None
    for key in layout.keys:
        if key in layout.fixed:
            entries[key] = change.carry(key, layout.fixed[key])
            continue
        child, shape = next(rest)
        if key in layout.unshaped and isinstance(child, Tensor):
            stack = layout.unshaped[key]
            entries[key] = stack if change.dropped is None else stack.mapped_row(change.level)
        elif isinstance(child, Tensor):
            entries[key] = for_batch(child, size) if isinstance(child, UnbatchedTensor) else child
        elif isinstance(child, Node):
            entries[key] = _aligned(child, shape, change)
        else:
            entries[key] = entry = containers.shared_object._of([child], size)
            setattr(entry, WAS_LEAF, True)
            stackable = False
    names = change.names_of(layout.names)
    node = containers.dense._of(entries, size, _device(entries, layout.device), names)
    dim = layout.stack_dim
    if not stackable or dim is None or len(size) != len(change.old) or not size[dim]:
        return node
    return containers.lazy._of(node._unbind(dim), dim, names and names[dim])


def _change(children: list[Any], layout: Layout) -> Change:
    old, level = layout.batch_size, transform_depth()
    if level > layout.depth and old:
        tensors = [leaf for leaf in map(_first_tensor, children) if leaf is not None]
        dims = [mapped_dim(tensor, level) for tensor in tensors]
        if any([dim is not None for dim in dims]):
            dim = dims[0]
            if dim is None or dim >= len(old) or any([other != dim for other in dims]):
                raise RuntimeError(
                    f"vmap has to run over one of the batch dimensions {list(old)} of a tensordict, "
                    f"but got the dimensions {dims} of its tensors. A negative in_dims counts from "
                    "the end of each tensor: give the dimension as a number from 0 up."
                )
            return Change(
                old, old[:dim] + old[dim + 1 :], level, dim, mapped_size(tensors[0], level)
            )
    pairs = []
    for before, child in zip(layout.shapes, children, strict=True):
        now = shape_of(child)
        if now is not None:
            pairs.append((now if before is None else before, now))
    return Change(old, _batch_size(old, pairs, level > 0), level)


def _batch_size(old: Size, pairs: list[tuple[Size, Size]], in_transform: bool) -> Size:
    """Apply the rules to the old and the new shape of each child."""
    ndim = len(old)
    if not pairs or (not in_transform and all([now[:ndim] == old for _, now in pairs])):
        return old
    gained = len(pairs[0][1]) - len(pairs[0][0])
    size = pairs[0][1][: max(ndim + gained, 0)]
    if ndim + gained >= 0 and all(
        [
            len(now) - len(before) == gained
            and now[: len(size)] == size
            and (not gained or now[len(size) :] == before[ndim:])
            for before, now in pairs
        ]
    ):
        return size
    while not all([now[:ndim] == old[:ndim] for _, now in pairs]):
        ndim -= 1
    return old[:ndim]


def _aligned(child: Any, before: Size | None, change: Change) -> Any:
    """Give a nested container the batch size of its parent, where its shapes left that open."""
    if before is None or change.old == change.new or not is_branch(child):
        return child
    wanted = Size((*change.new, *before[len(change.old) :]))
    if child._batch_size == wanted or child._stack_dim is not None:
        return child
    shapes = [shape_of(leaf) for leaf in child._leaves()]
    if all([shape is None or shape[: len(wanted)] == wanted for shape in shapes]):
        child = child._copy()
        child._set_batch_size(wanted)
    return child


def _first_tensor(child: Any) -> Tensor | None:
    if not isinstance(child, Node):
        if isinstance(child, UninitializedTensorMixin) and "row_of" in vars(child):
            stack, level = vars(child)["row_of"]
            return mapped(torch.empty(stack.count), level)
        return child if isinstance(child, Tensor) and shape_of(child) is not None else None
    for value in child._parts().values():
        tensor = _first_tensor(value)
        if tensor is not None:
            return tensor
    return None


def _device(entries: dict[str, Any], old: torch.device | None) -> torch.device | None:
    """Return the device that all entries are on, for a container that had one."""
    if old is None:
        return None
    devices = [
        value.device
        for value in entries.values()
        if isinstance(value, Tensor) or (is_branch(value) and value._leaves())
    ]
    device: torch.device | None = devices[0] if devices else old
    if not all([other == device for other in devices]):
        return None
    for value in entries.values():
        if is_branch(value) and value._device != device:
            value._set_device(device)
    return device


def _stack_of_members(members: list[Any], layout: Layout) -> Any:
    dim, old, level = layout.stack_dim or 0, layout.batch_size, transform_depth()
    name = layout.names and layout.names[dim]
    if not members:
        inner = old[:dim] + old[dim + 1 :]
        return containers.lazy(
            stack_dim=dim, batch_size=inner, device=layout.device, stack_dim_name=name
        )
    regrouped = any([len(member._batch_size) != len(old) - 1 for member in members])
    tensors = [leaf for leaf in map(_first_tensor, members) if leaf is not None]
    mapped = level > layout.depth and any([mapped_dim(t, level) is not None for t in tensors])
    if mapped or regrouped:
        raise RuntimeError(
            "The members of this lazy stack differ in keys or shapes, so that vmap and the pytree "
            "functions cannot add or remove a batch dimension. Select or pad its entries first."
        )
    return containers.lazy._of(members, dim, name)
