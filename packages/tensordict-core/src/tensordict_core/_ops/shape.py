"""Operations that give views under another batch size. Feature dimensions stay as they are.

Each one states a ``Move`` and its reverse. In a ``with`` statement, what the block stores in the
result goes back to the source through that reverse.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, Self, cast

import torch
from torch import Size, Tensor

from tensordict_core._arguments import SizeLike, as_dims, as_size
from tensordict_core._move import DimensionError, Move, batch_dim
from tensordict_core._node.kernels import Node
from tensordict_core._node.operands import with_ndim
from tensordict_core._node.sharing import sharing_all_or_nothing, view_of_objects
from tensordict_core._node.tree import is_dense_tensor
from tensordict_core._node.walks import map_leaves
from tensordict_core._ops.indexing import Indexing
from tensordict_core._ops.write_back import WriteBack


class Shape(Indexing, WriteBack):
    """Views of the batch."""

    def _viewed(self, move: Move, reverse: Callable[[Any], Any] | None) -> Self:
        result = self._rebatch(move)._locked_like(self)
        return result if reverse is None else result._writing_back(self, reverse)

    def _merged(self, move: Move) -> Self:
        """Act as ``_rebatch``, for a move that has to copy some leaves and not others."""
        result = self._rebatch(move)
        if move.met_objects and move.ndim > 1:
            result = sharing_all_or_nothing(self, result)
        return result._locked_like(self)

    def _reshaped(self, size: Size, copy_if_needed: bool = True) -> Self:
        ndim, lengths = len(self._batch_size), tuple(size)
        method = Tensor.reshape if copy_if_needed else Tensor.view

        def reshape(leaf: Tensor) -> Tensor:
            shape = lengths + tuple(leaf.shape)[ndim:]
            # torch reads sizes sooner one by one than as a tuple.
            return method(leaf, *shape) if shape else method(leaf, shape)

        move = Move(reshape, ndim, size, [None] * len(size))
        if ndim == 1 and len(lengths) > 0:
            # Splitting one dimension never copies, and needs no look at the shape of the leaf.
            move.quick = lambda leaf: torch.unflatten(leaf, 0, lengths)
        elif ndim and len(lengths) == 1 and copy_if_needed:
            move.quick = lambda leaf: leaf.flatten(0, ndim - 1)
        return self._merged(move) if copy_if_needed else self._viewed(move, None)

    def reshape(
        self,
        *args: SizeLike,
        shape: SizeLike | None = None,
        size: SizeLike | None = None,
        inplace: bool = False,
    ) -> Self:
        """Return the same rows under another batch size: as views if possible, else as copies.

        Args:
            *args: The new batch size, as integers or one sequence. One size may be -1.
            shape: The same, by keyword.
            size: Another name for ``shape``.
            inplace: Replace the leaves of this container, and return it.

        Raises:
            RuntimeError: If the number of rows would change.

        Examples:
            >>> import torch
            >>> from tensordict import TensorDict
            >>> TensorDict(x=torch.zeros(6, 5), batch_size=[6]).reshape(2, -1)["x"].shape
            torch.Size([2, 3, 5])
        """
        shape = size if shape is None else shape
        result = self._reshape(as_dims(args if shape is None else (shape,)))
        return self._become(result) if inplace and result is not self else result

    def _reshape(self, lengths: list[int]) -> Self:
        size = _resolved(lengths, self._batch_size)
        return self._on_exit(None) if size == self._batch_size else self._reshaped(size)

    def view(
        self,
        *shape: SizeLike | torch.dtype,
        size: SizeLike | None = None,
        batch_size: SizeLike | None = None,
    ) -> Self:
        """Act as ``reshape`` but never copy, or view every leaf as another dtype.

        Args:
            *shape: The new batch size, or a dtype.
            size: The new batch size, by keyword.
            batch_size: With a dtype, the batch size of the result.

        Raises:
            RuntimeError: If the number of rows would change, or a leaf's strides forbid it.
        """
        if len(shape) == 1 and isinstance(dtype := shape[0], torch.dtype):
            result = self._map(lambda leaf: leaf.view(dtype), objects=view_of_objects)
            wanted = self._batch_size if batch_size is None else as_size(batch_size)
            if self._stack_dim is None or batch_size is not None:
                result._check_batch_size(wanted)
                result._spread_batch_size(wanted)
            return result._locked_like(self)
        if batch_size is not None:
            raise TypeError("view() takes batch_size only together with a dtype.")
        old = self._batch_size
        new = _resolved(as_dims(shape if size is None else (size,)), old)
        if new == old:
            return self._on_exit(None)
        return self._reshaped(new, False)._writing_back(self, lambda td: td._reshaped(old))

    def flatten(
        self, start_dim: int | None = None, end_dim: int | None = None, *, inplace: bool = False
    ) -> Self:
        """Merge the batch dimensions from ``start_dim`` to ``end_dim``; by default, all.

        With ``inplace``, replace the leaves of this container and return it.

        Raises:
            IndexError: If a dimension is not a batch dimension, or the end precedes the start.
        """
        old, ndim = self._batch_size, len(self._batch_size)
        if not ndim:
            return self._become(self.unsqueeze(0)) if inplace else self.unsqueeze(0)
        start = batch_dim(start_dim or 0, ndim)
        end = batch_dim(-1 if end_dim is None else end_dim, ndim)
        batch_dim(start, end + 1, "The end dimension must be greater or equal to the start dim")
        # Not in place, the result is a new tree even then: callers add keys to it.
        if start == end and inplace:
            return self._on_exit(None)
        merged = old[start : end + 1]
        move = Move(
            lambda leaf: leaf.flatten(start, end),
            ndim,
            Size((*old[:start], math.prod(merged), *old[end + 1 :])),
            [*range(start), start if start == end else None, *range(end + 1, ndim)],
        )
        if inplace:
            return self._become(self._rebatch(move))
        return self._merged(move)._writing_back(self, lambda td: td.unflatten(start, merged))

    def unflatten(
        self, dim: int, unflattened_size: Sequence[int], *, inplace: bool = False
    ) -> Self:
        """Split the batch dimension ``dim`` into ``unflattened_size``, of which one may be -1.

        With ``inplace``, replace the leaves of this container and return it.

        Raises:
            IndexError: If ``dim`` is not a batch dimension.
            RuntimeError: If the sizes do not multiply to its length.
        """
        old, ndim = self._batch_size, len(self._batch_size)
        at = batch_dim(dim, ndim)
        sizes = _resolved(list(unflattened_size), old[at : at + 1])
        move = Move(
            lambda leaf: _unflatten(leaf, at, sizes),
            ndim,
            Size((*old[:at], *sizes, *old[at + 1 :])),
            [*range(at), *[None] * (len(sizes) - 1), *range(at, ndim)],
            (at,),
        )
        if inplace:
            return self._become(self._rebatch(move))
        return self._viewed(move, lambda td: td.flatten(at, at + len(sizes) - 1))

    def unsqueeze(self, dim: int) -> Self:
        """Add a batch dimension of size one at ``dim``. Past the batch, raise ``IndexError``."""
        old, ndim = self._batch_size, len(self._batch_size)
        at = batch_dim(dim, ndim + 1, "unsqueezing is allowed for dims up to the batch's end")
        move = Move(
            lambda leaf: leaf.unsqueeze(at),
            ndim,
            Size((*old[:at], 1, *old[at:])),
            [*range(at), None, *range(at, ndim)],
            spreads=True,
        )
        if not at:
            move.quick = lambda leaf: leaf[None]  # It parses no argument.
        return self._viewed(move, lambda td: td.squeeze(at))

    def squeeze(self, dim: int | Sequence[int] | None = None) -> Self:
        """Remove the batch dimensions of size one: all, or those among ``dim``.

        Raises:
            IndexError: If ``dim`` is not a batch dimension.
        """
        old, ndim = self._batch_size, len(self._batch_size)
        chosen = range(ndim) if dim is None else [batch_dim(d, ndim) for d in as_size(dim)]
        gone = [d for d in chosen if old[d] == 1]
        if not gone:
            return self._on_exit(None)
        kept = [d for d in range(ndim) if d not in gone]
        move = Move(lambda leaf: leaf.squeeze(gone), ndim, Size([old[d] for d in kept]), kept)
        return self._viewed(move, lambda td: td._reshaped(old))

    def permute(self, *args: SizeLike, dims: SizeLike | None = None) -> Self:
        """Reorder the batch dimensions. The order comes as integers, one sequence or ``dims``.

        Raises:
            ValueError: If it is not a permutation of the first batch dimensions.
        """
        ndim = len(self._batch_size)
        rule = "a permutation order incompatible with the tensordict shape"
        order = [batch_dim(d, ndim, rule) for d in as_dims(args if dims is None else (dims,))]
        if sorted(order) != list(range(len(order))):
            raise ValueError(f"Cannot compute the permutation {order} of {ndim} batch dimensions.")
        return self._permuted([*order, *range(len(order), ndim)])

    def _permuted(self, order: list[int]) -> Self:
        old, ndim = self._batch_size, len(order)
        moved = [dim for at, dim in enumerate(order) if dim != at]
        if not moved:
            return self._on_exit(None)
        first, second = moved[0], moved[1]

        def permute(leaf: Tensor) -> Tensor:
            return leaf.permute(*order, *range(ndim, leaf.ndim))

        fn = permute if len(moved) > 2 else lambda leaf: leaf.transpose(first, second)
        move = Move(fn, ndim, Size([old[d] for d in order]), order)
        return self._viewed(move, lambda td: td.permute([order.index(d) for d in range(ndim)]))

    def transpose(self, dim0: int, dim1: int) -> Self:
        """Swap two batch dimensions. For any other dimension, raise ``IndexError``.

        Args:
            dim0: One of the two dimensions.
            dim1: The other. Negative values count from the last batch dimension.
        """
        order = list(range(len(self._batch_size)))
        rule = "dim0 and dim1 must be within the range of the number of dimensions"
        first, second = batch_dim(dim0, len(order), rule), batch_dim(dim1, len(order), rule)
        order[first], order[second] = second, first
        return self._permuted(order)

    def swapaxes(self, axis0: int, axis1: int) -> Self:
        """Act as ``transpose``."""
        return self.transpose(axis0, axis1)

    swapdims = swapaxes

    def movedim(self, source: SizeLike, destination: SizeLike) -> Self:
        """Move the batch dimensions ``source`` to ``destination``. The others keep their order.

        Raises:
            ValueError: If the two differ in length, or name a dimension twice.
        """
        ndim = len(self._batch_size)
        old = [batch_dim(d, ndim) for d in as_size(source)]
        new = [batch_dim(d, ndim) for d in as_size(destination)]
        if not len(old) == len(new) == len(set(old)) == len(set(new)):
            fault = f"repeated dim in {'source' if len(set(old)) < len(old) else 'destination'}"
            if len(old) != len(new):
                fault = "source and destination must have the same number of elements"
            raise DimensionError(f"movedim: {fault}, got {old} and {new}.")
        order = [d for d in range(ndim) if d not in old]
        for place, dim in sorted(zip(new, old, strict=True)):
            order.insert(place, dim)
        return self.permute(order)

    moveaxis = movedim

    def expand(self, *args: SizeLike, shape: SizeLike | None = None) -> Self:
        """Return views that repeat the rows along new leading dimensions and those of size one.

        Args:
            *args: The new batch size, as integers or one sequence. A size of -1 stays as it is.
            shape: The same, by keyword.

        Raises:
            RuntimeError: If the batch size does not broadcast to it.
        """
        old, size = self._batch_size, as_dims(args if shape is None else (shape,))
        extra = len(size) - len(old)
        if extra < 0:
            raise RuntimeError(
                f"the number of sizes provided ({len(size)}) must be greater or equal to the "
                f"number of dimensions of the batch size {list(old)}."
            )
        size[extra:] = [o if n == -1 else n for o, n in zip(old, size[extra:], strict=True)]
        pairs = zip(old, size[extra:], strict=True)
        if any(n < 0 for n in size[:extra]) or any(o not in (1, n) for o, n in pairs):
            raise RuntimeError(f"Incompatible expanded shape {size} for the batch {list(old)}.")
        return self._expanded(Size(size))._locked_like(self)

    def expand_as(self, other: Tensor | Node) -> Self:
        """Act as ``expand``, to the shape of a tensor or the batch size of a tensordict.

        Args:
            other: A tensor, or a tensordict. Each tensor here that has a counterpart there is
                expanded to the whole shape of that one.
        """
        if not isinstance(other, Node):
            return self.expand(other.shape)
        result = self.expand(other._batch_size)
        return cast(Self, map_leaves(_with_features_of, result, other)._locked_like(self))

    def broadcast_to(self, shape: SizeLike) -> Self:
        """Act as ``expand``."""
        return self.expand(shape)

    def atleast_1d(self) -> Self:
        """Add leading dimensions of size one until there is a batch dimension."""
        return self._at_least(1)

    def atleast_2d(self) -> Self:
        """Add leading dimensions of size one until there are two batch dimensions."""
        return self._at_least(2)

    def atleast_3d(self) -> Self:
        """Add leading dimensions of size one until there are three batch dimensions."""
        return self._at_least(3)

    def _at_least(self, ndim: int) -> Self:
        old = self._batch_size
        if len(old) >= ndim:
            return self._on_exit(None)
        result = self.expand(*[1] * (ndim - len(old)), *old)
        return result._writing_back(self, lambda td: td._reshaped(old))

    def narrow(self, dim: int, start: int, length: int) -> Self:
        """Return views of ``length`` rows from ``start`` on, along the batch dimension ``dim``.

        Raises:
            IndexError: If ``dim`` is not a batch dimension.
            RuntimeError: If the rows are out of range.
        """
        dim = batch_dim(dim, len(self._batch_size))
        total = self._batch_size[dim]
        first = start + total if start < 0 else start
        if first < 0 or length < 0 or first + length > total:
            raise RuntimeError(
                f"start ({start}) + length ({length}) exceeds dimension size ({total})."
            )
        return self._along(dim, slice(first, first + length))


def _unflatten(leaf: Tensor, dim: int, sizes: Size) -> Tensor:
    # The method is written in Python, and only a subclass needs it.
    return torch.unflatten(leaf, dim, sizes) if type(leaf) is Tensor else leaf.unflatten(dim, sizes)


def _with_features_of(level: Node, leaf: Any, model: Any) -> Any:
    if not (is_dense_tensor(leaf) and is_dense_tensor(model)) or leaf.shape == model.shape:
        return leaf
    return with_ndim(leaf, model.ndim, len(level._batch_size)).expand_as(model)


def _resolved(size: list[int], old: Sequence[int]) -> Size:
    """Return ``size`` with its -1 worked out, if it holds as many rows as ``old``."""
    count, given = math.prod(old), size
    if -1 in size:
        size, at = list(size), size.index(-1)
        known = math.prod(size[:at]) * math.prod(size[at + 1 :])
        if known > 0:
            size[at] = count // known
    if math.prod(size) != count or (size and min(size) < 0):
        raise RuntimeError(f"invalid shape {given} for a batch of {count} elements, {list(old)}")
    return Size(size)
