"""Cuts a batch into pieces. The pieces are views."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, Self

from torch import Size, SymInt, Tensor

from tensordict_core._errors import blame
from tensordict_core._index import EVERYTHING, Index, parse_index
from tensordict_core._move import DimensionError, batch_dim, names_or_none
from tensordict_core._node.kernels import move_entry
from tensordict_core._ops.rearrange import Rearrange


class Split(Rearrange):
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

    def split(self, split_size: int | Sequence[int], dim: int = 0) -> tuple[Self, ...]:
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
        if not isinstance(split_size, (int, SymInt)) and isinstance(split_size, Sequence):
            lengths = list(split_size)
            if sum(lengths) != total or min(lengths, default=0) < 0:
                raise RuntimeError(f"The lengths {lengths} do not add up to the size {total}.")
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
        cuts = cuts.tolist() if isinstance(cuts, Tensor) else cuts
        if isinstance(cuts, Sequence):
            bounds = itertools.pairwise([None, *cuts, None])
            return tuple([self._along(dim, slice(start, stop)) for start, stop in bounds])
        if cuts < 1:
            raise ValueError(f"The number of sections must be positive, got {cuts}.")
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
        old, names, device = self._batch_size, self._names, self._device
        before, after = tuple(old)[:dim], tuple(old)[dim + 1 :]
        if lengths is None:
            sizes = [Size(before + after)] * old[dim]
            names = names and names_or_none(names[:dim] + names[dim + 1 :])
        elif lengths and lengths.count(lengths[0]) == len(lengths):
            sizes = [Size((*before, lengths[0], *after))] * len(lengths)
        else:
            sizes = [Size((*before, length, *after)) for length in lengths]
        pieces: list[dict[str, Any]] = [{} for _ in sizes]
        column: Sequence[Any]
        for key, value in self._parts().items():
            try:
                if type(value) is Tensor and lengths is None:
                    column = value.unbind(dim)
                elif type(value) is Tensor and lengths is not None and not value.is_nested:
                    column = value.split_with_sizes(lengths, dim)
                elif isinstance(value, Split):
                    column = value._cut(dim, lengths)
                elif lengths is None and dim == 0 and value.is_nested:
                    column = value.unbind(0)
                else:
                    indices = piece_indices(old, dim, lengths)
                    column = [move_entry(value, index, index.size) for index in indices]
                for piece, part in zip(pieces, column):
                    piece[key] = part
            except Exception as error:
                blame(error, key, value)
                raise
        like = self._like
        return [like(piece, size, device, names) for piece, size in zip(pieces, sizes)]


def piece_indices(size: Size, dim: int, lengths: Sequence[int] | None) -> list[Index]:
    """Return the index of each piece."""
    items: Sequence[Any] = range(size[dim])
    if lengths is not None:
        items = [slice(*ends) for ends in itertools.pairwise([0, *itertools.accumulate(lengths)])]
    return [parse_index((*[EVERYTHING] * dim, item), size) for item in items]
