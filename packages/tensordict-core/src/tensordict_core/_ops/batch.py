"""The batch size and the names of its dimensions."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from types import EllipsisType
from typing import Any, Self, overload

from torch import Size, Tensor

from tensordict_core._arguments import SizeLike, as_names, as_size
from tensordict_core._errors import fixed_batch_error
from tensordict_core._index import whole
from tensordict_core._jagged import leaf_shape
from tensordict_core._move import Names, batch_dim, names_or_none
from tensordict_core._node.kernels import Node, is_branch
from tensordict_core._node.protocol import Entry, Stub
from tensordict_core._node.reading import refuse_exclusive_keys
from tensordict_core._ops.locking import Locking
from tensordict_core._unbatched import UnbatchedTensor, for_batch


class Batch(Locking):
    """Reads and sets the leading dimensions that all entries share."""

    # A column that holds one object for all of its rows, and so fits any batch size.
    _is_shared_object = False

    @property
    def batch_size(self) -> Size:
        """The leading dimensions that all entries share.

        Assigning one that an entry does not start with, or that does not fit a locked parent,
        raises ``RuntimeError`` and changes nothing.
        """
        return self._batch_size

    @batch_size.setter
    def batch_size(self, value: SizeLike | None) -> None:
        size = as_size(value)
        if self._locked and size != self._batch_size:
            self._check_fits_holders(size)
        self._set_batch_size(size)

    @property
    def shape(self) -> Size:
        """Another name for ``batch_size``."""
        return self._batch_size

    @shape.setter
    def shape(self, value: SizeLike) -> None:
        self.batch_size = value

    @property
    def batch_dims(self) -> int:
        """The number of batch dimensions."""
        return len(self._batch_size)

    @property
    def ndim(self) -> int:
        """The number of batch dimensions."""
        return len(self._batch_size)

    def dim(self) -> int:
        """Return the number of batch dimensions."""
        return len(self._batch_size)

    ndimension = dim

    @overload
    def size(self, dim: None = None) -> Size: ...
    @overload
    def size(self, dim: int) -> int: ...
    def size(self, dim: int | None = None) -> Size | int:
        """Return the batch size, or one of its items.

        Args:
            dim: The batch dimension whose length to return.

        Raises:
            IndexError: If ``dim`` is not a batch dimension.
        """
        size = self._batch_size
        return size if dim is None else size[batch_dim(dim, len(size))]

    def numel(self) -> int:
        """Return the number of rows: the product of the batch size."""
        return math.prod(self._batch_size)

    def __len__(self) -> int:
        return self._batch_size[0] if self._batch_size else 0

    def auto_batch_size_(
        self, batch_dims: int | None = None, keep_compliant_size: bool = False
    ) -> Self:
        """Set the batch size of every level to the longest that its entries allow.

        Args:
            batch_dims: At most this many dimensions.
            keep_compliant_size: Leave alone a nested level that has ``batch_dims`` or more.

        Raises:
            RuntimeError: If the batch size of a lazy stack would have to change.
        """
        self._infer_batch_size(batch_dims, keep_compliant_size)
        return self

    def _infer_batch_size(self, most: int | None, keep_compliant: bool) -> bool:
        """Return whether any entry had a say in the batch size."""
        shapes = []
        for value in self._outline().values():
            if type(value) is not Tensor and is_branch(value) and value._stack_dim is None:
                kept = keep_compliant and most is not None and len(value._batch_size) >= most
                if not kept and not value._infer_batch_size(most, keep_compliant):
                    continue
            if (shape := rows_shape(value)) is not None:
                shapes.append(shape)
        size = list(shapes[0] if shapes else self._batch_size)[:most]
        for shape in shapes:
            shared = 0
            for mine, theirs in zip(size, shape, strict=False):
                if not isinstance(theirs, int) or mine != theirs or mine < 0:
                    break
                shared += 1
            size = size[:shared]
        self._set_batch_size(Size(size))
        return bool(shapes)

    def _set_batch_size(self, size: Size) -> None:
        if size != self._batch_size:
            self._check_batch_size(size)
            self._spread_batch_size(size)

    def _check_fits_holders(self, size: Size) -> None:
        """Raise if a locked parent would be left with more batch dimensions, or other ones."""
        for parent in self._unwrapped()._live_holders():
            if -1 in parent._batch_size:
                continue
            if parent._stack_dim is not None or size[: parent.ndim] != parent._batch_size:
                raise RuntimeError(
                    f"Cannot set the batch size {list(size)} inside a locked tensordict of batch "
                    f"size {list(parent._batch_size)}. Set that of the root, or unlock it first."
                )

    def _check_batch_size(self, size: Size) -> None:
        if self._stack_dim is not None:
            raise fixed_batch_error(size, "that of a lazy stack follows from its members")
        for key, value in self._outline().items():
            shape = rows_shape(value)
            if shape is None or shape[: len(size)] == size:
                continue
            if not is_branch(value):
                raise RuntimeError(
                    f"the Tensor {key} has shape {shape} which is incompatible with the "
                    f"batch-size {size}."
                )
            value._check_batch_size(size)

    def _spread_batch_size(self, size: Size) -> None:
        names = self._names
        self._reshape_batch(size)
        if names is not None:
            self._rename_dims(names_or_none((*names, *[None] * len(size))[: len(size)]))
        for key, value in list(self._outline().items()):
            if type(value) is Tensor:
                continue
            if isinstance(value, UnbatchedTensor):
                self._put(key, for_batch(value, size))
            elif is_branch(value) and value._batch_size[: len(size)] != size:
                value._spread_batch_size(size)
            elif isinstance(value, Batch) and value._is_shared_object and not self._remote:
                self._put(key, value._resized(size))

    def _reshape_batch(self, size: Size) -> None:
        """Store a batch size that has been checked."""
        self._batch_size = size

    def _fitted(self, size: Size) -> Self:
        """Return a tree over the same leaves whose batch size is ``size``."""
        twin = self._copy() if self._stack_dim is None else self._stacked()
        twin._set_batch_size(size)
        return twin

    def _resized(self, size: Size) -> Self:
        """Act as ``_fitted``, for the entry that takes the place of this one."""
        return self._fitted(size)

    def _stacked(self, fn: Callable[[Tensor], Tensor] | None = None, objects: Any = None) -> Self:
        """Return a dense tree in memory. It shares the leaves that need no stacking.

        ``fn`` and ``objects`` are applied to its leaves, as by ``_map``.
        """
        node = self._snapshot() if self._remote else self
        entries = node._dense_entries().copy()
        for key, value in entries.items():
            if type(value) is Tensor or not isinstance(value, Batch):
                entries[key] = value if fn is None else fn(value)
            else:
                entries[key] = value._stacked(fn, objects)
        return node._like(entries, self._batch_size, self._device, self._names)

    def _dense_entries(self) -> dict[str, Entry]:
        """Act as ``_entries`` for a dense result, which must not lack a key."""
        if self._stack_dim is not None:
            refuse_exclusive_keys(self)
        return self._entries()

    def _stacked_if_plain(self) -> Any | None:
        """Return a dense copy, if this is a lazy stack of nothing but tensors that stack."""
        return None

    def _under(self, key: str, size: Size) -> Self:
        """Return this entry as the parent of batch size ``size`` that holds it has to see it.

        An entry does not know its parents, so it can be resized behind their backs. They call this
        before they move its rows.

        Raises:
            RuntimeError: If its rows are no longer those of the parent.
        """
        own = self._batch_size
        if own[: len(size)] == size or -1 in size:
            return self
        try:
            if not self._is_shared_object:
                self._check_batch_size(size)
        except RuntimeError:
            raise RuntimeError(
                f"The entry {key!r} was resized on its own: its batch size {list(own)} no longer "
                f"starts with its parent's, {list(size)}. Set the batch size of the parent, or "
                "replace the entry."
            ) from None
        return self._fitted(size)

    @property
    def names(self) -> list[str | None]:
        """The name of each batch dimension, or ``None``. Assigning names nested levels too."""
        return list(self._names or [None] * len(self._batch_size))

    @names.setter
    def names(self, value: Sequence[str | None] | None) -> None:
        self._name_dims(value)

    def refine_names(self, *names: str | EllipsisType | None) -> Self:
        """Name dimensions that have no name yet, in place, and return this container.

        Args:
            *names: A name or ``None`` for each batch dimension. One ``...`` stands for several.

        Raises:
            RuntimeError: If a dimension has another name already.
            ValueError: If the number of names is wrong, or one comes twice.
        """
        wanted = self._without_ellipsis(names)
        current = self._names or (None,) * len(self._batch_size)
        if any(old not in (None, new) for old, new in zip(current, wanted, strict=False)):
            raise RuntimeError(
                f"refine_names: cannot coerce TensorDict names {list(current)} with {wanted}."
            )
        self._name_dims(wanted)
        return self

    def rename_(self, *names: str | EllipsisType | None, **rename_map: str | None) -> Self:
        """Rename dimensions in place, and return this container.

        Args:
            *names: A name for each batch dimension. One ``...`` stands for several that stay, and
                a lone ``None`` drops every name.
            **rename_map: New names for some dimensions, as ``old="new"``.

        Raises:
            ValueError: If both forms are given, an old name is unknown or a name comes twice.

        Examples:
            >>> from tensordict import TensorDict
            >>> TensorDict(batch_size=[2, 5], names=["env", "t"]).rename_(t="time").names
            ['env', 'time']
        """
        if names and rename_map:
            raise ValueError("Passed both a name map and a name list. Pass one of them.")
        if self._batch_size and not (names or rename_map):
            raise ValueError("Neither a name map nor a name list was passed. None clears all.")
        current = self._names or (None,) * len(self._batch_size)
        if unknown := [name for name in rename_map if name not in current]:
            raise ValueError(
                f"Some names to be renamed were not part of {list(current)}: {unknown}"
            )
        if names:
            wanted = self._without_ellipsis(names)
        else:
            wanted = [name and rename_map.get(name, name) for name in current]
        self._name_dims(wanted)
        return self

    def rename(self, *names: str | EllipsisType | None, **rename_map: str | None) -> Self:
        """Act as ``rename_``, with its arguments and errors, on a new tree of the same leaves."""
        twin = self._map(lambda leaf: leaf, objects=lambda c: c._read(whole(c._batch_size)))
        return twin.rename_(*names, **rename_map)

    def _without_ellipsis(self, names: Sequence[Any]) -> list[str | None]:
        if Ellipsis not in names:
            return list(names)
        ndim, at = len(self._batch_size), names.index(Ellipsis)
        current = self._names or (None,) * ndim
        return [*names[:at], *current[at : ndim - (len(names) - at - 1)], *names[at + 1 :]]

    def _name_dims(self, given: Sequence[str | None] | None) -> None:
        names = as_names(given, len(self._batch_size))
        self._check_names(names)
        self._set_names(names)

    def _check_names(self, names: Names | None) -> None:
        """Raise if a nested level has one of these names for a dimension of its own."""
        for key, value in self._outline().items() if names else ():
            if is_branch(value):
                own = (value._names or ())[len(self._batch_size) :]
                if twice := [name for name in own if name is not None and name in (names or ())]:
                    raise ValueError(
                        f"Some dimension names are non-unique: the level {key!r} has {twice} for "
                        "dimensions of its own."
                    )
                value._check_names(names)

    def _set_names(self, names: Names | None) -> None:
        """Name the dimensions here, and the same dimensions of every level below."""
        self._rename_dims(names)
        if self._stack_dim is None:
            for value in self._outline().values():
                if isinstance(value, Batch):
                    value._set_names(value._names_under(names, len(self._batch_size)))

    def _name_of(self, dim: int) -> str | None:
        return None if self._names is None else self._names[dim]

    def _names_under(self, names: Names | None, ndim: int) -> Names | None:
        """Return the names that this level has below a parent of ``ndim`` dimensions."""
        own = self._names or (None,) * len(self._batch_size)
        leading = names or (None,) * ndim
        return names_or_none((*leading, *[None if n in leading else n for n in own[ndim:]]))

    def _rename_dims(self, names: Names | None) -> None:
        """Store names that have been checked."""
        self._names = names


def rows_shape(entry: Any) -> Size | None:
    """Return the shape of an entry, or ``None`` if it fits any batch size."""
    if type(entry) is Tensor and not entry.is_nested:
        return entry.shape
    if isinstance(entry, Tensor):
        return None if isinstance(entry, UnbatchedTensor) else leaf_shape(entry)
    if isinstance(entry, Node):
        return None if getattr(entry, "_is_shared_object", False) else entry._batch_size
    assert isinstance(entry, Stub)
    free = issubclass(entry.kind, UnbatchedTensor) or getattr(
        entry.kind, "_is_shared_object", False
    )
    return None if free else entry.shape
