"""The ways to put a tensordict into a directory, an archive or anonymous shared memory."""

from __future__ import annotations

import dataclasses
import os
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, Literal, TypeAlias

from torch import nn

from tensordict_consolidate.common.files import PathLike
from tensordict_consolidate.common.future import in_background, wait_for_devices
from tensordict_consolidate.common.mapped import Mode, spare_mappings
from tensordict_consolidate.memmap._anonymous import Anonymous
from tensordict_consolidate.memmap._append import refuse_outgrown
from tensordict_consolidate.memmap._archive import open_archive, write_archive
from tensordict_consolidate.memmap._directory import FEW_FILES, Directory, too_many_files
from tensordict_consolidate.memmap._draft import drafted
from tensordict_consolidate.memmap._names import META
from tensordict_consolidate.memmap._plan import Maker, Plan
from tensordict_consolidate.memmap._raw import exists_error
from tensordict_consolidate.memmap._read import Reader
from tensordict_consolidate.memmap._tensor import absolute
from tensordict_consolidate.memmap._write import Options, Writer
from tensordict_core import TensorCollection
from tensordict_core.backend import levels, replace_leaves

# The method that was called. "convert" writes as "save" does, and returns nothing.
Call: TypeAlias = Literal["memmap", "memmap_", "memmap_like", "save", "convert"]


def memmap(data: TensorCollection, *args: Any, **options: Any) -> Any:
    """Call :meth:`data.memmap <tensordict.TensorDictBase.memmap>`, for any container."""
    return data.memmap(*args, **options)


def save(data: TensorCollection, *args: Any, **options: Any) -> Any:
    """Call :meth:`data.save <tensordict.TensorDictBase.save>`, for any container."""
    return data.save(*args, **options)


def convert_to_memmap(data: TensorCollection, path: PathLike, **options: Any) -> None:
    """Write any container to a directory or an archive, in bounded memory, and map nothing."""
    write_memmap("convert", data, path, copy_existing=True, **options)


def write_memmap(call: Call, data: TensorCollection, prefix: PathLike | None, **given: Any) -> Any:
    """Do the work of a method of core. The input is checked before any thread starts."""
    options = Options(**given)
    if call == "memmap_":
        _check_holds_its_leaves(data)
    if prefix is None and call != "memmap_like":
        prefix, options = data._directory, dataclasses.replace(options, amends=True)
    root = None if prefix is None else absolute(prefix)
    is_archive = options.archive
    if is_archive is None:
        is_archive = root is not None and root.lower().endswith(".tdz") and not os.path.isdir(root)
    if options.compression is not None and not is_archive:
        raise ValueError("compression needs an archive: pass archive=True, or a path in '.tdz'.")
    plan, make = _planned(call, data, root, not is_archive)
    if root is None:
        if is_archive or options.checksum:
            raise ValueError("archive=True and checksum=True need a path: pass prefix.")
        job: Callable[[], Any] = partial(_to_anonymous, plan, make, call)
    else:
        write = _to_archive if is_archive else _to_directory
        job = partial(write, call, data, root, options, plan, make, Writer(plan, options))

    def finish() -> Any:
        result = job()
        if call == "memmap_":
            replace_leaves(data, result)
            data._lock()
            return data._on_exit(None)
        if result is not None and (not is_archive or call == "memmap_like"):
            result._lock()
        return result

    if options.num_threads <= 1:
        return finish()
    wait_for_devices(file.original for file in plan.tensors if file.original is not None)
    return in_background(finish) if options.return_early else finish()


def _planned(
    call: Call, data: Any, root: str | None, in_directory: bool, old: Any = None
) -> tuple[Plan, Maker]:
    plan = Plan(root, in_directory, with_data=call != "memmap_like")
    return plan, plan.add(data, "", (), 0, old)[1]


def _to_anonymous(plan: Plan, make: Maker, call: Call) -> Any:
    result = make(Anonymous(plan, keeps_files=call == "memmap_"))
    result._share_objects()
    return result


def _to_directory(
    call: Call, data: Any, root: str, options: Options, plan: Plan, make: Maker, writer: Writer
) -> Any:
    mode: Mode = "r+" if call == "memmap_like" else None
    count = sum(1 for file in plan.tensors if file.nbytes)
    if call != "convert" and count > FEW_FILES and count > spare_mappings():
        if call != "save":
            raise too_many_files(root)
        warning = f"{root} has too many files to map, so writes to the result stay in memory."
        warnings.warn(warning, RuntimeWarning, stacklevel=2)
        mode = "r"
    with drafted(root) as draft:
        if call == "memmap_like" and options.existsok and os.path.exists(f"{root}/{META}"):
            old = Reader(Directory(root, mode, options.share_non_tensor)).tree()
            plan, make = _planned(call, data, root, True, old)
            if not plan.differs:
                return type(data)._adopt(old) if hasattr(data, "_around") else old
            writer = Writer(plan, options)
        elif not draft.is_new:
            refuse_outgrown(data, plan, root)
        writer.to_directory(root, draft)
        return None if call == "convert" else make(Directory(root, mode, options.share_non_tensor))


def _to_archive(
    call: Call, data: Any, root: str, options: Options, plan: Plan, make: Maker, writer: Writer
) -> Any:
    if not options.existsok and os.path.lexists(root):
        raise exists_error(root)
    mode: Mode = "r+" if call in ("memmap_", "memmap_like") else "r"
    if call == "memmap_like" and os.path.exists(root):
        with open_archive(root, mode, options.share_non_tensor) as archive:
            old = Reader(archive).tree()
        if _planned(call, data, root, False, old)[0].differs:
            raise RuntimeError(f"{root} holds other entries or fewer rows, and cannot grow.")
        return type(data)._adopt(old) if hasattr(data, "_around") else old
    with write_archive(root, writer.to_archive, options.compression) as source:
        if call == "convert":
            return None
        with open_archive(source, mode, options.share_non_tensor, options.num_threads) as archive:
            return make(archive)


def _check_holds_its_leaves(data: TensorCollection) -> None:
    for node in levels(data):
        if node._remote or isinstance(node, nn.Module):
            raise RuntimeError(
                f"Cannot build a memmap TensorDict in-place from a {type(node).__name__}. "
                "Use memmap() instead."
            )
