"""The pickled form of each kind of container.

- Nested dense levels go as one recipe with one list of leaves. Any other container is an object of
  its own, so that it is still one object where a pickle refers to it twice.
- ``torch.load(weights_only=True)`` may call the functions here with anything. They import nothing
  and run no code of the class that they build.
"""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Any

import torch
from torch import Size, Tensor

from tensordict_core._node.kernels import Node
from tensordict_core._pickle.leaves import Leaves
from tensordict_core._registry import containers, find_class, register_class
from tensordict_core._stored_names import MOVED

_TORCH_SAVE_PROTOCOL = 2


def reduce_tree(node: Any, protocol: int) -> tuple[Any, ...]:
    """Return the pickle recipe of an in-memory container."""
    if node._is_objects:
        return _reduce_objects(node, protocol)
    if node._unwrapped() is not node:
        return rebuild_wrapper, (
            name_of_class(type(node), protocol),
            node._source,
            own_attributes(node),
        )
    if node._stack_dim is not None:
        return _reduce_lazy(node, protocol)
    recipe = _Recipe(protocol)
    recipe.add(node._snapshot())
    is_subclass = type(node) is not containers.dense and isinstance(node, containers.dense)
    kind = name_of_class(type(node), protocol) if is_subclass else None
    return rebuild_dense, (recipe.levels, Leaves(recipe.tensors), kind, own_attributes(node))


def own_attributes(node: Node) -> dict[str, Any]:
    """Return the attributes that a user or a subclass has set on a container."""
    if node._remote or vars(node).keys() <= _STORAGE:
        return {}
    kind = type(node)
    return {
        name: value
        for name, value in vars(node).items()
        if name not in _STORAGE and not hasattr(kind, name)
    }


# The attributes of a dense level, and others that are not declared on a class.
_STORAGE = frozenset(
    [
        "_data",
        "_batch_size",
        "_device",
        "_names",
        "_locked",
        "_source",
        "_tensordict",
        "_cells",
        "_rows",
        "_stacked_members",
        "_stack_dim_name",
    ]
)


def name_of_class(cls: type, protocol: int) -> type | str:
    """Return ``cls``, or its name where the reader could not or should not import it."""
    if protocol > _TORCH_SAVE_PROTOCOL and _is_importable(cls):
        return cls
    register_class(cls)
    return f"{cls.__module__}.{cls.__qualname__}"


def _is_importable(cls: type) -> bool:
    found: object = sys.modules.get(cls.__module__)
    for name in cls.__qualname__.split("."):
        found = getattr(found, name, None)
    return found is cls


def class_named(kind: type | str, base: type) -> Any:
    """Undo ``name_of_class``, for a class that has to derive from ``base``."""
    cls = find_class(MOVED.get(kind, kind)) if isinstance(kind, str) else kind
    if cls is None:
        raise RuntimeError(
            f"The data holds an instance of {kind}, a class that is not defined here. Import its "
            "module before loading."
        )
    if not issubclass(cls, base):
        raise TypeError(f"{cls.__qualname__} is not a {base.__name__}.")
    return cls


def _directory_of(node: Node, protocol: int) -> str | None:
    mapped = node._directory is not None and protocol > _TORCH_SAVE_PROTOCOL
    return str(node._directory) if mapped else None


class _Recipe:
    """Dense levels, children first.

    In a level, a number from 0 up stands for a leaf, and one below 0 for an earlier level.
    """

    def __init__(self, protocol: int) -> None:
        self._protocol = protocol
        self.levels: list[tuple[Any, ...]] = []
        self.tensors: list[Tensor] = []
        self._numbers: dict[int, int] = {}

    def add(self, node: Any) -> int:
        entries, numbers = dict(node._entries()), self._numbers
        for key, value in entries.items():
            if id(value) in numbers:
                entries[key] = numbers[id(value)]
            elif isinstance(value, Tensor):
                entries[key] = numbers[id(value)] = len(self.tensors)
                # A checkpoint holds the data of a memory map, and not the path to it.
                copied = self._protocol <= _TORCH_SAVE_PROTOCOL and hasattr(value, "_is_memmap")
                self.tensors.append(value.as_subclass(Tensor) if copied else value)
            elif type(value) is containers.dense and value._packed is None:
                entries[key] = numbers[id(value)] = self.add(value)
        directory = _directory_of(node, self._protocol)
        device = None if node._device is None else str(node._device)
        size = tuple(node._batch_size)
        self.levels.append((entries, size, device, node._names, node._locked, directory))
        return -len(self.levels)


