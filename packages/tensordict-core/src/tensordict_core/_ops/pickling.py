"""``pickle``, ``torch.save`` and the ``copy`` module."""

from __future__ import annotations

import copy
from typing import Any, Self, cast

from torch import Tensor, nn

from tensordict_core._node.kernels import Node
from tensordict_core._node.pairs import clone_each
from tensordict_core._node.protocol import ORDINARY
from tensordict_core._ops.locking import Locking
from tensordict_core._pickle.pypi_release import restore
from tensordict_core._pickle.trees import is_torch_save, own_attributes, reduce_tree
from tensordict_core._unbatched import UnbatchedTensor

# With more, one list kernel is quicker than a call for each.
_FEW_LEAVES = 4


class Pickling(Locking):
    """Pickles and copies any container that is in memory."""

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        protocol = 2 if self._packed is not None and is_torch_save(protocol) else protocol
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
        originals = self._parts()
        if len(originals) > _FEW_LEAVES:
            new = {id(v): v for v in originals.values() if id(v) not in memo and _is_bare(v)}
            memo.update(zip(new, clone_each(list(new.values()))))
        parts = {}
        for key, value in originals.items():
            if (made := memo.get(id(value))) is None:
                made = memo[id(value)] = value.clone() if _is_bare(value) else _copied(value, memo)
            parts[key] = made
        # The memo must keep the originals alive, or other objects could get their ids.
        memo.setdefault(id(memo), []).append(list(originals.values()))
        twin = memo[id(self)] = self._rebuild(parts, self._device)
        if type(twin) is type(self) and (attributes := own_attributes(self)):
            vars(twin).update(copy.deepcopy(attributes, memo))
        return twin


def _is_bare(leaf: Any) -> bool:
    """Tell whether a clone is a deep copy of an entry."""
    is_plain = type(leaf) is Tensor or (type(leaf) in ORDINARY and type(leaf) is not nn.Parameter)
    return is_plain and not (leaf.requires_grad or leaf.__dict__)


def _copied(leaf: Any, memo: dict[int, Any]) -> Any:
    """Copy an entry. ``deepcopy`` alone refuses a graph, and copies a view's whole storage."""
    if isinstance(leaf, Node):
        return cast(Any, leaf).__deepcopy__(memo)
    if not leaf.is_leaf:
        return leaf.clone()
    if type(leaf) is not nn.Parameter and not _copies_badly(leaf):
        return copy.deepcopy(leaf, memo)
    values = leaf.detach().clone()
    if isinstance(leaf, nn.Parameter):
        return nn.Parameter(values, leaf.requires_grad)
    return values.requires_grad_(leaf.requires_grad)


def _copies_badly(leaf: Tensor) -> bool:
    return isinstance(leaf, UnbatchedTensor) or hasattr(leaf, "_is_memmap") or leaf.is_nested
