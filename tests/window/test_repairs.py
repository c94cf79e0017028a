"""A request that a server refuses for something it holds is repaired."""

import json
from contextlib import nullcontext
from itertools import pairwise

import pytest
from pydantic import BaseModel

from openagents import Agent, ProviderError, tool
from openagents.toolkit import estimate_tokens
from tests.core.test_around_model import around, only_sends
from tests.providers.helpers import Fake, refuses
from tests.window.vendor import CORRUPT, SOUND, Search, Vendor, chat, has_all, read, trims

pytestmark = pytest.mark.anyio
either_words = pytest.mark.parametrize("words", ["anthropic", "no hint"])


class Number(BaseModel):
    value: int


@either_words
@pytest.mark.parametrize("api", ["chat", "messages"])
async def test_a_refused_image_from_a_tool_becomes_a_note(serve, api, words):
    vendor = Vendor(api, words, rules=("image",), orders=["sound", "corrupt"])
    async with vendor.agent(serve) as agent:
        assert await agent.run("look", session_id="s") == "ok"
        await agent.run("next", session_id="s")
    assert "cannot be shown" in vendor.last and SOUND.data in vendor.last


@pytest.mark.parametrize(
    ("status", "words"),
    [(500, "image input is not supported - hint: provide the mmproj"), (404, "No endpoints support image input")],
)
async def test_a_text_only_model_may_refuse_under_any_status(status, words):
    vendor = Vendor(orders=["sound"])

    def server(seen):
        return refuses(words, status) if SOUND.data in str(seen.body) else vendor(seen)

    async with vendor.agent(lambda _: Fake(server)) as agent:
        assert await agent.run("look") == "ok"
    assert "cannot be shown" in vendor.last


async def test_of_too_many_images_the_oldest_go():
    vendor = Vendor(rules=("images",), orders=["sound"] * 5)
    async with vendor.agent() as agent:
        await agent.run("look")
    assert all(SOUND.data in str(body["messages"][-1]) for body in vendor.accepted[1:])


@either_words
async def test_a_refused_attachment_in_the_input_fails_only_its_run(words):
    vendor = Vendor(words=words, rules=("image",))
    async with vendor.agent() as agent:
        await chat(agent, 3)
        with pytest.raises(ProviderError):
            await agent.run("what is this?", attachments=[CORRUPT], session_id="s")
        await agent.run("next", session_id="s")
    assert has_all(vendor, 3) and "what is this?" in vendor.last and "cannot be shown" in vendor.last


@pytest.mark.parametrize(
    "settings",
    [
        {"pattern": "plan_execute"},
        {"pattern": "reflexion"},
        {"memory": {"type": "summary", "config": {"max_tokens": 500}}},
        {"memory": {"type": "window_buffer", "config": {"window_size": 1}}},
        {"llm": {"context_window": 700}},
        {"llm": {"context_window": 700}, "runtime": {"compaction": "summarize"}},
    ],
    ids=str,
)
async def test_bound_thinking_is_dropped_when_what_precedes_it_changes(settings):
    vendor = Vendor("messages", "anthropic", rules=("thinking",))
    async with vendor.agent(**settings) as agent:
        for _ in range(4):
            vendor.orders = [800]
            assert await agent.run("go", session_id="s") == "ok"
    assert "thinking" in vendor.refused


@either_words
async def test_bound_thinking_survives_typed_retries_and_edited_instructions(serve, tmp_path, words):
    vendor = Vendor("messages", words, rules=("thinking",), orders=[80])
    config = {
        "llm": vendor.llm(serve),
        "tools": [read],
        "session": {"type": "sqlite", "config": {"path": str(tmp_path / "s.db")}},
    }
    async with Agent(instructions="One.", **config) as agent:
        assert await agent.run("go", session_id="s", output_type=Number) == Number(value=7)
    async with Agent(instructions="Two.", **config) as agent:
        await chat(agent, 1)
        refusals = len(vendor.refused)
        await agent.run("and again", session_id="s")
    assert refusals >= 2 and len(vendor.refused) == refusals + (words == "no hint")
    assert vendor.last.count('"signature"') >= 1  # what was thought since is sent back


