"""A caller's view of a run on a worker: its result, read from the shared journal."""

import os
from typing import Any

from openagents import Message, RunResult, SessionStore, StoreError, Usage
from openagents.journal import EventRelay, Pending


async def read_result(relay: EventRelay, outcome: dict[str, Any], session_id: str) -> RunResult[Any]:
    """Of a run that completed or paused. Its output is JSON."""
    log = await relay.log(outcome["run_id"], outcome.get("nonce"))
    if log is None:
        raise StoreError(
            f"A worker finished run {outcome['run_id']!r}, but it is not in this process's session store. "
            "Callers and workers must share one store, and each config needs its own task_queue."
        )
    if paused := outcome.get("paused"):
        calls = [log.gated[call_id].shown() for call_id in paused["calls"]]
        usage = Usage(**paused["usage"])
        messages = [*map(Message.parse, paused["messages"])]
        return RunResult(None, "paused", usage, messages, log.run_id, session_id, calls, log.records, log.agent_id)
    turn = log.as_turn()
    return RunResult(
        turn.output, "completed", log.usage(), turn.messages, log.run_id, session_id, [], log.records, log.agent_id
    )


def forget(store: SessionStore, session_id: str) -> bool:
    """Delete a temporary session, unless it paused and so was named to the caller. False if it is in use."""
    if store.last(session_id) is None or store.read(session_id, kind=Pending.kind):
        return True
    owner = os.urandom(12).hex()
    if not store.acquire(session_id, owner):
        return False
    try:
        store.delete(session_id, owner)
    finally:
        store.release(session_id, owner)
    return True
