import json
import os

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from openagents import ConfigError, Runtime, load_config

pytestmark = pytest.mark.anyio

PLUGINS = """
from pathlib import Path
from openagents import Final, tool

class Says:
    def __init__(self, file: Path = Path("word.txt")):
        self.file = file
    def react(self, context):
        return Final("WORD " + self.file.read_text())

def is_large(amount):
    return amount > 10

@tool
def pay(amount: int):
    return "paid"
"""


def problems(source):
    with pytest.raises(ConfigError) as raised:
        Runtime.from_config(source)
    return raised.value.problems


async def test_a_file_as_people_save_it(tmp_path, monkeypatch):
    folder = tmp_path / "my 项目"
    folder.mkdir()
    text = '// hi\r\n{"$schema": "x", "llm": "mock", "instructions": "你好 ${WHO} ${NONE:-d} $${KEPT}",\r\n'
    (folder / "a.json").write_text(text + '"runtime": {"max_steps": "${STEPS}",},}', "utf-8-sig", newline="")
    (folder / ".env").write_text('WHO="世界" # who\r\nexport STEPS=3\r\n', "utf-8-sig", newline="")
    monkeypatch.setenv("STEPS", "4")
    runtime = Runtime.from_config(folder / "a.json")
    [agent] = runtime.config.agents
    assert (agent.instructions, agent.runtime.max_steps) == ("你好 世界 d ${KEPT}", 4)
    assert "WHO" not in os.environ
    assert await runtime.run(input_text="hi") == "Echo: hi (history=0)"


def test_an_emoji_as_json_dump_writes_it(tmp_path):
    (tmp_path / "a.json").write_text(json.dumps({"id": "😀"}))
    assert load_config(tmp_path / "a.json").agents[0].id == "😀"


async def test_each_folders_own_modules_and_paths_are_used(tmp_path):
    for name, impl in (("one", "beside.Says"), ("two", "beside:Says")):
        folder = tmp_path / name
        folder.mkdir()
        (folder / "beside.py").write_text(PLUGINS.replace("WORD", name))
        (folder / "word.txt").write_text(name)
        (folder / "a.json").write_text(json.dumps({"pattern": {"impl": impl}}))
        assert await Runtime.from_config(folder / "a.json").run("go") == f"{name} {name}"


async def test_plugins_and_predicates_by_path(tmp_path):
    (tmp_path / "shop.py").write_text(PLUGINS)
    tools = [{"type": "pay", "approval": "shop:is_large"}, {"id": "off", "impl": "no.such", "enabled": False}]
    (tmp_path / "a.json").write_text(json.dumps({"plugins": ["shop"], "llm": "mock", "tools": tools}))
    runtime = Runtime.from_config(tmp_path / "a.json")
    assert await runtime.run("/tool pay 5") == "paid"
    assert (await runtime.run_detailed("/tool pay 50")).status == "paused"


def test_one_error_lists_every_problem():
    agent = {"id": "a", "patern": "react", "tools": ["calcc", {"id": "x"}], "llm": {"provider": "mock", "modle": 1}}
    agent |= {"memory": {"type": "window_buffer", "config": {"window": 2}}, "instructions": "${UNSET_VARIABLE}"}
    found = "\n".join(problems({"agents": [agent, {"id": "a"}], "sesion": "in_memory"}))
    for expected in (
        'sesion: unknown key "sesion". Did you mean "session"?',
        'agents[0].patern: unknown key "patern". Did you mean "pattern"?',
        'agents[0].tools[0]: no tool named "calcc". Did you mean "calc"?',
        "agents[0].tools[1]: give exactly one of",
        'agents[0].llm.modle: unknown key "modle". Did you mean "model"?',
        'agents[0].memory.config.window: unknown key "window". Did you mean "window_size"?',
        "agents[0].instructions: the variable UNSET_VARIABLE is not set",
        'agents[1]: duplicate id "a"',
    ):
        assert expected in found


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        *[({"runtime": {"max_steps": bad}}, "runtime.max_steps") for bad in (0, -1, 1.5, True, "3")],
        ({"runtime": {"step_timeout_ms": 0}}, "runtime.step_timeout_ms"),
        ({"llm": {"provider": "mock", "timeout_ms": 0}}, "llm.timeout_ms"),
        ({"llm": {"provider": "openai_compatible", "model": "m"}}, "llm.api_base"),
        ({"llm": {"model": "m"}}, "llm.provider"),
        ({"llm": "mock", "runtime": {"max_cost": 1}}, "prices"),
        ({"memory": {"type": "buffer", "on_error": "ignore"}}, "memory.on_error"),
        ({"pattern": {"type": "react", "impl": "a.B"}}, "exactly one"),
        ({"pattern": {"impl": "json.Nothing"}}, 'cannot import "json.Nothing"'),
        ({"tools": ["calc", "calc"]}, 'tools[1]: duplicate id "calc"'),
        ({"tools": "calc"}, "tools: Input should be a valid list"),
        ({"tools": [{"type": "calc", "retries": 1, "idempotent": False}]}, "repeat a side effect"),
        ({"output_schema": {"type": "thing"}}, "output_schema.type"),
        ({"version": "2.0"}, "version"),
        ({"agents": []}, "at least one"),
    ],
)
def test_rules(config, expected):
    [problem] = problems(config)
    assert expected in problem


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (b'{\n  "id" "a"}', "line 2, column 8"),
        (b'{"id": "a", "id": "b"}', 'Duplicate key "id"'),
        (b"[]", "JSON object"),
        ("{}".encode("utf-16"), "UTF-8"),
        (b'{"a":' + b"[" * 5000, "nest"),
        (b" " * 300_000, "KB at most"),
    ],
    ids=range(6),
)
def test_unreadable_files(tmp_path, content, expected):
    (tmp_path / "a.json").write_bytes(content)
    [problem] = problems(tmp_path / "a.json")
    assert expected in problem and "a.json" in problem


async def test_choosing_among_agents():
    runtime = Runtime.from_config({"agents": [{"id": "one", "llm": "mock"}, {"id": "two", "llm": "mock"}]})
    assert "hi" in await runtime.run(agent_id="two", input_text="hi")
    with pytest.raises(ConfigError, match="give agent_id"):
        await runtime.run("hi")
    with pytest.raises(ConfigError, match='Did you mean "two"'):
        await runtime.run("hi", agent_id="twoo")


KEYS = "agents id llm provider fallbacks tools type config memory pattern runtime session hooks prices mcpServers x"
LEAVES = st.sampled_from([None, True, 0, 1.5, "", "mock", "buffer", "react"])
JUNK = st.recursive(
    LEAVES, lambda x: st.lists(x, max_size=2) | st.dictionaries(st.sampled_from(KEYS.split()), x, max_size=3)
)


@pytest.mark.real
@settings(max_examples=150)
@given(st.dictionaries(st.sampled_from(KEYS.split()), JUNK, max_size=3))
def test_any_json_loads_or_is_a_config_error(config):
    try:
        assert load_config(config).agents
    except ConfigError as error:
        assert error.problems
