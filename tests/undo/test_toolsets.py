"""One tool of a toolset gets its `undo` and `reconcile` from the config."""

import json
import os

import anyio
import pytest

from openagents import Agent, ConfigError, Runtime, ToolCall, ToolError, registry, toolset
from openagents.testing import check_tool
from tests.mcp_client.helpers import program

pytestmark = pytest.mark.anyio


class Basket:
    def __init__(self):
        self.items = []

    def add(self, item: str):
        self.items.append(item)

    def remove(self, item: str):
        self.items.remove(item)

    def clear(self):
        self.items.clear()


async def take_out(item, context):
    await context.call_tool("remove", {"item": item})


async def test_only_the_named_tool_has_it():
    basket = Basket()
    agent = Agent(llm="mock", tools=[{"impl": toolset(basket), "per_tool": {"add": {"undo": take_out}}}])
    await agent.run("/tool clear", session_id="s")
    await agent.run("/tool add tea", session_id="s")
    assert [call.tool for call in await agent.runtime.rewind("s", 0, undo=True)] == ["clear"] and basket.items == []


async def test_a_plain_tools_undo_can_call_a_toolsets_tool():
    def buy(item: str):
        basket.add(item)

    basket = Basket()
    agent = Agent(llm="mock", tools=[{"impl": buy, "undo": take_out}, toolset(basket)])
    await agent.run("/tool buy tea", session_id="s")
    assert await agent.runtime.rewind("s", 0, undo=True) == [] and basket.items == []


@pytest.mark.parametrize(
    ("options", "fault"),
    [
        ({"per_tool": {"ad": {"undo": take_out}}}, 'offers no tool "ad". Did you mean "add"'),
        ({"per_tool": {"add": {"udno": take_out}}}, 'unknown key "udno". Did you mean "undo"'),
        ({"per_tool": {"add": {"undo": "no_such:f"}}}, r"per_tool\.add\.undo"),
        ({"per_tool": {"clear": {"undo": take_out}}}, 'undo of "clear" takes "item"'),
        ({"undo": {"add": take_out}}, 'write "per_tool"'),
        ({"impl": take_out, "per_tool": {"add": {}}}, "no toolset"),
    ],
)
async def test_a_slip_is_refused_before_any_call(options, fault):
    with pytest.raises(ConfigError, match=fault):
        await Agent(llm="mock", tools=[{"impl": toolset(Basket()), **options}]).run("hi")


async def test_an_undo_may_call_the_tool_whose_reconciled_calls_it_takes_back():
    moves = []

    async def reverse(steps, context):
        await context.call_tool("move", {"steps": -steps})

    async def two_moves(context):
        for steps in (1, 2):
            yield ToolCall("move", {"steps": steps})

    async def never_answers(steps: int):
        moves.append(steps)
        if steps == 2:
            scope.cancel()
            await anyio.sleep_forever()

    options = {"id": "move", "impl": never_answers, "undo": reverse, "reconcile": lambda: None}
    agent = Agent(llm="mock", pattern=two_moves, tools=[options])
    with anyio.CancelScope() as scope:
        await agent.run("go", session_id="s")
    assert await agent.runtime.rewind("s", 0, undo=True) == [] and moves == [1, 2, -2, -1]


async def move_back(source, destination, context):
    await context.call_tool("move_file", {"source": destination, "destination": source})


async def was_moved(source, destination, context):
    listing = str(await context.call_tool("list_directory", {"path": os.path.dirname(source)}))
    if os.path.basename(source) in listing:
        raise ToolError("It has not moved.")
    return f"Successfully moved {source} to {destination}"


def file_server(folder):
    per_tool = {
        "move_file": {"undo": f"{__name__}:move_back", "reconcile": f"{__name__}:was_moved"},
        "list_directory": {"read_only": True},
    }
    config = {"command": program("mcp-server-filesystem"), "args": [str(folder)]}
    return {"type": "mcp", "config": config | {"include": [*per_tool, "create_directory"]}, "per_tool": per_tool}


@pytest.mark.real
@pytest.mark.parametrize("is_cut_off", [False, True])
async def test_a_real_servers_tool_is_reconciled_and_undone_from_json(tmp_path, is_cut_off):
    (folder := tmp_path / "files").mkdir()
    (folder / "first.txt").touch()
    move = {"source": str(folder / "first.txt"), "destination": str(folder / "second.txt")}
    config = {"llm": "mock", "session": "sqlite", "tools": [file_server(folder)]}
    (tmp_path / "agent.json").write_text(json.dumps(config))
    async with Runtime.from_config(tmp_path / "agent.json") as runtime:
        await runtime.run(f"/tool create_directory {json.dumps({'path': str(folder / 'new')})}", session_id="s")
        await runtime.run(f"/tool move_file {json.dumps(move)}", session_id="s")
        records = await runtime.session_records("s")
    assert sorted(os.listdir(folder)) == ["new", "second.txt"]

    store = registry.get("session_store", "in_memory").target()
    last_start = max(record.position for record in records if record.kind == "start")
    store.acquire("s", "test")
    store.append("s", "test", records[: last_start + 1] if is_cut_off else records, False)
    store.release("s", "test")
    async with Runtime.from_config(config | {"session": store}) as runtime:
        assert [call.tool for call in await runtime.rewind("s", 0, undo=True)] == ["create_directory"]
    assert sorted(os.listdir(folder)) == ["first.txt", "new"]


@pytest.mark.real
@pytest.mark.filterwarnings("error:check_tool")
def test_check_tool_lets_them_call_the_servers_other_tools(tmp_path):
    (tmp_path / "first.txt").touch()
    paths = {"source": str(tmp_path / "first.txt"), "destination": str(tmp_path / "second.txt"), "path": str(tmp_path)}
    check_tool(file_server(tmp_path), arguments=paths, world=lambda: sorted(os.listdir(tmp_path)), max_examples=1)
    assert os.listdir(tmp_path) == ["first.txt"]
