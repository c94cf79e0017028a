"""Writes the shop's fixtures with the `openagents` that is on the path. Once a format is released, they never change.

In a checkout of the release, with this folder copied in: `python -m tests.released.make FOLDER/shop-v2`.
"""

import json
import re
import sqlite3
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import anyio

from tests.fleet.servers import postgres_programs, postgres_server
from tests.released.shop import Shop

ACME = {"tenant": "acme"}


async def crash(store, session_id):
    async with Shop(store, is_bank_faulty=True).clerk() as agent:
        run = await agent.start("pay fatally", session_id=session_id, metadata=ACME)
        await run.result()


async def write(store):
    for session_id in ("abandoned", "crashed"):
        subprocess.run([sys.executable, "-m", __spec__.name, json.dumps(store), session_id], check=True)

    shop = Shop(store, is_bank_faulty=True)
    async with shop.coder() as agent:
        await agent.run_detailed("script", session_id="script")
    async with shop.reader() as agent:
        for _ in range(4):
            await agent.run("read", session_id="compacted")
        await agent.run_detailed("refund", session_id="compacted")
    async with shop.triage() as agent:
        await agent.run_detailed("refund", session_id="handed-off", metadata=ACME)
    async with shop.clerk() as agent:
        await agent.runtime.abandon("abandoned")
        await agent.run("book slowly", session_id="idempotent")
        for session_id in ("timed-out", "rewound"):
            await agent.run("pay", session_id=session_id, run_id="first", metadata=ACME)
            await agent.run("pay slowly", session_id=session_id, run_id="second")
        await agent.runtime.rewind("rewound", turn=1)
        await agent.runtime.fork("timed-out", "forked")


def write_sqlite(target):
    target.unlink(missing_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/sessions.db"
        anyio.run(write, {"type": "sqlite", "config": {"path": path}})
        with closing(sqlite3.connect(path)) as connection:
            connection.execute("VACUUM INTO ?", [str(target)])


def write_postgres(target):
    with postgres_server(fsync=False) as server:
        dsn = server.new_database()
        anyio.run(write, {"type": "postgres", "config": {"dsn": dsn}})
        dump = subprocess.check_output([postgres_programs() / "pg_dump", "--inserts", "--no-owner", dsn], text=True)
    # Comments, settings and psql's own commands are left out.
    target.write_text(re.sub(r"(?m)^(--.*|SET .*|\\.*|SELECT pg_catalog.set_config.*|)\n", "", dump))


if __name__ == "__main__":
    if len(sys.argv) == 3:
        anyio.run(crash, json.loads(sys.argv[1]), sys.argv[2])
    else:
        write_sqlite(Path(f"{sys.argv[1]}.db"))
        write_postgres(Path(f"{sys.argv[1]}.sql"))
