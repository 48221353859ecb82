"""Opens a store that exists, or makes one."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

import torch
from torch import Size

from tensordict_consolidate.common.dtypes import CPU, DTYPES
from tensordict_consolidate.common.errors import show_key
from tensordict_consolidate.store._handle import StoreHandle
from tensordict_consolidate.store._records import Branch, Leaf, Path, TensorLeaf
from tensordict_consolidate.store._session import Session
from tensordict_consolidate.store._transaction import Transaction
from tensordict_consolidate.store._trees import branch_of, put_entries
from tensordict_core import TensorCollection
from tensordict_core.backend import DeviceLike, as_device, as_size, split
from tensordict_keys import key_path

# An item is a shape and a dtype, or a schema.
Schema: TypeAlias = Mapping[Any, Any]
Handle = TypeVar("Handle", bound=StoreHandle)


def reopen(td_id: str, device: DeviceLike | None, options: dict[str, Any]) -> Session:
    """Return the session of a store that has to exist."""
    session = Session(td_id=td_id, **options)
    if not session.known.exists:
        session.server.close()
        raise KeyError(f"No TensorDictStore with td_id={td_id!r} found at {session.server}.")
    session.device = as_device(session.known.device if device is None else device)
    return session


def create(
    session: Session,
    root: Branch,
    stack_dim: int | None,
    device: DeviceLike | None,
    replaced: Sequence[str] = (),
    fill: Callable[[Transaction], object] | None = None,
) -> None:
    """Give a store the header of ``root`` and fill it, in one step.

    A store that exists keeps its entries. It takes another batch size only if all are ``replaced``.
    """
    if any(size < 0 for size in root.batch_size):
        raise ValueError(f"A store needs a definite batch size, got {list(root.batch_size)}.")
    session.device = as_device(session.known.device if device is None else device)

    def make(transaction: Transaction) -> None:
        old = transaction.catalog
        same = (old.root.batch_size, old.stack_dim) == (root.batch_size, stack_dim)
        if same and old.exists and fill is None:
            return
        if not same and (kept := [key for key in old.root.entries if key not in replaced]):
            kind = "lazy stack" if old.stack_dim is not None else "tensordict"
            raise ValueError(
                f"Cannot make {session.source} anew with the batch size {list(root.batch_size)}: "
                f"it is a {kind} of batch size {list(old.root.batch_size)} that holds {kept}. "
                "Open it with from_store(), delete it with clear_redis(), or give all of its "
                "entries again with overwrite=True."
            )
        if not same:
            for key in list(old.root.entries):
                transaction.drop((key,))
        new = transaction.edit()
        if not same or all(key in replaced for key in new.entries):
            new.batch_size, new.names, new.typed = root.batch_size, root.names, root.typed
            transaction.catalog.stack_dim, transaction.catalog.device = stack_dim, session.device
        if fill is not None:
            fill(transaction)

    session.write(make)


def upload(
    td: TensorCollection,
    stack_dim: int | None,
    device: DeviceLike | None,
    overwrite: bool,
    options: dict[str, Any],
) -> Session:
    """Make a store with the content of ``td``."""
    level, _ = split(td, read=False)
    # The PyPI release takes the class of the root for a tensorclass.
    root = branch_of(level if td._is_tensorclass else level._replace(cls=None))
    session, node = Session(overwrite, **options), td._snapshot()
    keys = list(node._keys())

    def fill(transaction: Transaction) -> None:
        taken = [key for key in keys if key in transaction.catalog.root.entries]
        if taken and not overwrite:
            raise _taken(session, (taken[0],), "")
        put_entries(transaction, (), node)

    device = td._device if device is None else device
    create(session, root, stack_dim, device, keys if overwrite else (), fill)
    return session


def preallocate(
    kind: type[Handle],
    schema: Schema,
    batch_size: Size,
    stack_dim: int | None,
    device: DeviceLike | None,
    overwrite: bool,
    options: dict[str, Any],
) -> Handle:
    """Return a store that has a leaf for each item of ``schema``. A new one holds zeros."""
    leaves = _leaves_of(schema, ())
    for path in leaves:
        if above := [path[:depth] for depth in range(1, len(path)) if path[:depth] in leaves]:
            raise ValueError(f"The schema has both the leaf {above[0]} and {path}.")
    session = Session(overwrite, **options)
    handle = kind._over(session, (), Branch(batch_size))

    def fill(transaction: Transaction) -> None:
        for path, (row, dtype) in leaves.items():
            for depth in range(1, len(path)):
                found = transaction.catalog.find(path[:depth])
                if isinstance(found, Leaf) and not overwrite:
                    raise _taken(session, path[:depth], " as a leaf")
                if not isinstance(found, Branch):
                    transaction.put_branch(path[:depth], Branch(batch_size))
            found, shape = transaction.catalog.find(path), batch_size + row
            if found is None or overwrite:
                handle._branch(path[:-1])._put_zeros(path[-1], shape, dtype, CPU)
            elif not isinstance(found, TensorLeaf) or (found.shape, found.dtype) != (shape, dtype):
                raise _taken(session, path, f", and not as {dtype} of shape {list(shape)}")

    replaced = [path[0] for path in leaves] if overwrite else []
    create(session, Branch(batch_size), stack_dim, device, replaced, fill)
    return handle


def _taken(session: Session, path: Path, how: str) -> ValueError:
    return ValueError(
        f"There is {show_key(path)} in {session.source} already{how}. Open the store with "
        "from_store(), or pass overwrite=True to replace what it holds."
    )


def _leaves_of(schema: Schema, above: Path) -> dict[Path, tuple[Size, torch.dtype]]:
    leaves: dict[Path, tuple[Size, torch.dtype]] = {}
    for key, item in schema.items():
        path = (*above, *key_path(key))
        leaves |= (
            _leaves_of(item, path) if isinstance(item, Mapping) else {path: _leaf_of(key, item)}
        )
    return leaves


def _leaf_of(key: Any, item: Any) -> tuple[Size, torch.dtype]:
    try:
        sizes, dtype = item
        shape = as_size(sizes)
    except (TypeError, ValueError):
        pass
    else:
        if isinstance(dtype, torch.dtype) and str(dtype) in DTYPES and min(shape, default=0) >= 0:
            return shape, dtype
    raise ValueError(f"The schema of {key!r} must be (shape, torch.dtype), got {item!r}.")
