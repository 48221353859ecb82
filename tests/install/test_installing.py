"""Each documented way to install gives a working product, outside the checkout."""

import shutil
import sys
import tarfile
import zipfile

import pytest
from hatchling.metadata.core import ProjectMetadata
from hatchling.plugin.manager import PluginManager

from support import REPOSITORY
from support.environments import Environment, call

KEYS, CORE, TYPED = "tensordict-keys", "tensordict-core", "tensordict-typed"
CONSOLIDATE, META, ROOT = "tensordict-consolidate", "tensordict", "tensordict-workspace"
FIVE = {KEYS, CORE, TYPED, CONSOLIDATE, META}
TORCH = ["torch", "numpy"]
SERVICE_LIBRARIES = [*TORCH, "fsspec", "tqdm", "zlib-ng"]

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
IS_LATER = "import tensordict_keys; print(hasattr(tensordict_keys, 'LATER'))"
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


def copy_packages(folder):
    caches = shutil.ignore_patterns("__pycache__", ".*")
    shutil.copytree(REPOSITORY / "packages", folder / "packages", ignore=caches)
    for name in ("pyproject.toml", "LICENSE", ".gitignore"):
        shutil.copy(REPOSITORY / name, folder)


def commit(folder):
    settings = ["user.name=tests", "user.email=tests@example.invalid", "commit.gpgsign=false"]
    git = ["git", *(word for setting in settings for word in ("-c", setting))]
    for command in (["init"], ["add", "."], ["commit", "--message", "Snapshot"]):
        call(*git, *command, cwd=folder)
    return call("git", "rev-parse", "HEAD", cwd=folder).strip()


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    """The packages as they are on disk, committed or not, with no git repository around them."""
    folder = tmp_path_factory.mktemp("clone")
    copy_packages(folder)
    return folder


@pytest.fixture(scope="module")
def history(tmp_path_factory):
    """The URL of a repository, and its two commits. The second adds a name to the keys package."""
    folder = tmp_path_factory.mktemp("history")
    copy_packages(folder)
    first = commit(folder)
    with open(folder / "packages" / KEYS / "src" / "tensordict_keys" / "__init__.py", "a") as file:
        file.write("LATER = True\n")
    # pip before 24 wants a host in a named git+file requirement.
    return "git+" + folder.as_uri().replace("file://", "file://localhost", 1), first, commit(folder)


@pytest.fixture(scope="module")
def dist(clone, tmp_path_factory):
    """What `hatch run dist:build` makes: an sdist of each package, and a wheel from each sdist."""
    folder = tmp_path_factory.mktemp("dist")
    for package in (clone / "packages" / name for name in FIVE):
        call(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, package)
    return folder


def built(dist, name, suffix=".whl"):
    (file,) = dist.glob(f"{name.replace('-', '_')}-*{suffix}")
    return file


def stranger(folder, name, version):
    """Write a wheel that another project might publish under one of our names."""
    module = name.replace("-", "_")
    path, info = folder / f"{module}-{version}-py3-none-any.whl", f"{module}-{version}.dist-info"
    files = {
        f"{module}/__init__.py": "",
        f"{module}/base.py": "",
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }
    with zipfile.ZipFile(path, "w") as wheel:
        for member, text in files.items():
            wheel.writestr(member, text)
        wheel.writestr(f"{info}/RECORD", "".join(f"{member},,\n" for member in files))
    return path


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


def test_keys_alone_in_an_empty_environment(history, tmp_path):
    environment = Environment(tmp_path)
    environment.install(f"{history[0]}#subdirectory=packages/{KEYS}")
    assert environment.installed() == {KEYS}
    assert environment.run("-c", KEYS_ALONE).strip() == "{'z.b': 1}"


