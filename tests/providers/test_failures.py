"""How failures are told apart, and what the engine then does, over real sockets."""

import itertools
import time
from email.utils import formatdate

import anyio
import pytest

from openagents import Agent, ProviderError
from tests.providers.helpers import (
    Answer,
    Chunks,
    Fake,
    ask,
    chunk,
    completion,
    listen,
    llm,
    refuses,
    response,
    says,
    sse,
    streams,
    texts,
)

pytestmark = pytest.mark.anyio

AT_ONCE = {"retry-after-ms": "1"}


async def failure(api, answer, **options):
    with pytest.raises(ProviderError) as caught:
        await ask(llm(api, answer if hasattr(answer, "requests") else Fake(answer), **options))
    return caught.value


async def test_which_failures_are_worth_retrying():
    passing = [refuses("no", status) for status in (408, 409, 429, 500, 503, 529)]
    passing += [refuses("no", 400, {"x-should-retry": "true"}), refuses("You exceeded your quota", 429, code=None)]
    permanent = [refuses("no", status) for status in (307, 400, 401, 403, 404, 413, 422)]
    permanent += [
        refuses("no", 503, {"x-should-retry": "false"}),
        refuses("no", 429, code="insufficient_quota"),
        refuses("no", 429, details={"error_code": "enforced_spend_limit_reached"}),
    ]
    for answer in passing + permanent:
        error = await failure("chat", answer)
        assert (error.status, error.retryable) == (answer.status, answer in passing), answer


async def test_the_servers_delay_is_read_in_every_form():
    for headers, delay in [
        ({"retry-after-ms": "250", "retry-after": "9"}, 0.25),
        ({"retry-after": "1.5"}, 1.5),
        ({"retry-after": formatdate(time.time() + 1000, usegmt=True)}, pytest.approx(1000, abs=100)),
        ({"retry-after": formatdate(0, usegmt=True)}, 0),
        *(({"retry-after": nonsense}, None) for nonsense in ("soon", "nan", "-1")),
    ]:
        assert (await failure("chat", refuses("busy", 429, headers))).retry_after == delay


async def test_the_servers_own_words_are_kept_from_every_shape_of_error():
    for body in [
        {"error": {"message": "own words", "code": 400}},
        {"error": "own words"},
        '[{"error": {"message": "own words"}}]',
        {"message": "own words"},
        {"message": {"detail": [{"msg": "own words"}]}},
        {"detail": [{"msg": "own words"}]},
        {"error": {"message": "Provider returned error", "metadata": {"raw": "own words"}}},
        {"error": {"message": "Bad call.", "code": "tool_use_failed", "failed_generation": "own words"}},
        "<html><h1>own words</h1>" + "<p>and many more</p>" * 100_000,
    ]:
        text = str(await failure("chat", Answer(body, 400, {"content-type": "application/octet-stream"})))
        assert "own words" in text and "400" in text and len(text) < 2200


async def test_overflow_is_told_from_throttling():
    for words in [
        "prompt is too long: 210000 tokens > 200000 maximum",
        "This model's maximum context length is 4096 tokens",
        "the request exceeds the available context size",
        "The input token count exceeds the maximum number of tokens allowed",
        "prompt too long; exceeded max context length by 4 tokens",
    ]:
        assert (await failure("chat", refuses(words))).context_overflow
        assert not (await failure("chat", refuses(words, 429))).context_overflow
        assert not (await failure("chat", refuses(words, 413, code="rate_limit_exceeded"))).context_overflow
    inside = sse({"type": "error", "error": {"code": "context_length_exceeded", "message": "no"}})
    assert (await failure("responses", inside)).context_overflow


INSIDE_200 = [
    ("chat", {"error": {"message": "own words", "code": 502}}, True),
    ("chat", sse(chunk("stop", content="x"), {"error": {"message": "own words", "code": 400}}, "[DONE]"), False),
    ("chat", {"choices": [{"error": {"message": "own words"}, "finish_reason": "error"}]}, True),
    ("chat", {"message": "own words"}, False),
    ("chat", "<!doctype html>\n\n<title>own words</title>", False),
    ("messages", 'event: error\ndata: {"error": {"type": "overloaded_error", "message": "own words"}}\n\n', True),
    ("messages", "event: error\ndata: own words\n\n", True),
    ("responses", sse({"type": "error", "code": "server_error", "message": "own words"}), True),
    ("responses", sse({"type": "error", "error": {"code": "insufficient_quota", "message": "own words"}}), False),
    ("responses", sse({"type": "response.failed", "response": {"error": {"message": "own words"}}}), True),
    ("chat", [*sse(chunk("stop", content="x")), 'data: {"error": "own words"}'], True),
    ("responses", response(status="failed", error={"code": "invalid_prompt", "message": "own words"}), False),
]


@pytest.mark.parametrize(("api", "body", "retryable"), INSIDE_200)
async def test_an_error_inside_a_200(api, body, retryable):
    error = await failure(api, body)
    assert "own words" in str(error) and (error.status, error.retryable) == (200, retryable)


