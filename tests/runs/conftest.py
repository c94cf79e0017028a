import pytest

from openagents import registry
from tests.fleet.servers import sql
from tests.runs.parts import ReleasedStore

SLOWER = [pytest.param(name, marks=pytest.mark.real) for name in ("sqlite", "released", "postgres")]


@pytest.fixture(scope="session")
def reused_dsn(postgres):
    """A database for each test would take longer to remove than the tests do to run."""
    return postgres.new_database()


@pytest.fixture
def empty_postgres(reused_dsn):
    sql(reused_dsn, "DROP SCHEMA public CASCADE; CREATE SCHEMA public")
    yield {"type": "postgres", "config": {"dsn": reused_dsn}}
    # A runtime that a test leaves open keeps its connections for some seconds, and the server allows 100.
    others = "datname = current_database() AND pid <> pg_backend_pid()"
    sql(reused_dsn, f"SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE {others}")


@pytest.fixture(params=["in_memory", *SLOWER])
def store(request, tmp_path):
    """A config's `session`, which several runtimes may share."""
    if request.param == "postgres":
        return request.getfixturevalue("empty_postgres")
    if request.param == "sqlite":
        return {"type": "sqlite", "config": {"path": tmp_path / "s.db"}}
    return ReleasedStore() if request.param == "released" else registry.get("session_store", "in_memory").target()
