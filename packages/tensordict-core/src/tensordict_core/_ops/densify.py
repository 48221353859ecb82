"""Changes between a lazy stack and a dense container."""

from __future__ import annotations

from typing import Any

import torch
from torch import Size

from tensordict_core._jagged import nest
from tensordict_core._move import batch_dim
from tensordict_core._node.kernels import Node, is_branch
from tensordict_core._node.protocol import Entry
from tensordict_core._ops.join import Join, stack_entries
from tensordict_core._ops.selection import Selection
from tensordict_core._ops.split import Split
from tensordict_core._registry import containers
from tensordict_core._transfer import BLOCKING
from tensordict_core._unbatched import UnbatchedTensor
from tensordict_core._values import among_objects


class Densify(Join, Split, Selection):
    """From dense to lazy and back."""

    def to_lazystack(self, dim: int = 0) -> Any:
        """Return a lazy stack whose members are views of the rows, or this one if it is that.

        Args:
            dim: The batch dimension that becomes the stack dimension.

        Raises:
            IndexError: If ``dim`` is not a batch dimension.
        """
        dim = batch_dim(dim, len(self._batch_size))
        if dim == self._stack_dim:
            return self
        rows = self._unbind(dim)
        if not rows:
            return self._copy()
        return rows[0]._stack_lazily(rows, dim, self._name_of(dim), False)

    def densify(self, layout: torch.layout = torch.strided) -> Any:
        """Return this tree with its lazy stacks made dense. No key is left out.

        Leaves whose shapes differ become nested tensors. A member that lacks a tensor gets one with
        no elements, and one that lacks an object gets ``None``.

        Args:
            layout: That of the nested tensors.

        Raises:
            RuntimeError: If only some members have a scalar, or a leaf has to be nested and the
                stack dimension is not the first.

        Examples:
            >>> import torch
            >>> from tensordict import TensorDict, lazy_stack
            >>> stack = lazy_stack([TensorDict(ids=torch.ones(2)), TensorDict()])
            >>> [row.tolist() for row in stack.densify(torch.jagged)["ids"].unbind()]
            [[1.0, 1.0], []]
        """
        if self._stack_dim is None:
            entries = self._parts()
            parts = {
                k: Densify.densify(v, layout) if is_branch(v) else v for k, v in entries.items()
            }
            unchanged = all(parts[key] is value for key, value in entries.items())
            return self if unchanged else self._rebuild(parts, self._device)
        members = [
            m if m._stack_dim is None else Densify.densify(m, layout) for m in self._members()
        ]
        size, keys = self._batch_size, self._all_keys()
        entries = {key: _densified(members, key, self._stack_dim, size, layout) for key in keys}
        return self._like(entries, self._batch_size, self._device, self._names)


def _densified(members: list[Any], key: str, dim: int, size: Size, layout: torch.layout) -> Entry:
    found = among_objects([member._get(key) for member in members])
    model = next(value for value in found if value is not None)
    if isinstance(model, Node):
        absent = containers.shared_object(None) if model._is_objects else {}
        pairs = zip(members, found, strict=True)
        rows = [
            member._admit(key, absent, BLOCKING) if value is None else value
            for member, value in pairs
        ]
        stack = rows[0]._stack_lazily(rows, dim)
        return stack if model._is_objects else stack.densify(layout)
    if isinstance(model, UnbatchedTensor):
        return stack_entries(key, [value for value in found if value is not None], dim, size)
    model = next((value for value in found if value is not None and value.numel()), model)
    if all(value is not None and value.shape == model.shape for value in found):
        return torch.stack(found, dim)
    ndim = min(len(members[0]._batch_size), model.ndim - 1)
    blank = (
        model.new_zeros((*model.shape[:ndim], 0, *model.shape[ndim + 1 :])) if model.ndim else None
    )
    leaves: list[Any] = [blank if value is None else value for value in found]
    if any(leaf is None for leaf in leaves):
        raise RuntimeError(f"Cannot densify {key!r}: only some members have this scalar.")
    if dim:
        raise NotImplementedError(
            f"Cannot nest {key!r}: a nested tensor needs the stack dimension first."
        )
    return nest(leaves, layout)
