"""The pickles and ``torch.save`` files of each release, and of the PyPI release, open whole."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from support.pickled import SAMPLES

ARCHIVES = sorted((Path(__file__).parent / "frozen").glob("pickles-*.zip"))


@pytest.fixture(scope="module", params=ARCHIVES, ids=lambda archive: archive.stem)
def outcomes(request, tmp_path_factory):
    path = os.pathsep.join([str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH", "")])
    done = subprocess.run(
        [sys.executable, "-m", "support.pickled", "read", request.param],
        cwd=tmp_path_factory.mktemp("frozen"),
        env={**os.environ, "PYTHONPATH": path},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return {name: ways for name, ways in json.loads(done.stdout).items() if ways}


def test_every_frozen_sample_opens(outcomes):
    assert SAMPLES.keys() - outcomes.keys() <= {"shared"}  # The PyPI release cannot save that.
    assert "weights_only" in outcomes["block_text"]
    errors = [
        f"{name}, {way}: {error}"
        for name, ways in outcomes.items()
        for way, error in ways.items()
        if error
    ]
    assert not errors, "\n".join(errors)
