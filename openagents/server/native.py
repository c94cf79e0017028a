"""The routes that mirror `Runtime`. A handler's docstring describes it in the OpenAPI document."""

from dataclasses import dataclass, field, replace
from typing import Any

from starlette.requests import Request
from starlette.responses import Response

from openagents import Event, RunResult, Runtime, SessionInfo, ToolSpec, Turn
from openagents.server.attempts import begin_attempt
from openagents.server.bodies import NewRun, Resumption
from openagents.server.encoding import plain
from openagents.server.errors import HTTPError
from openagents.server.inputs import agent_id, checked_id, run_ids
from openagents.server.responses import RunStream, json_response, sse
from openagents.server.withheld import shown_records

PAGE_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:; frame-ancestors 'none'"


@dataclass
class Session(SessionInfo):
    """A session, the state of its last run, and its turns."""

    transcript: list[Turn] = field(kw_only=True)


class NativeDialect:
    def event(self, event: Event) -> str:
        # A prompt repeats the whole history, and only a tool's errors are written to be passed on.
        hidden = ("messages",) if event.name.startswith("tool.") else ("messages", "error")
        data: Any = {key: value for key, value in event.data.items() if key not in hidden}
        return sse(replace(event, data=data), event.name)

    def result(self, result: RunResult[Any]) -> str:
        return sse(result, "result")

    def error(self, error: Exception, shown: HTTPError) -> str:
        return sse(shown.body_in_stream, "error")


async def run(runtime: Runtime, request: Request, body: NewRun) -> Response:
    """Run one turn. Its status is "completed", or "paused" with the calls that await a decision."""
    options = run_ids(request.headers, body.session_id) | {"agent_id": agent_id(runtime, body.agent_id)}
    options["tools"] = [ToolSpec(tool.name, tool.description, tool.parameters) for tool in body.tools]
    return await _answer(request, body, input_text=body.input_text, output_type=body.output_schema, **options)


async def resume(runtime: Runtime, request: Request, body: Resumption) -> Response:
    """Decide pending calls, and continue the session's paused or unfinished run."""
    info = await _found(runtime, request)
    return await _answer(request, body, session_id=info.session_id, decisions=body.decisions)


async def abandon(runtime: Runtime, request: Request) -> Response:
    """Close the session's paused or unfinished run, keeping what its finished tools did."""
    await runtime.abandon((await _found(runtime, request)).session_id)
    return json_response(await _found(runtime, request))


async def session(runtime: Runtime, request: Request) -> Response:
    """Read a session."""
    info = await _found(runtime, request)
    return json_response(plain(info) | {"transcript": await runtime.transcript(info.session_id)})


async def approvals(runtime: Runtime, request: Request) -> Response:
    """List the sessions that have calls awaiting a decision."""
    return json_response([info for info in await runtime.sessions(unfinished=True) if info.calls])


async def trace(runtime: Runtime, request: Request) -> Response:
    """View a run as a page: the session's last, or the one that `run_id` names."""
    from openagents.display import trace_page

    info, run_id = await _found(runtime, request), request.query_params.get("run_id")
    records = await runtime.records(info.session_id, checked_id(run_id, "run_id") if run_id else None)
    if not records:
        raise HTTPError(404, f"Session {info.session_id!r} has no run {run_id!r}.")
    page = trace_page(shown_records(runtime, records)).encode(errors="replace")
    return Response(page, headers={"content-security-policy": PAGE_POLICY}, media_type="text/html")


async def health(runtime: Runtime, request: Request) -> Response:
    """Succeed while the process lives."""
    return json_response({"status": "ok"})


async def ready(runtime: Runtime, request: Request) -> Response:
    """Succeed while runs are taken and the session store answers."""
    if runtime.closed:
        raise HTTPError(503, "The server is shutting down.")
    await runtime.session("readiness-probe")
    return json_response({"status": "ok"})


async def _answer(request: Request, body: NewRun | Resumption, **options: Any) -> Response:
    attempt = await begin_attempt(request, options | {"metadata": body.metadata})
    return RunStream(attempt, NativeDialect()) if body.stream else json_response(await attempt.result())


async def _found(runtime: Runtime, request: Request) -> SessionInfo:
    session_id = checked_id(request.path_params["session_id"], "session_id")
    if (info := await runtime.session(session_id)) is None:
        raise HTTPError(404, f"No session {session_id!r}. Check the id, and that the server's store keeps sessions.")
    return info
