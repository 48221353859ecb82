"""Fast paths of the dense container for operations on its tree of levels.

Each takes plain tensors and levels of the same class, and hands anything else, and every conflict,
to the general path. A property test holds the two equal.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Self

from torch import Tensor

from tensordict_core._containers.dense_merge import DenseMerge
from tensordict_core._node.kernels import is_branch
from tensordict_core._node.protocol import ORDINARY
from tensordict_core._ops.listing import IsLeaf
from tensordict_core._registry import containers
from tensordict_keys import KeyPath, KeyPattern, NestedKey


class DenseTree(DenseMerge):
    """Builds new trees with as few Python calls per level as it can."""

    def _branch(self, path: Sequence[str]) -> Any:
        node: Any = self
        for key in path:
            node = node._data.get(key)
            if type(node) is not type(self):
                return None if node is None else super()._branch(path)
        return node

    def _stores(self, path: KeyPath) -> bool:
        value: Any = self
        for key in path:
            if type(value) is not type(self):
                return value is not None and super()._stores(path)
            value = value._data.get(key)
        return value is not None

    def select(
        self,
        *keys: NestedKey | KeyPattern,
        inplace: bool = False,
        strict: bool = True,
        as_tensordict: bool = False,
    ) -> Self:
        if inplace:
            return super().select(
                *keys, inplace=inplace, strict=strict, as_tensordict=as_tensordict
            )
        data: dict[Any, Any] = self._data
        entries: dict[Any, Any] = {}
        for key in keys:
            if type(key) is str and key in data:
                value = data[key]
                entries[key] = (
                    value if type(value) is Tensor or not is_branch(value) else value._copy()
                )
                continue
            if type(key) is str and not strict:
                continue
            if type(key) is tuple and len(key) == 2:
                outer: Any = key[0]
                name: Any = key[1]
                child = data.get(outer) if type(outer) is type(name) is str else None
                if (
                    type(child) is type(self)
                    and type(leaf := child._data.get(name)) in ORDINARY
                    and outer not in entries
                ):
                    entries[outer] = child._like(
                        {name: leaf}, child._batch_size, child._device, child._names
                    )
                    continue
            return super().select(*keys, strict=strict)
        return self._like(entries, self._batch_size, self._device, self._names)

    def exclude(self, *keys: NestedKey | KeyPattern, inplace: bool = False) -> Self:
        if inplace:
            return super().exclude(*keys, inplace=inplace)
        data = self._data.copy()
        for key in keys:
            if type(key) is str:
                data.pop(key, None)
        for name, value in data.items():
            if type(value) is not Tensor and (type(value) is type(self) or is_branch(value)):
                data[name] = value._copy()
        result = self._rebuild(data, self._device)
        for key in keys:
            if type(key) is str:
                continue
            if type(key) is tuple and len(key) == 2:
                outer: Any = key[0]
                inner: Any = key[1]
                child = data.get(outer) if type(outer) is type(inner) is str else None
                if type(child) is type(self):
                    child._data.pop(inner, None)
                    continue
            return super().exclude(*keys)
        if self._locked:
            result._is_part_of_locked = True
        return result

    def _flattened(self, separator: str, is_leaf: IsLeaf | None) -> Self:
        entries: dict[str, Any] = {}
        if is_leaf is None and type(separator) is str and self._join_into(entries, "", separator):
            return self._like(entries, self._batch_size, self._device, self._names)
        return super()._flattened(separator, is_leaf)

    def _join_into(self, entries: dict[str, Any], prefix: str, separator: str) -> bool:
        for key, value in self._data.items():
            name = prefix + key
            if type(value) is Tensor or not (type(value) is type(self) or is_branch(value)):
                if name in entries:
                    return False
                entries[name] = value
            elif type(value) is not type(self) or not value._join_into(
                entries, name + separator, separator
            ):
                return False
        return True

    def _unflattened(self, separator: str) -> Any:
        # A longer separator can overlap itself, and then splits differently from the right.
        if type(separator) is not str or len(separator) != 1:
            return super()._unflattened(separator)
        entries: dict[str, Any] = {}
        levels: dict[str, Any] = {}
        for name, value in self._data.items():
            head, nested, key = name.rpartition(separator)
            level = (
                (levels.get(head) or self._level_at(head, separator, entries, levels))
                if nested
                else entries
            )
            if level is None or key in level or (type(value) is not Tensor and is_branch(value)):
                return super()._unflattened(separator)
            level[key] = value
        return self._like(entries, self._batch_size, self._device, self._names)

    def _level_at(
        self, head: str, separator: str, root: dict[str, Any], levels: dict[str, Any]
    ) -> Any:
        """Add the level with the joined key ``head``. Return its entries, unless it is taken."""
        above, nested, key = head.rpartition(separator)
        parent = (
            (levels.get(above) or self._level_at(above, separator, root, levels))
            if nested
            else root
        )
        if parent is None or key in parent:
            return None
        entries: dict[str, Any] = {}
        levels[head] = entries
        parent[key] = containers.dense._of(entries, self._batch_size, self._device, self._names)
        return entries
