"""An open HDF5 file."""

from __future__ import annotations

import contextlib
import errno
import io
import json
import os
import re
import shutil
import sys
import time
import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any

import numpy as np
from torch import Size

from tensordict_consolidate.common.arrays.file import ArrayFile, ReadOnlyError
from tensordict_consolidate.common.arrays.format import (
    OUR_ATTRIBUTES,
    STACK_ATTRIBUTE,
    is_plain_text,
)
from tensordict_consolidate.common.arrays.leaf import Leaf
from tensordict_consolidate.common.checks import parse_json
from tensordict_consolidate.common.errors import (
    ForeignDataError,
    KeyPath,
    TruncatedError,
    UnstorableError,
    brief,
    show_key,
)
from tensordict_consolidate.common.extras import extra
from tensordict_consolidate.common.files import identity_of, is_url, local_path, replacing
from tensordict_consolidate.common.sources import Source, open_source
from tensordict_consolidate.hdf5._dataset import Dataset, encode
from tensordict_consolidate.hdf5._forks import close_file, watch_writer
from tensordict_consolidate.hdf5._heap import HeapGuard

if sys.platform != "win32":
    import resource

# Keys keep their order. From version 1.8 on, HDF5 checksums the dtypes and shapes that it stores.
_FILE_OPTIONS = {"track_order": True, "libver": ("v108", "latest")}
_FILTER_OPTIONS = ("compression", "compression_opts", "shuffle")
_MAX_DIMS = 32
# Room for the heaps and the indices that a write may make grow.
_SPARE_BYTES = 1 << 16
# One request fetches this much, since HDF5 reads its metadata in many small pieces.
_REQUEST_BYTES = 1 << 14
# Another process may be just about to close the file. These are the seconds between attempts.
_PAUSES = (0.005,) * 200


