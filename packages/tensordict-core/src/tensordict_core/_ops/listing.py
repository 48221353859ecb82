"""Lists keys and entries."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Iterator, KeysView
from typing import Any, TypeAlias

from torch import Tensor
from torch.compiler import is_compiling

from tensordict_core._convert.checkpointed import mapping_error
from tensordict_core._errors import StackError
from tensordict_core._kinds import class_of, default_is_leaf, is_non_tensor, is_tensor_class
from tensordict_core._node.kernels import Node, is_branch
from tensordict_core._ops.entries import Entries
from tensordict_core._torch_private import distributed_checkpoint_asks
from tensordict_keys import KEY_SEPARATOR, KeyPath, unravel_key_to_tuple

IsLeaf: TypeAlias = Callable[[type], bool]


class Listing(Entries):
    """The dictionary-like methods that concern all keys."""

    # Deprecated: ``("a", "b") in td.keys()`` is true without ``include_nested``.
    _finds_nested_keys = False
    # ``key in td.keys(leaves_only=True)`` is false for a nested container.
    _checks_leaf_membership = False

    def keys(
        self,
        include_nested: bool = False,
        leaves_only: bool = False,
        is_leaf: IsLeaf | None = None,
        *,
        sort: bool = False,
    ) -> Keys:
        """Return a live view of the keys, in the order in which they were added.

        Args:
            include_nested: Also list nested keys, as tuples, each before the key of its level.
            leaves_only: Leave out the keys of nested containers.
            is_leaf: Says of an entry's class whether it is a leaf. By default tensors and
                non-tensor entries are. Passing ``default_is_leaf`` by name lists tensors alone.
                ``include_nested`` goes into every level, whatever it says.
            sort: List them alphabetically.

        Examples:
            >>> from tensordict import TensorDict
            >>> list(TensorDict({"arm": {"angle": 0.5}, "step": 3}).keys(include_nested=True))
            [('arm', 'angle'), 'arm', 'step']
        """
        if not (include_nested or leaves_only or sort):
            keys: Keys = TopKeys()
        elif include_nested and leaves_only and is_leaf is None and not sort:
            keys = LeafKeys()
        else:
            keys = Keys()
            keys._nested, keys._leaves_only = include_nested, leaves_only
            keys._is_leaf, keys._sort = is_leaf, sort
        keys._node = self
        return keys

    def items(
        self,
        include_nested: bool = False,
        leaves_only: bool = False,
        is_leaf: IsLeaf | None = None,
        *,
        sort: bool = False,
    ) -> Iterable[tuple[Any, Any]]:
        """Return each key with its entry. The arguments and the order are those of ``keys``."""
        if not (include_nested or leaves_only or sort):
            if self._data is None and distributed_checkpoint_asks():
                raise mapping_error(self)
            return self._entries().items()
        if include_nested and leaves_only and is_leaf is None and not sort:
            return iter(leaf_items(self, (), []))
        items = self._read_all(include_nested, leaves_only, is_leaf, sort)
        return list(items) if sort and not include_nested else items

    def values(
        self,
        include_nested: bool = False,
        leaves_only: bool = False,
        is_leaf: IsLeaf | None = None,
        *,
        sort: bool = False,
    ) -> Iterable[Any]:
        """Return the entries. The arguments and the order are those of ``keys``."""
        if not (include_nested or leaves_only or sort):
            return self._entries().values()
        if include_nested and leaves_only and is_leaf is None and not sort:
            return iter(_leaf_values(self, []))
        values = (value for _, value in self._read_all(include_nested, leaves_only, is_leaf, sort))
        return list(values) if sort and not include_nested else values

    def non_tensor_items(self, include_nested: bool = False) -> tuple[tuple[Any, Any], ...]:
        """Return the non-tensor entries with their keys; nested ones too if ``include_nested``."""
        found = self._list(include_nested, True, is_non_tensor, False, read=False)
        return tuple([(key, self._lookup(unravel_key_to_tuple(key))) for key, _ in found])

    @property
    def sorted_keys(self) -> list[str]:
        """The keys of the top level, in alphabetical order."""
        return sorted(self._keys())

    @property
    def depth(self) -> int:
        """How many levels lie above the deepest leaf, not counting this one."""
        paths: list[KeyPath] = []
        _leaf_keys(self, (), paths)
        return max([1, *[len(path) for path in paths]]) - 1

    def is_empty(self) -> bool:
        """Tell whether there is no leaf at any level."""
        for value in (self._data or self._layout()).values():
            if type(value) is Tensor or not (is_branch(value) and value._has_no_leaf()):
                return False
        return True

    _has_no_leaf = is_empty

    def _read_all(
        self, nested: bool, leaves_only: bool, is_leaf: IsLeaf | None, sort: bool
    ) -> Iterator[tuple[Any, Any]]:
        try:
            return iter(self._list(nested, leaves_only, is_leaf, sort, read=True))
        except StackError as error:
            # The caller may be looking for the lazy stack itself, and stop when it finds it.
            levels = self._list(nested, leaves_only, is_leaf, sort, read=False)
            return _until([item for item in levels if is_branch(item[1])], error)

    def _list(
        self, nested: bool, leaves_only: bool, is_leaf: IsLeaf | None, sort: bool, read: bool
    ) -> list[tuple[Any, Any]]:
        """Return keys with their entries, or with stand-ins for costly leaves unless ``read``."""
        found: list[tuple[Any, Any]] = []
        if is_leaf is default_is_leaf:
            # TorchRL names this test to get tensors alone, which is what it means on PyPI.
            is_leaf = is_tensor_class
        elif not read and getattr(is_leaf, "opens_stacks", False):
            # TorchRL's storages write only the keys listed so, and would drop the objects.
            is_leaf = None
        _walk(self, (), nested, leaves_only, is_leaf, read, found)
        if sort:
            join = KEY_SEPARATOR.join
            found.sort(key=lambda item: join(item[0]) if type(item[0]) is tuple else item[0])
        return found


def _until(items: list[tuple[Any, Any]], error: Exception) -> Iterator[tuple[Any, Any]]:
    yield from items
    raise error


def _walk(
    node: Node,
    prefix: KeyPath,
    nested: bool,
    leaves_only: bool,
    is_leaf: IsLeaf | None,
    read: bool,
    found: list[tuple[Any, Any]],
) -> None:
    if read and node._stack_dim is not None and getattr(is_leaf, "opens_stacks", False):
        entries = {str(at): member for at, member in node._parts().items()}
    elif read:
        entries = node._entries()
    else:
        entries = node._skeleton() if is_leaf is None else node._outline()
    for key, value in entries.items():
        is_level = type(value) is not Tensor and isinstance(value, Node) and not value._is_objects
        if nested and is_level:
            _walk(value, (*prefix, key), nested, leaves_only, is_leaf, read, found)
        if not leaves_only or (not is_level if is_leaf is None else is_leaf(class_of(value))):
            found.append((prefix + (key,) if prefix else key, value))  # noqa: RUF005 (quicker)


# Each of these is ``_walk`` for all leaves at every depth, without its options.


def leaf_items(node: Node, prefix: KeyPath, found: list[Any]) -> list[tuple[Any, Any]]:
    for key, value in (node._data or node._entries()).items():
        if type(value) is not Tensor and (type(value) is type(node) or is_branch(value)):
            leaf_items(value, prefix + (key,), found)  # noqa: RUF005
        elif prefix:
            found.append((prefix + (key,), value))  # noqa: RUF005
        else:
            found.append((key, value))
    return found


def _leaf_keys(node: Node, prefix: KeyPath, found: list[Any]) -> None:
    for key, value in (node._data or node._skeleton()).items():
        if type(value) is Tensor or not (type(value) is type(node) or is_branch(value)):
            found.append(prefix + (key,))  # noqa: RUF005
        else:
            _leaf_keys(value, prefix + (key,), found)  # noqa: RUF005


def _count(node: Node, leaves_only: bool) -> int:
    outline = node._data or node._skeleton()
    count = len(outline)
    for value in outline.values():
        if type(value) is not Tensor and (type(value) is type(node) or is_branch(value)):
            count += _count(value, leaves_only) - leaves_only
    return count


def _leaf_values(node: Node, found: list[Any]) -> list[Any]:
    for value in node._entries().values():
        if type(value) is Tensor or not isinstance(value, Node) or value._is_objects:
            found.append(value)
        else:
            _leaf_values(value, found)
    return found


class Keys(KeysView[Any]):
    """The keys of a container, as a set that follows its changes."""

    _node: Listing
    _nested = _leaves_only = _sort = False
    _is_leaf: IsLeaf | None = None

    # That of ``KeysView`` is written in Python, and would cost as much as the listing.
    __init__ = object.__init__

    def _listed(self) -> list[Any]:
        found = self._node._list(self._nested, self._leaves_only, self._is_leaf, self._sort, False)
        return [key for key, _ in found]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._listed())

    def __len__(self) -> int:
        # list(keys) asks for this as well as for the keys.
        if self._nested and self._is_leaf is None:
            return _count(self._node, self._leaves_only)
        return len(self._node._list(self._nested, self._leaves_only, self._is_leaf, False, False))

    def __contains__(self, key: object) -> bool:
        node = self._node
        if type(key) is str and not self._leaves_only:
            return key in node._keys()
        path = unravel_key_to_tuple(key)
        if not path:
            raise TypeError(f"TensorDict keys are always strings, or tuples of them. Got {key!r}.")
        if len(path) > 1 and not self._nested:
            return node._finds_nested_keys and _found_with_warning(node, path)
        if not (self._leaves_only and node._checks_leaf_membership):
            return path in node
        entry = node._look_at(path)
        return entry is not None and (self._is_leaf or default_is_leaf)(class_of(entry))

    def __getitem__(self, position: int | slice) -> Any:
        return self._listed()[position]

    def __repr__(self) -> str:
        return f"keys({[*self]})"


class TopKeys(Keys):
    """The keys of one level."""

    def __iter__(self) -> Iterator[Any]:
        # A copy lets the caller add and remove entries on the way.
        data = self._node._data
        return iter([*(self._node._keys() if data is None else data)])

    def __len__(self) -> int:
        data = self._node._data
        return len(self._node._keys() if data is None else data)


class LeafKeys(Keys):
    """The keys of all leaves at every depth, which is what nearly every caller asks for."""

    _nested = _leaves_only = True

    def __iter__(self) -> Iterator[Any]:
        found: list[Any] = []
        node = self._node
        for key, value in (node._data or node._skeleton()).items():
            if type(value) is not Tensor and (type(value) is type(node) or is_branch(value)):
                _leaf_keys(value, (key,), found)
            else:
                found.append(key)
        return iter(found)


def _found_with_warning(node: Listing, path: KeyPath) -> bool:
    found = path in node
    if found and not is_compiling():
        warnings.warn(
            f"{path!r} is a nested key, and keys() will stop finding it in TensorDict 0.17. "
            "Test `key in td`, or pass include_nested=True.",
            FutureWarning,
            stacklevel=3,
        )
    return found
