"""Replies that are not what they seem: calls cut at the cap, and reasoning in the text."""

from itertools import pairwise

import anyio
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from openagents import Agent
from tests.providers.helpers import Fake, ask, calls, listen, llm, message, says, streams, texts, tool_use

pytestmark = pytest.mark.anyio


async def test_a_reply_with_calls_that_used_the_whole_cap_is_cut(api):
    for written, finish in [(15, "tool_calls"), (16, "length")]:
        usage = {"usage": {"completion_tokens" if api == "chat" else "output_tokens": written}}
        fake, field = Fake(calls(api, "purge") | usage), "max_output_tokens" if api == "responses" else "max_tokens"
        assert (await ask(llm(api, fake, max_tokens=16))).finish_reason == finish
        assert (await ask(llm(api, fake, max_tokens=99), body={field: 16})).finish_reason == finish
        assert (await ask(llm(api, fake))).finish_reason == "tool_calls"
        assert (await ask(llm(api, Fake(says(api, "ok") | usage), max_tokens=16))).finish_reason == "stop"


async def test_tokens_that_the_cap_does_not_bound_cut_nothing():
    answer = message(tool_use("t"), output_tokens=5, iterations=[{"type": "compaction", "output_tokens": 500}])
    assert (await ask(llm("messages", Fake(answer), max_tokens=16))).finish_reason == "tool_calls"


async def test_a_reply_that_opens_with_a_think_tag_is_reasoning_unless_that_is_off(api):
    fake = Fake(says(api, "<think>\nHm.\n</think>\n\nYes."))
    assert (await ask(llm(api, fake, think_tags=False))).text.startswith("<think>")
    reply = await ask(llm(api, fake))
    assert (reply.text, reply.reasoning) == ("Yes.", "Hm.")
    async with Agent(llm=llm(api, fake)) as agent:
        for _ in range(2):
            await agent.run("hi", session_id="s")
    assert "Yes." in str(fake.bodies[-1]) and "Hm." not in str(fake.bodies[-1])


@pytest.mark.parametrize(
    ("think_tags", "written", "reasoning", "text"),
    [
        (None, " \n<think>a </b> < c</think>\n Use <think>.", "a </b> < c", "Use <think>."),
        (None, " <thin ice", "", " <thin ice"),
        (None, "It ends with </think>.", "", "It ends with </think>."),
        (True, "Hm, a < b, I would say.</think>\n\nYes </think>", "Hm, a < b, I would say.", "Yes </think>"),
        (True, "<think>Hm.</think>Yes.", "Hm.", "Yes."),
        (True, " An answer with no tag at all </thi", "", " An answer with no tag at all </thi"),
        (True, " <thi", "", " <thi"),
        (True, "Say <think>x</think>", "", "Say <think>x</think>"),
    ],
)
@settings(max_examples=6)
@given(cuts=st.sets(st.integers(1, 40)))
def test_think_tags_in_a_stream_survive_any_split(think_tags, written, reasoning, text, cuts):
    pieces = [written[start:stop] for start, stop in pairwise([0, *sorted(cuts), None])]
    agent, events = Agent(llm=llm("chat", Fake(streams("chat", *pieces)), think_tags=think_tags)), []
    anyio.run(listen, agent, events)
    assert ("".join(texts(events, "model.reasoning_delta")), "".join(texts(events))) == (reasoning, text)
    assert texts(events, "model.completed") == [text]


async def test_reasoning_may_have_only_its_closing_tag(api):
    reply = await ask(llm(api, Fake(says(api, "Hm.\n</think>\n\nYes.")), think_tags=True))
    assert (reply.text, reply.reasoning) == ("Yes.", "Hm.")


async def test_thinking_that_never_ends_is_no_answer():
    reply = await ask(llm("chat", Fake(says("chat", "<think>Hm </th")), think_tags=True))
    assert (reply.text, reply.reasoning) == ("", "Hm </th")