class Hdf5File(ArrayFile):
    """Links are followed. Each change is flushed, and is refused if the disk lacks room for it."""

    backend, title, escape = "h5", "HDF5", "%key:"
    reserved = re.compile(r"^\.?\Z|/")
    known_options = (  # noqa: SIM905
        "chunks compression compression_opts dapl dcpl fill_time fletcher32 maxshape rdcc_nbytes "
        "rdcc_nslots rdcc_w0 scaleoffset shuffle track_times"
    ).split()
    encode = staticmethod(encode)

    _source: Source | None = None
    _url: str | None = None
    # The heaps of a file that we have just written need no guard.
    _guard: HeapGuard | None = None

    def open(self, location: Any, writable: bool, *, is_copy: bool = False) -> None:
        source = open_source(local_path(location) if writable else location)
        try:
            if is_url(location):
                buffered = io.BufferedReader(source, _REQUEST_BYTES)
                self.attach(extra("h5py").File(buffered, "r"))
                self._source, self._url, self._guard = source, location, HeapGuard(source)
                weakref.finalize(self, self._file.close)
            else:
                source.close()
                self.attach(_open_path(os.path.abspath(location), writable, is_copy))
        except (KeyError, OSError, OverflowError, RuntimeError, ValueError) as error:
            if getattr(error, "errno", None) is not None:
                raise
            kind = TruncatedError if "truncated" in str(error) else ForeignDataError
            raise kind(source.name, f"it is not a whole HDF5 file ({error})") from error
        self.name = source.name if self._url else self.name
        # HDF5 shares one opening within a process, and so reports the mode of the first.
        if self.is_writable:
            watch_writer(self._file)
        self.is_writable &= writable

    def attach(self, group: Any) -> None:
        if not isinstance(group, extra("h5py").Group):
            raise TypeError(f"backend='h5' takes a group of h5py, not a {type(group).__name__}.")
        self._file, self._pid, self._guard = group.file, os.getpid(), HeapGuard()
        self.root, self.name = group["."], self._file.filename
        self.is_writable, self._identity = self._file.mode != "r", identity_of(self.name)

    def create(
        self, location: Any, fill: Callable[[], None], replace: bool, sync: bool | None
    ) -> None:
        h5py, path = extra("h5py"), os.path.abspath(local_path(location))
        with _naming_errno(path), contextlib.ExitStack() as closing:
            with replacing(location, sync=sync) as draft:
                if not replace and os.path.isfile(path) and os.path.getsize(path):
                    raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), path)
                self.attach(closing.enter_context(h5py.File(draft, "w", **_FILE_OPTIONS)))
                self.transaction(fill)
                if sys.platform == "win32":
                    closing.close()
            # The draft is still open and locked, so no reader or writer has come in between.
            self.attach(h5py.File(path, "r+", **_FILE_OPTIONS))
            self._guard = None
            watch_writer(self._file)

    def close(self) -> None:
        if self._guard is not None:
            self._guard.close()
        if self.root is not None:
            self.root = None
            close_file(self._file)

    def check_open(self) -> None:
        if self.root is not None and not self.root.id.valid:
            self.root = None
        super().check_open()

    def check_writable(self, new_bytes: int = 0) -> None:
        super().check_writable()
        if os.getpid() != self._pid:
            raise ReadOnlyError(
                f"{self.name} was opened before this process was forked, and HDF5 allows one "
                "writer. Send the rows to the process that opened it, or use Zarr."
            )
        # A write that fails half way can cost the whole file.
        if new_bytes and os.path.isfile(self.name):
            room = shutil.disk_usage(self.name).free
            if (
                sys.platform != "win32"
                and (most := resource.getrlimit(resource.RLIMIT_FSIZE)[0]) >= 0
            ):
                room = min(room, most - os.path.getsize(self.name))
            if room < new_bytes + _SPARE_BYTES:
                raise OSError(errno.ENOSPC, f"No room for {new_bytes} more bytes", self.name)

    @contextlib.contextmanager
    def changing(self) -> Iterator[None]:
        with _naming_errno(self.name):
            try:
                yield
            finally:
                if os.getpid() == self._pid:
                    self._file.flush()

    def locate(self, group: Any) -> tuple[Any, str] | None:
        if not self._url and identity_of(self.name) != self._identity:
            return None  # It was replaced, and a worker would read other data than this process.
        path = self._url or os.path.abspath(group.file.filename)
        return (path, group.name) if group.name and (self._url or os.path.isfile(path)) else None

    def names(self, group: Any) -> list[str]:
        h5, found = extra("h5py").h5, list[bytes]()
        try:
            group.id.links.iterate(found.append, idx_type=h5.INDEX_CRT_ORDER)
        except (RuntimeError, ValueError):  # The group does not track that order.
            group.id.links.iterate((found := []).append, idx_type=h5.INDEX_NAME)
        return [name.decode(errors="surrogateescape") for name in found]

    def stamp(self, group: Any, name: str) -> Hashable | None:
        h5g, raw = extra("h5py").h5g, _raw(name)
        try:
            found = h5g.get_objinfo(group.id, raw)
        except (KeyError, OSError, RuntimeError, ValueError):
            # A link that leads nowhere is an entry, and reading it will say so.
            return object() if group.id.links.exists(raw) else None
        return None if found.type == h5g.TYPE else (found.fileno, found.objno)

    def check_current(self, node: Any, stamp: Hashable) -> None:
        if self._source is not None and isinstance(node, extra("h5py").Dataset):
            self._source.check_unchanged()

    def child(self, group: Any, name: str, path: KeyPath) -> Any:
        try:
            node = group[_raw(name)]
            is_group = isinstance(node, extra("h5py").Group)
            is_stored_apart = not is_group and self._url and (node.is_virtual or node.external)
            if is_stored_apart or (self._url and node.id.fileno != self.root.id.fileno):
                return Leaf(self, path, "it lies in another file, and a URL gives only this one")
            if is_group:
                return node
            node.dtype  # noqa: B018  NumPy may have none for it.
        except (KeyError, OSError, RuntimeError, TypeError, ValueError) as error:
            return Leaf(self, path, brief(error, 300))
        return Dataset(self, node, path, self._guard)

    def _read_attribute(self, node: Any, name: str) -> Any:
        if self._guard is None or not node.attrs.get_id(name).dtype.hasobject:
            return node.attrs[name]
        return self._guard.read(node, lambda twin: twin.attrs[name])

    def attribute(self, node: Any, name: str) -> Any:
        if not extra("h5py").h5a.exists(node.id, name.encode()):
            return None
        value = self._read_attribute(node, name)
        value = _raw(value) if isinstance(value, str) else value
        return parse_json(value, self.name) if isinstance(value, bytes) else value.tolist()

    def user_attributes(self, node: Any) -> dict[str, Any]:
        names = [name for name in node.attrs if not str(name).startswith(OUR_ATTRIBUTES)]
        found = {name: self._read_attribute(node, name) for name in names}
        labels = extra("h5py").check_enum_dtype(getattr(node, "dtype", np.dtype(int)))
        return {"enum": labels, **found} if labels else found

    def set_attributes(self, node: Any, attributes: Mapping[str, Any]) -> None:
        for name, value in attributes.items():
            # A string of fixed length lies in the header, where the checksum of HDF5 covers it.
            value = np.bytes_(json.dumps(value)) if isinstance(value, dict) else value
            node.attrs[name] = np.array(value, np.int64) if name == STACK_ATTRIBUTE else value

    @staticmethod
    def keeps_attribute(value: Any) -> bool:
        """Tell whether a value can be an attribute of another file. A reference cannot."""
        if isinstance(value, (dict, extra("h5py").Empty)):
            return not isinstance(value, dict)
        try:
            array = np.asarray(value)
        except ValueError:
            return False
        if array.dtype.kind in "OU":
            return all(map(is_plain_text, np.asarray(value, object).flat))
        return not array.dtype.hasobject

    def check_entry(self, path: KeyPath, shape: Size) -> None:
        if len(shape) > _MAX_DIMS:
            raise UnstorableError(f"Cannot store {show_key(path)}: HDF5 allows 32 dimensions.")

    def add_group(self, group: Any, name: str, attributes: Mapping[str, Any]) -> Any:
        made = group.create_group(name, track_order=True)
        self.set_attributes(made, attributes)
        return made

    @contextlib.contextmanager
    def adding_array(
        self, group: Any, name: str, shape: Size, dtype: np.dtype[Any], attributes: Any
    ) -> Iterator[Any]:
        options = self.options
        if STACK_ATTRIBUTE in attributes or dtype.kind in "OS" or dtype.metadata:
            options = {option: options[option] for option in _FILTER_OPTIONS if option in options}
        # HDF5 has no chunks, and so no filters, for a scalar or an empty dataset.
        if not shape or (0 in shape and "maxshape" not in options):
            options = {}
        dataset = group.create_dataset(name, tuple(shape), dtype, **options)
        self.set_attributes(dataset, attributes)
        yield dataset
        # Left to its destructor, the last write would fail without a word.
        dataset.flush()

    def can_move(self, group: Any, target: Any) -> bool:
        # HDF5 crashes on a move in a group that has been unlinked, and so has no name.
        return bool(group.id.fileno == target.id.fileno and group.name and target.name)

    def move(self, group: Any, name: str, target: Any, new_name: str) -> None:
        self.delete(target, new_name)
        h5py = extra("h5py")
        in_utf8 = h5py.h5p.create(h5py.h5p.LINK_CREATE)
        in_utf8.set_char_encoding(h5py.h5t.CSET_UTF8)
        group.id.links.move(_raw(name), target.id, _raw(new_name), lcpl=in_utf8)

    def delete(self, group: Any, name: str) -> None:
        if group.id.links.exists(_raw(name)):
            group.id.unlink(_raw(name))

    def is_only_name(self, group: Any, name: str) -> bool:
        h5g, dataset = extra("h5py").h5g, group[_raw(name)]
        found = h5g.get_objinfo(group.id, _raw(name), follow_link=False)
        is_own = found.type == h5g.DATASET and found.nlink == 1
        return is_own and not (dataset.is_virtual or dataset.external)