async def test_a_cut_or_misshapen_reply_is_never_an_answer(api, serve):
    events = streams(api, "a", "b")
    server = serve()
    for answer in (
        Answer(events[:-1]),
        Answer(events[:-1], drop=True),
        events[0][:20],
        '{"id": "x',
        "",
        Answer("", 0, drop=True),
    ):
        server.answers = [answer]
        assert (await failure(api, server)).retryable
    for body in ("[]", "{}", {"choices": [5], "output": [5], "content": [5]}, ["data: {not json}\n\n", *events]):
        assert (await failure(api, body)).status == 200
    assert (await failure("chat", completion("error", content="half"))).retryable


async def test_a_whole_reply_stands_whatever_the_connection_does_next(api, serve):
    server = serve(Answer(streams(api, "ok"), drop=True))
    assert (await ask(llm(api, server))).text == "ok"


@pytest.mark.real
async def test_an_open_connection_after_the_last_event_is_not_waited_for(serve):
    server = serve()
    server.answers = [[*streams("chat", "ok"), server.hang]]
    assert (await ask(llm("chat", server))).text == "ok"


async def test_an_endless_reply_is_refused():
    class Endless(Fake):
        async def handle_async_request(self, request):
            reply = await super().handle_async_request(request)
            reply.stream = Chunks(itertools.repeat(b"{" * 2**20))
            return reply

    assert "64 MiB" in str(await failure("chat", Endless("")))
    assert (await failure("chat", Endless(Answer("", 500)))).status == 500


async def test_silence_times_out(serve):
    server = serve()
    for answer in (lambda _: server.hang() and "", [*streams("chat", "a")[:1], server.hang]):
        server.answers = [answer]
        error = await failure("chat", server, timeout_ms=40)
        assert error.retryable and "timeout_ms" in str(error)


def test_a_long_healthy_stream_does_not_time_out():
    import trio.testing

    class Slow(Chunks):
        async def __aiter__(self):
            for part in self.chunks:
                await anyio.sleep(0.9)
                yield part

    class Patient(Fake):
        async def handle_async_request(self, request):
            reply = await super().handle_async_request(request)
            reply.stream = Slow(reply.stream.chunks)
            return reply

    config = llm("chat", Patient(streams("chat", *"abcdefgh")), timeout_ms=1000)
    assert trio.run(ask, config, clock=trio.testing.MockClock(autojump_threshold=0)).text == "abcdefgh"


async def test_retries_then_fallbacks_and_no_text_twice(api, serve):
    busy, denied = serve(refuses("busy", 503, AT_ONCE)), serve(refuses("denied", 401))
    good, events = (
        serve(refuses("busy", 429, AT_ONCE), Answer(streams(api, "o", "k"), headers={"retry-after": "99"})),
        [],
    )
    fallbacks = [llm("messages", denied, max_retries=2), llm(api, good, max_retries=1)]
    async with Agent(llm=llm("chat", busy, max_retries=2, fallbacks=fallbacks)) as agent:
        await listen(agent, events)
    assert [len(server.requests) for server in (busy, denied, good)] == [3, 1, 2]
    assert texts(events) == ["o", "k"]


async def test_a_stream_cut_after_it_was_heard_is_not_repeated(api, serve):
    server, events = serve(Answer(streams(api, "a", "b")[:-1], drop=True), streams(api, "again")), []
    async with Agent(llm=llm(api, server, max_retries=2)) as agent:
        with pytest.raises(ProviderError, match="cut off"):
            await listen(agent, events)
    assert (texts(events), len(server.requests)) == (["a", "b"], 1)


async def test_overflow_drops_the_oldest_turns(api, serve):
    def small(seen):
        return (
            refuses("prompt is too long")
            if "first" in str(seen.body) and "third" in str(seen.body)
            else says(api, "ok")
        )

    server, events = serve(small), []
    async with Agent(llm=llm(api, server)) as agent:
        await agent.run("first", session_id="s")
        await agent.run("second", session_id="s")
        await listen(agent, events, "third", session_id="s")
    assert len(server.bodies) == 4 and "second" in str(server.bodies[-1])
    assert [event.data["count"] for event in events if event.name == "model.trimmed"] == [1]


@pytest.mark.parametrize(
    ("api", "field", "words"),
    [
        ("chat", "stream_options", "Extra inputs are not permitted: stream_options"),
        ("chat", "max_tokens", "'max_tokens' is not supported. Use 'max_completion_tokens' instead."),
        ("responses", "include", "Encrypted content is not supported with this model."),
        ("messages", "cache_control", "messages.0.content.0.cache_control: Extra inputs are not permitted"),
    ],
)
async def test_a_refused_extra_is_done_without_from_then_on(api, field, words):
    fake = Fake(lambda seen: refuses(words) if f"'{field}'" in str(seen.body) else says(api, "ok"))
    async with Agent(llm=llm(api, fake, stream=True, max_tokens=5)) as agent:
        assert [await agent.run("hi"), await agent.run("hi")] == ["ok", "ok"]
    assert len(fake.requests) == 3 and ": 5" in str(fake.bodies[-1])


async def test_a_cap_that_is_too_large_is_reported_as_that():
    fake = Fake(refuses("max_completion_tokens is too large"), refuses("Use max_completion_tokens instead"))
    assert "too large" in str(await failure("chat", fake, model="gpt-5", max_tokens=10**9))
    assert len(fake.requests) == 2
