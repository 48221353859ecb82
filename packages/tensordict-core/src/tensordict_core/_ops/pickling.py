"""``pickle``, ``torch.save`` and the ``copy`` module."""

from __future__ import annotations

import copy
from typing import Any, Self, cast

from torch import Tensor

from tensordict_core._ops.tensorlike import TensorLike
from tensordict_core._pickle.trees import own_attributes, reduce_tree
from tensordict_core._unbatched import UnbatchedTensor


class Pickling(TensorLike):
    """Pickles and copies any container that is in memory."""

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        recipe = None if self._packed is None else self._packed.reduce(self, protocol)
        return reduce_tree(self, protocol) if recipe is None else recipe

    def __copy__(self) -> Self:
        twin = self._copy()
        if type(twin) is type(self):
            vars(twin).update(own_attributes(self))
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        if self._is_objects:
            return cast(Self, cast(Any, self)._with(lambda rows: copy.deepcopy(rows, memo)))
        parts = {
            key: _copied(value, memo) if isinstance(value, Tensor) else copy.deepcopy(value, memo)
            for key, value in self._parts().items()
        }
        twin = memo[id(self)] = self._rebuild(parts, self._device)
        if type(twin) is type(self):
            vars(twin).update(copy.deepcopy(own_attributes(self), memo))
        return twin


def _copied(leaf: Tensor, memo: dict[int, Any]) -> Tensor:
    """Copy a leaf once. ``deepcopy`` alone refuses a graph, and copies a view's whole storage."""
    if id(leaf) in memo:
        return cast(Tensor, memo[id(leaf)])
    if type(leaf) is Tensor or isinstance(leaf, UnbatchedTensor):
        clones = not leaf.is_leaf or not (leaf.requires_grad or vars(leaf))
    else:
        clones = getattr(leaf, "_is_memmap", False) or leaf.is_nested or not leaf.is_leaf
    if not clones:
        return copy.deepcopy(leaf, memo)
    # The memo must keep the original alive, or another object could get its id.
    memo.setdefault(id(memo), []).append(leaf)
    twin = memo[id(leaf)] = leaf.clone()
    return twin
