import json
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.real


def soak(*options):
    command = [sys.executable, "-m", "tests.soak", *options]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=300)
    rows = [line.split(maxsplit=1) for line in done.stdout.splitlines()[1:]]
    assert rows, done.stderr
    return done.returncode, {name: int(number) for number, name in rows}


def test_a_short_soak_breaks_no_promise():
    status, counts = soak("--kills", "100")
    assert status == 0, counts
    assert counts["turns sent again after a kill"] and counts["calls reported as unknown"]
    assert counts["runs recovered"] and counts["runs stopped"] and counts["steering messages taken"]
    assert counts["handoffs"] and counts["edited calls"] and counts["results given from outside"]


@pytest.mark.parametrize("on_postgres", [False, True])
def test_kills_amid_shared_transactions_break_no_promise(request, on_postgres):
    options = ["--kills", "15", "--clients", "8", "--sessions", "96", "--interval-ms", "500"]
    if on_postgres:
        dsn = request.getfixturevalue("postgres").new_database()
        options += ["--store", json.dumps({"type": "postgres", "config": {"dsn": dsn}})]
    status, counts = soak(*options)
    assert status == 0, counts
    assert counts["turns sent again after a kill"] and counts["non-idempotent calls"]


def test_the_soak_fails_a_store_that_dies_with_its_process():
    status, counts = soak("--kills", "40", "--store", '"in_memory"')
    assert status == 1
    assert counts["lost turns"] and counts["repeated non-idempotent calls"]
