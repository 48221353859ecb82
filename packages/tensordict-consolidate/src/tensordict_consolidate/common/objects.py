"""A non-tensor entry as a kind and a flat list of values, which is what every format stores."""

from __future__ import annotations

from typing import Any, Final

from torch import Size

from tensordict_core import MetaData, NonTensorData, NonTensorStack
from tensordict_core.backend import ObjectColumn

# One value that all rows share, one about the batch as a whole, and one for each row.
OBJECT: Final = "object"
METADATA: Final = "metadata"
COLUMN: Final = "column"
OBJECT_KINDS: Final = (OBJECT, METADATA, COLUMN)
OBJECT_CLASSES: Final[dict[str, type[NonTensorData | MetaData | NonTensorStack]]] = {
    OBJECT: NonTensorData,
    METADATA: MetaData,
    COLUMN: NonTensorStack,
}


def split_objects(entry: Any) -> tuple[str, list[Any]]:
    """Return the kind of an entry, and its values in a new list."""
    if not entry._is_shared_object:
        return COLUMN, list(entry._flat())
    return METADATA if isinstance(entry, MetaData) else OBJECT, [entry.data]


def join_objects(kind: str, values: list[Any], batch_size: Size) -> ObjectColumn:
    """Undo ``split_objects``. The entry keeps the list."""
    return OBJECT_CLASSES[kind]._of(values, batch_size)
