"""POSTs JSON to a model server, once, and raises every failure as a `ProviderError` that holds no key.

endpoint = Endpoint(host.env, api_base, "embeddings", api_key_env=api_key_env)  # connects to nothing
answer = await endpoint.post_json({"model": model, "input": texts})
await endpoint.aclose()
"""

import base64
import json
import re
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import suppress
from typing import Any
from urllib.parse import quote

import anyio
import httpx

from openagents import ConfigError, ProviderError
from openagents.builtins.providers.failures import from_status
from openagents.builtins.providers.keys import Vendor, prefix_of, read_key, usual_variable
from openagents.builtins.providers.pools import Route, current_shelf
from openagents.builtins.providers.reading import Reader

MAX_REPLY_BYTES = 64 * 2**20
MAX_ERROR_BYTES = 2**20
MAX_MESSAGE_CHARS = 2000
TIMEOUT_MS = 300_000
LINGER_S = 0.25  # how long the end of a body is awaited after its last event, in order to keep the connection
KEY_HEADERS = {"authorization", "api-key", "x-api-key"}
SECRET_NAME = re.compile(r"key|token|auth|secret|sig|password|cookie|code", re.IGNORECASE)

json_text = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), default=str).encode


def json_bytes(value: Any) -> bytes:
    return json_text(value).encode(errors="replace")  # servers refuse a lone surrogate, however it is written


class Endpoint:
    """One URL, `path` under `api_base`, with its key and headers. Any thread or loop may use it.

    Without `api_key_env` the key is the host's own vendor's, or that of `vendor` where it is safe to send.
    """

    def __init__(
        self,
        env: Mapping[str, str],
        api_base: str,
        path: str,
        *,
        api_key_env: str | None = None,
        vendor: Vendor | None = None,
        key_header: str | None = None,
        headers: Mapping[str, str] | None = None,
        query: Mapping[str, str] | None = None,
        timeout_ms: int = TIMEOUT_MS,
        transport: httpx.AsyncBaseTransport | None = None,
    ) -> None:
        base = parse_base(api_base)
        full_path = f"{base.path.rstrip('/').removesuffix(f'/{path}')}/{path}"
        self.url = base.copy_with(path=full_path, userinfo=b"", fragment=None)
        self.address = str(self.url.copy_with(query=None))
        self.url = self.url.copy_merge_params(query) if query else self.url
        self.owner = prefix_of(base.host)
        self._headers = {"host": base.netloc.decode(), "content-type": "application/json", "user-agent": "openagents"}
        if base.userinfo:
            login = base64.b64encode(f"{base.username}:{base.password}".encode()).decode()
            self._headers["authorization"] = f"Basic {login}"
        self._headers |= _checked(headers or {})
        variable = api_key_env or (None if KEY_HEADERS & self._headers.keys() else usual_variable(base, env, vendor))
        if variable and (key := read_key(variable, base, env)):
            name = key_header or ("api-key" if self.owner == "AZURE_OPENAI" else "authorization")
            self._headers.setdefault(name, f"Bearer {key}" if name == "authorization" else key)
        self._raw_headers = _raw(self._headers)
        self._route, self._transport, self._silence_s = Route.to(base, env), transport, timeout_ms / 1000

    async def post_json(self, payload: Any) -> Any:
        """Send `payload` and return the JSON object that comes back."""
        reader = Reader()
        await self.post(json_bytes(payload), reader)
        return reader.document

    async def post(
        self,
        body: bytes,
        reader: Reader,
        headers: Mapping[str, str] | None = None,
        query: Mapping[str, str] | None = None,
    ) -> None:
        """Send `body` and feed the answer to `reader`, with `headers` and `query` added for this request."""
        raw = _raw(self._headers | _checked(headers)) if headers else self._raw_headers
        url = self.url.copy_merge_params(query) if query else self.url
        sized = [*raw, (b"content-length", b"%d" % len(body))]
        request = httpx.Request("POST", url, headers=sized, stream=httpx.ByteStream(body))
        attempt = Attempt(reader, self._silence_s)
        try:
            try:
                if self._transport:
                    request.read()
                    await attempt.make(self._transport, request)
                else:
                    await self._on_own_pool(attempt, request)
            except (TypeError, LookupError, AttributeError, OverflowError) as error:
                if attempt.status is None:
                    raise
                raise ProviderError(f"the reply is not in this API's form ({error!r}). Check the provider.") from error
        except ProviderError as error:
            error.status = attempt.status
            error.args = (self._worded(str(error), attempt.status, request),)
            raise

    async def _on_own_pool(self, attempt: "Attempt", request: httpx.Request) -> None:
        shelf = await current_shelf()
        try:
            pool = await shelf.take(self._route)
        except (OSError, ValueError, ImportError, httpx.InvalidURL) as error:
            why = "the proxy's address is not valid" if isinstance(error, ValueError | httpx.InvalidURL) else error
            raise ProviderError(f"{why}. Check the proxy variables, SSL_CERT_FILE and SSL_CERT_DIR.") from None
        try:
            await attempt.make(pool, request)
        finally:
            if attempt.read_to_the_end:
                shelf.put(self._route, pool)
            else:
                with anyio.CancelScope(shield=True):
                    await pool.aclose()

    def _worded(self, message: str, status: int | None, request: httpx.Request) -> str:
        for name, value in [*request.headers.items(), *request.url.params.multi_items()]:
            secret = value.rpartition(" ")[2]
            if SECRET_NAME.search(name) and len(secret) >= 8:  # servers quote the keys that they refuse
                message = message.replace(secret, "***").replace(quote(secret, safe=""), "***")
        message = message[:MAX_MESSAGE_CHARS]
        if status in (401, 403) and not KEY_HEADERS & request.headers.keys():
            message += " (No key was sent: name its variable in api_key_env, and set it.)"
        elif status and (300 <= status < 400 or status in (404, 405)):
            message += " (Check model and api_base.)" if status == 404 else " (Check api_base.)"
        return f"{self.address} answered {status}: {message}" if status else f"{self.address}: {message}"

    async def aclose(self) -> None:
        """Close this loop's idle connections to the server. Other loops close theirs as they end."""
        await (await current_shelf()).release([self._route])


