"""Two bookings are killed at the worst moment: a service has acted, and has not yet said so."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

HERE = Path(__file__).parent


def start(script: str, *arguments: str) -> subprocess.Popen[str]:
    return subprocess.Popen([sys.executable, HERE / script, *arguments], stdout=subprocess.PIPE, text=True)


def trip(*arguments: str, killed_at: str | None = None) -> None:
    """Run trip.py, and show what the ledger gains meanwhile."""
    print("$ python trip.py", *arguments)
    with open(Path(os.environ["TRAVEL_DATA"], "ledger.txt")) as ledger:
        ledger.read()
        with start("trip.py", *arguments) as agent:
            is_running = True
            while is_running:
                time.sleep(0.02)
                is_running = agent.poll() is None
                for line in ledger:
                    print("    " + line, end="")
                    if killed_at and killed_at in line:
                        agent.kill()
            print(agent.communicate()[0].strip() or "Killed")


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(TRAVEL_DATA=folder, TRAVEL_PORT="0")
        with start("services.py") as services:
            try:
                os.environ["TRAVEL_PORT"] = services.stdout.readline().split()[-1]
                trip("book", "trip-1", "Lisbon", killed_at="charge")
                trip("finish")
                trip("book", "trip-2", "Venice", killed_at="cancel")
                trip("finish")
            finally:
                services.kill()


if __name__ == "__main__":
    main()
