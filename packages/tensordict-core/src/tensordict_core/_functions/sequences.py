"""Pads samples of unequal lengths into one batch."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch import Size, Tensor

from tensordict_core._base import TensorCollection
from tensordict_core._jagged import like_the_others
from tensordict_core._node.kernels import Node, check_container, is_branch
from tensordict_core._node.reading import all_entries, keyed_tensors
from tensordict_core._node.walks import map_entries
from tensordict_core._ops.join import one_unbatched
from tensordict_core._pad.batch import padded_leaf
from tensordict_core._pad.ragged import Placement, copy_rows
from tensordict_core._ragged import check_side
from tensordict_core._registry import containers
from tensordict_core._unbatched import UnbatchedTensor
from tensordict_core._values import among_objects
from tensordict_keys import KeyPath, NestedKey, key_path, shortest_key

T = TypeVar("T", bound=TensorCollection)

MASKS = "masks"
_LARGE_SAMPLE = 8192
_RECENT_PLACEMENTS = 8


class _Job(NamedTuple):
    """What holds for every level of one call of ``pad_sequence``."""

    dim: int
    side: str
    fills: dict[KeyPath, float]
    # For each tensor, its padded dimension and its mask of shape [samples, longest].
    masks: dict[KeyPath, tuple[int, Tensor]]
    # The tensors of a sample mostly have one length, and then share their placement.
    placements: list[tuple[list[int], Placement]]

    def placement(self, lengths: list[int], device: torch.device) -> Placement:
        for known, placement in self.placements[-_RECENT_PLACEMENTS:]:
            if known == lengths and placement.mask.device == device:
                return placement
        placement = Placement(torch.tensor(lengths, device=device), max(lengths), self.side)
        self.placements.append((lengths, placement))
        return placement


def pad(
    tensordict: T,
    pad_size: Sequence[int],
    value: float = 0.0,
    inplace: bool = False,
    safe: bool = True,
) -> T:
    """Add rows at the ends of the batch dimensions, as :meth:`TensorDictBase.pad` does.

    Args:
        tensordict: What to pad.
        pad_size: How many rows come before and after, for each dimension in turn.
        value: What the new rows of a tensor hold.
        inplace: Change and return ``tensordict``.
        safe: With ``inplace``, first make sure that every leaf can be padded.

    Raises:
        RuntimeError: As for the method.
        TypeError: If ``tensordict`` is no tensordict.
    """
    check_container(tensordict, "The input of pad")
    return tensordict.pad(pad_size, value, inplace, safe)


def pad_sequence(
    list_of_tensordicts: Iterable[T],
    pad_dim: int = 0,
    padding_value: float | Mapping[Any, float] = 0.0,
    out: T | None = None,
    return_mask: bool | NestedKey = False,
    padding_side: str = "right",
) -> T:
    """Pad each tensor to its longest among the samples, and stack them along a new dimension.

    Where a batch dimension is padded, the new rows of a non-tensor entry hold ``None``.

    Args:
        list_of_tensordicts: The samples, as tensordicts or dictionaries with the same keys.
        pad_dim: The dimension of each tensor that varies, batch dimensions included.
        padding_value: The fill value, or one for each key. Keys that it lacks get 0.
        out: Takes the result, in place where it has its keys, and is returned.
        return_mask: Add, under ``"masks"`` or under this key, a tensordict that says for each
            tensor which positions hold data.
        padding_side: ``"right"`` fills after the data, and ``"left"`` before it.

    Raises:
        RuntimeError: If there is no sample, the samples differ in another way than along
            ``pad_dim``, or a mask is asked of tensorclasses.
        KeyError: If ``padding_value`` has a key that is no tensor of the samples.
        IndexError: If a tensor lacks the dimension ``pad_dim``.
        ValueError: If the side is unknown, the key of the masks is taken, or the fill value of a
            key does not fit its dtype.

    Examples:
        >>> import torch
        >>> from tensordict import TensorDict, pad_sequence
        >>> samples = [TensorDict({"ids": torch.tensor(ids)}) for ids in ([5, 6], [7])]
        >>> pad_sequence(samples, return_mask=True).to_dict(convert_tensors=True)
        {'ids': [[5, 6], [7, 0]], 'masks': {'ids': [[True, True], [True, False]]}}
    """
    check_side(padding_side)
    samples = []
    for sample in list_of_tensordicts:
        if isinstance(sample, Mapping) and not isinstance(sample, Node):
            sample = containers.dense(sample)
        check_container(sample, "Each sample of pad_sequence")
        samples.append(sample._snapshot())
    if not samples:
        raise RuntimeError("list_of_tensordicts cannot be empty")
    mask_key = _mask_key(samples[0], return_mask)
    job = _Job(pad_dim, padding_side, _fills(samples[0], padding_value), {}, [])
    result = _stacked(samples, (), job)
    for key, fill in padding_value.items() if isinstance(padding_value, Mapping) else ():
        _check_fill(key, fill, result._lookup(key_path(key)).dtype)
    if mask_key is not None:
        result.set(mask_key, _masks(result, job.masks))
    return cast(T, result._into(out))


def padded_batch_dim(node: Node, pad_dim: int) -> int | None:
    """Return the batch dimension that ``pad_dim`` is in every tensor of a level, if it is one."""
    dims = {pad_dim}
    if pad_dim < 0:
        leaves = [leaf for leaf in keyed_tensors(node, "pad_sequence").values() if has_rows(leaf)]
        dims = {leaf.ndim + pad_dim for leaf in leaves} or {len(node._batch_size) + pad_dim}
    dim = dims.pop()
    return dim if not dims and 0 <= dim < len(node._batch_size) else None


def leaf_dim(leaf: Tensor, pad_dim: int) -> int:
    """Return the non-negative form of ``pad_dim`` for one tensor of a sample."""
    if not -leaf.ndim <= pad_dim < leaf.ndim:
        raise IndexError(
            f"pad_dim={pad_dim} is out of range for a tensor of shape {list(leaf.shape)}."
        )
    return pad_dim % leaf.ndim


def has_rows(leaf: object) -> bool:
    """Tell whether an entry is a tensor that is padded."""
    return isinstance(leaf, Tensor) and not isinstance(leaf, UnbatchedTensor)


def _mask_key(sample: Node, return_mask: bool | NestedKey) -> KeyPath | None:
    if return_mask is False or return_mask is None:
        return None
    if sample._is_tensorclass:
        raise RuntimeError(
            "A tensorclass has no field for the masks. collate(mask_key=) names one."
        )
    path = key_path(MASKS if return_mask is True else return_mask)
    if sample._look_at(path) is not None:
        raise ValueError(
            f"The samples have an entry {shortest_key(path)!r}. Pass another key as return_mask."
        )
    return path


def _fills(sample: Node, value: float | Mapping[Any, float]) -> dict[KeyPath, float]:
    paths = keyed_tensors(sample, "pad_sequence")
    if not isinstance(value, Mapping):
        return dict.fromkeys(paths, value)
    given = {key_path(key): fill for key, fill in value.items()}
    if unknown := [shortest_key(path) for path in given if path not in paths]:
        raise KeyError(
            f"padding_value has keys {unknown} that name no entry among the tensors "
            f"{[shortest_key(path) for path in paths]}."
        )
    return {path: given.get(path, 0) for path in paths}


def _check_fill(key: NestedKey, fill: float, dtype: torch.dtype) -> None:
    """Refuse a fill value that torch has wrapped or cut, as it makes 156 of -100 in uint8."""
    if dtype.is_floating_point or dtype.is_complex:
        return
    if fill % 1 or (fill < 0 and not dtype.is_signed):
        raise ValueError(f"The fill value {fill} of {key!r} does not fit {dtype}. Cast the entry.")


def _stacked(levels: list[Any], above: KeyPath, job: _Job) -> Any:
    first, dim = levels[0], padded_batch_dim(levels[0], job.dim)
    size = _stacked_size(levels, dim)
    rows = [all_entries(level, "pad_sequence") for level in levels]
    for position, row in enumerate(rows):
        if odd := row.keys() ^ rows[0].keys():
            keys = [shortest_key((*above, key)) for key in sorted(odd)]
            raise RuntimeError(
                f"pad_sequence failed: of samples 0 and {position}, one lacks {keys}."
            )
    entries = map_entries(
        lambda key, values: _stacked_entry(values, (*above, key), job, dim, size),
        {key: [row[key] for row in rows] for key in rows[0]},
    )
    names = None if first._names is None else (None, *first._names)
    return first._model_of(levels)._like(entries, size, first._device, names)


def _stacked_size(levels: list[Any], dim: int | None) -> Size:
    sizes = [list(level._batch_size) for level in levels]
    if dim is not None and all(len(size) > dim for size in sizes):
        longest = max([size[dim] for size in sizes])
        sizes = [[*size[:dim], longest, *size[dim + 1 :]] for size in sizes]
    if any(size != sizes[0] for size in sizes):
        raise UnevenBatchError(
            f"pad_sequence failed: the batch sizes {[list(one._batch_size) for one in levels]} "
            "differ in a dimension that pad_dim does not name in every tensor."
        )
    return Size([len(levels), *sizes[0]])


class UnevenBatchError(ValueError, RuntimeError):
    """The samples cannot share a batch size. Callers catch either base class."""


def _stacked_entry(values: list[Any], path: KeyPath, job: _Job, dim: int | None, size: Size) -> Any:
    if all(type(value) is Tensor or has_rows(value) for value in values):
        return _stacked_tensors(values, path, job)
    values = among_objects(values)
    if all(is_branch(value) for value in values):
        return _stacked(values, path, job)
    if all(isinstance(value, UnbatchedTensor) for value in values):
        return one_unbatched(values, size)
    if any(isinstance(value, Tensor) or is_branch(value) for value in values):
        raise RuntimeError("pad_sequence failed: the samples hold different kinds of entry.")
    if dim is not None:
        values = [_padded_column(column, dim, size[dim + 1], job.side) for column in values]
    return values[0]._stack(values, 0)


def _padded_column(column: Any, dim: int, longest: int, side: str) -> Any:
    missing = longest - column._batch_size[dim]
    widths = [*[(0, 0)] * dim, (0, missing) if side == "right" else (missing, 0)]
    return padded_leaf(column, widths, 0, Size())


def _stacked_tensors(leaves: list[Tensor], path: KeyPath, job: _Job) -> Tensor:
    failure = f"pad_sequence failed for key {shortest_key(path)}"
    if any(leaf.is_nested for leaf in leaves):
        raise RuntimeError(f"{failure}: it is a nested tensor. Call to_padded_tensor() first.")
    leaves = like_the_others(leaves, job.dim)
    if not leaves[0].ndim:
        raise RuntimeError(f"Cannot pad scalars: {failure}. collate(pad_keys=) stacks them.")
    dim = leaf_dim(leaves[0], job.dim)
    shapes = [list(leaf.shape) for leaf in leaves]
    rest = shapes[0][:dim] + shapes[0][dim + 1 :]
    for shape in shapes:
        if len(shape) != len(shapes[0]) or shape[:dim] + shape[dim + 1 :] != rest:
            raise RuntimeError(
                f"{failure}: {shapes[0]} and {shape} differ outside dimension {dim}."
            )
    lengths = [shape[dim] for shape in shapes]
    placement = job.placement(lengths, leaves[0].device)
    job.masks[path] = dim, placement.mask
    if _is_worth_a_loop(leaves):
        return copy_rows(leaves, dim, job.fills[path], job.side)
    return placement.spread(torch.cat(leaves, dim), dim, job.fills[path])


def _is_worth_a_loop(leaves: list[Tensor]) -> bool:
    """Tell whether copying each sample once costs less than copying all of them twice."""
    if sum([leaf.numel() for leaf in leaves]) <= _LARGE_SAMPLE * len(leaves):
        return False
    kind = (False, leaves[0].dtype, leaves[0].device)
    return all((leaf.requires_grad, leaf.dtype, leaf.device) == kind for leaf in leaves)


def _masks(result: Node, masks: dict[KeyPath, tuple[int, Tensor]]) -> Any:
    size = result._batch_size
    tree = containers.dense._of({}, size, result._device, result._names)
    for path, (dim, mask) in masks.items():
        is_batch_dim = dim + 1 < len(size)
        full = list(size) if is_batch_dim else [*size, mask.shape[1]]
        at = dim + 1 if is_batch_dim else len(size)
        thin = [length if d in (0, at) else 1 for d, length in enumerate(full)]
        tree.set(path, mask.view(thin).expand(full).clone(memory_format=torch.contiguous_format))
    return tree
