"""Reads, writes and removes one entry by its key."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Self

from torch import Size, Tensor

from tensordict_core._arguments import NO_DEFAULT
from tensordict_core._errors import KeyThroughLeafError, locked_error
from tensordict_core._index import whole
from tensordict_core._jagged import leaf_shape
from tensordict_core._kinds import class_of, is_non_tensor
from tensordict_core._node.kernels import Node, is_branch
from tensordict_core._node.pairs import copy_one
from tensordict_core._node.protocol import Entry
from tensordict_core._ops.writes import Writes
from tensordict_core._ragged import read_ragged
from tensordict_core._registry import containers
from tensordict_core._transfer import BLOCKING, NON_BLOCKING
from tensordict_core._values import as_objects, without_rounding
from tensordict_keys import KeyPath, NestedKey, key_path, missing_key_error, suggest_spelling


class Entries(Writes):
    """The dictionary-like methods that concern a single key."""

    def get(self, key: NestedKey, default: Any = None, **ragged: Any) -> Any:
        """Return an entry, or ``default`` if there is none.

        A non-tensor entry comes in its wrapper; ``td[key]`` gives its content.

        Args:
            key: A string, or a tuple of strings for a nested entry.
            default: What to return for a missing key.
            **ragged: How to read a leaf whose shape differs between the members of a lazy stack:
                ``as_list=True``; ``as_padded_tensor=True``, with ``padding_value`` and
                ``padding_side``; or ``as_nested_tensor=True``, with ``layout``. A leaf that is
                stored as one tensor comes as it is.

        Raises:
            KeyError: If ``key`` is not a valid key.

        Examples:
            >>> import torch
            >>> from tensordict import TensorDict
            >>> td = TensorDict({"arm": {"angle": torch.ones(2)}})
            >>> td.get(("arm", "angle")), td.get(("arm", "speed"), 0)
            (tensor([1., 1.]), 0)
        """
        if ragged:
            value = read_ragged(self, key_path(key), **ragged)
        else:
            value = self._get(key) if type(key) is str else self._lookup(key_path(key))
        if value is not None:
            return value
        if default is NO_DEFAULT:
            raise self._missing(key_path(key))
        return default

    def get_non_tensor(self, key: NestedKey, default: Any = NO_DEFAULT) -> Any:
        """Return the content of a non-tensor entry, or ``default`` if the key is missing.

        Raises:
            KeyError: If the key is missing and there is no default.
        """
        path = key_path(key)
        value = self._require(path) if default is NO_DEFAULT else self._lookup(path)
        return default if value is None else content_of(value)

    def entry_class(self, key: NestedKey) -> type:
        """Return the class of an entry without reading it. A missing key raises ``KeyError``."""
        return class_of(self._require_outline(key_path(key)))

    def is_non_tensor(self, key: NestedKey) -> bool:
        """Tell whether an entry holds Python objects. A missing key raises ``KeyError``."""
        return is_non_tensor(class_of(self._require_outline(key_path(key))))

    def get_item_shape(self, key: NestedKey) -> Size:
        """Return the shape of an entry without reading it, with -1 where it varies by row.

        Raises:
            KeyError: If the key is missing.
        """
        entry = self._require_outline(key_path(key))
        if isinstance(entry, Node):
            return entry._batch_size
        return leaf_shape(entry) if isinstance(entry, Tensor) else Size(entry.shape)

    def __contains__(self, key: object) -> bool:
        if type(key) is str:
            return key in self._keys()
        if self._stack_dim is not None and isinstance(key, Node):
            return any(member._unwrapped() is key._unwrapped() for member in self._members())
        path = key_path(key)
        parent = self._branch(path[:-1])
        return parent is not None and path[-1] in parent._keys()

    def set(
        self, key: NestedKey, item: Any, inplace: bool = False, *, non_blocking: bool = False
    ) -> Self:
        """Store a value, make the levels that its key needs, and return this container.

        Args:
            key: A string, or a tuple of strings for a nested entry.
            item: A tensor or a tensordict. A dictionary becomes a tensordict; numbers, and arrays
                and lists of them, a tensor; any other list, array, or pandas or Arrow column one
                object per row; and anything else one object for all rows.
            inplace: Copy into the entry if it exists, rather than replace it.
            non_blocking: Do not wait for a copy between devices.

        Raises:
            KeyError: If ``key`` is not valid, or goes through a leaf.
            RuntimeError: If the value does not start with the batch size, or a lock forbids it.
            ValueError: If the container would come to contain itself.

        Examples:
            >>> import torch
            >>> from tensordict import TensorDict
            >>> td = TensorDict(batch_size=[2]).set(("arm", "angle"), torch.ones(2))
            >>> td["arm"].batch_size
            torch.Size([2])
        """
        self._set_path(key_path(key), item, inplace, non_blocking)
        return self

    def set_(self, key: NestedKey, item: Any, *, non_blocking: bool = False) -> Self:
        """Copy a value into an entry that exists, also under a lock, and return this container.

        Args:
            key: A string, or a tuple of them for a nested entry.
            item: The value to copy. The entry keeps its storage and its dtype.
            non_blocking: Let a copy between devices run asynchronously.

        Raises:
            KeyError: If the key is missing.
            RuntimeError: If the value does not fit the entry.
        """
        parent, name = self._parent_of(key)
        if parent is None or name not in (parent._data or parent._keys()):
            raise self._missing(key_path(key))
        parent._set_in_place(name, item, non_blocking, False)
        return self

    def set_non_tensor(self, key: NestedKey, value: Any) -> Self:
        """Store any object, a list or a number too, as one value for all rows.

        Args:
            key: A string, or a tuple of them for a nested entry.
            value: The object, which is never converted to a tensor.
        """
        self._set_path(key_path(key), containers.shared_object(value), False, False)
        return self

    def setdefault(self, key: NestedKey, default: Any, inplace: bool = False) -> Any:
        """Store ``default`` as ``set`` would if the key is missing, and return the entry.

        Args:
            key: A string, or a tuple of them for a nested entry.
            default: The value to store.
            inplace: Passed on to ``set``, where a missing key is added either way.
        """
        path = key_path(key)
        if self._look_at(path) is None:
            # Some members of a lazy stack may have the key, and keep what they hold.
            held = [(holder, holder._get(path[-1])) for holder in self._holders_of(path)]
            self._set_path(path, default, inplace, False)
            for holder, entry in held:
                holder._put(path[-1], entry)
        return self.get(path)

    def create_nested(self, key: NestedKey) -> Self:
        """Store an empty tensordict with this batch size, device and names under ``key``."""
        self._set_path(key_path(key), {}, False, False)
        return self

    def del_(self, key: NestedKey) -> Self:
        """Remove an entry, and return this container.

        Raises:
            KeyError: If the key is missing.
            RuntimeError: If its level is locked.
        """
        self._delete(key_path(key))
        return self

    def _delete(self, path: KeyPath) -> None:
        self._check_unlocked()
        holders = self._holders_of(path)
        if not holders:
            raise self._missing(path)
        for holder in holders:
            holder._check_unlocked()
        for holder in holders:
            holder._drop(path[-1])

    def __delitem__(self, key: NestedKey) -> None:
        self._delete(key_path(key))

    def pop(self, key: NestedKey, default: Any = NO_DEFAULT) -> Any:
        """Remove an entry and return it, or return ``default`` if the key is missing.

        Raises:
            KeyError: If the key is missing and there is no default.
            RuntimeError: If its level is locked.
        """
        path = key_path(key)
        entry = self._lookup(path)
        if entry is None:
            if default is NO_DEFAULT:
                raise self._missing(path)
            return default
        value = entry._snapshot() if is_branch(entry) and entry._remote else self.get(path)
        self._delete(path)
        return value

    def popitem(self) -> tuple[str, Any]:
        """Remove the last entry and return it with its key. With none, raise ``KeyError``."""
        keys = self._keys()
        for key in reversed(keys if type(keys) is dict else list(keys)):
            return key, self.pop(key)
        raise KeyError("popitem(): dictionary is empty")

    def _parent_of(self, key: NestedKey) -> tuple[Any, str]:
        """Return the level that a key leads to, or ``None``, and the last part of the key."""
        if type(key) is str:
            return self, key
        path = key_path(key)
        return self._branch(path[:-1]), path[-1]

    def _holders_of(self, path: KeyPath) -> list[Any]:
        """Return the levels that really store ``path``: one, or one per member of a lazy stack."""
        if len(path) == 1:
            return [level for level in self._keyed_levels() if path[0] in level._keys()]
        children = [level._describe(path[0]) for level in self._keyed_levels()]
        return [found for one in children if is_branch(one) for found in one._holders_of(path[1:])]

    def _stores(self, path: KeyPath) -> bool:
        return len(self._holders_of(path)) > 0

    def _require(self, path: KeyPath) -> Entry:
        value = self._lookup(path)
        if value is None:
            raise self._missing(path)
        return value

    def _require_outline(self, path: KeyPath) -> Entry:
        value = self._look_at(path)
        if value is None:
            raise self._missing(path)
        return value

    def _missing(self, path: KeyPath) -> KeyError:
        """Return the error for a path that leads nowhere, from the level where it ends."""
        node, depth = self, 0
        while depth + 1 < len(path) and is_branch(child := node._describe(path[depth])):
            node, depth = child, depth + 1
        key = path[depth]
        if depth + 1 < len(path) and key in node._keys():
            error: KeyError = KeyThroughLeafError(key, path[depth + 1])
        else:
            error = missing_key_error(key, node._keys(), type(node).__name__)
        return suggest_spelling(error, path, lambda other: Entries.__contains__(self, other))

    def _set_path(self, path: KeyPath, value: Any, inplace: bool, non_blocking: bool) -> None:
        key = path[0]
        if len(path) > 1:
            child = self._describe(key)
            if is_branch(child):
                child._set_path(path[1:], value, inplace, non_blocking)
                return
            if child is not None:
                raise KeyThroughLeafError(key, path[1])
            if self._stack_dim is not None and self._holders_of(path[:1]):
                # Some members have this level already, and must keep what it holds.
                lacking = [member for member in self._members() if key not in member._keys()]
                try:
                    for member in lacking:
                        member._set_path(path[:1], {}, False, False)
                    self._set_path(path, value, inplace, non_blocking)
                except Exception:
                    for member in lacking:
                        if key in member._keys():
                            member._drop(key)
                    raise
                return
            # The new levels are built aside, so that a refused value leaves none behind.
            value = {path[1:]: value}
        elif inplace and key in self._keys():
            self._set_in_place(key, value, non_blocking, True)
            return
        if self._locked:
            raise locked_error()
        entry = self._admit(key, value, NON_BLOCKING if non_blocking else BLOCKING)
        self._refuse_cycle(key, entry)
        self._put(key, entry)

    def _set_in_place(self, key: str, value: Any, non_blocking: bool, may_add: bool) -> None:
        data = self._data
        if data is None or not copy_one(data.get(key), ..., value, non_blocking):
            source = self._as_source({key: value}, self._batch_size)
            self._write(whole(self._batch_size), source, may_add, non_blocking)

    def _as_source(self, values: Mapping[Any, Any], size: Size) -> Any:
        """Return ``values`` as a tensordict of batch size ``size``, to be copied into this one.

        What goes into an entry of objects stays an object, even a number or a dictionary.
        """
        source = containers.dense._of({}, size, None, None)
        for key, value in values.items():
            path = key_path(key)
            if type(value) is not Tensor and not isinstance(value, (Tensor, Node)):
                target = self._look_at(path)
                if is_branch(target) and isinstance(value, Mapping):
                    value = target._as_source(value, size)
                elif is_non_tensor(class_of(target)):
                    value = as_objects(value, size)
                else:
                    value = without_rounding(value, target)
            if len(path) == 1 and path[0] not in source._data:
                source._set_path(path, value, False, False)
            else:
                source._merge_path(path, value)
        return source


def content_of(entry: Any) -> Any:
    """Return what ``td[key]`` gives for an entry: a column's objects, or the entry itself."""
    return entry if type(entry) is Tensor or not is_non_tensor(entry) else entry._content()
