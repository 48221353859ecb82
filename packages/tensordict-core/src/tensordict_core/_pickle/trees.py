"""The pickled form of each kind of container.

- Nested dense levels go as one recipe with one list of leaves. Any other container is an object of
  its own, so that it is still one object where a pickle refers to it twice.
- ``torch.load(weights_only=True)`` may call the functions here with anything. They import nothing
  and run no code of the class that they build.
- Where a class is not to be found, its data comes back in a plain container.
"""

from __future__ import annotations

import contextlib
import pkgutil
import sys
from pathlib import Path
from typing import Any

import torch
from torch import Size, Tensor

from tensordict_core._node.kernels import Node
from tensordict_core._node.tree import Kind, Level, build, restore_class
from tensordict_core._pickle.leaves import Leaves
from tensordict_core._registry import containers, find_class, register_class
from tensordict_core._stored_names import MOVED

_TORCH_SAVE_PROTOCOL = 2
_NO_FOLDER = "A write to these objects would not reach their directory. Open it with load_memmap."


def is_torch_save(protocol: Any) -> bool:
    """Tell, inside ``__reduce_ex__``, whether this is for a checkpoint.

    A checkpoint holds values. Any other pickle may refer to a file or a server.
    """
    return bool(protocol <= _TORCH_SAVE_PROTOCOL or _pickling_module() == "torch.serialization")


def _pickling_module() -> str | None:
    """Return the name of the module that has called the pickler."""
    frame: Any = sys._getframe(1)
    while frame is not None and frame.f_globals.get("__name__", "").startswith("tensordict_"):
        frame = frame.f_back
    return frame and frame.f_globals.get("__name__")  # type: ignore[no-any-return]


def reduce_tree(node: Any, protocol: int) -> tuple[Any, ...]:
    """Return the pickle recipe of an in-memory container."""
    if is_torch_save(protocol):
        protocol = _TORCH_SAVE_PROTOCOL
    if node._is_objects:
        return _reduce_objects(node, protocol)
    if node._unwrapped() is not node:
        return rebuild_wrapper, (
            name_of_class(type(node), protocol),
            node._tensordict,
            own_attributes(node),
        )
    if node._stack_dim is not None:
        return _reduce_lazy(node, protocol)
    recipe = _Recipe(protocol)
    recipe.add(node._snapshot())
    is_subclass = type(node) is not containers.dense and isinstance(node, containers.dense)
    kind = name_of_class(type(node), protocol) if is_subclass else None
    leaves = Leaves(recipe.tensors, raw=protocol > _TORCH_SAVE_PROTOCOL)
    return rebuild_dense, (recipe.levels, leaves, kind, own_attributes(node))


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
        "_tensordict",
        "_cells",
        "_rows",
        "_stacked_members",
        "_stack_dim_name",
    ]
)


def name_of_class(cls: type, protocol: int) -> object:
    """Return what to pickle for a class. It loads as the class, or else as its name."""
    if not is_torch_save(protocol) and is_importable(cls):
        # cloudpickle sends a class of a script by value, if it is given the class itself.
        is_direct = cls.__module__ == "__main__" or cls.__module__.startswith("tensordict_")
        return cls if is_direct else _ClassToImport(cls)
    register_class(cls)
    return f"{cls.__module__}.{cls.__qualname__}"


def is_importable(target: Any) -> bool:
    """Tell whether ``pickle`` can find a class or a function by its name."""
    found: object = sys.modules.get(target.__module__)
    for name in target.__qualname__.split("."):
        found = getattr(found, name, None)
    return found is target


class _ClassToImport:
    def __init__(self, cls: type) -> None:
        self._place = cls.__module__, cls.__qualname__

    def __reduce__(self) -> tuple[Any, ...]:
        return import_class, self._place

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return import_class(*self._place)


def import_class(module: str, name: str) -> Any:
    """Find a class as ``pickle`` does, or return its name. ``weights_only`` refuses this."""
    with contextlib.suppress(ImportError, AttributeError):
        return pkgutil.resolve_name(f"{module}:{name}")
    return f"{module}.{name}"


