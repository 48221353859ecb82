"""Turns the samples of a ``DataLoader`` into a batch."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.data import default_collate

from tensordict_core._errors import blame, blame_path
from tensordict_core._functions.sequences import pad_sequence
from tensordict_core._jagged import nest
from tensordict_core._node.kernels import is_branch
from tensordict_core._node.walks import levels
from tensordict_core._ragged import check_side
from tensordict_core._registry import containers
from tensordict_keys import KeyPath, NestedKey, key_path, shortest_key


class _Ragged(NamedTuple):
    """The entries that vary in length, and what is done about it."""

    fills: dict[KeyPath, float]
    nested: list[KeyPath]
    mask: KeyPath | None
    side: str
    # The tensordicts that the options were applied to.
    served: list[Any]


def collate(
    batch: Any,
    *,
    pad_keys: Mapping[Any, float] | None = None,
    nested_keys: Iterable[NestedKey] | None = None,
    mask_key: NestedKey | None = None,
    padding_side: str = "right",
) -> Any:
    """Stack a list of samples, as the ``collate_fn`` of a ``DataLoader``.

    Tensordicts are stacked densely where their shapes and keys allow it, and else lazily. Tuples,
    lists and mappings are collated item by item, and the rest as torch does it. Mappings that hold
    the entries which you name are taken as tensordicts.

    Args:
        batch: The samples. Anything but a list with items is a batch already. Of a tensordict, the
            entries that you name are padded or nested as those of its rows would be.
        pad_keys: The tensors to pad along their first dimension, each with its fill value.
        nested_keys: The tensors to join as jagged tensors.
        mask_key: Where to store a tensordict of the masks of ``pad_keys``.
        padding_side: ``"right"`` fills after the data, and ``"left"`` before it.

    Raises:
        KeyError: If a sample lacks a tensor that is named.
        ValueError: If the options contradict each other or the samples, or if there are
            ``nested_keys`` and another entry varies in shape.
        TypeError: If ``pad_keys`` is no mapping, or ``nested_keys`` is a string.

    Examples:
        >>> import torch
        >>> from tensordict import TensorDict, collate
        >>> samples = [TensorDict({"ids": torch.arange(n), "label": n}) for n in (1, 3)]
        >>> collate(samples, pad_keys={"ids": -1}).to_dict(convert_tensors=True)
        {'label': [1, 3], 'ids': [[0, -1, -1], [0, 1, 2]]}
    """
    if pad_keys is not None and not isinstance(pad_keys, Mapping):
        raise TypeError(f"pad_keys must map each key to its fill value, got {pad_keys!r}")
    if isinstance(nested_keys, str):
        raise TypeError(f"nested_keys must be a list of keys: pass [{nested_keys!r}].")
    ragged = _Ragged(
        {key_path(key): fill for key, fill in (pad_keys or {}).items()},
        [key_path(key) for key in nested_keys or ()],
        None if mask_key is None else key_path(mask_key),
        padding_side,
        [],
    )
    check_side(padding_side)
    if padding_side != "right" and not ragged.fills:
        raise ValueError("padding_side needs pad_keys: only those entries are padded.")
    if ragged.mask is not None and not ragged.fills:
        raise ValueError("mask_key needs pad_keys: only padded entries have a mask.")
    if both := [shortest_key(path) for path in ragged.nested if path in ragged.fills]:
        raise ValueError(f"The keys {both} are in both pad_keys and nested_keys.")
    named = [*ragged.fills, *ragged.nested]
    if named and is_branch(batch):
        rows = batch._snapshot()
        # A row of padding gives a batch without rows the form of any other.
        samples = (rows if len(rows) else rows.pad([0, 1]))._unbind(0)
        return _containers(samples, ragged) if len(rows) else _containers(samples, ragged)[:0]
    if not isinstance(batch, list) or not batch:
        return batch
    result = _collated(batch, ragged)
    if named and not ragged.served:
        raise KeyError(f"The samples have no tensors {[shortest_key(path) for path in named]}.")
    return result


def _collated(samples: list[Any], ragged: _Ragged) -> Any:
    first = samples[0]
    if is_branch(first):
        return _containers(samples, ragged)
    if isinstance(first, Mapping) and any(
        path[0] in first or path in first for path in (*ragged.fills, *ragged.nested)
    ):
        return _containers([containers.dense(sample) for sample in samples], ragged)
    if isinstance(first, Mapping):
        return _mappings(samples, ragged)
    if not isinstance(first, (tuple, list)):
        return default_collate(samples)
    if any(len(sample) != len(first) for sample in samples):
        raise RuntimeError("each element in list of batch should be of equal size")
    items = [_collated(list(column), ragged) for column in zip(*samples, strict=True)]
    if hasattr(first, "_fields"):
        return type(first)(*items)
    return tuple(items) if isinstance(first, tuple) else items


def _mappings(samples: list[Any], ragged: _Ragged) -> dict[Any, Any]:
    batch = {}
    for position, sample in enumerate(samples):
        if odd := sample.keys() ^ samples[0].keys():
            raise KeyError(f"Of samples 0 and {position}, one lacks {sorted(odd, key=str)}.")
    for key in samples[0]:
        try:
            batch[key] = _collated([sample[key] for sample in samples], ragged)
        except Exception as error:
            blame(error, str(key))
            raise
    return batch


def _containers(samples: list[Any], ragged: _Ragged) -> Any:
    named = [*ragged.fills, *ragged.nested]
    if not named:
        return containers.dense.maybe_dense_stack(samples, 0)
    _check(samples, named, ragged.mask)
    ragged.served.append(samples[0])
    batch = containers.dense.maybe_dense_stack([sample.exclude(*named) for sample in samples], 0)
    if ragged.nested and any(level._stack_dim is not None for level in levels(batch)):
        raise ValueError(
            "With nested_keys the other entries must stack densely. Name each entry that varies "
            "in pad_keys or nested_keys."
        )
    if ragged.fills:
        _add_padded(batch, samples, ragged)
    for path in ragged.nested:
        try:
            batch.set(path, nest([sample._lookup(path) for sample in samples], torch.jagged))
        except RuntimeError as error:
            blame_path(error, path)
            raise
    return batch


def _add_padded(batch: Any, samples: list[Any], ragged: _Ragged) -> None:
    for path, fill in ragged.fills.items():
        rows = [containers.dense({path: sample._lookup(path)}) for sample in samples]
        masks = f"{path[0]}_masks"
        padded = pad_sequence(rows, 0, {shortest_key(path): fill}, None, masks, ragged.side)
        batch.set(path, padded.get(path))
        if ragged.mask is not None:
            batch.set((*ragged.mask, *path), padded.get((masks, *path)))


def _check(samples: list[Any], named: list[KeyPath], mask: KeyPath | None) -> None:
    for position, sample in enumerate(samples):
        if sample._batch_size:
            raise ValueError(
                "pad_keys and nested_keys need samples without batch dimensions, but sample "
                f"{position} has the batch size {list(sample._batch_size)}."
            )
        if mask is not None and sample._look_at(mask) is not None:
            raise ValueError(f"mask_key={shortest_key(mask)!r} is an entry of sample {position}.")
        for path in named:
            if not isinstance(sample._lookup(path), Tensor):
                raise KeyError(f"Sample {position} has no tensor {shortest_key(path)!r}.")
