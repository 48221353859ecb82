"""A change of the batch dimensions, described once and then applied to every entry."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

from torch import Size, Tensor

Names: TypeAlias = tuple[str | None, ...]


class Move:
    """How the first ``ndim`` dimensions of each leaf become the dimensions ``size``.

    Attributes:
        fn: Does it to one tensor, and leaves the later dimensions alone.
        quick: Does the same, perhaps sooner, or raises for a tensor that it cannot take.
        dims: For each new dimension, the old one whose name it takes, or ``None``.
        changed: Old dimensions that keep their name although their rows change. Every other
            dimension in ``dims`` is carried over intact, and ``fn`` must accept any size there:
            that is what lets a lazy stack stay lazy.
        spreads: An object that all rows share becomes one object per row.
        mixes: ``fn`` computes from several rows, where the others only rearrange them. Per-row
            objects have no such result, and are left out.
        met_objects: Set once it has been applied to a non-tensor entry.
    """

    __slots__ = (
        "changed",
        "dims",
        "fn",
        "met_objects",
        "mixes",
        "ndim",
        "quick",
        "size",
        "spreads",
    )

    def __init__(
        self,
        fn: Callable[[Tensor], Tensor],
        ndim: int,
        size: Size,
        dims: Sequence[int | None],
        changed: Sequence[int] = (),
        *,
        spreads: bool = False,
        mixes: bool = False,
    ) -> None:
        self.fn = self.quick = fn
        self.ndim = ndim
        self.size = size
        self.dims = dims
        self.changed = changed
        self.spreads = spreads
        self.mixes = mixes
        self.met_objects = False

    def size_of(self, shape: Size) -> Size:
        """Return what becomes of a shape that starts with the old batch size."""
        if len(shape) == self.ndim:
            return self.size
        return Size(tuple(self.size) + tuple(shape)[self.ndim :])

    def names_of(self, names: Names | None) -> Names | None:
        """Return what becomes of the names of a container's dimensions."""
        if names is None:
            return None
        moved = [None if dim is None else names[dim] for dim in self.dims]
        return names_or_none((*moved, *names[self.ndim :]))

    def keeps(self, dim: int) -> bool:
        """Tell whether an old dimension is carried over intact."""
        return dim >= self.ndim or (dim in self.dims and dim not in self.changed)

    def place_of(self, dim: int) -> int:
        """Return the new position of a dimension that is kept."""
        if dim >= self.ndim:
            return dim - self.ndim + len(self.size)
        return list(self.dims).index(dim)


def names_or_none(names: Sequence[str | None]) -> Names | None:
    """Return names in their stored form, in which unnamed dimensions cost nothing."""
    return None if names.count(None) == len(names) else tuple(names)


def batch_dim(dim: int, ndim: int, rule: str = "feature dimensions belong to the leaves") -> int:
    """Return the non-negative form of one of ``ndim`` dimensions.

    Raises:
        IndexError: If there is no such dimension. The message ends with ``rule``.
    """
    if not -ndim <= dim < ndim:
        raise DimensionError(
            f"Dimension out of range (expected to be in range of [{-ndim}, {ndim - 1}], but got "
            f"{dim}). Incompatible dim {dim} for tensordict: {rule}."
        )
    return dim + ndim if dim < 0 else dim


class DimensionError(IndexError, RuntimeError, ValueError):
    """No such batch dimension. Callers catch any of the three base classes, by operation."""
