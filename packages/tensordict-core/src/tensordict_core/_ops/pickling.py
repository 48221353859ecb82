"""``pickle``, ``torch.save`` and the ``copy`` module."""

from __future__ import annotations

import copy
from typing import Any, Self, cast

from torch import Tensor, nn

from tensordict_core._ops.tensorlike import TensorLike
from tensordict_core._pickle.pypi_release import restore
from tensordict_core._pickle.trees import own_attributes, reduce_tree
from tensordict_core._unbatched import UnbatchedTensor


class Pickling(TensorLike):
    """Pickles and copies any container that is in memory."""

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        recipe = None if self._packed is None else self._packed.reduce(self, protocol)
        return reduce_tree(self, protocol) if recipe is None else recipe

    def __setstate__(self, state: dict[str, Any]) -> None:
        restore(self, state)  # Our own pickles have no state.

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
    own_way = type(leaf) is not Tensor and not isinstance(leaf, UnbatchedTensor)
    if getattr(leaf, "_is_memmap", False) or (own_way and leaf.is_nested):
        own_way = False
    if leaf.is_leaf and (own_way or (type(leaf) is Tensor and (leaf.requires_grad or vars(leaf)))):
        return copy.deepcopy(leaf, memo)
    if isinstance(leaf, nn.Parameter):
        twin: Tensor = nn.Parameter(leaf.detach().clone(), leaf.requires_grad)
    elif leaf.is_leaf and leaf.requires_grad:
        twin = leaf.detach().clone().requires_grad_()
    else:
        twin = leaf.clone()
    # The memo must keep the original alive, or another object could get its id.
    memo.setdefault(id(memo), []).append(leaf)
    memo[id(leaf)] = twin
    return twin
