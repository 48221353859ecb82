"""Times every operation on every container. ``compare.py --every`` sets them against PyPI's."""

import pytest
import torch

from support.every_container import JOBS


@pytest.mark.parametrize("name", JOBS)
@pytest.mark.benchmark(max_time=0.02)
def test_job(benchmark, name):
    benchmark.group = name.partition("/")[2]
    with torch.no_grad():
        benchmark(JOBS[name]()[0])
