"""Clean virtual environments, made in a second and with no network.

Third-party libraries are linked in from the running interpreter, and pip may use no index. So a
test never downloads torch, and never gets a stranger's package under one of our names.
"""

import os
import subprocess
import sys
import sysconfig
import venv
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name


def call(*command, cwd=None, env=None):
    """Run a command that must succeed, and return what it printed."""
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, f"{command} failed:\n{done.stdout}\n{done.stderr}"
    return done.stdout


def with_dependencies(names):
    """Return the installed distributions called ``names``, and all that they require."""
    found = {}
    seen = set()
    pending = [(name, "") for name in names]
    while pending:
        name, extra = wanted = pending.pop()
        if wanted in seen:
            continue
        seen.add(wanted)
        distribution = found[canonicalize_name(name)] = metadata.distribution(name)
        for requirement in map(Requirement, distribution.requires or ()):
            if not requirement.marker or requirement.marker.evaluate({"extra": extra}):
                pending += [(requirement.name, extra) for extra in ("", *requirement.extras)]
    return found.values()


def top_level_paths(distribution):
    if distribution.read_text("RECORD"):
        return {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}
    # conda ships some packages with an egg-info folder, which has no list of installed files.
    modules = distribution.read_text("top_level.txt").split()
    patterns = [*modules, *(f"{name}.py" for name in modules), f"{distribution.name}-*.egg-info"]
    site = Path(distribution.locate_file(""))
    return {path.name for pattern in patterns for path in site.glob(pattern)}


def link_distributions(names, folder):
    for distribution in with_dependencies(names):
        for top in top_level_paths(distribution):
            if not (folder / top).exists():
                (folder / top).symlink_to(distribution.locate_file(top))


class Environment:
    """A virtual environment in ``folder`` that has only ``libraries``, and not even pip."""

    def __init__(self, folder, libraries=()):
        self.folder = folder
        root = folder / "venv"
        venv.create(root, symlinks=os.name != "nt")
        paths = sysconfig.get_paths("venv", {"base": root, "platbase": root})
        self.scripts = Path(paths["scripts"])
        self.python = self.scripts / ("python.exe" if os.name == "nt" else "python")
        self.site_packages = Path(paths["purelib"])
        self.variables = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
        link_distributions(libraries, self.site_packages)

    def pip(self, *arguments, cwd=None, variables=None):
        command = [sys.executable, "-m", "pip", "--python", self.python, "--no-cache-dir"]
        return call(*command, *arguments, cwd=cwd, env=self.variables | (variables or {}))

    def install(self, *arguments, cwd=None):
        # pip would fetch the build backend. Lend it ours, for this command only.
        backend = self.folder / "backend"
        backend.mkdir(exist_ok=True)
        link_distributions(["hatchling"], backend)
        options = ["--no-index", "--no-build-isolation", "--no-compile"]
        self.pip("install", *options, *arguments, cwd=cwd, variables={"PYTHONPATH": str(backend)})

    def run(self, *arguments, program=None):
        """Run Python, or another of the environment's programs, outside the checkout."""
        executable = self.scripts / program if program else self.python
        return call(executable, *arguments, cwd=self.folder, env=self.variables)

    def installed(self):
        """Return the names of this project's distributions that are installed."""
        found = metadata.distributions(path=[str(self.site_packages)])
        return {each.name for each in found if each.name.startswith("tensordict")}
