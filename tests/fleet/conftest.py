import os
import shutil

import anyio
import pytest

from openagents import Runtime, registry
from tests.fleet.servers import pgbouncer, pgbouncer_program, temporal_server


@pytest.fixture
def dsn(postgres):
    return postgres.new_database()


@pytest.fixture
def new_store(dsn):
    stores = []

    def new(dsn=dsn, **options):
        stores.append(registry.get("session_store", "postgres").target(dsn, **options))
        return stores[-1]

    yield new
    for store in stores:
        store.aclose()


@pytest.fixture
def pooler():
    if not pgbouncer_program():
        pytest.skip("PgBouncer is not installed")
    return pgbouncer


@pytest.fixture(scope="package")
def temporal():
    pytest.importorskip("temporalio")
    if not shutil.which("temporal"):
        pytest.skip("the temporal command is not installed")
    with temporal_server() as address:
        yield address


@pytest.fixture
async def runtime(pool):
    """A caller of the module's pool of workers."""
    with anyio.fail_after(90):
        async with Runtime.from_config(pool.path) as runtime:
            yield runtime


@pytest.fixture
def session():
    return os.urandom(6).hex()
