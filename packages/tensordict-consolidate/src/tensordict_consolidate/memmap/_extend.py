"""Adds one tensor to a tensordict that is mapped already, and to its directory."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Size, Tensor

from tensordict_consolidate.common.checks import check_write_depth
from tensordict_consolidate.common.dtypes import CPU
from tensordict_consolidate.common.files import replacing
from tensordict_consolidate.common.ragged import common_shape
from tensordict_consolidate.memmap._assemble import map_leaves, share_leaves
from tensordict_consolidate.memmap._describe import blank_leaf, suffixes, tensor_leaf
from tensordict_consolidate.memmap._meta import (
    VERSION,
    encoded,
    extension_of,
    kind_of,
    level_text,
    parse_meta,
    read_text,
    record_of,
    records_of,
    sealed,
)
from tensordict_consolidate.memmap._names import EXTENSION, FIELDS, META, NEXT, Namer, escape
from tensordict_consolidate.memmap._placement import exists_error
from tensordict_consolidate.memmap._raw import one_writer, write_bytes
from tensordict_consolidate.memmap._read import real_keys
from tensordict_consolidate.memmap._save import check_robust_key
from tensordict_consolidate.memmap._tree import Kind, Leaf, Level
from tensordict_consolidate.memmap._views import Shape, as_shape, shape_of
from tensordict_consolidate.memmap._write import Options, settle, write_leaf
from tensordict_core import TensorCollection, TensorDict
from tensordict_core.backend import forget_block, is_branch
from tensordict_keys import NestedKey, key_path

# Gives the plan of the new leaf, from the name of its files without their suffix.
Planner = Callable[[str], Leaf]


def make_memmap(
    td: TensorCollection,
    key: NestedKey,
    shape: Any,
    *,
    dtype: torch.dtype | None,
    robust_key: bool | None,
) -> Tensor:
    """Add a tensor of zeros to ``td`` and to its directory, and return the tensor.

    Args:
        td: The memory-mapped container, which may be locked.
        key: Where to put the tensor.
        shape: Its shape or, for a nested tensor, a table with the shape of each row.
        dtype: By default torch's default dtype.
        robust_key: Keys are always escaped in file names, so false raises ``ValueError``.

    Raises:
        RuntimeError: If ``td`` is not memory-mapped, the key is taken, or the shape does not start
            with the batch size.
    """
    check_robust_key(robust_key)
    path, size, kind = key_path(key), as_shape((shape,)), dtype or torch.get_default_dtype()
    return _add(td, path, size, lambda stem: blank_leaf(stem, path, kind, size), True)


def make_memmap_from_tensor(
    td: TensorCollection,
    key: NestedKey,
    tensor: Tensor,
    *,
    copy_data: bool,
    existsok: bool,
    robust_key: bool | None,
) -> Tensor:
    """Add a copy of ``tensor`` to ``td`` and to its directory, and return the copy.

    Args:
        td: The memory-mapped container, which may be locked.
        key: Where to put the tensor.
        tensor: A dense or strided nested tensor.
        copy_data: If false, take only its shape and its dtype.
        existsok: Allow a stray file with the name of the new one to be replaced.
        robust_key: Keys are always escaped in file names, so false raises ``ValueError``.

    Raises:
        RuntimeError: If ``td`` is not memory-mapped, the key is taken, or the shape does not start
            with the batch size.
    """
    check_robust_key(robust_key)
    path = key_path(key)

    def plan(stem: str) -> Leaf:
        leaf = tensor_leaf(stem, path, tensor, copy_data)
        leaf.original = None
        return leaf

    plan("")
    return _add(td, path, shape_of(tensor), plan, existsok)


def _add(
    td: TensorCollection, path: Sequence[str], shape: Shape, plan: Planner, existsok: bool
) -> Tensor:
    if not (td.is_memmap() or td._directory is not None or (td._locked and not td._leaves())):
        raise RuntimeError("Can only make a memmap tensor within a memory-mapped tensordict.")
    check_write_depth(len(path) - 1)
    node, missing = td, list(path)
    while len(missing) > 1 and is_branch(child := node._get(missing[0])):
        node, missing = child, missing[1:]
    if node._stack_dim is not None:
        raise RuntimeError("A lazy stack has no files of its own. Add the tensor to its members.")
    if missing[0] in node._keys():
        raise _taken(missing[0])
    # An entry without data goes through the checks of the container: batch size, typed fields.
    probe = torch.empty(_leading(shape), dtype=plan("").dtype, device="meta")
    _as_meta(node)._set_path(tuple(missing), probe, False, False)
    if node._directory is None:
        top, leaf = _chain(node, missing, "", plan)
        tensor = share_leaves(_alone(leaf), False)[leaf]
        where = None
    else:
        _settle_above(node._directory)
        where = _folder_of_entries(os.fspath(node._directory))
        with one_writer(where):
            top, leaf = _append(node, where, missing, plan, existsok)
        tensor = map_leaves(_alone(leaf), where, None)[leaf]
    node._put(missing[0], _built(top, tensor, where))
    forget_block(node)
    if node._locked:
        node._lock()
    return tensor


def _alone(leaf: Leaf) -> Level:
    return Level("", (), Kind.DENSE, Size(), None, {"": leaf})


def _taken(key: str) -> RuntimeError:
    return RuntimeError(
        f"The key {key} already exists within the target tensordict. To replace the entry, "
        "delete it and call memmap_()."
    )


def _leading(shape: Shape) -> list[int]:
    """Return the dimensions of a tensor that a batch size can cover."""
    if not isinstance(shape, Tensor):
        return list(shape)
    sizes = [len(shape), *common_shape(shape.tolist()), -1]
    return sizes[: sizes.index(-1)]


def _as_meta(node: TensorCollection) -> Any:
    return node._like({}, node._batch_size, None, node._names)


def _settle_above(directory: Path) -> None:
    """Finish an atomic write of the tree around ``directory``, which would undo the addition."""
    for folder in (directory, *directory.parents):
        if os.path.isfile(folder / NEXT / META):
            with one_writer(str(folder)):
                settle(str(folder))


def _folder_of_entries(where: str) -> str:
    while kind_of(_meta_in(where)) is Kind.TENSORCLASS:
        where = os.path.join(where, FIELDS)
    return where


def _meta_in(where: str) -> dict[str, Any]:
    return parse_meta(read_text(where, ()), os.path.join(where, META), ())


def _chain(
    node: TensorCollection, keys: list[str], stem: str, plan: Planner
) -> tuple[Leaf | Level, Leaf]:
    """Plan the entry ``keys[0]`` of ``node``: the leaf, or the new levels that lead to it."""
    if len(keys) == 1:
        leaf = plan(stem)
        return leaf, leaf
    level = Level(stem, (), Kind.DENSE, node._batch_size, node._names)
    stored = Namer(keys[1:2], node._names is not None).claim(keys[1], _suffixes(keys[1:], plan))
    below, leaf = _chain(node, keys[1:], os.path.join(stem, escape(stored)), plan)
    level.entries, level.stored_keys = {keys[1]: below}, {keys[1]: stored}
    return level, leaf


def _suffixes(keys: list[str], plan: Planner) -> tuple[str, ...]:
    return suffixes(plan("").table is not None) if len(keys) == 1 else ("",)


def _append(
    node: TensorCollection, where: str, keys: list[str], plan: Planner, existsok: bool
) -> tuple[Leaf | Level, Leaf]:
    """Write the new files, and then the ``meta.json`` that lists them."""
    meta, source = _meta_in(where), os.path.join(where, META)
    records = records_of(meta)
    known = real_keys(meta, records, source, ())
    if keys[0] in known.values():
        raise _taken(keys[0])
    if meta.get("shape") != list(node._batch_size):
        raise RuntimeError(f"{where} has another batch size. Call memmap_() to update it first.")
    namer = Namer({*records, *known.values()}, type(meta.get("_names")) is list)
    for stored, record in records.items():
        namer.reserve(
            stored, ("",) if "type" in record else suffixes(record.get("is_nested") is True)
        )
    stored = namer.claim(keys[0], _suffixes(keys, plan))
    top, leaf = _chain(node, keys, escape(stored), plan)
    _write_chain(top, where, existsok)
    extension = {"version": VERSION, "keys": {}, **extension_of(meta)}
    if stored != keys[0]:
        extension["keys"] = {**extension["keys"], stored: keys[0]}
    meta = {key: item for key, item in meta.items() if key not in (EXTENSION, stored)}
    with replacing(source, sync=False) as draft:
        draft.write_bytes(encoded(sealed({**meta, stored: record_of(top)}, extension), ()))
    return top, leaf


def _write_chain(entry: Any, where: str, existsok: bool) -> None:
    if isinstance(entry, Leaf):
        for leaf in filter(None, (entry, entry.table)):
            file = os.path.join(where, leaf.file)
            if not existsok and os.path.lexists(file):
                raise exists_error(file)
            write_leaf(leaf, file, Options())
        return
    folder = os.path.join(where, entry.folder)
    if os.path.islink(folder) or os.path.lexists(os.path.join(folder, META)):
        raise FileExistsError(f"{folder} exists, and is no entry of this tensordict.")
    os.makedirs(folder, exist_ok=True)
    (below,) = entry.entries.values()
    _write_chain(below, where, existsok)
    write_bytes(os.path.join(folder, META), level_text(entry))


def _built(entry: Any, tensor: Tensor, where: str | None) -> Any:
    if isinstance(entry, Leaf):
        return tensor
    entries = {key: _built(below, tensor, where) for key, below in entry.entries.items()}
    td = TensorDict._of(entries, entry.batch_size, CPU, entry.names)
    td._directory = None if where is None else Path(where, entry.folder)
    return td
