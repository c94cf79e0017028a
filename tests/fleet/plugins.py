"""What the tests' agents are made of. Other processes import it too, and report through files."""

import json
import os
from datetime import date
from pathlib import Path

import anyio
from pydantic import BaseModel, field_validator

from openagents import Context, ProviderError, Refused, Reply, ToolCall, Usage


class Booking(BaseModel):
    day: date
    seats: int

    @field_validator("seats")
    @classmethod
    def fits(cls, seats):
        if seats > 9:
            raise ValueError("at most 9 seats")
        return seats


class OverQuota(Refused):
    def __init__(self, used):
        super().__init__(f"{used} used")
        self.used = used


def note(path, **fields):
    with open(path, "a") as file:
        file.write(json.dumps({"pid": os.getpid(), **fields}) + "\n")


def notes(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()] if Path(path).exists() else []


def ask(tool, **params):
    """The message that makes `model` call a tool."""
    return json.dumps({"tool": tool, "params": params}, default=str)


async def model(request):
    """Calls the tool that a JSON message names and answers with its result. Other messages are commands or echoed."""
    last, usage = request.messages[-1], Usage(input_tokens=3, output_tokens=2)
    if "loop" in (message.text for message in request.messages):
        return Reply(tool_calls=[ToolCall("whoami")], finish_reason="tool_calls")
    if last.role == "tool" and request.output_schema:
        return Reply('{"day": "2030-01-02", "seats": 2}', usage=usage)
    if last.role == "tool":
        return Reply(last.text, usage=usage)
    if last.text.startswith('{"tool"'):
        return Reply(tool_calls=[ToolCall(**json.loads(last.text))], finish_reason="tool_calls", usage=usage)
    if request.output_schema:
        return Reply('{"day": "2030-01-02", "seats": 2}' if "invalid" in last.text else last.text)
    match last.text:
        case "outage":
            raise ProviderError("the model is down", status=503, retry_after=7.5)
        case "quota":
            raise OverQuota(12)
        case "noise":
            return Reply(os.urandom(3_000_000).hex())
        case "cut noise":
            return Reply(os.urandom(3_000_000).hex(), finish_reason="length")
        case "describe":
            return Reply(json.dumps([[m.text, [a.data for a in m.attachments]] for m in request.messages]))
    return Reply(f"{last.text} after {sum(message.role == 'user' for message in request.messages) - 1}", usage=usage)


async def charge(log: str, context: Context, label: str = "", seconds: float = 0, until: str = "") -> str:
    """Leave a line in the log, and then take some time, or wait for a file."""
    note(log, label=label, session=context.session_id, key=context.idempotency_key)
    try:
        await anyio.sleep(seconds)
        while until and not Path(until).exists():
            await anyio.sleep(0.02)
    except anyio.get_cancelled_exc_class():
        note(log, label="cancelled")
        raise
    return f"charged {label}".strip()


def whoami(context: Context) -> dict:
    return {"pid": os.getpid(), "deps": context.deps}


async def give_deps(job):
    if job.session_id == "no deps":
        raise KeyError("tenant")
    job.deps = f"deps of {job.session_id}"


class Observer:
    events = ("run.completed",)

    def __init__(self, log: str):
        self.log = log

    def handle(self, event):
        note(self.log, session=event.session_id)


def config(dsn, *, store=None, **fields):
    tools = [
        {"id": "charge", "impl": f"{__name__}:charge"},
        {"id": "lookup", "impl": f"{__name__}:charge", "idempotent": True},
        {"id": "refund", "impl": f"{__name__}:charge", "approval": True},
        {"id": "whoami", "impl": f"{__name__}:whoami"},
    ]
    session = {"type": "postgres", "config": {"dsn": dsn, **(store or {})}}
    return {"llm": {"provider": f"{__name__}.model"}, "tools": tools, "session": session, **fields}


def temporal_config(dsn, address, *, options=None, **fields):
    """Each database has a task queue of its own."""
    options = {"address": address, "task_queue": dsn.rpartition("/")[2], **(options or {})}
    return config(dsn, runner={"type": "temporal", "config": options}, **fields)


async def eventually(condition):
    with anyio.fail_after(60):
        while not (value := await anyio.to_thread.run_sync(condition)):
            await anyio.sleep(0.05)
    return value