def test_a_service_gets_the_commit_that_it_pins_and_no_mixture(history, tmp_path):
    url, first, second = history
    environment, file = Environment(tmp_path, SERVICE_LIBRARIES), tmp_path / "requirements.txt"

    def install(*commits):
        pins = zip((KEYS, CORE, CONSOLIDATE), commits)
        file.write_text("".join(f"{n} @ {url}@{c}#subdirectory=packages/{n}\n" for n, c in pins))
        environment.install("--requirement", file)
        return environment.run("-c", IS_LATER).strip()

    assert install(first, first, first) == "False"
    assert install(second, second, second) == "True"
    with pytest.raises(AssertionError, match="ResolutionImpossible"):
        install(first, second)
    assert environment.installed() == {KEYS, CORE, CONSOLIDATE}
    assert environment.run("-c", SERVICE).strip() == "[0, 1, 2]"
    assert "int64" in environment.run("inspect", "data.td", program="tensordict")


def test_no_index_can_stand_in_for_a_sibling(dist, tmp_path):
    environment = Environment(tmp_path, TORCH)
    release = built(dist, KEYS).name.split("-")[1].partition("+")[0]
    for version in (release, "99"):
        stranger(tmp_path, KEYS, version)
    with pytest.raises(AssertionError, match=rf"{KEYS}=={release}\+mono"):
        environment.install("--find-links", tmp_path, built(dist, CORE))


def test_core_without_consolidate_works_and_says_what_to_install(dist, tmp_path):
    environment = Environment(tmp_path, TORCH)
    environment.install("--find-links", dist, CORE)
    assert environment.installed() == {KEYS, CORE}
    rows, _, advice = environment.run("-c", CORE_ALONE).partition("\n")
    assert rows == "[1, 2]"
    assert CONSOLIDATE in advice and "install" in advice.lower()


def test_everything_from_a_clone_replaces_another_tensordict(clone, tmp_path):
    environment, other = (
        Environment(tmp_path, SERVICE_LIBRARIES),
        stranger(tmp_path, META, "0.16.2"),
    )
    environment.install(other)
    environment.install(".", cwd=clone)
    assert environment.installed() == FIVE | {ROOT}
    assert not (environment.site_packages / META / "base.py").exists()
    assert_runs_the_main_job(environment)
    environment.pip("check")
    environment.install(other)
    with pytest.raises(AssertionError, match=rf"{ROOT} .* but you have {META} 0\.16\.2"):
        environment.pip("check")


def test_everything_from_a_git_url_follows_its_commit_and_replays(history, tmp_path):
    url, first, second = history
    environment, again = (Environment(tmp_path / name, SERVICE_LIBRARIES) for name in "ab")
    environment.install(f"{url}@{first}")
    environment.install(f"{url}@{second}")
    frozen = [line for line in environment.pip("freeze").splitlines() if line.startswith(META)]
    assert len(frozen) == 6 and all(f"@{second}" in line for line in frozen)
    (tmp_path / "frozen.txt").write_text("\n".join(frozen))
    again.install("--requirement", tmp_path / "frozen.txt")
    assert again.installed() == FIVE | {ROOT}
    assert again.run("-c", IS_LATER).strip() == "True"
    assert_runs_the_main_job(again)


@pytest.mark.parametrize(
    ("origin", "is_recorded"),
    [
        ("ssh://git@example.invalid/project", True),
        ("https://name:secret@example.invalid/project", False),
        ("https://secret@example.invalid/project", False),
    ],
)
def test_the_root_records_its_origin_but_no_secret(tmp_path, origin, is_recorded):
    folder = tmp_path / "pip-req-build-0"
    copy_packages(folder)
    commit(folder)
    call("git", "remote", "add", "origin", origin, cwd=folder)
    required = " ".join(ProjectMetadata(str(folder), PluginManager()).core.dependencies)
    assert ("example.invalid" in required) is is_recorded


def test_everything_from_wheels(dist, tmp_path):
    environment = Environment(tmp_path, SERVICE_LIBRARIES)
    environment.install(*(built(dist, name) for name in FIVE))
    assert environment.installed() == FIVE
    assert_runs_the_main_job(environment)
    version = environment.run("-c", "import tensordict; print(tensordict.__version__)").strip()
    assert version == built(dist, META).name.split("-")[1]
