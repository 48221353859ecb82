"""Tensordicts as bytes: one block of memory, files, stores and messages.

Each folder is imported when one of its names is first used, so a program loads only its formats.
"""

import importlib
import sys
from types import ModuleType
from typing import TYPE_CHECKING, Any

# The names of each module. Those that ``__all__`` leaves out are for the methods of core.
_NAMES = {
    "block.packed": "from_pickle",
    "checkpoint": "CheckpointMismatchError load_checkpoint save_checkpoint",
    "common.errors": """
        ChecksumError ForeignDataError FormatError LimitError MetadataError PickleRefusedError
        TooDeepError TruncatedError UnknownClassError UnstorableError VersionError
    """,
    "common.future": "TensorDictFuture",
    "consolidation": "consolidate is_consolidated",
    "formats.consolidated": "from_bytes from_consolidated",
    "formats.streams": "read_stream write_stream",
    "formats.writing": "to_bytes",
    "formats.safetensors": "from_safetensors to_safetensors",
    "memmap": """
        MemoryMappedTensor add_tensor append_memmap is_memmap_archive load load_memmap make_memmap
        memmap pack_memmap read_memmap refresh_archive_checksums save unpack_memmap write_memmap
    """,
    "persistent": "PersistentTensorDict allocate_arrays from_h5 from_zarr open_arrays",
    "store": "LazyStackedTensorDictStore StoreError StoreUnavailableError TensorDictStore",
    "tables": """
        from_arrow iterate_parquet read_csv read_frame read_json read_parquet to_arrow to_frame
        write_csv write_json write_parquet
    """,
    "transport": """
        RankMismatchError all_gather broadcast from_remote_init gather_and_stack init_remote recv
        reduce scatter send
    """,
    "workers": "iterate_chunks map_chunks",
}
_HOMES = {name: module for module, names in _NAMES.items() for name in names.split()}


class _Package(ModuleType):
    def __getattr__(self, name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        value = globals()[name] = getattr(
            importlib.import_module(f".{_HOMES[name]}", __name__), name
        )
        return value

    def __setattr__(self, name: str, value: Any) -> None:
        # Importing the folder ``memmap`` would put it in the place of the function.
        if not (name in _HOMES and isinstance(value, ModuleType)):
            super().__setattr__(name, value)

    def __dir__(self) -> list[str]:
        return sorted({*globals(), *__all__})


sys.modules[__name__].__class__ = _Package

if TYPE_CHECKING:
    from tensordict_consolidate.checkpoint import (
        CheckpointMismatchError,
        load_checkpoint,
        save_checkpoint,
    )
    from tensordict_consolidate.common.errors import (
        ChecksumError,
        ForeignDataError,
        FormatError,
        LimitError,
        MetadataError,
        PickleRefusedError,
        TooDeepError,
        TruncatedError,
        UnknownClassError,
        UnstorableError,
        VersionError,
    )
    from tensordict_consolidate.common.future import TensorDictFuture
    from tensordict_consolidate.formats.consolidated import from_consolidated
    from tensordict_consolidate.formats.safetensors import from_safetensors, to_safetensors
    from tensordict_consolidate.formats.streams import read_stream, write_stream
    from tensordict_consolidate.memmap import (
        MemoryMappedTensor,
        append_memmap,
        is_memmap_archive,
        load,
        load_memmap,
        memmap,
        pack_memmap,
        refresh_archive_checksums,
        save,
        unpack_memmap,
    )
    from tensordict_consolidate.persistent import PersistentTensorDict, from_h5, from_zarr
    from tensordict_consolidate.store import (
        LazyStackedTensorDictStore,
        StoreError,
        StoreUnavailableError,
        TensorDictStore,
    )
    from tensordict_consolidate.tables import from_arrow, to_arrow
    from tensordict_consolidate.transport import RankMismatchError

__all__ = [
    "CheckpointMismatchError",
    "ChecksumError",
    "ForeignDataError",
    "FormatError",
    "LazyStackedTensorDictStore",
    "LimitError",
    "MemoryMappedTensor",
    "MetadataError",
    "PersistentTensorDict",
    "PickleRefusedError",
    "RankMismatchError",
    "StoreError",
    "StoreUnavailableError",
    "TensorDictFuture",
    "TensorDictStore",
    "TooDeepError",
    "TruncatedError",
    "UnknownClassError",
    "UnstorableError",
    "VersionError",
    "append_memmap",
    "from_arrow",
    "from_consolidated",
    "from_h5",
    "from_safetensors",
    "from_zarr",
    "is_memmap_archive",
    "load",
    "load_checkpoint",
    "load_memmap",
    "memmap",
    "pack_memmap",
    "read_stream",
    "refresh_archive_checksums",
    "save",
    "save_checkpoint",
    "to_arrow",
    "to_safetensors",
    "unpack_memmap",
    "write_stream",
]
