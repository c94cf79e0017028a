"""Replies recorded from real vendors give their expected results."""

import json
from itertools import pairwise

import anyio
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from openagents import ProviderError
from tests.providers.helpers import Answer, Fake, ask, llm

pytestmark = pytest.mark.real


@pytest.fixture(scope="module")
def recorded(shared):
    cases = [json.loads(line) for line in (shared / "wire" / "recorded.jsonl").read_bytes().splitlines()]
    assert len(cases) >= 160
    return cases


async def check(case, config):
    expected = case["expect"]
    if expected.get("error"):
        with pytest.raises(ProviderError) as caught:
            await ask(config)
        assert expected["message_contains"] in str(caught.value), case["id"]
        assert caught.value.status == case["status"], case["id"]
        return
    reply = await ask(config)
    if expected["text"].startswith("<think>"):
        reasoning, _, text = expected["text"].removeprefix("<think>").partition("</think>")
        assert reply.reasoning == reasoning.strip(), case["id"]
        expected = expected | {"text": text.lstrip()}
    assert {
        "text": reply.text,
        "tool_calls": [{"name": call.tool, "arguments": call.params} for call in reply.tool_calls],
        "input_tokens": reply.usage.input_tokens,
        "output_tokens": reply.usage.output_tokens,
    } == expected, case["id"]


@pytest.mark.anyio
@pytest.mark.parametrize("stream", [False, True])
async def test_every_reply_over_a_socket_whatever_was_asked_for(recorded, serve, stream):
    server = serve()
    for case in recorded:
        server.answers = [Answer(case["body"], case["status"], case["headers"])]
        await check(case, llm(case["api"], server, stream=stream))


def test_streams_under_any_split(recorded, anyio_backend):
    for case in (case for case in recorded if case["stream"]):

        @settings(max_examples=15)
        @given(st.data(), st.just(case))
        def splits(data, case):
            body = case["body"].encode()
            cuts = sorted(data.draw(st.lists(st.integers(0, len(body)), max_size=40)))
            chunks = [body[start:stop] for start, stop in pairwise([0, *cuts, len(body)])]
            anyio.run(check, case, llm(case["api"], Fake(chunks)), backend=anyio_backend)

        splits()


@pytest.mark.anyio
async def test_streams_byte_by_byte(recorded):
    for case in (case for case in recorded if case["stream"]):
        await check(case, llm(case["api"], Fake([bytes([byte]) for byte in case["body"].encode()])))
