"""Keeps the views of one object for all rows in step with it.

Such an entry has no cell for each row. Its views share its only cell, and remember how they were
made. That is replayed when a write changes the object: views then follow, and copies keep the old.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any, TypeAlias

from torch import Size, Tensor
from torch.compiler import is_dynamo_compiling

from tensordict_core._cells import Cells
from tensordict_core._index import Index
from tensordict_core._jagged import same_memory
from tensordict_core._move import Move
from tensordict_core._node.overlap import overlaps_itself
from tensordict_core._ops.rearrange import Copying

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


def view_of(entry: Any, size: Size, step: Step) -> Any:
    """Return what ``step`` makes of ``entry``, with the batch size ``size``."""
    origin = entry._origin
    if origin is not None and origin[3] >= _LONGEST_CHAIN:
        # A loop such as ``td = td[1:]`` must not keep every earlier entry alive.
        root, rows = window_of(entry)
        if root is not entry:
            _link(entry, root, strided(rows.shape, rows.stride(), rows.storage_offset()))
    view = entry._of(entry._cells, size)
    view._at, view._device = entry._at, entry._device
    _link(view, entry, step)
    return view


def strided(*layout: Any) -> Step:
    """Return the step that gives the rows of a shape, strides and an offset."""
    return lambda rows: rows.as_strided(*layout)


def _link(view: Any, parent: Any, step: Step) -> None:
    depth = 1 if parent._origin is None else parent._origin[3] + 1
    view._origin = parent, parent._batch_size, step, depth
    # A graph that changed its input would be compiled again at each call.
    if is_dynamo_compiling():
        return
    views = parent._views
    if views is None:
        parent._views = [weakref.ref(view)]
        return
    if len(views) >= parent._room:
        views[:] = [reference for reference in views if reference() is not None]
        parent._room = 2 * len(views) + 8
    views.append(weakref.ref(view))


def _replay(view: Any, rows: Tensor) -> Tensor | None:
    """Return those of its parent's ``rows`` that ``view`` shows, or ``None`` if it is a copy."""
    parent, size, step, _ = view._origin
    if parent._batch_size != size:
        return None
    shown: Tensor = step(rows) if callable(step) else rows[step]
    return shown if shown.shape == view._batch_size and same_memory(shown, rows) else None


def window_of(entry: Any) -> tuple[Any, Tensor]:
    """Return the entry that owns the rows of ``entry``, and which of its rows these are.

    An entry that turns out to be a copy, or to show a row twice, gets a cell of its own.
    """
    if entry._origin is not None:
        root, above = window_of(entry._origin[0])
        rows = _replay(entry, above)
        if rows is not None and not overlaps_itself(rows):
            return root, rows
        detach(entry)
    return entry, entry._positions()


def is_expanded(entry: Any) -> bool:
    """Tell whether ``entry`` is a view, or part of one, that has more rows than it was made of."""
    if entry._origin is None:
        return False
    parent, size = entry._origin[:2]
    return entry._batch_size.numel() > size.numel() or is_expanded(parent)


def owner_of(entry: Any) -> Any:
    """Return the entry that owns the rows of ``entry``."""
    return entry if entry._origin is None else window_of(entry)[0]


def _children(entry: Any) -> list[Any]:
    views = [reference() for reference in entry._views or ()]
    return [v for v in views if v is not None and v._origin is not None and v._origin[0] is entry]


def family_of(entry: Any) -> list[Any]:
    """Return ``entry`` and all the views of it that are alive."""
    return [entry, *[view for child in _children(entry) for view in family_of(child)]]


def detach(entry: Any) -> None:
    """Give ``entry`` and its views a cell of their own."""
    cells = [entry._cells[entry._at]]
    entry._origin = None
    for view in family_of(entry):
        view._cells, view._at = cells, 0


def detach_copies(entry: Any, rows: Tensor | None = None) -> None:
    """Give a cell of its own to each result that was taken for a view, and is a copy."""
    for view in _children(entry):
        rows = entry._positions() if rows is None else rows
        shown = _replay(view, rows)
        if shown is None:
            detach(view)
        else:
            detach_copies(view, shown)


def spread_cells(entry: Any, cells: Cells) -> None:
    """Give the owner of ``entry``, and every view of it, ``cells``: one for each of its rows."""
    line = [entry]
    while line[-1]._origin is not None:
        line.append(line[-1]._origin[0])
    _take_cells(line.pop(), cells, None, line)


def _take_cells(entry: Any, cells: Cells, rows: Tensor | None, line: list[Any]) -> None:
    """``line`` leads down to the view that is written, which a graph has not registered."""
    views = [*line[-1:], *_children(entry)]
    numbers = entry._positions() if views and rows is None else rows
    for view in views:
        if view._origin is None:
            continue
        assert numbers is not None
        shown = _replay(view, numbers)
        if shown is None:
            detach(view)
        else:
            _take_cells(view, cells, shown, line[:-1] if line and view is line[-1] else [])
    entry._show(cells, rows)


def restorer(shared: Any) -> Callable[[], object]:
    """Return a function that takes back the writes into a shared object, and makes it one again."""
    root, data = owner_of(shared), shared.data
    states = [(entry, type(entry), dict(vars(entry))) for entry in (*family_of(root), shared)]

    def restore() -> None:
        for entry, kind, attributes in states:
            entry.__class__, entry.__dict__ = kind, attributes
        root._cells[root._at] = data

    return restore