@pytest.mark.parametrize("words", ["openai", "lm studio", "no limit", "no hint"])
@pytest.mark.parametrize("compaction", ["clear", "summarize"])
async def test_three_large_results_get_an_answer(words, compaction):
    vendor = Vendor(words=words, window=32_000, orders=[45_000] * 3)
    async with vendor.agent(runtime={"compaction": compaction}, instructions="Be brief.") as agent:
        assert await agent.run("the task") == "ok"
    assert "the task" in vendor.last and "Be brief." in vendor.last
    assert vendor.accepted[-1]["messages"][-1]["content"] == read(45_000)


@pytest.mark.parametrize("words", ["openai", "no limit", "no hint"])
@pytest.mark.parametrize(
    "memory", ["buffer", *(pytest.param(name, marks=pytest.mark.real) for name in ("window_buffer", "summary"))]
)
async def test_a_huge_message_fails_its_run_and_costs_later_turns_nothing(memory, words):
    vendor = Vendor(words=words, window=32_000)
    async with vendor.agent(memory=memory) as agent:
        await chat(agent, 15)
        with pytest.raises(ProviderError):
            await agent.run("y" * 2_000_000, session_id="s")
        refusals = len(vendor.refused)
        await agent.run("next", session_id="s")
        assert len((await agent.runtime.transcript("s"))[15].input) == 2_000_000
    assert (len(vendor.accepted), len(vendor.refused)) == (16, refusals) and refusals <= 4
    assert has_all(vendor, 15) and len(vendor.last) < 5000


async def test_a_huge_answer_does_not_take_the_turns_before_it_along():
    vendor = Vendor(window=8000, orders=[80])
    async with vendor.agent() as agent:
        await chat(agent, 5)
        vendor.orders = [("say", "y" * 200_000)]
        await chat(agent, 2)
    assert has_all(vendor, 5) and read(80) in vendor.last


@either_words
async def test_plan_execute_runs_where_roles_must_alternate(serve, words):
    vendor = Vendor(words=words, rules=("roles",), orders=[80])
    async with vendor.agent(serve, pattern="plan_execute") as agent:
        await chat(agent, 2)
    assert len(vendor.refused) <= (4 if words == "anthropic" else 14) and has_all(vendor, 2)


@either_words
@pytest.mark.parametrize("api", ["chat", "messages"])
async def test_schema_keys_are_mapped_and_mapped_back(serve, api, words):
    vendor = Vendor(api, words, rules=("keys",), orders=["search", "search"])
    async with vendor.agent(serve, tools=[Search()]) as agent:
        result = await agent.run_detailed("go")
    assert result.messages[1].tool_calls[0].params == {"page[size]": 3}
    assert vendor.last.count("found 3") == 2 and len(vendor.refused) <= (1 if words == "anthropic" else 7)


@pytest.mark.parametrize("source", ["user", "tool"])
async def test_text_that_a_server_will_not_take_fails_one_run(source):
    @tool
    def fetch() -> str:
        """Fetch a page."""
        return "POISON"

    vendor = Vendor(rules=("poison",))
    async with vendor.agent(tools=[fetch]) as agent:
        await chat(agent, 3)
        vendor.orders = [("fetch", {})] * (source == "tool")
        with pytest.raises(ProviderError):
            await agent.run("POISON" if source == "user" else "go", session_id="s")
        await agent.run("next", session_id="s")
    assert has_all(vendor, 3)


