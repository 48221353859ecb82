"""Reads the pickles of the PyPI release, which hold the attributes of its containers."""

from __future__ import annotations

from typing import Any

import torch
from torch import Size, Tensor

from tensordict_core._move import names_or_none
from tensordict_core._node.tree import Kind, Level, build
from tensordict_core._pickle.leaves import DTYPES
from tensordict_core._pickle.trees import follow_map_location
from tensordict_core._registry import containers
from tensordict_core._stored_names import Unused

_INDEX_FIELDS = ("cls", "non_tensors", "leaves", "cls_metadata")
_JAGGED_PARTS = {"<NJT_VALUES>": "values", "<NJT_OFFSETS>": "offsets", "<NJT_LENGTHS>": "lengths"}


def make_container(cls: Any, state: dict[str, Any]) -> Any:
    """Return a dense container or a lazy stack. The release calls this ``_make_td``."""
    size, cls = Size(state["_batch_size"]), cls if isinstance(cls, type) else None
    if "tensordicts" in state:
        dim, name = state["stack_dim"], state.get("_td_dim_name")
        names = tuple(name if at == dim else None for at in range(len(size)))
        members = dict(enumerate(state["tensordicts"]))
        node = build(Level(Kind.LAZY, size, names, None, dim, cls), members)
    else:
        names = state.get("_td_dim_names") or ()
        level = Level(Kind.DENSE, size, names_or_none(names), state["_device"], 0, cls)
        node = build(level, dict(state["_tensordict"]))
        follow_map_location(node._unwrapped())
    if state.get("_is_locked"):
        node._lock()
    return node


def restore(node: Any, state: dict[str, Any]) -> None:
    """Fill a container that the unpickler has created empty."""
    if node._is_objects and "tensordicts" in state:
        twin = containers.object_column(*state["tensordicts"], stack_dim=state["stack_dim"])
    elif node._is_objects and "non_tensordict" in state:
        twin = node._of([state["non_tensordict"]["data"]], state["tensordict"]._batch_size)
    elif node._is_tensorclass and "non_tensordict" in state:
        twin = node._around(state["tensordict"])
        for key, value in state["non_tensordict"].items():
            if value is not None:
                twin._unwrapped()._put(key, containers.shared_object._of([value], twin._batch_size))
    elif "_source" in state:
        source = state["_source"]
        twin = containers.view(source, state["idx"]) if "idx" in state else node._around(source)
    elif "_tensordict" in state or "tensordicts" in state:
        twin = make_container(type(node), state)
    elif "filename" in state:
        twin = _reopened(type(node), state)
    else:
        raise RuntimeError(
            f"This pickle of a {type(node).__name__} has a form that cannot be read here. Load it "
            "with the library that wrote it, and save it with consolidate() or memmap()."
        )
    if locked := twin._locked and not twin._remote and twin._unwrapped() is twin:
        twin.unlock_()  # The entries would know the twin as the holder of their lock.
    vars(node).update(vars(twin))
    if locked:
        node._lock()


def _reopened(cls: Any, state: dict[str, Any]) -> Any:
    """Open the HDF5 file or Zarr group that a pickle refers to. No mode may erase it."""
    if (group := state.get("zarr_group")) is not None:
        node = cls(group=group, backend="zarr")
    else:
        mode = "r" if state["mode"] == "r" else "r+"
        node = cls(filename=state["filename"], mode=mode, backend=state.get("backend", "h5"))
        for key in filter(None, (state.get("group_name") or "").split("/")):
            node = node._get(key)
    node._reshape_batch(Size(state["_batch_size"]))
    node._names = names_or_none(state.get("_td_dim_names") or ())
    return node


def make_typed_metadata(expected: Any, data: Any, state: dict[str, Any]) -> Any:
    """Return a ``MetaData[expected]``."""
    return containers.metadata[expected]._of([data], state["_tensordict"]._batch_size)


def make_consolidated(index: dict[str, Any], block: Tensor) -> Any:
    """Return a consolidated tensordict, from the index of a consolidated file and its bytes."""
    node = _from_index(index, block, [])
    follow_map_location(node._unwrapped())
    return node.consolidate()


def _from_index(index: dict[str, Any], block: Tensor, offsets: list[Tensor]) -> Any:
    cls, facts, leaves = index["cls"], index["cls_metadata"], index["leaves"]
    parts = {
        key: containers.shared_object._of([record[0]], Size(record[1]))
        for key, record in index["non_tensors"].items()
    }
    for name, record in leaves.items():
        key = name.partition(">")[2]
        if not name.startswith(tuple(_JAGGED_PARTS)):
            parts[name] = _leaf(record, block)
        elif name.startswith("<NJT_OFFSETS>"):
            pieces = {
                part: _leaf(leaves[prefix + key], block)
                for prefix, part in _JAGGED_PARTS.items()
                if prefix + key in leaves
            }
            parts[key] = build(Level(Kind.JAGGED, dim=(*record[5:], 1)[0]), pieces, offsets)
    for key in [key for key in index if key not in _INDEX_FIELDS]:
        parts[key] = _from_index(index[key], block, offsets)
    if "stack_dim" in facts:
        members, dim = [parts[str(at)] for at in range(len(parts))], facts["stack_dim"]
        if cls == "NonTensorStack":
            return containers.object_column(*members, stack_dim=dim)
        return containers.lazy(*members, stack_dim=dim, stack_dim_name=facts["stack_dim_name"])
    size, names = Size(facts["batch_size"]), names_or_none(facts["names"] or ())
    device = facts["device"] and torch.device(facts["device"])
    return build(Level(Kind.DENSE, size, names, device, 0, cls), parts)


def _leaf(record: tuple[Any, ...], block: Tensor) -> Tensor:
    dtype, shape, start, stop, padding = record[:5]
    data = block[start : stop - padding]
    # A copy starts where any dtype may.
    is_aligned = start % DTYPES[dtype].itemsize == 0
    return (data if is_aligned else data.clone()).view(DTYPES[dtype]).view(tuple(shape))


def allow_classes(*classes: type) -> None:
    """Let ``weights_only`` load non-tensor entries, under the release's names for their classes."""
    names = [(cls, f"tensordict.tensorclass.{cls.__name__}") for cls in classes]
    torch.serialization.add_safe_globals([*names])


# Under weights_only, the name of the release's class gives no class that a file could call.
torch.serialization.add_safe_globals(
    [
        (make_container, "tensordict._reductions._make_td"),
        (make_consolidated, "tensordict._reductions._rebuild_tensordict_files_consolidated"),
        (Unused, "tensordict._td.TensorDict"),
        (Unused, "tensordict._lazy.LazyStackedTensorDict"),
        (Unused, "tensordict.utils._LockedSchema"),
        (dict, "tensordict.utils._StringOnlyDict"),
    ]
)
