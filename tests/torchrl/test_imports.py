"""Whatever TorchRL's source imports from tensordict is there, also inside its functions."""

import ast
import importlib
from pathlib import Path

import pytest

torchrl = pytest.importorskip("torchrl")


def test_every_import_in_torchrl_resolves():
    wanted = {
        (node.module, alias.name)
        for file in Path(torchrl.__file__).parent.rglob("*.py")
        for node in ast.walk(ast.parse(file.read_bytes()))
        if isinstance(node, ast.ImportFrom) and not node.level
        if node.module.partition(".")[0] == "tensordict"
        for alias in node.names
    }
    assert len(wanted) > 80
    for module, name in sorted(wanted):
        if not hasattr(importlib.import_module(module), name):
            importlib.import_module(f"{module}.{name}")
