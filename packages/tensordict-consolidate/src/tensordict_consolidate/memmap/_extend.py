"""Adds one tensor to a tensordict that is mapped already, and to its directory."""

from __future__ import annotations

import os
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from tensordict_consolidate.common.dtypes import CPU
from tensordict_consolidate.common.mapped import FileOrigin, origin_of
from tensordict_consolidate.common.ragged import common_shape
from tensordict_consolidate.memmap._anonymous import Anonymous
from tensordict_consolidate.memmap._directory import Directory
from tensordict_consolidate.memmap._draft import one_writer
from tensordict_consolidate.memmap._folder import Folder
from tensordict_consolidate.memmap._meta import encoded, sealed
from tensordict_consolidate.memmap._names import (
    EXTENSION,
    META,
    TABLE_SUFFIX,
    TENSOR_SUFFIX,
    Namer,
    below,
    escape,
)
from tensordict_consolidate.memmap._plan import Plan, suffixes
from tensordict_consolidate.memmap._raw import (
    Pieces,
    changed_error,
    create_like,
    exists_error,
    lives_at,
    make_folder,
    refuse_second_copy,
    regular_size,
    replace_file,
    write_file,
)
from tensordict_consolidate.memmap._tensor import MemoryMappedTensor
from tensordict_consolidate.memmap._views import as_shape, shape_of
from tensordict_consolidate.memmap._write import Options, Writer
from tensordict_core import TensorCollection, TensorDict
from tensordict_core.backend import forget_block, is_branch
from tensordict_keys import NestedKey, key_path


def make_memmap(
    td: TensorCollection,
    key: NestedKey,
    shape: Any,
    dtype: torch.dtype | None,
    storage: UntypedStorage | None = None,
) -> Any:
    """Add a tensor of zeros, or one with the bytes of ``storage``."""
    size, dtype = as_shape((shape,)), dtype or torch.get_default_dtype()
    if storage is not None:
        tensor = MemoryMappedTensor.from_storage(storage, shape=size, dtype=dtype)
        return add_tensor(td, key, tensor, shares=True)
    if isinstance(size, Tensor):  # There is no nested tensor without data.
        return add_tensor(td, key, MemoryMappedTensor.zeros(size, dtype=dtype), copy_data=False)
    return add_tensor(td, key, torch.empty(size, dtype=dtype, device="meta"), copy_data=False)


def add_tensor(
    td: TensorCollection,
    key: NestedKey,
    tensor: Tensor,
    copy_data: bool = True,
    existsok: bool = True,
    shares: bool = False,
) -> Any:
    """Add a copy of a tensor. With ``shares``, add the tensor itself where that loses nothing."""
    if not (td.is_memmap() or td._directory is not None or (td._locked and not td._leaves())):
        raise RuntimeError("Can only make a memmap tensor within a memory-mapped tensordict.")
    path = tuple(key_path(key))
    node, missing = td, path
    while len(missing) > 1 and is_branch(child := node._get(missing[0])):
        node, missing = child, missing[1:]
    _check_fits(node, missing, tensor)
    entry: Any = tensor
    for name in reversed(missing[1:]):
        entry = TensorDict._of({name: entry}, node._batch_size, CPU, node._names)
    root = None if node._directory is None else os.fspath(node._directory)
    plan = Plan(root, root is not None, copy_data)
    if root is not None:
        with one_writer(root):
            entry = _store(node, missing[0], entry, plan, root, existsok, shares)
    elif any(isinstance(origin_of(leaf), FileOrigin) for leaf in td._leaves()):
        raise RuntimeError("Cannot add to a private mapping or an archive. Use load_memmap().")
    elif not shares:
        make = plan.add(entry, "entry", path, node.ndim)[1]
        plan.tensors[0].original = None
        entry = make(Anonymous(plan, keeps_files=False))
    node._put(missing[0], entry)
    forget_block(node)
    if node._locked:
        node._lock()
    return td.get(path)


