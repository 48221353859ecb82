"""The tensordict in memory.

It overrides an operation only where a benchmark shows a gain. Each override takes the commonest
input, a string key or a plain tensor, and hands everything else to the general path.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Size, Tensor

from tensordict_core._arguments import (
    NO_DEFAULT,
    DeviceLike,
    SizeLike,
    as_device,
    as_names,
    as_size,
)
from tensordict_core._base import TensorDictBase
from tensordict_core._interop.pytree import register_pytree
from tensordict_core._move import Names
from tensordict_core._node.kernels import Node
from tensordict_core._node.protocol import Entry
from tensordict_core._ops.update import PLAIN, Options
from tensordict_core._registry import containers
from tensordict_core._transfer import BLOCKING, Transfer
from tensordict_keys import KeyTree, NestedKey, key_path

_new = object.__new__


class TensorDict(TensorDictBase):
    """A tree of tensors that share their first dimensions, and that acts as one tensor.

    Args:
        source: The entries: a mapping that may be nested and have tuple keys, or a tensordict.
            Tensors are not copied. ``set`` says what becomes of other values.
        batch_size: The dimensions that every entry starts with. By default, none.
        device: The device that entries are moved to. By default each keeps its own.
        names: A name or ``None`` for each batch dimension.
        non_blocking: ``True`` never waits for copies to the device, and ``False`` waits for each.
            By default it waits once at the end, if it must.
        lock: Lock the result.
        **kwargs: The entries, by keyword, in place of ``source``.

    Raises:
        KeyError: If a key is not valid.
        RuntimeError: If an entry does not start with the batch size.
        ValueError: If ``source`` is no mapping or comes with keywords, or the names are wrong.

    Examples:
        >>> import torch
        >>> from tensordict import TensorDict
        >>> td = TensorDict({"image": torch.zeros(4, 8, 8), "meta": {"id": torch.arange(4)}}, [4])
        >>> td[1:3]["meta", "id"]
        tensor([1, 2])
    """

    _data: dict[str, Entry]

    def __init__(
        self,
        source: Mapping[Any, Any] | Node | None = None,
        batch_size: SizeLike | None = None,
        device: DeviceLike | None = None,
        names: Sequence[str | None] | None = None,
        non_blocking: bool | None = None,
        lock: bool = False,
        **kwargs: Any,
    ) -> None:
        self._data = {}
        self._batch_size = size = as_size(batch_size)
        self._device = None if device is None else as_device(device)
        self._names = None if names is None else as_names(names, len(size))
        self._locked = False
        if source is None:
            source = kwargs
        elif kwargs:
            raise ValueError("Either a dictionary or keyword entries can be given, not both.")
        elif isinstance(source, Node):
            source = source._entries()
        elif not isinstance(source, (dict, Mapping)):
            raise ValueError(f"The source must be a mapping or a tensordict, not {type(source)}.")
        if device is None:
            self._fill(source, BLOCKING)
        else:
            transfer = Transfer(non_blocking)
            self._fill(source, transfer)
            transfer.finish()
        if lock:
            self._lock()

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        register_pytree(cls)

    @classmethod
    def _of(
        cls,
        entries: dict[str, Entry],
        batch_size: Size,
        device: torch.device | None,
        names: Names | None,
    ) -> Self:
        """Build one around entries that are known to fit. It keeps the dictionary."""
        node = _new(cls)
        node._data = entries
        node._batch_size = batch_size
        node._device = device
        node._names = names
        node._locked = False
        return node

    @classmethod
    def _adopt(cls, dense: Any) -> Any:
        if isinstance(dense, cls) or type(dense) is not TensorDict:
            return dense
        twin = cls._of(dense._data, dense._batch_size, dense._device, dense._names)
        return twin._locked_like(dense)

    # The storage protocol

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

    _describe = _get
    _outline = _parts = _layout = _entries

    def _like(
        self,
        entries: dict[str, Entry],
        batch_size: Size,
        device: torch.device | None,
        names: Names | None,
    ) -> Self:
        # ``_of`` written out: every level of every result passes here.
        node = _new(type(self))
        node._data = entries
        node._batch_size = batch_size
        node._device = device
        node._names = names
        node._locked = False
        return node

    # Fast paths

    def _fits(self, leaf: Tensor) -> bool:
        """Tell whether a plain tensor can be stored as it is. If in doubt, it cannot."""
        size = self._batch_size
        if self._device is not None and leaf.device != self._device:
            return False
        if not size:
            return True
        try:
            shape = leaf.shape
            return shape[0] == size[0] and (len(size) == 1 or shape[: len(size)] == size)
        except (IndexError, RuntimeError):  # It is a scalar, or a nested tensor.
            return False

    def _fill(self, source: Mapping[Any, Any], transfer: Transfer) -> None:
        """Store the first entries of a container that nothing else refers to yet."""
        data = self._data
        for key, value in source.items():
            if type(key) is not str:
                self._merge_path(key_path(key), value)
            elif type(value) is Tensor and self._fits(value):
                data[key] = value
            elif key in data:
                self._merge_path((key,), value)
            elif type(value) is dict:
                data[key] = self._admit_mapping(key, value, transfer)
            else:
                data[key] = self._admit(key, value, transfer)

    def _find(self, key: tuple[Any, ...]) -> Any:
        """Return the entry under a flat tuple of keys of plain levels, or ``None`` if in doubt."""
        node: Any = self
        for part in key:
            if type(part) is not str or (node is not self and type(node) is not TensorDict):
                return None
            node = node._data.get(part)
        return node

    if not TYPE_CHECKING:  # Type checkers go by the overloads of the base class.

        def __getitem__(self, index):
            kind = type(index)
            if kind is str:
                value = self._data.get(index)
                if type(value) is Tensor or type(value) is TensorDict:
                    return value
            elif kind is tuple:
                value = self._find(index)
                if type(value) is Tensor:
                    return value
            return TensorDictBase.__getitem__(self, index)

    def get(self, key: NestedKey, default: Any = None, **ragged: Any) -> Any:
        if not ragged and default is not NO_DEFAULT:
            if type(key) is str:
                return self._data.get(key, default)
            if type(key) is tuple and key and type(key[-1]) is str:
                parent = self._find(key[:-1])
                if type(parent) is TensorDict:
                    return parent._data.get(key[-1], default)
        return super().get(key, default, **ragged)

    def __contains__(self, key: object) -> bool:
        if type(key) is str:
            return key in self._data
        if type(key) is tuple and key and self._find(key) is not None:
            return True
        return super().__contains__(key)

    def _set_quickly(self, key: Any, value: Tensor) -> bool:
        """Store a plain tensor in a level that exists, if no more than that is needed."""
        node = self
        if type(key) is tuple and key:
            node, key = self._find(key[:-1]), key[-1]
            if type(node) is not TensorDict:
                return False
        if type(key) is str and not node._locked and node._fits(value):
            node._data[key] = value
            return True
        return False

    def set(
        self, key: NestedKey, item: Any, inplace: bool = False, *, non_blocking: bool = False
    ) -> Self:
        if inplace or type(item) is not Tensor or not self._set_quickly(key, item):
            self._set_path(key_path(key), item, inplace, non_blocking)
        return self

    def __setitem__(self, index: Any, value: Any) -> None:
        if type(value) is not Tensor or not self._set_quickly(index, value):
            super().__setitem__(index, value)

    def _update(self, source: Any, options: Options, only: KeyTree | None) -> None:
        entries = source._data if type(source) is TensorDict else source
        if options is not PLAIN or only is not None or self._locked or type(entries) is not dict:
            super()._update(source, options, only)
            return
        data = self._data
        # Leaves that fit their own container fit this one, if the two agree.
        trusted = (
            entries is not source
            and source._batch_size == self._batch_size
            and (self._device is None or self._device == source._device)
        )
        for key, value in entries.items():
            if type(key) is not str:
                super()._update({key: value}, options, None)
            elif type(value) is Tensor and (trusted or self._fits(value)):
                data[key] = value
            else:
                self._update_entry(key, value, options, None)


containers.dense = TensorDict
register_pytree(TensorDict)
