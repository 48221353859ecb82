"""What all handles on one store share: the link, the known layout, and the open transaction.

An operation is planned on the layout that was last seen, and sent with a guard. If another handle
has changed the layout since, or values that the operation has read, nothing is applied: the
operation runs again.
"""

from __future__ import annotations

import random
import re
import threading
import time
import uuid
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from tensordict_consolidate.common.errors import TruncatedError
from tensordict_consolidate.common.pickles import pickles_allowed
from tensordict_consolidate.store._catalog import Catalog, parse_catalog
from tensordict_consolidate.store._plan import Plan, StalePlanError, server_key
from tensordict_consolidate.store._records import Branch, Path
from tensordict_consolidate.store._scripts import DESCRIBE
from tensordict_consolidate.store._server import Server, StoreError
from tensordict_consolidate.store._transaction import Transaction

T = TypeVar("T")

_ATTEMPTS, _RETRY_SECONDS = 200, 30
# Not the module's generator: that one is the user's to seed, and is the same in every fork.
_jitter = random.SystemRandom()


class _PerThread(threading.local):
    transaction: Transaction | None = None

    def __init__(self) -> None:
        self.handed_out: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

    def __reduce__(self) -> tuple[Any, ...]:
        return _PerThread, ()


class Session:
    """One open store, which need not exist yet. ``TensorDictStore`` documents the keywords.

    With ``overwrite``, what is left of a store that has lost its layout is deleted.

    Attributes:
        device: Where reads go.
        locked: The paths of the containers that were locked through this session.
    """

    def __init__(
        self,
        overwrite: bool = False,
        /,
        *,
        backend: str = "redis",
        prefix: str = "tensordict",
        td_id: str | None = None,
        cache_metadata: bool = True,
        allow_pickle: bool = False,
        client: Any = None,
        **address: Any,
    ) -> None:
        self._cache_metadata, self._allow_pickle = cache_metadata, pickles_allowed(allow_pickle)
        self.server, self.backend = Server(address, client), backend
        self.td_id = str(uuid.uuid4()) if td_id is None else td_id
        self.source = f"the store {self.td_id!r} at {self.server}"
        self.device: torch.device | None = None
        self.locked: frozenset[Path] = frozenset()
        self._prefix = f"{prefix}:{{{self.td_id}}}:"
        self._catalog, self._thread = Catalog(Branch(torch.Size())), _PerThread()
        try:
            if td_id is not None:
                self.refresh(force=True)
        except TruncatedError:
            if not overwrite:
                raise
            self.purge()

    @property
    def known(self) -> Catalog:
        """The layout as last seen, with the changes of the open transaction."""
        transaction = self._thread.transaction
        return self._catalog if transaction is None else transaction.catalog

    @property
    def transaction(self) -> Transaction:
        """The open transaction of this thread, for code that runs under ``atomically``."""
        assert self._thread.transaction is not None
        return self._thread.transaction

    @property
    def handed_out(self) -> weakref.WeakValueDictionary[int, Any]:
        """The handles on nested containers that this thread has read and still holds, by id."""
        return self._thread.handed_out

    def current(self) -> Catalog:
        """Return the present layout. In a transaction it is checked at the end instead."""
        if self._thread.transaction is None:
            self.refresh(force=not self._cache_metadata)
        return self.known

    def refresh(self, force: bool) -> bool:
        """Fetch the layout, unless its version is the known one. Tell whether it was fetched."""
        last = self._catalog
        keys = [server_key(self._prefix, end) for end in ("__version__", "__keys__", "")]
        count = -1 if force else len(last.leaf_names)
        (reply,) = self.server.run([("EVAL", DESCRIBE, 2, *keys, last.version, count)])
        if reply:
            self._catalog = parse_catalog(reply, last, self.source)
        return bool(reply)

    def purge(self) -> None:
        """Delete every key of the store, by a search: what lists them may be gone."""
        pattern = server_key(re.sub(r"([][*?\\])", r"\\\1", self._prefix), "*")
        cursor = None
        while cursor != 0:
            ((cursor, keys),) = self.server.run(
                [("SCAN", cursor or 0, "MATCH", pattern, "COUNT", 1000)]
            )
            if keys:
                self.server.run([("DEL", *keys)])
        self.refresh(force=True)

    def write(self, change: Callable[[Transaction], object]) -> None:
        """Make a change, as part of the open transaction if there is one."""
        self.atomically(lambda: change(self.transaction))

    def atomically(self, action: Callable[[], T]) -> T:
        """Run ``action``, and send all that it writes at once. If it raises, nothing is sent."""
        if self._thread.transaction is not None:
            return action()
        return self._retried(lambda: self._transact(action))

    def read(self, action: Callable[[], T]) -> T:
        """Run ``action``, which plans on ``known`` and ends in one call of ``fetch``."""
        return action() if self._thread.transaction is not None else self._retried(action)

    def fetch(self, plan: Plan, planned_on: Catalog | None) -> list[Any]:
        """Run a read. With ``planned_on``, there must be no entries but its own."""
        transaction = self._thread.transaction
        if transaction is None:
            return plan.read(self.server, planned_on)
        if not transaction.written.isdisjoint(plan.relied_on):
            self._catalog = transaction.commit()
        stamp_at = plan.ask_stamp()
        replies = plan.read(self.server, transaction.base)
        transaction.confirmed = True
        if transaction.stamp is None:
            transaction.stamp = replies[stamp_at].decode(errors="replace")
        return replies

    def _transact(self, action: Callable[[], T]) -> T:
        transaction = self._thread.transaction = Transaction(
            self.server, self._prefix, self.source, self._catalog, self._allow_pickle
        )
        try:
            result = action()
        finally:
            self._thread.transaction = None
        if not transaction.is_empty:
            self._catalog = transaction.commit()
        elif not transaction.confirmed and self.refresh(force=False):
            raise StalePlanError
        return result

    def _retried(self, action: Callable[[], T]) -> T:
        if not self._cache_metadata:
            self.refresh(force=True)
        deadline = time.monotonic() + _RETRY_SECONDS
        for attempt in range(_ATTEMPTS):
            if attempt > 2 and time.monotonic() > deadline:
                break
            planned_on = self._catalog
            try:
                return action()
            except StalePlanError:
                if attempt:
                    time.sleep(_jitter.uniform(0, 0.001 * min(attempt, 20)))
                self.refresh(force=True)
            except StoreError:
                raise
            except Exception:
                # A missing key or a wrong shape may be so only in the layout that we knew.
                self.refresh(force=True)
                if self._catalog.same_layout(planned_on):
                    raise
        raise StoreError(f"Others kept changing {self.source}, so this operation was not applied.")
