"""The tensordict in memory."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from torch import Size, Tensor
from torch.compiler import is_dynamo_compiling

from tensordict_core._arguments import (
    DeviceLike,
    SizeLike,
    as_device,
    as_names,
    as_size,
)
from tensordict_core._containers.dense_storage import allocate
from tensordict_core._containers.dense_tree import DenseTree
from tensordict_core._errors import batch_error
from tensordict_core._interop.pytree import register_pytree
from tensordict_core._modules.parallel import rebuilds_for_torch, took_tensors
from tensordict_core._node.kernels import Node
from tensordict_core._node.protocol import ORDINARY
from tensordict_core._ops.batch import Batch
from tensordict_core._registry import containers
from tensordict_core._torch_private import row_count
from tensordict_core._transfer import BLOCKING, Transfer


class TensorDict(DenseTree):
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

    if not TYPE_CHECKING:
        # In every call, compiled code checks each class that lies between this one and a member
        # that it used. So the members that most operations pass through are found here.
        _like, _rebuild, _parts = DenseTree._like, DenseTree._rebuild, DenseTree._parts
        _map, _rebatch, _index = DenseTree._map, DenseTree._rebatch, DenseTree._index
        _is_objects, _remote, _stack_dim, copy = False, False, None, DenseTree.copy
        _copy, __getitem__, _take = DenseTree._copy, DenseTree.__getitem__, DenseTree._take

    @rebuilds_for_torch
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
        self._batch_size = size = as_size(batch_size)
        self._device = None if device is None else as_device(device)
        self._names = None if names is None else as_names(names, len(size))
        self._locked = False
        if source is None:
            source = kwargs
        elif kwargs:
            raise ValueError("Either a dictionary or a sequence of kwargs can be given, not both.")
        elif type(source) is not dict:
            source = _as_mapping(source)
        entries = None
        if type(source) is dict and not is_dynamo_compiling():
            try:
                entries = self._plain_entries(source, size[0] if len(size) == 1 else 0)
            except RuntimeError:  # A dictionary that contains itself, or a nested tensor.
                pass
        if entries is not None:
            self._data = entries
        elif not took_tensors(self, kwargs):
            self._convert(source, non_blocking)
        if lock:
            self._lock()

    def _plain_entries(self, source: dict[Any, Any], rows: int) -> dict[str, Any] | None:
        """Return the entries for nested dictionaries of tensors and levels that fit as they are.

        ``rows`` is the length of the only batch dimension, or else 0.
        """
        size, device, entries = self._batch_size, self._device, source.copy()
        for key, value in source.items():
            if type(key) is not str:
                return None
            if type(value) is Tensor or type(value) in ORDINARY:
                if rows:
                    if row_count(value) != rows:
                        return None
                elif size and tuple(value.shape)[: len(size)] != size:
                    return None
                if device is not None and value.device != device:
                    return None
            elif type(value) is dict and (below := self._plain_entries(value, rows)) is not None:
                # ``_of`` written out: the call would cost as much as a leaf.
                entries[key] = level = allocate(TensorDict)
                level._data = below
                level._batch_size = size
                level._device = device
                level._names = self._names
                level._locked = False
            elif not (
                type(value) is TensorDict
                and value._batch_size == size
                and value._names == self._names
                and (device is None or value._device == device)
            ):
                return None
        return entries

    def _convert(self, source: Mapping[Any, Any], non_blocking: bool | None) -> None:
        """Give a new container its entries, whatever they are and wherever they are."""
        self._data = {}
        transfer = BLOCKING if self._device is None else Transfer(non_blocking)
        plain = self._fill(source, transfer)
        transfer.finish()
        if not plain and -1 in self._batch_size:
            _refuse_varying_size(self._data, self._batch_size)

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        register_pytree(cls)

    @classmethod
    def _adopt(cls, dense: Any) -> Any:
        if isinstance(dense, cls) or type(dense) is not TensorDict:
            return dense
        twin = cls._of(dense._data, dense._batch_size, dense._device, dense._names)
        return twin._locked_like(dense)


def _refuse_varying_size(entries: Mapping[str, Any], size: Size) -> None:
    """A length of -1 stands for rows that differ, and is not worked out as in ``reshape``."""
    for key, value in entries.items():
        if type(value) is Tensor and not value.is_nested:
            raise batch_error(key, size, value.shape)


def _as_mapping(source: object) -> Mapping[Any, Any]:
    if isinstance(source, Batch):
        return source._dense_entries()
    if not isinstance(source, Mapping):
        raise ValueError(f"A TensorDict source is expected to be a mapping, not {type(source)}.")
    return source


containers.dense = TensorDict
register_pytree(TensorDict)
