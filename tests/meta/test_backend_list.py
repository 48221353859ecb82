"""``tensordict_core.backend`` lists all of core that its siblings use, and nothing besides."""

import ast
import re

import tensordict_core as core
from support import REPOSITORY
from tensordict_core import backend

PACKAGES = REPOSITORY / "packages"


def nodes_of(*packages):
    paths = [path for name in packages for path in (PACKAGES / name / "src").rglob("*.py")]
    return [node for path in paths for node in ast.walk(ast.parse(path.read_text("utf-8")))]


SIBLINGS = nodes_of("tensordict-typed", "tensordict-consolidate", "tensordict")
CONTAINERS = [core.TensorDict, core.LazyStackedTensorDict, core.NonTensorData, core.NonTensorStack]
MEMBERS = {
    name
    for container in [*CONTAINERS, backend.Wrapper, backend.IndexView]
    for cls in container.__mro__
    for name in [*vars(cls), *vars(cls).get("__annotations__", ())]
    if cls.__module__.startswith("tensordict_core") and re.match("_[a-z]", name)
}


def private_members_in_use():
    """Those that a sibling reads, and those that it overrides."""
    names = {node.attr for node in SIBLINGS if isinstance(node, ast.Attribute)}
    for item in [item for node in SIBLINGS if isinstance(node, ast.ClassDef) for item in node.body]:
        targets = getattr(item, "targets", [getattr(item, "target", item)])
        names |= {getattr(target, "id", None) or getattr(target, "name", "") for target in targets}
    return names & MEMBERS


def test_siblings_use_only_the_listed_private_members():
    assert private_members_in_use() - backend.PRIVATE_MEMBERS == set()


def test_core_has_every_listed_member():
    assert set() == backend.PRIVATE_MEMBERS - MEMBERS


def test_every_export_has_a_user():
    imported = {
        alias.name
        for node in SIBLINGS
        if isinstance(node, ast.ImportFrom) and node.module == backend.__name__
        for alias in node.names
    }
    in_guide = set(re.findall(r"\w+", (REPOSITORY / "CONTRIBUTING.md").read_text("utf-8")))
    assert set(backend.__all__) - imported - in_guide - {"PRIVATE_MEMBERS"} == set()
