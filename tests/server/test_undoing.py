"""Undoing through the routes: who may, what they are told, and clients that leave."""

import json

import anyio
import jsonschema
import pytest

from openagents import Runtime, ToolCall, ToolError, load_config
from openagents.server import create_app
from tests.server.bank import ag_ui, ai_sdk, who
from tests.server.helpers import chat, client_of, events
from tests.undo.shop import Shop, approve, script

pytestmark = pytest.mark.anyio

ROUTES = {"stop": {}, "abandon": {}, "rewind": {"turn": 0}}
each_route = pytest.mark.parametrize("route", ROUTES)


def config(book, atomic=False, **fields):
    gate = {"impl": approve, "approval": True, "read_only": True}
    return {"llm": "mock", "pattern": script, "tools": [book, gate], "runtime": {"atomic": atomic}, **fields}


class Served:
    def __init__(self, book, **fields):
        self.runtime = Runtime.from_config(config(book, **fields))
        self.app = create_app(self.runtime, authenticate=who)
        self.heard = []
        self.runtime.events.subscribe("undo.*", self.heard.append)

    async def post(self, path, role="user", **body):
        return await client_of(self.app).post(f"/v1/{path}", json=body, headers={"x-as": role})

    async def get(self, path, role="user"):
        return await client_of(self.app).get(path, headers={"x-as": role})

    async def say(self, text, **fields):
        return await self.post("runs", input_text=text, session_id="s", **fields)

    async def close(self, route, role="user", **body):
        return await self.post(f"sessions/s/{route}", role, **ROUTES[route], **body)


def items(calls):
    return [call["params"]["item"] for call in calls]


@pytest.mark.real
@each_route
async def test_only_an_operator_undoes_after_a_dry_run(route):
    shop = Shop({"before cancel 2": ToolError("Too late.")})
    served = Served(shop.tool())
    await served.say("1 2 3 wait")
    before = await served.runtime.session_records("s")
    for role, status in {"user": 403, "neighbour": 404, "outsider": 404}.items():
        for dry_run in (True, False):
            assert (await served.close(route, role, undo=True, dry_run=dry_run)).status_code == status
    assert (await served.close(route, "operator", undo=True, by="another")).status_code == 400
    assert (await served.close(route, "operator", undo="yes")).status_code == 400
    kept = (await served.close(route, dry_run=True)).json()
    dry = (await served.close(route, "operator", undo=True, dry_run=True)).json()
    assert items(kept.get("standing") or kept["calls"]) == [1, 2, 3]
    assert (items(dry["undone"]), dry["standing"]) == ([3, 2, 1], [])
    assert (await served.runtime.session_records("s"), len(shop.ledger)) == (before, 3)

    real = (await served.close(route, "operator", undo=True)).json()
    assert (items(real["undone"]), shop.ledger[3:]) == ([3, 1], ["cancel 3", "cancel 1"])
    assert [(*items([call]), call["reason"]) for call in real["standing"]] == [(2, "Its undo failed: Too late.")]
    document = (await served.get("/openapi.json")).json()
    answer = document["paths"][f"/v1/sessions/{{session_id}}/{route}"]["post"]["responses"]["200"]
    name = answer["content"]["application/json"]["schema"]["$ref"].rpartition("/")[2]
    schema = document["components"]["schemas"][name]
    jsonschema.validate(real, schema | {"components": document["components"]})
    assert real.keys() == schema["properties"].keys() - {"notes", "undoable"}  # which not every answer has
    await served.runtime.aclose()
    assert served.heard[0].data == {"by": "acme-desk"}


@each_route
@pytest.mark.parametrize("atomic", [False, True])
async def test_a_user_undoes_what_they_may_approve_and_any_atomic_run(route, atomic):
    shop = Shop()
    served = Served(shop.tool(approver="operator" if atomic else "user"), atomic=atomic)
    await served.say("1 wait")
    for dry_run in (True, False):
        answer = (await served.close(route, undo=not atomic, dry_run=dry_run)).json()
        assert (items(answer["undone"]), answer["standing"]) == ([1], [])
    assert shop.ledger == ["book 1", "cancel 1"]


@pytest.mark.parametrize("atomic", [False, True])
async def test_a_running_run_is_stopped_and_a_repeat_gets_the_same_lists(atomic):
    shop = Shop({"after book 2": (stuck := anyio.Event())})
    served = Served(shop.tool(), atomic=atomic)
    await served.say("1 2", detach=True)
    await stuck.wait()
    first, again = [(await served.close("stop", "operator", undo=not atomic, grace_s=0)).json() for _ in range(2)]
    assert (first["stopped"], items(first["undone"]), again) == (True, [2, 1], first | {"stopped": False})
    await served.runtime.aclose()
    assert served.heard[0].data == {"by": "acme-desk"}


async def test_a_stop_that_comes_too_late_lists_only_its_own_runs_calls():
    served = Served(Shop().tool())
    run_id = (await served.say("1")).json()["run_id"]
    await served.say("2")
    late = (await served.close("stop", "operator", undo=True, run_id=run_id)).json()
    assert (late["stopped"], late["undone"], items(late["standing"])) == (False, [], [1])


