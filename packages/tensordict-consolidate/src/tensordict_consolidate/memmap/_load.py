"""The ways to open a directory or an archive."""

from __future__ import annotations

import contextlib
import errno
import os
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from tensordict_consolidate.common.dtypes import CPU
from tensordict_consolidate.common.errors import ForeignDataError, FormatError, PickleRefusedError
from tensordict_consolidate.common.files import PathLike, identity_of, is_url
from tensordict_consolidate.common.mapped import Mode, ReplacedError
from tensordict_consolidate.common.pickles import pickles_allowed
from tensordict_consolidate.memmap._archive import open_archive
from tensordict_consolidate.memmap._directory import Directory
from tensordict_consolidate.memmap._draft import one_writer
from tensordict_consolidate.memmap._files import Files
from tensordict_consolidate.memmap._names import INCOMPLETE, LOCK, META, NEXT
from tensordict_consolidate.memmap._raw import is_writable, regular_size
from tensordict_consolidate.memmap._read import Reader
from tensordict_consolidate.memmap._tensor import check_mode
from tensordict_core import TensorCollection, TensorDict
from tensordict_core.backend import DeviceLike, as_device, can_replace_leaves, replace_leaves
from tensordict_keys import NestedKey, key_path

T = TypeVar("T")

_ATTEMPTS = 20
_ATTEMPTS_WITHOUT_LOCK = 3

load = TensorDict.load
load_memmap = TensorDict.load_memmap


def read_memmap(
    prefix: PathLike,
    device: DeviceLike | None,
    non_blocking: bool,
    out: TensorCollection | None,
    subpath: NestedKey | None,
    mode: Mode,
    num_threads: int,
    allow_pickle: bool | None,
    verify: bool,
) -> Any:
    """Do the work of ``TensorDict.load_memmap``."""
    check_mode(mode)
    wanted, pickles = as_device(device), pickles_allowed(allow_pickle)
    if out is not None:
        if wanted is not None and out._device not in (None, wanted):
            raise ValueError(f"device={wanted} is not the device of out, {out._device}.")
        wanted = wanted or out._device
        if not out.is_memmap():
            out._check_unlocked()
    only = () if subpath is None else tuple(key_path(subpath))
    if isinstance(subpath, str):
        only = tuple(filter(None, subpath.split("/")))
    on_meta = wanted is not None and wanted.type == "meta"
    # Under FakeTensorMode, that is the class of every new tensor.
    is_blank = on_meta or type(torch.empty(0, device=CPU)) is not torch.Tensor
    if is_blank or wanted not in (None, CPU):
        mode = "r"

    def read(files: Files) -> Any:
        if is_blank:
            files.device = wanted or CPU
        td = Reader(files, verify, str(files.device) if is_blank else None).tree(only)
        if isinstance(files, Directory) and files.has_read_only:
            message = f"{files.home} has read-only files, so writes stay in memory, as with load()."
            warnings.warn(message, RuntimeWarning, stacklevel=5)
        return td

    td = with_files(read, prefix, mode, pickles, num_threads)
    if wanted not in (None, CPU) and not is_blank:
        td = td.to(wanted, non_blocking=non_blocking)
    return td if out is None else _load_into(out, td, prefix)


def open_memmap(
    prefix: PathLike, *, verify: bool = False, allow_pickle: bool = False, outline: bool = False
) -> tuple[Any, int | None, bool]:
    """Open a directory or an archive for reading only.

    Args:
        prefix: Its path, or the URL of an archive.
        verify: Read all the data, and compare it with its checksums.
        allow_pickle: Load objects that are stored as pickles, which can run any code.
        outline: Give tensors without data.

    Returns:
        The tensordict, our format version (``None`` if the PyPI release wrote it), and whether its
        data has checksums.
    """

    def read(files: Files) -> tuple[Any, int | None, bool]:
        reader = Reader(files, verify, "meta" if outline else None)
        return reader.tree(), reader.version, files.has_checksums or any(reader.checksums.values())

    return with_files(read, prefix, "r", allow_pickle)


def with_files(
    read: Callable[[Files], T], prefix: PathLike, mode: Mode, allow_pickle: bool, threads: int = 0
) -> T:
    """Run ``read`` on one whole version of what is stored, whatever writers do meanwhile."""
    while is_url(prefix) or os.path.isfile(prefix):
        with (
            contextlib.suppress(ReplacedError),
            open_archive(prefix, mode, allow_pickle, threads) as archive,
        ):
            return read(archive)
    root, failed = os.path.abspath(prefix), None
    for attempt in range(_ATTEMPTS):
        with contextlib.ExitStack() as stack:
            may_lock = attempt >= _ATTEMPTS_WITHOUT_LOCK and _may_lock(root)
            if may_lock:
                stack.enter_context(one_writer(root))
            where, before = _current(root)
            try:
                if before is None:
                    raise _nothing_at(root)
                # While it is open, no later file can take the number of this one.
                stack.callback(os.close, descriptor := os.open(f"{where}/{META}", os.O_RDONLY))
                result = read(Directory(where, mode, allow_pickle))
            except (FormatError, OSError) as error:
                # A writer can cause an error once, but hardly the same one twice.
                is_same = (_current(root), str(error)) == failed
                if may_lock or is_same or isinstance(error, PickleRefusedError):
                    raise
                failed = (where, before), str(error)
            else:
                if _current(root)[1] == before == identity_of(descriptor):
                    return result
    raise ForeignDataError(root, "it kept changing while it was being opened")


def _may_lock(root: str) -> bool:
    return is_writable(root) or is_writable(f"{root}/{LOCK}")


def _current(root: str) -> tuple[str, object]:
    """Return where the tree of a directory lies now, and the identity of its metadata."""
    for where in (f"{root}/{NEXT}", root):
        if regular_size(f"{where}/{META}") is not None:
            return where, identity_of(f"{where}/{META}")
    return root, None


def _nothing_at(root: str) -> Exception:
    if os.path.lexists(f"{root}/{INCOMPLETE}"):
        return ForeignDataError(root, "a write to it was interrupted, or is still going on")
    return FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), f"{root}/{META}")


def _load_into(out: TensorCollection, td: TensorCollection, prefix: PathLike) -> Any:
    if not can_replace_leaves(out, td):
        raise ValueError(
            f"Cannot load {prefix}, a {type(td).__name__} of batch size {list(td.batch_size)}, "
            f"into this {type(out).__name__}."
        )
    # A typed class refuses here the keys that it does not have.
    type(out)._adopt(td)
    replace_leaves(out, td)
    if out._locked:
        out._lock()
    return out
