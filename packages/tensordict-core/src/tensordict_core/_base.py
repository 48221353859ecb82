"""Joins the families of operations into the classes that containers derive from."""

from __future__ import annotations

from collections.abc import MutableMapping
from types import GenericAlias
from typing import Any

from tensordict_core._ops.aliases import Aliases
from tensordict_core._ops.array_files import ArrayFiles
from tensordict_core._ops.consolidation import Consolidation
from tensordict_core._ops.conversion import Conversion
from tensordict_core._ops.display import Display
from tensordict_core._ops.distributed import Distributed
from tensordict_core._ops.files import Files
from tensordict_core._ops.modules import Modules
from tensordict_core._ops.padding import Padding
from tensordict_core._ops.pickling import Pickling
from tensordict_core._ops.reductions import Reductions
from tensordict_core._ops.tables import Tables
from tensordict_core._ops.workers import Workers


class _Shallow:
    """Python walks the chain of first bases whenever it frees an instance. This ends it early."""


class TensorCollection(
    _Shallow,
    Aliases,
    ArrayFiles,
    Consolidation,
    Conversion,
    Display,
    Distributed,
    Files,
    Modules,
    Padding,
    Pickling,
    Reductions,
    Tables,
    Workers,
):
    """Has every operation: the base of tensordicts, tensorclasses and non-tensor entries."""

    def __class_getitem__(cls, item: Any) -> Any:
        return GenericAlias(cls, item)


class TensorDictBase(TensorCollection):
    """The base of the containers that are mappings from keys to entries.

    A new backend derives from it and writes the storage protocol; it inherits every operation.
    """


# Registered rather than inherited: an abstract base class would slow every isinstance() down.
MutableMapping.register(TensorDictBase)
