import pytest

from openagents import Agent, Tool, ToolSpec, toolset
from openagents.testing import call, replay, scripted

pytestmark = pytest.mark.anyio


def pay(amount: int) -> str:
    return f"paid {amount}"


def renamed(cents: int) -> str:
    raise AssertionError("a tool ran")


def widened(amount: float, note: str = "") -> str:
    raise AssertionError("a tool ran")


class Till:
    def pay(self, amount: int) -> str:
        raise AssertionError("a tool ran")


class Remote:
    def tools(self):
        return [Tool("pay", "", {"type": "object", "required": ["currency"]}, renamed)]


def having(*tools):
    return Agent(llm=scripted(), tools=list(tools))


@pytest.mark.parametrize("approval", [False, True])
async def test_a_recorded_call_is_held_to_todays_tool(approval):
    llm = scripted([call("pay", amount="much"), call("missing")], call("pay", amount=5), "Paid.")
    result = await Agent(llm=llm, tools=[{"impl": pay, "approval": approval}]).run_detailed("Pay", session_id="s")
    for tool in ({"id": "pay", "impl": widened, "approval": approval}, toolset(Till())):
        replay(result.records, having(tool), strict=True)
    for tools, words in [
        ([], "no such tool"),
        ([{"id": "pay", "impl": renamed}], "no longer takes.*cents"),
        ([Remote()], "no longer takes.*currency"),
    ]:
        with pytest.raises(AssertionError, match=rf"(?s)pay\(amount=5\): .*{words}"):
            replay(result.records, having(*tools), strict=True)


async def test_each_call_is_held_to_the_agent_that_made_it():
    def team(front, back, llm="mock"):
        return Agent(llm=llm, tools=front, handoffs=[Agent(id="billing", llm="inherit", tools=back)])

    llm = scripted(call("transfer_to_billing"), call("pay", amount=5), call("locate"))
    result = await team([], [pay], llm).run_detailed("Pay", session_id="s", tools=[ToolSpec("locate", "", {})])
    assert replay(result.records, team([], [pay]), strict=True).calls == result.calls
    with pytest.raises(AssertionError, match='"billing" has no such tool'):
        replay(result.records, team([pay], []), strict=True)