class SlowShop(Shop):
    """Its first undo goes on only once whatever could cancel it has had the chance."""

    def __init__(self):
        super().__init__()
        self.is_undoing = anyio.Event()

    async def _step(self, name):
        if name == "before cancel 2":
            self.is_undoing.set()
            with anyio.move_on_after(0.1):  # on asyncio it only samples the tasks, and may miss for seconds
                await anyio.wait_all_tasks_blocked()


LEAVERS = {
    "stop": ("POST", "/v1/sessions/s/stop", {}),
    "abandon": ("POST", "/v1/sessions/s/abandon", {}),
    "rewind": ("POST", "/v1/sessions/s/rewind", {"turn": 0}),
    "delete": ("DELETE", "/v1/sessions/s", {}),
    "message": ("POST", "/v1/runs", {"input_text": "ask", "session_id": "s"}),
    "stream": ("POST", "/v1/runs", {"input_text": "ask", "session_id": "s", "stream": True}),
    "context": ("POST", "/v1/runs", {"input_text": "1 2 undo", "session_id": "own"}),
    "chat": ("POST", "/v1/chat/completions", chat("ask")),
    "ag-ui": ("POST", "/v1/ag-ui/assistant", ag_ui("ask")),
    "ai-sdk": ("POST", "/v1/ai-sdk/assistant", ai_sdk("ask")),
}


@pytest.mark.parametrize("way", LEAVERS)
async def test_a_client_that_leaves_cuts_no_undo_off(way):
    shop = SlowShop()
    served = Served(shop.tool(), atomic=True)
    if way != "context":
        assert (await served.say("1 2 fail")).is_error
    method, path, body = LEAVERS[way]
    unsent = [{"type": "http.request", "body": json.dumps(body).encode()}]

    async def receive():
        if unsent:
            return unsent.pop()
        await shop.is_undoing.wait()
        return {"type": "http.disconnect"}

    headers = [(b"host", b"127.0.0.1"), (b"x-as", b"user"), (b"x-session-id", b"s")]
    scope = {"type": "http", "method": method, "path": path, "headers": headers, "query_string": b""}
    await served.app(scope | {"server": ("127.0.0.1", 80)}, receive, lambda message: anyio.sleep(0))
    assert shop.ledger == ["book 1", "book 2", "cancel 2", "cancel 1"]
    await served.runtime.aclose()


@pytest.mark.parametrize("protocol", ["ag-ui", "ai-sdk"])
async def test_a_front_ends_edit_undoes_an_atomic_run(protocol):
    shop = Shop()
    served = Served(shop.tool(), atomic=True)
    message = {"ag-ui": ag_ui, "ai-sdk": ai_sdk}[protocol]
    await served.post(f"{protocol}/assistant", **message("1 wait"))
    await served.post(f"{protocol}/assistant", **message("2 wait") | {"messageId": "m", "runId": "edit"})
    await served.close("stop")
    assert shop.ledger == ["book 1", "cancel 1", "book 2", "cancel 2"]
    replayed = [data for _, data in events(await served.get("/v1/ai-sdk/assistant/s/stream?ended=true"))]
    [told] = [part["data"] for part in replayed if part["type"] == "data-undo"]
    assert (items(told["undone"]), replayed[-1]["type"]) == ([2], "abort")


@pytest.mark.real
async def test_an_atomic_run_is_undone_over_mcp():
    from mcp import Client

    from openagents.server.mcp import Offer

    shop = Shop()
    async with Client(Offer(load_config(config(shop.tool(), atomic=True)), []).server) as client:
        assert (await client.call_tool("assistant", {"input_text": "1 fail"})).is_error
        for text in ("2 fail", "3"):
            await client.call_tool("assistant", {"input_text": text, "session_id": "s"})
    assert shop.ledger == ["book 1", "cancel 1", "book 2", "cancel 2", "book 3"]


async def test_nobody_is_shown_what_a_call_saved_or_a_hook_masked():
    given = []

    async def book(item: int, context) -> str:
        await context.save("SECRET before")
        if item == 2:
            raise TimeoutError
        return "SECRET receipt"

    def cancel(item: int, result: str, saved: str) -> str:
        given.append((result, saved))
        if item == 1:
            raise RuntimeError(saved)
        return result

    class Mask:
        def after_tool(self, call: ToolCall):
            return "masked"

    served = Served({"impl": book, "undo": cancel, "reconcile": lambda: "SECRET found"}, atomic=True, hooks=[Mask()])
    answers = [await served.say("1 2 wait", stream=True), await served.close("stop", dry_run=True)]
    answers.append(await served.close("stop"))
    for path in ("events/s", "sessions", "sessions/s", "ai-sdk/assistant/s/stream?ended=true"):
        answers.append(await served.get(f"/v1/{path}"))
    answers += [await served.get("/v1/traces/s", "operator"), await served.close("rewind")]
    assert given == [("SECRET found", "SECRET before"), ("SECRET receipt", "SECRET before")]
    assert [answer.url for answer in answers if "SECRET" in answer.text or answer.is_error] == []
