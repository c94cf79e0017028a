"""A service with customers and staff. The header X-As says who calls it."""

import json

import anyio

from openagents import Runtime, tool
from openagents.server import Operator, create_app
from tests.server.helpers import client_of

CALLERS = {
    "user": {"tenant": "acme", "user": "ada"},
    "neighbour": {"tenant": "acme", "user": "bob"},
    "operator": Operator("acme-desk", where={"tenant": "acme"}),
    "outsider": Operator("globex-desk", where={"tenant": "globex"}),
    "root": Operator("root"),
}
NAMES = {"user": "tenant=acme, user=ada", "operator": "acme-desk"}
LOCATE = {"name": "locate"}


async def who(request):
    return CALLERS.get(request.headers.get("x-as"))


class Bank:
    """Its model is the mock. `acted` has each tool's name and argument, as it ran."""

    def __init__(self, front=None, config=None, **options):
        self.acted, self.is_waiting, self.gate = [], anyio.Event(), anyio.Event()

        async def refund(cents: int = 5) -> str:
            self.acted.append(("refund", cents))
            return "refunded"

        async def book(cents: int = 5) -> str:
            self.acted.append(("book", cents))
            return "booked"

        async def charge(cents: int = 5) -> str:
            self.acted.append(("charge", cents))
            raise TimeoutError

        async def webhook() -> str:
            raise AssertionError("its result comes from outside")

        async def wait() -> str:
            self.is_waiting.set()
            await self.gate.wait()
            return "waited"

        tools = [tool(refund, approval=True), tool(book, approval=True, approver="user"), tool(webhook, external=True)]
        agents = [
            {"id": "front", "llm": "mock", "tools": [*tools, charge, wait, "ask_user"], **(front or {})},
            {"id": "internal", "llm": "mock"},
        ]
        self.runtime = Runtime.from_config({"agents": agents, **(config or {})})
        self.app = create_app(self.runtime, **{"authenticate": who, **options})

    def client(self, role):
        http = client_of(self.app)
        http.headers["x-as"] = role
        return http

    async def say(self, text, role="user", **fields):
        body = {"input_text": text, "session_id": "s", "agent_id": "front", **fields}
        answer = await self.client(role).post("/v1/runs", json=body)
        assert answer.is_success, answer.text
        return answer.json()

    async def paused_at(self, tool_name):
        """The id of a call that the user's session now waits for."""
        argument = "Which?" if tool_name == "ask_user" else ""
        [call] = (await self.say(f"/tool {tool_name} {argument}", tools=[LOCATE]))["calls"]
        return call["id"]

    async def stored(self):
        """All that a refused request must leave as it was."""
        sessions = await self.runtime.sessions()
        return [*self.acted], {each.session_id: await self.runtime.records(each.session_id) for each in sessions}

    async def inputs(self, session_id="s"):
        return [turn.input for turn in await self.runtime.transcript(session_id)]

    async def deciders(self):
        return [
            json.loads(record.data)["by"] for record in await self.runtime.records("s") if record.kind == "decision"
        ]


def ag_ui(text=None, thread="s", message_id="m", **fields):
    messages = [{"id": message_id, "role": "user", "content": text}] if text else []
    return {"threadId": thread, "runId": "r", "messages": messages, **fields}


def ai_sdk(text, chat="s", message_id="m", **fields):
    message = {"id": message_id, "role": "user", "parts": [{"type": "text", "text": text}]}
    return {"id": chat, "messages": [message], **fields}


def ai_sdk_reply(call_id, state, **fields):
    part = {"type": "tool-any", "toolCallId": call_id, "state": state, **fields}
    return {"id": "s", "messages": [{"id": "a", "role": "assistant", "parts": [part]}]}
