"""Instructions, tools, models, limits and metadata that depend on the caller."""

import gc
import json
import logging
import traceback

import pytest

from openagents import (
    Agent,
    ApprovalRequired,
    ConfigError,
    Final,
    LimitExceeded,
    PluginError,
    ProviderError,
    ReplayError,
    Runtime,
    SessionError,
    ToolSpec,
    tool,
    toolset,
)
from openagents.testing import call, scripted
from tests.providers.helpers import APIS, Fake, Server, llm, refuses, says

pytestmark = pytest.mark.anyio

KEY = "sk-of-one-tenant"
RULES = """
def prepare(job):
    job.deps = job.metadata["role"]

def greeting(context):
    return f"You serve {context.deps}."

def is_admin(context):
    return context.deps == "admin"
"""


async def signature():
    return "signed"


sign = {"id": "sign", "impl": signature, "approval": True}


def results(request):
    return " | ".join(message.text for message in request.messages if message.role == "tool")


def offer(request):
    return f"{request.messages[0].text} {[each.name for each in request.tools]}"


@pytest.mark.parametrize(
    "switch", ["shaping_rules:is_admin", "shaping_rules.is_admin", {"impl": "shaping_rules:is_admin"}]
)
async def test_a_json_config_shapes_each_run(tmp_path, switch):
    (tmp_path / "shaping_rules.py").write_text(RULES)
    config = {"prepare": "shaping_rules:prepare", "instructions": {"impl": "shaping_rules:greeting"}, "llm": "inherit"}
    (tmp_path / "agent.json").write_text(json.dumps(config | {"tools": [{"type": "calc", "enabled": switch}]}))
    runtime = Runtime.from_config(tmp_path / "agent.json")
    for role, tools in [("admin", ["calc"]), ("guest", [])]:
        assert await runtime.run("hi", llm=scripted(offer), metadata={"role": role}) == f"You serve {role}. {tools}"


async def test_prepare_outranks_the_arguments_which_outrank_what_is_stored():
    def prepare(job):
        if job.metadata.get("plan"):
            job.deps, job.llm, job.limits = "prepared", scripted(call("calc", expression="1")), {"max_steps": 3}

    seen = []
    agent = Agent(instructions=lambda context: seen.append(context.deps), tools=["calc"], prepare=prepare)
    busy = scripted(*[call("calc", expression="1")] * 2)
    with pytest.raises(LimitExceeded, match=r"max_steps \(1\)"):
        await agent.run("go", session_id="s", llm=busy, limits={"max_steps": 1})
    for steps, options in [
        (1, {}),
        (2, {"limits": {"max_steps": 2}, "deps": "given"}),
        (3, {"limits": {"max_steps": 9}, "deps": "given", "metadata": {"plan": "free"}}),
    ]:
        with pytest.raises(LimitExceeded, match=rf"max_steps \({steps}\)"):
            await agent.resume("s", llm=busy, **options)
    assert seen == [None, None, "given", "prepared"]


async def test_a_run_that_began_with_an_llm_needs_one_to_continue_but_not_to_return_its_output():
    agent = Agent(llm=scripted(), tools=[sign])
    [pending] = (await agent.run_detailed("go", session_id="s", llm=scripted(call("sign")), deps=1)).calls
    with pytest.raises(ConfigError, match="Give it again"):
        await agent.resume("s", {pending.id: True})
    with pytest.raises(SessionError, match="Pass deps="):
        await agent.resume("s", {pending.id: True}, llm=scripted(results))
    assert (await agent.runtime.session("s")).calls == [pending]
    answer = await agent.resume("s", {pending.id: True}, llm=scripted(results), deps=1)
    assert answer == await agent.resume("s") == "signed"


