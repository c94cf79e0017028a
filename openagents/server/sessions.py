"""The native routes that read and change sessions. A handler's docstring describes it in the OpenAPI document."""

import math
from dataclasses import dataclass, field
from functools import partial
from typing import Any, get_args, get_type_hints

import anyio
from starlette.requests import Request
from starlette.responses import Response

from openagents import ConfigError, Runtime, SessionInfo, ToolCall, Turn
from openagents.journal import Decision, parse
from openagents.server.attempts import attempts_of
from openagents.server.bodies import ClosingRequest, Fork, RewindRequest, Settle
from openagents.server.callers import caller_of
from openagents.server.encoding import plain
from openagents.server.errors import HTTPError
from openagents.server.inputs import found_session, query_flag, query_number
from openagents.server.reading import records_in
from openagents.server.responses import json_response
from openagents.server.session_ids import check_chosen
from openagents.server.started import attached
from openagents.server.undoing import StandingCall, both_lists, has_left, involves_undo, undoable, would_leave
from openagents.server.withheld import shown_records, shown_requests, without_instructions

PAGE_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:; frame-ancestors 'none'"
PAGE_SIZE = 50
"""Sessions in a page of `/v1/sessions`, unless `limit` is given."""
STATUSES = get_args(get_type_hints(SessionInfo)["status"])


@dataclass
class Session(SessionInfo):
    """A session, the state of its last run, and its turns.

    The turns show each call as the model wrote it. `edits` has the arguments that an approver gave in their place,
    by run id and then call id.
    """

    transcript: list[Turn] = field(kw_only=True)
    edits: dict[str, dict[str, dict[str, Any]]] = field(kw_only=True)


@dataclass
class NotUndone:
    """The calls of the dropped turns that changed the world, or may have."""

    calls: list[ToolCall]


@dataclass
class Rewound(NotUndone):
    """It has `undone`, and `standing` with a reason for each of `calls`, after `undo` or if a run was atomic."""

    undone: list[ToolCall] = field(default_factory=list)
    standing: list[StandingCall] = field(default_factory=list)
    notes: dict[str, str] = field(default_factory=dict)
    undoable: list[ToolCall] = field(default_factory=list)


@dataclass
class Abandoned(SessionInfo):
    """The session. It has `undone` and `standing` after `undo` or `dry_run`, and if the run was atomic."""

    undone: list[ToolCall] = field(default_factory=list)
    standing: list[StandingCall] = field(default_factory=list)
    notes: dict[str, str] = field(default_factory=dict)


async def sessions(runtime: Runtime, request: Request) -> Response:
    """List sessions, latest first. `before` is UPDATED:SESSION_ID of the last row of the page before.

    `search` keeps those in which the user or the agent said all of its words, and `background` those with a
    background call that has not ended.
    """
    statuses = [status for given in request.query_params.getlist("status") for status in given.split(",") if status]
    if not set(statuses) <= set(STATUSES):
        raise HTTPError(400, f"status: choose from {', '.join(STATUSES)}.")
    limit = query_number(request, "limit", PAGE_SIZE)
    in_doubt = query_flag(request, "in_doubt")
    background = query_flag(request, "background")
    search = request.query_params.get("search")
    try:
        found = await runtime.sessions(
            status=statuses or None,
            in_doubt=in_doubt,
            background=background,
            search=search,
            limit=limit,
            before=_before(request),
        )
    except ConfigError as error:
        raise HTTPError(400, str(error)) from error
    return json_response(found)


async def approvals(runtime: Runtime, request: Request) -> Response:
    """List the sessions that have calls awaiting a decision, background calls included, by default all of them.

    A call is left out once its decision has come, even if that waits in this server for a running call.
    """
    limit = query_number(request, "limit")
    found = await runtime.sessions(status="paused", limit=limit, before=_before(request))
    for info in found:
        deciding = attempts_of(request).deciding(info.calls)
        info.calls = [call for call in info.calls if call.id not in deciding]
    return json_response(found)


async def session(runtime: Runtime, request: Request) -> Response:
    """Read a session, with the `limit` turns before the index `before`, by default all."""
    limit, before = query_number(request, "limit"), query_number(request, "before")
    info = await found_session(runtime, request, background=True)
    # Held to the count that the client is told, from which it works out each turn's index.
    stop = info.turns if before is None else min(before, info.turns)
    start = 0 if limit is None else max(stop - limit, 0)
    turns = await runtime.transcript(info.session_id, start, stop)
    edits = await _edits(runtime, info.session_id, {turn.run_id for turn in turns})
    return json_response(plain(info) | {"transcript": turns, "edits": edits})


