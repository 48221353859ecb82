"""The names that pickles and ``torch.save`` files hold, and where their objects are today.

To move or rename a function or class that stored data names, add a row to ``MOVED``, and leave no
file at the old path. If the old module stays, end it with ``__getattr__ = moved_names(__name__)``.
Nothing is imported here until a file names it.
"""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, Final

import torch


class Unused:
    """Stands for a stored object that nothing needs any more. It only keeps what it is given."""

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments


_CONSOLIDATE = "tensordict_consolidate"
_UNUSED = f"{__name__}.Unused"

# From the stored name to today's.
MOVED: Final[dict[str, str]] = {
    f"{_CONSOLIDATE}.block.memory.load_storage": f"{_CONSOLIDATE}.common.mapped.load_storage",
    f"{_CONSOLIDATE}.memmap._mapping.map_file": f"{_CONSOLIDATE}.common.mapped.map_file",
    f"{_CONSOLIDATE}.memmap._mapping.FileOrigin": _UNUSED,
    f"{_CONSOLIDATE}.memmap._mirror.FolderMirror": _UNUSED,
    f"{_CONSOLIDATE}.memmap._tree.Kind": _UNUSED,
    f"{_CONSOLIDATE}.memmap._tree.Objects": _UNUSED,
    f"{_CONSOLIDATE}.hdf5._persistent._reopened": f"{_CONSOLIDATE}.persistent._reopened",
}

# Today's names of the functions that ``torch.load(weights_only=True)`` may call, under any name
# that they have had. A file can pass them anything, so they import nothing and run no user code.
SAFE_TO_CALL: Final = (
    "tensordict_consolidate.common.mapped.load_storage",
    "tensordict_core._containers.params.rebuild_params",
    "tensordict_core._ops.consolidation.unpickle_block",
    "tensordict_core._pickle.leaves.rebuild_leaves",
    "tensordict_core._pickle.trees.rebuild_dense",
    "tensordict_core._pickle.trees.rebuild_lazy",
    "tensordict_core._pickle.trees.rebuild_objects",
    "tensordict_core._pickle.trees.rebuild_wrapper",
)


def moved_names(module: str) -> Callable[[str], Any]:
    """Return the ``__getattr__`` that finds the names which have left a module."""

    def find(name: str) -> Any:
        if f"{module}.{name}" not in MOVED:
            raise AttributeError(f"module {module!r} has no attribute {name!r}")
        return _resolve(MOVED[f"{module}.{name}"])

    return find


def _resolve(name: str) -> Any:
    module, _, attribute = name.rpartition(".")
    return getattr(importlib.import_module(module), attribute)


class _OldModules:
    """Supplies the modules that are gone. Python asks it last, so it hides none that exists."""

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        is_old = "." in name and any(old.startswith(f"{name}.") for old in MOVED)
        return ModuleSpec(name, self, is_package=True) if is_old else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = moved_names(module.__name__)


def _on_first_call(name: str) -> Callable[..., Any]:
    return lambda *args: _resolve(name)(*args)


def enter_stored_names() -> None:
    """Let ``pickle`` and ``torch.load`` find every stored name."""
    sys.meta_path.append(_OldModules())
    names = {name: name for name in SAFE_TO_CALL} | MOVED
    torch.serialization.add_safe_globals(
        [(_on_first_call(new), old) for old, new in names.items() if new in SAFE_TO_CALL]
    )


enter_stored_names()
