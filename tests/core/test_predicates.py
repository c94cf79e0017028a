"""No call runs unapproved when its predicate could not see the argument that it names."""

import json
import math
from dataclasses import dataclass
from decimal import Decimal
from functools import partial

import anyio
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel

from openagents import Agent, ConfigError, Context, Final, Tool, toolset
from openagents.testing import call, scripted

pytestmark = pytest.mark.anyio

PROPERTIES = {"command": {"type": "string"}, "amount": {"type": "number"}, "force": {"type": "boolean"}}
KINDS = ["typed", "keywords", "raw", "no schema", "toolset", "object"]
ONE_KIND_BY_DEFAULT = [KINDS[0], *(pytest.param(kind, marks=pytest.mark.real) for kind in KINDS[1:])]


def shell(kind, ran, properties=PROPERTIES):
    """The same tool, written in each of the ways that there are."""
    schema = {"type": "object", "properties": properties}

    async def run(command: str = "", amount: float = 0, force: bool = False):
        ran.append({"command": command, "amount": amount, "force": force})

    async def keywords(**arguments):
        ran.append(arguments)

    class Bare:
        name = "run"

        async def invoke(self, params, context):
            ran.append(params)

    class Raw(Bare):
        parameters = schema

    class Many:
        async def tools(self):
            return [Tool("run", "", schema, Bare().invoke)]

    keywords.__name__ = "run"
    holder = type("Holder", (), {"run": staticmethod(run)})()
    return dict(zip(KINDS, [run, keywords, Raw, Bare, Many, toolset(holder)], strict=True))[kind]


async def verdict(impl, approval, params):
    llm = scripted(call("run", **params), "done")
    try:
        agent = Agent(llm=llm, tools=[{"impl": impl, "approval": approval}])
    except ConfigError as error:
        assert "approval predicate" in str(error)
        return "refused"
    if (await agent.run_detailed("go")).status == "paused":
        return "paused"
    reply = llm.requests[-1].messages[-1]
    return "invalid" if reply.is_error and "Invalid arguments" in reply.text else "ran"


class Rules:
    def over(self, amount, limit=100):
        return amount > limit

    def is_large(self, amount):
        return amount > 100

    async def __call__(self, amount, /):
        return amount > 100


def typed_context(run: Context, amount):
    return run.input_text == "go" and amount > 100


@pytest.mark.parametrize("kind", ONE_KIND_BY_DEFAULT)
async def test_a_predicate_that_cannot_see_lets_nothing_through(kind):
    for index, predicate in enumerate(
        [
            lambda c: "rm" in c,
            lambda c: c == "rm x",
            lambda c, context: len(c) > 3,
            lambda c: str(c).startswith("rm"),
            lambda data: "rm" in data,
            lambda comand: "rm" in comand,
            lambda comand="": "rm" in comand,
            lambda comand, /: "rm" in comand,
            lambda forse: forse is True,
            lambda amount, comand="": "rm" in comand,
            lambda *, context, cmd="": "rm" in cmd,
            lambda params: "rm" in params.get("comand", ""),
            lambda *args: "rm x" in args,
            lambda **kw: "rm" in kw.get("comand", ""),
            lambda comand="", **kw: "rm" in comand,
        ]
    ):
        params = {"command": "rm x", "amount": 1, "force": True}
        assert await verdict(shell(kind, []), predicate, params) in ("paused", "refused"), index


@pytest.mark.parametrize("kind", ONE_KIND_BY_DEFAULT)
async def test_a_predicate_that_can_see_decides(kind):
    for index, predicate in enumerate(
        [
            lambda amount: amount > 100,
            lambda params: params["amount"] > 100,
            lambda params: params.get("amount", 0) > 100 or not params.get("command"),
            lambda params: 500 in params.values(),
            lambda params: not params.keys() & {"command"} or dict(params)["amount"] > 100,
            lambda params, context: context.input_text == "strict" or params["amount"] > 100,
            lambda params: "500" in json.dumps(params),
            lambda amount, params: amount > 100 and params["command"] == "ls",
            Rules().is_large,
            Rules(),
            partial(Rules().over, limit=200),
            typed_context,
        ]
    ):
        got = [await verdict(shell(kind, []), predicate, {"command": "ls", "amount": n}) for n in (5, 500)]
        assert got == ["ran", "paused"], index


@pytest.mark.parametrize("kind", KINDS)
async def test_no_parameter_is_guessed_at(kind):
    async def ask(predicate):
        return await verdict(shell(kind, []), predicate, {"command": "ls", "amount": 5})

    is_known_at_load = kind in ("typed", "raw")
    for predicate in [Rules().over, lambda p: p["amount"] > 100, lambda args: args.get("amount") > 100]:
        assert await ask(predicate) == ("refused" if is_known_at_load else "paused")
    for predicate in [lambda **kw: kw["amount"] > 100, lambda amount, *rest: amount > 100]:
        assert await ask(predicate) == "refused"


