"""Typed output, with and without a server's own format."""

from typing import Annotated

import pytest
from pydantic import BaseModel, Field

from openagents import Agent, OutputError, ProviderError
from tests.providers.helpers import Answer, Fake, ask, calls, llm, refuses, says

pytestmark = pytest.mark.anyio

FORMAT = {"chat": "response_format", "responses": "text", "messages": "output_config"}
PARIS = '{"name": "Paris", "people": 2}'


class City(BaseModel):
    name: str
    people: Annotated[int, Field(gt=0)]


class Trip(BaseModel):
    to: City = Field(description="Where to.")


class Note(BaseModel):
    text: str = ""


async def look() -> str:
    return "Paris"


async def sent_format(api, output_type, answer):
    await ask(llm(api, fake := Fake(says(api, answer))), output_type=output_type)
    field = fake.bodies[0].get(FORMAT[api], {})
    return field.get("json_schema") or field.get("format")


async def test_the_servers_format_is_used_only_without_tools(api, serve):
    server = serve(calls(api, "look"), says(api, '{"name": "Paris", "people": 0}'), says(api, PARIS))
    async with Agent(llm=llm(api, server), tools=[look]) as agent:
        assert await agent.run("hi", output_type=City) == City(name="Paris", people=2)
    assert [FORMAT[api] in body for body in server.bodies] == [False, False, True]
    assert "greater than 0" in str(server.bodies[2])


async def test_repairs_are_bounded(api):
    async with Agent(llm=llm(api, fake := Fake(says(api, "no")))) as agent:
        with pytest.raises(OutputError):
            await agent.run("hi", output_type=City)
    assert len(fake.requests) == 3


async def test_strict_schemas_are_closed(api):
    sent = await sent_format(api, Trip, f'{{"to": {PARIS}}}')
    schema, city = sent["schema"], sent["schema"]["$defs"]["City"]
    assert schema["additionalProperties"] is city["additionalProperties"] is False
    assert schema["properties"]["to"] == {"$ref": "#/$defs/City"}
    if api == "messages":
        assert city["properties"]["people"] == {"type": "integer", "description": '{"exclusiveMinimum":0}'}
    else:
        assert sent["strict"] is True


async def test_a_type_that_strictness_would_change_is_not_strict():
    assert (await sent_format("chat", Note, "{}"))["strict"] is False
    assert (await sent_format("responses", dict[str, int], "{}"))["strict"] is False
    assert await sent_format("messages", dict[str, int], "{}") is None


async def test_a_server_that_refuses_the_format_is_asked_without_it(api):
    refusal = refuses("This response_format type is unavailable now")
    fake = Fake(lambda seen: refusal if FORMAT[api] in seen.body else says(api, PARIS))
    async with Agent(llm=llm(api, fake)) as agent:
        for _ in range(2):
            assert (await agent.run("hi", output_type=City)).name == "Paris"
    assert len(fake.requests) == 3


async def test_another_refusal_does_not_turn_the_format_off(api):
    fake = Fake(refuses("bad model"), refuses("bad model"), says(api, PARIS))
    async with Agent(llm=llm(api, fake)) as agent:
        with pytest.raises(ProviderError, match="bad model"):
            await agent.run("hi", output_type=City)
        await agent.run("hi", output_type=City)
    assert FORMAT[api] in fake.bodies[-1]


@pytest.mark.parametrize("api", ["responses", "messages"])
async def test_llama_cpp_is_asked_where_it_follows_schemas(api):
    def llama(seen):
        body = says("chat", PARIS) if "response_format" in seen.body else says(api, "Paris is a city.")
        return Answer(body, headers={"server": "llama.cpp"})

    async with Agent(llm=llm(api, fake := Fake(llama))) as agent:
        for _ in range(2):
            assert (await agent.run("hi", output_type=City)).name == "Paris"
        assert await agent.run("hi") == "Paris is a city."
    assert [seen.url.partition("/v1/")[2] for seen in fake.requests] == [api, *["chat/completions"] * 2, api]
