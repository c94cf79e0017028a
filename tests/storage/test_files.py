"""Who may read the files that hold users' text, and what becomes of a damaged one or of a fork."""

import os
import random
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing, suppress

import pytest

from openagents import Agent, Record, StoreError, registry
from tests.batteries.helpers import ModelServer
from tests.storage.forking import FORKS_DURING_RUNS


@pytest.mark.parametrize(
    ("folder_mode", "umask", "mode"), [(0o755, 0, 0o600), (0o2775, 0o022, 0o660), (0o1777, 0o022, 0o600)], ids=oct
)
@pytest.mark.anyio
async def test_new_files_are_private_or_the_groups(folder_mode, umask, mode, tmp_path, request):
    tmp_path.chmod(folder_mode)
    previous = os.umask(umask)
    request.addfinalizer(lambda: os.umask(previous))
    with ModelServer() as server:
        request.addfinalizer(server.shutdown)
        async with Agent(
            llm="mock",
            session={"type": "sqlite", "config": {"path": tmp_path / "sessions.db"}},
            memory={"type": "vector", "config": {"path": tmp_path / "vector.db", "api_base": server.url}},
            subscribers=[{"type": "audit_log", "config": {"path": tmp_path / "audit.jsonl"}}],
        ) as agent:
            await agent.run("Hello", session_id="s")
            modes = {path.name: path.stat().st_mode & 0o777 for path in tmp_path.rglob("*") if path.is_file()}
        modes["audit.jsonl"] = (tmp_path / "audit.jsonl").stat().st_mode & 0o777
    names = ["sessions.db", "sessions.db-wal", "sessions.db-shm", "0", "vector.db", "audit.jsonl"]
    assert modes == dict.fromkeys(names, mode)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "sessions.db"


@pytest.fixture
def store(path):
    """A closed store with the sessions "s" and "t". Using it opens it again."""
    store = registry.get("session_store", "sqlite").target(path)
    for session_id in "st":
        store.acquire(session_id, "owner")
        store.append(session_id, "owner", [Record(n, n, f"run {n}", "end", '{"a": "b"}') for n in range(3)], False)
        store.release(session_id, "owner")
    store.aclose()
    yield store
    store.aclose()


def sql(path, statement):
    with closing(sqlite3.connect(path)) as database, database:
        database.execute(statement)


def test_a_file_that_exists_keeps_its_permissions(store, path):
    path.chmod(0o640)
    assert store.acquire("s", "owner") and path.stat().st_mode & 0o777 == 0o640


@pytest.mark.parametrize(
    "damage",
    [
        "run_id = x'ff'",
        "run_id = 7",
        "run_id = 'text'",
        "data = x'7b7d'",
        "data = CAST(x'ff' AS TEXT)",
        "kind = x'00'",
        "turn = 'two'",
        "position = 1.5",
        "position = -1",
    ],
)
def test_a_damaged_row_is_a_store_error_for_its_session_alone(damage, store, path):
    sql(path, f"UPDATE records SET {damage} WHERE session = 1")
    for read in (store.read, store.last):
        with pytest.raises(StoreError, match=r"[Rr]estore a backup"):
            read("s")
    assert len(store.read("t")) == 3


@pytest.mark.parametrize("name", ["x'ff'", "7", "CAST(x'ff' AS TEXT)"])
def test_a_damaged_id_hides_no_other_session(name, store, path, caplog):
    sql(path, f"UPDATE sessions SET name = {name} WHERE id = 1")
    assert store.sessions() == ["t"] and "damaged id" in caplog.text


def test_a_damaged_lease_has_lapsed(store, path):
    rival = type(store)(path)
    assert store.acquire("s", "owner")
    sql(path, "UPDATE leases SET expires = 'never'")
    assert rival.acquire("s", "rival")
    rival.aclose()


@pytest.mark.real
def test_flipped_bits_raise_nothing_but_store_errors(store, path):
    whole, chance, failures = path.read_bytes(), random.Random(1), 0
    used = [index for index, byte in enumerate(whole) if byte]
    for _ in range(150):
        damaged = bytearray(whole)
        damaged[chance.choice(used)] ^= 1 << chance.randrange(8)
        path.write_bytes(damaged)
        try:
            store.sessions(), store.read("s"), store.read("t", run_id="run 1"), store.last("t")
        except StoreError:
            failures += 1
        store.aclose()
    assert failures


@pytest.mark.real
@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.parametrize("kind", ["in_memory", "sqlite"])
def test_a_child_forked_while_the_store_is_busy_can_use_it(kind, path):
    arguments = [path] if kind == "sqlite" else []
    with subprocess.Popen(
        [sys.executable, "-c", FORKS_DURING_RUNS, kind, *arguments], start_new_session=True
    ) as parent:
        try:
            assert parent.wait(60) == 0
        finally:
            with suppress(ProcessLookupError):
                os.killpg(parent.pid, signal.SIGKILL)


@pytest.mark.anyio
async def test_git_passes_over_our_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    async with Agent(llm="mock", session="sqlite") as agent:
        await agent.run("Hi", session_id="s")
    assert (tmp_path / ".openagents/.gitignore").read_text() == "*\n"
