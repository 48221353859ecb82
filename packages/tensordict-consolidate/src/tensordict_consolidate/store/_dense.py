"""A tensordict on a server."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from typing import Any, Self

from tensordict_consolidate.store._handle import StoreHandle
from tensordict_consolidate.store._lazy import LazyStackedTensorDictStore, stack_dim_of
from tensordict_consolidate.store._opening import Schema, create, preallocate, reopen, upload
from tensordict_consolidate.store._records import Branch
from tensordict_consolidate.store._session import Session
from tensordict_core import TensorCollection, TensorDict
from tensordict_core.backend import DeviceLike, SizeLike, as_size, find_class, is_branch


class TensorDictStore(StoreHandle):
    """A tensordict whose entries are on a Redis server, where many processes can share them.

    Reading or writing rows moves only their bytes, in one round trip, and is atomic across the
    leaves. What is read is a copy: ``store[rows]`` is a tensordict in memory, and a change to
    ``store[key]`` does not reach the server. The data stays there until ``clear_redis``.
    The manual's page on the Redis store has examples.

    Args:
        backend: A label for the kind of server, shown in the ``repr``.
        host: The name or address of the server.
        port: Its port.
        db: The number of the database.
        unix_socket_path: A socket to use instead of ``host`` and ``port``.
        prefix: What the keys on the server start with.
        batch_size: The batch size. By default, that of the store ``td_id`` if it exists.
        device: Where reads go. By default they stay on the CPU.
        client: A ``redis.Redis`` to use instead of the address.
        td_id: The identifier of the store on the server. By default, a new UUID.
        cache_metadata: Plan each operation on the keys, shapes and dtypes that were last seen,
            and have the server check them. If false, they are fetched first each time.
        allow_pickle: Pickle the objects that have no other encoding, and load stored pickles.
            Whoever can write to the server can then run code in this process.
        **redis_kwargs: Passed to ``redis.Redis``, such as ``password``. ``socket_timeout`` is 5
            seconds by default.

    Raises:
        ImportError: If redis-py is not installed.
        ValueError: If ``td_id`` names a store that has entries and another batch size.
        StoreUnavailableError: If the server does not answer. Any operation may raise this.
    """

    def __init__(
        self,
        *,
        backend: str = "redis",
        host: str = "localhost",
        port: int = 6379,
        db: int = 0,
        unix_socket_path: str | None = None,
        prefix: str = "tensordict",
        batch_size: SizeLike | None = None,
        device: DeviceLike | None = None,
        client: Any = None,
        td_id: str | None = None,
        cache_metadata: bool = True,
        allow_pickle: bool = False,
        **redis_kwargs: Any,
    ) -> None:
        size = as_size(batch_size)
        self._session = session = Session(
            backend=backend,
            host=host,
            port=port,
            db=db,
            unix_socket_path=unix_socket_path,
            prefix=prefix,
            client=client,
            td_id=td_id,
            cache_metadata=cache_metadata,
            allow_pickle=allow_pickle,
            **redis_kwargs,
        )
        self._last_seen = Branch(session.known.root.batch_size if batch_size is None else size)
        create(session, self._last_seen, None, device)

    @classmethod
    def from_tensordict(
        cls,
        td: TensorCollection,
        *,
        device: DeviceLike | None = None,
        overwrite: bool = False,
        **options: Any,
    ) -> Any:
        """Copy a tensordict to the server in one atomic step, and return the store.

        A lazy stack gives a :class:`LazyStackedTensorDictStore`. The class of a tensorclass is
        recorded for ``from_store``. If ``td_id`` names a store that exists, the entries are added.

        Args:
            td: Any container.
            device: Where reads go. By default, the device of ``td``.
            overwrite: Replace the entries that such a store has under the same keys.
            **options: The keywords of the constructor that say where the store is and how it is
                opened: ``host``, ``port``, ``td_id`` and the rest.

        Raises:
            TypeError: If an entry cannot be stored. The message names it, and nothing is written.
            ValueError: If stored rows would be lost without ``overwrite``. Nothing is written.
        """
        if not is_branch(td):
            raise TypeError(f"Expected a tensordict, got {type(td).__name__}. See from_dict().")
        stack_dim = stack_dim_of(td)
        session = upload(td, stack_dim, device, overwrite, options)
        kind = cls if stack_dim is None else LazyStackedTensorDictStore
        return kind._over(session, (), session.known.root)

    @classmethod
    def from_dict(
        cls,
        input_dict: Mapping[Any, Any],
        *,
        auto_batch_size: bool | None = False,
        batch_size: SizeLike | None = None,
        device: DeviceLike | None = None,
        batch_dims: int | None = None,
        names: Sequence[str | None] | None = None,
        **options: Any,
    ) -> Self:
        """Store what ``TensorDict.from_dict`` builds from the same arguments.

        ``device``, ``options`` and the errors are those of :meth:`from_tensordict`.
        """
        if is_branch(input_dict) and batch_size is None and not (auto_batch_size or batch_dims):
            batch_size, names = input_dict.batch_size, names or input_dict.names
        td = TensorDict.from_dict(
            input_dict,
            auto_batch_size=auto_batch_size or batch_dims is not None,
            batch_size=batch_size,
            batch_dims=batch_dims,
            names=names,
        )
        store: Self = cls.from_tensordict(td, device=device, **options)
        return store

    @classmethod
    def from_schema(
        cls,
        schema: Schema,
        *,
        batch_size: SizeLike | None = None,
        device: DeviceLike | None = None,
        overwrite: bool = False,
        **options: Any,
    ) -> Self:
        """Make a store of zeros. The server allocates them, so no data is sent.

        If ``td_id`` names a store that exists, it keeps its rows and gains the entries that it
        lacks. So any number of processes can make this call, at any time.

        Args:
            schema: For each key, the shape that follows the batch size, and the dtype.
            batch_size: The batch size.
            device: Where reads go.
            overwrite: Put zeros in the place of stored entries too.
            **options: As for ``from_tensordict``.

        Raises:
            ValueError: If an item of the schema is not a shape and a dtype, or, without
                ``overwrite``, is stored with others. Nothing is written.
        """
        return preallocate(cls, schema, as_size(batch_size), None, device, overwrite, options)

    @classmethod
    def from_store(
        cls,
        *,
        td_id: str,
        device: DeviceLike | None = None,
        tensorclass_cls: type | str | None = None,
        **options: Any,
    ) -> Any:
        """Open a store that is on the server, a lazy one too.

        If it was made from a tensorclass that this process has defined, the result is of that
        class. No module is imported to find it: without it, a warning comes with the plain store.

        Args:
            td_id: The identifier of the store.
            device: Where reads go. By default, the device that it was made with.
            tensorclass_cls: The class to put around it instead, or its ``"module.Name"``.
            **options: As for ``from_tensordict``.

        Raises:
            KeyError: If the server has no such store.
            ValueError: If ``tensorclass_cls`` is not a typed class that is defined.
        """
        typed: Any = tensorclass_cls
        typed = find_class(typed) if isinstance(typed, str) else typed
        if tensorclass_cls is not None and not hasattr(typed, "_around"):
            raise ValueError(f"{tensorclass_cls!r} is not a typed class that has been imported.")
        session = reopen(td_id, device, options)
        root = session.known.root
        kind = cls if session.known.stack_dim is None else LazyStackedTensorDictStore
        store = kind._over(session, (), root)
        if typed is not None:
            return typed._around(store)
        result = store._as_class(root.typed)
        if root.typed and result is store:
            warnings.warn(
                f"This store was made from {root.typed!r}, which has not been imported, so it is "
                "opened as a plain store.",
                stacklevel=2,
            )
        return result
