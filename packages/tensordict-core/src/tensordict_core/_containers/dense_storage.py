"""The storage protocol over one Python dictionary."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any, Self

import torch
from torch import Size

from tensordict_core._base import TensorDictBase
from tensordict_core._index import Index
from tensordict_core._move import Names
from tensordict_core._node.protocol import Entry, Parts


def _allocate(cls: type[Any]) -> Any:
    """Return an instance of ``cls`` on which no constructor has run."""
    return object.__new__(cls)


# The compiler follows the alias only from torch 2.13 on. It spares each new level a look-up.
allocate: Callable[[type[Any]], Any] = object.__new__ if torch.__version__ >= "2.13" else _allocate


class DenseStorage(TensorDictBase):
    """This alone is a whole tensordict. The classes that derive from it only add speed."""

    _data: dict[str, Entry]
    _takes_twins = True

    @classmethod
    def _of(
        cls,
        entries: dict[str, Entry],
        batch_size: Size,
        device: torch.device | None,
        names: Names | None,
    ) -> Self:
        """Build one around entries that are known to fit. It keeps the dictionary."""
        node: Self = allocate(cls)
        node._data = entries
        node._batch_size = batch_size
        node._device = device
        node._names = names
        node._locked = False
        return node

    def _like(
        self,
        entries: dict[str, Entry],
        batch_size: Size,
        device: torch.device | None,
        names: Names | None,
    ) -> Self:
        # ``_of`` written out, as every level of every result passes here.
        node: Self = allocate(type(self))
        node._data = entries
        node._batch_size = batch_size
        node._device = device
        node._names = names
        node._locked = False
        return node

    def _rebuild(self, parts: Parts, device: torch.device | None) -> Self:
        node: Self = allocate(type(self))
        node._data = parts
        node._batch_size = self._batch_size
        node._device = device
        node._names = self._names
        node._locked = False
        return node

    def _keys(self) -> Collection[str]:
        return self._data

    def _get(self, key: str) -> Entry | None:
        return self._data.get(key)

    def _put(self, key: str, value: Entry) -> None:
        self._data[key] = value

    def _drop(self, key: str) -> None:
        del self._data[key]

    def _entries(self) -> dict[str, Entry]:
        return self._data

    def _read(self, index: Index) -> Self:
        return self._rebatch(index)

    _index = _read
    _describe = _get
    _outline = _skeleton = _parts = _layout = _dense_entries = _entries
