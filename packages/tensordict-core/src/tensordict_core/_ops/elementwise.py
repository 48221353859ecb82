"""Runs an element-wise tensor method over all the leaves of a tree, in as few kernels as it can.

There are three ways, and each gives what the next would: one kernel per dtype over consolidated
blocks, one ``foreach`` kernel over the list of leaves, and a call per leaf.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Size, Tensor

from tensordict_core._errors import blame_path, no_arithmetic_error
from tensordict_core._index import whole
from tensordict_core._jagged import has_holes, jagged_rows, without_holes
from tensordict_core._node.kernels import Node
from tensordict_core._node.operands import match, spread
from tensordict_core._node.overlap import (
    any_overlap,
    are_apart,
    are_separate,
    has_addresses,
    independent,
    overlapping,
    window,
    windows,
)
from tensordict_core._node.pairs import NUMBERS, needs_no_graph, pair_plain
from tensordict_core._node.protocol import ORDINARY
from tensordict_core._node.writable import check_broadcasts, check_writable, take_any_write
from tensordict_core._ops.selection import Selection
from tensordict_core._registry import containers
from tensordict_core._stand_ins import accept_writes
from tensordict_core._torch_private import foreach, in_transform, is_compiling
from tensordict_core._unbatched import UnbatchedTensor
from tensordict_core._values import without_rounding

_FULL_PRECISION = ({torch.float32}, {torch.float64})
_LARGEST_FLOAT = torch.finfo(torch.float32).max


class Kernel(NamedTuple):
    """One element-wise operation.

    Attributes:
        one: Does it to a tensor.
        many: Does it to a list of tensors, if torch can.
        fusable: It raises for no values, so it may also run over the padding between leaves.
        takes_tensor_scalar: A number and a tensor of the leaf's dtype give the same result.
        overwrites: It reads nothing and takes any dtype, so leaves may share memory.
    """

    one: Callable[..., Any]
    many: Callable[..., Any] | None = None
    fusable: bool = False
    takes_tensor_scalar: bool = False
    overwrites: bool = False


class Leading:
    """An operand whose dimensions are the first ones of each leaf. It grows no batch."""

    def __init__(self, rows: Tensor) -> None:
        self.rows = rows


def kernel(name: str, fusable: bool = True) -> Kernel:
    """Return the kernel of the tensor method ``name``."""
    is_arithmetic = name.rstrip("_") in ("add", "sub", "mul", "div")
    return Kernel(getattr(Tensor, name), foreach(name), fusable, is_arithmetic, name == "zero_")


def compute(node: Any, op: Kernel, operands: Sequence[Any], options: dict[str, Any]) -> Any:
    """Return a new tree of results. Batch sizes that differ are broadcast."""
    if node._is_objects and operands and not isinstance(operands[0], Leading):
        raise no_arithmetic_error()
    is_per_leaf = not (op.many or op.takes_tensor_scalar)
    if (is_per_leaf or is_compiling()) and all([type(one) in NUMBERS for one in operands]):
        # In a graph, a list kernel would be compiled again for each new value of a number.
        return node._map(lambda leaf: op.one(leaf, *operands, **options))
    paired = _paired(node, operands)
    if paired is not None and _have_same_ndim(*paired):
        return node._refill(iter(_run(node, op, *paired, options, None, True)))
    operands = [_as_operand(node, operand) for operand in operands]
    size = _common_size(node, operands)
    source = node if size == node._batch_size else node._expanded(size, spreads=False)
    source = source._snapshot()
    leaves = source._leaves()
    columns = [_column(source, operand, leaves) for operand in operands]
    lifted = _lift_scalars_of_members(source, leaves, columns)
    results = list(_run(source, op, leaves, columns, options, None))
    for at in lifted:
        results[at] = results[at][0]
    return source._refill(iter(results))


def _lift_scalars_of_members(node: Any, leaves: list[Tensor], columns: list[Any]) -> list[int]:
    """Give a dimension to the leaves that only lack one as they lie in a member of a lazy stack.

    Otherwise an operand without dimensions would decide on their dtype. Returns their positions.
    """
    if not any([isinstance(column, Tensor) for column in columns]):
        return []
    lifted = [at for at, leaf in enumerate(leaves) if type(leaf) in ORDINARY and not leaf.ndim]
    paths = node._named_leaves() if lifted else []
    lifted = [at for at in lifted if any([type(key) is int for key in paths[at][0]])]
    for column in (leaves, *columns):
        for at in lifted if type(column) is list else ():
            column[at] = column[at][None]
    return lifted


def compute_in_place(
    node: Any, op: Kernel, operands: Sequence[Any], options: dict[str, Any]
) -> None:
    """Change the leaves of ``node``. A tensor that stands under several keys changes once."""
    if node._remote:  # No other writer may come between the read and the write.
        node._atomically(lambda: _compute_in_place(node, op, operands, options))
    else:
        _compute_in_place(node, op, operands, options)


def _compute_in_place(
    node: Any, op: Kernel, operands: Sequence[Any], options: dict[str, Any]
) -> None:
    if node._is_objects and operands and not isinstance(operands[0], Leading):
        raise no_arithmetic_error()
    if node._packed is not None and op.fusable and _run_fused(node, op, operands, options):
        return
    paired = _paired(node, operands)
    if paired is not None and _run_plainly(node, op, *paired, options):
        return
    operands = [_as_operand(node, operand) for operand in operands]
    if (size := _common_size(node, operands)) != node._batch_size:
        raise RuntimeError(
            f"An in-place operation cannot grow the batch size {list(node._batch_size)} to "
            f"{list(size)}."
        )
    leaves: list[Tensor] = []
    copies: list[tuple[Any, Any]] = []
    node._collect(leaves, copies)
    for _, snapshot in () if is_compiling() else copies:
        accept_writes(snapshot._leaves())  # They are written back below.
    # torch would run over the whole buffer of such a leaf, with the rows that it does not show.
    with_holes = {at: t for at, t in enumerate(leaves) if type(t) not in ORDINARY and has_holes(t)}
    for at, leaf in with_holes.items():
        check_writable(leaf, False)
        leaves[at] = without_holes(leaf)
    columns = [_column(node, operand, leaves) for operand in operands]
    lists = [[c] * len(leaves) if isinstance(c, Tensor) else c for c in columns]
    if not (
        _suits_foreach(leaves, lists, False) and _run_plainly(node, op, leaves, lists, options)
    ):
        _run_checked(node, op, leaves, columns, options)
    for at, leaf in with_holes.items():
        rows = range(leaf.size(0))
        for old, new in zip(jagged_rows(leaf, rows), jagged_rows(leaves[at], rows)):
            old.copy_(new)
    for remote, snapshot in copies:
        remote._write(whole(remote._batch_size), Selection.filter_non_tensor_data(snapshot), False)


def _run_plainly(
    node: Any, op: Kernel, leaves: list[Tensor], columns: list[Any], options: dict[str, Any]
) -> bool:
    """Change ordinary leaves if quick checks show that all are taken or all refused."""
    lists = [column for column in columns if type(column) is list]
    values = lists[0] if len(lists) == 1 else [value for column in lists for value in column]
    tensors, chosen = leaves + values, None
    try:
        if not needs_no_graph(tensors) or not take_any_write(leaves):
            return False
        for column in lists:
            if not all(map(Tensor.is_same_size, leaves, column)):
                for shape, target in {(v.shape, leaf.shape) for v, leaf in zip(column, leaves)}:
                    if shape and len(shape) != len(target):
                        return False  # torch would line their dimensions up from the right.
                    check_broadcasts(shape, target)
        if not (op.overwrites or are_separate(leaves, values)):
            chosen = _last_of_each(leaves)
            written, read = _picked(leaves, chosen), []
            for column in lists:  # Each element of a leaf is read just before it is written.
                read += [v for v, leaf in zip(_picked(column, chosen), written) if v is not leaf]
            if not are_separate(written) and any_overlap(written):
                return False
            if read and not are_apart(written, read):
                return False
    except RuntimeError:  # There is a sparse or a nested tensor, or one that does not fit.
        return False
    if values and not all([t.is_cpu for t in tensors]) and len({t.device for t in tensors}) > 1:
        return False
    if not (op.overwrites or _accepts_dtypes(op, leaves, columns, options)):
        return False
    _run(node, op, leaves, columns, options, chosen, True, True)
    return True


def _accepts_dtypes(op: Kernel, leaves: list[Tensor], columns: list[Any], options: Any) -> bool:
    """Tell whether no leaf will be refused for its dtypes after the first one has changed."""
    dtypes = [[t.dtype for t in column] for column in (leaves, *columns) if type(column) is list]
    if all([len(set(column)) <= 1 for column in dtypes]):
        return True
    numbers = [one for one in (*columns, *options.values()) if type(one) in NUMBERS]
    is_real = all([type(one) is not complex and abs(one) <= _LARGEST_FLOAT for one in numbers])
    try:
        for kinds, at in list(dict(zip(zip(*dtypes), itertools.count())).items())[1:]:
            # With real numbers in their range, what takes any dtype takes these.
            if not (is_real and set(kinds) in _FULL_PRECISION):
                op.one(*map(_sample, [leaves[at], *_row(columns, at)]), **options)
    except RuntimeError:
        return False
    return True


def _run_checked(
    node: Any, op: Kernel, leaves: list[Tensor], columns: list[Any], options: dict[str, Any]
) -> None:
    """Run an in-place kernel on any leaves: all or none, and on the operands as they are now."""
    chosen = _last_of_each(leaves)
    if not is_compiling():
        _rehearse(node, op, leaves, columns, options)
    if not has_addresses():  # Leaves may share memory unseen, so all are read before any write.
        copies = [leaf.clone() for leaf in leaves]
        _run(node, op, copies, columns, options, chosen)
        for leaf, result in zip(_picked(leaves, chosen), _picked(copies, chosen)):
            leaf.copy_(result)
        return
    columns = [_as_it_is_now(leaves, column) for column in columns]
    if any_overlap(leaves):
        distinct = {window(leaf): leaf for leaf in leaves}
        if any_overlap(list(distinct.values())):
            # As with observations and the next ones, cut from one buffer: no element changes twice.
            results = {mark: leaf.clone() for mark, leaf in distinct.items()}
            _run(node, op, [results[window(leaf)] for leaf in leaves], columns, options, chosen)
            for mark, leaf in distinct.items():
                leaf.copy_(results[mark])
            return
    _run(node, op, leaves, columns, options, chosen)


def _as_it_is_now(leaves: list[Tensor], column: Any) -> Any:
    if type(column) is list:
        return independent(leaves, column)
    return (
        column.clone() if isinstance(column, Tensor) and overlapping(leaves, [column]) else column
    )


def _rehearse(
    node: Any, op: Kernel, leaves: list[Tensor], columns: list[Any], options: dict[str, Any]
) -> None:
    """Raise what the kernel would raise for any leaf. Each kind of leaf is tried on a sample."""
    tried: dict[Any, int] = {}
    at = 0
    try:
        for at, leaf in enumerate(leaves):
            tensors = [value for value in _row(columns, at) if isinstance(value, Tensor)]
            check_writable(leaf, any(value.requires_grad for value in tensors))
            is_dense = all(map(_is_dense, (leaf, *tensors)))
            for value in tensors if is_dense else ():
                check_broadcasts(value.shape, leaf.shape)
            kinds = [(t.dtype, t.device, t.ndim == 0) for t in (leaf, *tensors)] if is_dense else ()
            tried.setdefault(tuple(kinds) or at, at)
        with torch.no_grad():
            for kinds, at in tried.items() if len(tried) > 1 else ():
                row = [leaves[at], *_row(columns, at)]
                if isinstance(kinds, int):
                    op.one(row[0].clone(), *row[1:], **options)
                else:
                    op.one(*map(_sample, row), **options)
    except Exception as error:
        blame_path(error, node._named_leaves()[at][0], leaves[at], *_row(columns, at))
        raise


def _is_dense(leaf: Tensor) -> bool:
    is_wrapper = type(leaf) not in ORDINARY and hasattr(leaf, "__tensor_flatten__")
    return leaf.layout is torch.strided and not (leaf.is_nested or is_wrapper)


def _sample(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    return torch.ones([1] if value.ndim else [], dtype=value.dtype, device=value.device)


def _paired(node: Any, operands: Sequence[Any]) -> tuple[list[Tensor], list[Any]] | None:
    """Return the leaves and the operands in few steps, if those are numbers and plain twins."""
    mine: list[Tensor] | None = None
    columns = list(operands)
    for at, other in enumerate(operands):
        if type(other) not in NUMBERS:
            if not isinstance(other, Node) or other._batch_size != node._batch_size:
                return None
            mine, columns[at] = [], []
            if not pair_plain(other, node, columns[at], mine, [], True):
                return None
    if mine is not None:
        return mine, columns
    if node._remote or is_compiling():
        return None
    mine = []
    copies: list[tuple[Any, Any]] = []
    node._collect(mine, copies)
    return None if copies or not ORDINARY.issuperset(map(type, mine)) else (mine, columns)


def _have_same_ndim(leaves: list[Tensor], columns: list[Any]) -> bool:
    """Tell whether torch would pair no batch dimension with a feature dimension."""
    for column in columns:
        if type(column) is list and [t.ndim for t in leaves] != [t.ndim for t in column]:
            return False
    return True


def _as_operand(node: Any, operand: Any) -> Any:
    if isinstance(operand, (Node, Tensor, *NUMBERS)):
        return operand
    if isinstance(operand, Mapping):
        return containers.dense(operand, node._batch_size)
    if isinstance(operand, np.generic):
        return operand.item()
    if isinstance(operand, (list, tuple)):
        return torch.as_tensor(without_rounding(operand, node.dtype))
    return torch.as_tensor(operand) if isinstance(operand, np.ndarray) else operand


def _is_per_row(operand: Any) -> bool:
    return (
        isinstance(operand, Tensor)
        and operand.ndim > 0
        and not isinstance(operand, UnbatchedTensor)
    )


def _common_size(node: Any, operands: Sequence[Any]) -> Size:
    size: Size = node._batch_size
    for operand in operands:
        if isinstance(operand, Node):
            theirs = operand._batch_size
            if (
                theirs == size
                or not theirs
                or (not size and node._has_rows_like(operand, len(theirs)))
            ):
                continue
        elif _is_per_row(operand):
            theirs = operand.shape
        else:
            continue
        pairs = zip(reversed(size), reversed(theirs), strict=False)
        if any(mine != other and 1 not in (mine, other) for mine, other in pairs):
            raise RuntimeError(
                f"The operand's {list(theirs)} does not broadcast with the batch size {list(size)}."
            )
        size = size if -1 in size else Size(torch.broadcast_shapes(size, theirs))
    return size


def _column(node: Any, operand: Any, leaves: list[Tensor]) -> Any:
    """Return a list with the operand for each leaf, or the operand itself if all share it."""
    found: list[Tensor] = []
    size = node._batch_size
    if isinstance(operand, Node):
        other: Any = operand
        if size and other._batch_size != size:
            other = other._filling(size, node)
        before = leaves.copy()
        match(node, other, leaves, found)
        if size and not operand._batch_size:
            _drop_added_ones(before, leaves, found)
    elif _is_per_row(operand):
        spread(node, operand[(None,) * (len(size) - operand.ndim)], leaves, found)
    elif isinstance(operand, Leading) and operand.rows.ndim:
        spread(node, operand.rows, leaves, found)
    else:
        return operand.rows if isinstance(operand, Leading) else operand
    return found


def _drop_added_ones(before: list[Tensor], leaves: list[Tensor], found: list[Tensor]) -> None:
    """Restore the shape of each leaf that gained only dimensions of size 1 from its partner."""
    for at, (old, leaf, partner) in enumerate(zip(before, leaves, found, strict=True)):
        if leaf.ndim > old.ndim and all([n in (1, m) for n, m in zip(partner.shape, leaf.shape)]):
            leaves[at], found[at] = old, partner.expand(leaf.shape).reshape(old.shape)


def _last_of_each(leaves: list[Tensor]) -> list[int] | None:
    """Return the positions to run, if a leaf comes again. Its last operands count."""
    marks: list[Any] = leaves
    if has_addresses():
        marks = windows(leaves)
    elif not is_compiling():
        marks = list(map(id, leaves))
    last = dict(zip(marks, range(len(marks))))
    return None if len(last) == len(leaves) else list(last.values())


def _picked(column: Any, chosen: list[int] | None) -> Any:
    return column if chosen is None or type(column) is not list else [column[at] for at in chosen]


def _run(
    node: Any,
    op: Kernel,
    leaves: list[Tensor],
    columns: list[Any],
    options: dict[str, Any],
    chosen: list[int] | None,
    ordinary: bool = False,
    needs_no_check: bool = False,
) -> Any:
    if op.many and leaves and (needs_no_check or _suits_foreach(leaves, columns, ordinary)):
        lists = [leaves, *_with_tensor_scalar(op, leaves, columns)]
        try:
            return op.many(*[_picked(one, chosen) for one in lists] if chosen else lists, **options)
        except TypeError:
            pass  # No such overload: nothing has run.
        except RuntimeError as error:
            # torch has no list kernel for these, and says so before it runs anything.
            if not any(leaf.is_nested or leaf.layout is not torch.strided for leaf in leaves):
                _blame_by_trial(error, node, op, leaves, columns, options)
                raise
    if (
        ordinary
        and op.takes_tensor_scalar
        and not (is_compiling() or any([t.is_nested for t in leaves]))
    ):
        columns = _with_tensor_scalar(op, leaves, columns, may_mix=True)
    order = range(len(leaves)) if chosen is None else chosen
    lists = [leaves, *[c if type(c) is list else [c] * len(leaves) for c in columns]]
    rows = zip(*lists) if chosen is None else [[items[at] for items in lists] for at in chosen]
    results, one = [], partial(op.one, **options) if options else op.one
    try:
        for row in rows:
            results.append(one(*row))
    except Exception as error:
        blame_path(error, node._named_leaves()[order[len(results)]][0], *row)
        raise
    return results


def _with_tensor_scalar(
    op: Kernel, leaves: list[Tensor], columns: list[Any], may_mix: bool = False
) -> list[Any]:
    """Make a tensor of a number once. torch would do so, and cast it, for each leaf on the CPU.

    With ``may_mix``, the leaves that cannot take such a tensor keep the number.
    """
    if not op.takes_tensor_scalar or type(number := columns[0]) not in (int, float):
        return columns
    dtypes = [leaf.dtype for leaf in leaves]
    kinds = set(dtypes)
    if not (dtypes and leaves[0].is_cpu and abs(number) < 2**63):
        return columns
    if not (may_mix or kinds in _FULL_PRECISION):
        return columns
    exact = [kind for kind in kinds if {kind} in _FULL_PRECISION]
    scalars = {kind: torch.scalar_tensor(number, dtype=kind, device="cpu") for kind in exact}
    return [list(map(scalars.get, dtypes, itertools.repeat(number)))]


def _row(columns: list[Any], at: int) -> list[Any]:
    return [column[at] if type(column) is list else column for column in columns]


def _suits_foreach(leaves: list[Tensor], columns: list[Any], ordinary: bool) -> bool:
    """Tell whether a list kernel may run. ``ordinary`` vouches for the classes of the tensors."""
    if is_compiling():
        return False
    for column in (leaves, *columns):
        if type(column) is not list:
            if type(column) not in NUMBERS:
                return False
        elif not ((ordinary or ORDINARY.issuperset(map(type, column))) and needs_no_graph(column)):
            return False
    return True


def _blame_by_trial(
    error: Exception,
    node: Any,
    op: Kernel,
    leaves: list[Tensor],
    columns: list[Any],
    options: dict[str, Any],
) -> None:
    """Find the leaf that a list kernel failed on, by trying each on a copy."""
    for at, (path, _) in enumerate(node._named_leaves()):
        leaf, row = leaves[at], _row(columns, at)
        try:
            op.one(leaf.clone(), *row, **options)
        except RuntimeError:
            blame_path(error, path, leaf, *row)
            return


def _run_fused(node: Any, op: Kernel, operands: Sequence[Any], options: dict[str, Any]) -> bool:
    if is_compiling() or in_transform():
        return False
    blocks, scalars = [], []
    for operand in operands:
        if isinstance(operand, Node) and operand._packed is not None:
            blocks.append(operand._packed)
        elif type(operand) is Tensor and not operand.ndim and needs_no_graph([operand]):
            scalars.append(operand)
        elif type(operand) not in NUMBERS:
            return False
    runs = node._packed.runs(blocks)
    # With another dtype, a leaf that has no dimensions would be promoted and its run would not.
    if runs is None or any([one.dtype != run.dtype for one in scalars for run in runs[0]]):
        return False
    # In half precision, torch scales by alpha differently in the last elements of a tensor.
    if "alpha" in options and any(run.itemsize == 2 for run in runs[0]):
        return False
    theirs = iter(runs[1:])
    columns = [next(theirs) if isinstance(operand, Node) else operand for operand in operands]
    if scalars:  # One may lie in the block.
        columns = [one.clone() if type(one) is Tensor else one for one in columns]
    if len(runs[0]) > 1 and not _accepts_dtypes(op, runs[0], columns, options):
        return False
    for at, run in enumerate(runs[0]):
        try:
            op.one(run, *_row(columns, at), **options)
        except RuntimeError:
            if at:
                raise
            return False  # Nothing has changed, and the general way names the leaf.
    return True
