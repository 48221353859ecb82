"""Loads a state dict in three steps: read it as a tree, check all of it, and only then write."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, cast

import torch
from torch import Size, Tensor

from tensordict_core._arguments import as_size
from tensordict_core._convert.state import PER_ROW, SHARED
from tensordict_core._errors import ExclusiveKeysError, batch_error, blame_path, locked_error
from tensordict_core._index import whole
from tensordict_core._jagged import leaf_shape
from tensordict_core._kinds import class_of, is_non_tensor
from tensordict_core._node.kernels import Node, is_branch
from tensordict_core._node.pairs import copy_each
from tensordict_core._node.protocol import ORDINARY, Stub
from tensordict_core._node.walks import walk
from tensordict_core._registry import containers
from tensordict_core._unbatched import UnbatchedTensor
from tensordict_keys import shortest_key

Path = tuple[str, ...]
# A level, the path of one of its leaves, that leaf or its stub, and the new values.
_Copy = tuple[Any, Path, Any, Any]
_OBJECT_CLASSES = ("NonTensorData", "MetaData")
_LEGACY_KEYS = ("__batch_size", "__device")


@dataclass
class Saved:
    """One level of a state dict. An entry is a tensor, a column of objects or another level."""

    batch_size: Size | None = None
    entries: dict[str, Any] = field(default_factory=dict)
    unset: list[str] = field(default_factory=list)


def load_state(
    node: Any, state: Mapping[str, Any], strict: bool, assign: bool, is_flat: bool | None
) -> None:
    """Write ``state`` into ``node``, or raise before anything has changed."""
    if not isinstance(state, Mapping):
        raise TypeError(f"state_dict must be a mapping, got {type(state).__name__}.")
    saved = _read(state, node, is_flat)
    if strict and not _same_keys(node, saved):
        _check_keys(node, saved)
    copies: list[_Copy] = []
    _check_writes(node, saved, assign, (), copies)
    columns = [copy for copy in copies if isinstance(copy[3], Node)]
    tensors = [copy for copy in copies if not isinstance(copy[3], Node)] if columns else copies

    def write_others() -> None:
        if columns:
            node._run_plan(partial(_plan_copies, columns), False, False)
        _write(node, saved, assign, ())

    def fill(plan: Any) -> None:
        _plan_copies(tensors, plan)
        write_others()

    with torch.no_grad():
        pairs = [pair for copy in tensors for pair in _stored_pairs(*copy)]
        if not copy_each([old for old, _ in pairs], [new for _, new in pairs], False, write_others):
            node._run_plan(fill, False, False)


def _plan_copies(copies: list[_Copy], plan: Any) -> None:
    for level, path, entry, value in copies:
        try:
            level._plan_entry(path[-1], whole(level._batch_size), value, plan, True)
        except Exception as error:
            blame_path(error, path, entry)
            raise


def _stored_pairs(level: Any, path: Path, entry: Any, value: Tensor) -> list[tuple[Any, Tensor]]:
    """Pair an entry with its value, or what each member of a lazy stack holds with its rows."""
    if level._stack_dim is None or type(entry) is not Stub or type(value) is not Tensor:
        return [(entry, value)]
    rows = value.unbind(level._stack_dim)
    return [(member._describe(path[-1]), row) for member, row in zip(level._members(), rows)]


def _read(state: Mapping[str, Any], node: Any, is_flat: bool | None) -> Any:
    # A state dict of a module has records too, which say nothing of use here.
    records = getattr(state, "_metadata", {})
    saved = _from_record(records.get("", {}))
    if not isinstance(saved, Saved):
        return saved
    if "__batch_size" in state:
        saved.batch_size = as_size(state["__batch_size"])
    for name, value in state.items():
        if name not in _LEGACY_KEYS:
            level, target, key = _place(saved, node, name, records, is_flat)
            is_level = not isinstance(value, (Tensor, Node)) and isinstance(value, Mapping)
            level.entries[key] = _read(value, _child(target, key), is_flat) if is_level else value
    for name, record in records.items():
        if name and "batch_size" in record:
            level, _, key = _place(saved, node, name, records, is_flat)
            described = _from_record(record)
            if isinstance(described, Saved) and isinstance(found := level.entries.get(key), Saved):
                described.entries = found.entries | described.entries
            level.entries[key] = described
    return saved


def _from_record(record: Mapping[str, Any]) -> Any:
    size = None if "batch_size" not in record else as_size(record["batch_size"])
    if PER_ROW in record:
        return containers.object_column._of(list(record[PER_ROW]), size)
    if (name := record.get("_type", "").partition("[")[0]) in _OBJECT_CLASSES:
        kind = containers.metadata if name == "MetaData" else containers.shared_object
        return kind(record[SHARED]["data"], batch_size=size)
    saved = Saved(size)
    for key, value in record.get(SHARED, {}).items():
        if value is None:
            saved.unset.append(key)
        else:
            saved.entries[key] = containers.shared_object(value, batch_size=size)
    return saved


def _place(
    saved: Saved, node: Any, name: str, records: Mapping[str, Any], is_flat: bool | None
) -> tuple[Saved, Any, str]:
    """Return the level that a dotted name lies in, its counterpart, and the rest of the name.

    A key may have dots of its own, so a dot counts only where a level is known to end.
    """
    start = 0
    while is_flat is not False and (node is None or name[start:] not in node._keys()):
        end = name.find(".", start)
        while end >= 0 and name[:end] not in records and _child(node, name[start:end]) is None:
            end = name.find(".", end + 1)
        if end < 0 and (not is_flat or (end := name.find(".", start)) < 0):
            break
        key, start = name[start:end], end + 1
        if key not in saved.entries:
            saved.entries[key] = Saved()
        saved, node = saved.entries[key], _child(node, key)
        if not isinstance(saved, Saved):
            raise RuntimeError(f"The state dict has both {name!r} and a leaf above it.")
    return saved, node, name[start:]


def _child(node: Any, key: str) -> Any:
    entry = None if node is None else node._describe(key)
    return entry if is_branch(entry) else None


def _same_keys(node: Node, saved: Saved) -> bool:
    """Tell whether both sides have the same levels and leaves. If not, they may still match."""
    held = node._outline()
    if held.keys() != saved.entries.keys():
        return False
    for key, value in saved.entries.items():
        entry = held[key]
        if type(entry) is not Tensor and is_branch(entry):
            if type(value) is not Saved or not _same_keys(entry, value):
                return False
        elif type(value) is Saved:
            return False
    return True


def _check_keys(node: Node, saved: Saved) -> None:
    theirs = dict(_saved_paths(saved, ()))
    held = walk(node, lambda level: level._outline())
    mine = {path: not is_branch(entry) for path, entry in held if path}
    unexpected = [path for path, is_leaf in theirs.items() if is_leaf and not mine.get(path)]
    # The PyPI release saves per-row objects as an empty level: they stay as they are.
    missing = [
        path
        for path, is_leaf in mine.items()
        if is_leaf
        and not theirs.get(path)
        and (path not in theirs or _is_tensor(node._look_at(path)))
    ]
    unexpected = [path for path in unexpected if not _is_unset_field(node, path)]
    if unexpected or missing:
        raise ExclusiveKeysError(
            "Cannot load state-dict because the key sets don't match. Only the state dict has "
            f"{[shortest_key(path) for path in unexpected]}, and only the tensordict has "
            f"{[shortest_key(path) for path in missing]}. strict=False loads what is there."
        )


def _is_unset_field(node: Node, path: Path) -> bool:
    levels = [(node._branch(path[:depth]), key) for depth, key in enumerate(path)]
    return any(level is not None and key in level._unset_fields() for level, key in levels)


def _saved_paths(saved: Saved, above: Path) -> Iterator[tuple[Path, bool]]:
    yield from (((*above, key), False) for key in saved.unset)
    for key, value in saved.entries.items():
        yield (*above, key), not isinstance(value, Saved)
        if isinstance(value, Saved):
            yield from _saved_paths(value, (*above, key))


def _is_tensor(entry: object) -> bool:
    return isinstance(entry, Tensor) or (isinstance(entry, Stub) and entry.dtype is not None)


def _shape(entry: Any) -> Size:
    return leaf_shape(entry) if isinstance(entry, Tensor) else Size(entry.shape)


def _check_writes(
    node: Any, saved: Saved, assign: bool, above: Path, copies: list[_Copy], in_role_of: Any = None
) -> None:
    """Raise what writing would. What is written into a leaf that exists moves to ``copies``.

    Below a module, ``in_role_of`` makes an assigned tensor a parameter or a buffer as the old is.
    """
    if in_role_of is None and isinstance(node, containers.params):
        in_role_of = cast(Any, node)._role_giver()
    size = node._batch_size if saved.batch_size is None else saved.batch_size
    held, fits_as_before = node._outline(), size == node._batch_size and not assign
    for key, entry in held.items():
        if key not in saved.entries and _is_tensor(entry):
            _check_batch((*above, key), size, entry)
        elif key not in saved.entries and key not in saved.unset and isinstance(entry, Node):
            cast(Any, entry)._under(key, size)
    for key, value in list(saved.entries.items()):
        path, entry = (*above, key), held.get(key)
        if fits_as_before and _same_shape(entry, value):
            copies.append((node, path, entry, saved.entries.pop(key)))
            continue
        if entry is not None and is_branch(entry) != isinstance(value, Saved):
            if isinstance(value, Saved) and not value.entries and not _is_tensor(entry):
                continue
            raise RuntimeError(f"{shortest_key(path)!r} is a leaf on one side only.")
        if is_branch(entry):
            _check_writes(entry, value, assign, path, copies, in_role_of)
        elif node.is_locked and (entry is None or (assign and _is_tensor(entry))):
            raise locked_error()
        elif isinstance(value, Tensor):
            _check_batch(path, size, value)
            if _is_tensor(entry) and not assign:
                _check_fit(path, entry, value)
                copies.append((node, path, entry, saved.entries.pop(key)))
            elif in_role_of and isinstance(entry, Tensor):
                saved.entries[key] = in_role_of(entry, value)


def _same_shape(first: Any, second: Any) -> bool:
    """Tell whether these are two ordinary tensors, or two columns of objects, of one shape."""
    if type(first) in ORDINARY and type(second) in ORDINARY:
        return not (first.is_nested or second.is_nested) and bool(first.is_same_size(second))
    is_column = isinstance(second, Node) and second._is_objects and is_non_tensor(class_of(first))
    return is_column and bool(first.shape == second._batch_size)


def _check_batch(path: Path, size: Size, leaf: Any) -> None:
    if not issubclass(class_of(leaf), UnbatchedTensor) and _shape(leaf)[: len(size)] != size:
        raise batch_error(shortest_key(path), size, _shape(leaf))


def _check_fit(path: Path, entry: Any, value: Tensor) -> None:
    mine, theirs = _sizes(entry), _sizes(value)
    if mine != theirs:
        raise RuntimeError(
            f"Failed to update {shortest_key(path)!r}: its shape is {mine}, but in the state dict "
            f"it is {theirs}. assign=True replaces the tensor."
        )


def _sizes(leaf: Any) -> list[Any]:
    if isinstance(leaf, Tensor) and leaf.is_nested:
        return [list(row.shape) for row in leaf.unbind(0)]
    return list(leaf.shape)


def _write(node: Any, saved: Saved, assign: bool, above: Path) -> None:
    old, size = node._batch_size, saved.batch_size
    if size is not None and size != old:
        # Old and new entries both fit the dimensions on which the two sizes agree.
        agree = [mine == theirs for mine, theirs in zip(old, size, strict=False)]
        node.batch_size = old[: [*agree, False].index(False)]
    for key, value in saved.entries.items():
        if not isinstance(value, Saved):
            _write_leaf(node, (*above, key), value, assign)
            continue
        if key not in node._keys():
            node.set(key, {})
        if (child := _child(node, key)) is not None:
            _write(child, value, assign, (*above, key))
    for key in saved.unset:
        if key in node._keys():
            node.set(key, None, inplace=node.is_locked)
    if size is not None and size != node._batch_size:
        node.batch_size = size


def _write_leaf(node: Any, path: Path, value: Any, assign: bool) -> None:
    copies = isinstance(value, Tensor) and not assign
    try:
        node.set(path[-1], value.clone() if copies else value, inplace=node.is_locked or copies)
    except Exception as error:
        blame_path(error, path, value)
        raise
