"""An open Zarr store: a local directory, or any store object of zarr."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import json
import os
import re
import time
import warnings
import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from torch import Size

from tensordict_consolidate.common.arrays.file import ArrayFile
from tensordict_consolidate.common.arrays.format import OUR_ATTRIBUTES, Encoded
from tensordict_consolidate.common.arrays.leaf import Leaf
from tensordict_consolidate.common.checks import refuse_lfs_pointer
from tensordict_consolidate.common.errors import (
    FormatError,
    KeyPath,
    UnstorableError,
    brief,
    show_key,
)
from tensordict_consolidate.common.extras import extra
from tensordict_consolidate.common.files import drafting, identity_of, local_path, lock_file, remove
from tensordict_consolidate.zarr._array import ZarrArray, chunks_for, encode
from tensordict_consolidate.zarr._directory import (
    metadata_of,
    open_directory,
    put_in_place,
    replacing_store,
)

_POSITION_ATTRIBUTE = "__tensordict_position__"
# A chunk is read and written whole, and each is a file. A string counts as this many bytes.
_CHUNK_BYTES, _STRING_BYTES = 1 << 19, 512
_MAX_NAME_BYTES = 255
# The directories that a write of this process has locked, perhaps through another handle.
_locked: set[Path] = set()


class ZarrStore(ArrayFile):
    """Consolidated metadata is never trusted, and is dropped before it would become stale."""

    backend, title, escape = "zarr", "Zarr", "%key="
    keeps_replaced_nodes = False
    reserved = re.compile(r"^(\.*|(?i:zarr\.json)|\.z(array|group|attrs|metadata))\Z|[/\\]")
    known_options = (  # noqa: SIM905
        "chunk_key_encoding chunks compressors config filters serializer shards"
    ).split()

    _folder: Path | None = None
    _release: Callable[[], object] | None = None
    # Entries are listed in the order of their positions. Those of a draft count from 1.
    _position, _is_draft = 0, False

    def open(self, location: Any, writable: bool, *, is_copy: bool = False) -> None:
        folder = _folder_of(location)
        self.name = str(location if folder is None else folder)
        self._hold(folder, writable)
        try:
            self._use(location if folder is None else folder, "r+" if writable else "r")
        except Exception as error:
            self.close()
            raise self.unreadable((), brief(error, 300)) from error

    def attach(self, group: Any) -> None:
        if not isinstance(group, extra("zarr").Group):
            raise TypeError(f"backend='zarr' takes a group of zarr, not a {type(group).__name__}.")
        self.open(group.store, not group.read_only)
        self.root = self._group(group.path)

    def _hold(self, folder: Path | None, writable: bool) -> None:
        """Keep the directory open. The lock of a writer keeps it from being replaced."""
        self._folder = folder
        if folder is not None:
            held = open_directory(folder, *["LOCK_SH"] * writable)
            if held is not None:
                self._release = weakref.finalize(self, os.close, held)
            self._identity = identity_of(str(folder) if held is None else held)

    def _use(self, store: Any, mode: str) -> None:
        self._top = extra("zarr").open_group(store, mode=mode, use_consolidated=False)
        self.root, self.is_writable = self._top, mode != "r"
        self._folds_case = self._folder is not None and (self._folder / "ZARR.JSON").exists()

    def create(
        self, location: Any, fill: Callable[[], None], replace: bool, sync: bool | None
    ) -> None:
        self._is_draft = True
        if (folder := _folder_of(location)) is None:
            self.name = str(location)
            self._use(location, "w" if replace else "w-")
            self.transaction(fill)
        else:
            if (stamp := _stamp_of(folder)) is not None and stamp[2] is not None:
                raise FileExistsError(f"{folder} is one Zarr array, and not a group.")
            folder.parent.mkdir(parents=True, exist_ok=True)
            with drafting(folder, folder) as draft:
                with replacing_store(folder, draft, replace, sync):
                    self.name, self._folder = str(folder), draft
                    self._use(draft, "a")
                    self.transaction(fill)
                self.open(folder, True)
        self._is_draft = False

    def close(self) -> None:
        self.root = None
        if self._release is not None:
            self._release()

    @contextlib.contextmanager
    def changing(self) -> Iterator[None]:
        with warnings.catch_warnings(), contextlib.ExitStack() as stack:
            # It is about our opaque bytes. A store that only appends has the second.
            warnings.filterwarnings("ignore", "The data type .* does not have a Zarr V3|Duplicate")
            # Two processes that write other rows of one chunk would undo each other.
            if self._folder is not None and self._folder not in _locked and not self._is_draft:
                self.check_current(None, None)
                stack.enter_context(lock_file(self._folder / f"{self.pending}.lock"))
                _locked.add(self._folder)
                stack.callback(_locked.remove, self._folder)
            yield

    def locate(self, group: Any) -> tuple[Any, str] | None:
        return None if self._folder is None else (str(self._folder), group.path)

    def _group(self, path: str, consolidated: bool | None = False) -> Any:
        """Open a group anew: zarr keeps the metadata that it has read."""
        mode = "r+" if self.is_writable else "r"
        return extra("zarr").open_group(
            self._top.store, path=path, mode=mode, use_consolidated=consolidated
        )

    def _path(self, group: Any, name: str = "") -> Path:
        assert self._folder is not None
        return self._folder.joinpath(group.path, name)

    def names(self, group: Any) -> list[str]:
        if self._folder is None:
            members = self._group(group.path).members()
            positions = {name: _position_of(node.attrs) for name, node in members}
        else:
            stamps = {name: self.stamp(group, name) for name in os.listdir(self._path(group))}
            positions = {name: stamp[0] for name, stamp in stamps.items() if stamp}
        return sorted(positions, key=lambda name: (positions[name], name))

    def stamp(self, group: Any, name: str) -> Any:
        if self._folder is None:
            node = group if name == "." else self._top.get(f"{group.path}/{name}")
            # Nothing tells whether an array is still the same, so it is opened each time.
            is_group = isinstance(node, type(group))
            return None if node is None else f"/{node.path}" if is_group else object()
        if self._folds_case and name != "." and name not in os.listdir(self._path(group)):
            return None
        return _stamp_of(self._path(group, name))

    def check_current(self, node: Any, stamp: Hashable) -> None:
        if self._folder is None or self.root is None or self._is_draft:
            return
        is_same = node is None or _stamp_of(self._path(node)) == stamp
        if not is_same or identity_of(str(self._folder)) != self._identity:
            what = f"its entry {node.path!r}" if node is not None and node.path else "it"
            raise FormatError(self.name, f"{what} was replaced or removed. Open the store again")

    def child(self, group: Any, name: str, path: KeyPath) -> Any:
        try:
            node = self._top[f"{group.path}/{name}"]
        except Exception as error:  # Such as for a codec or a dtype that zarr does not know.
            return Leaf(self, path, brief(error, 300))
        return node if isinstance(node, type(group)) else ZarrArray(self, node, path)

    def unreadable(self, path: KeyPath, cause: str) -> FormatError:
        if self._folder is not None:
            cause = cause if metadata_of(self._folder) else "the directory has no zarr.json"
            folder = self._folder.joinpath(*[self.name_of(str(key)) for key in path])
            for file in folder.rglob("*") if path else folder.glob("zarr.json"):
                with contextlib.suppress(OSError), file.open("rb") as opened:
                    refuse_lfs_pointer(opened.read(64), file)
        return super().unreadable(path, cause)

    def attribute(self, node: Any, name: str) -> Any:
        return node.attrs.get(name)

    def user_attributes(self, node: Any) -> dict[str, Any]:
        found = {k: v for k, v in node.attrs.items() if not k.startswith(OUR_ATTRIBUTES)}
        dims = getattr(node.metadata, "dimension_names", None)
        return {"dimension_names": list(dims), **found} if dims else found

    def set_attributes(self, node: Any, attributes: Mapping[str, Any]) -> None:
        self._drop_consolidated()
        node = self._group(node.path) if isinstance(node, type(self._top)) else node
        node.attrs.put({**node.attrs, **_as_json(attributes)})

    @staticmethod
    def keeps_attribute(value: Any) -> bool:
        """Tell whether JSON can hold a value."""
        try:
            return _as_json([value]) is not None
        except (TypeError, AttributeError):
            return False

    def _drop_consolidated(self) -> None:
        if not self._is_draft and self._group("", None).metadata.consolidated_metadata is not None:
            top = self._group("")
            top.attrs.put(dict(top.attrs))
            if self._folder is not None:
                remove(self._folder / ".zmetadata")

    def encode(self, values: list[Any], size: Size | None, path: KeyPath) -> Encoded:
        return encode(values, size, path, self.allow_pickle)

    def check_entry(self, path: KeyPath, shape: Size) -> None:
        if any(len(self.name_of(str(key)).encode()) > _MAX_NAME_BYTES for key in path):
            raise UnstorableError(f"Cannot store {show_key(path)}: it is too long for a file name.")

    def _placed(self, attributes: Mapping[str, Any]) -> dict[str, Any]:
        # The clock puts an entry after all others, without a look at them.
        self._position = max(self._position + 1, 0 if self._is_draft else time.time_ns() // 1000)
        return {**_as_json(attributes), _POSITION_ATTRIBUTE: self._position}

    def add_group(self, group: Any, name: str, attributes: Mapping[str, Any]) -> Any:
        return group.create_group(name, attributes=self._placed(attributes))

    @contextlib.contextmanager
    def adding_array(
        self, group: Any, name: str, shape: Size, dtype: np.dtype[Any], attributes: Any
    ) -> Iterator[Any]:
        item_bytes = _STRING_BYTES if dtype.hasobject else dtype.itemsize
        chunks = chunks_for(shape, item_bytes, _CHUNK_BYTES)
        options: dict[str, Any] = {"compressors": None, "chunks": chunks}
        if dtype.kind == "c":  # zarr would take a chunk of negative zeros for an empty one.
            options["config"] = {"write_empty_chunks": True}
        is_tensor = not dtype.hasobject and "__tensordict_non_tensor__" not in attributes
        for option, value in self.options.items():
            if option in ("chunks", "shards") and isinstance(value, (int, tuple, list)):
                leading = [value] if isinstance(value, int) else list(value)
                value = (*leading, *[max(n, 1) for n in shape[len(leading) :]])[: len(shape)]
            is_for_rows = option in ("chunks", "shards") and (is_tensor or dtype.hasobject)
            if option == "compressors" or (shape and (is_tensor or is_for_rows)):
                options[option] = value
        if "shards" in options and "chunks" not in self.options:
            options["chunks"] = "auto"
        kind = str if dtype.hasobject else dtype
        attributes = self._placed(attributes)
        try:
            yield group.create_array(
                name, shape=tuple(shape), dtype=kind, attributes=attributes, **options
            )
        except BaseException:
            # zarr goes on with the other chunks, which would bring a removed draft back.
            extra("zarr").core.sync.sync(_other_tasks())
            raise

    def can_move(self, group: Any, target: Any) -> bool:
        return self._folder is not None

    def move(self, group: Any, name: str, target: Any, new_name: str) -> None:
        old, new = self._path(group, name), self._path(target, new_name)
        if os.path.lexists(new) and self.stamp(target, new_name) is None:
            raise FileExistsError(f"{new} is in the way: it is no entry, or differs only in case.")
        self._drop_consolidated()
        if name != self.pending:
            self.set_attributes(self._top[f"{group.path}/{name}"], self._placed({}))
        put_in_place(old, new, self._path(target, f"{self.pending}.old"), os.path.lexists(new))

    def delete(self, group: Any, name: str) -> None:
        if name != self.pending:
            self._drop_consolidated()
        if self._folder is None:
            if self.stamp(group, name):
                del self._top[f"{group.path}/{name}"]
            return
        remove(self._path(group, self.pending))
        if name != self.pending:  # It goes at once, and not file by file.
            os.rename(self._path(group, name), self._path(group, self.pending))
            remove(self._path(group, self.pending))

    def is_only_name(self, group: Any, name: str) -> bool:
        return self._folder is None or not self._path(group, name).is_symlink()


async def _other_tasks() -> None:
    await asyncio.gather(*asyncio.all_tasks() - {asyncio.current_task()}, return_exceptions=True)


def _folder_of(location: Any) -> Path | None:
    """Return the directory that a path or a store object stands for, if any."""
    zarr = extra("zarr")
    if isinstance(location, zarr.abc.store.Store):
        return location.root.resolve() if isinstance(location, zarr.storage.LocalStore) else None
    return Path(os.path.realpath(local_path(location)))


def _stamp_of(folder: Path) -> tuple[int, Hashable, Hashable | None] | None:
    """A group stays the same when its attributes change. An array may have been resized."""
    if (metadata := metadata_of(folder)) is not None:
        with contextlib.suppress(FileNotFoundError):
            status = os.stat(metadata)
            version = status.st_ino, status.st_mtime_ns, status.st_ctime_ns, status.st_size
            position, is_group = _summary(metadata, version)
            return position, identity_of(str(folder)), None if is_group else version
    return None


@functools.lru_cache(1 << 14)
def _summary(metadata: str, version: Hashable) -> tuple[int, bool]:
    """Return the position of a node, and whether it is a group. zarr will report any damage."""
    with contextlib.suppress(ValueError, AttributeError, RecursionError):
        found = json.loads(Path(metadata).read_bytes())
        return _position_of(found.get("attributes", {})), "shape" not in found
    return 0, False


def _position_of(attributes: Any) -> int:
    position = attributes.get(_POSITION_ATTRIBUTE)
    return position if type(position) is int else 0


def _as_json(value: Any) -> Any:
    """Return attributes with the arrays and the bytes that HDF5 gives as lists and strings."""
    text = json.dumps(value, default=lambda x: x.decode() if isinstance(x, bytes) else x.tolist())
    return json.loads(text)
