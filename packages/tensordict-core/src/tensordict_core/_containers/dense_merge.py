"""Fast paths of the dense container for taking in many entries at once.

Each takes plain tensors under string keys, and hands anything else to the general path. A property
test holds the two equal.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from tensordict_core._containers.dense_keys import DenseKeys
from tensordict_core._errors import blame
from tensordict_core._node.kernels import is_branch
from tensordict_core._ops.update import PLAIN, Options
from tensordict_core._registry import containers
from tensordict_core._transfer import BLOCKING, Transfer
from tensordict_keys import KeyPath, KeyTree, key_path

# A dictionary that is deeper may contain itself, which the general path says.
_DEEPEST = 16
_general_merge = DenseKeys._merge_quickly


class DenseMerge(DenseKeys):
    """Merges dictionaries and levels of the same class into this one."""

    def _fill(self, source: Mapping[Any, Any], transfer: Transfer, fresh: bool = True) -> bool:
        """Merge a mapping into this unlocked level, and tell whether it held only plain input.

        Nothing refers to a ``fresh`` level yet, so no value can contain it.
        """
        data, size, device = self._data, self._batch_size, self._device
        ndim, plain = len(size), True
        rows = size[0] if ndim else None
        for key, value in source.items():
            if type(key) is tuple and _is_plain_path(key, value, source):
                for part in key[:0:-1]:
                    value = {part: value}
                key = key[0]
            if type(key) is str and type(value) is Tensor:
                try:
                    if (
                        value.shape[0] == rows
                        if ndim == 1
                        else not ndim or value.shape[:ndim] == size
                    ) and (device is None or value.device == device):
                        data[key] = value
                        continue
                except (IndexError, RuntimeError):  # It is a scalar, or a nested tensor.
                    pass
            elif type(key) is str and type(value) is dict:
                old = data.get(key)
                if old is None or (type(old) is type(self) and not old._locked):
                    child = (
                        containers.dense._of({}, size, device, self._names) if old is None else old
                    )
                    try:
                        if not child._fill(value, transfer, old is None):
                            plain = False
                            if old is None:
                                self._check_new_level(key, child, fresh)
                    except RuntimeError as error:
                        raise _from_level(error, key) from error.__cause__
                    data[key] = child
                    continue
            plain = False
            if fresh and type(key) is str and key not in data:
                data[key] = self._admit(key, value, transfer)
            else:
                if fresh:
                    _refuse_key_inside_leaf(source, key_path(key))
                super()._update({key: value}, PLAIN, None)
        return plain

    def _check_new_level(self, key: str, child: Any, fresh: bool) -> None:
        if not fresh:
            self._refuse_cycle(key, child)
        self._take_names_of(child)

    def _merge_quickly(self, source: Any, options: Options, only: KeyTree | None) -> bool:
        if type(source) is not dict:
            return _general_merge(self, source, options, only)
        if options is not PLAIN or only is not None:
            return False
        if self._locked or not _holds_only_tensors(source, _DEEPEST):
            return False
        self._fill(source, BLOCKING, False)
        return True

    def _update(self, source: Any, options: Options, only: KeyTree | None) -> None:
        if options is not PLAIN or only is not None or self._locked:
            super()._update(source, options, only)
        elif type(source) is dict:
            self._fill(source, BLOCKING, False)
        elif (
            type(source) is type(self)
            and source._batch_size == self._batch_size
            and (self._device is None or self._device == source._device)
        ):
            data = self._data
            for key, value in source._data.copy().items():
                if type(value) is Tensor:
                    data[key] = value
                else:
                    self._update_entry(key, value, options, None)
        else:
            super()._update(source, options, only)


def _holds_only_tensors(source: dict[Any, Any], depth: int) -> bool:
    for value in source.values():
        if type(value) is not Tensor and not (
            type(value) is dict and depth and _holds_only_tensors(value, depth - 1)
        ):
            return False
    return True


def _is_plain_path(key: tuple[Any, ...], value: Any, source: Mapping[Any, Any]) -> bool:
    """Tell whether this is a tensor under a flat key, where ``source`` has nothing in its way."""
    if type(value) is not Tensor or not key or type(key[0]) is not str or key[0] in source:
        return False
    for end in range(1, len(key)):
        if type(key[end]) is not str or (end > 1 and key[:end] in source):
            return False
    return True


def _from_level(error: RuntimeError, key: str) -> Exception:
    """Return the error to raise for one that arose while the level ``key`` was filled."""
    if isinstance(error, RecursionError):
        return ValueError("A dictionary contains itself, or is nested too deeply.")
    blame(error, key)
    return error


def _refuse_key_inside_leaf(source: Mapping[Any, Any], path: KeyPath) -> None:
    """Raise if ``source`` also has a leaf where ``path`` needs a level: one would be lost."""
    for end in range(1, len(path)):
        key = path[0] if end == 1 else path[:end]
        if key in source and not (is_branch(source[key]) or isinstance(source[key], Mapping)):
            raise KeyError(f"The entry {key!r} is a leaf, and so cannot hold {path!r}.")
