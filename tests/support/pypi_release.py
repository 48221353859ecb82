"""The PyPI release of tensordict, in a folder of its own, for exchanging data and for timing.

It takes the same import name as this project, so it only ever runs in a child process.
``python tests/support/pypi_release.py`` installs it and prints the folder.
"""

import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

VERSION = "0.16.2"
# Installed without dependencies, so that it runs on this interpreter's torch and numpy.
REQUIREMENTS = [f"tensordict=={VERSION}", "pyvers", "cloudpickle", "packaging"]


class InstallError(RuntimeError):
    """pip could not install the release, for example for want of a network."""


@dataclass(frozen=True)
class PyPIRelease:
    path: Path

    @property
    def env(self):
        """The environment in which ``import tensordict`` finds the release."""
        return {**os.environ, "PYTHONPATH": str(self.path)}

    def run(self, code, *args, timeout=300):
        """Run Python source on the release, with ``args`` as ``sys.argv[1:]``; return stdout."""
        done = subprocess.run(
            [sys.executable, "-P", "-c", code, *map(str, args)],
            env=self.env,
            capture_output=True,
            text=True,
            timeout=timeout,
        )
        if done.returncode:
            raise RuntimeError(f"The code failed on the PyPI release:\n{done.stderr}")
        return done.stdout


def install():
    """Return the release, after installing it into the user's cache if it is not there."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "tensordict-tests"
    folder = cache / f"pypi-{VERSION}-{sys.implementation.cache_tag}"
    if folder.exists():
        return PyPIRelease(folder)
    cache.mkdir(parents=True, exist_ok=True)
    # The folder appears whole or not at all, also when two test workers get here at once.
    with tempfile.TemporaryDirectory(dir=cache) as scratch:
        target = Path(scratch, "release")
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps"]
        done = subprocess.run(
            [*pip, "--target", target, *REQUIREMENTS], capture_output=True, text=True
        )
        if done.returncode:
            raise InstallError(f"The PyPI release is not installed. pip said:\n{done.stderr}")
        try:
            target.rename(folder)
        except OSError:
            if not folder.exists():
                raise
    return PyPIRelease(folder)


if __name__ == "__main__":
    print(install().path)
