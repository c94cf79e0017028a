import json
import re
from contextlib import suppress
from html.parser import HTMLParser

import anyio
import pytest

from openagents import Agent, Final, OutputError, ProviderError, Reply, Usage, registry, tool
from openagents.display import live, trace_page
from openagents.display.terminal import print_trace
from openagents.testing import call, scripted

pytestmark = pytest.mark.anyio

HOSTILE = "</style></title><script>x</script><img src=x onerror=x>\"' onclick=x &amp;"


class Page(HTMLParser):
    """The text, tags and attribute names of some HTML."""

    def __init__(self, html):
        super().__init__()
        self.text, self.tags, self.attributes = "", set(), set()
        self.feed(html.encode().decode())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes |= {name for name, _ in attributes}

    def handle_data(self, data):
        self.text += data + "\n"


def echo(text: str) -> str:
    return text


def outline(records, capsys):
    """The tree's lines, without their times and summaries."""
    print_trace(records)
    return re.findall(r"(?m)^(.*?)  [\d.]+ m?s\b", capsys.readouterr().out)


async def test_a_sub_agent_nests_and_its_tokens_add_up(capsys):
    inner = scripted(Reply(tool_calls=[call("echo", text="x")], usage=Usage(10, 1)), Reply("found", usage=Usage(20, 2)))
    outer = scripted([call("helper", task="look"), call("missing")], Reply("done", usage=Usage(1000, 4)))
    result = await Agent(llm=outer, tools=[Agent(id="helper", llm=inner, tools=[echo])]).run_detailed("go")
    lines = outline(result.records, capsys)
    lines.remove("├─ tool missing  failed")  # it starts together with its sibling, in either order
    assert lines == [
        "run assistant  completed",
        "├─ memory",
        "├─ model scripted",
        "├─ tool helper",
        "│  └─ agent helper",
        "│     ├─ memory",
        "│     ├─ model scripted",
        "│     ├─ tool echo",
        "│     └─ model scripted",
        "└─ model scripted",
    ]
    text = Page(trace_page(result.records)).text
    assert "4 model calls · 2 tool calls · tokens: 1,030 in, 7 out" in text and "30 in, 3 out" in text


async def test_waiting_for_a_decision_is_kept_off_the_timeline(capsys):
    llm = scripted([call("a", text="x"), call("b", text="y")], "done")
    agent = Agent(llm=llm, tools=[{"id": name, "impl": echo, "approval": True} for name in "ab"])
    paused = await agent.run_detailed("go", session_id="s")
    assert {"run assistant  paused", "tool a  paused"} <= {x.lstrip("├└─ ") for x in outline(paused.records, capsys)}
    assert all(each.id in paused._repr_html_() for each in paused.calls)
    result = await agent.run_detailed(session_id="s", decisions={each.id: each.tool == "a" for each in paused.calls})

    def three_hours_later(record):
        data = json.loads(record.data)
        return record._replace(data=json.dumps(data | {"at": data["at"] + 3 * 3600}))

    records = [*paused.records, *map(three_hours_later, result.records[len(paused.records) :])]
    assert {"├─ tool a  approved", "├─ tool b  denied"} <= {*outline(records, capsys)}
    text = Page(trace_page(records)).text
    assert "s (and 3.0 h waiting) · 2 model calls · 1 tool call" in text and "approved after 3.0 h" in text


async def test_failures_stay_in_the_trace_of_a_resumed_run(capsys):
    async def careful(context):
        await context.once("clock", lambda: 5)
        with suppress(ProviderError):
            await context.ask("a side question")
        yield Final((await context.ask()).text)

    agent = Agent(llm=scripted(ProviderError("down"), Reply("cut", finish_reason="length"), "whole"), pattern=careful)
    with pytest.raises(OutputError):
        await agent.run("go", session_id="s")
    await agent.resume("s")
    assert outline(await agent.runtime.records("s"), capsys)[2:] == [
        "├─ once clock",
        "├─ model  failed",
        "├─ model scripted  cut short  discarded",
        "├─ stop  failed",
        "└─ model scripted",
    ]