def _check_fits(node: TensorCollection, keys: tuple[str, ...], tensor: Tensor) -> None:
    if node._stack_dim is not None:
        raise RuntimeError("A lazy stack has no files of its own. Add the tensor to its members.")
    if keys[0] in node._keys():
        raise _taken(keys[0])
    shape: Any = tensor.shape[:1] if tensor.layout is torch.jagged else shape_of(tensor)
    if isinstance(shape, Tensor):
        sizes = [len(shape), *common_shape(shape.tolist()), -1]
        shape = sizes[: sizes.index(-1)]
    # An entry without data goes through the checks of the container: batch size, typed fields.
    probe = torch.empty(shape, dtype=tensor.dtype, device="meta")
    node._like({}, node._batch_size, None, node._names)._set_path(keys, probe, False, False)


def _taken(key: str) -> RuntimeError:
    return RuntimeError(
        f"The key {key} already exists within the target tensordict. To replace the entry, "
        "delete it and call memmap_()."
    )


def _store(
    node: Any, key: str, entry: Any, plan: Plan, root: str, existsok: bool, shares: bool
) -> Any:
    """Write the new files, and then the ``meta.json`` that lists them."""
    files = Directory(root, None)
    folder = Folder(files).fields()
    meta, extension, known = folder.meta, folder.extension, folder.entries
    if key in known:
        raise _taken(key)
    origins = [origin_of(leaf) for leaf in node._leaves()]
    is_stale = any(isinstance(origin, FileOrigin) and not origin.is_current() for origin in origins)
    if is_stale or meta.get("shape") != list(node._batch_size):
        raise changed_error(root)
    for leaf in node._leaves():
        if origin_of(leaf) is not None:
            files.paths = getattr(leaf.untyped_storage(), "tree", files.paths)
    namer = Namer({*known, *meta}, type(meta.get("_names")) is list, root)
    for stored, record in known.values():
        ends = (TENSOR_SUFFIX, TABLE_SUFFIX) if record.get("is_nested") else (TENSOR_SUFFIX,)
        namer.reserve(stored, ("",) if "type" in record else ends)
    stored = namer.claim(key, suffixes(entry))
    record, make = plan.add(entry, below(folder.name, escape(stored)), (key,), node.ndim)
    _write_files(plan, root, existsok, shares)
    aliases = {**extension.get("keys", {}), **({} if stored == key else {stored: key})}
    meta = {name: item for name, item in meta.items() if name not in (EXTENSION, stored)}
    meta.update({stored: record, EXTENSION: {**extension, "keys": aliases}})
    replace_file(folder.source, (encoded(sealed(meta), ()),), sync=True)
    return make(files)


def _write_files(plan: Plan, root: str, existsok: bool, shares: bool) -> None:
    writer = Writer(plan, Options())
    for folder in plan.levels:
        if os.path.islink(where := f"{root}/{folder}") or os.path.lexists(f"{where}/{META}"):
            raise FileExistsError(f"{where} exists, and is no entry of this tensordict.")
    for file in plan.tensors:
        path = f"{root}/{file.name}"
        if not existsok and os.path.lexists(path):
            raise exists_error(path)
        if shares and file.original is not None and file.original.untyped_storage().is_shared():
            refuse_second_copy(file.original, path)
    for folder in reversed(plan.levels):
        make_folder(f"{root}/{folder}", root)
    for file in plan.tensors:
        path = f"{root}/{file.name}"
        if shares and file.original is not None and lives_at(file.original, path):
            file.reuse = path
            continue
        # A file that no metadata lists keeps its rows, unless there are values for it.
        if os.path.islink(path) or (file.source is not None and regular_size(path) is not None):
            os.unlink(path)
        if file.nbytes:
            create_like(path, f"{root}/{META}")
        writer.write_tensor(file, root, sync=True, in_place=True)

    def put(name: str, pieces: Pieces) -> None:
        create_like(f"{root}/{name}", f"{root}/{META}")
        write_file(f"{root}/{name}", pieces, at=0, sync=True)

    writer.write_texts(put)
