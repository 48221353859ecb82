"""Reads the pickles of the PyPI release, which hold the attributes of its containers."""

from __future__ import annotations

from typing import Any

import torch
from torch import Size

from tensordict_core._move import names_or_none
from tensordict_core._pickle.trees import follow_map_location
from tensordict_core._registry import containers


class Unused:
    """Stands for an object of the release that nothing here needs."""

    def __init__(self, *args: object) -> None:
        """Take any arguments, and keep none."""


def make_container(cls: Any, state: dict[str, Any]) -> Any:
    """Return a dense container or a lazy stack. The release calls this ``_make_td``."""
    if "tensordicts" in state:
        members, dim = state["tensordicts"], state["stack_dim"]
        size = state["_batch_size"]
        inner, name = (*size[:dim], *size[dim + 1 :]), state.get("_td_dim_name")
        stack_size = None if members else inner
        node = containers.lazy(*members, stack_dim=dim, batch_size=stack_size, stack_dim_name=name)
    else:
        kind: Any = (
            cls if isinstance(cls, type) and issubclass(cls, containers.dense) else containers.dense
        )
        names = names_or_none(state.get("_td_dim_names") or ())
        node = kind._of(
            dict(state["_tensordict"]), Size(state["_batch_size"]), state["_device"], names
        )
        follow_map_location(node)
    if state.get("_is_locked"):
        node._lock()
    return node


def restore(node: Any, state: dict[str, Any]) -> None:
    """Fill a tensorclass or a non-tensor entry that the unpickler has created empty."""
    if node._is_objects and "tensordicts" in state:
        twin = containers.object_column(*state["tensordicts"], stack_dim=state["stack_dim"])
    elif node._is_objects and "non_tensordict" in state:
        twin = node._of([state["non_tensordict"]["data"]], state["tensordict"]._batch_size)
    elif node._is_tensorclass and "non_tensordict" in state:
        source = state["tensordict"]
        for key, value in state["non_tensordict"].items():
            if value is not None:
                source._put(key, containers.shared_object._of([value], source._batch_size))
        twin = node._around(source)
    else:
        raise RuntimeError(
            f"This pickle of a {type(node).__name__} has a form that cannot be read here. Load it "
            "with the library that wrote it, and save it with consolidate() or memmap()."
        )
    vars(node).update(vars(twin))


# Under weights_only, the name of the release's class gives no class that a file could call.
torch.serialization.add_safe_globals(
    [
        (make_container, "tensordict._reductions._make_td"),
        (Unused, "tensordict._td.TensorDict"),
        (Unused, "tensordict._lazy.LazyStackedTensorDict"),
        (Unused, "tensordict.utils._LockedSchema"),
    ]
)
