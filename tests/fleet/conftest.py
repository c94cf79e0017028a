import shutil

import pytest

from tests.fleet.servers import postgres_programs, postgres_server, temporal_server


@pytest.fixture(scope="package")
def postgres():
    pytest.importorskip("psycopg")
    if not postgres_programs():
        pytest.skip("PostgreSQL is not installed")
    # No test cuts the power, and flushing every database after a crash can take longer than a lease lasts.
    with postgres_server(fsync=False) as server:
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
