"""Instructions for each model call on the short workload, counted by valgrind.

uv run --extra speedups python -m tests.benchmarks.instructions [--against PATH]

The client is that of the CPU benchmark. Only its measured runs are counted, in all its threads, and the kernel's work
is not. Unlike a time, the count hardly depends on what else the machine is doing.
"""

import argparse
import compileall
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.benchmarks.race import QUIET, ROOT, model_server, with_our_tests
from tests.benchmarks.task import WORKLOADS

CALLS = WORKLOADS["short"].runs * (WORKLOADS["short"].tool_calls + 1)


def count(url, checkout, on_sqlite):
    with tempfile.TemporaryDirectory() as folder:
        counts = Path(folder, "counts")
        command = ["valgrind", "-q", "--tool=callgrind", "--instr-atstart=no", f"--callgrind-out-file={counts}"]
        command += [sys.executable, "-m", "tests.benchmarks.client", "ours", "short", url]
        command += [f"{folder}/sessions.db"] if on_sqlite else []
        environment = os.environ | QUIET | {"UNDER_CALLGRIND": "1", "PYTHONHASHSEED": "0", "PYTHONPATH": str(checkout)}
        subprocess.run(command, cwd=checkout, env=environment, stdout=subprocess.DEVNULL, check=True)
        return int(re.search(r"^totals: (\d+)", counts.read_text(), re.MULTILINE)[1]) / CALLS


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", type=Path, metavar="PATH", help="count another checkout of the project too")
    parser.add_argument("--stores", nargs="+", choices=["sqlite", "in_memory"], default=["sqlite", "in_memory"])
    options = parser.parse_args()
    compileall.compile_dir(ROOT / "openagents", quiet=2)
    with model_server() as url, tempfile.TemporaryDirectory() as scratch:
        checkouts = {"this checkout": ROOT}
        if options.against:
            checkouts["the other"] = with_our_tests(options.against, Path(scratch))
        for name, checkout in checkouts.items():
            for store in options.stores:
                print(f"{name}, {store}: {count(url, checkout, store == 'sqlite') / 1e6:.2f} million", flush=True)
