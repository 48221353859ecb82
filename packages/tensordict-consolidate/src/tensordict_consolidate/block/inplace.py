"""What ``consolidate(inplace=True)`` refuses."""

from __future__ import annotations

import torch
from torch import Tensor

from tensordict_consolidate.common.errors import KeyPath, show_key
from tensordict_core import LazyStackedTensorDict, TensorDict
from tensordict_core.backend import Node, is_branch, levels


def check_inplace(td: Node, writes_through: bool) -> None:
    """Refuse a tensordict that cannot take new leaves, or whose writes would miss the file."""
    if not is_branch(td):
        return
    for level in levels(td):
        if not isinstance(inner := level._unwrapped(), (TensorDict, LazyStackedTensorDict)):
            raise RuntimeError(
                f"A {type(inner).__name__} does not hold its own leaves, so inplace=True cannot "
                "replace them. Call consolidate() without it."
            )
    if writes_through:
        _check_untied(td, (), {}, False)


def _check_untied(node: Node, path: KeyPath, seen: dict[int, KeyPath], in_module: bool) -> None:
    """One object cannot write through to two places in a file, so one of them would go stale."""
    in_module = in_module or isinstance(node, torch.nn.Module)
    for key, child in node._parts().items():
        branch = is_branch(child)
        if branch or (in_module and isinstance(child, Tensor)):
            here = (*path, key)
            first = seen.setdefault(id(child._unwrapped() if branch else child), here)
            if first is not here and (not branch or child._leaves()):
                raise RuntimeError(
                    f"{show_key(first)} and {show_key(here)} are one object, so with inplace=True "
                    "its writes would reach only one of their places in the file. Leave out "
                    "inplace=True, or pass use_buffer=True."
                )
            if branch:
                _check_untied(child, here, seen, in_module)
