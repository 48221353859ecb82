"""The ways to put a tensordict into a directory, or into anonymous shared memory."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

from torch import nn

from tensordict_consolidate.common.files import PathLike
from tensordict_consolidate.common.future import in_background
from tensordict_consolidate.common.mapped import FileOrigin, origin_of
from tensordict_consolidate.common.streaming import Progress
from tensordict_consolidate.memmap._assemble import Builder, map_leaves, share_leaves
from tensordict_consolidate.memmap._describe import describe
from tensordict_consolidate.memmap._write import Options, Writer
from tensordict_core import TensorCollection
from tensordict_core.backend import is_branch, replace_leaves


def memmap(
    data: TensorCollection,
    prefix: PathLike | None = None,
    copy_existing: bool = False,
    *,
    num_threads: int = 0,
    return_early: bool = False,
    existsok: bool = True,
    robust_key: bool | None = True,
    atomic: bool = False,
    checksum: bool = False,
) -> Any:
    """Write ``data`` to a directory, and return a locked tensordict that maps the files.

    This is :meth:`tensordict.TensorDictBase.memmap`, which says more.

    Args:
        data: Any tensordict or tensorclass.
        prefix: The directory. By default ``data.saved_path``, or else anonymous shared memory.
        copy_existing: Allow tensors that are mapped from other files to be copied.
        num_threads: Write this many files at a time.
        return_early: With more than one thread, return a ``TensorDictFuture``.
        existsok: Allow the files of an earlier save to be replaced.
        robust_key: Keys are always escaped in file names, so false raises ``ValueError``.
        atomic: Keep the old data until the new is complete and synced.
        checksum: Store checksums for ``load_memmap(verify=True)``.

    Raises:
        UnstorableError: If an entry cannot be stored. No file has changed then.
        RuntimeError: If ``copy_existing`` or ``existsok`` forbids the write.
        OSError: If a file cannot be written.

    Examples:
        >>> import torch
        >>> import tensordict
        >>> mapped = tensordict.memmap(tensordict.TensorDict(x=torch.zeros(2)), "data")
        >>> mapped["x"][0] = 1
        >>> tensordict.load_memmap("data")["x"]
        MemoryMappedTensor([1., 0.])
    """
    options = Options(copy_existing, existsok, num_threads, atomic, checksum)
    return _start(_job(data, prefix, options, robust_key), num_threads, return_early)


def save(
    data: TensorCollection,
    prefix: PathLike | None = None,
    copy_existing: bool = False,
    *,
    num_threads: int = 0,
    return_early: bool = False,
    robust_key: bool | None = True,
    atomic: bool = True,
    checksum: bool = False,
) -> Any:
    """Act as :func:`memmap`, but keep the old data until the new is complete and on the disk.

    The arguments and the other errors are those of :func:`memmap`. An earlier save is always
    replaced.

    Raises:
        ValueError: If ``atomic`` is false.
    """
    if not atomic:
        raise ValueError("save() is always atomic. For atomic=False, call memmap().")
    has_directory = prefix is not None or data._directory is not None
    options = Options(copy_existing, True, num_threads, has_directory, checksum)
    return _start(_job(data, prefix, options, robust_key), num_threads, return_early)


def memmap_(
    data: TensorCollection,
    prefix: PathLike | None,
    copy_existing: bool,
    *,
    num_threads: int,
    return_early: bool,
    existsok: bool,
    robust_key: bool | None,
    atomic: bool,
    checksum: bool,
) -> Any:
    """Act as :func:`memmap`, but replace the tensors of ``data``, lock it and return it.

    The arguments and the other errors are those of :func:`memmap`.

    Raises:
        RuntimeError: If it holds a module's parameters, or is in an HDF5 file or a store.
    """
    _check_holds_its_leaves(data)
    options = Options(copy_existing, existsok, num_threads, atomic, checksum)
    write = _job(data, prefix, options, robust_key, in_place=True)

    def job() -> TensorCollection:
        replace_leaves(data, write())
        data._lock()
        return data._on_exit(None)

    return _start(job, num_threads, return_early)


def memmap_like(
    data: TensorCollection,
    prefix: PathLike | None,
    copy_existing: bool,
    *,
    existsok: bool,
    num_threads: int,
    return_early: bool,
    robust_key: bool | None,
) -> Any:
    """Act as :func:`memmap`, with zeros in place of the values of the tensors.

    A file that exists keeps its content if its dtype and its rows fit. The arguments and errors are
    those of :func:`memmap`.
    """
    options = Options(copy_existing, existsok, num_threads, reopen=True)
    return _start(
        _job(data, prefix, options, robust_key, with_data=False), num_threads, return_early
    )


def allocate_memmap(
    model: TensorCollection, prefix: PathLike | None = None, *, existsok: bool = True
) -> Any:
    """Act as ``memmap_like``, but give zeros even where there are files already.

    Args:
        model: Gives the keys, shapes and dtypes. Its tensors may be on the meta device.
        prefix: The directory, or ``None`` for memory that has no file.
        existsok: Allow the files of an earlier save to be replaced.

    Raises:
        UnstorableError: If an entry cannot be stored. No file has changed then.
        RuntimeError: If ``existsok`` forbids the write.
    """
    return _job(model, prefix, Options(existsok=existsok), True, with_data=False)()


def write_memmap(
    data: TensorCollection, prefix: PathLike, *, checksum: bool = False, progress: Progress = None
) -> None:
    """Write any container to a directory atomically, in bounded memory, and map nothing.

    Args:
        data: Any tensordict or tensorclass.
        prefix: The directory.
        checksum: Store checksums for ``load_memmap(verify=True)``.
        progress: Called with the number of bytes after each write.

    Raises:
        UnstorableError: If an entry cannot be stored. No file has changed then.
        OSError: If a file cannot be written.
    """
    options = Options(copy_existing=True, atomic=True, checksum=checksum, progress=progress)
    Writer(describe(data, with_data=True), os.path.abspath(prefix), options).run()


def check_robust_key(robust_key: bool | None) -> None:
    """Refuse the old mode in which a key was used as a file name unchanged."""
    if robust_key is not None and not robust_key:
        raise ValueError(
            "robust_key=False is not supported: keys are always escaped in file names. "
            "Directories with unescaped names load without it."
        )


def _start(job: Callable[[], Any], num_threads: int, return_early: bool) -> Any:
    return in_background(job) if return_early and num_threads > 1 else job()


def _job(
    data: TensorCollection,
    prefix: PathLike | None,
    options: Options,
    robust_key: bool | None,
    with_data: bool = True,
    in_place: bool = False,
) -> Callable[[], Any]:
    """Check the input now, and return the function that does the work."""
    check_robust_key(robust_key)
    if prefix is None and with_data:
        prefix = data._directory
    tree = describe(data, with_data)
    if prefix is None:
        if options.atomic or options.checksum:
            raise ValueError("atomic=True and checksum=True need a directory: pass prefix.")
        return lambda: _locked(Builder(share_leaves(tree, in_place), None, False).build(tree))
    root = os.path.abspath(prefix)
    if root.endswith(".tdz"):
        raise ValueError(f"Cannot write {root}: archives are not supported. Name a directory.")
    writer = Writer(tree, root, options)

    def job() -> Any:
        writer.run()
        kept = {
            leaf: old for leaf, old in writer.kept.items() if _is_mapped_as(old, root, leaf.file)
        }
        return _locked(Builder(map_leaves(tree, root, None, kept), root, True).build(tree))

    return job


def _is_mapped_as(tensor: Any, root: str, file: str) -> bool:
    origin = origin_of(tensor)
    return isinstance(origin, FileOrigin) and origin.is_at(os.path.join(root, file))


def _locked(td: TensorCollection) -> Any:
    td._lock()
    return td


def _check_holds_its_leaves(node: TensorCollection) -> None:
    if node._remote or isinstance(node, nn.Module):
        raise RuntimeError(
            f"Cannot build a memmap TensorDict in-place from a {type(node).__name__}. "
            "Use memmap() instead."
        )
    for part in node._parts().values():
        if is_branch(part):
            _check_holds_its_leaves(part)
