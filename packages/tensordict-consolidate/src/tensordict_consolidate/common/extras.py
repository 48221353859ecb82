"""The optional libraries of the formats and stores. Each is imported on first use."""

from __future__ import annotations

import functools
from typing import Any

from tensordict_core.backend import optional_import


@functools.cache
def extra(module: str) -> Any:
    """Return a module of h5py, redis or safetensors, or say how to install it."""
    return optional_import(module, f"it with `pip install {module.partition('.')[0]}`")
