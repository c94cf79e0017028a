"""The table of routes, and the ASGI apps built from it."""

from collections.abc import Sequence
from functools import cache

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from openagents import RunResult, Runtime, SessionInfo
from openagents.server import bodies, chat, native
from openagents.server.access import Access
from openagents.server.attempts import Attempts, explain
from openagents.server.chat_request import ChatRequest
from openagents.server.errors import HTTPError
from openagents.server.guard import Guard
from openagents.server.inputs import parse
from openagents.server.openapi import Operation, document
from openagents.server.responses import error_response, json_response

RETRY = {"Idempotency-Key": "header"}
PROBES = [Operation("GET", "/health", native.health), Operation("GET", "/ready", native.ready)]
OPERATIONS = [
    Operation("GET", "/v1/models", chat.models),
    Operation("GET", "/v1/models/{model}", chat.model),
    Operation(
        "POST",
        "/v1/chat/completions",
        chat.completions,
        body=ChatRequest,
        options={**RETRY, chat.SESSION_HEADER: "header"},
    ),
    Operation("POST", "/v1/runs", native.run, RunResult, bodies.NewRun, RETRY),
    Operation("POST", "/v1/sessions/{session_id}/resume", native.resume, RunResult, bodies.Resumption),
    Operation("POST", "/v1/sessions/{session_id}/abandon", native.abandon, SessionInfo),
    Operation("GET", "/v1/sessions/{session_id}", native.session, native.Session),
    Operation("GET", "/v1/approvals", native.approvals, list[SessionInfo]),
    Operation("GET", "/v1/traces/{session_id}", native.trace, None, options={"run_id": "query"}),
    *PROBES,
]


def http_app(runtime: Runtime, access: Access) -> Starlette:
    agent_ids = [agent.id for agent in runtime.config.agents]
    describe = cache(lambda root: document(OPERATIONS, agent_ids, root, bool(access.key)))

    async def openapi(request: Request) -> Response:
        return json_response(describe(request.scope.get("root_path", "")))

    app = guarded_app(runtime, access, OPERATIONS, Route("/openapi.json", openapi))
    app.state.attempts = Attempts(runtime)
    return app


def guarded_app(runtime: Runtime, access: Access, operations: Sequence[Operation], other: Route) -> Starlette:
    routes = [*(_route(runtime, operation) for operation in operations), other]
    return Starlette(
        routes=routes, middleware=[Middleware(Guard, access)], exception_handlers={HTTPException: _no_route}
    )


def _route(runtime: Runtime, operation: Operation) -> Route:
    async def endpoint(request: Request) -> Response:
        try:
            body = [parse(operation.body, await request.body())] if operation.body else []
            response: Response = await operation.handler(runtime, request, *body)
        except Exception as error:
            return error_response(await explain(request, error))
        return response

    return Route(operation.path.replace("}", ":path}"), endpoint, methods=[operation.method])  # ids may hold slashes


async def _no_route(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    known = ", ".join(
        f"{' '.join(sorted(route.methods - {'HEAD'}))} {route.path_format}" for route in request.app.routes
    )
    refusal = HTTPError(error.status_code, f"{error.detail}. The routes are: {known}.")
    refusal.headers |= error.headers or {}
    return error_response(refusal)
