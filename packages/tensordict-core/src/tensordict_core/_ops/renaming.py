"""Moves entries to other keys. No tensor is copied."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Self

from torch import Tensor

from tensordict_core._kinds import class_of, default_is_leaf
from tensordict_core._node.kernels import is_branch
from tensordict_core._node.reading import keyed_leaves
from tensordict_core._ops.listing import IsLeaf, leaf_items
from tensordict_core._ops.selection import Selection
from tensordict_core._ops.write_back import WriteBack
from tensordict_core._registry import containers
from tensordict_keys import (
    KEY_SEPARATOR,
    KeyPath,
    NestedKey,
    find_overlap,
    join_keys,
    key_path,
    plan_renames,
    shortest_key,
    split_keys,
)


class Renaming(Selection, WriteBack):
    """Renames, and the change between nested keys and joined ones."""

    _renames_keys = True

    def rename_key_(self, old_key: NestedKey, new_key: NestedKey, safe: bool = False) -> Self:
        """Move one entry to another key, at any level, and return this container.

        Args:
            old_key: Where it is.
            new_key: Where it goes. An entry that is there is replaced.
            safe: Raise rather than replace an entry.

        Raises:
            KeyError: If ``old_key`` is missing, or ``safe`` and ``new_key`` is taken.
            RuntimeError: If a lock forbids it, or the entry does not fit its new level.
        """
        data = self._data or {}
        # Within one level in memory, onto a free key, nothing else can be in the way.
        if (
            type(old_key) is str
            and type(new_key) is str
            and old_key in data
            and new_key not in data
        ):
            self._set_path((new_key,), data[old_key], False, False)
            self._drop(old_key)
            return self
        old, new = key_path(old_key), key_path(new_key)
        self._check_unlocked()
        self._require_outline(old)
        if old == new:
            return self
        if safe and new[: len(old)] != old and self._holders_of(new):
            raise KeyError(f"key {shortest_key(new)} already present in TensorDict.")
        for holder in self._holders_of(old):
            holder._check_unlocked()
        self._move_entry(old, new)
        return self

    def rename_keys(self, mapping: Mapping[Any, Any], *, strict: bool = True) -> Self:
        """Return a new, unlocked tree over the same leaves, with several keys changed at once.

        All entries leave their places before any arrives, so two can change places. A level that
        loses its last entry this way is removed.

        Args:
            mapping: From each old key to its new one. Both may be nested, or a ``KeyPattern``.
            strict: Raise for an old key that is missing, rather than skip it.

        Raises:
            KeyError: If a key is not valid, or an old key is missing and ``strict``.
            ValueError: If two old keys or two new keys overlap, or a new key is taken.
            AttributeError: If a new key is not a field of a tensorclass.
            NotImplementedError: On an HDF5 file or a store.

        Examples:
            >>> from tensordict import TensorDict
            >>> td = TensorDict({"raw": {"p": 1.0}, "t": 0})
            >>> list(td.rename_keys({("raw", "p"): "pressure"}).keys())
            ['t', 'pressure']
        """
        if not self._unwrapped()._renames_keys:
            raise NotImplementedError(
                f"{type(self).__name__} cannot rename keys in a copy. Call to_tensordict() first."
            )
        plan = plan_renames(
            mapping, self._stores, self._stores_leaf, strict=strict, children=self._keys_under
        )
        self._check_destinations([new for _, new in plan])
        result = self._copy()
        result._move_entries(plan)
        result._prune([old for old, _ in plan])
        return result

    def flatten_keys(
        self, separator: str = KEY_SEPARATOR, inplace: bool = False, is_leaf: IsLeaf | None = None
    ) -> Any:
        """Return one level that holds every leaf, each under its nested key joined into a string.

        Args:
            separator: What goes between the parts of a key.
            inplace: Change this container, and return it. A ``with`` block changes it back.
            is_leaf: Says of a nested container's class whether to keep it whole.

        Raises:
            KeyError: If two keys would become the same string. Nothing has changed then.
            RuntimeError: If ``inplace`` meets a lock, or would lose the keys that only some members
                of a nested lazy stack have.
        """
        if inplace and is_leaf is None:
            _refuse_lossy_flattening(self)
        flat = self._unwrapped()._flattened(separator, is_leaf)
        if inplace:
            return self._take_over(flat)._on_exit(lambda td, _: td.unflatten_keys(separator, True))
        return flat._writing_back(self, lambda result: result.unflatten_keys(separator))

    def unflatten_keys(self, separator: str = KEY_SEPARATOR, inplace: bool = False) -> Any:
        """Return a tree whose nested keys are the top-level keys split at ``separator``.

        Args:
            separator: What parts a key.
            inplace: Change this container, and return it.

        Raises:
            KeyError: If two entries would meet at one key. Nothing has changed then.
            RuntimeError: If ``inplace`` meets a lock.
        """
        tree = self._unwrapped()._unflattened(separator)
        if inplace:
            return self._take_over(tree)._on_exit(lambda td, _: td.flatten_keys(separator, True))
        return tree._writing_back(self, lambda result: result.flatten_keys(separator))

    def _check_destinations(self, paths: Sequence[KeyPath]) -> None:
        """Let a class with declared fields refuse the new keys of a rename."""

    def _move_entry(self, old: KeyPath, new: KeyPath) -> None:
        if self._stack_dim is not None:
            for member in self._members():
                # Views of one parent share their keys, so an earlier member may have done it.
                if member._stores(old):
                    member._move_entry(old, new)
        elif old[0] == new[0] and len(old) > 1 and len(new) > 1:
            self._branch(old[:1])._move_entry(old[1:], new[1:])
        else:
            value = self._require(old)
            value = value._snapshot() if is_branch(value) and value._remote else value
            if new[: len(old)] == old:
                self._set_path(old, {new[len(old) :]: value}, False, False)
                return
            if old[-1] == new[-1] and _is_one_level(self._branch(old[:-1]), self._branch(new[:-1])):
                return
            # Written first, so that a refusal loses nothing.
            self._set_path(new, value, False, False)
            if old[: len(new)] != new:
                self._delete(old)

    def _move_entries(self, plan: Sequence[tuple[KeyPath, KeyPath]]) -> None:
        """Carry out a checked plan in place. A lazy stack does it member by member."""
        if self._stack_dim is not None:
            for member in self._members():
                member._move_entries([move for move in plan if member._stores(move[0])])
            return
        inside: dict[str, list[tuple[KeyPath, KeyPath]]] = {}
        crossing = []
        for old, new in plan:
            if old[0] == new[0] and len(old) > 1 and len(new) > 1:
                inside.setdefault(old[0], []).append((old[1:], new[1:]))
            else:
                crossing.append((old, new))
        values = []
        for old, _ in crossing:
            parent = self._branch(old[:-1]) if len(old) > 1 else self
            values.append(parent._get(old[-1]))
            if values[-1] is None:
                raise self._missing(old)
            parent._drop(old[-1])
        for key, moves in inside.items():
            self._branch((key,))._move_entries(moves)
        for (_, new), value in zip(crossing, values, strict=True):
            self._set_path(new, value, False, False)

    def _flattened(self, separator: str, is_leaf: IsLeaf | None) -> Self:
        if self._stack_dim is not None:
            return self._each_member(lambda m: m._unwrapped()._flattened(separator, is_leaf))
        paths: list[KeyPath] = []
        values: list[Any] = []
        _gather(self._snapshot(), (), is_leaf or default_is_leaf, paths, values)
        entries = dict(zip(join_keys(paths, separator), values, strict=True))
        return self._like(entries, self._batch_size, self._device, self._names)

    def _unflattened(self, separator: str) -> Any:
        if self._stack_dim is not None:
            return self._each_member(lambda member: member._unwrapped()._unflattened(separator))
        flat = self._parts()
        if [key for key, value in flat.items() if type(value) is not Tensor and is_branch(value)]:
            return self._unflattened_into_levels(separator)
        size, device, names = self._batch_size, self._device, self._names
        entries: dict[str, Any] = {}
        for path, value in zip(split_keys(flat, separator), flat.values(), strict=True):
            level = entries
            for key in path[:-1]:
                if key not in level:
                    level[key] = containers.dense._of({}, size, device, names)
                level = level[key]._data
            level[path[-1]] = value
        return self._like(entries, size, device, names)

    def _unflattened_into_levels(self, separator: str) -> Any:
        """Unflatten a tree that has nested levels already, which the split keys may lead into."""
        result: Any = self._like({}, self._batch_size, self._device, self._names)
        paths: list[KeyPath] = []
        for key, value in self._parts().items():
            (path,) = split_keys([key], separator)
            inner = (
                [below for below, _ in leaf_items(value, (), [])] if is_branch(value) else [None]
            )
            paths += [path if below is None else (*path, *key_path(below)) for below in inner]
        if overlap := find_overlap(paths):
            raise KeyError(f"Unflattening key(s) in tensordict will override an entry: {overlap}")
        for key, value in self._parts().items():
            (path,) = split_keys([key], separator)
            result._merge_path(path, value._copy() if is_branch(value) else value)
        return result

    def _take_over(self, other: Any) -> Self:
        """Replace the entries by those of ``other``, which has the same batch size and members."""
        self._check_unlocked()
        if self._stack_dim is not None:
            for member, new in zip(self._members(), other._members(), strict=True):
                member._take_over(new)
            return self
        entries = dict(other._entries())
        self._check_destinations([(key,) for key in entries])
        for key in list(self._keys()):
            self._drop(key)
        for key, value in entries.items():
            self._put(key, value)
        return self


def _is_one_level(first: Any, second: Any) -> bool:
    """Tell whether two keys lead to the same container, where a move would delete what it wrote."""
    return second is not None and first._unwrapped() is second._unwrapped()


def _refuse_lossy_flattening(node: Any) -> None:
    for value in node._layout().values():
        if type(value) is not Tensor and is_branch(value):
            if node._stack_dim is None and value._stack_dim is not None:
                keyed_leaves(value, "flatten_keys")
            else:
                _refuse_lossy_flattening(value)


def _gather(
    node: Any, prefix: KeyPath, is_leaf: IsLeaf, paths: list[KeyPath], values: list[Any]
) -> None:
    for key, value in node._dense_entries().items():
        if type(value) is Tensor or not is_branch(value) or is_leaf(class_of(value)):
            paths.append(prefix + (key,))  # noqa: RUF005 (quicker)
            values.append(value)
        else:
            _gather(value, (*prefix, key), is_leaf, paths, values)
