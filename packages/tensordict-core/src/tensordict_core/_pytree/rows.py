"""Carries the entries that are not pytree leaves over to a new batch size."""

from __future__ import annotations

from typing import Any, NoReturn

from torch import Size, Tensor

from tensordict_core._move import Names, names_or_none
from tensordict_core._pytree.layout import Kept
from tensordict_core._registry import containers
from tensordict_core._unbatched import for_batch


def as_instance(cls: Any, node: Any) -> Any:
    """Return a dense container or a lazy stack as an instance of ``cls``, if it can be one."""
    if cls is type(node):
        return node
    if hasattr(cls, "_around"):
        return cls._around(node)
    if not issubclass(cls, type(node)):
        return node
    if node._stack_dim is None:
        return cls._of(node._entries(), node._batch_size, node._device, node._names)
    return cls._of(node._members(), node._stack_dim, node._stack_dim_name)


class Change:
    """How a batch size became another.

    Attributes:
        dropped: The dimension that vmap has taken away, on the way in.
        added: Each position at which vmap may have put its dimension back, on the way out.
            There are several if dimensions of the same size are neighbours.
        level: The level of that vmap.
    """

    def __init__(
        self,
        old: Size,
        new: Size,
        level: int,
        dropped: int | None = None,
        count: int = 0,
        added: int | None = None,
    ) -> None:
        self.old, self.new, self.level = old, new, level
        self.dropped, self.count = dropped, count
        self.added = [] if added is None else [added]
        if added is None and len(new) == len(old) + 1:
            self.added = [at for at in range(len(new)) if new[:at] + new[at + 1 :] == old]

    def names_of(self, names: Names | None) -> Names | None:
        """Return what becomes of dimension names. Those that cannot be placed are lost."""
        if names is None or len(self.old) == len(self.new):
            is_permuted = names and self.old != self.new and sorted(self.old) == sorted(self.new)
            return None if is_permuted else names
        if self.dropped is not None:
            return names_or_none(names[: self.dropped] + names[self.dropped + 1 :])
        if len(self.added) == 1:
            return (*names[: self.added[0]], None, *names[self.added[0] :])
        return names_or_none((None,) * len(self.new) + names[len(self.old) :])

    def carry(self, key: str, kept: Any, parent: Size, names: Names | None, device: Any) -> Any:
        """Return a fixed entry for a parent that now has that batch size, names and device."""
        if isinstance(kept, Tensor):
            return for_batch(kept, parent)
        if not isinstance(kept, Kept):
            return self._column(key, kept)
        size = Size((*parent, *kept.extra))
        if not kept.kind._is_objects:
            names = names and (*names, *[None] * len(kept.extra))
            entries = {
                inner: self.carry(inner, value, size, names, device)
                for inner, value in kept.content.items()
            }
            return as_instance(kept.kind, containers.dense._of(entries, size, device, names))
        if len(self.old) == len(self.new) or not self._is_mine(kept.content):
            return kept.kind._of([kept.content], size)
        return self._column(key, kept.kind._of([kept.content], self.old + size[len(self.new) :]))

    def _column(self, key: str, column: Any) -> Any:
        old = column._batch_size[: len(self.old)]
        size = Size((*self.new, *column._batch_size[len(old) :]))
        if old == self.new:
            return column._copy()
        if self.dropped is not None:
            return self._hidden(key, column, self.dropped, size)
        if self.level and len(self.added) == 1:
            return self._shown(column, self.added[0], size)
        raise RuntimeError(
            f"The batch size went from {list(old)} to {list(self.new)}, which does not say where "
            f"the per-row objects under {key!r} belong. Exclude that entry first."
        )

    def _is_mine(self, cell: object) -> bool:
        return isinstance(cell, MappedRows) and cell.level == self.level

    def _hidden(self, key: str, column: Any, dim: int, size: Size) -> Any:
        cells, count = column._flat(), column._batch_size[dim]
        groups = column._positions().movedim(dim, -1).reshape(size.numel(), count).tolist()
        # In a traced vmap with chunk_size, nothing tells which of the rows this call has got.
        whole = count == self.count
        rows = [
            MappedRows(key, [cells[at] for at in g] if whole else None, self.level) for g in groups
        ]
        return (containers.object_column if size else containers.shared_object)._of(rows, size)

    def _shown(self, column: Any, dim: int, size: Size) -> Any:
        rows: list[Any] = []
        for cell in column._flat():
            rows += cell.objects() if self._is_mine(cell) else [cell] * size[dim]
        last = containers.object_column._of(rows, Size((*column._batch_size, size[dim])))
        return last._gathered(last._positions().movedim(-1, dim))


class MappedRows:
    """Stands for per-row objects inside vmap, which runs all rows at once. It has no value."""

    def __init__(self, key: str, objects: list[Any] | None, level: int) -> None:
        self._key, self._objects, self.level = key, objects, level

    def objects(self) -> list[Any]:
        """Return the object of each row."""
        if self._objects is None:
            raise RuntimeError(
                f"A traced vmap with chunk_size cannot return the objects under {self._key!r}. "
                "Exclude that entry from the result."
            )
        return self._objects

    def __deepcopy__(self, memo: dict[int, Any]) -> MappedRows:
        return self

    def __repr__(self) -> str:
        return "<one object per mapped row>"

    def _refuse(self, *_: object) -> NoReturn:
        raise RuntimeError(
            f"The entry {self._key!r} holds one Python object per row, and cannot be used inside "
            "vmap. It can only be passed through."
        )

    __bool__ = __eq__ = __ne__ = __hash__ = __iter__ = __len__ = __str__ = _refuse
