"""Takes the containers in memory apart into the leaves of a store."""

from __future__ import annotations

import json

import torch
from torch import Tensor

from tensordict_consolidate.common.dtypes import as_bytes, check_storable
from tensordict_consolidate.common.errors import UnstorableError, show_key
from tensordict_consolidate.store._records import (
    Branch,
    Path,
)
from tensordict_consolidate.store._transaction import Transaction
from tensordict_core import TensorCollection, UnbatchedTensor
from tensordict_core.backend import Entry, Kind, Level, class_name, split


def put_entry(transaction: Transaction, path: Path, value: Entry) -> None:
    """Put a tensor, a column of objects or a whole container at ``path``."""
    if isinstance(value, Tensor):
        _put_tensor(transaction, path, value)
        return
    level, parts = split(value, read=False)
    if level.kind in Kind.OBJECTS:
        transaction.put_objects(path, level.kind, parts["cells"], level.batch_size)
    else:
        node = value._snapshot()._copy()  # Any level may be a handle on the entry that it replaces.
        transaction.put_branch(path, branch_of(level))
        put_entries(transaction, path, node)


def branch_of(level: Level) -> Branch:
    """Return the record of a container, with no entry yet."""
    return Branch(level.batch_size, level.names, class_name(level.cls) if level.cls else None)


def put_entries(transaction: Transaction, path: Path, node: TensorCollection) -> None:
    """Put each entry of a container in memory into the one at ``path``."""
    members = [] if node._stack_dim is None else node._members()
    keys = node._keys()
    for member in members:
        if len(member._keys()) != len(keys):
            key = next(key for key in member._keys() if key not in keys)
            raise UnstorableError(
                f"Cannot store {show_key((*path, key))}: only some members of the stack have it."
            )
    by_member = members and node._stack_dim == transaction.catalog.stack_dim
    for key in keys:
        parts = [member._get(key) for member in members] if by_member else []
        if parts and all(_has_rows(part) for part in parts):
            _put_members(transaction, (*path, key), parts)
        else:
            put_entry(transaction, (*path, key), node._get(key))


def _has_rows(value: Entry) -> bool:
    return isinstance(value, Tensor) and not isinstance(value, UnbatchedTensor)


def _check(tensor: Tensor, path: Path) -> None:
    if tensor.is_nested:
        raise UnstorableError(f"Cannot store {show_key(path)}: a store holds no nested tensors.")
    check_storable(tensor, path)


def _put_tensor(transaction: Transaction, path: Path, tensor: Tensor) -> None:
    _check(tensor, path)
    if isinstance(tensor, UnbatchedTensor):
        transaction.put_tensor(path, tensor.dtype, tensor.shape, tensor, unbatched="1")
        return
    if dim := transaction.catalog.stack_dim:
        tensor = tensor.movedim(dim, 0)
    transaction.put_tensor(path, tensor.dtype, tensor.shape, tensor)


def _put_members(transaction: Transaction, path: Path, parts: list[Tensor]) -> None:
    first = parts[0]
    for part in parts:
        _check(part, path)
        if part.dtype != first.dtype:
            raise UnstorableError(
                f"Cannot store {show_key(path)}: it is {first.dtype} in one member of the stack "
                f"and {part.dtype} in another."
            )
    shapes = [part.shape for part in parts]
    more = {} if len(set(shapes)) == 1 else {"homogeneous": "0", "shapes": json.dumps(shapes)}
    data = torch.cat([as_bytes(part).cpu() for part in parts])
    transaction.put_tensor(path, first.dtype, (len(parts), *first.shape), data, **more)
