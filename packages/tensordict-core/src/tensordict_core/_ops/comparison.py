"""Comparisons, of tensors and of per-row objects."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from typing import Any, Self

import numpy as np
from torch import Tensor

from tensordict_core._kinds import class_of, is_non_tensor
from tensordict_core._node.kernels import Node, is_branch
from tensordict_core._node.pairs import pair_plain
from tensordict_core._node.walks import counterparts
from tensordict_core._ops.elementwise import Kernel, compute
from tensordict_core._ops.indexing import Indexing
from tensordict_core._ops.pointwise import Pointwise
from tensordict_core._ops.selection import Selection

_COMPARABLE = (Node, Mapping, Tensor, np.ndarray, np.number, bool, int, float, complex)


class Comparison(Pointwise, Indexing, Selection):
    """A comparison gives a tree of boolean tensors, for ``all`` or ``any`` to reduce."""

    def __eq__(self, other: object) -> Any:
        return self._compared(operator.eq, other) if isinstance(other, _COMPARABLE) else False

    def __ne__(self, other: object) -> Any:
        return self._compared(operator.ne, other) if isinstance(other, _COMPARABLE) else True

    def __lt__(self, other: Any) -> Self:
        return self._compared(operator.lt, other)

    def __le__(self, other: Any) -> Self:
        return self._compared(operator.le, other)

    def __gt__(self, other: Any) -> Self:
        return self._compared(operator.gt, other)

    def __ge__(self, other: Any) -> Self:
        return self._compared(operator.ge, other)

    # As with a tensor, ``==`` is element-wise and the hash is the identity.
    __hash__ = object.__hash__

    def _compared(self, test: Callable[[Any, Any], Any], other: Any) -> Self:
        if not isinstance(other, Node) and isinstance(other, Mapping):
            other = self._as_source(other, self._batch_size)
        op = Kernel(test, takes_tensor_scalar=True)
        if test not in (operator.eq, operator.ne):
            return self._computed(op, other)
        objects: list[Any] = []
        is_paired = isinstance(other, Node) and pair_plain(self, other, [], [], objects, True)
        tensors = self if is_paired and not objects else Selection.filter_non_tensor_data(self)
        result: Self = compute(tensors, op, (other,), {})
        if is_paired and not objects:
            return result
        if is_branch(other):
            size = result._batch_size
            mine = self if self._batch_size == size else self._expanded(size, spreads=False)
            theirs = other if other._batch_size == size or not size else other._filling(size, self)
            _compare_objects(mine, theirs, result, test is operator.eq)
        return result


def _compare_objects(mine: Any, theirs: Any, result: Any, equal: bool) -> None:
    """Add to ``result`` whether each row of each non-tensor entry is the same on both sides."""
    if mine._stack_dim is not None:
        others = counterparts(mine, theirs)
        for at, member in mine._parts().items():
            _compare_objects(member, others[at], result._members()[at], equal)
        return
    outline, their_outline = mine._outline(), theirs._outline()
    for key in {**outline, **their_outline}:
        value, other = outline.get(key), their_outline.get(key)
        if type(value) is type(other) is Tensor:
            continue
        if is_branch(value) and is_branch(other):
            _compare_objects(value, other, result._get(key), equal)
        elif any(is_non_tensor(class_of(entry)) for entry in (value, other)):
            if value is None or other is None:
                lacking, having = (mine, theirs) if value is None else (theirs, mine)
                if key in lacking._unset_fields():
                    same = having._get(key)._equal_rows(None)
                    if not same.all():
                        result._unwrapped()._put(key, same if equal else ~same)
                    continue
                raise KeyError(f"keys in tensordicts mismatch: only one of them has {key!r}")
            same = mine._get(key)._equal_rows(theirs._get(key))
            result._unwrapped()._put(key, (same if equal else ~same).to(mine._device or "cpu"))
