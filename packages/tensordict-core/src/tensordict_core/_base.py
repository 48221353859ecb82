"""Joins the families of operations into the classes that containers derive from."""

from __future__ import annotations

from collections.abc import MutableMapping
from types import GenericAlias
from typing import Any

from tensordict_core._ops.aliases import Aliases
from tensordict_core._ops.apply import Apply
from tensordict_core._ops.array_files import ArrayFiles
from tensordict_core._ops.casts import Casts
from tensordict_core._ops.comparison import Comparison
from tensordict_core._ops.consolidation import Consolidation
from tensordict_core._ops.construction import Construction
from tensordict_core._ops.conversion import Conversion
from tensordict_core._ops.copies import Copies
from tensordict_core._ops.densify import Densify
from tensordict_core._ops.device import Device
from tensordict_core._ops.display import Display
from tensordict_core._ops.distributed import Distributed
from tensordict_core._ops.files import Files
from tensordict_core._ops.indexing import Indexing
from tensordict_core._ops.join import Join
from tensordict_core._ops.masks import Masks
from tensordict_core._ops.memory import Memory
from tensordict_core._ops.modules import Modules
from tensordict_core._ops.padding import Padding
from tensordict_core._ops.pickling import Pickling
from tensordict_core._ops.pointwise import Pointwise
from tensordict_core._ops.rearrange import Rearrange
from tensordict_core._ops.reductions import Reductions
from tensordict_core._ops.renaming import Renaming
from tensordict_core._ops.shape import Shape
from tensordict_core._ops.split import Split
from tensordict_core._ops.tables import Tables
from tensordict_core._ops.tensorlike import TensorLike
from tensordict_core._ops.update import Update
from tensordict_core._ops.workers import Workers


class _Shallow:
    """Python walks the chain of first bases whenever it frees an instance. This ends it early."""


class TensorCollection(
    _Shallow,
    # Each family derives from those that it calls, and has to come before them here.
    Aliases,
    ArrayFiles,
    Consolidation,
    Conversion,
    Construction,
    Display,
    Distributed,
    Files,
    Modules,
    Padding,
    Pickling,
    Reductions,
    Tables,
    Workers,
    TensorLike,
    Copies,
    Densify,
    Join,
    Casts,
    Memory,
    Device,
    Masks,
    Comparison,
    Pointwise,
    Apply,
    Split,
    Rearrange,
    Shape,
    Update,
    Indexing,
    Renaming,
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
