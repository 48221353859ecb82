"""Tells views of Python objects from copies, and finds the rows that a view stands for.

A shared object has no cell for each row, so its views cannot share cells with it. A view
remembers how it was made instead, and that is replayed only when something is written into it.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias

from torch import Size, Tensor
from torch.compiler import is_dynamo_compiling

from tensordict_core._index import Index, whole
from tensordict_core._jagged import same_memory
from tensordict_core._move import Move
from tensordict_core._ops.rearrange import Copying
from tensordict_core._ops.rollback import overlaps_itself

# The items of an index, or any other function that rearranges the rows of a tensor.
Step: TypeAlias = tuple[Any, ...] | Callable[[Tensor], Tensor]
# The entry that was viewed, its batch size then, the step, and the number of links up to here.
Origin: TypeAlias = tuple[Any, Size, Step, int]

_LONGEST_CHAIN = 32


def gave_view(move: Move, cells: Tensor, old: Tensor) -> bool:
    """Tell whether ``cells``, which ``move`` made of ``old``, is a view."""
    if not is_dynamo_compiling():
        return same_memory(cells, old)
    # Tensors have no address in a graph.
    if isinstance(move, (Index, Copying)):
        return isinstance(move, Index) and not move.advanced
    merges = any(old.shape[dim] > 1 and dim not in move.dims for dim in range(move.ndim))
    return not (merges and cells.is_contiguous() and not old.is_contiguous())


def origin_in(entry: Any, step: Step) -> Origin:
    """Return the origin of what ``step`` makes of ``entry``."""
    if entry._origin is None:
        return entry, entry._batch_size, step, 1
    if entry._origin[3] < _LONGEST_CHAIN:
        return entry, entry._batch_size, step, entry._origin[3] + 1
    # A loop such as ``td = td[1:]`` must not keep every earlier entry alive.
    root, cells = window_of(entry)
    layout = cells.shape, cells.stride(), cells.storage_offset()
    if root is not entry:
        entry._origin = root, root._batch_size, lambda old: old.as_strided(*layout), 1
    return origin_in(entry, step)


def window_of(entry: Any) -> tuple[Any, Tensor]:
    """Return the entry that owns the rows of ``entry``, and which of its cells each row shows."""
    windows = windows_up_from(entry)
    return windows[-1][0], windows[0][1]


def windows_up_from(entry: Any) -> list[tuple[Any, Tensor]]:
    """Return ``entry`` and each that it is a view of, with the cells of the last that it shows."""
    if not entry._is_shared_object:
        return [(entry, entry._cell_numbers())]
    if entry._origin is not None:
        parent, size, step, _ = entry._origin
        if parent._batch_size == size:
            above = windows_up_from(parent)
            old = above[0][1]
            cells = step(old) if callable(step) else old[step]
            is_view = same_memory(cells, old) and not overlaps_itself(cells)
            if is_view and cells.shape == entry._batch_size:
                return [(entry, cells), *above]
        entry._origin = None
    return [(entry, entry._positions())]


def is_news(entry: Any, column: Any) -> bool:
    """Tell whether writing ``column`` could change ``entry``, or one that it is a view of."""
    while entry._is_shared_object and entry._stays_shared(-1, column):
        if entry._origin is None:
            return False
        entry = entry._origin[0]
    return True


def write_through(entry: Any, index: Index, column: Any, count: int) -> None:
    """Write ``count`` or more rows of a view into their owner, and into the views between."""
    *views, (root, _) = windows_up_from(entry)
    if root._is_shared_object and root._stays_shared(count, column):
        root._written(whole(root._batch_size), column)
    else:
        if root._is_shared_object:
            root._become_stack(root._flat(), None)
        root._view(views[0][1])._written(index, column)
    for view, cells in views:
        if view._stays_shared(count, column):
            view._cells[view._at] = column._content()
        elif not root._is_shared_object:
            view._become_stack(root._cells, cells)


def restorer(shared: Any) -> Callable[[], object]:
    """Return a function that takes back the writes into a shared object, and makes it one again."""
    entries = [entry for entry, _ in windows_up_from(shared)]
    states = [(e, type(e), dict(vars(e)), e.data) for e in entries if e._is_shared_object]
    restore_root = None if entries[-1]._is_shared_object else entries[-1]._restorer()

    def restore() -> None:
        for entry, kind, attributes, data in states:
            entry.__class__, entry.__dict__ = kind, attributes
            entry._cells[entry._at] = data
        if restore_root is not None:
            restore_root()

    return restore
