"""POSTs JSON to a model server, once, and raises every failure as a `ProviderError` that holds no key.

endpoint = Endpoint(host.env, api_base, "embeddings", api_key_env=api_key_env)  # connects to nothing
answer = await endpoint.post_json({"model": model, "input": texts})
await endpoint.aclose()
"""

import base64
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from copy import copy
from typing import Any
from urllib.parse import quote

import anyio
import httpx
from pydantic_core import to_json

from openagents import ConfigError, ProviderError
from openagents.builtins.providers.attempt import Attempt
from openagents.builtins.providers.keys import Vendor, prefix_of, read_key, usual_variable, why_no_key
from openagents.builtins.providers.pools import Route, current_shelf
from openagents.builtins.providers.reading import LLAMA_CPP, Reader

MAX_MESSAGE_CHARS = 2000
TIMEOUT_MS = 300_000
KEY_HEADERS = {"authorization", "api-key", "x-api-key"}
SECRET_NAME = re.compile(r"key|token|auth|secret|sig|password|cookie|code", re.IGNORECASE)


def json_bytes(value: Any) -> bytes:
    try:
        return to_json(value, inf_nan_mode="null", fallback=str)
    except ValueError:  # a lone surrogate, which servers refuse however it is written
        return json.dumps(value, ensure_ascii=False, separators=(",", ":"), default=str).encode(errors="replace")


def json_text(value: Any) -> str:
    return json_bytes(value).decode()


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
        full_path = f"{path_of(base).removesuffix(f'/{path}')}/{path}"
        self.url = base.copy_with(path=full_path, userinfo=b"", fragment=None)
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
        self._raw_headers, self._why_no_key = _raw(self._headers), why_no_key(variable)
        self._route, self._transport, self._silence_s = Route.to(base, env), transport, timeout_ms / 1000

    def beside(self, path: str) -> "Endpoint":
        """The same server and key, with `path` in place of the URL's last part."""
        other = copy(self)
        other.url = self.url.copy_with(path=f"{path_of(self.url).rpartition('/')[0]}/{path}")
        return other

    @property
    def address(self) -> str:
        """The URL without anything secret."""
        return str(self.url.copy_with(query=None))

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

    async def _on_own_pool(self, attempt: Attempt, request: httpx.Request) -> None:
        shelf = await current_shelf()
        try:
            pool = await shelf.take(self._route)
        except (OSError, ValueError, ImportError, httpx.InvalidURL) as error:
            why = "the proxy's address is not valid" if isinstance(error, ValueError | httpx.InvalidURL) else error
            raise ProviderError(f"{why}. Check the proxy variables, SSL_CERT_FILE and SSL_CERT_DIR.") from None
        try:
            await attempt.make(pool, request)
        finally:
            # llama.cpp hangs up just after a stream, too late for the pool to notice.
            if attempt.read_to_the_end and not (attempt.reader.ended and attempt.reader.server == LLAMA_CPP):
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
            message += f" (No key was sent: {self._why_no_key})"
        elif status and (300 <= status < 400 or status in (404, 405)):
            message += " (Check model and api_base.)" if status == 404 else " (Check api_base.)"
        return f"{self.address} answered {status}: {message}" if status else f"{self.address}: {message}"

    async def aclose(self) -> None:
        """Close this loop's idle connections to the server. Other loops close theirs as they end."""
        await (await current_shelf()).release([self._route])


def parse_base(api_base: str) -> httpx.URL:
    with suppress(httpx.InvalidURL, ValueError):
        url = httpx.URL(api_base.strip())
        if url.scheme in ("http", "https") and url.host and (url.port or 0) < 2**16:
            return url
    raise ConfigError("api_base, or the variable that gives it, must be a URL such as http://localhost:8080/v1.")


def path_of(url: httpx.URL) -> str:
    """With its escapes, and without a last slash."""
    return url.raw_path.decode().partition("?")[0].rstrip("/")


def _checked(headers: Mapping[str, str]) -> dict[str, str]:
    for name, value in headers.items():
        if not (re.fullmatch(r"[\w!#$%&'*+.^`|~-]+", name, re.ASCII) and str(value).strip().isprintable()):
            raise ConfigError(f"The header {name!r} cannot be sent. Give a plain name, and a value on one line.")
    return {name.lower(): str(value).strip() for name, value in headers.items()}


def _raw(headers: Mapping[str, str]) -> list[tuple[bytes, bytes]]:
    return [(name.encode(), value.encode()) for name, value in headers.items()]
