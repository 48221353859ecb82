"""Jagged and strided nested tensors, as the dense parts that every format stores."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TypeAlias

import torch
from torch import Size, Tensor

from tensordict_consolidate.common.checks import malformed
from tensordict_consolidate.common.errors import KeyPath, MetadataError, brief, show_key

_ROWS_AT_ONCE = 1 << 18

# The dtype and the shape of a dense tensor.
Form: TypeAlias = tuple[torch.dtype, Size]


def common_shape(shapes: Iterable[Sequence[int]]) -> list[int]:
    """Return the sizes that shapes agree on, and -1 for the others."""
    return [sizes[0] if len(set(sizes)) == 1 else -1 for sizes in zip(*shapes, strict=False)]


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


def check_jagged_rows(total: int, bounds: Sequence[Tensor], source: object, path: KeyPath) -> None:
    """Refuse offsets, and perhaps lengths, that leave ``total`` values: torch trusts them."""
    for first in range(0, max(len(bounds[0]) - 1, 1), _ROWS_AT_ONCE):
        offsets, *lengths = [part[first : first + _ROWS_AT_ONCE + 1].long() for part in bounds]
        sizes = lengths[0][:_ROWS_AT_ONCE] if lengths else offsets.diff()
        starts = offsets[:-1] if lengths else offsets
        inside = ((starts >= 0) & (starts <= total)).all()
        if not (inside and ((sizes >= 0) & (sizes <= total - offsets[:-1])).all()):
            raise MetadataError(
                source, f"the rows of the jagged tensor {show_key(path)} lie outside its values"
            )
