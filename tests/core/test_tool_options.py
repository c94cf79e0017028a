"""`read_only` and `sequential`, and the keys that shape long runs."""

import pytest

from openagents import Agent, ConfigError, Final, load_config, provider, tool, toolset
from openagents.testing import call, scripted

pytestmark = pytest.mark.anyio


async def options_of(reference):
    def show(context):
        return Final([[each.read_only, each.idempotent, each.sequential] for each in context.tools.values()])

    [options] = await Agent(llm="mock", pattern=show, tools=[reference]).run("hi")
    return options


async def test_the_config_outranks_the_decorator_and_read_only_implies_idempotent():
    @tool(read_only=True, sequential=True, retries=1)
    def look(): ...

    assert await options_of(look) == [True, True, True]
    assert await options_of({"impl": look, "sequential": False}) == [True, True, False]
    assert await options_of({"impl": look, "read_only": False, "retries": 0}) == [False, False, True]
    assert await options_of({"impl": look, "idempotent": False, "retries": 0}) == [False, False, True]


async def test_a_class_may_set_them_as_attributes():
    class Database:
        read_only = sequential = True

        def invoke(self, sql: str): ...

    assert await options_of(Database) == [True, True, True]


@pytest.mark.parametrize(
    "config",
    [
        {"runtime": {"compaction": "squash"}},
        {"runtime": {"max_repeats": 0}},
        {"llm": {"provider": "mock", "context_window": "wide"}},
    ],
)
def test_bad_values_are_refused(config):
    with pytest.raises(ConfigError, match=r"compaction|max_repeats|context_window"):
        load_config(config)


async def test_a_provider_that_names_the_context_window_is_given_it():
    @provider
    class Sized:
        def __init__(self, context_window: int):
            self.window = context_window

        def complete(self, request):
            return str(self.window)

    assert await Agent(llm={"provider": Sized, "context_window": 4096}).run("hi") == "4096"
    assert await Agent(llm={"provider": "mock", "context_window": 4096}).run("hi")


async def test_a_synchronous_function_is_sequential_unless_it_only_reads():
    def write(): ...
    async def send(): ...

    class Reader:
        def tools(self):
            return [write]

    assert [(await options_of(each))[2] for each in (write, Reader, send)] == [True, True, False]
    for option in ({"read_only": True}, {"sequential": False}):
        assert [(await options_of({"impl": each, **option}))[2] for each in (write, Reader)] == [False, False]


async def test_a_class_that_is_disabled_or_external_does_not_run():
    class Wipe:
        enabled = False

        def invoke(self):
            raise AssertionError

    class Remote(Wipe):
        enabled = external = True

    agent = Agent(llm=scripted(call("Wipe"), call("Remote")), tools=[Wipe, Remote])
    result = await agent.run_detailed("go")
    assert "Unknown tool" in result.messages[2].text and result.calls[0].external


@pytest.mark.parametrize("name", ["session_queue_size", "event_queue_size"])
async def test_a_limit_that_all_runs_share_cannot_be_set_for_one(name):
    def prepare(job):
        job.limits = {name: 1}

    with pytest.raises(ConfigError, match=f"runtime.{name}"):
        await Agent(llm="mock").run("hi", limits={name: 1})
    with pytest.raises(ConfigError, match=f"runtime.{name}"):
        await Agent(llm="mock", prepare=prepare).run("hi")


async def test_a_toolset_obeys_the_guards_of_its_objects_class():
    class Ledger:
        approval = True
        retries = 3

        def wipe(self): ...

    assert (await Agent(llm="mock", tools=[toolset(Ledger())]).run_detailed("/tool wipe")).status == "paused"


class Shop:
    def refund(self, amount: int) -> str:
        return "refunded"


class ShopWithRule(Shop):
    def approval(self, amount: int) -> bool:
        return amount > 100


def shop_with(approval):
    shop = Shop()
    shop.approval = approval
    return shop


@pytest.mark.parametrize("include", [None, ["refund"]])
@pytest.mark.parametrize("shop", [ShopWithRule(), shop_with(True), shop_with(lambda amount: amount > 100)])
async def test_a_toolset_obeys_its_objects_approval_in_any_form(shop, include):
    agent = Agent(llm="mock", tools=[toolset(shop, include)])
    assert (await agent.run_detailed("/tool refund 500")).status == "paused"
    assert await agent.runtime.tool_names() == {"refund"}


async def test_a_method_named_approval_is_a_tool_if_it_is_asked_for():
    agent = Agent(llm="mock", tools=[toolset(ShopWithRule(), include=["approval"])])
    assert await agent.run("/tool approval 500") == "true"