def rebuild_dense(
    levels: list[tuple[Any, ...]], tensors: list[Tensor], kind: Any, attributes: dict[str, Any]
) -> Any:
    """Return the last of ``levels``, with all that it holds."""
    nodes: list[Any] = []
    for entries, size, device, names, locked, directory in levels:
        entries = {
            key: value
            if type(value) is not int
            else tensors[value]
            if value >= 0
            else nodes[~value]
            for key, value in entries.items()
        }
        is_root = len(nodes) == len(levels) - 1
        cls = class_named(kind, containers.dense) if is_root and kind else containers.dense
        node = cls._of(entries, Size(size), device and torch.device(device), names)
        if directory is not None:
            node._directory = Path(directory)
        if locked:
            node._lock()
        nodes.append(node)
    follow_map_location(nodes[-1])
    vars(nodes[-1]).update(attributes)
    return nodes[-1]


def follow_map_location(node: Any) -> None:
    """Give each level that has a device the one on which its tensors arrived."""
    if node._device is not None:
        devices = {leaf.device for leaf in node._leaves()}
        if devices and devices != {node._device}:
            node._set_device(devices.pop() if len(devices) == 1 else None)
        return
    for value in node._entries().values():
        if type(value) is containers.dense:
            follow_map_location(value)


def _reduce_lazy(node: Any, protocol: int) -> tuple[Any, ...]:
    kind = None if type(node) is containers.lazy else name_of_class(type(node), protocol)
    directory = _directory_of(node, protocol)
    layout = (node._stack_dim, node._stack_dim_name, node._batch_size, node._device)
    return rebuild_lazy, (kind, node._members(), layout, node._locked_itself, directory)


def rebuild_lazy(
    kind: Any, members: list[Any], layout: tuple[Any, ...], locked: bool, directory: str | None
) -> Any:
    """Return a lazy stack of ``members``."""
    cls = containers.lazy if kind is None else class_named(kind, containers.lazy)
    dim, name, size, device = layout
    if members:
        stack = cls._of(members, dim, name)
    else:
        inner = (*size[:dim], *size[dim + 1 :])
        stack = containers.lazy(stack_dim=dim, batch_size=inner, device=device, stack_dim_name=name)
    stack._directory = None if directory is None else Path(directory)
    if locked:
        stack._lock()
    return stack


def rebuild_wrapper(kind: Any, source: Any, attributes: dict[str, Any]) -> Any:
    """Return ``source`` as an instance of a typed class."""
    wrapper = class_named(kind, Node)._around(source)
    vars(wrapper).update(attributes)
    return wrapper


def _reduce_objects(column: Any, protocol: int) -> tuple[Any, ...]:
    # A class such as MetaData[int] cannot be found by name. Its check has been made.
    cls = next(base for base in type(column).__mro__ if "[" not in base.__name__)
    layout = (tuple(column._batch_size), column._device, column._names)
    kind = name_of_class(cls, protocol)
    if protocol <= _TORCH_SAVE_PROTOCOL or isinstance(column._own_cells(), list):
        cells = [column.data] if column._is_shared_object else column._flat()
        return rebuild_objects, (kind, cells, layout)
    if not column._is_shared_object:
        return rebuild_stored_objects, (kind, column._cells, layout, {"_rows": column._rows})
    if column._origin is None:
        return rebuild_stored_objects, (kind, column._cells, layout, {"_at": column._at})
    owner, rows = column._window()
    return rebuild_object_view, (owner, tuple(rows.shape), rows.stride(), rows.storage_offset())


def rebuild_objects(kind: Any, cells: Any, layout: tuple[Any, ...], mirror: Any = None) -> Any:
    """Return a non-tensor entry. Only the pickles of version 1 have a ``mirror``."""
    size, device, names = layout
    column = class_named(kind, Node)._of(cells, Size(size))
    column._device, column._names = device, names
    return column if mirror is None else mirror.attach(column)


def rebuild_stored_objects(kind: Any, cells: Any, layout: Any, window: dict[str, Any]) -> Any:
    """Return a non-tensor entry that shows some of ``cells``."""
    column = rebuild_objects(kind, cells, layout)
    vars(column).update(window)
    return column


def rebuild_object_view(owner: Any, *layout: Any) -> Any:
    """Return some rows of an entry that holds one object for all."""
    return owner._strided(*layout)