async def test_what_cannot_work_is_refused_and_the_session_is_as_it_was():
    def prepare(job):
        if job.deps == "raise":
            raise KeyError("tenant")
        return {"deps": 1} if job.deps == "return" else None

    agent = Agent(llm={"provider": scripted(OSError("down")), "model": "m"}, tools=[sign], prepare=prepare)
    with pytest.raises(ProviderError):
        await agent.run("go", session_id="s")
    records = await agent.runtime.records("s")
    spec = ToolSpec("sign", "", {})
    for options, words in [
        ({"deps": "raise"}, "prepare.*KeyError.*again"),
        ({"deps": "return"}, "Set job.deps"),
        ({"llm": "opnai:m"}, 'llm.provider.*"openai"'),
        ({"llm": {"provider": "openai", "model": "m", "api_kye": KEY}}, 'llm.*"api_key"'),
        ({"llm": {"provider": "openai", "model": "m", "api_key": [KEY]}}, "llm.api_key"),
        ({"llm": {"provider": "openai", "model": "m", "api_key": KEY.encode() + b"\xff"}}, "llm.api_key"),
        ({"limits": {"max_step": 1}}, 'limits.*"max_steps"'),
        ({"limits": {"max_steps": 0}}, "limits.*max_steps"),
        ({"limits": {"max_cost": 1}}, "prices"),
        ({"metadata": {"tenant": 7}}, "strings"),
        ({"metadata": {"tenant": "x" * 2000}}, "1024"),
        ({"tools": [spec]}, 'already has a tool named "sign"'),
        ({"tools": [sign]}, "ToolSpec"),
    ]:
        for text in ("new", None)[: 1 if "tools" in options else 2]:
            with pytest.raises((ConfigError, PluginError), match=words) as caught:
                await agent.run_detailed(text, session_id="s", **options)
            assert KEY not in "".join(traceback.format_exception(caught.value))
            assert await agent.runtime.records("s") == records


def test_a_shaping_key_that_cannot_work_is_refused_at_load():
    for fields, words in [
        ({"prepare": lambda: None}, "prepare: give a function of one argument"),
        ({"instructions": {"impl": "no_such_module:f"}}, "instructions: .*no_such_module"),
        ({"tools": [{"type": "calc", "enabled": lambda: True}]}, r"tools\[0\].enabled: give a function"),
        ({"tools": [tool(lambda: 1, name="wipe", enabled="rules:is_admin")]}, 'enabled of "wipe" must be'),
        ({"llm": {"provider": "inherit", "temperature": 0}}, "llm.temperature: .*Remove"),
    ]:
        with pytest.raises(ConfigError, match=words):
            Agent(**fields)


async def test_a_runs_llm_reaches_only_the_agents_that_inherit():
    heir, own = Agent(id="heir", llm="inherit"), Agent(id="own", llm=scripted("own", "own"))
    lines = call("heir", task="go"), "inherited", call("own", task="go"), results
    agent = Agent(llm=scripted(*lines), tools=[heir, own])
    assert await agent.run("go", llm=scripted(*lines)) == await agent.run("go") == "inherited | own"
    with pytest.raises(ConfigError, match="Give the run an llm"):
        await heir.run("go")


async def test_a_runs_llm_replaces_the_fallbacks_too():
    with pytest.raises(ProviderError):
        await Agent(llm={"provider": "mock", "fallbacks": ["mock"]}).run("go", llm=scripted())


@pytest.mark.parametrize("api", APIS)
async def test_an_ask_may_have_its_own_model_and_settings(api):
    usual, other = Fake(says(api, "usual")), Fake(says(api, "other"))

    async def pattern(context):
        await context.ask("Judge.", llm=llm(api, other, model="judge", api_key=KEY), temperature=0, max_tokens=77)
        return Final((await context.ask()).text)

    async with Agent(llm=llm(api, usual, temperature=1, api_key="ours"), pattern=pattern).stream("go") as stream:
        models = [event.data["model"] async for event in stream if event.name == "model.completed"]
    [asked], [plain] = other.bodies, usual.bodies
    assert (asked["model"], asked["temperature"], plain["temperature"]) == ("judge", 0, 1)
    assert 77 in asked.values() and 77 not in plain.values()
    assert KEY in str([*other.requests[0].headers.values()]) and KEY not in str([*usual.requests[0].headers.values()])
    assert models == [json.loads(x.data)["model"] for x in stream.result.records if x.kind == "ask"] == ["judge", "m"]