@pytest.mark.parametrize(("words", "count"), [("Bad request.", 1), ("Bad request.", 99), ("Bad temperature.", 99)])
async def test_an_unrelated_refusal_costs_few_requests_and_no_history(words, count):
    vendor, events = Vendor(orders=["sound"]), []
    async with vendor.agent() as agent:
        agent.runtime.events.subscribe("model.trimmed", events.append)
        await chat(agent, 10, size=1000)
        vendor.failures = [refuses(words)] * count
        with pytest.raises(ProviderError) if count > 1 else nullcontext():
            await agent.run("now", session_id="s")
        vendor.failures = []
        await agent.run("next", session_id="s")
        assert await trims(agent) == []
    assert has_all(vendor, 10) and SOUND.data in vendor.last and not events
    assert len(vendor.refused) <= (1 if "temperature" in words else 8)


STATED = {
    "This model's maximum context length is 4097 tokens. However, your messages resulted in 9000 tokens.": 4097,
    "prompt is too long: 208310 tokens > 5000 maximum": 5000,
    "input length and `max_tokens` exceed context limit: 199000 + 8192 > 5000, decrease input length": 5000,
    "The input token count (1200293) exceeds the maximum number of tokens allowed (4,096).": 4096,
    "Prompt contains 40000 tokens and 0 draft tokens, too large for model with 4096 maximum context length": 4096,
    "This model's maximum prompt length is 4096 but the request contains 136973 tokens.": 4096,
    "request (9000 tokens) exceeds the available context size (4096 tokens), try increasing it": 4096,
    "Input validation error: `inputs` tokens + `max_new_tokens` must be <= 4096. Given: 5000 `inputs` tokens": 4096,
    "too many tokens: total number of tokens in the prompt cannot exceed 4081 - received 9000": 4081,
    "The input (9000 tokens) is longer than the model's context length (4096 tokens).": 4096,
    "prompt token count of 70000 exceeds the limit of 4000": 4000,
    "Invalid request: Your request exceeded model token limit: 4096": 4096,
    "Please reduce the length of the messages or completion. Current length is 9000 while limit is 4096 tokens": 4096,
    "Input is too long for the context window of 4k tokens": 4000,
    "The conversation exceeds the 4,096-token limit": 4096,
    "The maximum context length of model m-2507-7b is 4096 tokens": 4096,
    "Context length exceeded by 1300 tokens": None,
    "Context length exceeded (error code 1210, request id 4567)": None,
    "Too many tokens for the limit of deployment d3100e5f-4911": None,
    "Maximum context length exceeded: you sent 3000 tokens": None,
    "Request too large: the limit is 4096 bytes, whatever the tokens": None,
    "Your input exceeds the context window of this model.": None,
}


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize(("words", "tokens"), STATED.items())
async def test_only_a_window_that_is_stated_twice_is_remembered(words, tokens):
    vendor = Vendor()
    history = [{"role": role, "content": "x" * 4000} for role in ["user", "assistant"] * 4]
    async with vendor.agent() as agent:
        for _ in range(2):
            vendor.failures = [refuses(words)]
            await agent.run("one", history=history, session_id="s")
        assert [window for trim in await trims(agent) for window in trim["windows"].values()] == [tokens] * bool(tokens)


ORGANIZATION = (
    "This request would exceed the rate limit for your organization (d600e5f1-0912-49d3-a086-a2f26380d5e7) of {} "
    "tokens per minute."
)


@pytest.mark.parametrize("status", [413, 429])
@pytest.mark.parametrize(
    "words",
    [
        "Request too large for model `m` in organization `org_01` on tokens per minute (TPM): Limit 2000, Requested "
        "{tokens}, please reduce your message size and try again.",
        "This request would exceed your organization's rate limit of 2,000 input tokens per minute.",
        ORGANIZATION.format("2,000 input"),
    ],
    ids=["groq", "anthropic", "anthropic with an id"],
)
@pytest.mark.parametrize("window", [None, 200_000])
async def test_a_request_that_is_over_a_rate_limit_by_itself_is_compacted(status, words, window):
    vendor = Vendor(window=2000)

    def server(seen):
        refusal = refuses(words.format(tokens=2500), status, code="rate_limit_exceeded")
        return refusal if getattr(answer := vendor(seen), "status", 200) == 400 else answer

    async with vendor.agent(lambda _: Fake(server), {"context_window": window}) as agent:
        await chat(agent, 9, size=1500)
    assert len(vendor.refused) == 2 and "message 8." in vendor.last


