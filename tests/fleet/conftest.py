import shutil

import pytest

from tests.fleet.servers import temporal_server


@pytest.fixture
def dsn(postgres):
    return postgres.new_database()


@pytest.fixture(scope="package")
def temporal():
    pytest.importorskip("temporalio")
    if not shutil.which("temporal"):
        pytest.skip("the temporal command is not installed")
    with temporal_server() as address:
        yield address
