"""Makes the modules that ``_exports`` lists. Each imports a name when it is first used."""

from __future__ import annotations

import importlib
import sys
from importlib import metadata
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from tensordict._exports import ALIASES, EXPORTS, HOMES
from tensordict_core.backend import optional_import

_ROOT = "tensordict"
_EVERY_NAME = frozenset(" ".join([*EXPORTS.values(), *ALIASES]).split())


def install() -> None:
    """Complete the package itself, and let ``import`` find its submodules."""
    root, finder = sys.modules[_ROOT], _Finder()
    finder.exec_module(root)
    # Ahead of the other finders, which would take a folder of stubs for a namespace package.
    sys.meta_path.insert(0, finder)
    # ``memmap`` and ``tensorclass`` are functions too. A later import would replace them.
    for name in root.__all__:
        if f"{_ROOT}.{name}" in EXPORTS:
            importlib.import_module(f"{_ROOT}.{name}")
            delattr(root, name)


def installed_version() -> str:
    """Return the version of this build. A checkout that is merely on the path has no digest."""
    versions = (found.version for found in metadata.distributions(name=_ROOT))
    return next((version for version in versions if "+mono" in version), "0.15.7+mono")


class _Finder:
    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        if name == _ROOT or name not in EXPORTS:
            return None
        return ModuleSpec(name, self, is_package=bool(_children(name)))  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        path, namespace = module.__name__, vars(module)
        exported, children = sorted(set(EXPORTS[path].split())), _children(path)
        # Programs also import a name from a module of the PyPI release that merely uses it.
        known = frozenset(exported) if path == _ROOT else _EVERY_NAME

        def find(name: str) -> Any:
            if name in children and not (path == _ROOT and name in exported):
                return importlib.import_module(f"{path}.{name}")
            if name not in known or (found := _lookup(name)) is None:
                raise AttributeError(f"module {path!r} has no attribute {name!r}")
            return namespace.setdefault(name, found)

        namespace["__all__"], namespace["__getattr__"] = exported, find
        namespace["__dir__"] = lambda: sorted({*namespace, *exported, *children})


def _children(path: str) -> list[str]:
    parts = [other.rpartition(".") for other in EXPORTS]
    return [name for parent, _, name in parts if parent == path]


def _lookup(name: str) -> Any:
    if name in ALIASES:
        library, _, original = ALIASES[name].rpartition(".")
        return getattr(optional_import(library, f"it with `pip install {library}`"), original)
    homes = map(importlib.import_module, HOMES)
    return next((getattr(home, name) for home in homes if name in home.__all__), None)