@pytest.mark.parametrize(
    "words",
    [
        "Rate limit reached on tokens per minute (TPM): Limit 2000, Used 1900, Requested 900.",
        ORGANIZATION.format("400,000 input"),
        ORGANIZATION.format("600 output"),
    ],
    ids=["used", "id", "output"],
)
async def test_a_rate_limit_that_a_wait_would_mend_cuts_nothing(words):
    vendor = Vendor()
    async with vendor.agent() as agent:
        await agent.run("message 0." + "x" * 1000, session_id="s")
        vendor.failures = [refuses(words, 429)]
        with pytest.raises(ProviderError) as caught:
            await agent.run("y" * 1500, session_id="s")
        await agent.run("next", session_id="s")
    assert caught.value.retryable and not caught.value.context_overflow and has_all(vendor, 1)


@pytest.mark.parametrize(
    ("refused", "status", "words"),
    [
        ('"role": "system"', 500, "System role not supported"),
        ('"role": "tool"', 500, "Conversation roles must alternate user/assistant/user/assistant/..."),
        ('"additionalProperties"', 400, "Unknown name at 'tools[0].function_declarations[0].parameters'"),
        ('"role": "system"', 400, "Bad request."),
    ],
)
async def test_a_role_or_keyword_that_a_server_lacks(refused, status, words):
    vendor = Vendor(orders=[80])
    fake = Fake(lambda seen: refuses(words, status) if refused in json.dumps(seen.body) else vendor(seen))
    async with vendor.agent(lambda _: fake, instructions="Be brief.") as agent:
        if words == "Bad request.":  # so drastic a guess waits until the refusal has outlasted a turn
            with pytest.raises(ProviderError):
                await agent.run("first", session_id="s")
        assert await agent.run("go", session_id="s") == "ok"
    assert len(fake.requests) > len(vendor.accepted) and "Be brief." in vendor.last and read(80) in vendor.last


@pytest.mark.parametrize("rule", ["roles", "keys"])
async def test_a_provider_fixes_the_form_without_the_window(rule):
    vendor = Vendor(rules=(rule,), orders=["search"])
    history = [{"role": "user", "content": "first"}]
    async with vendor.agent(tools=[Search()], hooks=[around(only_sends, "window")]) as agent:
        assert await agent.run("go", history=history) == "ok"
    assert rule in vendor.refused and "found 3" in vendor.last


@pytest.mark.parametrize("words", ["Roles must alternate.", "Bad request."])
async def test_a_provider_of_the_users_that_raises_a_plain_400_gets_the_form_fixed(words):
    def strict(request):
        if any(first.role == second.role for first, second in pairwise(request.messages)):
            raise ProviderError(words, status=400)
        assert request.options == {}
        return request.messages[-1].text

    assert await Agent(llm=strict).run("go", history=[{"role": "user", "content": "first"}]) == "first\n\ngo"


@pytest.mark.parametrize(
    ("words", "fields", "is_learned"),
    [("Full.", {}, False), ("Full.", {"token_limit": 2000}, True), ("The maximum is 2000 tokens.", {}, True)],
)
async def test_a_provider_of_the_users_may_state_its_window(words, fields, is_learned):
    def small(request):
        if estimate_tokens(request.messages) > 2000:
            raise ProviderError(words, context_overflow=True, **fields)
        return "ok"

    agent = Agent(llm=small)
    await chat(agent, 9, size=1500)
    assert bool(await trims(agent)) == is_learned


async def test_one_sessions_fix_of_form_changes_no_other_sessions_requests():
    vendor = Vendor(failures=[refuses("System role not supported")])
    async with vendor.agent(instructions="Be brief.") as agent:
        for session_id in ("troubled", "well"):
            await agent.run("go", session_id=session_id)
    assert [body["messages"][0]["role"] for body in vendor.accepted] == ["user", "system"]