@pytest.mark.parametrize("provider", ["builtin", "own"])
async def test_a_key_shows_nowhere(provider, caplog):
    class Careless:
        def __init__(self, api_key: str):
            self.key = api_key

        async def complete(self, request):
            try:
                raise OSError(f"401 for {self.key}")
            except OSError as error:
                raise RuntimeError("The request failed.") from error

    caplog.set_level(logging.DEBUG)
    model = llm("chat", Fake(refuses(f"Wrong key: {KEY}", 401))) if provider == "builtin" else {"provider": Careless}
    model |= {"api_key": KEY}
    jobs, events = [], []
    agent = Agent(llm=model, prepare=jobs.append)
    with pytest.raises(ProviderError) as caught:
        async with agent.stream("go", session_id="s", llm=model | {"fallbacks": [model]}) as stream:
            async for event in stream:
                events.append(event)
    config = agent.runtime.config
    shown = [events, jobs, caplog.text, await agent.runtime.records("s"), traceback.format_exception(caught.value)]
    assert KEY not in str([shown, agent, agent._repr_html_(), config, config.model_dump()])


@pytest.mark.real
@pytest.mark.alone
async def test_tenants_with_a_key_each_share_a_connection_and_leave_nothing():
    tenants = 1000
    keys = set()
    server = Server(lambda seen: keys.add(server.requests.pop().headers["authorization"]) or says("chat", "ok"))

    async def objects_after(numbers):
        for number in numbers:
            await agent.run("hi", llm=llm("chat", server, api_key=f"key-{number}"), metadata={"tenant": str(number)})
        gc.collect()
        return len(gc.get_objects())

    gc.unfreeze()  # or what takes the place of an older object would count as growth
    try:
        agent = Agent(llm="inherit")
        before = await objects_after(range(10))
        # A leak is at least one object for each tenant. Other tests' threads add a few of their own.
        assert await objects_after(range(10, tenants)) - before < tenants * 0.8
        assert (len(keys), server.opened) == (tenants, 1)
    finally:
        server.stop()


async def test_metadata_is_merged_into_the_sessions():
    seen = []
    agent = Agent(llm="mock", tools=[sign], instructions=lambda context: seen.append({**context.metadata}))
    await agent.run("hi", session_id="s", metadata={"tenant": "acme"})
    async with agent.stream("/tool sign", session_id="s", metadata={"plan": "paid"}) as stream:
        on_events = [event.metadata async for event in stream]
    merged = {"tenant": "acme", "plan": "paid"}
    assert all(each == merged for each in [*on_events, seen[-1], (await agent.runtime.session("s")).metadata])
    await agent.resume("s", {stream.result.calls[0].id: True}, metadata={"desk": "2"})
    assert (await agent.runtime.session("s")).metadata == merged | {"desk": "2"}
    await agent.run("hi", session_id="other")
    assert seen[-1] == {}


@pytest.mark.parametrize("decision", [True, {"result": "x"}, {"approved": True, "params": {}}, None])
async def test_a_disabled_tools_finished_calls_are_served_and_its_pending_ones_wait(decision):
    ran = []

    @tool(enabled=lambda context: context.deps["admin"], approval=lambda hard: hard)
    async def wipe(hard: bool = True):
        ran.append(hard)
        return "wiped"

    agent = Agent(llm=scripted(call("wipe", hard=False), call("wipe"), results), tools=[wipe])
    [pending] = (await agent.run_detailed("go", session_id="s", deps={"admin": True})).calls
    with pytest.raises(ReplayError if decision else ApprovalRequired):
        await agent.resume("s", decision and {pending.id: decision}, deps={})
    answer = await agent.resume("s", {pending.id: False}, deps={})
    assert answer.startswith("wiped | The user denied") and ran == [False]


async def test_enabled_in_a_config_outranks_the_decorator_but_true_lifts_no_rule():
    class Shop:
        @tool(enabled=lambda context: False)
        def close(self): ...

        def browse(self): ...

    off, ruled = (
        tool(lambda: 1, name="off", enabled=False),
        tool(lambda: 1, name="ruled", enabled=lambda context: False),
    )
    tools = [{"impl": each, "enabled": True} for each in (off, ruled)] + [{"id": "plain", "impl": off}]
    tools.append({"impl": toolset(Shop()), "enabled": lambda context: context.deps})
    agent = Agent(llm=scripted(offer, offer), tools=tools)
    assert [await agent.run("go", deps=deps) for deps in (True, False)] == ["go ['off', 'browse']", "go ['off']"]
