import compileall
import gc
import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from openagents import registry
from tests.fleet.servers import postgres_programs, postgres_server

settings.register_profile(
    "quick", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")


@pytest.hookimpl(tryfirst=True)
def pytest_cmdline_main(config):
    """The whole default suite uses every core. A few files are done sooner than workers would start."""
    is_whole_suite = config.args_source is pytest.Config.ArgsSource.TESTPATHS and config.option.markexpr == "not real"
    is_undecided = config.getoption("numprocesses", "no xdist") is None and not hasattr(config, "workerinput")
    if is_whole_suite and is_undecided and not config.option.keyword:
        config.option.numprocesses, config.option.dist = "auto", "worksteal"


def pytest_configure(config):
    """Many tests start Python. Under PYTHONDONTWRITEBYTECODE, each would compile the package anew."""
    if not hasattr(config, "workerinput"):
        compileall.compile_dir(Path(__file__).parents[1] / "openagents", quiet=2)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "shared" in item.fixturenames:  # that folder serves the local models, and llama.cpp takes every core
            item.add_marker("alone")


def _collect_and_freeze():
    """What survives is mostly modules and test items. Searching those for garbage takes half a second each time."""
    gc.collect()
    gc.freeze()


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    gc.disable()
    try:
        return (yield)
    finally:
        gc.enable()
        _collect_and_freeze()


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_protocol(item, nextitem):
    """Tests that turn warnings into errors must not fail for what another file's tests left open."""
    result = yield
    if nextitem and nextitem.path != item.path:
        _collect_and_freeze()
    return result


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


@pytest.fixture(scope="session")
def postgres():
    """A server, in which each test makes its own database."""
    pytest.importorskip("psycopg")
    if not postgres_programs():
        pytest.skip("PostgreSQL is not installed")
    # No test cuts the power, and flushing every database after a crash can take longer than a lease lasts.
    with postgres_server(fsync=False) as server:
        yield server


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and os.environ.get("OPENAGENTS_NO_SKIPS"):
        report.outcome, report.longrepr = "failed", f"skipping is forbidden here: {report.longrepr[2]}"
    return report
