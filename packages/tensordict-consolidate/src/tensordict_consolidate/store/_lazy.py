"""A lazy stack on a server."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Self, cast

import numpy as np
import torch
from torch import Size, Tensor

from tensordict_consolidate.store._catalog import walk
from tensordict_consolidate.store._handle import StoreHandle
from tensordict_consolidate.store._opening import Schema, create, preallocate, reopen, upload
from tensordict_consolidate.store._reading import Reading
from tensordict_consolidate.store._records import Branch, TensorLeaf
from tensordict_consolidate.store._rows import Selection
from tensordict_consolidate.store._session import Session
from tensordict_core import TensorCollection
from tensordict_core.backend import (
    DeviceLike,
    Entry,
    Index,
    IndexView,
    Move,
    SizeLike,
    Stub,
    as_size,
    parse_index,
    whole,
)
from tensordict_keys import NestedKey, key_path


class LazyStackedTensorDictStore(StoreHandle):
    """A stack of tensordicts on a Redis server, whose members may differ in their shapes.

    Each leaf is stored once for the whole stack, so the number of keys on the server does not grow
    with ``count``. All members have the same keys and dtypes. ``store[i]`` along the stack
    dimension is a view that reads and writes the server. Any other index gives a copy.

    Args:
        count: The number of members.
        stack_dim: The place of the stack dimension in the batch size.
        inner_batch_size: The batch size of a member.
        device: Where reads go.
        **options: Where the store is and how it is opened, as for :class:`TensorDictStore`.

    Raises:
        IndexError: If there is no place ``stack_dim``.
        ValueError: If ``td_id`` names a store that has entries and another batch size.
        StoreUnavailableError: If the server does not answer.
    """

    def __init__(
        self,
        *,
        count: int,
        stack_dim: int = 0,
        inner_batch_size: Sequence[int],
        device: DeviceLike | None = None,
        **options: Any,
    ) -> None:
        inner = as_size(inner_batch_size)
        dim = _place(stack_dim, len(inner) + 1)
        self._session = Session(**options)
        self._last_seen = Branch(Size([*inner[:dim], count, *inner[dim:]]))
        create(self._session, self._last_seen, dim, device)

    @classmethod
    def from_lazy_stack(
        cls,
        lazy_td: TensorCollection,
        *,
        device: DeviceLike | None = None,
        overwrite: bool = False,
        **options: Any,
    ) -> Self:
        """Copy a lazy stack to the server, and return the store.

        Args:
            lazy_td: The lazy stack, or a typed container over one.
            device: Where reads go. By default, the device of ``lazy_td``.
            overwrite: As for :meth:`TensorDictStore.from_tensordict`.
            **options: As for :class:`TensorDictStore`.

        Raises:
            TypeError: If it is not a lazy stack, or its members differ in their keys or dtypes.
        """
        stack_dim = stack_dim_of(lazy_td)
        if stack_dim is None:
            raise TypeError(f"Expected a LazyStackedTensorDict, got {type(lazy_td).__name__}.")
        session = upload(lazy_td, stack_dim, device, overwrite, options)
        return cls._over(session, (), session.known.root)

    from_tensordict = from_lazy_stack

    @classmethod
    def from_schema(  # type: ignore[override]
        cls,
        schema: Schema,
        *,
        batch_size: SizeLike,
        stack_dim: int = 0,
        device: DeviceLike | None = None,
        overwrite: bool = False,
        **options: Any,
    ) -> Self:
        """Act as :meth:`TensorDictStore.from_schema`, for a stack along ``stack_dim``."""
        size = as_size(batch_size)
        dim = _place(stack_dim, len(size))
        return preallocate(cls, schema, size, dim, device, overwrite, options)

    @classmethod
    def from_store(cls, *, td_id: str, device: DeviceLike | None = None, **options: Any) -> Self:
        """Open a lazy store that is on the server.

        Args:
            td_id: Its identifier.
            device: Where reads go. By default, the device that it was made with.
            **options: As for :class:`TensorDictStore`.

        Raises:
            KeyError: If the server has no lazy store of that identifier.
        """
        session = reopen(td_id, device, options)
        if session.known.stack_dim is None:
            raise KeyError(
                f"{td_id!r} is no lazy stack. Open it with TensorDictStore.from_store()."
            )
        return cls._over(session, (), session.known.root)

    @classmethod
    def from_dict(cls, *args: Any, **kwargs: Any) -> Self:
        """Raise ``NotImplementedError``: a dictionary has no members."""
        raise NotImplementedError("Build a lazy store with from_lazy_stack() or from_schema().")

    @property
    def stack_dim(self) -> int:
        """The place of the stack dimension in the batch size."""
        return self._session.known.stack_dim or 0

    def get(self, key: NestedKey, default: Any = None, **ragged: Any) -> Any:
        """Return an entry, or ``default``. It takes the ``as_list`` family of a lazy stack."""
        if not ragged:
            return super().get(key, default)
        *above, last = key_path(key)

        def entry() -> Any:
            catalog = self._session.known
            parent = catalog.find((*self._path, *above))
            if not isinstance(parent, Branch) or last not in parent.entries:
                return StoreHandle.get(self, key, default)
            alone = replace(parent, entries={last: parent.entries[last]})
            tree = Reading(self._session, whole(alone.batch_size)).tree(alone, catalog)
            stack = tree.to_lazystack(self.stack_dim) if tree._stack_dim is None else tree
            return stack.get(last, **ragged)

        return self._atomically(entry)

    def _check_batch_size(self, size: Size) -> None:
        if not self._path:
            raise RuntimeError(f"The batch size of a lazy store cannot be set to {list(size)}.")
        super()._check_batch_size(size)

    def _index(self, index: Index) -> Self:
        dim, items = self.stack_dim, index.items
        ends_in_number = not index.advanced and items and type(items[-1]) is int
        if ends_in_number and items[:-1] == (slice(None),) * dim:
            return cast(Self, MemberView(self, index))
        return self._read(index)

    def _is_ragged(self) -> bool:
        entries = walk(self._known(), ())
        return any(isinstance(entry, TensorLeaf) and entry.shapes for _, entry in entries)

    def _stub_for(self, key: str, index: Index, stub: Stub) -> Stub:
        """Return the stub of a leaf as it would be if all members were like the selected ones."""
        leaf = self._known().entries.get(key)
        if not isinstance(leaf, TensorLeaf) or not leaf.shapes:
            return stub
        rows = Selection(index).rows(leaf)
        shapes = {rows.row_shape(leaf, member) for member in np.unique(rows.members(leaf))}
        return stub._replace(shape=rows.source + shapes.pop()) if len(shapes) == 1 else stub

    def _plan(self, index: Index, source: Any, plan: Any) -> None:
        dim = getattr(source, "_stack_dim", None)
        if dim is None or dim >= len(index.size) or not self._is_ragged():
            super()._plan(index, source, plan)
            return
        for member, rows in zip(source._members(), index.positions().unbind(dim), strict=True):
            items = tuple(torch.unravel_index(rows, index.source))
            self._plan(parse_index(items, index.source), member, plan)

    def _plan_tensor(
        self, key: str, index: Index, target: Stub, value: Any, plan: Any, aligned: bool
    ) -> None:
        target = self._stub_for(key, index, target)
        if -1 not in target.shape or (isinstance(value, Tensor) and value.ndim):
            super()._plan_tensor(key, index, target, value, plan, aligned)
        else:
            fill = partial(
                self._session.transaction.put_at, (*self._path, key), index, everywhere=True
            )
            plan.add(key, None, fill, torch.as_tensor(value).to(target.dtype))

    # A snapshot may be a lazy stack, whose parts are members, so these walk the snapshot itself.

    def _copy(self) -> Self:
        return self._snapshot()

    def _map(self, fn: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> Self:
        return self._snapshot()._map(fn, *args, **kwargs)

    def _rebatch(self, move: Move) -> Self:
        return self._snapshot()._rebatch(move)

    def _named_leaves(self, prefix: tuple[Any, ...] = ()) -> list[tuple[tuple[Any, ...], Tensor]]:
        return self._snapshot()._named_leaves(prefix)

    def _refill(self, leaves: Iterator[Tensor]) -> Self:
        return self._snapshot()._refill(leaves) if self._is_ragged() else super()._refill(leaves)


class MemberView(IndexView):
    """One member of a lazy store. Unlike the store, it knows the shape of each of its leaves."""

    def _get(self, key: str) -> Entry | None:
        return self._own(super()._get(key))

    def _describe(self, key: str) -> Entry | Stub | None:
        entry = super()._describe(key)
        if isinstance(entry, Stub) and -1 in entry.shape:
            stub = self._parent._unwrapped()._stub_for(key, self._rows, entry)
            return stub._replace(shape=self._rows.size_of(stub.shape))
        return self._own(entry)

    def _own(self, entry: Any) -> Any:
        return MemberView(entry._parent, self._rows) if type(entry) is IndexView else entry


def stack_dim_of(td: TensorCollection) -> int | None:
    """Return the stack dimension of a lazy stack or a lazy store, and ``None`` for the rest."""
    inner = td._unwrapped() if hasattr(td, "_unwrapped") else None
    if isinstance(inner, LazyStackedTensorDictStore):
        return inner.stack_dim
    return getattr(inner, "_stack_dim", None)


def _place(dim: int, ndim: int) -> int:
    if not -ndim <= dim < ndim:
        raise IndexError(f"stack_dim={dim} is out of range for {ndim} batch dimension(s).")
    return dim % ndim
