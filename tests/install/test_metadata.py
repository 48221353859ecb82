"""The six pyproject files agree with each other and with the source."""

import ast
import sys
import tomllib

import pytest
from hatchling.metadata.core import ProjectMetadata
from hatchling.plugin.manager import PluginManager
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.version import Version

import tensordict
from support import REPOSITORY


def settings(folder):
    return tomllib.loads((folder / "pyproject.toml").read_text(encoding="utf-8"))


ROOT = settings(REPOSITORY)
MEMBERS = {
    folder.name: settings(folder)["project"] for folder in sorted(REPOSITORY.glob("packages/t*"))
}


def requirements(name):
    return {each.name: each for each in map(Requirement, MEMBERS[name]["dependencies"])}


def libraries(name, extra):
    """Return what the extra of a member asks for, following those of its siblings."""
    found = set()
    for each in map(Requirement, MEMBERS[name]["optional-dependencies"][extra]):
        if each.name in MEMBERS:
            found.update(*(libraries(each.name, inner) for inner in each.extras))
        else:
            found.add(str(each))
    return found


def version(name):
    return Version(ProjectMetadata(str(REPOSITORY / "packages" / name), PluginManager()).version)


def test_the_version_suits_torchrl_and_differs_from_any_pypi_release():
    for found in (version("tensordict"), Version(tensordict.__version__)):
        assert found in SpecifierSet(">=0.15.2,<0.16")
        assert found.local


@pytest.mark.parametrize("name", MEMBERS)
def test_a_package_names_the_release_of_each_sibling_and_has_the_hook_that_pins_it(name):
    hook = (REPOSITORY / "packages" / "tensordict" / "hatch_build.py").read_bytes()
    for sibling in requirements(name).keys() & MEMBERS.keys():
        assert requirements(name)[sibling].specifier == f"=={version(sibling).public}"
        assert (REPOSITORY / "packages" / name / "hatch_build.py").read_bytes() == hook


@pytest.mark.parametrize("name", MEMBERS)
def test_a_package_declares_what_it_imports(name):
    imported = set()
    for path in (REPOSITORY / "packages" / name / "src").rglob("*.py"):
        for statement in ast.parse(path.read_text(encoding="utf-8")).body:
            if isinstance(statement, ast.Import):
                imported.update(alias.name for alias in statement.names)
            elif isinstance(statement, ast.ImportFrom) and not statement.level:
                imported.add(statement.module)
    roots = {module.partition(".")[0] for module in imported} - sys.stdlib_module_names
    assert {root.replace("_", "-") for root in roots} <= {name, *requirements(name)}


def test_the_root_and_the_meta_package_forward_every_extra():
    offered = {}
    for name, member in MEMBERS.items():
        for extra in member.get("optional-dependencies", {}):
            offered.setdefault(extra, set()).update(libraries(name, extra))
    from_root = ROOT["project"]["optional-dependencies"]
    assert {extra: set(each) for extra, each in from_root.items()} == offered
    assert {extra: libraries("tensordict", extra) for extra in offered} == offered


def test_the_root_builds_every_member():
    commands = ROOT["tool"]["hatch"]["envs"]["dist"]["scripts"]["build"]
    assert {command.rpartition("/")[2] for command in commands} == MEMBERS.keys()
