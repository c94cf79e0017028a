"""A stored run finds its records by their keys, so each kind of effect keeps the key that it was released with."""

import json
from datetime import date
from decimal import Decimal

import pytest
from pydantic import BaseModel

from openagents import Agent, Attachment, Final, Message, Reply, ToolCall, Turn, Usage

pytestmark = pytest.mark.anyio

PHOTO = Attachment("image/png", data="iVBORw==", url="https://example.com/a.png", name="照片.png")
CALL = ToolCall("echo", {"value": 1}, id="a", provider_id="b", malformed="{", agent_id="c", external=True)
BARE_CALL = ToolCall("", malformed="")
SAID = Message("assistant", "Hi", [CALL, BARE_CALL], [PHOTO, Attachment("")], "d", True, "Hm", "e", {"f": 2})
USAGE = Usage(1, 2, 3, 4, 5, 6, 7, 8, 0.5)
REPLY = Reply("Hi", [CALL], "length", USAGE, "Hm", "e", {"f": 2}, {"g": 3})


class Flight(BaseModel):
    number: int


EFFECTS = {
    "ask": lambda context: context.ask(),
    "ask a prompt": lambda context: context.ask("你好 \ud800"),
    "ask a mapping": lambda context: context.ask([{"role": "user", "content": "Hi"}]),
    "ask messages": lambda context: context.ask([Message("user"), SAID, Message("tool", "1", call_id="a")]),
    "ask with tools": lambda context: context.ask(tools=["echo"]),
    "ask with no tools": lambda context: context.ask("Hi", tools=[]),
    "ask with a choice": lambda context: context.ask(tool_choice="none"),
    "ask for a type": lambda context: context.ask("Hi", output_type=Flight),
    "call": lambda context: context.call_tool("echo"),
    "call with JSON": lambda context: context.call_tool("echo", {"value": {"b": [1.0, None, True], "a": "é", 2: ""}}),
    "call with objects": lambda context: context.call_tool(
        "echo", {"value": [date(2030, 1, 2), Decimal("1.10"), Flight(number=7), (1, 2)]}
    ),
    "call with a message": lambda context: context.call_tool("echo", {"value": [SAID, Message("user")]}),
    "call with a reply": lambda context: context.call_tool("echo", {"value": [REPLY, Reply(), Usage()]}),
    "call with a turn": lambda context: context.call_tool("echo", {"value": Turn("Hi", None, [SAID], run_id="r")}),
    "once": lambda context: context.once("now", lambda: 1),
    "patched": lambda context: context.patched("fee"),
    "agent": lambda context: context.run_agent(Agent(id="deputy", llm=model), "Count"),
}
KEYS = {
    "ask": ["/UKyO7ymrvhRm.0"],
    "ask a prompt": ["/7ZTPA2nov9Af.0"],
    "ask a mapping": ["/O5QUdIxvq0Dq.0"],
    "ask messages": ["/rIOIUh77fxWu.0"],
    "ask with tools": ["/b85zbjyQx4ml.0"],
    "ask with no tools": ["/GBlTZfOe1xFU.0"],
    "ask with a choice": ["/I5MRvRFGpiX5.0"],
    "ask for a type": ["/OGf8SDgvaf1K.0"],
    "call": ["/Hyji3NjOh1tE.0"],
    "call with JSON": ["/nmJm6DsTL2Vy.0"],
    "call with objects": ["/DXKkrwkkImxT.0"],
    "call with a message": ["/fzAwyTShCoiE.0"],
    "call with a reply": ["/MKS0I2Uui3y2.0"],
    "call with a turn": ["/KaI3kIDKRWLi.0"],
    "once": ["/dvRWSYmI9LDH.0"],
    "patched": ["/5UfTmEiJelrx.0"],
    "agent": ["/yeeu8wmIQVTn.0", "/yeeu8wmIQVTn.0/YQc8xBHuy2kG.0", "/yeeu8wmIQVTn.0/UKyO7ymrvhRm.0"],
}


async def model(request):
    return Reply('{"number": 7}')


async def echo(value=None):
    return "ok"


async def keys_of(pattern, **options):
    async with Agent(llm=model, pattern=pattern, tools=[echo], **options) as agent:
        result = await agent.run_detailed("Go")
    stored = (json.loads(record.data).get("key") for record in result.records)
    return [*dict.fromkeys(filter(None, stored))]


@pytest.mark.parametrize("name", EFFECTS)
async def test_the_key_of_an_effect(name):
    async def pattern(context):
        await EFFECTS[name](context)
        yield Final("Done")

    _, *keys = await keys_of(pattern)
    assert keys == KEYS[name]


async def test_the_keys_of_the_memory_of_equal_and_malformed_calls_and_of_a_handoff():
    async def pattern(context):
        yield [ToolCall("echo", id="a"), ToolCall("echo", id="b"), ToolCall("echo", malformed="{")]
        yield ToolCall("transfer_to_billing")
        yield Final("Done")

    keys = await keys_of(pattern, handoffs=[Agent(id="billing", llm=model)])
    assert set(keys) == {
        "/YQc8xBHuy2kG.0",
        "/Hyji3NjOh1tE.0",
        "/Hyji3NjOh1tE.1",
        "/CH7fqeTp8ryZ.0",
        "/xm5fMMqttKQa.0",
        "/dkzimyPC0kei.0",
        "/YQc8xBHuy2kG.1",
        "/UKyO7ymrvhRm.0",
    }
