"""Lines up the other operands of an element-wise operation with the leaves of a tree."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor

from tensordict_core._errors import blame
from tensordict_core._jagged import has_holes, jagged_parts, on_offsets_of, without_holes
from tensordict_core._node.kernels import Node, is_branch
from tensordict_core._node.protocol import ORDINARY, Stub
from tensordict_core._node.walks import counterparts, walk
from tensordict_core._unbatched import UnbatchedTensor


def match(
    node: Node, other: Any, mine: list[Tensor], found: list[Tensor], in_stack: bool = False
) -> None:
    """Add to ``found`` the tensor of ``other`` that has the key of each leaf of ``node``.

    Where two leaves differ in their number of dimensions, the shorter gets more after its batch
    dimensions, in ``mine`` too: torch would pair a batch dimension with a feature dimension. That
    holds ``in_stack`` without batch dimensions too, where a leaf would lose its say on the dtype.

    Raises:
        KeyError: If only one of the two has a tensor under some key.
    """
    theirs, ndim, paired = counterparts(node, other), len(node._batch_size), 0
    parts, has_rows = node._layout(), in_stack or ndim > 0
    try:
        for key, value in parts.items():
            partner = theirs.get(key)
            if type(value) is Tensor and type(partner) is Tensor:
                if has_rows and value.ndim != partner.ndim:
                    partner = _aligned(mine, len(found), partner, ndim, True)
                found.append(partner)
            elif is_branch(value) and is_branch(partner):
                match(value, partner, mine, found, has_rows)
            elif _is_tensor(value) and isinstance(partner, Tensor):
                found.append(_aligned(mine, len(found), partner, ndim, has_rows))
            elif _holds_tensors(value):
                raise _mismatch(key, "second")
            else:
                continue
            paired += 1
        if paired != len(theirs):
            for key, partner in theirs.items():
                value = parts.get(key)
                if _holds_tensors(partner) and not _holds_tensors(value):
                    raise _mismatch(key, "first")
    except Exception as error:
        blame(error, key, value, partner)
        raise


def spread(node: Node, rows: Tensor, mine: list[Tensor], found: list[Tensor]) -> None:
    """Add ``rows``, whose dimensions are leading batch dimensions, to ``found`` for each leaf."""
    dim, shaped = node._stack_dim, shaper(rows)
    for key, value in node._layout().items():
        if type(value) in ORDINARY:
            found.append(shaped(mine[len(found)].ndim))
        elif isinstance(value, Node):
            if dim is None or dim >= rows.ndim:
                spread(value, rows, mine, found)
            else:
                spread(value, rows.select(dim, key if rows.shape[dim] > 1 else 0), mine, found)
        elif not _is_tensor(value):
            continue
        elif isinstance(leaf := mine[len(found)], UnbatchedTensor):
            error = RuntimeError("An UnbatchedTensor has no rows to pair with a per-row tensor.")
            blame(error, key, value)
            raise error
        else:
            found.append(shaped(leaf.ndim))


def shaper(rows: Tensor) -> Callable[[int], Tensor]:
    """Return a function that gives ``rows`` so many dimensions. It makes each view once."""
    views: dict[int, Tensor] = {}

    def shaped(ndim: int) -> Tensor:
        if ndim not in views:
            views[ndim] = with_ndim(rows, ndim, rows.ndim)
        return views[ndim]

    return shaped


def with_ndim(leaf: Tensor, ndim: int, after: int) -> Tensor:
    """Give ``leaf`` at least ``ndim`` dimensions, by adding some after the first ``after``."""
    if leaf.ndim >= ndim:
        return leaf
    return leaf[(slice(None),) * after + (None,) * (ndim - leaf.ndim)]


def _aligned(
    mine: list[Tensor], position: int, partner: Tensor, ndim: int, has_rows: bool
) -> Tensor:
    leaf = mine[position]
    if isinstance(leaf, UnbatchedTensor) or isinstance(partner, UnbatchedTensor):
        return partner
    if leaf.is_nested and partner.is_nested:
        if has_holes(leaf):
            # Equal shapes mean that they share their lengths.
            is_alike = has_holes(partner) and leaf.shape == partner.shape
            if is_alike and jagged_parts(leaf)[1].equal(jagged_parts(partner)[1]):
                return partner
            leaf = mine[position] = without_holes(leaf)
        return on_offsets_of(leaf, without_holes(partner) if has_holes(partner) else partner)
    if not has_rows:
        return partner
    mine[position] = with_ndim(leaf, partner.ndim, min(ndim, leaf.ndim))
    return with_ndim(partner, leaf.ndim, min(ndim, partner.ndim))


def _is_tensor(value: object) -> bool:
    return isinstance(value, Tensor) or (isinstance(value, Stub) and value.dtype is not None)


def _holds_tensors(value: Any) -> bool:
    if isinstance(value, Node):
        return any(_is_tensor(entry) for _, entry in walk(value))
    return _is_tensor(value)


def _mismatch(key: str, lacking: str) -> KeyError:
    return KeyError(f"keys in tensordicts mismatch: the {lacking} has no tensor to pair at {key!r}")
