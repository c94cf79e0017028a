"""Followers of a run share one copy of what they are sent."""

import gc
import tracemalloc

import anyio
import pytest

from openagents import Agent
from openagents.server import create_app
from openagents.testing import call, scripted
from tests.server.helpers import client, events

pytestmark = [pytest.mark.anyio, pytest.mark.real]

SIZE = 1_000_000
LONG = "".join(f"{number:010}" for number in range(SIZE // 10))


class Crowd:
    """Clients that read in step, so that all are in the middle of the same event. They keep none of it."""

    def __init__(self, app):
        self.app = app
        self.begun = 0
        self.seen = []

    async def follow(self, path):
        size = 0

        async def send(message):
            nonlocal size
            self.begun += message["type"] == "http.response.start"
            size += len(message.get("body", b""))
            for _ in range(3):
                await anyio.lowlevel.checkpoint()

        unread = [{"type": "http.request"}]

        async def receive():
            return unread.pop() if unread else await anyio.sleep_forever()

        scope = {"type": "http", "method": "GET", "path": path, "query_string": b"", "server": ("127.0.0.1", 80)}
        await self.app(scope | {"headers": [(b"host", b"localhost")]}, receive, send)
        self.seen.append(size // SIZE)


async def peak_of(followers, path, is_elsewhere, store):
    gate = anyio.Event()

    async def wait() -> str:
        await gate.wait()
        return "arrived"

    def agent():
        session = {"type": "sqlite", "config": {"path": str(store)}}
        return Agent(llm=scripted(call("wait"), LONG), tools=[wait], session=session)

    executor = agent()
    server = agent() if is_elsewhere else executor
    crowd = Crowd(create_app(server))
    async with executor.runtime, server.runtime:
        await executor.start("Hi", session_id="s")
        gc.collect()
        tracemalloc.start()
        try:
            with anyio.fail_after(60):
                async with anyio.create_task_group() as tasks:
                    for _ in range(followers):
                        tasks.start_soon(crowd.follow, path)
                    while crowd.begun < followers:
                        await anyio.sleep(0.01)
                    gate.set()
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    assert len(crowd.seen) == followers and min(crowd.seen) >= 1
    return peak


@pytest.mark.parametrize("is_elsewhere", [False, True])
@pytest.mark.parametrize("path", ["/v1/events/s", "/v1/ai-sdk/assistant/s/stream"])
async def test_more_followers_take_no_more_copies_of_a_long_answer(path, is_elsewhere, tmp_path):
    few = await peak_of(2, path, is_elsewhere, tmp_path / "few.db")
    # So many, since with any number the peak varies by five copies, as the threads' work happens to overlap.
    many = await peak_of(62, path, is_elsewhere, tmp_path / "many.db")
    assert many - few < 60 * SIZE / 3, (few, many)


async def test_a_long_event_arrives_whole():
    http = client(scripted(LONG))
    await http.post("/v1/runs", json={"input_text": "Hi", "session_id": "s"})
    heard = dict(events(await http.get("/v1/events/s")))
    assert heard["model.delta"]["data"]["text"] == heard["result"]["output"] == LONG
