from urllib.parse import quote

import anyio
import jsonschema
import pytest

from openagents import Agent, tool
from openagents.server import create_app, sse
from tests.server.helpers import client, client_of, events, listening

pytestmark = pytest.mark.anyio

SESSION = "team/a b/stop"
ID = quote(SESSION)


class Desk:
    """An app whose tool `wait` lasts until `gate` is set."""

    def __init__(self, **options):
        self.waiting, self.gate, self.paid = anyio.Event(), anyio.Event(), []

        async def wait() -> str:
            self.waiting.set()
            await self.gate.wait()
            return "arrived"

        def pay(amount: int) -> str:
            self.paid.append(amount)
            return "paid"

        self.agent = Agent(llm="mock", tools=[wait, tool(pay, approval=lambda amount: amount > 10)])
        self.app = create_app(self.agent, **options)
        self.http = client_of(self.app)

    async def run(self, text, session_id=SESSION, **fields):
        return await self.http.post("/v1/runs", json={"input_text": text, "session_id": session_id, **fields})

    async def post(self, action, **body):
        return await self.http.post(f"/v1/sessions/{ID}/{action}", json=body)

    async def get(self, path, **params):
        return (await self.http.get(path, params=params)).json()


def cursors(response):
    return [line.removeprefix("id: ") for line in response.text.splitlines() if line.startswith("id: ")]


async def test_a_detached_run_is_followed_from_any_cursor():
    desk = Desk()
    started = await desk.run("/tool pay 5", detach=True)
    assert started.status_code == 202 and started.json()["session_id"] == SESSION
    await desk.http.get(f"/v1/events/{ID}")
    whole = await desk.http.get(f"/v1/events/{ID}")
    name, result = events(whole)[-1]
    assert (name, result["output"], result["run_id"]) == ("result", "paid", started.json()["run_id"])
    assert len(cursors(whole)) == len(events(whole)) - 1
    for index, cursor in enumerate(cursors(whole)):
        rest = await desk.http.get(f"/v1/events/{ID}?after={cursors(whole)[0]}", headers={"Last-Event-ID": cursor})
        assert [name for name, _ in events(rest)] == [name for name, _ in events(whole)[index + 1 :]]
    await desk.run("Next")
    earlier = await desk.http.get(f"/v1/events/{ID}", params={"run_id": result["run_id"]})
    assert events(earlier)[-1][1]["output"] == "paid" and desk.paid == [5]
    for path, status in ((f"{ID}?after=x", 400), (f"{ID}?run_id=none", 404), ("none", 404)):
        assert (await desk.http.get(f"/v1/events/{path}")).status_code == status


@pytest.mark.real
async def test_a_detached_run_outlives_its_client_and_takes_one_slot(monkeypatch):
    monkeypatch.setattr(sse, "KEEP_ALIVE_S", 0.01)
    desk = Desk(max_runs=2)
    body = b'{"input_text": "/tool wait", "session_id": "s", "detach": true, "stream": true}'
    with anyio.fail_after(20):
        async with listening(desk.app) as port, await anyio.connect_tcp("127.0.0.1", port) as connection:
            await connection.send(
                b"POST /v1/runs HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n" % len(body)
            )
            await connection.send(body)
            while b": waiting" not in await connection.receive():
                pass
            assert (await desk.run("/tool wait", detach=True)).status_code == 202
        monkeypatch.undo()
        assert (await desk.run("Hi", "third")).status_code == 429
        assert (await desk.post("stop", grace_s=0)).json() == {"stopped": True}
        assert (await desk.run("Hi", "third")).status_code == 200
        desk.gate.set()
        assert events(await desk.http.get("/v1/events/s"))[-1][1]["output"] == "arrived"
    assert events(await desk.http.get(f"/v1/events/{ID}"))[-1][1]["error"]["type"] == "RunClosed"
    assert (await desk.post("stop")).json() == {"stopped": False}


