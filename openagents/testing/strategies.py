"""The hypothesis strategies behind the checks, for properties of your own."""

import json
from collections.abc import Sequence
from typing import Any

from hypothesis import strategies as st
from hypothesis.errors import UnsatisfiedAssumption
from hypothesis_jsonschema import from_schema

from openagents import ProviderError, Reply, ToolCall, ToolSpec
from openagents.testing.scenario import Move, Outcome, Scenario
from openagents.testing.values import FOREIGN, FORMATS, HUGE, MARKUP, Schema, variants

__all__ = ["outcomes", "replies", "scenarios", "texts", "tool_calls", "values"]

TEXTS = ["", " \n", HUGE, FOREIGN, MARKUP, "{}", "[]", "null", "0", '{"a": 1}', "Yes", "No"]
FAILURES = [
    ProviderError("Overloaded.", status=503, retryable=True),
    ProviderError("Bad request.", status=400),
    ProviderError("The prompt is too long.", status=400, context_overflow=True),
]
TROUBLES: list[Outcome] = ["fail", "deny", "timeout", "approve"]


def texts(words: Sequence[str] = ()) -> st.SearchStrategy[str]:
    """Empty, blank, huge, non-ASCII and arbitrary text, some of it made of `words`."""
    pieces = st.sampled_from([*words, " ", "\n", ": ", "a", "1"])
    chosen = st.integers(0, len(TEXTS) - 1).map(lambda index: TEXTS[index])  # keeps huge text out of the repr
    return st.text(max_size=20) | chosen | st.lists(pieces, max_size=5).map("".join)


def values(schema: Schema) -> st.SearchStrategy[Any]:
    """JSON values that fit a schema."""
    chosen = st.sampled_from(variants(schema))
    formats = {"uuid": st.uuids().map(str), "duration": st.just(FORMATS["duration"])}
    arbitrary = from_schema(schema, custom_formats=formats)

    @st.composite
    def fitting(draw: st.DrawFn) -> Any:
        try:
            return draw(arbitrary)
        except UnsatisfiedAssumption:
            raise
        except Exception:  # it cannot follow a recursive schema, and says so only now
            return draw(chosen)

    return chosen | fitting()


def tool_calls(tools: Sequence[ToolSpec]) -> st.SearchStrategy[ToolCall]:
    """Mostly valid calls; also those with wrong or malformed arguments, and of unknown tools."""
    valid = st.one_of([st.builds(ToolCall, st.just(tool.name), values(tool.parameters)) for tool in tools])
    wrong = st.sampled_from([ToolCall("no_such_tool"), *(call for tool in tools for call in mistaken_calls(tool))])
    return st.integers(0, 3).flatmap(lambda choice: valid if tools and choice < 3 else wrong)


def mistaken_calls(tool: ToolSpec) -> list[ToolCall]:
    nulls = dict.fromkeys(tool.parameters.get("properties") or ["unexpected"])
    return [ToolCall(tool.name), ToolCall(tool.name, nulls), ToolCall(tool.name, malformed='{"a": ')]


def replies(
    tools: Sequence[ToolSpec] = (), schema: Schema | None = None, words: Sequence[str] = ()
) -> st.SearchStrategy[Move]:
    """Lines for `scripted`: text, calls, cut and refused replies, failures, and JSON that fits `schema`."""
    text, calls = texts(words), st.lists(tool_calls(tools), min_size=1, max_size=4)
    odd = st.one_of(
        st.builds(Reply, text, finish_reason=st.sampled_from(["length", "refusal"])),
        st.builds(Reply, text, calls, st.sampled_from(["tool_calls", "stop"])),
        st.sampled_from(FAILURES),
    )
    typed = values(schema).map(lambda value: json.dumps(value, ensure_ascii=False)) if schema else text
    kinds: list[st.SearchStrategy[Move]] = [typed, text, typed if schema else calls, calls, odd]
    return st.sampled_from(kinds).flatmap(lambda kind: kind)


def outcomes() -> st.SearchStrategy[Outcome]:
    """What may become of a tool call."""
    return st.sampled_from(["ok", *TROUBLES]) | st.integers(1, 12)


def scenarios(
    tools: Sequence[ToolSpec] = (), schemas: Sequence[Schema] = (), words: Sequence[str] = (), lines: Sequence[str] = ()
) -> st.SearchStrategy[Scenario]:
    """Examples for `check_pattern(scenario=...)`. `schemas` are those of the pattern's typed asks.

    `lines` are whole replies to draw from too.
    """
    moves = [st.none(), replies(tools, None, words), *(replies(tools, schema, words) for schema in schemas)]
    moves += [st.sampled_from(lines)] * 2 if lines else []
    return st.builds(
        Scenario,
        input=st.just(Scenario.input) | texts(words),
        replies=st.lists(st.sampled_from([*moves, moves[1]]).flatmap(lambda kind: kind), max_size=8),
        outcomes=st.lists(outcomes(), max_size=5),
        slow=st.none() | st.integers(0, 4),
        follow_up=st.booleans(),
        backend=st.sampled_from(["asyncio", "trio"]),
    )
