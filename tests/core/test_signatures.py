from __future__ import annotations

import socket
from dataclasses import dataclass
from datetime import date
from enum import Enum
from functools import partial
from typing import Annotated, Literal, NotRequired, TypedDict

import jsonschema
import pytest
from pydantic import BaseModel, Field

from openagents import Agent, ConfigError, Context, registry, tool
from openagents.testing import call, scripted

pytestmark = pytest.mark.anyio


class Colour(Enum):
    RED = "red"


@dataclass
class Point:
    x: int


class Address(TypedDict):
    city: str
    zip: NotRequired[str]
    previous: NotRequired[list[Address]]


class Node(BaseModel):
    children: list[Node] = []


async def outcome(function, /, **params):
    name = registry.entry_for("tool", function).name
    llm = scripted(call(name, **params), "done")
    await Agent(llm=llm, tools=[function]).run("go")
    return llm.requests[0].tools[0], llm.requests[-1].messages[-1]


async def test_arguments_arrive_typed_and_fit_the_schema():
    got = []

    def everything(
        colour: Colour,
        day: date,
        point: Point,
        homes: list[Address],
        tree: Node,
        size: Literal["s", "m"],
        either: int | str,
        count: Annotated[int, Field(ge=1, description="How many")] = 3,
    ):
        got.extend([colour, day, point, homes, tree, size, either, count])

    params = {"colour": "red", "day": "2030-01-02", "point": {"x": 1}, "tree": {"children": [{}]}, "size": "s"}
    params |= {"either": "a", "homes": [{"city": "北京", "previous": [{"city": "b"}]}]}
    spec, _ = await outcome(everything, **params)
    jsonschema.validate(params, spec.parameters)
    assert got == [Colour.RED, date(2030, 1, 2), Point(1), params["homes"], Node(children=[Node()]), "s", "a", 3]
    assert spec.parameters["properties"]["count"] == {
        "type": "integer",
        "minimum": 1,
        "default": 3,
        "description": "How many",
    }
    assert spec.parameters["$defs"]["Address"]["required"] == ["city"]
    assert "count" not in spec.parameters["required"]


@pytest.mark.parametrize(
    "section",
    ["Args:\n    city: Which city.", "Parameters\n----------\ncity : str\n    Which city.", ":param city: Which city."],
)
def test_docstring_styles(section):
    def weather(city: str): ...

    weather.__doc__ = f"Tell the weather.\n\n{section}"
    entry = registry.get("tool", tool(weather).__name__)
    assert entry.description == "Tell the weather."
    assert entry.parameters["properties"]["city"]["description"] == "Which city."


async def test_awkward_names_and_kinds_of_parameter():
    def odd(first: int, /, json: str, _id: int, *, model_config: int = Field(7, gt=0), **rest):
        return [first, json, _id, model_config, rest]

    _, reply = await outcome(odd, first=1, json="j", _id=2, p0="extra")
    assert reply.text == '[1, "j", 2, 7, {"p0": "extra"}]'


async def test_the_context_is_injected_and_hidden():
    def by_type(ctx: Context, other: Context | None = None):
        return ctx.input_text + other.agent_id

    def by_name(context):
        return context.input_text

    for function, expected in ((by_type, "goassistant"), (by_name, "go")):
        spec, reply = await outcome(function)
        assert (spec.parameters["properties"], reply.text) == ({}, expected)


async def test_a_parameter_named_context_is_the_models_if_it_has_a_type_of_its_own():
    def mapping(context: dict[str, str]):
        return context

    def record(context: Point | None = None):
        return {"x": context.x}

    def day(context: date):
        return context.year

    assert (await outcome(mapping, context={"a": "b"}))[1].text == '{"a": "b"}'
    assert (await outcome(record, context={"x": 1}))[1].text == '{"x": 1}'
    assert (await outcome(day, context="2030-01-01"))[1].text == "2030"

    def unknown(context: Ticket): ...  # noqa: F821

    with pytest.raises(ConfigError, match=r"type it as openagents\.Context"):
        Agent(llm="mock", tools=[unknown])


async def test_methods_partials_and_callable_objects():
    class Shop:
        def price(self, item: str, key: str = "") -> str:
            """Price an item."""
            return item + key

        async def __call__(self, item: str) -> str:
            return item

    for function, expected in ((Shop().price, "tea"), (partial(Shop().price, key="!"), "tea!"), (Shop(), "tea")):
        spec, reply = await outcome(function, item="tea")
        assert reply.text == expected
        assert ("key" in spec.parameters["properties"]) == (spec.name == "price" and expected == "tea")


async def test_types_local_to_the_enclosing_function():
    limit = 5

    class Size(Enum):
        S = "s"

    @dataclass
    class Local:
        size: Size

    def local(value: Local, count: Annotated[int, Field(le=limit)]):
        return value.size.name * count

    assert (await outcome(local, value={"size": "s"}, count=2))[1].text == "SS"


async def test_bad_arguments_go_back_to_the_model():
    def days(start: date): ...

    _, reply = await outcome(days, start="soon", strat=1)
    assert reply.is_error and "start:" in reply.text and 'Did you mean "start"' in reply.text


def test_an_unusable_signature_names_its_parameter():
    def opaque(fine: int, connection: socket.socket): ...
    def variadic(*values: int): ...
    def undefined(thing: Missing): ...  # noqa: F821

    for function, name in ((opaque, "connection"), (variadic, "values"), (undefined, "thing")):
        with pytest.raises(ConfigError, match=f'parameter "{name}"'):
            Agent(llm="mock", tools=[function])


async def test_an_untyped_parameter_after_params_is_never_guessed_at():
    class Raw:
        def invoke(self, params, ctx):
            return ctx.agent_id

    class Unclear:
        def invoke(self, params, page_context): ...

    assert await Agent(llm="mock", tools=[Raw]).run("/tool Raw {}") == "assistant"
    with pytest.raises(ConfigError, match="may be the context or an argument"):
        Agent(llm="mock", tools=[Unclear])