def class_named(kind: type | str, base: type, default: type | None = None) -> Any:
    """Undo ``name_of_class``, for a class that derives from ``base``, which is the default."""
    cls = find_class(MOVED.get(kind, kind)) if isinstance(kind, str) else kind
    if cls is not None and not issubclass(cls, base):
        raise TypeError(f"{cls.__qualname__} is not a {base.__name__}.")
    return cls or default or base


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
                self.tensors.append(value)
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
        cls = kind if len(nodes) == len(levels) - 1 else None
        level = Level(Kind.DENSE, Size(size), names, device and torch.device(device), 0, cls)
        node = build(level, entries)
        if directory is not None:
            node._directory = Path(directory)
        if locked:
            node._lock()
        nodes.append(node)
    follow_map_location(nodes[-1]._unwrapped())
    vars(nodes[-1]).update(attributes)
    return nodes[-1]


def follow_map_location(node: Any) -> None:
    """Give each level that has a device the one on which its tensors arrived."""
    if node._stack_dim is None and node._device is not None:
        devices = {leaf.device for leaf in node._leaves()}
        if devices and devices != {node._device}:
            node._set_device(devices.pop() if len(devices) == 1 else None)
        return
    for value in node._parts().values():
        if type(value) is containers.dense:
            follow_map_location(value)


def _reduce_lazy(node: Any, protocol: int) -> tuple[Any, ...]:
    kind = None if type(node) is containers.lazy else name_of_class(type(node), protocol)
    directory = _directory_of(node, protocol)
    layout = (node._stack_dim, node._stack_dim_name, node._batch_size, node._device)
    state = (kind, node._members(), layout, node._locked_itself, directory)
    return rebuild_lazy, (*state, own_attributes(node))


def rebuild_lazy(
    kind: Any,
    members: list[Any],
    layout: tuple[Any, ...],
    locked: bool,
    directory: str | None,
    attributes: Any = (),
) -> Any:
    """Return a lazy stack of ``members``."""
    dim, name, size, device = layout
    names = tuple([name if at == dim else None for at in range(len(size))])
    stack = build(Level(Kind.LAZY, size, names, device, dim, kind), dict(enumerate(members)))
    stack._directory = None if directory is None else Path(directory)
    stack.__dict__.update(attributes)
    if locked:
        stack._lock()
    return stack


def rebuild_wrapper(kind: Any, source: Any, attributes: dict[str, Any]) -> Any:
    """Return ``source`` as an instance of a typed class."""
    wrapper = restore_class(source, kind)
    vars(wrapper).update(attributes)
    return wrapper


def _reduce_objects(column: Any, protocol: int) -> tuple[Any, ...]:
    # A class such as MetaData[int] cannot be found by name. Its check has been made.
    cls = next(base for base in type(column).__mro__ if "[" not in base.__name__)
    layout = (tuple(column._batch_size), column._device, column._names)
    kind = name_of_class(cls, protocol)
    rows = (lambda: [column.data]) if column._is_shared_object else column._flat
    # Asking a view of one object for its cells would cut it from its source.
    is_view = getattr(column._cells, "shows_one_object", False)
    if is_view or protocol <= _TORCH_SAVE_PROTOCOL or type(cells := column._own_cells()) is list:
        return rebuild_objects, (kind, rows(), layout)
    to_process = _pickling_module() == "multiprocessing.reduction"
    if (chosen := cells.for_pickle(rows, to_process)) is not None:
        return rebuild_objects, (kind, chosen, layout)
    if not column._is_shared_object:
        return rebuild_stored_objects, (kind, column._cells, layout, {"_rows": column._rows})
    if column._origin is None:
        return rebuild_stored_objects, (kind, column._cells, layout, {"_at": column._at})
    owner, rows = column._window()
    return rebuild_object_view, (owner, tuple(rows.shape), rows.stride(), rows.storage_offset())


def rebuild_objects(kind: Any, cells: Any, layout: tuple[Any, ...], mirror: Any = None) -> Any:
    """Return a non-tensor entry. Only the pickles of version 1 have a ``mirror``."""
    size, device, names = layout
    if mirror is not None:
        cells = containers.fixed_cells(cells, _NO_FOLDER)
    plain = containers.object_column if len(cells) != 1 else containers.shared_object
    column = class_named(kind, Node, plain)._of(cells, Size(size))
    column._device, column._names = device, names
    return column


def rebuild_stored_objects(kind: Any, cells: Any, layout: Any, window: dict[str, Any]) -> Any:
    """Return a non-tensor entry that shows some of ``cells``."""
    column = rebuild_objects(kind, cells, layout)
    vars(column).update(window)
    return column


def rebuild_object_view(owner: Any, *layout: Any) -> Any:
    """Return some rows of an entry that holds one object for all."""
    return owner._strided(*layout)
