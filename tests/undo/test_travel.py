"""examples/travel, judged by the ledger of its bank and airline."""

import json
import os
import re
import shlex
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from openagents import Agent
from tests.undo.killer import EXAMPLE, is_lookup, send

pytestmark = pytest.mark.real

BOOKING = ["/bank/charge", "/airline/flight", "/airline/hotel"]
UNDOING = ["/airline/cancel", "/airline/cancel", "/bank/refund"]
REQUESTS = {
    "completes": BOOKING,
    "sold out": [*BOOKING, *UNDOING[1:]],
    "stopped": [*BOOKING, "/airline/look_up", *UNDOING],
    "rewound": [*BOOKING, *UNDOING],
}
TURNS = {
    "completes": [("completed", "Your trip to Lisbon is booked.")],
    "sold out": [("completed", "I could not book Venice. Everything was taken back.")],
    "stopped": [("closed", None)],
    "rewound": [],
}


@pytest.fixture(autouse=True)
def environment(monkeypatch, tmp_path):
    monkeypatch.setenv("TRAVEL_DATA", str(tmp_path))
    monkeypatch.setenv("TRAVEL_DELAY_S", "0")
    monkeypatch.setenv("TRAVEL_PORT", "0")


@contextmanager
def services():
    with subprocess.Popen([sys.executable, EXAMPLE / "services.py"], stdout=subprocess.PIPE, text=True) as process:
        try:
            os.environ["TRAVEL_PORT"] = process.stdout.readline().split()[-1]
            yield
        finally:
            process.kill()


def deeds(ledger):
    """Each line's action. One that takes another back is named after that, as in "refund charge"."""
    actions = {}
    for line in ledger:
        receipt, action, what = re.fullmatch(r"(.+): (\w+) (.+)", line).groups()
        actions[receipt] = f"{action} {actions[what]}" if what in actions else action
    return [*actions.values()]


def due(story, lost=()):
    """`lost` are the requests that did not arrive, or not in time."""
    booked = ["charge", "flight", "hotel"]
    if story == "sold out" or (story == "stopped" and "/airline/hotel" in lost):
        booked.remove("hotel")
    if story == "completes":
        return booked
    return booked + [f"{'refund' if each == 'charge' else 'cancel'} {each}" for each in reversed(booked)]


@pytest.mark.anyio
@pytest.mark.parametrize("story", REQUESTS)
async def test_wherever_it_is_killed_each_thing_is_done_once_and_nobody_is_asked(story, anyio_backend):
    with services():
        killer = [sys.executable, Path(__file__).with_name("killer.py"), story, anyio_backend]
        played = subprocess.run(killer, capture_output=True, text=True)
    trials = [json.loads(line) for line in played.stdout.splitlines()]

    covered = set()
    for trial in trials:
        kills = dict(trial["kills"])
        lost = [trial["requests"][number] for number in trial["killed_at"] if kills[number] != "after"]
        assert deeds(trial["ledger"]) == due(story, lost), trial
        session = {"type": "sqlite", "config": {"path": Path(trial["folder"], "sessions.db")}}
        async with Agent(llm="mock", session=session) as reader:
            info = await reader.runtime.session("trip")
            assert info.in_doubt == await reader.runtime.session_records("trip", "pending") == [], trial
            assert [(turn.status, turn.output) for turn in await reader.runtime.transcript("trip")] == TURNS[story]

        assert trial["killed_at"] == [*kills], trial
        assert all(is_lookup(trial["requests"][number]) for number in [*kills][1:]), trial
        covered.update([*kills.items()][:1])
    assert played.returncode == 0, played.stderr
    assert trials[0]["requests"] == REQUESTS[story]
    assert covered >= {(number, moment) for number in range(len(REQUESTS[story])) for moment in ("before", "after")}


def test_the_services_remove_no_duplicates(tmp_path):
    body = b'{"key": "the same", "what": "420 euros"}'
    with services():
        send("/bank/charge", body)
        send("/bank/charge", body)
    assert deeds((tmp_path / "ledger.txt").read_text().splitlines()) == ["charge", "charge"]


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", (EXAMPLE / "README.md").read_text(), re.DOTALL)


def ledger_in(output):
    return [line for line in output.splitlines() if line.startswith(" ")]


def test_the_script_prints_the_readmes_ledger(monkeypatch):
    """Under load a kill may come late, which changes no line of the ledger."""
    monkeypatch.setenv("TRAVEL_DELAY_S", "0.05")
    _, script = blocks("sh")[0].splitlines()[-1].split()
    output = subprocess.check_output([sys.executable, script], cwd=EXAMPLE.parents[1], text=True)
    assert ledger_in(output) == ledger_in(blocks("text")[0])


def test_the_readmes_commands_book_a_trip_and_take_it_back(tmp_path):
    change_folder, start_services, *commands = [shlex.split(x, comments=True) for x in blocks("sh")[1].splitlines()]
    assert (change_folder, start_services) == (["cd", "examples/travel"], ["python", "services.py", "&"])
    output = ""
    with services():
        for program, *arguments in commands:
            if program == "python":
                output += subprocess.check_output([sys.executable, *arguments], cwd=EXAMPLE, text=True)
    assert output.splitlines() == ["Your trip to Lisbon is booked.", "Undone: book_hotel book_flight pay"]
    assert deeds((tmp_path / "ledger.txt").read_text().splitlines()) == due("rewound")
