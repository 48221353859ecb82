"""One description of a stored tree, for every format.

``split`` takes one level apart, and ``build`` puts it together again. A format walks the tree with
these two, and keeps only its own bytes and their validation. Only ``build`` restores a class, and
it runs no code of that class and imports nothing.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import Any, Final, NamedTuple

import torch
from torch import Size, Tensor, nn

from tensordict_core._arguments import NO_BATCH
from tensordict_core._jagged import (
    jagged_from_parts,
    jagged_parts,
    nested_over,
    nested_values,
    without_holes,
)
from tensordict_core._move import Names
from tensordict_core._node.kernels import Node, is_branch
from tensordict_core._node.protocol import Entry, Parts
from tensordict_core._registry import classes_called, containers, find_class
from tensordict_core._torch_private import nested_sizes
from tensordict_core._unbatched import UnbatchedTensor


class Kind:
    """What a level is, and so what its parts are."""

    # Entries by key.
    DENSE: Final = "dense"
    # Members by position.
    LAZY: Final = "lazy"
    # ``cells``: one object for all rows, one about the whole batch, or one for each row.
    OBJECT: Final = "object"
    METADATA: Final = "metadata"
    COLUMN: Final = "column"
    # ``data``.
    UNBATCHED: Final = "unbatched"
    # ``values``, ``offsets`` and, if there are holes between the rows, ``lengths``.
    JAGGED: Final = "jagged"
    # A strided nested tensor. ``values``, end to end, and ``sizes``, with the shape of each row.
    NESTED: Final = "nested"

    OBJECTS: Final = (OBJECT, METADATA, COLUMN)


class Level(NamedTuple):
    """All that there is to an entry besides its parts.

    Attributes:
        kind: One of ``Kind``.
        batch_size: Of a lazy stack, with its own dimension. Of an unbatched tensor, its parent's.
        names: The names of those dimensions.
        device: The device that the container declares.
        dim: The stack dimension of a lazy stack, or the ragged one of a jagged tensor.
        cls: The typed class or the subclass to restore, or its ``class_name``.
    """

    kind: str
    batch_size: Size = NO_BATCH
    names: Names | None = None
    device: torch.device | None = None
    dim: int = 0
    cls: type | str | None = None


def is_dense_tensor(entry: object) -> bool:
    """Tell whether an entry is a tensor that ``split`` does not take apart."""
    return isinstance(entry, Tensor) and not (entry.is_nested or isinstance(entry, UnbatchedTensor))


def split(entry: Entry, *, read: bool = True, compact: bool = False) -> tuple[Level, Parts]:
    """Take apart any entry but a dense tensor. Callers do not change the parts.

    Args:
        entry: A container, a non-tensor entry, or a nested or unbatched tensor.
        read: If false, a ``Stub`` stands for each leaf of a file or a server.
        compact: Leave out what lies between the rows of a jagged tensor, in a copy. For writers.
    """
    if not isinstance(entry, Node):
        is_compacted = compact and entry.layout is torch.jagged and not entry.is_meta
        return _split_tensor(without_holes(entry) if is_compacted else entry)
    node: Any = entry
    if node._is_objects:
        level = Level(Kind.COLUMN, node._batch_size, node._names, node._device)
        if not node._is_shared_object or node._was_spread():
            return level, {"cells": node._cells if node._rows is None else node._flat()}
        kind = Kind.METADATA if isinstance(node, containers.metadata) else Kind.OBJECT
        return level._replace(kind=kind), {"cells": [node.data]}
    dim = node._stack_dim
    kind = Kind.DENSE if dim is None else Kind.LAZY
    level = Level(kind, node._batch_size, node._names, node._device, dim or 0, _class_of(node))
    return level, node._parts() if read or dim is not None else node._layout()


def _split_tensor(leaf: Tensor) -> tuple[Level, Parts]:
    if isinstance(leaf, UnbatchedTensor):
        return Level(Kind.UNBATCHED, leaf.batch_size), {"data": leaf.as_subclass(Tensor)}
    if leaf.layout is torch.jagged:
        values, offsets, lengths, dim = jagged_parts(leaf)
        holes = {} if lengths is None else {"lengths": lengths}
        return Level(Kind.JAGGED, dim=dim), {"values": values, "offsets": offsets, **holes}
    sizes = (
        nested_sizes(leaf) if leaf.size(0) else torch.zeros(0, 0, dtype=torch.long, device="cpu")
    )
    return Level(Kind.NESTED), {"values": nested_values(leaf), "sizes": sizes}


def _class_of(node: Node) -> type | None:
    """Views, stores and modules come back as plain containers. Typed ones and subclasses do not."""
    cls = type(node)
    if cls is containers.dense or cls is containers.lazy or isinstance(node, nn.Module):
        return None
    is_subclass = isinstance(node, (containers.dense, containers.lazy))
    return cls if is_subclass or hasattr(cls, "_around") else None


def class_name(cls: type | str) -> str:
    """Return the name under which a class is stored."""
    return cls if isinstance(cls, str) else f"{cls.__module__}.{cls.__qualname__}"


def build(level: Level, parts: Parts, offsets: list[Tensor] | None = None) -> Entry:
    """Undo ``split``. The result is unlocked, and keeps ``parts``, which must have been checked.

    Args:
        level: The description. If its class is not defined here, the result is a plain container.
        parts: What ``Kind`` lists for it. ``cells`` is a list or a ``StoredCells``.
        offsets: One list, empty at first, for all the levels of a tree. Jagged leaves with equal
            offsets then get the same tensor, without which torch does not combine them.
    """
    kind, size, names, device, dim, cls = level
    if kind == Kind.DENSE:
        node = containers.dense._of(parts, size, device, names)
    elif kind == Kind.LAZY:
        name = names and names[dim]
        inner = (*size[:dim], *size[dim + 1 :])
        node = (
            containers.lazy._of(list(parts.values()), dim, name)
            if parts
            else containers.lazy(
                stack_dim=dim, batch_size=inner, device=device, stack_dim_name=name
            )
        )
    elif kind in Kind.OBJECTS:
        entry = _object_class(kind)._of(parts["cells"], size)
        entry._device, entry._names = device, names
        return entry
    else:
        return _build_tensor(level, parts, [] if offsets is None else offsets)
    return node if cls is None else restore_class(node, cls)


def _object_class(kind: str) -> Any:
    if kind == Kind.COLUMN:
        return containers.object_column
    return containers.metadata if kind == Kind.METADATA else containers.shared_object


def _build_tensor(level: Level, parts: Parts, known: list[Tensor]) -> Tensor:
    if level.kind == Kind.UNBATCHED:
        return UnbatchedTensor(parts["data"], level.batch_size)
    if level.kind == Kind.NESTED:
        return nested_over(parts["values"], parts["sizes"])
    offsets, lengths = parts["offsets"], parts.get("lengths")
    # torch tells the ragged dimensions of two tensors apart by the identity of this part.
    if lengths is None:
        offsets = _first_equal(offsets, known)
    else:
        lengths = _first_equal(lengths, known)
    return jagged_from_parts(parts["values"], offsets, lengths, level.dim)


def _first_equal(rows: Tensor, known: list[Tensor]) -> Tensor:
    # Only the latest few are tried, which keeps a tree of many jagged leaves linear.
    for other in known[-8:]:
        alike = (other.dtype, other.device) == (rows.dtype, rows.device) and not rows.is_meta
        if other is rows or (alike and other.equal(rows)):
            return other
    known.append(rows)
    return rows


def restore_class(node: Any, cls: type | str) -> Any:
    """Return a container as an instance of its stored class, or as it is if that is unknown."""
    found: Any = _class_named(cls, node._all_keys()) if isinstance(cls, str) else cls
    if found is None or issubclass(found, nn.Module):
        return node
    if hasattr(found, "_around"):
        return found._around(node)
    if type(node) is containers.dense and issubclass(found, containers.dense):
        return found._of(node._data, node._batch_size, node._device, node._names)
    if type(node) is containers.lazy and issubclass(found, containers.lazy) and node._members():
        return found._of(node._members(), node._stack_dim, node._stack_dim_name)
    return node


def _class_named(name: str, keys: Collection[str]) -> Any:
    """Find a class. One that has moved, or was part of a script, goes by its name and fields."""
    if (found := find_class(name)) is not None:
        return found
    alike = [cls for cls in classes_called(name.rpartition(".")[2]) if cls._declares(keys)]
    return alike[0] if len(alike) == 1 else None


def can_replace_leaves(target: Entry, new: Entry) -> bool:
    """Tell whether ``target`` can take the content of ``new``, and stay the object that it is."""
    if not (is_branch(target) and is_branch(new)) or target._remote:
        return False
    if target._stack_dim is None or new._stack_dim is None:
        return target._stack_dim is None and new._stack_dim is None
    return (target._stack_dim, target._batch_size) == (new._stack_dim, new._batch_size) and all(
        map(can_replace_leaves, target._members(), new._members())
    )


def replace_leaves(target: Entry, new: Entry, in_module: bool = False) -> None:
    """Give ``target`` the content of ``new``, whatever its lock.

    Nested containers stay the objects that they are, where they can. So do the tensors of a
    module, since optimizers hold them.
    """
    if target._is_objects:
        target._show_cells_of(new)
        return
    in_module = in_module or isinstance(target, nn.Module)
    forget_block(target)
    target._directory, target._device = new._directory, new._device
    if target._stack_dim is not None:
        for member, new_member in zip(target._members(), new._members(), strict=True):
            replace_leaves(member, new_member, in_module)
        return
    entries = dict(new._entries())
    for key in [key for key in target._keys() if key not in entries]:
        target._drop(key)
    target._reshape_batch(new._batch_size)
    target._rename_dims(new._names)
    for key, value in entries.items():
        old = target._get(key)
        if can_replace_leaves(old, value) and (type(old) is type(value) or not _class_of(value)):
            replace_leaves(old, value, in_module)
        elif in_module and _takes_data(old, value):
            old.data = value
        else:
            target._put(key, value)


def _takes_data(old: Entry, new: Entry) -> bool:
    if not (isinstance(old, Tensor) and isinstance(new, Tensor)) or old.is_nested or new.is_nested:
        return False
    return (old.shape, old.dtype, old.is_meta) == (new.shape, new.dtype, new.is_meta)


def forget_block(node: Any) -> None:
    """Note that a level, and so each locked one above it, is no longer in one block of memory."""
    node = node._unwrapped()
    if node._packed is not None:
        node._packed = None
    for holder in node._live_holders():
        forget_block(holder)
