"""Merges the entries of several tensordicts."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, TypeVar, cast

from torch import Tensor

from tensordict_core._base import TensorCollection
from tensordict_core._node.kernels import Node, is_branch
from tensordict_core._node.reading import all_entries
from tensordict_core._node.walks import map_entries
from tensordict_keys import KeyPath, key_path

T = TypeVar("T", bound=TensorCollection)
Combine = Callable[..., Tensor]


def merge_tensordicts(
    *tensordicts: T, callback_exist: Combine | Mapping[Any, Combine] | None = None
) -> T:
    """Return a new tree with every key of the inputs, over the same tensors.

    The first input that has a key gives its value. The first of all gives the batch size.

    Args:
        *tensordicts: At least two.
        callback_exist: Is called with the tensors of a key that all inputs have, and gives the
            value instead. A mapping has such a function for some of the keys.

    Raises:
        RuntimeError: If there are fewer than two, or an entry does not fit the batch size.
        TypeError: If one is no tensordict.

    Examples:
        >>> import torch
        >>> from tensordict import TensorDict, merge_tensordicts
        >>> old, new = TensorDict({"a": 1}), TensorDict({"a": 10, "b": 20})
        >>> merge_tensordicts(old, new, callback_exist=torch.add).to_dict(convert_tensors=True)
        {'a': 11, 'b': 20}
    """
    if len(tensordicts) < 2:
        raise RuntimeError(f"at least 2 tensordicts must be provided, got {len(tensordicts)}.")
    for given in tensordicts:
        if not is_branch(given):
            raise TypeError(f"merge_tensordicts expects tensordicts, got {type(given).__name__}.")
    if isinstance(callback_exist, Mapping):
        by_path = {key_path(key): fn for key, fn in callback_exist.items()}
        return cast(T, _merged(list(tensordicts), (), by_path.get))
    return cast(T, _merged(list(tensordicts), (), lambda path: callback_exist))


def _merged(
    levels: list[Any], above: KeyPath, combiner: Callable[[KeyPath], Combine | None]
) -> Any:
    first = levels[0]
    dim = first._stack_dim
    if dim is not None and all(level._batch_size == first._batch_size for level in levels):
        rows = zip(*[level.unbind(dim) for level in levels], strict=True)
        members = [_merged(list(row), above, combiner)._unwrapped() for row in rows]
        return first._rebuild(dict(enumerate(members)), first._device)
    pools: dict[str, list[Any]] = {}
    for level in levels:
        for key, value in all_entries(level, "merge_tensordicts").items():
            pools.setdefault(key, []).append(value)
    entries = map_entries(
        lambda key, values: _merged_entry(values, len(levels), (*above, key), combiner), pools
    )
    result = first._like({}, first._batch_size, first._device, first._names)
    for key, value in entries.items():
        result.set(key, value)
    return result


def _merged_entry(
    values: list[Any], count: int, path: KeyPath, combiner: Callable[[KeyPath], Combine | None]
) -> Any:
    first = values[0]
    if is_branch(first):
        levels = [value for value in values if is_branch(value)]
        return _merged(levels, path, combiner if len(levels) == count else lambda path: None)
    if isinstance(first, Node):
        return first._copy()
    in_all = len(values) == count and all(isinstance(value, Tensor) for value in values)
    combine = combiner(path) if in_all else None
    return first if combine is None else combine(*values)
