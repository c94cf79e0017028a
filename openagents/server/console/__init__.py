"""The console: a static page and its assets. They hold no data, so they need no key."""

from functools import cache
from hashlib import sha256
from importlib.resources import files
from pathlib import PurePath

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

# Not from `mimetypes`, which follows the machine's settings: a browser refuses a module of any other type.
MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
)
HEADERS = {
    "content-security-policy": POLICY,
    "x-content-type-options": "nosniff",
    "referrer-policy": "same-origin",
    "cache-control": "no-cache",
}


@cache
def _assets() -> dict[str, bytes]:
    return {
        each.name: each.read_bytes() for each in files(__name__).iterdir() if PurePath(each.name).suffix in MEDIA_TYPES
    }


async def _asset(request: Request) -> Response:
    name = request.path_params.get("name", "index.html")
    if (content := _assets().get(name)) is None:
        raise HTTPException(404)
    headers = HEADERS | {"etag": f'"{sha256(content).hexdigest()[:16]}"'}
    if request.headers.get("if-none-match") == headers["etag"]:
        return Response(status_code=304, headers=headers)
    return Response(content, headers=headers, media_type=MEDIA_TYPES[PurePath(name).suffix])


ROUTES = [Route("/", _asset), Route("/console/{name}", _asset)]
