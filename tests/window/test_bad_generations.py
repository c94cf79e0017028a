"""A reply that is empty, cut, or a call written as text is not taken for an answer."""

import json

import pytest
from pydantic import BaseModel

from openagents import Agent, OutputError, Reply, ToolCall, Usage
from openagents.testing import call, scripted
from tests.providers.helpers import calls, listen, llm, says, streams, texts

pytestmark = pytest.mark.anyio
WRITTEN = '{"name": "tide", "arguments": {"port": "Kiel"}}'


def tide(port: str = "all") -> str:
    """The next high tide."""
    return "at noon"


class Tide(BaseModel):
    when: str


async def test_an_empty_reply_is_retried_and_then_falls_back(serve):
    first, second = serve(says("chat", "")), serve(says("chat", "Hello."))
    async with Agent(llm=llm("chat", first, max_retries=2, fallbacks=[llm("chat", second)])) as agent:
        result = await agent.run_detailed("hi")
    assert (result.output, len(first.requests), result.usage.model_calls) == ("Hello.", 3, 4)


async def test_if_every_attempt_is_empty_so_is_the_answer():
    assert await Agent(llm=(model := scripted("", " ", ""))).run("hi") == ""
    assert len(model.requests) == 3


async def test_silence_after_a_call_is_an_answer():
    assert await Agent(llm=scripted(call("tide"), ""), tools=[tide]).run("hi") == ""


@pytest.mark.parametrize(
    "text",
    [
        WRITTEN,
        f"```json\n{WRITTEN}\n```",
        f"<tool_call>\n{WRITTEN}\n</tool_call>",
        f"[TOOL_CALLS][{WRITTEN}]",
        '{"arguments": {"name": "Ada"}, "name": "tide"}',
        f'{{"index": 0, "function": {WRITTEN}}}',
    ],
)
async def test_a_call_written_as_text_is_asked_for_again_and_never_streamed(serve, text):
    server, events = serve(streams("chat", *text), calls("chat", "tide"), streams("chat", "At ", "noon.")), []
    async with Agent(llm=llm("chat", server), tools=[tide]) as agent:
        await listen(agent, events)
    assert "".join(texts(events)) == "At noon."
    assert "only text" not in str(server.bodies[-1])


async def test_a_call_written_as_text_twice_is_the_answer_with_a_warning(caplog):
    assert await Agent(llm=scripted(WRITTEN, WRITTEN), tools=[tide]).run("hi") == WRITTEN
    assert 'call of "tide" as text' in caplog.text


@pytest.mark.parametrize("text", ['{"name": "Ada", "arguments": {}}', "[1]", f"Like this: {WRITTEN}"])
async def test_other_json_is_streamed_as_the_answer(serve, text):
    server, events = serve(streams("chat", *text)), []
    async with Agent(llm=llm("chat", server), tools=[tide]) as agent:
        await listen(agent, events)
    assert "".join(texts(events)) == text and len(server.requests) == 1


@pytest.mark.parametrize("opening", ['{"name": "Ada"', '```json\n[{"name": "Ada"', '{"name": "tide", "height": '])
async def test_json_is_streamed_once_it_cannot_be_a_call(serve, opening):
    server = serve(streams("chat", opening[:-3], opening[-3:], " ", "}"))
    events = []
    async with Agent(llm=llm("chat", server), tools=[tide]) as agent:
        await listen(agent, events)
    assert texts(events) == [opening, " ", "}"]


async def test_calls_that_used_the_whole_cap_do_not_run():
    def model(request):
        return Reply(tool_calls=[ToolCall("tide", {})], usage=Usage(output_tokens=30), finish_reason="tool_calls")

    with pytest.raises(OutputError) as caught:
        await Agent(llm={"provider": model, "max_tokens": 30}, tools=[tide]).run("hi")
    assert (caught.value.finish_reason, caught.value.usage.tool_calls) == ("length", 0)


async def test_a_typed_retry_keeps_its_tools_until_one_has_run():
    model = scripted(json.dumps(Tide.model_json_schema()), call("tide"), "noon", '{"when": "noon"}')
    assert await Agent(llm=model, tools=[tide]).run("hi", output_type=Tide) == Tide(when="noon")
    assert [bool(request.tools) for request in model.requests] == [True, True, True, False]


async def test_the_last_typed_retry_offers_no_tools():
    model = scripted("no", "no", '{"when": "noon"}')
    await Agent(llm=model, tools=[tide], runtime={"output_retries": 2}).run("hi", output_type=Tide)
    assert [bool(request.tools) for request in model.requests] == [True, True, False]
