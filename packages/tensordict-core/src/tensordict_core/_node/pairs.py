"""Writes between trees of ordinary tensors in one list kernel, after checking all leaves at once.

Each function here reports failure before anything has changed. The caller then plans the write
entry by entry, which handles every container and names what is wrong.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.compiler import is_dynamo_compiling

from tensordict_core._index import EVERYTHING, Index, check_bounds
from tensordict_core._node.overlap import are_apart, are_separate, file_of
from tensordict_core._node.protocol import ORDINARY
from tensordict_core._node.writable import any_replaced, take_any_write
from tensordict_core._stand_ins import any_stand_in, stand_ins
from tensordict_core._torch_private import (
    any_requires_grad,
    foreach,
    in_transform,
    is_compiling,
    row_count,
)

NUMBERS = (bool, int, float, complex)
_copy_each: Any = foreach("copy_")
_INDEX_DTYPES = (torch.long, torch.bool)
_clone_each = foreach("clone")
# Not a subclass's own, which only dress the view up, or repeat the checks made here.
_view, _copy, _fill, _put = Tensor.__getitem__, Tensor.copy_, Tensor.fill_, Tensor.index_put_
_same_size, _is_grad_enabled = Tensor.is_same_size, torch.is_grad_enabled


def pair_plain(
    node: Any,
    other: Any,
    mine: list[Tensor],
    theirs: list[Tensor],
    objects: list[tuple[Any, Any]],
    exact: bool = False,
    by_member: bool = True,
) -> bool:
    """Add each tensor of ``other`` to ``theirs``, and the one that ``node`` has there to ``mine``.

    Args:
        node: A tree in memory.
        other: Another, with no key that ``node`` lacks.
        mine: Takes the tensors of the one.
        theirs: Takes those of the other.
        objects: Takes the pairs of non-tensor entries.
        exact: The keys must be the same on both sides.
        by_member: Two lazy stacks along one dimension pair their members.
    """
    targets, values, size = node._data, other._data, node._batch_size
    if targets is None or values is None:
        dim = node._stack_dim
        if not by_member or dim is None or (dim, size) != (other._stack_dim, other._batch_size):
            return False
        pairs = zip(node._members(), other._members())
        return all(pair_plain(a, b, mine, theirs, objects, exact) for a, b in pairs)
    if exact and len(targets) != len(values):
        return False
    try:
        for key, value in values.items():
            target = targets[key]
            if type(value) in ORDINARY and type(target) in ORDINARY:
                mine.append(target)
                theirs.append(value)
            elif target._batch_size != size and target._batch_size[: len(size)] != size:
                return False  # It was resized on its own.
            elif target._is_objects and value._is_objects:
                objects.append((target, value))
            elif not pair_plain(target, value, mine, theirs, objects, exact, by_member):
                return False
    except (AttributeError, KeyError):  # A leaf of another kind, or a key that is missing.
        return False
    return True


def needs_no_graph(leaves: list[Tensor]) -> bool:
    """Tell whether a list kernel may run.

    It would tie all its results into one autograd node, which runs backward only once.
    """
    if is_compiling() or in_transform():
        return False
    return not (_is_grad_enabled() and any_requires_grad(*leaves))


def clone_each(leaves: list[Tensor]) -> Sequence[Tensor]:
    """Return a copy of each ordinary tensor, from one list kernel if that may run."""
    if _clone_each is not None and len(leaves) > 1 and needs_no_graph(leaves):
        try:
            return _clone_each(leaves)  # type: ignore[no-any-return]
        except RuntimeError:  # It refuses a nested tensor.
            pass
    return list(map(torch.clone, leaves))


def write_plainly(
    writes: Sequence[tuple[Any, Index, Any]], non_blocking: bool, exact: bool = False
) -> bool:
    """Write into some rows of each container: a container of their size, or a number.

    With ``exact``, each source must have all the keys of its target.
    """
    if is_dynamo_compiling():
        return False
    targets: list[Tensor] = []
    values: list[Tensor] = []
    objects: list[tuple[Any, Any]] = []
    steps: list[Callable[[], object]] = []
    try:
        for node, rows, source in writes:
            start, is_number = len(targets), type(source) in NUMBERS
            if not is_number and source._batch_size != rows.size:
                return False
            other = node if is_number else source
            if not pair_plain(node, other, targets, values, objects, exact, not rows.items):
                return False
            if stand_ins and any_stand_in(targets[start:]):
                return False
            if is_number:
                values[start:] = _scalars(source, targets[start:])
            elif objects:
                for target, value in objects:
                    more = target.ndim - len(rows.source) or value.ndim - len(rows.size)
                    if more or target._parts_from_source(rows, value):
                        return False
                    steps.append(target._checked_write(rows, value))
                objects.clear()
            if rows.advanced:
                if len(writes) > 1 or not _can_scatter(targets, values, rows, is_number):
                    return False
            elif rows.items and (len(rows.items) > 1 or rows.items[0] is not EVERYTHING):
                item = rows.items[0] if len(rows.items) == 1 else rows.items
                targets[start:] = map(_view, targets[start:], itertools.repeat(item))
        if not targets or not (rows.advanced or _can_copy(targets, values, is_number)):
            return False
        if steps and any([leaf.is_nested for leaf in targets]):
            return False
        if not (steps or rows.advanced):
            _copy_each(targets, values, non_blocking)  # It refuses a nested tensor at the start.
            return True
    except (AttributeError, IndexError, OverflowError, RuntimeError):
        return False
    for step in steps:  # Stored objects can still fail, and so go first.
        step()
    if rows.advanced:
        rows.scatter(targets, values)
    else:
        _copy_each(targets, values, non_blocking)
    return True


def copy_each(
    targets: list[Any],
    values: Sequence[Any],
    non_blocking: bool,
    first: Callable[[], object] = bool,
) -> bool:
    """Act as ``write_plainly`` on leaves that are paired already.

    ``first`` runs between the checks and the copy.
    """
    if is_dynamo_compiling() or not ORDINARY.issuperset(map(type, [*targets, *values])):
        return False
    try:
        if not _can_copy(targets, list(values), False):
            return False
    except RuntimeError:
        return False
    first()
    try:
        _copy_each(targets, values, non_blocking)
    except RuntimeError:  # It refuses a nested tensor, or no tensor at all, at the start.
        return False
    return True


def fill_each(targets: list[Any], number: Any, index: Any = ...) -> bool:
    """Act as ``copy_each`` with one number, for a view of leaves of one dtype."""
    if type(number) not in NUMBERS or is_dynamo_compiling():
        return False
    try:
        for leaf in targets:
            if type(leaf) not in ORDINARY or leaf.dtype is not targets[0].dtype:
                return False
        if any_requires_grad(targets) or not take_any_write(targets):
            return False
        for leaf in targets:  # If the number does not fit, the first leaf refuses it.
            _fill(leaf if index is ... else _view(leaf, index), number)
    except (IndexError, OverflowError, RuntimeError):
        return False
    return True


def _can_copy(targets: list[Tensor], values: list[Tensor], are_scalars: bool) -> bool:
    read = values
    if any(map(operator.is_, targets, values)):
        # A buffer often gets some of its own leaves back, and those need no copy beforehand.
        read = list(itertools.compress(values, map(operator.is_not, targets, values)))
    return (
        not in_transform()
        # The list kernel has no derivative, for what it reads or for what it overwrites.
        and not (_is_grad_enabled() and any_requires_grad(*targets, *values))
        and take_any_write(targets)
        and (are_scalars or (all(map(_same_size, targets, values)) and are_apart(targets, read)))
    )


def _scalars(number: complex, leaves: list[Tensor]) -> list[Tensor]:
    dtypes = [leaf.dtype for leaf in leaves]
    scalars = {
        dtype: torch.scalar_tensor(number, dtype=dtype, device="cpu") for dtype in set(dtypes)
    }
    return [scalars[dtype] for dtype in dtypes]


def _can_scatter(targets: list[Tensor], values: list[Tensor], rows: Index, scalars: bool) -> bool:
    """Tell whether no value has to be converted, as a scatter does not."""
    before, after = rows.ndim, len(rows.size)
    for target, value in zip(targets, values):
        if target.dtype is not value.dtype:
            return False
        if not scalars and tuple(target.shape)[before:] != tuple(value.shape)[after:]:
            return False
    picks = [item for item in rows.items if isinstance(item, Tensor)]
    leaves = targets + values
    on_cpu = all([tensor.is_cpu for tensor in leaves])
    if not (on_cpu or len({leaf.device for leaf in leaves}) == 1) or not needs_no_graph(leaves):
        return False
    rows.check_bounds()
    return take_any_write(targets) and are_apart(targets, values + picks)


def copy_one(target: Any, index: Any, value: Any, non_blocking: bool) -> bool:
    """Copy into one tensor, which torch itself takes whole or not at all.

    ``index`` gives a view, or is one tensor.
    """
    if type(target) not in ORDINARY or type(value) not in ORDINARY or is_dynamo_compiling():
        return False
    try:
        read, written = value.untyped_storage(), target.untyped_storage()
        if read is written or not read.resizable():
            gap = read.data_ptr() - written.data_ptr()
            if -read.nbytes() < gap < written.nbytes() and not are_separate((target, value)):
                return False
            if read is not written and (file := file_of(read)) and file == file_of(written):
                return False
        if type(written) is not UntypedStorage and any_replaced(written, (target,)):
            return False
        if target.is_inference() or (stand_ins and any_stand_in((target,))):
            return False
        if _is_grad_enabled() and any_requires_grad(target, value):
            return False
        if type(index) is Tensor:
            return _scatter_one(target, index, value)
        rows = target if index is ... else _view(target, index)
        if not _same_size(rows, value):
            return False
        _copy(rows, value, True) if non_blocking else _copy(rows, value)
    except (IndexError, RuntimeError):  # Inside a transform, a tensor has no storage.
        return False
    return True


def _scatter_one(target: Tensor, index: Tensor, value: Tensor) -> bool:
    """Act as ``copy_one``. torch checks shapes and dtypes first, but positions only on its way."""
    own = index.untyped_storage()
    if not (index.is_cpu and target.is_cpu and value.is_cpu and own.resizable()):
        return False
    if own is target.untyped_storage() or index.dtype not in _INDEX_DTYPES or not index.ndim:
        return False
    if index.dtype is torch.long:
        check_bounds(index, 0, row_count(target))
    _put(target, (index,), value)
    return True
