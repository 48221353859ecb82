"""Imports what is not always installed, on first use."""

from __future__ import annotations

import functools
import importlib
from typing import Any


def optional_import(module: str, extra_hint: str) -> Any:
    """Import an optional library.

    Args:
        module: The name to import.
        extra_hint: What provides it, for the error.

    Raises:
        ImportError: If it is not installed. The message says what to install.
    """
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if error.name != module.partition(".")[0]:
            raise
        raise ImportError(
            f"This needs {module}, which is not installed. Install {extra_hint}.", name=module
        ) from None


@functools.cache
def consolidate_package() -> Any:
    """Return ``tensordict_consolidate``. This is the only call from core to a package above it."""
    return optional_import(
        "tensordict_consolidate",
        "tensordict-consolidate, from packages/tensordict-consolidate in the source tree",
    )
