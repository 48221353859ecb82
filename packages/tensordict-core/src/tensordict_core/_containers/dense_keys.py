"""Fast paths of the dense container for operations on keys.

Each takes the commonest input (string keys, plain tensors, levels of the same class) and hands
anything else to the general path. A property test holds the two equal.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

from torch import Tensor

from tensordict_core._arguments import NO_DEFAULT
from tensordict_core._containers.dense_storage import DenseStorage
from tensordict_core._errors import blame
from tensordict_core._index import parse_index
from tensordict_core._node.kernels import Node, is_branch
from tensordict_core._ops.selection import shareable
from tensordict_core._ops.update import PLAIN, Options
from tensordict_core._registry import containers
from tensordict_core._transfer import BLOCKING, Transfer
from tensordict_keys import KeyPath, KeyTree, NestedKey, key_path

_general_getitem = DenseStorage.__getitem__


class DenseKeys(DenseStorage):
    """Reads and writes entries without the steps that plain input does not need."""

    if not TYPE_CHECKING:  # Type checkers go by the overloads of the general method.

        def __getitem__(self, index):
            kind = type(index)
            if kind is str:
                value = self._data.get(index)
                if type(value) is Tensor or type(value) is type(self):
                    return value
            elif kind is tuple:
                value, kind = self, type(self)
                for key in index:
                    if type(key) is not str or type(value) is not kind:
                        break
                    value = value._data.get(key)
                else:
                    if type(value) is Tensor:
                        return value
            elif kind is int or kind is slice or kind is Tensor:
                return self._rebatch(parse_index(index, self._batch_size))
            return _general_getitem(self, index)

    def get(self, key: NestedKey, default: Any = None, **ragged: Any) -> Any:
        if not ragged and default is not NO_DEFAULT:
            if type(key) is str:
                return self._data.get(key, default)
            if type(key) is tuple and key:
                value: Any = self
                kind = type(self)
                for part in key:
                    if type(part) is not str or type(value) is not kind:
                        break
                    value = value._data.get(part)
                else:
                    return default if value is None else value
        return super().get(key, default, **ragged)

    def __contains__(self, key: object) -> bool:
        if type(key) is str:
            return key in self._data
        if type(key) is tuple and key:
            value: Any = self
            kind = type(self)
            for part in key:
                if type(part) is not str or type(value) is not kind:
                    break
                value = value._data.get(part)
            else:
                return value is not None
        return super().__contains__(key)

    def set(
        self, key: NestedKey, item: Any, inplace: bool = False, *, non_blocking: bool = False
    ) -> Self:
        if inplace or type(item) is not Tensor or not self._set_tensor(key, item):
            self._set_path(key_path(key), item, inplace, non_blocking)
        return self

    def __setitem__(self, index: Any, value: Any) -> None:
        if type(value) is not Tensor or not self._set_tensor(index, value):
            super().__setitem__(index, value)

    def _set_path(self, path: KeyPath, value: Any, inplace: bool, non_blocking: bool) -> None:
        if (
            type(value) is type(self)
            and len(path) == 1
            and not (inplace or self._locked)
            and value._batch_size == self._batch_size
            and value._names == self._names
            and (self._device is None or value._device == self._device)
            and not value._contains_node(self)
        ):
            self._data[path[0]] = value
        else:
            super()._set_path(path, value, inplace, non_blocking)

    def _contains_node(self, node: Node) -> bool:
        for value in self._data.values():
            if type(value) is not Tensor and is_branch(value) and value._contains_node(node):
                return True
        return self is node

    def _lookup(self, path: Sequence[str]) -> Any:
        value: Any = self
        for key in path:
            if type(value) is not type(self):
                return super()._lookup(path)
            value = value._data.get(key)
        return value

    def _set_tensor(self, key: Any, leaf: Tensor) -> bool:
        """Store a plain tensor in a level that exists, unless more than that is needed."""
        node: Any = self
        if type(key) is not str:
            if type(key) is not tuple or not key:
                return False
            for part in key[:-1]:
                node = node._data.get(part) if type(part) is str else None
                if type(node) is not type(self):
                    return False
            key = key[-1]
            if type(key) is not str:
                return False
        size = node._batch_size
        if node._locked or (node._device is not None and leaf.device != node._device):
            return False
        try:
            if size and (
                leaf.shape[0] != size[0] if len(size) == 1 else leaf.shape[: len(size)] != size
            ):
                return False
        except (IndexError, RuntimeError):  # It is a scalar, or a nested tensor.
            return False
        node._data[key] = leaf
        return True

    def _fill(self, source: Mapping[Any, Any], transfer: Transfer, fresh: bool = True) -> bool:
        """Merge a mapping into this unlocked level, and tell whether it held only plain input.

        Nothing refers to a ``fresh`` level yet, so no value can contain it.
        """
        data, size, device = self._data, self._batch_size, self._device
        ndim, plain = len(size), True
        for key, value in source.items():
            if type(key) is str and type(value) is Tensor:
                try:
                    fits = not ndim or (
                        value.shape[0] == size[0] if ndim == 1 else value.shape[:ndim] == size
                    )
                except (IndexError, RuntimeError):
                    fits = False
                if fits and (device is None or value.device == device):
                    data[key] = value
                    continue
            if type(key) is str and type(value) is dict:
                plain = self._fill_level(key, value, transfer, fresh) and plain
                continue
            plain = False
            if fresh and type(key) is str and key not in data:
                data[key] = self._admit(key, value, transfer)
            else:
                if fresh:
                    _refuse_key_inside_leaf(source, key_path(key))
                super()._update({key: value}, PLAIN, None)
        return plain

    def _fill_level(
        self, key: str, values: dict[Any, Any], transfer: Transfer, fresh: bool
    ) -> bool:
        old = self._data.get(key)
        child: Any = old
        if old is None:
            child = containers.dense._of({}, self._batch_size, self._device, self._names)
        elif type(old) is not type(self) or old._locked:
            self._update_entry(key, values, PLAIN, None)
            return False
        try:
            plain: bool = child._fill(values, transfer, old is None)
        except RecursionError:
            raise ValueError("A dictionary contains itself, or is nested too deeply.") from None
        except RuntimeError as error:
            blame(error, key)
            raise
        if old is None:
            if not plain:
                if not fresh:
                    self._refuse_cycle(key, child)
                self._take_names_of(child)
            self._data[key] = child
        return plain

    def _update(self, source: Any, options: Options, only: KeyTree | None) -> None:
        if options is not PLAIN or only is not None or self._locked:
            super()._update(source, options, only)
        elif type(source) is dict:
            self._fill(source, BLOCKING, False)
        elif (
            type(source) is type(self)
            and source._batch_size == self._batch_size
            and (self._device is None or self._device == source._device)
        ):
            # Its tensors fit their own container, and so this one.
            data = self._data
            for key, value in source._data.copy().items():
                if type(value) is Tensor:
                    data[key] = value
                else:
                    self._update_entry(key, value, options, None)
        else:
            super()._update(source, options, only)

    def _copy(self) -> Self:
        data = self._data.copy()
        for key, value in data.items():
            if type(value) is not Tensor and (type(value) is type(self) or is_branch(value)):
                data[key] = value._copy()
        return self._like(data, self._batch_size, self._device, self._names)

    def _select(self, tree: KeyTree, strict: bool) -> Self:
        data, entries = self._data, {}
        for key, below in tree.items():
            value: Any = data.get(key)
            if below is None and (
                type(value) is Tensor or (type(value) is type(self) and not value._locked)
            ):
                entries[key] = value
            elif below is not None and type(value) is type(self):
                entries[key] = value._select(below, strict)
            else:
                entries.update(super()._select({key: below}, strict)._data)
        return self._like(entries, self._batch_size, self._device, self._names)

    def _exclude(self, tree: KeyTree) -> Self:
        data = self._data.copy()
        for key, below in tree.items():
            if below is None:
                data.pop(key, None)
            elif type(value := data.get(key)) is type(self) or is_branch(value):
                data[key] = value._exclude(below)
        for key, value in data.items():
            if type(value) is not Tensor and (type(value) is not type(self) or value._locked):
                data[key] = shareable(value)
        return self._like(data, self._batch_size, self._device, self._names)


def _refuse_key_inside_leaf(source: Mapping[Any, Any], path: KeyPath) -> None:
    """Raise if ``source`` also has a leaf where ``path`` needs a level: one would be lost."""
    for end in range(1, len(path)):
        key = path[0] if end == 1 else path[:end]
        if key in source and not (is_branch(source[key]) or isinstance(source[key], Mapping)):
            raise KeyError(f"The entry {key!r} is a leaf, and so cannot hold {path!r}.")