async def test_a_run_is_steered_until_it_ends():
    desk = Desk()
    run_id = (await desk.run("/tool wait", detach=True)).json()["run_id"]
    await desk.waiting.wait()
    assert (await desk.post("steer", text=" ")).status_code == 400
    assert (await desk.post("steer", text="Hi", run_id="other")).status_code == 404

    async def open_once_signalled():
        await anyio.wait_all_tasks_blocked()
        desk.gate.set()

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(open_once_signalled)
        assert (await desk.post("steer", text="Use euros.", run_id=run_id)).json() == {"steered": True}
    assert "Use euros." in events(await desk.http.get(f"/v1/events/{ID}"))[-1][1]["output"]
    assert (await desk.post("steer", text="Late")).json() == {"steered": False}


async def test_a_detached_resume_answers_once_its_decisions_are_stored():
    desk = Desk()
    name, paused = events(await desk.run("/tool pay 50", detach=True, stream=True))[-1]
    assert (name, paused["status"]) == ("result", "paused")
    assert (await desk.post("resume", decisions={"none": True}, detach=True)).status_code == 409
    assert (await desk.post("resume", decisions={paused["calls"][0]["id"]: True}, detach=True)).status_code == 202
    assert await desk.get("/v1/approvals") == []
    assert events(await desk.http.get(f"/v1/events/{ID}"))[-1][1]["output"] == "paid" and desk.paid == [50]


async def test_going_back_lists_what_is_not_undone():
    desk = Desk()
    for text in ("One", "/tool pay 5", "Three"):
        await desk.run(text)
    dry = (await desk.post("rewind", turn=1, dry_run=True)).json()
    assert [call["tool"] for call in dry["calls"]] == ["pay"]
    assert (await desk.post("rewind", turn=3, dry_run=True)).json() == {"calls": []}
    assert (await desk.get(f"/v1/sessions/{ID}"))["turns"] == 3
    assert (await desk.post("fork", session_id="copy", turn=1)).json() == dry
    assert (await desk.post("fork", session_id="copy")).status_code == 409
    assert [(await desk.post("rewind", turn=turn)).status_code for turn in (-1, 4)] == [400, 409]
    assert (await desk.post("rewind", turn=1)).json() == dry
    await desk.run("Two")
    assert [turn["input"] for turn in (await desk.get(f"/v1/sessions/{ID}"))["transcript"]] == ["One", "Two"]
    assert [(await desk.http.delete(f"/v1/sessions/{ID}")).status_code for _ in range(2)] == [200, 404]
    assert [info["session_id"] for info in await desk.get("/v1/sessions")] == ["copy"]


async def test_sessions_and_turns_come_in_pages():
    desk = Desk()
    for text in "01234":
        await desk.run(text)
    for query, inputs in [
        ({"limit": 2}, "34"),
        ({"limit": 2, "before": 3}, "12"),
        ({"limit": 9, "before": 1}, "0"),
        ({"before": 99}, "01234"),
        ({"limit": 0}, ""),
    ]:
        page = await desk.get(f"/v1/sessions/{ID}", **query)
        assert ("".join(turn["input"] for turn in page["transcript"]), page["turns"]) == (inputs, 5)
    for name in ("a:1", "b:2", "c:3"):
        await desk.run("/tool pay 50", name)
    for path, query in (("/v1/sessions", {"status": "paused"}), ("/v1/approvals", {})):
        first = await desk.get(path, limit=2, **query)
        second = await desk.get(path, before="{updated}:{session_id}".format(**first[-1]), **query)
        assert [info["session_id"] for info in first + second] == ["c:3", "b:2", "a:1"]
    for query in ("status=gone", "limit=-1", "limit=x", "before=1", "before=nan:a"):
        assert (await desk.http.get(f"/v1/sessions?{query}")).status_code == 400


@pytest.mark.real
async def test_the_agents_are_listed_as_the_document_says():
    http = client(description="Helps.")
    listed, document = [(await http.get(path)).json() for path in ("/v1/agents", "/openapi.json")]
    assert listed == [{"id": "assistant", "name": "assistant", "description": "Helps."}]
    schema = document["paths"]["/v1/agents"]["get"]["responses"]["200"]["content"]["application/json"]["schema"]
    jsonschema.validate(listed, schema | {"components": document["components"]})
