"""What is read: framing, tool calls, endings, reasoning and usage."""

import gzip
import json
from itertools import pairwise

import anyio
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from openagents import Agent, OutputError, Usage
from tests.providers.helpers import (
    Answer,
    Fake,
    ask,
    block_events,
    chunk,
    completion,
    function,
    function_call,
    listen,
    llm,
    message,
    message_events,
    output_text,
    response,
    says,
    sse,
    streams,
    texts,
    tool_use,
)

pytestmark = pytest.mark.anyio

TEXT = "a\u2028b\u2029c\x85d 天气 😀"


async def reply_to(api, body):
    return await ask(llm(api, Fake(body)))


@pytest.mark.real
@settings(max_examples=20)
@given(cuts=st.lists(st.integers(0, 900), max_size=30), newline=st.sampled_from(["\n", "\r\n", "\r"]))
def test_framing_survives_any_split_and_line_ending(api, cuts, newline):
    events = [
        event.replace("data: ", "data:").replace(', "', ',\ndata: "', 1)
        for event in streams(api, *TEXT.partition("天"))
    ]
    noise = "\ufeff: comment\n\nevent: ping\ndata: alive\n\nid: 1\ndata: {}\nevent: unheard_of\n\n"
    body = (noise + "".join(events)).replace("\n", newline).encode()
    chunks = [body[start:stop] for start, stop in pairwise([0, *sorted(cuts), None])]
    assert anyio.run(reply_to, api, chunks).text == TEXT


async def test_the_body_decides_between_json_and_a_stream(api):
    as_json, as_stream = {"content-type": "application/json"}, {"content-type": "text/event-stream"}
    for answer in (
        Answer("".join(streams(api, "ok")).rstrip(), headers=as_json),
        Answer(["\n  \n", says(api, "ok")], headers=as_stream),
        Answer(gzip.compress(json.dumps(says(api, "ok")).encode()), headers={"content-encoding": "gzip"}),
    ):
        assert (await reply_to(api, answer)).text == "ok"


async def test_an_emoji_split_between_deltas_is_joined():
    halves = [json.dumps(chunk(content=half)) for half in ("\ud83d", "\ude00")]
    assert (await reply_to("chat", sse(*halves, "[DONE]"))).text == "😀"


async def test_odd_chat_chunks_and_late_usage():
    usage = {"choices": [], "usage": {"prompt_tokens": 3, "completion_tokens": 2}}
    odd = [{"choices": []}, {"choices": [{"index": 0}]}, {"choices": [{"index": 1, "delta": {"content": "other"}}]}]
    reply = await reply_to("chat", sse(*odd, chunk("stop", content="ok"), usage, {"choices": [], "usage": None}))
    assert (reply.text, reply.usage.input_tokens, reply.usage.output_tokens) == ("ok", 3, 2)


def piece(name=None, arguments=None, **fields):
    return {"function": {"name": name, "arguments": arguments}, **fields}


PIECES = {
    "interleaved": [
        piece("a", '{"x"', index=0, id="1"),
        piece("b", "", index=1, id="2"),
        piece(None, ":1}", index=0),
    ],
    "no index": [piece("a", '{"x"', id="1"), piece(None, ":1}"), piece("b", id="2")],
    "no index, matched by id": [piece("a", '{"x"', id="1"), piece("b", id="2"), piece(None, ":1}", id="1")],
    "no index and no id": [piece("a", '{"x":1}', id=""), piece("b", "{}", id="")],
    "one index for all": [piece("a", '{"x":1}', index=0, id="1"), piece("b", "{}", index=0, id="2")],
    "one id for all": [piece("a", '{"x":1}', index=0, id="1"), piece("b", "{}", index=1, id="1")],
    "name and id repeated": [
        piece("a", '{"x"', index=0, id="1"),
        piece("a", ":1}", index=0, id="1"),
        piece("b", "null", index=1),
    ],
    "an object": [piece("a", {"x": 1}, index=0), piece("b", {}, index=1)],
}


@pytest.mark.parametrize("pieces", PIECES.values(), ids=PIECES)
async def test_streamed_chat_calls(pieces):
    reply = await reply_to("chat", sse(*(chunk(tool_calls=[x]) for x in pieces), chunk("stop")))
    assert [(call.tool, call.params, call.malformed) for call in reply.tool_calls] == [
        ("a", {"x": 1}, None),
        ("b", {}, None),
    ]
    assert reply.finish_reason == "tool_calls"


