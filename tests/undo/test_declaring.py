"""`reconcile` and `undo` take what they name, and are checked at load."""

import json
from datetime import date
from uuid import UUID, uuid4

import pytest
from pydantic import BaseModel, Field

from openagents import Agent, ConfigError, Runtime, Tool, tool, toolset

pytestmark = pytest.mark.anyio


class Ticket(BaseModel):
    seat: str
    day: date


async def undone_by(agent, command):
    await agent.run(f"/tool {command}", session_id="s")
    return await agent.runtime.rewind("s", 0, undo=True)


async def test_arguments_and_the_result_come_typed_and_with_their_defaults():
    seen = []

    def release(day, seat, result: Ticket, params):
        seen.extend([day, seat, result, params])

    @tool(undo=release)
    def reserve(day: date, seat: str = "1A") -> Ticket:
        return Ticket(seat=seat, day=day)

    day = date(2030, 1, 2)
    assert await undone_by(Agent(llm="mock", tools=[reserve]), 'reserve {"day": "2030-01-02"}') == []
    assert seen == [day, "1A", Ticket(seat="1A", day=day), {"day": day, "seat": "1A"}]


@pytest.mark.parametrize(
    ("option", "function", "fault"),
    [
        (
            "undo",
            lambda ordr: None,
            'undo of "pay" takes "ordr", which is no argument of that tool. Did you mean "order"',
        ),
        ("undo", lambda order, memo="": None, 'takes "memo"'),
        ("undo", lambda **rest: None, r'takes "\*\*rest"'),
        ("undo", tool(reconcile=lambda cents: None)(lambda order: None), 'takes "cents"'),
        ("reconcile", lambda result: None, 'reconcile of "pay" takes "result"'),
        ("reconcile", True, "must be a function"),
        ("undo", "no_such_module:refund", "no_such_module"),
    ],
)
def test_a_function_that_could_never_be_called_is_refused_at_load(option, function, fault):
    def pay(order: int):
        pass

    with pytest.raises(ConfigError, match=fault):
        Agent(llm="mock", tools=[{"impl": pay, option: function}])


def test_an_argument_named_result_is_not_taken_for_the_result():
    with pytest.raises(ConfigError, match="Rename that argument"):
        Agent(llm="mock", tools=[{"id": "score", "impl": lambda result: None, "undo": lambda result: None}])


async def test_json_names_them_by_their_paths(tmp_path):
    (tmp_path / "till.py").write_text(
        "ledger = []\n"
        "def pay(order: int):\n    ledger.append(order)\n    raise TimeoutError\n"
        "def was_paid(order):\n    return 'receipt'\n"
        "def refund(order, result):\n    assert result == 'receipt'\n    ledger.remove(order)\n"
    )
    pay = {"impl": "till:pay", "reconcile": "till:was_paid", "undo": "till:refund"}
    (tmp_path / "agent.json").write_text(json.dumps({"llm": "mock", "tools": [pay]}))
    runtime = Runtime.from_config(tmp_path / "agent.json")
    assert await runtime.run("/tool pay 7", session_id="s") == "receipt"
    assert len((await runtime.rewind("s", 0, undo=True)).undone) == 1


async def test_a_class_has_them_as_methods():
    basket = []

    class Add:
        name = "add"

        def invoke(self, item: str):
            basket.append(item)

        def undo(self, item):
            basket.remove(item)

    assert await undone_by(Agent(llm="mock", tools=[Add]), "add tea") == [] and basket == []


async def test_a_toolsets_method_names_another_and_one_called_undo_is_only_a_tool():
    items = []

    class Basket:
        def _remove(self, item):
            items.remove(item)

        @tool(undo=_remove)
        def add(self, item: str):
            items.append(item)

        def undo(self, steps: int):
            return "stepped back"

    agent = Agent(llm="mock", tools=[toolset(Basket())])
    assert await undone_by(agent, "add tea") == [] and items == []
    assert await agent.run("/tool undo 1") == "stepped back"


async def test_a_tool_made_from_a_schema_has_them_too():
    async def invoke(params, context):
        return "made"

    seen = []
    schema = {"type": "object", "properties": {"title": {"type": "string"}, "draft": {"default": True}}}
    made = Tool("create", "", schema, invoke, undo=lambda title, draft, result: seen.append([title, draft, result]))
    assert await undone_by(Agent(llm="mock", tools=[made]), 'create {"title": "Hi"}') == []
    assert seen == [["Hi", True, "made"]]


@pytest.mark.parametrize("options", [{}, {"idempotent": True}])
async def test_what_a_call_saved_before_it_acted_is_given_to_both_and_never_to_the_model(options):
    prices = {"tea": 3}

    def was_set(item, cents, saved: int | None):
        assert saved == 3
        return "set"

    def set_back(item, saved: int):
        prices[item] = saved

    @tool(reconcile=was_set, undo=set_back, **options)
    async def set_price(item: str, cents: int, context):
        await context.save(prices[item])
        prices[item] = cents
        raise TimeoutError

    agent = Agent(llm="mock", tools=[set_price])
    assert await agent.run('/tool set_price {"item": "tea", "cents": 4}', session_id="s") == "set"
    assert await agent.runtime.rewind("s", 0, undo=True) == [] and prices == {"tea": 3}


@pytest.mark.parametrize("fault", [None, TimeoutError])
async def test_both_get_the_defaults_that_the_call_ran_with(fault):
    class Payment(BaseModel):
        cents: int
        reference: UUID = Field(default_factory=uuid4)

    bank = {}

    @tool(reconcile=lambda payments: bank[payments[0].reference], undo=lambda payments: bank.pop(payments[0].reference))
    def pay(payments: list[Payment]):
        bank[payments[0].reference] = "paid"
        if fault:
            raise fault

    agent = Agent(llm="mock", tools=[pay])
    assert await undone_by(agent, 'pay {"payments": [{"cents": 5}]}') == [] and bank == {}


async def test_a_synchronous_tool_saves_without_awaiting():
    seen = []

    @tool(undo=lambda saved: seen.append(saved))
    def change(context):
        context.save("as it was")

    assert await undone_by(Agent(llm="mock", tools=[change]), "change {}") == [] and seen == ["as it was"]


def test_an_undo_that_could_never_run_is_refused():
    with pytest.raises(ConfigError, match="is read_only, so its undo"):
        Agent(llm="mock", tools=[{"id": "look", "impl": lambda: None, "read_only": True, "undo": lambda: None}])
