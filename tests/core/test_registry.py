import subprocess
import sys

import pytest

import openagents
from openagents import Agent, ConfigError, Final, Tool, memory, pattern, registry, tool
from openagents.testing import call, scripted

pytestmark = pytest.mark.anyio
KINDS = ["tool", "memory", "pattern", "provider", "hook", "subscriber", "session_store", "runner"]


def define(module, source):
    namespace = {"__name__": module, "tool": tool}
    exec(source, namespace)
    return namespace["ping"]


@pytest.mark.parametrize("kind", KINDS)
def test_decorators_hand_the_object_back(kind):
    decorator = getattr(openagents, kind)

    def plain(context): ...

    class Named:
        """Does things."""

        def __init__(self, size: int = 3): ...

    assert decorator(plain) is plain and decorator(name="named")(Named) is Named
    entry = registry.get(kind, "named")
    assert (entry.description, entry.config_schema["properties"]["size"]["default"]) == ("Does things.", 3)
    assert {"plain", "named"} <= {entry.name for entry in registry.list(kind)}


def test_a_module_replaces_its_own_entry_but_not_another_modules():
    define("one", "@tool\ndef ping(): ...")
    again = define("one", "@tool\ndef ping(): ...")
    assert registry.get("tool", "ping").target is again
    with pytest.raises(ConfigError, match="both one and two"):
        define("two", "@tool\ndef ping(): ...")
    winner = define("two", "@tool(replace=True)\ndef ping(): ...")
    assert registry.get("tool", "ping").target is winner


async def test_a_replaced_function_keeps_its_approval():
    old = define("one", "@tool(approval=True)\ndef ping(): ...")
    define("one", "@tool\ndef ping(): ...")
    assert (await Agent(llm=scripted(call("ping")), tools=[old]).run_detailed("go")).status == "paused"


async def test_a_decorated_subclass_keeps_its_parents_approval():
    @tool(name="base", approval=True)
    class Base:
        def invoke(self, params): ...

    @tool(name="derived")
    class Derived(Base): ...

    assert (await Agent(llm="mock", tools=["derived"]).run_detailed("/tool derived")).status == "paused"


def test_signatures_that_cannot_work_fail_at_load():
    def deploy(env: str): ...

    with pytest.raises(ConfigError, match='predicate takes "environment"'):
        Agent(tools=[{"impl": deploy, "approval": lambda environment: environment == "prod"}])
    with pytest.raises(ConfigError, match="one argument, the context"):
        Agent(memory=lambda: None)


async def test_a_users_entry_wins_over_a_builtin():
    @pattern
    def react(context):
        return Final("mine")

    assert await Agent().run("go") == "mine"


def test_capabilities_are_inferred_and_declared_ones_checked():
    @memory
    class Both:
        def inject(self, context): ...
        def writeback(self, context): ...

    class Boasts:
        capabilities = ("memory.inject", "memory.writeback")

        def inject(self, context): ...

    class BoastsLater:
        def __init__(self, config):
            self.capabilities = {"pattern.react", "pattern.fly"}

        def react(self, context): ...

    assert registry.get("memory", "Both").capabilities == {"memory.inject", "memory.writeback"}
    with pytest.raises(ConfigError, match=r"memory\.writeback"):
        Agent(memory=Boasts)
    with pytest.raises(ConfigError, match=r"pattern\.fly"):
        Agent(pattern=BoastsLater)
    with pytest.raises(ConfigError, match=r"define react\(\)"):
        Agent(pattern=Both)


async def test_class_tools_take_config_and_are_closed():
    closed = []

    class Typed:
        def __init__(self, unit: str):
            self.unit = unit

        def invoke(self, amount: int):
            return f"{amount}{self.unit}"

        async def aclose(self):
            closed.append(self.unit)

    class Raw:
        def __init__(self, config):
            self.config = config

        async def invoke(self, params, context):
            return {**self.config, **params}

    llm = scripted([call("a", amount="3"), call("b", y=2)], "done")
    tools = [{"id": "a", "impl": Typed, "config": {"unit": "kg"}}, {"id": "b", "impl": Raw, "config": {"x": 1}}]
    async with Agent(llm=llm, tools=tools) as agent:
        await agent.run("go")
    assert [message.text for message in llm.requests[1].messages[-2:]] == ["3kg", '{"x": 1, "y": 2}']
    assert closed == ["kg"]


async def test_one_entry_offers_many_tools():
    class Many:
        async def tools(self):
            async def invoke(params, context):
                return params["n"]

            return [Tool(name, "", {"type": "object"}, invoke) for name in "ab"]

    llm = scripted(call("b", n=5), "done")
    await Agent(llm=llm, tools=[Many]).run("go")
    assert [spec.name for spec in llm.requests[0].tools] == ["a", "b"] and llm.requests[1].messages[-1].text == "5"


def test_a_misspelt_option_is_refused():
    with pytest.raises(ConfigError, match='Did you mean "approval"'):
        tool(aproval=True)


@pytest.mark.real
def test_installed_packages_add_entries_but_replace_none(tmp_path):
    defined = [f"@tool(replace=True)\ndef {name}(): 'From acme.'" for name in ("new", "execute_command", "mine")]
    (tmp_path / "acme.py").write_text("\n".join(["from openagents import tool", *defined]))
    info = tmp_path / "acme-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: acme\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[openagents.plugins]\nbroken = nowhere\nacme = acme\n")
    code = """
from openagents import registry, tool
@tool
def mine(): ...
print(*[registry.get("tool", name).module for name in ("new", "execute_command", "mine")])
"""
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout.split() == ["acme", "openagents.builtins.tools.command", "__main__"]
    assert "nowhere did not load" in done.stderr and 'does not replace the tool "execute_command"' in done.stderr


def test_importing_prints_opens_and_loads_nothing(tmp_path):
    code = """
import sys, threading
def audit(event, args):
    wrote = event == "open" and any(flag in str(args[1]) for flag in "wax+") and ".pyc" not in str(args[0])
    assert not wrote and not event.startswith(("socket.", "sqlite3.", "subprocess.")), (event, args)
sys.addaudithook(audit)
import openagents
heavy = ("openagents.builtins", "openagents.testing", "openagents.cli", "httpx", "rich", "hypothesis", "mcp", "numpy")
assert not [name for name in sys.modules if name.startswith(heavy)]
assert threading.active_count() == 1
"""
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr, list(tmp_path.iterdir())) == (0, "", "", [])
