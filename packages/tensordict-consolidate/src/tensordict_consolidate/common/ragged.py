"""Entries whose rows may differ in shape, and the checks of the parts that every format stores."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, Final, TypeAlias

import numpy as np
import torch
from torch import Size, Tensor

from tensordict_consolidate.common.checks import malformed, read_shape
from tensordict_consolidate.common.errors import KeyPath, MetadataError, brief, show_key
from tensordict_consolidate.common.streaming import release_pages
from tensordict_core.backend import Kind, Level, split

JAGGED_PARTS: Final = ("values", "offsets", "lengths")
_ROWS_AT_ONCE = 1 << 18

# The dtype and the shape of a dense tensor.
Form: TypeAlias = tuple[torch.dtype, Size]


def common_shape(shapes: Iterable[Sequence[int]]) -> list[int]:
    """Return the sizes that shapes agree on, and -1 for the others."""
    return [sizes[0] if len(set(sizes)) == 1 else -1 for sizes in zip(*shapes, strict=False)]


def stack_level(
    sizes: Sequence[Sequence[int]], dim: Any, name: Any, source: object, path: KeyPath, empty: Size
) -> Level:
    """Check a lazy stack, given the batch size of each member, or ``empty`` if it has none."""
    if len(set(map(len, sizes))) > 1:
        raise malformed(source, path, "its members differ in their number of batch dimensions")
    inner = common_shape(sizes) if sizes else empty
    if type(dim) is not int or not 0 <= dim <= len(inner) or not isinstance(name, str | None):
        raise malformed(source, path, f"bad stack dimension {brief(dim)} or name {brief(name)}")
    size = Size((*inner[:dim], len(sizes), *inner[dim:]))
    names = tuple(name if at == dim else None for at in range(len(size)))
    return Level(Kind.LAZY, size, None if name is None else names, dim=dim)


def nested_rows(shapes: Iterable[Any], flat: Size, source: object, path: KeyPath) -> list[Size]:
    """Check the stored shapes of the rows of a nested tensor against the shape of its values."""
    rows = [read_shape(list(s) if type(s) is tuple else s, source, path) for s in shapes]
    if len(set(map(len, rows))) > 1 or flat != (sum(map(Size.numel, rows)),):
        raise malformed(source, path, "the shapes of its rows do not add up to its data")
    return rows


def jagged_shape(parts: Sequence[Form], dim: object, source: object, path: KeyPath) -> list[int]:
    """Check stored values, offsets and perhaps lengths, and return the shape that they make."""
    (_, values), offsets, *lengths = parts
    if type(dim) is not int or not 1 <= dim <= len(values):
        raise malformed(source, path, f"{brief(dim)} is not a ragged dimension of its values")
    rows = offsets[1].numel() - 1
    if rows < 0 or any(
        dtype not in (torch.int32, torch.int64) or shape != (count,)
        for (dtype, shape), count in [(offsets, rows + 1), *[(part, rows) for part in lengths]]
    ):
        raise malformed(source, path, "its offsets or lengths are not one integer for each row")
    return [rows, *values[: dim - 1], -1, *values[dim:]]


def check_jagged_rows(total: int, bounds: Sequence[Any], source: object, path: KeyPath) -> None:
    """Refuse offsets, and perhaps lengths, that leave ``total`` values: torch trusts them.

    They are tensors or arrays, and are read in bounded memory.
    """
    for first in range(0, max(len(bounds[0]) - 1, 1), _ROWS_AT_ONCE):
        offsets, *lengths = [_int64(part[first : first + _ROWS_AT_ONCE + 1]) for part in bounds]
        sizes = lengths[0][:_ROWS_AT_ONCE] if lengths else offsets[1:] - offsets[:-1]
        starts = offsets[:-1] if lengths else offsets
        inside = ((starts >= 0) & (starts <= total)).all()
        if not inside or ((sizes < 0) | (sizes > total - offsets[:-1])).any():
            raise MetadataError(
                source, f"the rows of the jagged tensor {show_key(path)} lie outside its values"
            )
        release_pages(bounds[0])


def _int64(part: Any) -> Any:
    return part.long() if isinstance(part, Tensor) else part.astype(np.int64, copy=False)


def jagged_values(leaf: Tensor) -> tuple[Tensor, Tensor]:
    """Return the rows of a jagged tensor end to end, without its holes, and the length of each."""
    level, parts = split(leaf)
    values, offsets, dim = parts["values"], parts["offsets"], level.dim - 1
    if "lengths" in parts:
        return torch.cat([values.narrow(dim, 0, 0), *leaf.unbind(0)], dim), parts["lengths"]
    start, stop = int(offsets[0]), int(offsets[-1])
    return values.narrow(dim, start, stop - start), offsets.diff()
