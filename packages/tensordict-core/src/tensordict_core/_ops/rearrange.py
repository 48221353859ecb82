"""Operations that copy rows into another order or number."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch import Size, Tensor

from tensordict_core._arguments import SizeLike, as_dims, as_size, check_tensor
from tensordict_core._index import can_be_read
from tensordict_core._move import DimensionError, Move, batch_dim
from tensordict_core._node.operands import with_ndim
from tensordict_core._node.writable import WriteError
from tensordict_core._ops.shape import Shape

# ``Tensor.repeat`` has the fixed cost of concatenating about this many tensors.
_MOST_TO_CONCATENATE = 32


class Copying(Move):
    """A move that never gives views."""

    __slots__ = ()


class Rearrange(Shape):
    """Copies of the batch. With ``inplace=True``, the container takes them and is returned."""

    def _dims(self, dims: SizeLike, *rule: str) -> list[int]:
        return [batch_dim(dim, len(self._batch_size), *rule) for dim in as_size(dims)]

    def _rearranged(
        self, fn: Callable[[Tensor], Tensor], size: Sequence[int], changed: Sequence[int]
    ) -> Self:
        ndim = len(self._batch_size)
        # A length that varies still does once it is multiplied.
        lengths = (
            Size([max(length, -1) for length in size]) if -1 in self._batch_size else Size(size)
        )
        return self._rebatch(Copying(fn, ndim, lengths, range(ndim), changed))

    def flip(self, dims: SizeLike) -> Self:
        """Reverse the order of the rows. A ``with`` block writes back.

        Args:
            dims: The batch dimensions to reverse.

        Raises:
            IndexError: If one is not a batch dimension.
        """
        along = self._dims(dims)
        result = self._rearranged(lambda leaf: leaf.flip(along), self._batch_size, along)
        return result._locked_like(self)._writing_back(self, lambda td: td.flip(along))

    def fliplr(self) -> Self:
        """Reverse the rows along the second batch dimension."""
        return self.flip(self._dims(1, "fliplr requires at least 2 batch dimensions"))

    def flipud(self) -> Self:
        """Reverse the rows along the first batch dimension."""
        return self.flip(self._dims(0, "flipud requires at least 1 batch dimension"))

    def roll(
        self, shifts: SizeLike, dims: SizeLike | None = None, *, inplace: bool = False
    ) -> Self:
        """Shift the rows, and bring those that fall off the end back at the start.

        A ``with`` block writes back.

        Args:
            shifts: By how many places, for each of ``dims``.
            dims: The batch dimensions. By default, the rows in row-major order.
            inplace: Replace the leaves of this container, and return it.

        Raises:
            IndexError: If one of ``dims`` is not a batch dimension.
        """
        steps, size = list(as_size(shifts)), self._batch_size
        along = list(range(len(size))) if dims is None else self._dims(dims)

        def roll(leaf: Tensor) -> Tensor:
            if dims is not None:
                return leaf.roll(steps, along)
            rows = leaf.reshape(size.numel(), *leaf.shape[len(size) :])
            return rows.roll(steps, 0).reshape(leaf.shape)

        result = self._rearranged(roll, size, along)
        if inplace:
            return self._become(result)
        back = [-step for step in steps]
        return result._locked_like(self)._writing_back(self, lambda td: td.roll(back, dims))

    def rot90(self, k: int = 1, dims: Sequence[int] = (0, 1)) -> Self:
        """Turn the batch ``k`` quarters in the plane of two dimensions. ``with`` writes back.

        Args:
            k: The number of quarter turns, from the first dimension toward the second.
            dims: The two batch dimensions.

        Raises:
            RuntimeError: If ``dims`` are not two different batch dimensions.
        """
        plane = self._dims(dims, "rot90 requires at least 2 batch dimensions, and turns only those")
        if len(plane) != 2 or plane[0] == plane[1]:
            raise RuntimeError(f"rot90 requires exactly 2 dims, which differ, got {list(dims)}.")
        order = list(range(len(self._batch_size)))
        if k % 2:
            order[plane[0]], order[plane[1]] = plane[1], plane[0]
        size = Size([self._batch_size[dim] for dim in order])
        result = self._rebatch(
            Copying(lambda leaf: leaf.rot90(k, plane), len(order), size, order, plane)
        )
        return result._locked_like(self)._writing_back(self, lambda td: td.rot90(-k, plane))

    def repeat(self, *repeats: SizeLike, inplace: bool = False) -> Self:
        """Lay copies of the whole batch end to end.

        Args:
            *repeats: How many, for each batch dimension.
            inplace: Replace the leaves of this container, and return it.

        Raises:
            ValueError: If there is not one count for each batch dimension.
        """
        counts, old = as_dims(repeats), self._batch_size
        if len(counts) != len(old):
            raise ValueError(
                f"The number of repeat elements must match the number of dimensions: got {counts} "
                f"for the batch size {list(old)}."
            )
        changed = [dim for dim, count in enumerate(counts) if count != 1]
        by_cat = len(changed) == 1 and 1 < counts[changed[0]] <= _MOST_TO_CONCATENATE

        def repeat(leaf: Tensor) -> Tensor:
            if by_cat and leaf.is_contiguous():
                return torch.cat([leaf] * counts[changed[0]], changed[0])
            return leaf.repeat(counts + [1] * (leaf.ndim - len(old)))

        size = [length * count for length, count in zip(old, counts, strict=True)]
        result = self._rearranged(repeat, size, changed)
        return self._become(result) if inplace else result._locked_like(self)

    def tile(self, dims: SizeLike) -> Self:
        """Act as ``repeat``. Counts or batch dimensions that are missing lead, and are one.

        Args:
            dims: How many times to repeat each batch dimension.
        """
        counts, old = list(as_size(dims)), self._batch_size
        extra = len(counts) - len(old)
        source = self._expanded(Size([*[1] * extra, *old]), spreads=False) if extra > 0 else self
        return source.repeat([*[1] * -extra, *counts])._locked_like(self)

    def repeat_interleave(
        self,
        repeats: Tensor | int,
        dim: int | None = None,
        *,
        output_size: int | None = None,
        inplace: bool = False,
    ) -> Self:
        """Put copies of each row right after it.

        Args:
            repeats: How many of each row there will be: one number, or one for each.
            dim: The batch dimension. By default the batch is flattened first.
            output_size: The resulting length, which spares a device the wait to sum ``repeats``.
            inplace: Replace the leaves of this container, and return it.

        Raises:
            IndexError: If ``dim`` is not a batch dimension.
        """
        source = self.flatten() if dim is None or not self._batch_size else self
        size = list(source._batch_size)
        at = batch_dim(dim or 0, len(size))
        if output_size is not None:
            size[at] = output_size
        elif isinstance(repeats, Tensor):
            size[at] = int(repeats.expand(size[at]).sum())
        else:
            size[at] *= repeats

        def repeat(leaf: Tensor) -> Tensor:
            counts = repeats.to(leaf.device) if isinstance(repeats, Tensor) else repeats
            return leaf.repeat_interleave(
                counts, at, output_size=size[at] if size[at] >= 0 else None
            )

        result = source._rearranged(repeat, size, (at,))
        return self._become(result) if inplace else result._locked_like(self)

    def gather(self, dim: int, index: Tensor, out: Any = None, *, inplace: bool = False) -> Self:
        """Pick rows along a batch dimension, as ``torch.gather`` picks elements.

        Args:
            dim: The batch dimension that ``index`` counts along.
            index: Positions, with one dimension for each batch dimension. Its shape becomes the
                batch size. Dimensions that it lacks at the end are taken whole.
            out: A container to write the result into.
            inplace: Replace the leaves of this container, and return it.

        Raises:
            RuntimeError: If ``index`` does not fit, or ``out`` comes with ``inplace``.

        Examples:
            >>> import torch
            >>> from tensordict import TensorDict
            >>> td = TensorDict(word=[["a", "b"], ["c", "d"]], batch_size=[2, 2])
            >>> td.gather(1, torch.tensor([[1], [0]]))["word"]
            [['b'], ['c']]
        """
        check_tensor(index, "index")
        old = self._batch_size
        at = batch_dim(dim, len(old), "Cannot gather tensordict along a feature dimension")
        if not at < index.ndim <= len(old):
            raise RuntimeError(
                f"Cannot gather along dimension {dim} of the batch size {list(old)} with an index "
                f"of shape {list(index.shape)}."
            )
        if inplace and out is not None:
            raise WriteError("gather takes either out or inplace=True, not both.")
        rows, shape, last = None, tuple(index.shape), index.ndim - 1
        if can_be_read(index) and index.numel() and old[at] >= 0:
            low, high = map(int, index.aminmax())
            if low < 0 or high >= old[at]:
                raise DimensionError(
                    f"index {low if low < 0 else high} is out of bounds for dimension {at} "
                    f"with size {old[at]}"
                )
            covered = old[: index.ndim]
            # Numbering the rows has to cost little beside copying those that are picked.
            if 0 < covered.numel() <= 64 * index.numel() and -1 not in covered:
                numbers = torch.arange(covered.numel(), device="cpu").view(covered)
                rows = numbers.gather(at, index).view(-1)

        def gather(leaf: Tensor) -> Tensor:
            if rows is not None and leaf.is_cpu and leaf.is_contiguous():
                # Whole rows are copied at once, where ``gather`` looks up every element.
                picked = torch.index_select(torch.flatten(leaf, 0, last), 0, rows)
                return torch.unflatten(picked, 0, shape) if last else picked
            picks = with_ndim(index.to(leaf.device), leaf.ndim, index.ndim)
            return leaf.gather(at, picks.expand(*index.shape, *leaf.shape[index.ndim :]))

        result = self._rearranged(gather, (*index.shape, *old[index.ndim :]), range(index.ndim))
        return self._become(result) if inplace else result._into(out)
