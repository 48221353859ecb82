"""Converts and checks a value on its way into a container."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Self

import torch
from torch import Size, Tensor
from torch.compiler import is_compiling

from tensordict_core._convert.structured import is_struct_array, struct_fields
from tensordict_core._errors import batch_error, blame
from tensordict_core._jagged import leaf_shape
from tensordict_core._move import names_or_none
from tensordict_core._node.kernels import Node
from tensordict_core._node.protocol import Entry
from tensordict_core._ops.batch import Batch
from tensordict_core._registry import containers
from tensordict_core._transfer import BLOCKING, Transfer
from tensordict_core._unbatched import UnbatchedTensor, for_batch
from tensordict_core._values import as_entry, as_tensor, is_numeric_array, table_columns


class Admission(Batch):
    """Makes a value fit the batch size, the device and the names of the level that takes it."""

    @classmethod
    def _adopt(cls, dense: Any) -> Any:
        """Return a new dense tensordict as what a constructor called on ``cls`` should give."""
        return dense

    def _admit(self, key: str, value: Any, transfer: Transfer) -> Entry:
        """Return the entry to store for ``value``.

        Raises:
            RuntimeError: If it does not start with the batch size.
        """
        if self._remote:
            transfer = BLOCKING  # The bytes are stored at once, before the caller could wait.
        if is_numeric_array(value):
            value = as_tensor(value)
        elif not isinstance(value, (Tensor, Node)):
            if isinstance(value, Mapping):
                return self._admit_mapping(key, value, transfer)
            if is_struct_array(value):
                return self._admit_mapping(key, struct_fields(value), transfer)
            if (columns := table_columns(value)) is not None:
                return self._admit_mapping(key, columns, transfer)
            value = as_entry(value)
        if isinstance(value, Admission):
            return self._admit_container(key, value, transfer)
        size = self._batch_size
        if type(value) is not Tensor and isinstance(value, UnbatchedTensor):
            # Its first container takes the tensor itself, so that gradients gather where expected.
            if not value.batch_size and not is_compiling():
                value.batch_size = size
            value = for_batch(value, size)
        elif size and not starts_with(shape := leaf_shape(value), size):
            raise batch_error(key, size, shape)
        device = self._device
        return value if device is None or value.device == device else transfer.move(value, device)

    def _new_child(self) -> Any:
        """Return an empty level that can be stored in this one."""
        return containers.dense._of({}, self._batch_size, self._device, self._names)

    def _admit_mapping(self, key: str, value: Mapping[Any, Any], transfer: Transfer) -> Entry:
        child = self._new_child()
        try:
            child._fill(value, transfer)
        except RecursionError:
            raise ValueError("A dictionary contains itself, or is nested too deeply.") from None
        except RuntimeError as error:
            blame(error, key)
            raise
        self._take_names_of(child)
        return child

    def _admit_container(self, key: str, value: Admission, transfer: Transfer) -> Entry:
        size = self._batch_size
        if not starts_with(value._batch_size, size):
            if value._is_objects and not value._is_shared_object:
                error = batch_error(key, size, value._batch_size)
                error.add_note("To store it as one object for all rows, use set_non_tensor().")
                raise error
            try:
                value = value._fitted(size)
            except RuntimeError as cause:
                error = batch_error(key, size, value._batch_size)
                error.add_note(str(cause))
                raise error from cause
        if value._is_objects:
            if self._names is not None:
                value._names = value._names_under(self._names, len(size))
            if self._device is not None and value._device is None:
                value._device = self._device
            return value
        if self._device is not None and value._device != self._device:
            value = value._moved_to(self._device, transfer)
        if self._names is not None or value._names is not None:
            self._take_names_of(value)
            names = value._names_under(self._names, len(size))
            if names != value._names:
                value = value._copy()
                value._set_names(names)
        return value

    def _take_names_of(self, child: Batch) -> None:
        if self._names is None and child._names is not None:
            names = names_or_none(child._names[: len(self._batch_size)])
            if names is not None:
                self._set_names(names)

    def _moved_to(self, device: torch.device, transfer: Transfer) -> Self:
        return self._map(lambda leaf: transfer.move(leaf, device), device, same_objects)

    def _contains_node(self, node: Node) -> bool:
        """Tell whether ``node`` is this level or one below it."""
        if self._unwrapped() is node:
            return True
        if self._remote:
            return False
        for value in self._parts().values():
            if type(value) is not Tensor and isinstance(value, Admission):  # noqa: SIM102
                if value._contains_node(node):
                    return True
        return False

    def _refuse_cycle(self, key: str, value: Entry) -> None:
        if not isinstance(value, Admission):
            return
        if value._contains_node(self._unwrapped()):
            raise ValueError(
                f"Cannot set a tensordict inside itself: under {key!r} it would contain itself. "
                "Store a copy() of it."
            )


def starts_with(shape: Size, size: Size) -> bool:
    """Tell whether ``shape`` begins with a batch size, in which -1 stands for any length."""
    if shape[: len(size)] == size:
        return True
    return len(shape) >= len(size) and all(b in (-1, a) for a, b in zip(shape, size, strict=False))


def same_objects(column: Any) -> Any:
    """Tell ``_map`` that the result aliases its source, so that the two share their objects."""
    return column
