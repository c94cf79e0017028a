"""A step costs the same however long its run is, and sends what it would if nothing were remembered."""

import gc
import json
import sys
from contextlib import contextmanager

import httpx
import pytest

from openagents import Agent, Context, Final
from openagents.builtins.hooks.window import trim
from openagents.builtins.providers.compatible import OpenAICompatible
from openagents.builtins.providers.history_cache import Prefix
from openagents.engine import reuse
from openagents.toolkit import estimate_tokens
from tests.growth.parts import Counting

pytestmark = pytest.mark.anyio

UNLIMITED = {"max_steps": 1000, "max_model_calls": 1000}


async def page(number: int) -> str:
    """Read a page."""
    return f"page {number} " * 5


async def pay() -> str:
    """Pay."""
    return "paid"


class Server:
    """Calls `page` for some steps, then each of `last`, and then answers. It keeps each request's body."""

    def __init__(self, steps, *last):
        self.calls = [*(("page", {"number": number}) for number in range(steps)), *((name, {}) for name in last)]
        self.bodies = []

    def respond(self, request):
        number = len(self.bodies)
        self.bodies.append(request.content)
        message = {"role": "assistant", "content": "done"}
        for name, params in self.calls[number : number + 1]:
            function = {"name": name, "arguments": json.dumps(params)}
            message = {"role": "assistant", "tool_calls": [{"id": f"c{number}", "function": function}]}
        return httpx.Response(200, json={"choices": [{"index": 0, "message": message, "finish_reason": "stop"}]})

    def llm(self, window=None):
        where = {"api_base": "http://127.0.0.1/v1", "transport": httpx.MockTransport(self.respond)}
        return {"provider": "openai_compatible", "model": "m", "context_window": window, **where}

    def agent(self, window=None, tools=(), **options):
        tools = [page, {"impl": pay, "approval": True}, *tools]
        return Agent(llm=self.llm(window), tools=tools, runtime=UNLIMITED, **options)

    @property
    def last_texts(self):
        return [message.get("content") for message in json.loads(self.bodies[-1])["messages"]]


@contextmanager
def counting_lines():
    """Of Python that run, which a loop without calls adds to as well."""
    count = [0]

    def trace(frame, event, argument):
        count[0] += 1
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        yield count
    finally:
        sys.settrace(before)


@pytest.mark.real
@pytest.mark.parametrize("window", [None, 1_000_000, 1200])
async def test_four_times_the_steps_take_four_times_the_work_live_and_in_a_resume(window):
    async def lines_for(steps):
        agent = Server(steps, "pay").agent(window)
        with counting_lines() as live:
            paused = await agent.run_detailed("go", session_id="s")
        with counting_lines() as resumed:
            assert await agent.resume("s", decisions={paused.calls[0].id: True}) == "done"
        return live[0], resumed[0]

    await lines_for(1)
    for short, long in zip(await lines_for(100), await lines_for(400), strict=True):
        assert long < 4.5 * short


async def own_react(context):
    while (reply := await context.ask()).tool_calls:
        yield reply.tool_calls
    yield Final(reply.text)


class Looking:
    async def before_model(self, request, context):
        assert request.messages

    async def around_model(self, request, send):
        return await send(request)


class Remembering:
    async def inject(self, context):
        context.memory_view["history"] = context.history


async def peeking_page(number: int, context: Context) -> str:
    """Read a page."""
    return f"page {len(context.messages)}"


@pytest.mark.real
@pytest.mark.parametrize("window", [None, 1200])
@pytest.mark.parametrize("plugin", ["pattern", "memory", "hooks", "tools"])
async def test_four_times_the_steps_take_four_times_the_work_with_a_users_plugin(plugin, window):
    own = {"pattern": own_react, "memory": Remembering(), "hooks": [Looking()], "tools": [peeking_page]}

    async def lines_for(steps):
        server = Server(steps)
        if plugin == "tools":
            server.calls = [("peeking_page", params) for _, params in server.calls]
        agent = server.agent(window, **{plugin: own[plugin]})
        with counting_lines() as lines:
            assert await agent.run("go", session_id="s") == "done"
        return lines[0]

    await lines_for(1)
    assert await lines_for(300) < 4.5 * await lines_for(75)


