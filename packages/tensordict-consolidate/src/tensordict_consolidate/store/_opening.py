"""Opens a store that exists, or makes one."""

from __future__ import annotations

import uuid
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import torch
from torch import Size

from tensordict_consolidate.common.classes import typed_name
from tensordict_consolidate.common.dtypes import CPU, DTYPES
from tensordict_consolidate.store._catalog import Catalog
from tensordict_consolidate.store._handle import StoreHandle
from tensordict_consolidate.store._records import Branch, Leaf
from tensordict_consolidate.store._server import Server
from tensordict_consolidate.store._session import Session
from tensordict_consolidate.store._transaction import Transaction
from tensordict_consolidate.store._trees import put_entries
from tensordict_core import TensorCollection
from tensordict_core.backend import DeviceLike, as_device, as_size
from tensordict_keys import key_path

Schema: TypeAlias = Mapping[Any, tuple[Sequence[int], torch.dtype]]


def connect(
    *,
    backend: str = "redis",
    host: str = "localhost",
    port: int = 6379,
    db: int = 0,
    unix_socket_path: str | None = None,
    prefix: str = "tensordict",
    client: Any = None,
    td_id: str | None = None,
    cache_metadata: bool = True,
    allow_pickle: bool = False,
    **redis_kwargs: Any,
) -> Session:
    """Return a session that knows what the server holds under ``td_id``, which may be nothing."""
    if client is not None and redis_kwargs:
        raise TypeError(f"With client=, set {sorted(redis_kwargs)} on that client instead.")
    place = {"host": host, "port": port}
    if unix_socket_path is not None:
        place = {"unix_socket_path": str(unix_socket_path)}
    session = Session(
        Server({**place, "db": db, **redis_kwargs}, client),
        prefix,
        str(uuid.uuid4()) if td_id is None else td_id,
        backend=backend,
        cache_metadata=cache_metadata,
        allow_pickle=allow_pickle,
        catalog=Catalog(Branch(Size())),
    )
    if td_id is not None:
        session.refresh(force=True)
    return session


def open_existing(session: Session, device: DeviceLike | None) -> None:
    if not session.known.exists:
        session.server.close()
        raise KeyError(
            f"No TensorDictStore with td_id={session.td_id!r} found at {session.server}."
        )
    session.device = as_device(session.known.device if device is None else device)


def create(
    session: Session,
    root: Branch,
    stack_dim: int | None,
    device: DeviceLike | None,
    replaced: Sequence[str] = (),
    fill: Callable[[Transaction], object] | None = None,
) -> None:
    """Give a store the header of ``root`` and fill it, in one step.

    A store that exists keeps its entries, but for the keys ``replaced``.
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
                "Open it with from_store(), or delete it with clear_redis()."
            )
        if not same:
            for key in list(old.root.entries):
                transaction.drop((key,))
        new = transaction.edit()
        new.batch_size, new.names, new.typed = root.batch_size, root.names, root.typed
        transaction.catalog.stack_dim, transaction.catalog.device = stack_dim, session.device
        if fill is not None:
            fill(transaction)

    session.write(make)


def upload(
    session: Session, td: TensorCollection, stack_dim: int | None, device: DeviceLike | None
) -> None:
    """Make a store with the content of ``td``."""
    typed = typed_name(td) if td._is_tensorclass else None
    node = td._snapshot()
    create(
        session,
        Branch(node._batch_size, node._names, typed),
        stack_dim,
        td._device if device is None else device,
        list(node._keys()),
        lambda transaction: put_entries(transaction, (), node),
    )


def preallocate(
    handle: StoreHandle,
    schema: Schema,
    batch_size: Size,
    stack_dim: int | None,
    device: DeviceLike | None,
) -> None:
    """Make the store of a new handle, with a leaf of zeros for each item of ``schema``."""
    leaves = {key_path(key): _leaf_of(key, item) for key, item in schema.items()}

    def fill(transaction: Transaction) -> None:
        for path, (shape, dtype) in leaves.items():
            for depth in range(1, len(path)):
                found = transaction.catalog.find(path[:depth])
                if path[:depth] in leaves:
                    raise ValueError(f"The schema has both the leaf {path[:depth]} and {path}.")
                if found is None or isinstance(found, Leaf):
                    transaction.put_branch(path[:depth], Branch(batch_size))
            parent = handle._branch(path[:-1])
            parent._put_zeros(path[-1], batch_size + shape, dtype, CPU)

    replaced = [path[0] for path in leaves]
    create(handle._session, Branch(batch_size), stack_dim, device, replaced, fill)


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
