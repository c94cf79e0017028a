"""A payment that takes effect and is never answered, and a model that does not give up."""

import anyio

from openagents import Agent, Reply, ToolCall


class Bank:
    """The first `lost` payments are made, and their answers lost."""

    name = "pay"

    def __init__(self, lost=1):
        self.lost, self.paid, self.keys = lost, [], []

    async def invoke(self, cents: int, context, memo: str = "") -> str:
        self.paid.append(cents)
        self.keys.append(context.idempotency_key)
        if len(self.paid) <= self.lost:
            raise TimeoutError
        return f"receipt {len(self.paid)}"


class Insistent:
    """Pays the amount in the message, and again while the outcome is unknown. Then it repeats the last result."""

    def __init__(self, rewords=False):
        self.rewords, self.requests = rewords, []

    async def complete(self, request):
        self.requests.append(request)
        last = request.messages[-1]
        said = next(x.text for x in reversed(request.messages) if x.role == "user").split()[-1]
        if said.isdecimal() and (last.role == "user" or "unknown" in last.text):
            memo = {"memo": f"try {len(self.requests)}"} if self.rewords else {}
            return Reply(tool_calls=[ToolCall("pay", {"cents": int(said), **memo})])
        return Reply(last.text)

    @property
    def read(self):
        return "\n".join(message.text for message in self.requests[-1].messages)


def teller(bank, llm=None, **fields):
    return Agent(llm=llm or Insistent(), tools=[bank], **fields)


async def in_doubt(agent, session_id="s"):
    """The session's calls in doubt, which the listing must agree with."""
    calls = (await agent.runtime.session(session_id)).in_doubt
    listed = {info.session_id: info.in_doubt for info in await agent.runtime.sessions(in_doubt=True)}
    assert listed.get(session_id, []) == calls
    return calls


async def cut_off(store, text="100", **options):
    """Leaves a run whose payment was made, and has no result. Returns its idempotency key."""
    keys = []

    async def pay(cents: int, context, memo: str = ""):
        keys.append(context.idempotency_key)
        scope.cancel()
        await anyio.sleep_forever()

    with anyio.CancelScope() as scope:
        await teller({"impl": pay, **options}, session=store).run(text, session_id="s")
    return keys[0]