async def test_a_tool_reason_without_calls_is_an_answer():
    assert (await reply_to("chat", completion("tool_calls", content="ok"))).finish_reason == "stop"


@pytest.mark.parametrize("arguments", ['{"x": "cu', "[1]", '{"x": NaN}', '{"x":' * 999 + "1" + "}" * 999], ids=len)
async def test_arguments_that_are_no_object_are_never_repaired(arguments):
    [call] = (await reply_to("chat", completion("tool_calls", tool_calls=[function("a", arguments)]))).tool_calls
    assert (call.params, call.malformed) == ({}, arguments)


async def add(x: int = 0) -> int:
    return x + 1


STREAMED_CALLS = {
    "chat": sse(
        chunk(reasoning="Hm.", reasoning_details=[{"type": "reasoning.text", "text": "Hm.", "index": 0}]),
        chunk(reasoning_details=[{"type": "reasoning.text", "signature": "SIGNED", "index": 0}]),
        chunk(tool_calls=[piece("add", '{"x"', index=0, id="a")]),
        chunk(tool_calls=[{"extra_content": {"google": {"thought_signature": "GEMINI"}}}]),
        chunk(tool_calls=[piece(None, ": 4}", index=0), piece("add", index=1, id="b")]),
        "[DONE]",
    ),
    "responses": sse(
        {"type": "response.reasoning_summary_text.delta", "delta": "Hm."},
        {"type": "response.output_item.done", "item": {"type": "reasoning", "id": "r", "encrypted_content": "SIGNED"}},
        *({"type": "response.function_call_arguments.delta", "delta": part} for part in ('{"x"', ": 4}")),
        {"type": "response.output_item.done", "item": function_call("add", '{"x": 4}', "a")},
        {"type": "response.output_item.done", "item": function_call("add", "", "b")},
        {"type": "response.completed", "response": response()},
        "[DONE]",
    ),
    "messages": message_events(
        *block_events(
            0,
            {"type": "thinking", "thinking": ""},
            {"type": "thinking_delta", "thinking": "Hm."},
            {"type": "signature_delta", "signature": "SIGNED"},
        ),
        *block_events(
            1, tool_use("add", "a"), *({"type": "input_json_delta", "partial_json": x} for x in ('{"x"', ": 4}"))
        ),
        *block_events(2, tool_use("add", "b"), {"type": "input_json_delta", "partial_json": ""}),
        stop="tool_use",
    ),
}


async def test_reasoning_calls_and_text_stream_to_a_listener(api, serve):
    server, events = serve(STREAMED_CALLS[api], streams(api, "It is ", "5.")), []
    async with Agent(llm=llm(api, server), tools=[add]) as agent:
        await listen(agent, events)
    assert texts(events, "model.reasoning_delta") == ["Hm."]
    assert texts(events, "model.tool_call_delta") == ['{"x"', ": 4}"]
    assert texts(events) == ["It is ", "5."]
    first = next(event.data for event in events if event.name == "model.completed")
    assert [(call.provider_id, call.params) for call in first["tool_calls"]] == [("a", {"x": 4}), ("b", {})]
    assert "SIGNED" in str(server.bodies[1])
    if api == "chat":
        sent = server.bodies[1]["messages"][1]
        assert sent["reasoning_details"] == [
            {"type": "reasoning.text", "text": "Hm.", "index": 0, "signature": "SIGNED"}
        ]
        assert "GEMINI" in str(sent["tool_calls"][0])


@pytest.mark.parametrize(
    ("setting", "expected"), [(None, [False, True]), (True, [True, True]), (False, [False, False])]
)
async def test_a_request_streams_when_someone_listens_unless_it_is_set(api, setting, expected):
    fake, events = Fake(says(api, "ok")), []
    async with Agent(llm=llm(api, fake, stream=setting)) as agent:
        await agent.run("hi")
        await listen(agent, events)
    assert [body.get("stream", False) for body in fake.bodies] == expected
    assert ["stream_options" in body for body in fake.bodies] == [x and api == "chat" for x in expected]
    assert texts(events) == ["ok"]


def incomplete(reason):
    return response(
        output_text("Par"), function_call("add"), status="incomplete", incomplete_details={"reason": reason}
    )


