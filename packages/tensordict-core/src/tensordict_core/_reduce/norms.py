"""The norm of every leaf, in one kernel where torch has one: clipping gradients needs it often."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from tensordict_core._node.kernels import Node
from tensordict_core._node.protocol import ORDINARY
from tensordict_core._reduce.walks import over_elements
from tensordict_core._torch_private import foreach, in_transform

_foreach_norm = foreach("norm")


def norms(node: Node, dtype: torch.dtype | None) -> Any:
    """Return the tree of the Euclidean norms of the leaves."""
    pooled = over_elements(node, lambda leaf: leaf)
    leaves = pooled._leaves()
    # vmap has no rule for the kernel.
    is_usable = dtype is None and not in_transform() and all(map(_suits_foreach, leaves))
    if _foreach_norm is not None and leaves and is_usable:
        return pooled._refill(iter(_foreach_norm(leaves)))
    return over_elements(pooled, lambda leaf: torch.linalg.vector_norm(leaf.to(dtype)))


def _suits_foreach(leaf: Tensor) -> bool:
    # The kernel refuses a list with both plain tensors and subclasses, such as DTensor.
    return type(leaf) in ORDINARY and leaf.is_floating_point()
