"""Each documented way to install gives a working product, outside the checkout."""

import shutil
import sys
import tarfile
import zipfile

import pytest

from support import REPOSITORY
from support.environments import Environment, call

KEYS, CORE, TYPED = "tensordict-keys", "tensordict-core", "tensordict-typed"
CONSOLIDATE, META, ROOT = "tensordict-consolidate", "tensordict", "tensordict-workspace"
FIVE = {KEYS, CORE, TYPED, CONSOLIDATE, META}
TORCH = ["torch", "numpy"]

KEYS_ALONE = """
from importlib.util import find_spec
from tensordict_keys import flatten_keys, rename_keys

assert not any(map(find_spec, ["torch", "numpy", "tensordict_core"]))
print(flatten_keys(rename_keys({"a": {"b": 1}}, {"a": "z"})))
"""
SERVICE = """
import torch
from tensordict_core import TensorDict

TensorDict({"a": {"b": torch.arange(3)}}, [3]).consolidate("data.td")
print(TensorDict.from_consolidated("data.td")["a", "b"].tolist())
"""
CORE_ALONE = """
import torch
from tensordict_core import TensorDict

td = TensorDict({"a": torch.arange(3)}, [3])
print(td[1:]["a"].tolist())
try:
    td.consolidate()
except ImportError as error:
    print(error)
"""


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    """A git repository of the packages as they are on disk, committed or not."""
    folder = tmp_path_factory.mktemp("clone")
    caches = shutil.ignore_patterns("__pycache__", ".*")
    shutil.copytree(REPOSITORY / "packages", folder / "packages", ignore=caches)
    for name in ("pyproject.toml", "LICENSE", ".gitignore"):
        shutil.copy(REPOSITORY / name, folder)
    settings = ["user.name=tests", "user.email=tests@example.invalid", "commit.gpgsign=false"]
    git = ["git", *(word for setting in settings for word in ("-c", setting))]
    for command in (["init"], ["add", "."], ["commit", "--message", "Snapshot"]):
        call(*git, *command, cwd=folder)
    return folder


@pytest.fixture(scope="module")
def url(clone):
    # pip before 24 wants a host in a named git+file requirement.
    return "git+" + clone.as_uri().replace("file://", "file://localhost", 1)


@pytest.fixture(scope="module")
def dist(clone, tmp_path_factory):
    """What `hatch run dist:build` makes: an sdist of each package, and a wheel from each sdist."""
    folder = tmp_path_factory.mktemp("dist")
    for package in (clone / "packages").iterdir():
        call(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, package)
    return folder


def built(dist, name, suffix=".whl"):
    (file,) = dist.glob(f"{name.replace('-', '_')}-*{suffix}")
    return file


def assert_runs_the_main_job(environment):
    shutil.copy(REPOSITORY / "docs" / "examples" / "quickstart.py", environment.folder)
    assert "Another process read the same" in environment.run("quickstart.py")


@pytest.mark.parametrize("name", sorted(FIVE))
def test_a_distribution_holds_its_own_package_whole_and_no_other(dist, clone, name):
    source = clone / "packages" / name / "src"
    files = {path.relative_to(source).as_posix() for path in source.rglob("*") if path.is_file()}
    assert f"{name.replace('-', '_')}/py.typed" in files
    with zipfile.ZipFile(built(dist, name)) as wheel:
        assert {path for path in wheel.namelist() if ".dist-info/" not in path} == files
        assert any(path.endswith("/LICENSE") for path in wheel.namelist())
    with tarfile.open(built(dist, name, ".tar.gz")) as sdist:
        assert {"README.md", "LICENSE"} <= {path.partition("/")[2] for path in sdist.getnames()}


def test_keys_alone_in_an_empty_environment(url, tmp_path):
    environment = Environment(tmp_path)
    environment.install(f"{url}#subdirectory=packages/{KEYS}")
    assert environment.installed() == {KEYS}
    assert environment.run("-c", KEYS_ALONE).strip() == "{'z.b': 1}"


def test_a_service_without_the_typed_package(clone, tmp_path):
    environment = Environment(tmp_path, TORCH)
    environment.install(*(f"./packages/{name}" for name in (KEYS, CORE, CONSOLIDATE)), cwd=clone)
    assert environment.installed() == {KEYS, CORE, CONSOLIDATE}
    assert environment.run("-c", SERVICE).strip() == "[0, 1, 2]"
    assert "int64" in environment.run("inspect", "data.td", program="tensordict")


def test_core_without_consolidate_works_and_says_what_to_install(dist, tmp_path):
    environment = Environment(tmp_path, TORCH)
    environment.install("--find-links", dist, CORE)
    assert environment.installed() == {KEYS, CORE}
    rows, _, advice = environment.run("-c", CORE_ALONE).partition("\n")
    assert rows == "[1, 2]"
    assert CONSOLIDATE in advice and "install" in advice.lower()


def test_everything_from_a_clone(clone, tmp_path):
    environment = Environment(tmp_path, TORCH)
    environment.install(".", cwd=clone)
    assert environment.installed() == FIVE | {ROOT}
    assert_runs_the_main_job(environment)


def test_everything_from_a_git_url(url, tmp_path):
    environment = Environment(tmp_path, TORCH)
    environment.install(url)
    assert environment.installed() == FIVE | {ROOT}
    assert_runs_the_main_job(environment)


def test_everything_from_wheels(dist, tmp_path):
    environment = Environment(tmp_path, TORCH)
    environment.install("--only-binary", ":all:", "--find-links", dist, META)
    assert environment.installed() == FIVE
    assert_runs_the_main_job(environment)


def test_everything_from_sdists(dist, tmp_path):
    environment = Environment(tmp_path, TORCH)
    environment.install(*(built(dist, name, ".tar.gz") for name in FIVE))
    assert environment.installed() == FIVE
    assert_runs_the_main_job(environment)
