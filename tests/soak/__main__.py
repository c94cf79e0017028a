"""Kill processes that share a session store, at random, and count broken promises.

Run it from the checkout: python -m tests.soak. SIGTERM ends it early, with its counts so far.

- Each process has 8 clients, and serves all four builtin patterns. After a kill it retries its turns by `run_id`. It
  also calls `recover`, and steers and stops the runs of any process.
- The model is scripted, and repeats every call of unknown outcome, as it does in the state machine. In half of the
  turns it rewords the arguments. If the turn was closed first, it repeats the call in the next one, with equal
  arguments.
- About 6% of calls time out, half of them after they have acted.
- A scripted operator answers each held repeat. Mostly it looks the payment up and settles it. Otherwise it approves or
  denies the repeat without looking.
- Payments, requests and approvals are logged outside the store, and compared with it at the end.

A payment is made twice without a decision if it follows another for the same order, and no approval of a repeat came
between them.

A turn is lost if it has no outcome, or if the store does not hold it exactly once with the outcome that its sender got.
A steering message is lost if `steer` returned true and its turn does not hold it exactly once. A stopped run is revived
if it is not closed, or asks or calls anything after `stop` returned true. The soak kills processes, not the machine:
power cuts are not tested.
"""

import argparse
import json
import multiprocessing
import random
import signal
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import anyio

from tests.fleet.servers import postgres_server
from tests.soak.audit import audit
from tests.soak.witness import Witness
from tests.soak.worker import PATTERNS, build, work


def soak(store, witnesses, *, kills, processes, clients, sessions, interval_ms, seed):
    """Returns the number of kills, and each pattern's audit."""
    # Workers are forked with everything imported, so that kills land in runs rather than in start-up.
    runtime, forks = build(store, witnesses), multiprocessing.get_context("fork")
    for backend in ("asyncio", "trio"):
        anyio.run(anyio.sleep, 0, backend=backend)
    progress, stopping = [forks.RawArray("i", clients) for _ in range(processes)], forks.RawValue("b")

    def start(process):
        arguments = store, witnesses, seed, process, sessions, progress[process], stopping
        worker = forks.Process(target=work, args=arguments, daemon=True)
        worker.start()
        return worker

    # Workers inherit the handler, so a signal to the whole group lets them finish their turns too.
    signal.signal(signal.SIGTERM, lambda *_: setattr(stopping, "value", True))
    chance, workers, done = random.Random(seed), [start(process) for process in range(processes)], 0
    while done < kills and not stopping.value:
        done += 1
        time.sleep(chance.expovariate(1000 / interval_ms))
        victim = chance.randrange(processes)
        workers[victim].kill()
        workers[victim].join()
        workers[victim].close()
        workers[victim] = start(victim)
    stopping.value = True
    for worker in workers:
        worker.join(120)
        if worker.exitcode is None:
            witnesses[PATTERNS[0]].note("error", "a worker never finished its turn")
            worker.kill()

    async def check():
        async with runtime:
            return [await audit(runtime, pattern, witnesses[pattern].facts()) for pattern in PATTERNS]

    return done, anyio.run(check)


def report(audits):
    """Print a column of counts for each pattern. True if a promise was broken."""
    columns = [activity | {name: len(cases) for name, cases in failures.items()} for activity, failures in audits]
    print(*(f"{pattern:>12}" for pattern in PATTERNS))
    for name in columns[0]:
        print(*(f"{column[name]:12}" for column in columns), name)
    broken = [(name, cases) for _, failures in audits for name, cases in failures.items() if cases]
    for name, cases in broken:
        print(f"{name}: {[*cases]!r:.500}", file=sys.stderr)
    return bool(broken)


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.soak", description=__doc__.splitlines()[0])
    parser.add_argument("--kills", type=int, default=1000)
    parser.add_argument("--processes", type=int, default=4)
    parser.add_argument("--clients", type=int, default=1, help="in each process; their writes share transactions")
    parser.add_argument("--sessions", type=int, default=8, help="how many sessions the processes compete for")
    parser.add_argument("--interval-ms", type=float, default=150, help="the mean time between kills")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--keep", type=Path, help="a new folder, in which to leave the store and the witnesses' files")
    place = parser.add_mutually_exclusive_group()
    place.add_argument("--store", type=json.loads, help='a config\'s "session", as JSON (default: a new SQLite file)')
    place.add_argument("--postgres", action="store_true", help="start a PostgreSQL server, and use that")
    options, started = vars(parser.parse_args()), time.monotonic()
    with ExitStack() as stack:
        if folder := options.pop("keep"):
            folder.mkdir()
        else:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        store = options.pop("store") or {"type": "sqlite", "config": {"path": f"{folder}/sessions.db"}}
        if options.pop("postgres"):
            store = {"type": "postgres", "config": {"dsn": stack.enter_context(postgres_server()).new_database()}}
        witnesses = {pattern: Witness(folder / f"{pattern}.jsonl") for pattern in PATTERNS}
        kills, audits = soak(store, witnesses, **options)
    print(f"{kills} SIGKILLs to {options['processes']} processes in {time.monotonic() - started:.0f} s")
    return report(audits)


if __name__ == "__main__":
    sys.exit(main())
