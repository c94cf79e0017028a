"""The token bill of a chat that needs 3 of 500 tools: its uncached input tokens over 10 turns.

uv run --group peers python -m tests.benchmarks.many_tools

The tools are those of `catalogue`. Each turn calls one of the three, in rotation, and gets 500 characters. So all are
found in the first three turns, when a change to the list of tools spoils least.

The server is that of `bill`, with no window. A request's tools come before its messages, as at the vendors, and each
counts as a message does. It plays a model that calls the tool if it is on offer, or through the contestant's
dispatcher if a search has shown it, and otherwise searches for it in plain words. Every call and answer is checked.

- OpenAgents: The defaults, with a toolset for each service. Only it pays for naming those to the model.
- LangChain 1.7.1: `ToolSearchMiddleware`, which gives 5 tools. By default it binds them. With `loading="dispatch"` its
  list of tools never changes.
- pydantic-ai 2.85.0: `ToolSearch`, which by default gives 10 tools.

The peers can also use Anthropic's and OpenAI's own tool search. Chat Completions has none, and it is not measured.
"""

import argparse
import asyncio
import json
import os
from functools import partial
from typing import NamedTuple

from tests.benchmarks import bill_server, catalogue
from tests.benchmarks.bill_server import INSTRUCTIONS, answer, filled, question
from tests.benchmarks.race import QUIET

TURNS = 10
RESULT_CHARS = 500
DISPATCHERS = {"use_tool", "call_tool"}


class Need(NamedTuple):
    query: str
    tool: str
    arguments: dict


NEEDS = [
    Need("get an invoice", "billing_get_invoice", {"invoice_id": 7}),
    Need("create a support ticket", "support_create_ticket", {"title": "Charged twice"}),
    Need("update a customer", "crm_update_customer", {"customer_id": 3, "notes": "Was charged twice."}),
]


def result_of(name, arguments):
    return filled(f"{name} was given {sorted(arguments.items())}.", RESULT_CHARS)


class SearchingModel(bill_server.Model):
    window = float("inf")

    def __init__(self):
        super().__init__(None)
        self.searches = 0
        self._offered = set()

    def complete(self, request):
        self._offered = {tool["function"]["name"] for tool in request["tools"]}
        return super().complete(request | {"messages": [*request["tools"], *request["messages"]]})

    def _asks_for_summary(self, request):
        return False

    def _remember(self, keys, offer):
        """The tools are among the keys, so a list that only grows keeps its start."""
        return super()._remember(keys, "")

    def _next_step(self, messages):
        need = NEEDS[self.answers % len(NEEDS)]
        if messages[-1]["content"] == result_of(need.tool, need.arguments):
            self.answers += 1
            return {"role": "assistant", "content": answer(self.answers - 1)}
        if need.tool in self._offered:
            return self._call(need.tool, need.arguments)
        is_found = any(need.tool in message["content"] for message in messages if message.get("role") == "tool")
        if is_found:
            [dispatcher] = DISPATCHERS & self._offered
            return self._call(dispatcher, {"name": need.tool, "arguments": need.arguments})
        self.searches += 1
        if "search_tools" in self._offered:
            return self._call("search_tools", {"queries": [need.query]})
        [search] = {"find_tools", "tool_search"} & self._offered
        return self._call(search, {"query": need.query})

    def _call(self, name, arguments):
        self.calls += 1
        function = {"name": name, "arguments": json.dumps(arguments)}
        call = {"id": f"call_{self.calls}", "type": "function", "function": function}
        return {"role": "assistant", "tool_calls": [call]}


def function_of(spec):
    return lambda **arguments: result_of(spec.name, arguments)


def openagents(url, **options):
    from openagents import Agent

    llm = {"provider": "openai_compatible", "model": "bench", "api_base": url}
    agent = Agent(llm=llm, instructions=INSTRUCTIONS, tools=catalogue.toolsets(result_of, **options))
    return partial(agent.run, session_id="s")


def langchain(url, **options):
    from langchain.agents import create_agent
    from langchain.agents.middleware import ToolSearchMiddleware
    from langchain_core.tools import StructuredTool
    from langchain_openai import ChatOpenAI
    from langgraph.checkpoint.memory import InMemorySaver

    tools = [
        StructuredTool(
            name=spec.name, description=spec.description, args_schema=spec.parameters, func=function_of(spec)
        )
        for spec in catalogue.SPECS
    ]
    model = ChatOpenAI(model="bench", base_url=url, api_key="unused")
    middleware = [ToolSearchMiddleware(searchable_tools=tools, **options)]
    agent = create_agent(model, tools, system_prompt=INSTRUCTIONS, middleware=middleware, checkpointer=InMemorySaver())

    async def say(text):
        state = await agent.ainvoke({"messages": [("user", text)]}, {"configurable": {"thread_id": "s"}})
        return state["messages"][-1].content

    return say


def pydantic_ai(url, **options):
    from pydantic_ai import Agent, Tool
    from pydantic_ai.capabilities import ToolSearch
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    tools = [Tool.from_schema(function_of(spec), *spec) for spec in catalogue.SPECS]
    model = OpenAIChatModel("bench", provider=OpenAIProvider(base_url=url, api_key="unused"))
    agent = Agent(model, instructions=INSTRUCTIONS, tools=tools, capabilities=[ToolSearch(tools="all", **options)])
    history = []

    async def say(text):
        result = await agent.run(text, message_history=history)
        history[:] = result.all_messages()
        return result.output

    return say


CONTESTANTS = {
    "OpenAgents": openagents,
    "All 500 sent": partial(openagents, deferred=False),
    "LangChain": langchain,
    "LangChain, dispatch": partial(langchain, loading="dispatch"),
    "pydantic-ai": pydantic_ai,
    "pydantic-ai, 5 tools": partial(pydantic_ai, max_results=5),
}


async def measure(contestant):
    model = SearchingModel()
    with bill_server.serving(model) as url:
        say = contestant(url)
        for turn in range(TURNS):
            assert await say(question(turn)) == answer(turn)
    return model


async def report(names):
    print("| | Uncached input tokens | All input tokens | Requests | Searches |")
    print("|---" * 5 + "|")
    for name in names:
        model = await measure(CONTESTANTS[name])
        print(f"| {name} | {model.uncached:,.0f} | {sum(model.sizes):,} | {len(model.sizes)} | {model.searches} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=CONTESTANTS, default=CONTESTANTS)
    os.environ |= QUIET
    asyncio.run(report(parser.parse_args().only))
