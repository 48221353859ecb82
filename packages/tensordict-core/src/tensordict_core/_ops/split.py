"""Cuts a batch into pieces. The pieces are views."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import torch
from torch import Size, SymInt, Tensor

from tensordict_core._errors import MixedKindsError, blame
from tensordict_core._index import EVERYTHING, Index, parse_index
from tensordict_core._jagged import SLICE_IS_A_COPY, nest
from tensordict_core._move import DimensionError, Names, batch_dim, names_or_none
from tensordict_core._node.kernels import move_entry
from tensordict_core._node.protocol import ORDINARY, Entry
from tensordict_core._ops.indexing import Indexing
from tensordict_core._registry import containers
from tensordict_core._stand_ins import stand_in


class Split(Indexing):
    """One container into several."""

    def unbind(self, dim: int = 0) -> tuple[Self, ...]:
        """Return each row along a batch dimension. For any other, raise ``IndexError``.

        Args:
            dim: The batch dimension to remove.
        """
        dim = batch_dim(dim, len(self._batch_size))
        if self._remote:
            return self._windows(dim, None)
        return tuple(self._unbind(dim))

    def split(self, split_size: int | Sequence[int] | Tensor, dim: int = 0) -> tuple[Self, ...]:
        """Cut a batch dimension into pieces.

        Args:
            split_size: The length of every piece but perhaps the last, or of each in turn.
            dim: The batch dimension.

        Raises:
            RuntimeError: If the lengths do not add up to that of the dimension.

        Examples:
            >>> from tensordict import TensorDict
            >>> [len(piece) for piece in TensorDict(batch_size=[5]).split(2)]
            [2, 2, 1]
        """
        dim = batch_dim(dim, len(self._batch_size))
        total = self._batch_size[dim]
        if type(split_size) is not int and isinstance(split_size, (Tensor, np.ndarray)):
            return Split.split(self, split_size.tolist(), dim)
        if type(split_size) is not int:
            _check_integers(split_size, "split(): argument 'split_size'")
        if not isinstance(split_size, (int, SymInt)) and isinstance(split_size, Sequence):
            lengths = list(split_size)
            if sum(lengths) != total or min(lengths, default=0) < 0:
                raise RuntimeError(
                    f"split expects split_sizes to sum exactly to {total}: {lengths}"
                )
        elif total and split_size > 0:
            full, rest = divmod(total, split_size)
            lengths = [split_size] * full + ([rest] if rest else [])
        elif not total and split_size >= 0:
            lengths = [0]
        else:
            raise DimensionError(f"split_size must be positive, got {split_size}.")
        if self._remote:
            return self._windows(dim, lengths)
        return tuple(self._cut(dim, lengths))

    def chunk(self, chunks: int, dim: int = 0) -> tuple[Self, ...]:
        """Cut a batch dimension into at most ``chunks`` pieces, all equal but perhaps the last.

        Args:
            chunks: The most pieces to make.
            dim: The batch dimension to cut.

        Raises:
            ValueError: If ``chunks`` is not positive.
        """
        if chunks < 1:
            raise ValueError(f"chunks must be a strictly positive integer, got {chunks}.")
        total = self._batch_size[batch_dim(dim, len(self._batch_size))]
        return self.split(-(-total // chunks) if total else [0] * chunks, dim)

    def tensor_split(
        self, indices_or_sections: int | Sequence[int] | Tensor, dim: int = 0
    ) -> tuple[Self, ...]:
        """Cut a batch dimension into so many pieces of nearly equal length, or at given rows.

        Args:
            indices_or_sections: The number of pieces, or the rows before which to cut.
            dim: The batch dimension to cut.

        Raises:
            ValueError: If the number of pieces is not positive.
        """
        dim = batch_dim(dim, len(self._batch_size))
        cuts = indices_or_sections
        cuts = cuts.tolist() if isinstance(cuts, (Tensor, np.ndarray)) else cuts
        _check_integers(cuts, "tensor_split: indices_or_sections")
        if isinstance(cuts, Sequence):
            bounds = itertools.pairwise([None, *cuts, None])
            return tuple([self._along(dim, slice(start, stop)) for start, stop in bounds])
        if cuts < 1:
            raise ValueError(f"The number of sections must be greater than 0, got {cuts}.")
        length, longer = divmod(self._batch_size[dim], cuts)
        return self.split([length + 1] * longer + [length] * (cuts - longer), dim)

    def _windows(self, dim: int, lengths: Sequence[int] | None) -> tuple[Self, ...]:
        """Cut a remote container as indexing would, without reading all of it."""
        return tuple(
            [self._index(index) for index in piece_indices(self._batch_size, dim, lengths)]
        )

    def _unbind(self, dim: int) -> list[Self]:
        return self._cut(dim, None)

    def _cut(self, dim: int, lengths: Sequence[int] | None) -> list[Self]:
        """Cut ``dim`` into pieces of these lengths, or into single rows that lose it."""
        sizes = piece_sizes(self._batch_size, dim, lengths)
        # torch reads a tuple sooner than a list.
        return self._cut_into(sizes, dim, None if lengths is None else tuple(lengths))

    def _cut_into(self, sizes: list[Size], dim: int, lengths: Sequence[int] | None) -> list[Self]:
        old, names, device = self._batch_size, self._names, self._device
        pieces: list[dict[str, Any]] = [{} for _ in sizes]
        try:
            for key, value in self._parts().items():
                if type(value) in ORDINARY and not value.is_nested:
                    parts = (
                        value.unbind(dim)
                        if lengths is None
                        else value.split_with_sizes(lengths, dim)
                    )
                elif type(value) is containers.dense and value._batch_size == old:
                    parts = value._cut_into(sizes, dim, lengths)
                else:
                    parts = _cut_entry(self._aligned(key, value), old, dim, lengths)
                for piece, part in zip(pieces, parts):
                    piece[key] = part
        except Exception as error:
            blame(error, key, value)
            raise
        names, like = names and piece_names(names, dim, lengths), self._like
        return [like(piece, size, device, names) for piece, size in zip(pieces, sizes)]


def _check_integers(given: Any, name: str) -> None:
    kinds = set(map(type, given)) if isinstance(given, Sequence) else [type(given)]
    if not all(hasattr(kind, "__index__") for kind in kinds):
        raise MixedKindsError(f"{name} must be int or list of ints, got {given!r:.60}")


def _cut_entry(
    value: Entry, size: Size, dim: int, lengths: Sequence[int] | None
) -> Sequence[Entry]:
    """Cut any entry of a container whose batch size is ``size``."""
    if isinstance(value, Split):
        return value._cut(dim, lengths)
    leaf: Tensor = value
    if lengths is None and dim == 0 and leaf.is_nested:
        return leaf.unbind(0)
    if lengths and len(size) == 1 and leaf.is_nested and leaf.layout is torch.strided:
        rows = iter(leaf.unbind(0))
        pieces = [nest(list(itertools.islice(rows, n)), torch.strided) for n in lengths]
        return [stand_in(piece, SLICE_IS_A_COPY) for piece in pieces]
    return [move_entry(leaf, index, index.size) for index in piece_indices(size, dim, lengths)]


def piece_sizes(size: Size, dim: int, lengths: Sequence[int] | None) -> list[Size]:
    """Return the batch size of each piece."""
    shape = list(size)
    if lengths is None:
        count = shape.pop(dim)
        return [Size(shape)] * count
    sizes: list[Size] = []
    for length in lengths:
        if len(sizes) == 0 or length != shape[dim]:
            shape[dim] = length
            piece = Size(shape)
        sizes.append(piece)
    return sizes


def piece_names(names: Names, dim: int, lengths: Sequence[int] | None) -> Names | None:
    """Return the names of the dimensions of every piece."""
    return names if lengths is not None else names_or_none(names[:dim] + names[dim + 1 :])


def piece_indices(size: Size, dim: int, lengths: Sequence[int] | None) -> list[Index]:
    """Return the index of each piece."""
    items: Sequence[Any] = range(size[dim])
    if lengths is not None:
        items = [slice(*ends) for ends in itertools.pairwise([0, *itertools.accumulate(lengths)])]
    return [parse_index((*[EVERYTHING] * dim, item), size) for item in items]