async def test_a_start_that_was_taken_back_is_no_tool_call():
    records = (await Agent(llm=scripted(call("echo", text="x"), "done"), tools=[echo]).run_detailed("go")).records
    [start] = [record for record in records if record.kind == "start"]
    data = json.loads(start.data)
    void = start._replace(kind="void", data=json.dumps({"key": data["key"], "start": True, "at": data["at"]}))
    assert "0 tool calls" in trace_page([*records[: start.position + 1], void])
    assert "1 tool call" in trace_page([*records[: start.position + 1], void, *records[start.position :]])


async def test_every_prefix_of_a_journal_can_be_shown(capsys):
    inner = Agent(id="helper", llm=scripted(call("echo", text="x"), "found"), tools=[{"impl": echo, "approval": True}])
    agent = Agent(llm=scripted(call("helper", task="look"), "done"), tools=[inner])
    paused = await agent.run_detailed("go", session_id="s")
    assert outline(paused.records, capsys)[3:5] == ["└─ tool helper  paused", "   └─ agent helper  paused"]
    records = (await agent.run_detailed(session_id="s", decisions={paused.calls[0].id: True})).records
    for length in range(1, len(records)):
        assert "completed" not in outline(records[:length], capsys)[0]
    assert "no records" in trace_page([])


async def test_text_stays_text_in_every_view():
    @tool(name=HOSTILE, description=HOSTILE)
    def risky(text: str = HOSTILE) -> dict:
        return {HOSTILE: text}

    def notes(context):
        context.memory_view[HOSTILE] = HOSTILE

    llm = scripted(Reply(HOSTILE, [call(HOSTILE), call(HOSTILE + "?", **{HOSTILE: 1})], reasoning=HOSTILE), HOSTILE)
    agent = Agent(id=HOSTILE, instructions=HOSTILE, llm=llm, tools=[risky], memory=notes)
    result = await agent.run_detailed(HOSTILE + "\udc80\x00", session_id=HOSTILE, run_id=HOSTILE)
    shown = (result, agent, registry.get("tool", HOSTILE))
    for page in map(Page, [trace_page(result.records), *(each._repr_html_() for each in shown)]):
        assert HOSTILE in page.text
        assert not page.tags & {"script", "img", "link"} and not page.attributes & {"onclick", "src", "href"}


async def test_a_huge_value_is_cut_with_a_mark():
    html = (await Agent(llm=scripted("x" * 1_000_000)).run_detailed("go"))._repr_html_()
    assert len(html) < 250_000 and "900,000 more characters are not shown" in html


async def test_cards_show_what_was_inferred():
    @tool(approval=True)
    def refund(order_id: int, notes: list[str] | None = None) -> None:
        """Refund an order.

        Args:
            order_id: On the receipt.
        """

    entry = Page(registry.get("tool", "refund")._repr_html_()).text
    assert all(part in entry for part in ("Refund an order.", "On the receipt.", "list[str] | None = None"))
    agent = Page(Agent(llm="mock", tools=[refund])._repr_html_()).text
    assert "\nneeds approval\n" in agent and "order_id: int" in agent


async def test_live_prints_each_piece_before_the_next_exists(capsys):
    seen = []

    async def slow(request):
        request.on_delta("text", "one ")
        await anyio.wait_all_tasks_blocked()
        seen.append(capsys.readouterr().out)
        request.on_delta("text", "\x1b[2Jtwo")
        return "one \x1b[2Jtwo"

    result = await live(Agent(llm=slow).stream("go"))
    assert [*seen, capsys.readouterr().out] == ["one ", "\\u001b[2Jtwo\n"]
    assert result.output == "one \x1b[2Jtwo"
