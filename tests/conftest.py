import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from openagents import registry

settings.register_profile(
    "quick", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")


@pytest.fixture(params=["asyncio", "trio"])
def anyio_backend(request):
    return request.param


@pytest.fixture(autouse=True)
def own_registry():
    with registry.isolated():
        yield


@pytest.fixture(scope="session")
def shared():
    """The folder of shared data beside the checkout."""
    folder = Path(__file__).parents[2] / "shared"
    if not folder.is_dir():
        pytest.skip("there is no shared folder beside the checkout")
    return folder


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and os.environ.get("OPENAGENTS_NO_SKIPS"):
        report.outcome, report.longrepr = "failed", f"skipping is forbidden here: {report.longrepr[2]}"
    return report
