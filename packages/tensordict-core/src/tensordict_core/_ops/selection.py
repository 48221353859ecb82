"""Keeps some entries and leaves out the others. No tensor is copied."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Self

from torch import Tensor

from tensordict_core._arguments import NO_DEFAULT
from tensordict_core._errors import KeyThroughLeafError
from tensordict_core._kinds import is_non_tensor, is_tensor_class
from tensordict_core._node.kernels import is_branch
from tensordict_core._node.walks import map_leaves
from tensordict_core._ops.listing import Listing
from tensordict_keys import (
    KeyPath,
    KeyPattern,
    KeyTree,
    NestedKey,
    expand_patterns,
    key_path,
    key_tree,
)

KeySet = Iterable[NestedKey] | Mapping[NestedKey, NestedKey] | Callable[[KeyPath, Tensor], bool]


class Selection(Listing):
    """Subsets of the keys."""

    def select(
        self,
        *keys: NestedKey | KeyPattern,
        inplace: bool = False,
        strict: bool = True,
        as_tensordict: bool = False,
    ) -> Self:
        """Return a container with only these entries, over the same tensors.

        The levels of the result are new, so its keys can change without changing these.

        Args:
            *keys: The entries to keep, by key or by ``KeyPattern``.
            inplace: Remove the others from this container, and return it.
            strict: Raise for a missing key, or a pattern that matches none, rather than skip it.
            as_tensordict: Return what a typed class or a module wraps, not that class.

        Raises:
            KeyError: If a key is not valid, or is missing and ``strict``.
            RuntimeError: If ``inplace`` meets a lock.

        Examples:
            >>> from tensordict import TensorDict
            >>> td = TensorDict({"step": 3, "arm": {"angle": 0.5, "speed": 2.0}})
            >>> list(td.select(("arm", "speed")).keys(True, True))
            [('arm', 'speed')]
        """
        chosen, strict = self._without_patterns(keys, strict)
        if inplace:
            doomed: list[tuple[Any, str]] = []
            self._find_unselected(key_tree(chosen), strict, doomed)
            result = self._drop_all(doomed)
        else:
            result = self._select(key_tree(chosen), strict)
        return result._unwrapped() if as_tensordict else result

    def exclude(self, *keys: NestedKey | KeyPattern, inplace: bool = False) -> Self:
        """Return a container without these entries, over the same tensors.

        Missing keys are skipped. The levels of the result are new.

        Args:
            *keys: The entries to leave out, by key or by ``KeyPattern``.
            inplace: Remove them from this container, and return it.

        Raises:
            KeyError: If a key is not valid.
            RuntimeError: If ``inplace`` meets a lock.
        """
        chosen, _ = self._without_patterns(keys, False)
        if not inplace:
            return self._exclude(key_tree(chosen))
        return self._drop_paths([key_path(key) for key in chosen])

    def _without_patterns(self, keys: Sequence[Any], strict: bool) -> tuple[Sequence[Any], bool]:
        """Replace each pattern by its matches, and say whether the keys still need checking."""
        for key in keys:
            if isinstance(key, KeyPattern):
                break
        else:
            return keys, strict
        # A match may lie in only some members of a lazy stack, so the other keys are checked here.
        plain = [key for key in keys if not isinstance(key, KeyPattern)]
        self._find_unselected(key_tree(plain), strict, [])
        return expand_patterns(keys, self._stores_leaf, self._keys_under, strict=strict), False

    def _stores_leaf(self, path: KeyPath) -> bool:
        return not all(is_branch(node._describe(path[-1])) for node in self._holders_of(path))

    def _keys_under(self, path: KeyPath) -> list[str]:
        levels = [node._describe(path[-1]) for node in self._holders_of(path)] if path else [self]
        return [key for level in levels if is_branch(level) for key in level._all_keys()]

    def _all_keys(self) -> list[str]:
        """Return the keys, with those that only some members of a lazy stack have."""
        return list(dict.fromkeys([key for one in self._keyed_levels() for key in one._keys()]))

    def _drop_paths(self, paths: list[KeyPath]) -> Self:
        return self._drop_all(
            [(node, path[-1]) for path in paths for node in self._holders_of(path)]
        )

    def clear(self) -> Self:
        """Remove every entry. A lock makes this a ``RuntimeError``."""
        return Selection.select(self, inplace=True)

    def filter_empty_(self) -> Self:
        """Remove the nested levels that hold no leaf. A lock makes this a ``RuntimeError``."""
        paths = self._empty_levels(())
        return self._drop_paths(paths) if paths else self

    def _empty_levels(self, above: KeyPath) -> list[KeyPath]:
        paths: list[KeyPath] = []
        for key, value in self._skeleton().items():
            if type(value) is not Tensor and is_branch(value):
                path = (*above, key)
                paths += [path] if value._has_no_leaf() else value._empty_levels(path)
        return paths

    def filter_non_tensor_data(self) -> Self:
        """Return a container without the non-tensor entries."""
        result: Self = map_leaves(lambda _, leaf: None if is_non_tensor(leaf) else leaf, self)
        return result

    def split_keys(
        self,
        *key_sets: KeySet,
        inplace: bool = False,
        default: Any = NO_DEFAULT,
        strict: bool = True,
        reproduce_struct: bool = False,
    ) -> tuple[Self, ...]:
        """Deal the entries out to one container per set of keys, and a last one for the rest.

        Args:
            *key_sets: Each is a list of keys, a dictionary from keys to their new names, or a
                test ``fn(path, tensor)``. It chooses among what the earlier ones have left.
            inplace: Take the entries out of this container, which is then the last result.
            default: With ``strict=False``, what to store for a missing key. ``None`` skips it.
            strict: Raise for a missing key.
            reproduce_struct: Give every result all the nested levels, empty or not.

        Raises:
            KeyError: If a key is missing and ``strict``. Nothing has changed then.
            RuntimeError: If ``inplace`` meets a lock.
        """
        rest, results, taken = self._copy(), [], []
        for key_set in key_sets:
            names = rest._chosen_by(key_set)
            present = [path for path in names if strict or path in rest]
            result: Any = rest._select(key_tree(present), strict)
            if moves := {old: names[old] for old in present if names[old] != old}:
                result = result.rename_keys(moves)
            for path in names:
                if path not in rest and default is not NO_DEFAULT and default is not None:
                    result._set_path(names[path], default, False, False)
            if reproduce_struct:
                result._add_levels_of(self)
            rest._drop_paths(present)
            results.append(result)
            taken += present
        if inplace:
            emptied = [] if reproduce_struct else rest._empty_levels(())
            return (*results, self.exclude(*taken, *emptied, inplace=True))
        return (*results, rest if reproduce_struct else rest.filter_empty_())

    def separates(
        self,
        *keys: NestedKey,
        default: Any = NO_DEFAULT,
        strict: bool = True,
        filter_empty: bool = True,
    ) -> Self:
        """Take entries out of this container, and return them in a new one.

        Args:
            *keys: The entries to take.
            default: What the result holds for a missing key, which is then no error.
            strict: Raise for a missing key. If not, and without a default, it holds ``None``.
            filter_empty: Also remove the levels that this leaves empty.

        Raises:
            KeyError: If a key is missing, ``strict`` is true and there is no default.
            RuntimeError: If this container is locked.
        """
        paths = [key_path(key) for key in keys]
        present = [path for path in paths if (strict and default is NO_DEFAULT) or path in self]
        result = self._select(key_tree(present), True)
        found = set(present)
        for path in paths:
            if path not in found:
                result._set_path(path, None if default is NO_DEFAULT else default, False, False)
        self.exclude(*present, inplace=True)
        if filter_empty:
            self._prune(present)
        return result

    def _chosen_by(self, key_set: KeySet) -> dict[KeyPath, KeyPath]:
        if isinstance(key_set, Mapping):
            return {key_path(old): key_path(new) for old, new in key_set.items()}
        if isinstance(key_set, str):
            key_set = [key_set]
        elif callable(key_set):
            test, items = key_set, self._list(True, True, is_tensor_class, False, read=True)
            key_set = [key for key, value in items if test(key_path(key), value)]
        return {key_path(key): key_path(key) for key in key_set}

    def _add_levels_of(self, model: Listing) -> None:
        for key, value in model._outline().items():
            if is_branch(value) and key not in self._keys():
                self._put(key, value._select({}, False))
            if is_branch(value) and is_branch(child := self._describe(key)):
                child._add_levels_of(value)

    def _prune(self, removed: Iterable[KeyPath]) -> None:
        """Remove the levels that have nothing left since ``removed`` were taken out."""
        for path in removed:
            for end in range(len(path) - 1, 0, -1):
                level = self._branch(path[:end])
                if level is None:
                    continue
                if (
                    level._data
                    or level._all_keys()
                    or self._branch(path[: end - 1])._is_tensorclass
                ):
                    break
                self._delete(path[:end])

    def _select(self, tree: KeyTree, strict: bool) -> Self:
        if self._stack_dim is not None:
            return self._each_member(lambda member: member._select(tree, strict))
        entries = {}
        for key, below in tree.items():
            value = self._get(key) if below is None else self._describe(key)
            if below is None and value is not None:
                entries[key] = value._copy() if is_branch(value) else value
            elif below is not None and is_branch(value):
                entries[key] = value._select(below, strict)
            elif strict:
                raise self._missing((key, *(below or ())))
        return self._like(entries, self._batch_size, self._device, self._names)

    def _exclude(self, tree: KeyTree) -> Self:
        if self._stack_dim is not None:
            return self._each_member(lambda member: member._exclude(tree))
        entries = {}
        for key, value in self._outline().items():
            if key in tree:
                below = tree[key]
                if below is None:
                    continue
                if is_branch(value):
                    entries[key] = value._exclude(below)
                    continue
            if type(value) is not Tensor:
                value = value._copy() if is_branch(value) else self._get(key)
            entries[key] = value
        return self._like(entries, self._batch_size, self._device, self._names)

    def _find_unselected(self, tree: KeyTree, strict: bool, doomed: list[tuple[Any, str]]) -> None:
        if self._stack_dim is not None:
            for member in self._members():
                member._find_unselected(tree, strict, doomed)
            return
        outline = self._outline()
        for key in tree:
            if strict and key not in outline:
                raise self._missing((key,))
        for key, value in outline.items():
            below = tree.get(key)
            if below is not None and is_branch(value):
                value._find_unselected(below, strict, doomed)
            elif below is not None and strict:
                raise KeyThroughLeafError(key, next(iter(below)))
            elif below is not None or key not in tree:
                doomed.append((self, key))

    def _drop_all(self, doomed: list[tuple[Any, str]]) -> Self:
        self._check_unlocked()
        for node, _ in doomed:
            node._check_unlocked()
        for node, key in doomed:
            if key in node._keys():
                node._drop(key)
        return self
