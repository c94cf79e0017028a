"""What a front end's request means in its session. The history that it resends is never believed.

A run's id begins with the id of its user's message, so the journal alone says whether a message is new. A message that
joins a waiting run has that id in its `Steer` record instead.
"""

import hashlib
import threading
from collections.abc import Hashable
from contextlib import suppress
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import anyio
from starlette.requests import Request

from openagents import OpenAgentsError, Run, Runtime, SessionInfo, SessionPaused, journal
from openagents.journal import Pending, RunLog
from openagents.server.callers import caller_of
from openagents.server.client_tools import check_names
from openagents.server.errors import HTTPError, public
from openagents.server.frontend_decisions import decide, decide_before_message, may_decide
from openagents.server.frontend_index import Found, Joining, MessageIndex, message_id_of
from openagents.server.frontend_request import SentMessage, Submission
from openagents.server.session_ids import check_chosen
from openagents.server.started import Following, start

_locks: WeakValueDictionary[Hashable, anyio.Lock] = WeakValueDictionary()


class Finishing(NamedTuple):
    """The `run` that a request's decisions have set going. Its message is yet to be sent, as `next_run_id`."""

    run: Run[Any]
    next_run_id: str


async def submit(runtime: Runtime, request: Request, submission: Submission) -> Run[Any] | Finishing:
    """Do what the request asks, unless that is done already. After a `Finishing`, the caller must `send_after` it."""
    await check_chosen(runtime, caller_of(request), submission.session_id)
    # A request's twin must find its run begun, and a client that leaves must not part a stop from its new run.
    async with _lock_of(runtime, request, submission):
        with anyio.CancelScope(shield=True):
            info = await runtime.session(submission.session_id)
            if submission.said:
                shown = await _say(runtime, request, submission, submission.said, info)
            else:
                shown = await decide(runtime, request, submission, info)
    return shown


async def send_after(
    runtime: Runtime, request: Request, submission: Submission, finishing: Finishing, following: Following
) -> Run[Any]:
    """Send the message once that run rests, even if the client has left.

    The client cannot have seen what the run has asked for since, so a run that has paused anew is stopped.
    """
    said = submission.said
    assert said
    with anyio.CancelScope(shield=True):
        with suppress(OpenAgentsError):  # a run that has failed is closed by the message
            async for _ in following.events():
                pass
            if (await following.result()).status == "paused":
                await finishing.run.stop()
        async with _lock_of(runtime, request, submission):
            if await runtime.records(submission.session_id, finishing.next_run_id):
                run = await _begun_by_twin(runtime, submission.session_id, finishing.next_run_id, said)
            else:
                run = await _send(request, submission, said, finishing.next_run_id, None)
    return run


def _lock_of(runtime: Runtime, request: Request, submission: Submission) -> anyio.Lock:
    key = threading.get_ident(), id(runtime.config), caller_of(request).key, submission.session_id
    return _locks.setdefault(key, anyio.Lock())


def is_going_on(info: SessionInfo) -> bool:
    return info.status in ("paused", "waiting") or info.detail in ("running", "crashed", "shutdown")


async def _say(
    runtime: Runtime, request: Request, submission: Submission, said: SentMessage, info: SessionInfo | None
) -> Run[Any] | Finishing:
    session_id = submission.session_id
    message_id = message_id_of(said.id)
    index: MessageIndex = request.app.state.message_index
    found = await index.find(runtime, info, [message_id_of(each.id) for each in (said, said.follows) if each])
    named = found.began.get(message_id)
    if info and not named and (joining := found.joined.get(message_id)):
        return await _say_again(runtime, request, submission, said, info, joining)
    run_id = _run_id(message_id, _generation(said, named, info))
    if info and named:
        if await runtime.began_with(session_id, named, said.message):
            if submission.decisions and not await _were_for_earlier_runs(runtime, submission, info, named, found):
                return await decide(runtime, request, submission, info)
            if named == run_id or not _wants_another_answer(said, named, info):
                return await runtime.attach(session_id, named, output_type=Any)
        elif said.intent == "send":
            raise HTTPError(409, f"Message {said.id!r} was sent with other content. Edit it, or give this a new id.")
    if info and await runtime.records(session_id, run_id):  # not the transcript, since a rewound run keeps its id
        return await _begun_by_twin(runtime, session_id, run_id, said)
    await check_names(runtime, [submission.agent_id], {tool.name for tool in submission.tools}, handoffs=False)

    if info and not named:
        insists = _follows_refusal(said, found)
        if earlier := await decide_before_message(runtime, request, submission, info, insists=insists):
            return Finishing(earlier, run_id)
    elif info and info.detail == "running":  # one that no process holds is closed by the write that replaces it
        await (await runtime.attach(session_id, info.run_id)).stop()
    return await _send(request, submission, said, run_id, named)


