"""Runs the storage tests on the oldest version of each library that the packages accept.

The libraries go in a temporary folder, ahead of the environment's own. torch stays as it is: an
older one is a download of gigabytes. Further arguments go to pytest.
"""

import os
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

from packaging.requirements import Requirement

REPOSITORY = Path(__file__).resolve().parents[2]
# The files that call those libraries. The tables of faults and of processes test only our code.
SUBJECTS = "array_files block_files hdf5 store_rows tables text_tables urls zarr"
TESTS = [f"tests/consolidate/test_{subject}.py" for subject in SUBJECTS.split()]
# The tests need one that works with the oldest NumPy.
PANDAS = "pandas==2.2.3"


def oldest():
    """Return a pin for each library of tensordict-consolidate, those of its extras included."""
    path = REPOSITORY / "packages" / "tensordict-consolidate" / "pyproject.toml"
    project = tomllib.loads(path.read_text(encoding="utf-8"))["project"]
    groups = [project["dependencies"], *project["optional-dependencies"].values()]
    return [
        f"{each.name}=={bound.version}"
        for each in (Requirement(line) for group in groups for line in group)
        for bound in each.specifier
        if bound.operator == ">=" and each.name != "torch"
    ]


def main(arguments):
    pins = oldest()
    print("Lower bounds:", *pins, flush=True)
    with tempfile.TemporaryDirectory() as folder:
        install = [
            "install",
            "--quiet",
            "--no-compile",
            "--no-warn-conflicts",
            "--only-binary=:all:",
            "--target",
        ]
        subprocess.run([sys.executable, "-m", "pip", *install, folder, *pins, PANDAS], check=True)
        search = os.pathsep.join([folder, *filter(None, [os.environ.get("PYTHONPATH")])])
        command = [sys.executable, "-m", "pytest", "--quiet", *(arguments or TESTS)]
        return subprocess.call(command, cwd=REPOSITORY, env=os.environ | {"PYTHONPATH": search})


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
