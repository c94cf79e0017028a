"""What a run spent is counted once, however the run goes."""

from contextlib import suppress

import pytest

from openagents import (
    Agent,
    Final,
    LimitExceeded,
    OpenAgentsError,
    OutputError,
    ProviderError,
    Reply,
    ToolCall,
    Usage,
    tool,
)
from openagents.testing import call, scripted


def paid(text="", *calls, **fields):
    return Reply(text, [*calls], usage=Usage(90, 10), **fields)


def test_usage_adds_up_and_leaves_its_terms_alone():
    one, two = Usage(1, 2, cost=0.5), Usage(10, 20, tool_calls=1)
    assert one + two == sum([one, two]) == Usage(11, 22, tool_calls=1, cost=0.5)
    assert (one, two) == (Usage(1, 2, cost=0.5), Usage(10, 20, tool_calls=1))
    assert sum([one]) is not one


@pytest.mark.anyio
@pytest.mark.parametrize(("work", "tokens"), [("caught", 300), ("retried", 200), ("sub-agents", 2000)])
async def test_usage_is_the_same_after_a_resume(work, tokens):
    @tool(approval=True)
    async def sign():
        return "signed"

    helper = Agent(id="helper", llm=scripted(*[paid("ok")] * 20), runtime={"max_total_tokens": 150})

    async def pattern(context):
        if work == "sub-agents":
            for _ in range(20):
                await context.run_agent(helper, "help")
        else:
            with suppress(OutputError):
                await context.ask("How many?", output_type=int)
        yield ToolCall("sign")
        yield Final("done")

    lines = [paid("many")] * 3 if work == "caught" else [paid("many"), paid("7")]
    agent = Agent(llm=scripted(*lines), tools=[sign], pattern=pattern)
    paused = await agent.run_detailed("go", session_id="s")
    done = await agent.run_detailed(session_id="s", decisions={paused.calls[0].id: True})
    assert paused.usage.total_tokens == done.usage.total_tokens == tokens
    assert paused.usage.model_calls == done.usage.model_calls == tokens // 100


@pytest.mark.anyio
@pytest.mark.parametrize("cause", ["provider", "cut", "limit", "pattern", "action", "hook", "state", "approval"])
async def test_an_error_that_ends_a_run_says_what_was_spent(cause):
    @tool(approval=cause == "approval")
    async def work(context):
        context.state["kept"] = object() if cause == "state" else 1

    class Hook:
        async def on_output(self, output):
            raise ValueError("no")

    async def pattern(context):
        yield (await context.ask()).tool_calls
        if cause == "pattern":
            raise KeyError("no")
        yield 7 if cause == "action" else Final((await context.ask()).text)

    last = {"provider": ProviderError("down"), "cut": Reply("Do", finish_reason="length")}.get(cause, "Done.")
    limits = {"max_total_tokens": 50} if cause == "limit" else {}
    agent = Agent(
        llm=scripted(paid("", call("work")), last), tools=[work], pattern=pattern, hooks=[Hook()], runtime=limits
    )
    with pytest.raises(OpenAgentsError) as caught:
        await agent.run("go")
    assert caught.value.usage.total_tokens == 100


@pytest.mark.anyio
async def test_equal_sub_agents_that_resume_are_each_charged_only_their_own():
    @tool(approval=True)
    async def sign():
        return "signed"

    async def signer(request):
        return paid("ok") if request.messages[-1].role == "tool" else paid("", call("sign"))

    helper = Agent(id="helper", llm=signer, tools=[sign], runtime={"max_total_tokens": 250})
    agent = Agent(llm=scripted([call("helper", task="sign")] * 20, "done"), tools=[helper])
    paused = await agent.run_detailed("go", session_id="s")
    done = await agent.run_detailed(session_id="s", decisions={each.id: True for each in paused.calls})
    assert [message.text[:2] for message in done.messages if message.role == "tool"] == ["ok"] * 20
    assert done.usage.total_tokens == 4000


@pytest.mark.anyio
@pytest.mark.parametrize("budget", [{"max_total_tokens": 100}, {"max_cost": 100}])
async def test_a_reply_with_no_usage_is_estimated_only_under_a_budget(budget):
    async def silent(request):
        return "word " * 100

    def agent(provider, **fields):
        return Agent(llm={"provider": provider, "prices": {"input": 1e6, "output": 1e6}}, **fields)

    async def delegate(context):
        return Final(await context.run_agent(agent(silent), "hi"))

    for bounded in (agent(silent, runtime=budget), agent("mock", pattern=delegate, runtime=budget)):
        with pytest.raises(LimitExceeded, match=next(iter(budget))):
            await bounded.run("hi")
    for free in (agent(silent), agent("mock", runtime=budget), agent(scripted("word " * 100), runtime=budget)):
        assert (await free.run_detailed("word " * 100)).usage == Usage(model_calls=1)


@pytest.mark.anyio
@pytest.mark.parametrize("usage", [{"input_tokens": 5}, None, Usage(-5), Usage(5, cost=float("nan"))])
async def test_usage_that_cannot_be_counted_is_the_providers_fault(usage):
    with pytest.raises(ProviderError, match=r'provider "scripted" must give usage=Usage\('):
        await Agent(llm=scripted(Reply("ok", usage=usage))).run("hi")
