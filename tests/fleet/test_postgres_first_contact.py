"""A process that starts during an outage waits for a server that is there, and not for one that may be misnamed."""

import logging
from concurrent.futures import ThreadPoolExecutor, wait

import pytest

from openagents import StoreError
from tests.fleet.servers import free_port, sql, wait_until

pytestmark = pytest.mark.real


def fault_of(dsn):
    import psycopg

    try:
        sql(dsn, "SELECT 1")
    except psycopg.OperationalError as error:
        return str(error)
    return ""


def test_it_waits_for_a_server_that_is_restarting(postgres, dsn, new_store):
    import psycopg

    with ThreadPoolExecutor() as threads:
        with psycopg.connect(dsn):  # which keeps the server from finishing its shutdown
            stopping = threads.submit(postgres.stop, "smart")
            wait_until(lambda: "shutting down" in fault_of(dsn))
            acquiring = threads.submit(new_store().acquire, "s", "owner")
            wait([acquiring], 1)
        stopping.result()
        postgres.start()
        assert acquiring.result()


def test_it_waits_for_the_server_behind_a_pooler(postgres, dsn, pooler, new_store):
    with pooler(dsn, "transaction", 2) as pooled, ThreadPoolExecutor() as threads:
        sql(pooled, "SELECT 1")
        postgres.stop()
        try:
            threads.submit(fault_of, pooled)  # the pooler turns clients away once it has failed to serve one
            acquiring = threads.submit(lambda: wait_until(lambda: fault_of(pooled)) and new_store(pooled).last("s"))
            wait([acquiring], 2)
        finally:
            postgres.start()
        assert acquiring.result() is None


def test_it_does_not_wait_for_a_wrong_dsn(postgres, dsn, new_store):
    wrong_port, no_password = dsn.replace(str(postgres.port), str(free_port())), dsn.replace("postgres@", "guarded@")
    for wrong in (wrong_port, no_password, postgres.dsn("misspelt")):
        with pytest.raises(StoreError, match="cannot be reached"):
            new_store(wrong, reconnect_ms=3_600_000).last("s")


def test_each_outage_is_one_warning(postgres, dsn, new_store, caplog):
    def renewed():
        return sql(dsn, "SELECT renewed FROM openagents_sessions")

    caplog.set_level(logging.DEBUG, "openagents")
    assert new_store(lease_ms=150).acquire("s", "owner")
    for _ in range(2):
        caplog.clear()
        postgres.stop()
        try:
            wait_until(lambda: len(caplog.records) >= 3)
        finally:
            postgres.start()
        assert [record.levelname for record in caplog.records][:3] == ["WARNING", "DEBUG", "DEBUG"]
        before = renewed()
        wait_until(lambda before=before: renewed() != before)
