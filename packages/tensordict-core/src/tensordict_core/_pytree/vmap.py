"""Takes a container through eager vmap as one pytree leaf.

vmap gets a tensor without data that stands in for the batch dimensions. What it does to that
tensor, it would do to every leaf: the container reads it off and does the same. So dimensions count
as batch dimensions do, and the cost of the pytree functions does not grow with the tree.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Size, Tensor

from tensordict_core._errors import StackError
from tensordict_core._node.kernels import Node, is_branch
from tensordict_core._node.protocol import ORDINARY
from tensordict_core._node.reading import all_entries
from tensordict_core._pytree.flatten import kept
from tensordict_core._pytree.rows import Change
from tensordict_core._pytree.unflatten import as_asked_by_vmap
from tensordict_core._stand_ins import stand_in
from tensordict_core._torch_private import (
    add_batch_dim,
    innermost_vmap,
    mapped_dim,
    remove_batch_dim,
    unwrap_batched,
)
from tensordict_core._unbatched import UnbatchedTensor
from tensordict_core._unshaped import Unshaped

# Set on the dense level that a lazy stack became. If the function returns it, it is lazy again.
_WAS_LAZY = "_was_lazy_before_vmap"
_MEMBERS_ARE_COPIED = (
    "Along the dimension of a lazy stack, vmap runs over a copy of the members, which a write in "
    "place would not reach. Call contiguous() first, or return the values."
)


class Mapped:
    """The context of such a node. It never outlives the call of vmap that made it."""

    def __init__(self, node: Any) -> None:
        self.node = node

    def stand_in(self) -> Any:
        """Return the one child."""
        raise NotImplementedError

    def rebuilt(self, child: Any) -> Any:
        """Return the container, changed as its stand-in was."""
        if type(child) is not int:
            return self._following(child)
        # vmap also builds the tree over numbers, which it only counts.
        return child if type(self) is Argument else as_asked_by_vmap(child, self)

    def _following(self, child: Any) -> Any:
        return child


class Argument(Mapped):
    """A container on its way into the function."""

    def stand_in(self) -> Tensor:
        size = self.node._batch_size
        self._rows = torch.empty([max(n, 0) for n in size] if -1 in size else size, device="meta")
        return self._rows

    def _following(self, child: Tensor) -> Any:
        node = self.node._snapshot()
        if child is self._rows:  # What the function stores must not outlive it.
            return node.copy()
        level, count = innermost_vmap()
        rows, dim = unwrap_batched(child, level)
        if node._batch_size[dim] < 0:
            raise StackError(f"vmap cannot run over dimension {dim}: its size varies.")
        if count != node._batch_size[dim]:  # One of several chunks.
            start = rows.storage_offset() // rows.stride(dim)
            node = node[(slice(None),) * dim + (slice(start, start + count),)]
        return _crossed(node, dim, level, None)


class Result(Mapped):
    """A container on its way out of the function."""

    def stand_in(self) -> Tensor:
        # The one dimension that is not empty shows where vmap has put its own.
        rows = torch.empty([1, *[0] * len(self.node._batch_size)], device="meta")
        return add_batch_dim(rows, 0, innermost_vmap()[0])

    def _following(self, child: Tensor) -> Any:
        dim = child.shape.index(1)
        return _crossed(self.node._snapshot(), dim, *innermost_vmap())


class Chunk(Mapped):
    """The result for some of the rows, which vmap passes to ``torch.cat`` with the others."""

    def stand_in(self) -> Chunk:
        return self

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return func([chunk.node for chunk in args[0]], **kwargs)


def _crossed(node: Any, dim: int, level: int, count: int | None, top: bool = True) -> Any:
    """Return ``node`` without the batch dimension ``dim``, or with a new one of size ``count``."""
    old, names, stack_dim = node._batch_size, node._names, node._stack_dim
    if stack_dim is not None and (count is not None or stack_dim != dim) and old[stack_dim]:
        members = [_crossed(m, dim - (stack_dim < dim), level, count) for m in node._members()]
        moved = stack_dim - (dim < stack_dim) if count is None else stack_dim + (dim <= stack_dim)
        return node._restack(members, moved, names and names[stack_dim])
    if count is None:
        size = old[:dim] + old[dim + 1 :]
        change = Change(old, size, level, dropped=dim, count=old[dim])
    else:
        size = Size((*old[:dim], count, *old[dim:]))
        change = Change(old, size, level, added=dim)
    names, entries = change.names_of(names), dict(all_entries(node, "vmap"))
    for key, value in entries.items():
        if type(value) not in ORDINARY:
            if is_branch(value):
                entries[key] = _crossed(value._snapshot(), dim, level, count, stack_dim is None)
                continue
            if isinstance(value, UnbatchedTensor) and mapped_dim(value, level) is not None:
                raise RuntimeError(f"The UnbatchedTensor {key!r} differs between the rows of vmap.")
            if isinstance(value, (Node, UnbatchedTensor)):
                entries[key] = change.carry(key, kept(value, len(old)), size, names, node._device)
                continue
            if isinstance(value, Unshaped):
                entries[key] = value.mapped_row(level)
                continue
        if count is None:
            entries[key] = add_batch_dim(value, dim, level)
            if stack_dim is not None:
                stand_in(entries[key], _MEMBERS_ARE_COPIED)
        else:  # Of a tensor that depends on no row, torch can only expand the front.
            rows = remove_batch_dim(value, level, count, 0)
            entries[key] = rows.movedim(0, dim) if dim else rows
    result = node._like(entries, size, node._device, names)
    if stack_dim is not None and top:
        setattr(result._unwrapped(), _WAS_LAZY, level)
    elif count and getattr(node._unwrapped(), _WAS_LAZY, None) == level:
        return result._restack(list(result._unwrapped()._unbind(dim)), dim, None)
    return result
