"""Fast paths of the dense container for reading and writing one entry.

Each takes the commonest input (string keys, plain tensors, levels of the same class) and hands
anything else to the general path. A property test holds the two equal.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Self

from torch import Tensor

from tensordict_core._arguments import NO_DEFAULT
from tensordict_core._containers.dense_rows import DenseRows
from tensordict_core._node.kernels import Node, is_branch
from tensordict_core._node.protocol import ORDINARY, Entry
from tensordict_core._transfer import Transfer
from tensordict_keys import KeyPath, NestedKey, key_path

# What following ``_data`` raises at a leaf, a missing level, another backend or an invalid key.
# Only strings lead anywhere, so a walk that ends needs no other check of the parts before the last.
_NOT_PLAIN = (AttributeError, KeyError, TypeError)
_ROW_INDICES = (int, slice, Tensor)
_general_getitem = DenseRows.__getitem__
_general_setitem = DenseRows.__setitem__


class DenseKeys(DenseRows):
    """Reads and writes entries without the steps that plain input does not need."""

    if not TYPE_CHECKING:  # Type checkers go by the overloads of the general method.

        def __getitem__(self, index):
            if type(index) is str:
                try:
                    value = self._data[index]
                    if (
                        type(value) is Tensor
                        or type(value) is type(self)
                        or type(value) in ORDINARY
                    ):
                        return value
                except KeyError:
                    pass
            elif type(index) is tuple and index and type(index[0]) is str:
                value = self
                try:
                    for key in index:
                        value = value._data[key]
                    if type(value) is Tensor or type(value) in ORDINARY:
                        return value
                except _NOT_PLAIN:
                    pass
            elif type(index) in _ROW_INDICES and (rows := self._first_rows(index)) is not None:
                return rows
            return _general_getitem(self, index)

    def get(self, key: NestedKey, default: Any = None, **ragged: Any) -> Any:
        if not ragged and default is not NO_DEFAULT:
            if type(key) is str:
                return self._data.get(key, default)
            if type(key) is tuple and key:
                value: Any = self
                try:
                    for part in key:
                        value = value._data.get(part)
                    if type(part) is str:
                        return default if value is None else value
                except _NOT_PLAIN:
                    pass
        return super().get(key, default, **ragged)

    def __contains__(self, key: object) -> bool:
        if type(key) is tuple and key:
            value: Any = self
            try:
                for part in key:
                    value = value._data.get(part)
                if type(part) is str:
                    return value is not None
            except _NOT_PLAIN:
                pass
        return key in self._data if type(key) is str else super().__contains__(key)

    # No argument is keyword-only here, as Python calls such a function more slowly.
    def set(
        self, key: NestedKey, item: Any, inplace: bool = False, non_blocking: bool = False
    ) -> Self:
        if type(item) is Tensor and not inplace:
            size, device = self._batch_size, self._device
            # The commonest case of ``_set_tensor``, for which that call would add a third.
            if type(key) is str and len(size) == 1 and not self._locked:
                try:
                    if item.shape[0] == size[0] and (device is None or item.device == device):
                        self._data[key] = item
                        return self
                except (IndexError, RuntimeError):
                    pass
            elif self._set_tensor(key, item):
                return self
        if inplace:
            parent, name = (self, key) if type(key) is str else self._parent_of(key)
            if parent is not None and name in (parent._data or ()):
                parent._set_in_place(name, item, non_blocking, True)
                return self
        self._set_path(key_path(key), item, inplace, non_blocking)
        return self

    def __setitem__(self, index: Any, value: Any) -> None:
        if type(value) is Tensor and self._set_tensor(index, value):
            return
        if type(index) is str:
            if type(value) is not type(self) or not self._set_level(index, value):
                self._set_path((index,), value, False, False)
        elif type(index) in _ROW_INDICES:
            self._write_rows(index, value, True)
        else:
            _general_setitem(self, index, value)

    def _set_path(self, path: KeyPath, value: Any, inplace: bool, non_blocking: bool) -> None:
        if not inplace:
            key = path[0] if len(path) == 1 else path
            if type(value) in ORDINARY and self._set_tensor(key, value):
                return
            if type(value) is type(self) and len(path) == 1 and self._set_level(path[0], value):
                return
        super()._set_path(path, value, inplace, non_blocking)

    def _set_level(self, key: str, level: Self) -> bool:
        """Store a level of this class as it is, unless more than that is needed."""
        if (
            self._locked
            or level._batch_size != self._batch_size
            or level._names != self._names
            or (self._device is not None and level._device != self._device)
            or level._contains_node(self)
        ):
            return False
        self._data[key] = level
        return True

    def _admit(self, key: str, value: Any, transfer: Transfer) -> Entry:
        size, device = self._batch_size, self._device
        if (
            type(value) in ORDINARY
            and not value.is_nested
            and (not size or value.shape[: len(size)] == size)
            and (device is None or value.device == device)
        ):
            return value
        return super()._admit(key, value, transfer)

    def _contains_node(self, node: Node) -> bool:
        for value in self._data.values():
            if type(value) not in ORDINARY and is_branch(value) and value._contains_node(node):
                return True
        return self is node

    def _lookup(self, path: Sequence[str]) -> Any:
        value: Any = self
        kind = type(self)
        for key in path:
            if type(value) is not kind:
                return super()._lookup(path)
            value = value._data.get(key)
        return value

    def _set_tensor(self, key: Any, leaf: Tensor) -> bool:
        """Store a plain tensor in a level that exists, unless more than that is needed."""
        node: Any = self
        if type(key) is not str:
            if type(key) is not tuple:
                return False
            parts, key = key, None
            for part in parts:
                if key is not None and type(node := node._data.get(key)) is not type(self):
                    return False
                if type(part) is not str:
                    return False
                key = part
            if key is None:
                return False
        size = node._batch_size
        if node._locked or (node._device is not None and leaf.device != node._device):
            return False
        try:
            if len(size) == 1:
                if leaf.shape[0] != size[0]:
                    return False
            elif len(size) == 2:
                if (shape := leaf.shape)[0] != size[0] or shape[1] != size[1]:
                    return False
            elif size and leaf.shape[: len(size)] != size:
                return False
        except (IndexError, RuntimeError):  # It is a scalar, or a nested tensor.
            return False
        node._data[key] = leaf
        return True