ENDINGS = [
    ("chat", "length", completion("length", content="Par", tool_calls=[function("add")])),
    ("chat", "length", sse(chunk("length", content="Par"), chunk("stop"))),
    ("chat", "refusal", completion("content_filter", content="Par", tool_calls=[function("add")])),
    ("chat", "refusal", sse(chunk(refusal="Pa"), chunk("stop", refusal="r"))),
    ("responses", "length", incomplete("max_output_tokens")),
    ("responses", "refusal", sse({"type": "response.incomplete", "response": incomplete("content_filter")})),
    ("responses", "refusal", response({"type": "message", "content": [{"type": "refusal", "refusal": "Par"}]})),
    ("messages", "length", message("Par", tool_use("add"), stop="max_tokens")),
    ("messages", "length", message("Par", stop="model_context_window_exceeded")),
    ("messages", "refusal", message("Par", tool_use("add"), stop="refusal")),
    ("messages", "refusal", message("Par", stop="schema_enforcement_failed")),
]


@pytest.mark.parametrize(("api", "ending", "body"), ENDINGS)
async def test_cut_and_refused_replies_are_marked_and_never_an_answer(api, ending, body):
    reply = await reply_to(api, body)
    assert (reply.finish_reason, reply.text, reply.tool_calls) == (ending, "Par", [])
    with pytest.raises(OutputError):
        await Agent(llm=llm(api, Fake(body)), tools=[add]).run("hi")


async def test_a_background_response_is_not_an_empty_answer():
    assert not (await reply_to("responses", response(status="queued", background=True))).complete


async def test_responses_reasoning_is_taken_from_the_event_that_has_it_whole():
    item = {"type": "reasoning", "id": "r"}
    done = {"type": "response.output_item.done", "item": item | {"encrypted_content": "SIGNED"}}
    last = {"type": "response.completed", "response": response(item, function_call("add"))}
    await Agent(llm=llm("responses", fake := Fake(sse(done, last), says("responses", "ok"))), tools=[add]).run("hi")
    assert fake.bodies[1]["input"][1]["encrypted_content"] == "SIGNED"


async def test_a_paused_turn_is_sent_back_unchanged_and_continued():
    search = {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {"query": "x"}}
    paused = message("Searching. ", search, stop="pause_turn", output_tokens=2)
    reply = await ask(llm("messages", fake := Fake(paused, message("Found.", output_tokens=3))))
    assert fake.bodies[1]["messages"][-1] == {"role": "assistant", "content": paused["content"]}
    assert (reply.text, reply.usage.output_tokens) == ("Searching. Found.", 5)
    assert (await reply_to("messages", paused)).finish_reason == "length"


def counts(inward, outward):
    details = {f"{inward}_details": {"cached_tokens": 6}, f"{outward}_details": {"reasoning_tokens": 2}}
    return {inward: 10, outward: 5, **details}


ANTHROPIC_COUNTS = {
    "output_tokens": 5,
    "input_tokens": None,
    "cache_read_input_tokens": 6,
    "cache_creation_input_tokens": 4,
}
USAGES = [
    ("chat", completion(usage=counts("prompt_tokens", "completion_tokens")), Usage(10, 5, 6, 0, 2, 15)),
    (
        "chat",
        completion(usage={"prompt_tokens": 10, "completion_tokens": 5, "total_tokens": 40}),
        Usage(10, 30, 0, 0, 25, 40),
    ),
    (
        "chat",
        completion(usage={"prompt_tokens": 10, "completion_tokens": None, "prompt_cache_hit_tokens": 6}),
        Usage(10, 0, 6),
    ),
    ("responses", response(usage=counts("input_tokens", "output_tokens")), Usage(10, 5, 6, 0, 2, 15)),
    ("messages", message_events(usage=ANTHROPIC_COUNTS), Usage(17, 5, 6, 4, 0, 22)),
]


@pytest.mark.parametrize(("api", "body", "usage"), USAGES)
async def test_usage(api, body, usage):
    usage.model_calls = 1
    assert (await reply_to(api, body)).usage == usage


async def test_thinking_parts_are_reasoning():
    parts = [
        {"type": "thinking", "thinking": [{"type": "text", "text": "Hm."}]},
        {"type": "text", "text": "Yes."},
    ]
    reply = await reply_to("chat", completion(content=parts))
    assert (reply.reasoning, reply.text) == ("Hm.", "Yes.")
