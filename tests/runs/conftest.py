import pytest

from openagents import registry
from tests.fleet.servers import postgres_programs, postgres_server
from tests.runs.parts import ReleasedStore

SLOWER = [pytest.param(name, marks=pytest.mark.real) for name in ("sqlite", "released", "postgres")]


@pytest.fixture(scope="session")
def postgres():
    pytest.importorskip("psycopg")
    if not postgres_programs():
        pytest.skip("PostgreSQL is not installed")
    with postgres_server(fsync=False) as server:
        yield server


@pytest.fixture(params=["in_memory", *SLOWER])
def store(request, tmp_path):
    """A config's `session`, which several runtimes may share."""
    if request.param == "postgres":
        return {"type": "postgres", "config": {"dsn": request.getfixturevalue("postgres").new_database()}}
    if request.param == "sqlite":
        return {"type": "sqlite", "config": {"path": tmp_path / "s.db"}}
    return ReleasedStore() if request.param == "released" else registry.get("session_store", "in_memory").target()
