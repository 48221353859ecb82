"""Cuts a padded batch back into its samples."""

from __future__ import annotations

from typing import Any

import torch
from torch import Size, Tensor

from tensordict_core._base import TensorCollection
from tensordict_core._functions.sequences import MASKS, has_rows, leaf_dim, padded_batch_dim
from tensordict_core._node.kernels import Node, is_branch
from tensordict_core._node.reading import all_entries, keyed_tensors
from tensordict_core._node.walks import map_entries
from tensordict_core._registry import containers
from tensordict_core._unbatched import for_batch
from tensordict_keys import KeyPath, shortest_key

# Where the data of one sample starts along the padded dimension, and how long it is.
Span = tuple[int, int]


def unpad_sequence(
    padded: TensorCollection, mask: TensorCollection | Tensor | None = None, *, pad_dim: int = 0
) -> Any:
    """Undo :func:`pad_sequence`: return a lazy stack of the samples, as views of ``padded``.

    The masks are read on the host, which waits for the device.

    Args:
        padded: The samples, along the first dimension.
        mask: A tensordict with a mask for each tensor, or one mask of shape
            ``[samples, longest]`` for all. By default the entry ``"masks"``, which is then dropped.
        pad_dim: The padded dimension of the tensors of one sample.

    Raises:
        ValueError: If there is no batch dimension or no mask, if a mask has the wrong shape, or
            if the true positions of a sample are not adjacent.
        KeyError: If a tensor has no mask.

    Examples:
        >>> import torch
        >>> from tensordict import TensorDict, unpad_sequence
        >>> batch = TensorDict({"ids": torch.tensor([[5, 6], [7, 0]])}, batch_size=[2])
        >>> unpad_sequence(batch, batch["ids"] != 0)[1]["ids"]
        tensor([7])
    """
    if not padded._batch_size:
        raise ValueError("unpad_sequence needs the samples along a first batch dimension.")
    batch: Any = padded._snapshot()
    if mask is None:
        if MASKS not in batch._keys():
            raise ValueError(
                f"There is no {MASKS!r} entry: pass mask, or pad with return_mask=True."
            )
        mask, batch = batch._get(MASKS), batch.exclude(MASKS)
    samples = batch.unbind(0)
    spans = {}
    for path, leaf in (keyed_tensors(samples[0], "unpad_sequence") if samples else {}).items():
        if has_rows(leaf):
            spans[path] = _spans(_mask_of(mask, path, leaf, pad_dim, batch._batch_size), path)
    pieces = [
        _cut(sample, {path: rows[row] for path, rows in spans.items()}, pad_dim, None)
        for row, sample in enumerate(samples)
    ]
    return containers.dense.lazy_stack(pieces)


def _mask_of(masks: Any, path: KeyPath, leaf: Tensor, pad_dim: int, size: Size) -> Tensor:
    """Return the mask of a tensor of one sample, with the shape ``[samples, longest]``."""
    key = shortest_key(path)
    try:
        dim = leaf_dim(leaf, pad_dim)
    except IndexError as error:
        error.add_note(f"At the entry {key!r}.")
        raise
    mask = masks if isinstance(masks, Tensor) else masks._lookup(path)
    if not isinstance(mask, Tensor):
        raise KeyError(f"There is no mask for the entry {key!r}.")
    if mask is not masks and mask.ndim > 2:
        mask = mask.movedim(dim + 1 if dim + 1 < len(size) else -1, 1).flatten(2).any(-1)
    if mask.shape != (size[0], leaf.shape[dim]):
        raise ValueError(
            f"The mask of {key!r} must have the shape {[size[0], leaf.shape[dim]]}, got "
            f"{list(mask.shape)}."
        )
    return mask.bool()


def _spans(mask: Tensor, path: KeyPath) -> list[Span]:
    lengths = mask.sum(1)
    starts = (mask.cumsum(1) == 0).sum(1)
    places = torch.arange(mask.shape[1], device=mask.device)
    if not mask.equal((places >= starts[:, None]) & (places < (starts + lengths)[:, None])):
        raise ValueError(f"The mask of {shortest_key(path)!r} is not contiguous in every row.")
    return list(zip(starts.tolist(), lengths.tolist(), strict=True))


def _cut(level: Node, spans: dict[KeyPath, Span], pad_dim: int, outer: Span | None) -> Any:
    """Return one level of one sample. ``outer`` serves a level that has no tensor of its own."""
    dim, size = padded_batch_dim(level, pad_dim), level._batch_size
    span = next(iter(spans.values()), outer) if dim is not None else None
    if dim is not None and span is not None:
        if any(other != span for other in spans.values()):
            raise ValueError("The masks differ between entries, but pad_dim is a batch dimension.")
        size = Size([*size[:dim], span[1], *size[dim + 1 :]])
    below: dict[str, dict[KeyPath, Span]] = {}
    for path, found in spans.items():
        if len(path) > 1:
            below.setdefault(path[0], {})[path[1:]] = found

    def cut_entry(key: str, value: Any) -> Any:
        if is_branch(value):
            return _cut(value, below.get(key, {}), pad_dim, span)
        if has_rows(value):
            return value.narrow(pad_dim, *spans[(key,)])
        if isinstance(value, Tensor):
            return for_batch(value, size)
        return value if dim is None or span is None else value.narrow(dim, *span)

    entries = map_entries(cut_entry, all_entries(level, "unpad_sequence"))
    return level._like(entries, size, level._device, level._names)
