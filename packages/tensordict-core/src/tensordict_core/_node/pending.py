"""The entries of a dense level that are made when they are first read.

A level's ``_data`` starts as a ``PendingEntries``. Reading one key makes that entry alone. The
first walk or write makes them all, and leaves a plain dictionary in its place.

Threads need no lock: of two that make one entry, both keep the one that was stored first.
"""

from __future__ import annotations

import operator
import weakref
from collections.abc import Collection, ItemsView, Iterator, KeysView, MutableMapping, ValuesView
from typing import Any, Protocol

from torch.compiler import is_dynamo_compiling

from tensordict_core._node.protocol import Entry


class EntrySource(Protocol):
    """Makes the entries. It must not keep their level alive."""

    # Another object after each read, so that a source can tell that there was none.
    last_read: object

    def make(self, pending: PendingEntries, key: str) -> Entry:
        """Return one new entry."""

    def make_all(self, pending: PendingEntries) -> list[Entry]:
        """Return a new entry for each key."""


class PendingEntries(MutableMapping[str, Entry]):
    """Acts as the dictionary of a level.

    Attributes:
        parts: By key, what ``source`` needs to make the entry. It never changes.
        made: The entries that were read.
        complete: The dictionary of all entries, once there is one. It alone counts from then on.
        level: The level. While it is locked, it holds the lock of each child that is made.
    """

    complete: dict[str, Entry] | None = None
    level: weakref.ref[Any]

    def __init__(self, source: EntrySource, parts: dict[str, Any]) -> None:
        self.source = source
        self.parts = parts
        self.made: dict[str, Entry] = {}

    def __pos__(self) -> dict[str, Entry]:
        if self.complete is None:
            entries = map(self.made.setdefault, self.parts, self.source.make_all(self))
            vars(self).setdefault("complete", dict(zip(self.parts, entries)))
            self.source.last_read = object()
        return self.complete  # type: ignore[return-value]

    # The compiler runs a built-in getter, in its guards too, where it would trace any other. So the
    # leaves are real inputs of the graph, and the next level of this kind needs no new graph.
    _completed: Any = property(operator.pos)

    def _all(self) -> dict[str, Entry]:
        entries: dict[str, Entry] = self._completed
        level = None if is_dynamo_compiling() else self.level()
        if level is not None and level._data is self:
            level._data = entries
        return entries

    def _keys(self) -> Collection[str]:
        return self.parts if not is_dynamo_compiling() and self.complete is None else self._all()

    def made_for(self, level: Any) -> Collection[Entry]:
        """Return the entries that exist. ``level`` holds the lock of those that are made later."""
        if is_dynamo_compiling() or self.complete is not None:
            return self._completed.values()  # type: ignore[no-any-return]
        self.level = weakref.ref(level)
        return list(self.made.values())

    def __getitem__(self, key: str) -> Entry:
        if is_dynamo_compiling() or self.complete is not None:
            return self._all()[key]
        entry = self.made.get(key)
        if entry is None:
            entry = self.made.setdefault(key, self.source.make(self, key))
            self.source.last_read = object()
        return entry

    def get(self, key: str, default: Any = None) -> Any:
        if is_dynamo_compiling() or self.complete is not None:
            return self._all().get(key, default)
        entry = self.made.get(key)
        if entry is None:
            return self[key] if key in self.parts else default
        return entry

    def __contains__(self, key: object) -> bool:
        return key in self._keys()

    def __iter__(self) -> Iterator[str]:
        return iter(self._keys())

    def __len__(self) -> int:
        return len(self._keys())

    def __setitem__(self, key: str, value: Entry) -> None:
        self._all()[key] = value

    def __delitem__(self, key: str) -> None:
        del self._all()[key]

    def keys(self) -> KeysView[str]:
        return self._all().keys()  # ``dict(entries)`` asks so, and then reads each of them.

    def items(self) -> ItemsView[str, Entry]:
        return self._all().items()

    def values(self) -> ValuesView[Entry]:
        return self._all().values()

    def copy(self) -> dict[str, Entry]:
        """Make every entry, and return them in a new dictionary."""
        return self._all().copy()