async def _send(
    request: Request, submission: Submission, said: SentMessage, run_id: str, replacing: str | None
) -> Run[Any]:
    ids = {"agent_id": submission.agent_id, "session_id": submission.session_id, "run_id": run_id}
    inputs = {"input_text": said.message.text, "attachments": said.message.attachments}
    extras = {"history": [*submission.notes.values()], "tools": submission.tools, "replacing": replacing}
    try:
        return await start(request, {**ids, **inputs, **extras})
    except SessionPaused as error:
        refusal = public(error)
        if error.calls and may_decide(request, error.calls):
            refusal.body["error"]["message"] += " To go on without that, send another message."
        raise refusal from None


def _follows_refusal(said: SentMessage, found: Found) -> bool:
    """Whether the client holds, right before this message, another that the session never took."""
    if not (said.follows and (last := found.last_turn)):
        return False
    is_stored = message_id_of(said.follows.id) in found.began
    last_turns_texts = [last.input, *(each.text for each in last.messages if each.role == "user")]
    return not is_stored and said.follows.message.text not in last_turns_texts


async def _were_for_earlier_runs(
    runtime: Runtime, submission: Submission, info: SessionInfo, run_id: str, found: Found
) -> bool:
    """As in the copy of a request whose decisions were taken before its message began that run."""

    async def put_up_in(run_id: str | None) -> set[str]:
        records = await runtime.records(submission.session_id, run_id) if run_id else []
        return {*RunLog(records).gated} if records else set()

    decided = submission.decisions.keys()
    in_background = {call.id for each in info.background for call in each.calls}
    if decided & (in_background | await put_up_in(run_id)):  # no other run has that call's id
        return False
    if decided <= await put_up_in(found.before.get(run_id)):
        return True
    records = await runtime.session_records(submission.session_id, Pending.kind)
    earlier = {journal.parse(record, Pending).call.id for record in records if record.run_id != run_id}
    return decided <= earlier


async def _say_again(
    runtime: Runtime, request: Request, submission: Submission, said: SentMessage, info: SessionInfo, joining: Joining
) -> Run[Any]:
    """Only a whole turn can be dropped, so a message in the middle of one cannot be replaced."""
    if await runtime.began_with(info.session_id, joining.sent_as, said.message):
        if submission.decisions:
            return await decide(runtime, request, submission, info)
        is_open = joining.run_id == info.run_id and is_going_on(info)
        is_copy = joining.sent_as == _run_id(message_id_of(said.id), said.key)
        if said.intent == "send" or (said.intent == "unstated" and (is_open or is_copy)):
            return await runtime.attach(info.session_id, joining.run_id, output_type=Any)
    raise HTTPError(
        409,
        f"Message {said.id!r} joined the run of the message before it, so it cannot be edited or regenerated alone. "
        "Do that to the earlier message, or send a new one.",
    )


def _generation(said: SentMessage, replaced: str | None, info: SessionInfo | None) -> object:
    """Tells a run from the earlier ones of its message, and is the same for a request's copies in any process."""
    if said.key or said.intent == "send" or info is None:
        return said.key
    return replaced or (info.run_id, info.updated)


async def _begun_by_twin(runtime: Runtime, session_id: str, run_id: str, said: SentMessage) -> Run[Any]:
    """Another process may have begun the run since this one read the transcript."""
    for turn in await runtime.transcript(session_id):
        if turn.run_id == run_id and await runtime.began_with(session_id, run_id, said.message):
            return await runtime.attach(session_id, run_id, output_type=Any)
    raise HTTPError(409, "This request has run, and its message has changed since. Reload the chat, or use new ids.")


def _run_id(message_id: str, generation: object) -> str:
    return f"{message_id}~{hashlib.sha256(ascii(generation).encode()).hexdigest()[:16]}"


def _wants_another_answer(said: SentMessage, run_id: str, info: SessionInfo) -> bool:
    """For a message that the journal has, word for word."""
    is_open = run_id == info.run_id and is_going_on(info)
    if said.intent == "unstated":
        return not is_open
    if said.intent != "regenerate":
        return False
    if said.replaces:
        return said.replaces == run_id
    is_first_answer = run_id == _run_id(message_id_of(said.id), None)
    return bool(said.key) or is_first_answer or not (is_open and info.status == "unfinished")
