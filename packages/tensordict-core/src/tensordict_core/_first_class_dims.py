"""Indexing by the dimension objects of ``functorch.dim``, which take a batch dimension away."""

from __future__ import annotations

import sys
from operator import itemgetter
from typing import Any

from tensordict_core._index import parse_index
from tensordict_core._move import Move


class _Position(int):
    """Stands for a dimension object while an index is read: both remove one dimension."""

    dim: Any


def bound_to_dims(node: Any, index: Any) -> Any | None:
    """Return ``node[index]``, or ``None`` if the index holds no dimension object."""
    kind = getattr(sys.modules.get("functorch.dim"), "Dim", ())
    items = list(index) if isinstance(index, tuple) else [index]
    if not any(isinstance(item, kind) for item in items):
        return None
    for key, entry in node.items(True, True):
        if getattr(entry, "_is_objects", False) and not entry._is_shared_object:
            raise IndexError(f"A first-class dimension cannot run over the objects under {key!r}.")
    for at, item in enumerate(items):
        if isinstance(item, kind):
            items[at] = position = _Position()
            position.dim = item
    rows = parse_index(tuple(items), node._batch_size)
    bound = tuple([item.dim if type(item) is _Position else item for item in rows.items])
    # No dimension counts as kept, so that a lazy stack is stacked first.
    move = Move(itemgetter(bound), rows.ndim, rows.size, rows.dims, range(rows.ndim), mixes=True)
    return node._rebatch(move)