class Attempt:
    """One request and its response, under one deadline that moves whenever the server is heard."""

    def __init__(self, reader: Reader, silence_s: float) -> None:
        self.reader, self.silence_s = reader, silence_s
        self.status: int | None = None
        self.read_to_the_end = False
        self._response: httpx.Response | None = None
        self._error_body: list[bytes] | None = None

    async def make(self, transport: httpx.AsyncBaseTransport, request: httpx.Request) -> None:
        broken: Exception | None = None
        try:
            with anyio.move_on_after(self.silence_s) as scope:
                self._response = response = await transport.handle_async_request(request)
                self.status = response.status_code
                self._error_body = None if 200 <= self.status < 300 else []
                await self._read(response, scope, isinstance(transport, httpx.AsyncHTTPTransport))
        except (httpx.RequestError, OSError) as error:
            broken = error
        if self._response is not None and self._error_body is not None:
            raise from_status(self._response.status_code, self._response.headers, b"".join(self._error_body))
        if self.read_to_the_end or self.reader.whole or self.reader.ended:
            self.reader.close()
        elif broken:
            what = "the reply was cut off" if self.status else "the request failed"
            raise ProviderError(
                f"{what} ({type(broken).__name__}: {broken}).", retryable=not _will_recur(broken)
            ) from broken
        else:
            raise ProviderError(
                f"timed out after {self.silence_s * 1000:.0f} ms of silence. Raise llm.timeout_ms if it needs longer.",
                retryable=True,
            )

    async def _read(self, response: httpx.Response, scope: anyio.CancelScope, from_socket: bool) -> None:
        reader, error_body = self.reader, self._error_body
        feed = reader.feed if error_body is None else error_body.append
        room = MAX_REPLY_BYTES if error_body is None else MAX_ERROR_BYTES
        # The raw stream spares three layers of generators for each delta.
        source: Any = response.aiter_bytes() if "content-encoding" in response.headers else response.stream
        chunks: AsyncIterator[bytes] = aiter(source)
        # Moving a deadline costs more than reading a delta, so it is moved in steps.
        step, lingering = self.silence_s / 20, False
        scope.deadline = anyio.current_time() + self.silence_s + step
        next_move = time.monotonic() + step
        try:
            async for chunk in chunks:
                if (room := room - len(chunk)) < 0:
                    if error_body is not None:
                        return
                    raise ProviderError(f"the reply is larger than the limit of {MAX_REPLY_BYTES >> 20} MiB.")
                feed(chunk)
                if reader.ended:
                    if not lingering:
                        scope.deadline, lingering = anyio.current_time() + LINGER_S, True
                elif (now := time.monotonic()) > next_move:
                    scope.deadline, next_move = anyio.current_time() + self.silence_s + step, now + step
            self.read_to_the_end = True
        finally:
            if self.read_to_the_end:
                await response.aclose()
            else:
                await _abandon(response, chunks, from_socket)


async def _abandon(response: httpx.Response, chunks: AsyncIterator[bytes], from_socket: bool) -> None:
    with anyio.CancelScope(shield=True), suppress(Exception):
        await response.aclose()
        if from_socket:
            # httpx's nested generators do not close each other, but all unwind when the closed socket fails a read.
            async for _ in chunks:
                pass
        elif close := getattr(chunks, "aclose", None):
            await close()


def _will_recur(error: Exception) -> bool:
    return isinstance(error, httpx.LocalProtocolError) or "CERTIFICATE_VERIFY_FAILED" in str(error)


def parse_base(api_base: str) -> httpx.URL:
    with suppress(httpx.InvalidURL, ValueError):
        url = httpx.URL(api_base.strip())
        if url.scheme in ("http", "https") and url.host and (url.port or 0) < 2**16:
            return url
    raise ConfigError("api_base, or the variable that gives it, must be a URL such as http://localhost:8080/v1.")


def _checked(headers: Mapping[str, str]) -> dict[str, str]:
    for name, value in headers.items():
        if not (re.fullmatch(r"[\w!#$%&'*+.^`|~-]+", name, re.ASCII) and str(value).strip().isprintable()):
            raise ConfigError(f"The header {name!r} cannot be sent. Give a plain name, and a value on one line.")
    return {name.lower(): str(value).strip() for name, value in headers.items()}


def _raw(headers: Mapping[str, str]) -> list[tuple[bytes, bytes]]:
    return [(name.encode(), value.encode()) for name, value in headers.items()]
