"""A caller's view of a run on a worker: its events and its result, read from the shared journal."""

import json
import os
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import partial
from itertools import count
from typing import Any

import anyio
from anyio.to_thread import run_sync

from openagents import Event, Job, Message, Record, RunResult, SessionStore, StoreError, ToolCall, Usage
from openagents.builtins.runners.temporal import wire

POLL_S = 0.1
_sequence = count()


class RunJournal:
    """`is_temporary` marks the session that was made for a job that had none."""

    def __init__(self, store: SessionStore, job: Job, is_temporary: bool) -> None:
        self.session_id, self.is_temporary = job.session_id or "", is_temporary
        self._store, self._job, self._run_id = store, job, job.run_id
        self._records: list[Record] = []
        self._begin: dict[str, Any] = {}
        self._told = -1  # the position up to which the listener has been told
        self._started = False

    @asynccontextmanager
    async def following(self) -> AsyncIterator[None]:
        """Give the job's listener an event for each record that is written meanwhile."""
        # Even with no listener: a store that cannot be read should fail before the run, and not after it.
        if last := await run_sync(self._store.last, self.session_id, abandon_on_cancel=True):
            self._told = last.position
            if self._run_id is None and last.kind != "end":
                self._run_id = last.run_id
        try:
            async with anyio.create_task_group() as tasks:
                if self._job.listener and self._run_id is not None:
                    tasks.start_soon(self._poll)
                yield
                tasks.cancel_scope.cancel()
        except BaseExceptionGroup as group:
            raise group.exceptions[0] from group.exceptions[0].__cause__

    async def _poll(self) -> None:
        seen = self._told
        while True:
            await anyio.sleep(POLL_S)
            with suppress(StoreError):  # the run may yet succeed, and `finish` catches up
                last = await run_sync(self._store.last, self.session_id, abandon_on_cancel=True)
                if last and last.position != seen:
                    await self._catch_up()
                    seen = last.position

    async def _catch_up(self) -> None:
        read = partial(self._store.read, self.session_id, run_id=self._run_id)
        self._records = await run_sync(read, abandon_on_cancel=True)
        self._begin = json.loads(self._records[0].data) if self._records else {}
        for record in self._records:
            if self._job.listener and record.position > self._told:
                self._told = record.position
                self._tell(record.kind, json.loads(record.data))

    async def finish(self, outcome: dict[str, Any]) -> RunResult[Any]:
        """The result, with its output as JSON. Raises the run's error."""
        self._run_id = outcome.get("run_id", self._run_id)
        if "error" in outcome:
            error = wire.as_error(outcome["error"])
            with suppress(StoreError):
                if self._job.listener and self._run_id is not None:
                    await self._catch_up()
                await self._forget(outcome)
            if self._started:
                self._emit("run.failed", {"error": str(error), "error_type": type(error).__name__} | self._totals(None))
            raise error
        await self._catch_up()
        if not self._records:
            raise StoreError(
                f"A worker finished run {self._run_id!r}, but it is not in this process's session store. "
                "Callers and workers must share one store, and each config needs its own task_queue."
            )
        run_id = outcome["run_id"]
        if paused := outcome.get("paused"):
            pending = (json.loads(record.data)["call"] for record in self._records if record.kind == "pending")
            gated = {call["id"]: ToolCall(**call) for call in pending}
            calls = [gated[call_id] for call_id in paused["calls"]]
            usage, messages = Usage(**paused["usage"]), [*map(Message.parse, paused["messages"])]
            return RunResult(None, "paused", usage, messages, run_id, self.session_id, calls, self._records)
        end = json.loads(self._records[-1].data)
        await self._forget(outcome)
        usage, messages = Usage(**end["usage"]), [*map(Message.parse, end["messages"])]
        session_id = None if self.is_temporary else self.session_id
        return RunResult(end["output"], "completed", usage, messages, run_id, session_id, [], self._records)

    async def _forget(self, outcome: dict[str, Any]) -> None:
        if self.is_temporary and outcome["attempt"] == 1:  # or an earlier one may yet wake up, and need the journal
            with suppress(StoreError):  # its workflow tries again before it ends
                await run_sync(forget, self._store, self.session_id)

    def announce(self, result: RunResult[Any]) -> None:
        """The last events of a run that completed or paused."""
        if result.status == "paused":
            self._emit("run.paused", {"calls": result.calls} | self._totals(result.usage))
            return
        if text := result.messages[-1].text:
            self._emit("model.delta", {"text": text})
        self._emit("run.completed", {"output": result.output} | self._totals(result.usage))

    def _totals(self, usage: Usage | None) -> dict[str, Any]:
        if usage is None:
            usage = Usage(tool_calls=sum(record.kind == "start" for record in self._records))
            for record in self._records:
                if record.kind == "ask":
                    usage.add(Usage(**json.loads(record.data)["reply"].get("usage", {})))
        return {"usage": usage, "duration_ms": (json.loads(self._records[-1].data)["at"] - self._begin["at"]) * 1000}

    def _tell(self, kind: str, data: dict[str, Any]) -> None:
        if not self._started:
            self._started = True
            opening = {"input": self._begin["message"].get("text", ""), "resumed": kind != "begin"}
            self._emit("run.started", opening, data)
        call, timing = data.get("call", {}), {"duration_ms": data.get("ms")}
        named = {"call_id": call.get("id"), "tool": call.get("tool")}
        match kind:
            case "ask":
                reply = data["reply"]
                self._emit("model.completed", timing | {
                    "provider": data["provider"], "model": data["model"] or "", "text": reply.get("text", ""),
                    "tool_calls": [ToolCall(**item) for item in reply.get("tool_calls", ())],
                    "usage": Usage(**reply.get("usage", {})), "finish_reason": reply.get("finish_reason", "stop"),
                }, data)  # fmt: skip
            case "start" | "pending":
                name = "tool.started" if kind == "start" else "approval.requested"
                self._emit(name, named | {"params": call.get("params", {})}, data)
            case "result" if data["error"] is None:
                self._emit("tool.completed", named | timing | {"result": data["result"]}, data)
            case "result":
                self._emit("tool.failed", named | timing | {"error": data["error"], "error_type": "ToolError"}, data)
            case "decision":
                self._emit("approval.decided", {key: value for key, value in data.items() if key != "at"}, data)

    def _emit(self, name: Any, data: Any, record: dict[str, Any] | None = None) -> None:
        if self._job.listener:
            record, nonce = record or {}, self._begin["nonce"]
            key = "" if name.startswith("run.") else record.get("key", "")
            session_id = None if self.is_temporary and name != "run.paused" else self.session_id
            self._job.listener(Event(
                name, session_id, self._run_id or "", data, next(_sequence), record.get("at") or time.time(),
                self._begin["agent_id"], nonce + key, nonce + key.rpartition("/")[0] if key else None,
            ))  # fmt: skip


def forget(store: SessionStore, session_id: str) -> bool:
    """Delete a temporary session, unless it paused and so was named to the caller. False if it is in use."""
    if store.last(session_id) is None or store.read(session_id, kind="pending"):
        return True
    owner = os.urandom(12).hex()
    if not store.acquire(session_id, owner):
        return False
    try:
        store.delete(session_id, owner)
    finally:
        store.release(session_id, owner)
    return True
