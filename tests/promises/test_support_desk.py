import json
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from openagents import Runtime

EXAMPLE = Path(__file__).parents[2] / "examples" / "support_desk"


@pytest.mark.real
def test_the_script_refunds_once_across_a_restart(tmp_path):
    lines = subprocess.check_output([sys.executable, EXAMPLE / "run.py"], cwd=tmp_path, text=True).splitlines()
    orders = [json.loads(line.removeprefix("Order:")) for line in lines if line.startswith("Order:")]
    assert [order["refunded_cents"] for order in orders] == [0, 1500]
    assert "Approved again: Refunded 1500 cents on order 7." in lines
    assert lines.count("approval.decided refund") == lines.count("tool.started refund") == 1
    assert not any(tmp_path.iterdir())


@pytest.mark.real
@pytest.mark.anyio
async def test_no_more_is_refunded_than_was_paid(tmp_path, monkeypatch):
    monkeypatch.setenv("DESK_DATA", str(tmp_path))
    answers = []
    for order_id in (7, 7, 9):
        async with Runtime.from_config(EXAMPLE / "agent.json") as runtime:
            paused = await runtime.run_detailed(f'/tool refund {{"order_id": {order_id}, "cents": 3000}}')
        async with Runtime.from_config(EXAMPLE / "agent.json") as runtime:
            answers.append(await runtime.resume(paused.session_id, {paused.calls[0].id: True}))
    assert [answer[:17] for answer in answers] == ["Refunded 3000 cen", "That is more than", "There is no order"]
    with closing(sqlite3.connect(tmp_path / "orders.db")) as orders:
        assert orders.execute("SELECT id, refunded_cents FROM orders").fetchall() == [(7, 3000), (8, 0)]


@pytest.mark.real
def test_the_service_settles_two_tenants_tickets_across_a_restart(tmp_path, monkeypatch):
    monkeypatch.setenv("DESK_DATA", str(tmp_path))
    lines = subprocess.check_output([sys.executable, EXAMPLE / "service.py"], cwd=tmp_path, text=True).splitlines()
    assert lines == [
        "--- A new process: the morning",
        "acme/1, billing: waits on refund {'order_id': 7, 'cents': 4200}",
        "globex/1, tech: waits on ask_user {'question': 'Is its light on?', 'choices': ['yes', 'no']}",
        "--- A new process: the afternoon",
        "globex/1, tech: Try another socket.",
        "acme/1, billing: Refunded 2100 cents on order 7.",
        "globex/1, tech: Only an admin can reset it.",
        "globex/2, tech: Globex Home has reset the Kettle.",
    ]
    for tenant, refunded in (("acme", 2100), ("globex", 0)):
        with closing(sqlite3.connect(tmp_path / f"{tenant}.db")) as orders:
            assert orders.execute("SELECT sum(refunded_cents) FROM orders").fetchone() == (refunded,)
