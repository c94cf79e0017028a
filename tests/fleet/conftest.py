import shutil

import pytest

from tests.fleet.servers import postgres_programs, postgres_server, temporal_server


@pytest.fixture(scope="package")
def postgres():
    pytest.importorskip("psycopg")
    if not postgres_programs():
        pytest.skip("PostgreSQL is not installed")
    with postgres_server() as server:
        yield server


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
