"""One object for all rows, seen as a tensorclass whose only field is ``data``."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable
from typing import Any, Self

from tensordict_core._containers.objects import ObjectColumn
from tensordict_core._registry import containers
from tensordict_keys import NestedKey, key_path, missing_key_error


@dataclasses.dataclass
class _Fields:
    data: Any


class DataField(ObjectColumn):
    """The methods of a tensorclass, with its names for their arguments."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Call the object."""
        return self._content()(*args, **kwargs)

    @classmethod
    def fields(cls) -> tuple[dataclasses.Field[Any], ...]:
        """Return the only field, ``data``."""
        return dataclasses.fields(_Fields)

    @classmethod
    def from_tensordict(cls, tensordict: Any, non_tensordict: dict[str, Any] | None = None) -> Self:
        """Build one with the batch size of a tensordict, around what is stored under ``"data"``.

        Args:
            tensordict: Gives the batch size, the device and the names.
            non_tensordict: Holds the object, if the tensordict does not.
        """
        data = (non_tensordict or {}).get("data", tensordict.get_non_tensor("data", None))
        build: Any = cls
        entry: Self = build(data, batch_size=tensordict.batch_size)
        entry._device, entry._names = tensordict._device, tensordict._names
        return entry

    def set(
        self, key: NestedKey, value: Any, inplace: bool = False, non_blocking: bool = False
    ) -> Self:
        """Replace the object, and return this entry. The key must be ``"data"``."""
        if not inplace:
            self._check_unlocked()
        return self.set_at_(key, containers.shared_object(value), ..., non_blocking)

    def set_at_(self, key: NestedKey, value: Any, idx: Any, non_blocking: bool = False) -> Self:
        """Act as ``self[idx] = value``, and return this entry. The key must be ``"data"``."""
        if key_path(key) != ("data",):
            raise missing_key_error(key_path(key)[0], ["data"], type(self).__name__)
        self[idx] = value
        return self

    def copy_(self, src: Any, non_blocking: bool = False) -> Self:
        """Take the objects of another non-tensor entry, and return this one."""
        return self.update_(src, non_blocking=non_blocking)

    def extend(self, tensordict: Iterable[Any]) -> None:
        """Become a ``NonTensorStack``, and add rows as that does.

        Args:
            tensordict: The rows.
        """
        if not self._batch_size or not isinstance(self._cells, list):
            raise RuntimeError("Only an entry in memory that has a batch dimension can take rows.")
        self._check_unlocked()
        grown = containers.object_column(*self._unbind(0), *tensordict)
        self._show_cells_of(grown)