async def _edits(runtime: Runtime, session_id: str, run_ids: set[str]) -> dict[str, dict[str, dict[str, Any]]]:
    edits: dict[str, dict[str, dict[str, Any]]] = {}
    for record in await records_in(runtime, session_id, run_ids, Decision.kind):
        if (decision := parse(record, Decision)).params is not None:
            edits.setdefault(record.run_id, {})[decision.call_id] = decision.params
    return edits


async def delete(runtime: Runtime, request: Request) -> Response:
    """Delete a session, once the runs ahead in its queue are done. An unfinished atomic run is undone first."""
    info = await found_session(runtime, request, "id")
    with anyio.CancelScope(shield=True):  # a client that leaves must not cut an undo off
        await runtime.delete_session(info.session_id)
    return json_response({"deleted": True})


async def abandon(runtime: Runtime, request: Request, body: ClosingRequest) -> Response:
    """Close the session's paused, waiting or unfinished run. What its tools did stands, unless it is undone."""
    by = caller_of(request).signature(body.by) or ""
    info = await found_session(runtime, request)
    if body.dry_run:
        foreseen = await would_leave(runtime, info.session_id, info.run_id, body.undo)
        return json_response(plain(info) | both_lists(foreseen))
    meant = info.run_id if body.undo else None  # and not one that begins while this waits its turn
    with anyio.CancelScope(shield=True):
        await runtime.abandon(info.session_id, run_id=meant, undo=body.undo, by=by)
    left = await has_left(runtime, info.session_id, info.run_id, body.undo)
    return json_response(plain(await found_session(runtime, request)) | both_lists(left))


async def settle(runtime: Runtime, request: Request, body: Settle) -> Response:
    """Record what really happened to calls in doubt. It is for operators."""
    by = caller_of(request).signature(body.by)
    await runtime.settle((await found_session(runtime, request)).session_id, body.outcomes, by=by or "")
    return json_response(await found_session(runtime, request))


async def rewind(runtime: Runtime, request: Request, body: RewindRequest) -> Response:
    """Drop the turns from the index `turn` on. With `undo`, their calls are undone first."""
    by = caller_of(request).signature(body.by) or ""
    info = await found_session(runtime, request)
    go_back = partial(runtime.rewind, info.session_id, body.turn, by=by, last_run_id=body.last_run_id)
    with anyio.CancelScope(shield=not body.dry_run):
        calls = await go_back(undo=body.undo, dry_run=body.dry_run)
    lists = both_lists(calls) if body.undo or involves_undo(calls) else {}
    if body.dry_run and body.offer_undo:
        lists["undoable"] = await undoable(go_back(undo=True, dry_run=True))
    return json_response({"calls": calls, **lists})


async def fork(runtime: Runtime, request: Request, body: Fork) -> Response:
    """Copy the turns before the index `turn`, by default all the ended ones, to a new session."""
    source = await found_session(runtime, request)
    await check_chosen(runtime, caller_of(request), body.session_id)
    calls = await runtime.fork(source.session_id, body.session_id, body.turn, last_run_id=body.last_run_id)
    return json_response({"calls": calls})


async def trace(runtime: Runtime, request: Request) -> Response:
    """View a run as a page: the session's last, or the one that `run_id` names. It is for operators."""
    from openagents.display import trace_page

    run = await attached(runtime, request, request.query_params.get("run_id"))
    records = await runtime.records(run.session_id, run.run_id, settlements=True)
    requests = shown_requests(runtime, await runtime.requests(run.session_id, run.run_id))
    info = await runtime.session(run.session_id)
    html = trace_page(shown_records(runtime, records), info, [*map(without_instructions, requests)])
    page = html.encode(errors="replace")
    return Response(page, headers={"content-security-policy": PAGE_POLICY}, media_type="text/html")


def _before(request: Request) -> SessionInfo | None:
    """The row that a page follows. Only its time and id are compared."""
    if not (given := request.query_params.get("before")):
        return None
    time, colon, session_id = given.partition(":")
    try:
        updated = float(time)
    except ValueError:
        updated = math.nan
    if not (colon and math.isfinite(updated)):
        raise HTTPError(400, "before must be UPDATED:SESSION_ID, from the last row of the page before.")
    return SessionInfo(session_id, 0, "completed", "", "", updated, [])
