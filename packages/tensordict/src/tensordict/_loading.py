"""Keeps ``import tensordict`` cheap: what most programs never use is imported on first use.

The modules of this package show those names to type checkers under ``TYPE_CHECKING``.
"""

from __future__ import annotations

import gc
import importlib
import sys
from collections.abc import Callable
from typing import Any

import torch  # noqa: F401 (loaded first, so that the pause below covers our modules only)


def _import_containers() -> None:
    # Defining classes makes no garbage, yet it sets off collections that walk all of torch's
    # objects, and those take longer than the import itself.
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        importlib.import_module("tensordict_typed")
    finally:
        if was_enabled:
            gc.enable()


def on_first_use(
    module_name: str, **homes: str
) -> tuple[Callable[[str], Any], Callable[[], list[str]]]:
    """Return the ``__getattr__`` and ``__dir__`` that complete a module's ``__all__``.

    Args:
        module_name: The module, which has imported some of its exports and not others.
        **homes: The module to take a name from, if that is not ``tensordict_consolidate``. A
            home that ends in the name is the value itself.
    """
    namespace = vars(sys.modules[module_name])

    def find(name: str) -> Any:
        if name not in homes and name not in namespace.get("__all__", ()):
            raise AttributeError(f"module {module_name!r} has no attribute {name!r}")
        home = importlib.import_module(homes.get(name, "tensordict_consolidate"))
        namespace[name] = home if home.__name__.endswith(f".{name}") else getattr(home, name)
        return namespace[name]

    return find, lambda: sorted({*namespace, *namespace["__all__"], *homes})


_import_containers()
