"""The ways to open a directory."""

from __future__ import annotations

import errno
import os
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from tensordict_consolidate.common.dtypes import CPU
from tensordict_consolidate.common.errors import ForeignDataError, FormatError
from tensordict_consolidate.common.files import PathLike
from tensordict_consolidate.common.mapped import Mode
from tensordict_consolidate.memmap._assemble import Builder, map_leaves, meta_leaves
from tensordict_consolidate.memmap._names import FIELDS, INCOMPLETE, META, NEXT
from tensordict_consolidate.memmap._placement import check_mode
from tensordict_consolidate.memmap._read import Reader
from tensordict_consolidate.memmap._save import check_robust_key
from tensordict_consolidate.memmap._tree import Folder, Kind, Level
from tensordict_consolidate.memmap._verify import has_checksums, verify_leaves
from tensordict_core import TensorCollection
from tensordict_core.backend import (
    DeviceLike,
    as_device,
    can_replace_leaves,
    is_branch,
    replace_leaves,
)
from tensordict_keys import NestedKey, key_path

T = TypeVar("T")

_ATTEMPTS = 20


def load_memmap(
    prefix: PathLike,
    device: DeviceLike | None = None,
    non_blocking: bool = False,
    *,
    out: TensorCollection | None = None,
    robust_key: bool | None = True,
    subpath: NestedKey | None = None,
    mode: Mode = None,
    allow_pickle: bool | None = None,
    verify: bool = False,
) -> Any:
    """Open a directory that :func:`memmap` or :func:`save` wrote. No tensor data is read.

    This is :meth:`tensordict.TensorDictBase.load_memmap`, which says more.

    Args:
        prefix: The directory.
        device: Copy the tensors there. ``"meta"`` gives only their shapes and dtypes.
        non_blocking: Do not wait for those copies.
        out: Put the entries into this container, and return it.
        robust_key: Keys are always escaped in file names, so false raises ``ValueError``.
        subpath: Load only this nested tensordict.
        mode: ``"r+"`` if in-place writes must reach the files, ``"r"`` if they must not.
        allow_pickle: Load objects that are stored as pickles, which can run any code.
        verify: Read all the data, and compare it with its checksums.

    Raises:
        FileNotFoundError: If nothing was saved there.
        FormatError: If the directory is damaged or incomplete, or holds a pickle that is not
            allowed.
        UnknownClassError: If it names a tensorclass that is not defined.

    Examples:
        >>> import torch
        >>> from tensordict import TensorDict, load_memmap
        >>> _ = TensorDict(head={"bias": torch.zeros(2)}).save("model", checksum=True)
        >>> load_memmap("model", subpath="head", verify=True)["bias"]
        MemoryMappedTensor([0., 0.])
    """
    check_robust_key(robust_key)
    check_mode(mode)
    wanted = as_device(device)
    if out is not None:
        if wanted is not None and out._device not in (None, wanted):
            raise ValueError(f"device={wanted} is not the device of out, {out._device}.")
        wanted = wanted or out._device
        if not out.is_memmap():
            out._check_unlocked()
    only = _keys_of(subpath)
    on_meta, pickles = wanted is not None and wanted.type == "meta", bool(allow_pickle)

    def read(root: str) -> Any:
        tree, rest = _subtree(Reader(root, pickles, verify, only).tree(), only, root)
        if verify:
            verify_leaves(tree, root)
        if on_meta:
            td = Builder(meta_leaves(tree, root), root, False, torch.device("meta")).build(tree)
        else:
            td = Builder(map_leaves(tree, root, mode), root, mode != "r", CPU, pickles).build(tree)
        if rest and not is_branch(td := td.get(rest)):
            raise _no_subtree(only, root)
        return td

    td = _consistently(read, prefix)
    if wanted not in (None, CPU) and not on_meta:
        td = td.to(wanted, non_blocking=non_blocking)
    return td if out is None else _load_into(out, td, prefix)


load = load_memmap


def open_memmap(
    prefix: PathLike, *, verify: bool = False, allow_pickle: bool = False
) -> tuple[Any, int | None, bool]:
    """Open a directory for reading only, without the classes that it names.

    Args:
        prefix: The directory.
        verify: Read all the data, and compare it with its checksums.
        allow_pickle: Load objects that are stored as pickles, which can run any code.

    Returns:
        The tensordict, our format version (``None`` if the PyPI release wrote it), and whether its
        data has checksums.

    Raises:
        FormatError: As for :func:`load_memmap`.
    """

    def read(root: str) -> tuple[Any, int | None, bool]:
        tree = Reader(root, allow_pickle, verify).tree()
        if verify:
            verify_leaves(tree, root)
        td = Builder(map_leaves(tree, root, "r"), root, False, needs_classes=False).build(tree)
        return td, tree.version if isinstance(tree, Level) else None, any(has_checksums(tree))

    return _consistently(read, prefix)


def _consistently(read: Callable[[str], T], prefix: PathLike) -> T:
    """Run ``read`` on the directory until no writer has come between its start and its end."""
    root = os.path.abspath(prefix)
    for _ in range(_ATTEMPTS):
        before = _generation(root)
        try:
            if before == (None, None):
                _refuse_missing(root)
            result = read(root if before[0] is None else os.path.join(root, NEXT))
        except (FormatError, OSError):
            if _generation(root) == before:
                raise
        else:
            if _generation(root) == before:
                return result
    raise ForeignDataError(root, "it kept changing while it was being opened")


def _generation(root: str) -> tuple[object, object]:
    """Return what changes with every write: the marks of a pending tree and of the current one."""
    pending = _mark(os.path.join(root, NEXT, META))
    return pending, None if pending else _mark(os.path.join(root, META))


def _mark(file: str) -> tuple[int, int, int] | None:
    try:
        found = os.stat(file)
    except (FileNotFoundError, NotADirectoryError):
        return None
    return found.st_ino, found.st_mtime_ns, found.st_size


def _refuse_missing(root: str) -> None:
    if os.path.isfile(root):
        raise ForeignDataError(root, "it is a file, and a memmap directory was expected")
    if not os.path.lexists(os.path.join(root, INCOMPLETE)):
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), os.path.join(root, META))


def _keys_of(subpath: NestedKey | None) -> tuple[str, ...]:
    if isinstance(subpath, str):
        return tuple(part for part in subpath.split("/") if part)
    return () if subpath is None else tuple(key_path(subpath))


def _subtree(tree: Folder, keys: tuple[str, ...], root: str) -> tuple[Folder, tuple[str, ...]]:
    """Return the folder that ``keys`` lead to, and the keys that remain below a lazy stack."""
    for depth, key in enumerate(keys):
        entry: Any = tree
        while isinstance(entry, Level) and entry.kind is Kind.TENSORCLASS:
            entry = entry.entries[FIELDS]
        if isinstance(entry, Level) and entry.kind is Kind.LAZY:
            members = {str(number): member for number, member in entry.entries.items()}
            if key not in members:
                return entry, keys[depth:]
            entry = members[key]
        elif isinstance(entry, Level):
            entry = entry.entries.get(key)
        if not isinstance(entry, Level) or entry.kind in (Kind.JAGGED, Kind.UNBATCHED):
            raise _no_subtree(keys, root)
        tree = entry
    return tree, ()


def _no_subtree(keys: tuple[str, ...], root: str) -> ValueError:
    return ValueError(f"{root} has no nested tensordict at the subpath {keys}.")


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
