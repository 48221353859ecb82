"""Times every job, each beside its baseline. ``compare.py`` sets them against the PyPI release."""

import pytest

from support.jobs import JOBS

NAMES = [pytest.param(name, marks=[pytest.mark.cuda] * name.startswith("cuda/")) for name in JOBS]


@pytest.mark.parametrize("side", ["tensordict", "baseline"])
@pytest.mark.parametrize("name", NAMES)
def test_job(benchmark, name, side):
    work = JOBS[name]()[side == "baseline"]
    if work is None:
        pytest.skip("this job has no baseline")
    benchmark.group = name
    benchmark(work)