@pytest.mark.real
@pytest.mark.parametrize("window", [None, 1200])
async def test_a_long_run_sends_what_one_that_remembers_nothing_does(window, monkeypatch):
    async def bodies(**options):
        server = Server(120, "pay")
        agent = server.agent(window, **options)
        paused = await agent.run_detailed("go", session_id="s")
        await agent.resume("s", decisions={paused.calls[0].id: True})
        requests = await agent.runtime.requests("s")
        await agent.run("and?", session_id="s")
        assert all(request.is_exact for request in requests)
        texts = [[[each.text for each in part] for part in (x.messages, x.taken_out)] for x in requests]
        # A stub names the id of its call, which is new in each run.
        return [[len(body) for body in server.bodies], [[[text[:8] for text in part] for part in x] for x in texts]]

    remembering = await bodies()
    assert remembering == await bodies(pattern=own_react, hooks=[Looking()])
    monkeypatch.setattr(trim, "MIN_STRETCH", 1000)
    monkeypatch.setattr(reuse, "MIN_MESSAGES", 1000)
    assert remembering == await bodies(pattern=own_react)


@pytest.mark.real
async def test_what_a_compaction_stores_does_not_grow_with_the_run():
    result = await Server(400).agent(1200).run_detailed("go")
    sizes = [len(record.data) for record in result.records if record.kind == "memo"]
    assert len(sizes) > 10 and sizes[-1] < 1.5 * max(sizes[:3])


@pytest.mark.real
async def test_a_dropped_stretch_takes_no_other_message_along_when_a_pattern_shortens_it():
    async def forgetful(context):
        while (reply := await context.ask()).tool_calls:
            yield reply.tool_calls
        del context.messages[3:-9]
        yield Final((await context.ask("and?")).text)

    server = Server(100)
    await server.agent(1200, pattern=forgetful).run("go")
    assert [text for text in server.last_texts if text and text.startswith("page")][-4:] == [
        await page(number) for number in range(96, 100)
    ]


@pytest.mark.parametrize("way", ["messages", "history", "memory_view"])
async def test_what_a_tool_changes_in_place_is_sent(way):
    async def redact(context: Context) -> str:
        """Forget."""
        reached = getattr(context, way)
        if way != "messages":
            reached = (reached if way == "history" else reached["history"])[0].messages
        reached[0].text = "[redacted]"
        return "ok"

    server = Server(8)
    agent = server.agent(tools=[redact])
    await agent.run("first", session_id="s")
    server.calls += [None, ("page", {"number": 0}), ("redact", {})]
    await agent.run("second", session_id="s")
    assert "[redacted]" in server.last_texts


async def test_what_a_users_provider_changes_in_place_is_sent_by_the_builtin_that_it_wraps():
    class Redacting(OpenAICompatible):
        async def complete(self, request):
            if len(request.messages) > 18:
                request.messages[0].text = "[redacted]"
            return await super().complete(request)

    server = Server(10)
    await Agent(llm=server.llm() | {"provider": Redacting}, tools=[page]).run("go")
    assert server.last_texts[0] == "[redacted]"


async def test_a_request_that_is_edited_is_not_sized_each_time_when_the_server_counts_nothing(monkeypatch):
    def before_model(request):
        request.messages[-1].text += "!"

    sized = []
    monkeypatch.setattr(
        reuse, "estimate_tokens", lambda messages, tools=(): sized.append(len(messages)) or estimate_tokens(messages)
    )
    await Server(80).agent(hooks=[before_model]).run("go")
    assert 0 < sum(count > 100 for count in sized) < 12  # of 31


@pytest.mark.real
async def test_no_provider_keeps_the_conversation_of_a_deleted_session():
    def is_kept():
        gc.collect()
        return any(b"a private matter" in each.json for each in gc.get_objects() if isinstance(each, Prefix))

    store = Counting()
    agent = Server(8).agent(session=store)
    await agent.run("a private matter", session_id="s")
    assert is_kept()
    await Server(0).agent(session=store).runtime.delete_session("s")
    assert not is_kept()
