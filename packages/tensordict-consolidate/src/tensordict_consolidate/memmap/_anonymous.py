"""Puts the tensors of a plan into shared memory that has no file."""

from __future__ import annotations

from typing import Any

from torch import Size, Tensor

from tensordict_consolidate.common.errors import KeyPath
from tensordict_consolidate.common.mapped import bytes_of, map_anonymous
from tensordict_consolidate.common.streaming import chunks_of, fill
from tensordict_consolidate.memmap._files import Files
from tensordict_consolidate.memmap._plan import Plan
from tensordict_consolidate.memmap._raw import lives_at
from tensordict_consolidate.memmap._tensor import MemoryMappedTensor, mapped
from tensordict_consolidate.memmap._views import view


class Anonymous(Files):
    """Copies each tensor, unless it is in such memory already or may stay in its file."""

    def __init__(self, plan: Plan, keeps_files: bool) -> None:
        super().__init__("")
        self._tensors: dict[str, Tensor] = {}
        moving = []
        for file in plan.tensors:
            old = file.original
            if isinstance(old, MemoryMappedTensor) and (
                lives_at(old, None) or (keeps_files and old.untyped_storage().is_shared())
            ):
                self._tensors[file.name] = old
            else:
                moving.append(file)
        storages = map_anonymous([file.nbytes for file in moving]) if moving else []
        for file, storage in zip(moving, storages, strict=True):
            if file.source is not None:
                fill(bytes_of(storage), chunks_of(file.source))
            self._tensors[file.name] = mapped(view(storage, file.dtype, file.shape))

    def written(self, file: Any) -> Tensor:
        """Return the tensor that a file of the plan has become."""
        return self._tensors[file.name]

    def cells(self, folder: str, path: KeyPath, objects: Any, size: Size) -> Any:
        """Return the objects in a list, which core then shares."""
        return list(objects.cells)