@contextlib.contextmanager
def _naming_errno(path: str) -> Iterator[None]:
    """h5py reports a flush or a close that the system refused as a ``RuntimeError``."""
    try:
        yield
    except RuntimeError as error:
        if found := re.search(r"errno = (\d+)", str(error)):
            raise OSError(int(found[1]), os.strerror(int(found[1])), path) from error
        raise


def _raw(name: str) -> bytes:
    return name.encode(errors="surrogateescape")


def _open_path(path: str, writable: bool, is_copy: bool) -> Any:
    """Open a local file. HDF5 allows one writer or many readers, in this process too."""
    h5py = extra("h5py")
    for pause in _PAUSES:
        try:
            return h5py.File(path, "r+" if writable else "r", **_FILE_OPTIONS)
        except BlockingIOError:
            if is_copy:  # The writer has flushed, so this process can at least read.
                return h5py.File(path, "r", locking=False)
            time.sleep(pause)
        except OSError as error:
            if "locking flag" in str(error) and not writable:
                return h5py.File(path, "r", locking=False)
            if not re.search("already open|SWMR", str(error)):
                raise
            if writable and not is_copy:
                break
            return _open_path(path, False, True) if writable else h5py.File(path, "r", swmr=True)
    cause = (
        f"It is open elsewhere, and has to be closed before {'a write' if writable else 'a read'}"
    )
    raise BlockingIOError(errno.EAGAIN, cause, path)
