"""Fills rows of unequal lengths up to the longest."""

from __future__ import annotations

from typing import Any

import torch
from torch import Size, Tensor

from tensordict_core._errors import blame
from tensordict_core._jagged import cat_nested, check_fill, jagged_parts, stack_padded
from tensordict_core._node.kernels import Node, is_branch
from tensordict_core._node.sharing import view_of_objects


class Placement:
    """Where the elements of rows of some lengths lie, once ``side`` of each row is padded.

    Attributes:
        mask: One row per length, which is true where the data lies.
    """

    def __init__(self, lengths: Tensor, longest: int, side: str = "right") -> None:
        places, ends = torch.arange(longest, device=lengths.device), lengths[:, None]
        self.mask = places < ends if side == "right" else places >= longest - ends
        self._places: Tensor | None = None

    def spread(self, values: Tensor, dim: int, fill: float) -> Tensor:
        """Return the stack of the padded rows, which ``values`` holds end to end along ``dim``."""
        if self._places is None:
            # The count is known, so the device is not waited for and the compiler sees no new size.
            self._places = torch.argsort(~self.mask.flatten(), stable=True)[: values.shape[dim]]
        rows = values.movedim(dim, 0) if dim else values
        check_fill(fill, rows, self.mask.numel() - rows.shape[0])
        stack = rows.new_full((self.mask.numel(), *rows.shape[1:]), fill)
        stack = stack.index_put_((self._places,), rows).view(*self.mask.shape, *rows.shape[1:])
        return stack.movedim(1, dim + 1).contiguous() if dim else stack


def copy_rows(rows: list[Tensor], dim: int, fill: float, side: str) -> Tensor:
    """Stack tensors that differ along ``dim``, writing each element of the result once."""
    shape = list(rows[0].shape)
    shape[dim] = longest = max([row.shape[dim] for row in rows])
    stacked = rows[0].new_empty((len(rows), *shape))
    for slot, row in zip(stacked, rows, strict=True):
        length = row.shape[dim]
        check_fill(fill, row, longest - length)
        slot.narrow(dim, 0 if side == "right" else longest - length, length).copy_(row)
        slot.narrow(dim, length if side == "right" else 0, longest - length).fill_(fill)
    return stacked


def without_nested(node: Node, fill: float) -> Any:
    """Return the tree with each nested tensor padded, and with no -1 left in a batch size."""
    if node._stack_dim is not None and node._members():
        return without_nested(_evened(node, fill), fill)
    parts = {}
    for key, value in node._parts().items():
        try:
            if is_branch(value):
                parts[key] = without_nested(value, fill)
            elif isinstance(value, Node):
                parts[key] = view_of_objects(value)
            else:
                parts[key] = _padded(value, fill) if value.is_nested else value
        except Exception as error:
            blame(error, key, value)
            raise
    if -1 not in node._batch_size or not node._leaves():
        return node._rebuild(parts, node._device)
    size = valid_rows(node).shape
    parts = {key: _fitted(value, size) for key, value in parts.items()}
    return node._like(parts, size, node._device, node._names)


def valid_rows(node: Node) -> Tensor:
    """Return, in the padded batch size of a ragged batch, which rows hold data."""
    size, dim = node._batch_size, node._stack_dim
    if -1 not in size:
        return torch.ones(size, dtype=torch.bool, device=node._device)
    if dim is not None:
        masks = [valid_rows(member) for member in node._members()]
        return stack_padded(masks, False).movedim(0, dim)
    leaf = next((leaf for leaf in node._leaves() if leaf.is_nested), None)
    if leaf is None:
        raise RuntimeError("The batch size is ragged, but no nested tensor says by how much.")
    rows = [row.new_ones(row.shape[: len(size) - 1], dtype=torch.bool) for row in leaf.unbind(0)]
    return stack_padded(rows, False)


def _evened(stack: Any, fill: float) -> Any:
    """Return a lazy stack as a dense tree, its members padded to one."""
    members = [without_nested(member, fill) for member in stack._members()]
    largest = [max(sizes) for sizes in zip(*[one._batch_size for one in members], strict=True)]
    parts, fullest = {}, max(members, key=lambda member: member._batch_size.numel())
    for position, member in enumerate(members):
        if 0 in member._batch_size and list(fullest._batch_size) == largest:
            # Entries that were made of empty lists have no kind or dtype of their own.
            member = member.copy().update(fullest[tuple(map(slice, member._batch_size))])
        missing = [want - have for want, have in zip(largest, member._batch_size, strict=True)]
        widths = [n for count in missing for n in (0, count)]
        parts[position] = member.pad(widths, fill) if any(widths) else member
    return stack._rebuild(parts, stack._device).densify(layout=torch.strided)


def _fitted(entry: Any, size: Size) -> Any:
    return (
        entry if isinstance(entry, Tensor) or -1 not in entry._batch_size else entry._fitted(size)
    )


def _padded(leaf: Tensor, fill: float) -> Tensor:
    if leaf.layout is not torch.jagged:
        return stack_padded(list(leaf.unbind(0)), fill)
    values, offsets, _, dim = jagged_parts(cat_nested([leaf], 0))
    lengths = offsets.diff()
    placement = Placement(lengths, int(lengths.max()) if lengths.numel() else 0)
    return placement.spread(values, dim - 1, fill)
