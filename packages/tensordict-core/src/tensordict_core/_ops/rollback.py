"""Records what an update is about to overwrite, so that it can be taken back."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tensordict_core._node.kernels import is_branch
from tensordict_core._node.overlap import overlaps_itself
from tensordict_core._torch_private import is_view
from tensordict_keys import KeyTree

Steps = list[Callable[[], object]]


def remember(node: Any, written: KeyTree | None, inplace: bool, undo: Steps) -> None:
    """Add to ``undo`` the steps that bring back the keys ``written``, or all if it is ``None``."""
    node = node._unwrapped()
    if node._stack_dim is not None:
        undo.append(partial(node._hold, node._members()))
        for member in node._members():
            remember(member, written, inplace, undo)
        return
    if node._remote:
        chosen = dict.fromkeys(node._keys() if written is None else written)
        saved = node._select(chosen, False).clone()._entries()
        undo.append(partial(_restore_remote, node, list(node._keys()), saved))
        return
    entries = dict(node._entries())
    undo.append(partial(_restore_level, node, entries, node._batch_size, node._names))
    for key, value in entries.items():
        touched = written is None or key in written
        if is_branch(value):
            # A level that is not written can still take the names or the batch size of the input.
            remember(value, written and written.get(key, {}), inplace, undo)
        elif inplace and touched and isinstance(value, Tensor):
            undo.append(partial(_restore_tensor, value, value.clone(), torch.is_grad_enabled()))
        elif inplace and touched:
            undo.append(value._restorer())


def _restore_level(node: Any, entries: dict[str, Any], batch_size: Any, names: Any) -> None:
    for key in list(node._keys()):
        node._drop(key)
    node._reshape_batch(batch_size)
    node._rename_dims(names)
    for key, value in entries.items():
        node._put(key, value)


def _restore_tensor(leaf: Tensor, saved: Tensor, recorded: bool) -> None:
    # A tensor that refused the write, as an expanded one does, would refuse this one too.
    if leaf.layout is torch.strided and not leaf.is_nested and overlaps_itself(leaf):
        return
    if leaf.is_inference():
        with torch.inference_mode():
            leaf.copy_(saved)
        return
    # If the write joined a graph, so does its reversal, which leads gradients back as they went.
    with torch.set_grad_enabled(recorded and leaf.grad_fn is not None):
        leaf.copy_(saved)
    if leaf.grad_fn is not None and recorded and not saved.requires_grad and not is_view(leaf):
        leaf.detach_()


def _restore_remote(node: Any, keys: list[str], saved: dict[str, Any]) -> None:
    for key in list(node._keys()):
        if key not in keys:
            node._drop(key)
    for key, value in saved.items():
        node._put(key, value)
