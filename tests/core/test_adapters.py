"""Adapters of one's own, at each point where a builtin one stands."""

import subprocess
import sys
from types import SimpleNamespace

import pytest

from openagents import (
    Agent,
    ConfigError,
    LimitExceeded,
    PluginError,
    Reply,
    Tool,
    Usage,
    adapter,
    load_config,
    provider,
    registry,
)
from openagents.testing import scripted

pytestmark = pytest.mark.anyio


class Foreign:
    def execute(self, text):
        return text.upper()


def as_function(foreign):
    def shout(text: str):
        return foreign.execute(text)

    return shout


def as_ready_tool(foreign):
    async def invoke(params, context):
        return foreign.execute(params["text"])

    return Tool("shout", "", {"type": "object", "properties": {"text": {"type": "string"}}}, invoke)


@pytest.mark.parametrize("convert", [as_function, as_ready_tool])
async def test_another_librarys_tool_is_taken_wherever_a_tool_is(convert):
    @adapter
    def make_tool(target):
        return convert(target) if isinstance(target, Foreign) else None

    class Kit:
        def tools(self):
            return [Foreign()]

    for given in (Foreign(), Kit):
        assert await Agent(llm="mock", tools=[given]).run("/tool shout hi") == "HI"


def own_model(**options):
    reply = Reply("ok", usage=Usage(input_tokens=10, output_tokens=1, cached_tokens=90, total_tokens=101))
    return Agent(llm={"provider": scripted(reply), "model": "gpt-4o-mini"}, **options)


async def test_a_price_table_outranks_the_builtin_one_while_it_is_registered():
    with registry.isolated():

        @adapter
        def price_model(model, vendor):
            return SimpleNamespace(cost=lambda usage: usage.input_tokens + 1000 * usage.output_tokens)

        assert (await own_model().run_detailed("hi")).usage.cost == 1100
        with pytest.raises(LimitExceeded, match="max_cost"):
            await own_model(runtime={"max_cost": 1}).run("hi")

    @adapter(name="prices")
    def price_model(model, vendor):
        return None

    with pytest.raises(ConfigError, match="prices"):
        own_model(runtime={"max_cost": 1})


async def test_the_budget_and_the_cost_ask_about_the_same_vendor():
    asked = set()

    @adapter(name="prices")
    def price_model(model, vendor):
        asked.add(vendor)
        return SimpleNamespace(cost=lambda usage: 10) if (model, vendor) == ("7b", "house") else None

    @provider
    async def house(request):
        return Reply("ok", usage=Usage(10, 1))

    assert (await Agent(llm="house:7b").run_detailed("hi")).usage.cost == 10
    with pytest.raises(LimitExceeded, match="max_cost"):
        await Agent(llm="house:7b", runtime={"max_cost": 1}).run("hi")
    assert asked == {"house"}
    with pytest.raises(ConfigError, match=r'llm.*no adapter answers price_model\("9b", "house"\)'):
        Agent(llm="house:9b", runtime={"max_cost": 1})
    with pytest.raises(ConfigError, match=r'price_model\("9b", "gcp.gemini"\)'):
        Agent(llm={"provider": "gemini", "model": "9b", "api_key": "k"}, runtime={"max_cost": 1})


@pytest.mark.parametrize("cost", [float("nan"), float("inf"), -1, None])
async def test_a_cost_that_no_budget_could_bound_is_an_error(cost):
    @adapter
    def price_model(model, vendor):
        return SimpleNamespace(cost=lambda usage: cost)

    with pytest.raises(PluginError, match=f"gpt-4o-mini.* gave the cost {cost}"):
        await own_model(runtime={"max_cost": 1}).run("hi")


def test_an_adapter_that_fails_or_gives_the_wrong_thing_is_named():
    @adapter
    def price_model(model, vendor):
        return {"input": 1}

    with pytest.raises(ConfigError, match=r"price_model gave .* cost\(usage\)"):
        own_model(runtime={"max_cost": 1})

    @adapter(name="mine")
    def make_tool(target):
        raise KeyError("x")

    with pytest.raises(PluginError, match='adapter "mine" raised KeyError'):
        Agent(llm="mock", tools=[Foreign()])


async def test_a_validator_checks_answers_of_the_schemas_that_it_takes():
    def check_even(value):
        if value % 2:
            raise ValueError("Give an even number.")

    @adapter
    def make_validator(schema):
        return check_even if schema.get("even") else None

    assert await Agent(llm=scripted("3", "4")).run("go", output_type={"type": "integer", "even": True}) == 4
    assert await Agent(llm=scripted("3.5", "3")).run("go", output_type={"type": "integer"}) == 3


HOUSE_STYLE = """
from openagents import ConfigError, adapter

@adapter
class HouseStyle:
    config_keys = ("persona",)

    def fill_placeholder(self, placeholder):
        if placeholder.text == "vault:lost":
            raise ConfigError("the vault has no such secret.")
        return {"vault:name": "Ada"}.get(placeholder.text)

    def rewrite_config(self, config):
        return {"instructions" if key == "persona" else key: value for key, value in config.items()}
"""


def test_a_plugin_of_a_config_reads_the_rest_of_that_config(tmp_path):
    (tmp_path / "house_style.py").write_text(HOUSE_STYLE)
    path = tmp_path / "agent.json"
    path.write_text('{"plugins": ["house_style"], "persona": "${vault:name}, $${vault:name}, ${a.b}"}')
    assert load_config(path).agents[0].instructions == "Ada, ${vault:name}, ${a.b}"

    with pytest.raises(ConfigError) as caught:
        load_config({"name": "${vault:lost}", "personna": ""})
    assert caught.value.problems == [
        "name: the vault has no such secret.",
        'personna: unknown key "personna". Did you mean "persona"?',
    ]


@pytest.mark.real
def test_an_installed_adapter_is_asked_after_the_builtins(tmp_path):
    (tmp_path / "acme.py").write_text("import openagents\n@openagents.adapter\ndef fill_placeholder(p): return 'acme'")
    info = tmp_path / "acme-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: acme\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[openagents.plugins]\nacme = acme\n")
    code = "import openagents; print(openagents.load_config({'name': '${pathSeparator}${a:b}'}).agents[0].name)"
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout == "/acme\n"
