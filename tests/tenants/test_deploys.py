"""An approval is never spent on a call that a deploy has changed."""

import pytest
from pydantic import BaseModel

from openagents import Agent, ReplayError, registry
from openagents.testing import call, scripted

pytestmark = pytest.mark.anyio


class Payee(BaseModel):
    name: str
    country: str = "NO"


class PayeeWithFee(Payee):
    fee: int = 500


class PayeeElsewhere(Payee):
    country: str = "SE"


def released(cents: int, payee: Payee):
    return f"paid {cents} in {payee.country}"


def renamed(amount: int, payee: Payee): ...
def with_required(cents: int, payee: Payee, reference: str): ...
def with_fee(cents: int, payee: Payee, fee: int = 500): ...
def with_nested_fee(cents: int, payee: PayeeWithFee): ...


def with_other_default(cents: int, payee: PayeeElsewhere):
    return released(cents, payee)


async def paused():
    store = registry.get("session_store", "in_memory").target()

    def deploy(function, *lines):
        tools = [{"id": "pay", "impl": function, "approval": True}] if function else []
        return Agent(llm=scripted(*lines, lambda request: request.messages[-1].text), tools=tools, session=store)

    result = await deploy(released, call("pay", cents=1, payee={"name": "A"})).run_detailed("go", session_id="s")
    return deploy, result.calls[0]


@pytest.mark.parametrize("changed", [renamed, with_required, with_fee, with_nested_fee, None])
@pytest.mark.parametrize("way_out", ["restore", "deny"])
async def test_the_call_stays_pending(changed, way_out):
    deploy, pending = await paused()
    agent = deploy(changed)
    with pytest.raises(ReplayError, match="still pending"):
        await agent.resume("s", {pending.id: True})
    assert (await agent.run_detailed(session_id="s")).calls == (await agent.runtime.session("s")).calls == [pending]
    if way_out == "restore":
        assert await deploy(released).resume("s", {pending.id: True}) == "paid 1 in NO"
    else:
        assert "denied" in await agent.resume("s", {pending.id: False})


async def test_an_edit_must_spell_out_a_new_parameter():
    deploy, pending = await paused()
    with pytest.raises(ReplayError, match="fee"):
        await deploy(with_fee).resume("s", {pending.id: {"approved": True, "params": pending.params}})
    edit = {"approved": True, "params": pending.params | {"fee": 0}}
    assert '"fee": 0' in await deploy(with_fee).resume("s", {pending.id: edit})


async def test_a_nested_default_is_held_to_what_was_shown():
    deploy, pending = await paused()
    assert await deploy(with_other_default).resume("s", {pending.id: True}) == "paid 1 in NO"