@pytest.mark.parametrize("kind", ["keywords", "raw", "no schema", "toolset"])
async def test_tools_that_get_the_arguments_as_they_came(kind):
    async def ask(predicate, **params):
        return await verdict(shell(kind, []), predicate, params)

    has_schema = kind in ("raw", "toolset")  # without one, an absent key cannot be told from a misspelt one
    assert await ask(lambda params: "force" in params, command="ls") == ("ran" if has_schema else "paused")
    assert await ask(lambda params: "force" in params, command="ls", force=True) == "paused"
    assert await ask(lambda params, context: context.input_text == "strict" and params["force"], command="ls") == "ran"
    assert await ask(lambda amount: "9" in amount, command="ls") == "paused"
    assert await ask(lambda amount=0: amount == 500, command="ls") == "paused"
    # The model cannot supply what belongs to the predicate.
    assert await ask(lambda args: args["amount"] > 100, amount=500, args={"amount": 1}) != "ran"
    assert await ask(Rules().over, amount=500, limit=1000) != "ran"
    assert await ask(partial(Rules().over, limit=100), amount=500, limit=1000) == "paused"
    assert await ask(lambda amount: float(amount) > 100, amount="NaN") in ("paused", "invalid")


async def test_a_predicate_sees_what_a_server_would_make_of_the_arguments():
    server = shell("toolset", [], {"amount": {"type": "number", "default": 500}, "force": {"type": "boolean"}})
    assert await verdict(server, lambda params: params.get("amount", 0) > 100, {}) == "paused"
    assert await verdict(server, lambda amount=0: amount > 1000, {}) == "ran"
    assert await verdict(server, lambda force: force is True, {"force": "true"}) == "paused"


async def test_a_toolsets_own_approval_is_lost_only_on_purpose():
    async def invoke(params, context): ...

    class Many:
        approval = False

        def tools(self):
            return [
                Tool("run", "", {"properties": {"path": {}}}, invoke, approval=True),
                Tool("pay", "", {"properties": {"amount": {}}}, invoke),
            ]

    got = [await verdict(Many, approval, {"path": "a"}) for approval in (None, lambda params: False, False)]
    assert got == ["paused", "paused", "ran"]


async def test_one_predicate_serves_tools_with_different_arguments():
    class Bank:
        def run(self, account: str): ...
        def pay(self, amount: int): ...

    assert await verdict(toolset(Bank()), lambda params: params.get("amount", 0) > 100, {"account": "a"}) == "ran"


async def test_a_built_tool_may_be_offered_again():
    built = []

    class Again:
        def tools(self):
            return built

    def keep(context):
        built.extend(context.tools.values())
        return Final("")

    server = shell("toolset", [], {"force": {"type": "boolean", "default": False}})
    await Agent(llm="mock", pattern=keep, tools=[{"impl": server, "approval": lambda params: "force" in params}]).run(
        "go"
    )
    assert [await verdict(Again, None, params) for params in ({}, {"force": True})] == ["ran", "paused"]


class Line(BaseModel):
    price: float
    cap: float = math.inf


@dataclass
class Tip:
    size: float


@pytest.mark.parametrize("bad", ["NaN", "-inf", " Infinity", math.nan, math.inf])
async def test_numbers_must_be_finite(bad):
    def run(
        amount: float = math.inf, exact: Decimal = 0, lines: list[Line] = (), tip: Tip | None = None, note: str = ""
    ):
        pass

    for params in ({"amount": bad}, {"exact": bad}, {"lines": [{"price": bad}]}, {"tip": {"size": bad}}):
        assert await verdict(run, None, params) == "invalid"
    assert await verdict(run, None, {"note": str(bad), "lines": [{"price": 1}]}) == "ran"
    nested = {"rows": {"type": "array", "items": {"anyOf": [{"type": "number"}, {"type": "null"}]}}, **PROPERTIES}
    for kind in ("raw", "toolset"):
        for params in ({"amount": bad}, {"rows": [1, bad]}):
            assert await verdict(shell(kind, [], nested), None, params) == "invalid"
        assert await verdict(shell(kind, []), lambda command: False, {"command": str(bad)}) == "ran"


TESTS = {"command": "'rm' in {}", "amount": "{} == 500", "force": "{} is True"}
DEFAULTS = {"command": "''", "amount": "0", "force": "False"}
FORMS = [
    ("{name}", "{name}"),
    ("{name}, /", "{name}"),
    ("*, {name}", "{name}"),
    ("{name}={default}", "{name}"),
    ("context, {name}={default}", "{name}"),
    ("params", "params['{name}']"),
    ("params", "params.get('{name}', {default})"),
]


@pytest.mark.real
@settings(max_examples=120, derandomize=True, deadline=None, database=None)
@given(
    kind=st.sampled_from(KINDS),
    form=st.sampled_from(FORMS),
    meant=st.sampled_from(sorted(TESTS)),
    dropped_letter=st.none() | st.integers(0, 4),
    is_async=st.booleans(),
    params=st.fixed_dictionaries(
        {},
        optional={
            "command": st.sampled_from(["rm x", "ls"]),
            "amount": st.sampled_from([500, 5]),
            "force": st.booleans(),
        },
    ),
    backend=st.sampled_from(["asyncio", "trio"]),
)
def test_whatever_runs_was_harmless_by_the_rule_that_was_meant(
    kind, form, meant, dropped_letter, is_async, params, backend
):
    name = meant if dropped_letter is None else meant[:dropped_letter] + meant[dropped_letter + 1 :]
    signature, value = (part.format(name=name, default=DEFAULTS[meant]) for part in form)
    scope, ran = {}, []
    exec(f"{'async ' * is_async}def predicate({signature}): return {TESTS[meant].format(value)}", scope)
    got = anyio.run(verdict, shell(kind, ran), scope["predicate"], params, backend=backend)
    is_harmful = params.get(meant) in ("rm x", 500, True)
    assert not (ran and is_harmful)
    may_be_a_setting = kind in ("keywords", "no schema") and "=" in signature
    if name == meant and meant in params and not may_be_a_setting:
        assert got == ("paused" if is_harmful else "ran")
