"""What the stores cost: python -m tests.benchmarks.stores [listing] [upgrade]"""

import argparse
import json
import resource
import shutil
import sqlite3
import tempfile
import time
from contextlib import closing
from pathlib import Path
from statistics import median

from openagents import Record, registry
from tests.fleet.servers import ROOT, postgres_server

TENANTS = 4


def new_store(kind, place):
    return registry.get("session_store", kind).target(place)


def fill(store, numbers):
    """Sessions of one turn, spread over the tenants. A quarter of each tenant's are paused."""
    for start in range(0, len(numbers), 1000):
        some = numbers[start : start + 1000]
        calls = [("acquire", f"s{number}", "me") for number in some]
        for number in some:
            begin = {"at": 1, "agent_id": "a", "metadata": {"tenant": f"t{number % TENANTS}"}}
            pending = {"key": "/a", "call": {"tool": "pay", "id": "1"}, "given": {}, "order": 0}
            kind, last = ("end", {"status": "completed"}) if number // TENANTS % 4 else ("pending", pending)
            steps = [("begin", begin), (kind, {"at": 2 + number, **last})]
            records = [Record(n, 0, "r", kind, json.dumps(data)) for n, (kind, data) in enumerate(steps)]
            calls.append(("append", f"s{number}", "me", records))
        for batch in calls, [("release", f"s{number}", "me") for number in some]:
            for future in [store.submit(*call) for call in batch]:
                future.result()


def listing(folder):
    print("| First 50 paused sessions of a tenant, ms | Among 1,000 | Among 100,000 |\n|---|---|---|")
    with postgres_server(fsync=False) as server:
        for kind, place in ("sqlite", folder / "listing.db"), ("postgres", server.new_database()):
            store, medians = new_store(kind, place), []
            for numbers in range(1000), range(1000, 100_000):
                fill(store, numbers)
                times = []
                for _ in range(50):
                    started = time.perf_counter()
                    page = store.summaries(status=["paused"], where={"tenant": "t1"}, limit=50)
                    times.append(time.perf_counter() - started)
                    assert len(page) == 50 and all(info.calls for info in page)
                medians.append(f"{median(times) * 1000:.1f}")
            store.aclose()
            print(f"| {kind} | {' | '.join(medians)} |", flush=True)


def upgrade(folder, copies=25_000):
    """The four sessions of the format 1 fixture, copied until there are 100,000."""
    path = shutil.copy(ROOT / "tests" / "fixtures" / "journal-v1.db", folder)
    numbers = f"WITH RECURSIVE copies (n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM copies WHERE n < {copies - 1})"
    with closing(sqlite3.connect(path)) as database:
        database.executescript(f"""
            {numbers} INSERT INTO sessions SELECT id + 4 * n, CAST(name || n AS BLOB) FROM copies CROSS JOIN sessions;
            {numbers} INSERT INTO records SELECT session + 4 * n, position, turn, run_id, kind, data
                FROM copies CROSS JOIN (SELECT * FROM records WHERE session <= 4 LIMIT -1);
        """)
    store, before_mb = new_store("sqlite", path), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(f"A file in format 1 of {4 * copies:,} sessions and {Path(path).stat().st_size / 1e6:.0f} MB:")
    for label, step in (
        ("the upgrade", lambda: store.last("paused")),
        ("the first listing", lambda: store.summaries(limit=50)),
        ("the second", lambda: store.summaries(limit=50)),
    ):
        started, cpu = time.perf_counter(), time.process_time()
        assert step()
        print(f"  {label}: {time.perf_counter() - started:.3f} s, {time.process_time() - cpu:.3f} s of CPU")
    print(f"  peak memory grew by {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024 - before_mb:.0f} MB")
    for status in "completed", "closed", "paused", "unfinished":
        assert len(store.summaries(status=[status])) == copies
    store.aclose()


if __name__ == "__main__":
    probes = {probe.__name__: probe for probe in (upgrade, listing)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("probes", nargs="*", default=list(probes))
    with tempfile.TemporaryDirectory() as scratch:
        for name in parser.parse_args().probes:
            probes[name](Path(scratch))
