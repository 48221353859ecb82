"""Settings and fixtures for every test."""

import os
import re
from importlib.util import find_spec

import pytest
from hypothesis import HealthCheck, settings

from support import pypi_release as release

pytest_plugins = ["support.redis_server"]
if find_spec("torch"):  # tests/keys also runs where tensordict-keys is installed alone.
    pytest_plugins.append("support.containers")

# Set before torch is imported, and inherited by child processes: test workers share few cores.
os.environ.setdefault("OMP_NUM_THREADS", "1")

settings.register_profile(
    "quick",
    max_examples=50,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.register_profile("thorough", settings.get_profile("quick"), max_examples=2000)
settings.load_profile("quick")

# CI installs every library and server, so there a skip for want of one hides a broken setup.
IN_CI = os.environ.get("CI", "").lower() == "true"
MISSING_DEPENDENCY = re.compile("could not import|not installed|redis-server", re.IGNORECASE)


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")


def refuse_skip_in_ci(report):
    if IN_CI and report.skipped and not hasattr(report, "wasxfail"):
        reason = report.longrepr[-1]
        if MISSING_DEPENDENCY.search(reason):
            report.outcome = "failed"
            report.longrepr = f"With CI=true, a missing dependency is a failure. {reason}"
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport():
    return refuse_skip_in_ci((yield))


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report():
    return refuse_skip_in_ci((yield))


@pytest.fixture(scope="session")
def pypi_release():
    """The PyPI release of tensordict: ``.path``, ``.env`` and ``.run(code, *args)``."""
    try:
        return release.install()
    except release.InstallError as error:
        pytest.skip(str(error))


@pytest.fixture(scope="module")
def unsynced():
    """Skip the waits for the disk, in a module that writes over data hundreds of times."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("os.fsync", lambda descriptor: None)
        yield
