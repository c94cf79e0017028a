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
from pathlib import Path
from traceback import format_exception
from typing import Any

import anyio
import httpx
from pydantic_core import to_json

from openagents import ConfigError, ProviderError
from openagents.builtins.providers.http_exchange import CONNECT_S, HTTPExchange
from openagents.builtins.providers.keys import (
    KeyFunction,
    checked_key,
    current_key,
    header_for,
    usual_variable,
    why_no_key,
)
from openagents.builtins.providers.masking import KEY_HEADERS, RequestSecrets
from openagents.builtins.providers.pools import idle_pools
from openagents.builtins.providers.reading import LLAMA_CPP, Reader
from openagents.builtins.providers.routes import Route, is_loopback
from openagents.builtins.providers.vendors import OLLAMA, Vendor, serving
from openagents.toolkit import describe_error, public_text

MAX_MESSAGE_CHARS = 2000
"""Characters of an error's message."""
TIMEOUT_MS = 300_000


def json_bytes(value: Any) -> bytes:
    try:
        return to_json(value, inf_nan_mode="null", fallback=str)
    except ValueError:  # a lone surrogate, which servers refuse however it is written
        return json.dumps(value, ensure_ascii=False, separators=(",", ":"), default=str).encode(errors="replace")


def json_text(value: Any) -> str:
    return json_bytes(value).decode()


class Endpoint:
    """One URL, `path` under `api_base`, with its key and headers. Any thread or loop may use it.

    Without `api_key` or `api_key_env` the key is the host's own vendor's, or that of `vendor` where it is safe
    to send. `folder` is where the `.env` file's relative paths start.
    """

    def __init__(
        self,
        env: Mapping[str, str],
        api_base: str,
        path: str,
        *,
        api_key: str | KeyFunction | None = None,
        api_key_env: str | None = None,
        folder: Path | None = None,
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
        self.vendor = serving(base.host, vendor)
        self._headers = {"host": base.netloc.decode(), "content-type": "application/json", "user-agent": "openagents"}
        if base.userinfo:
            login = base64.b64encode(f"{base.username}:{base.password}".encode()).decode()
            self._headers["authorization"] = f"Basic {login}"
        self._headers |= _checked(headers or {})
        self._key_header = key_header
        self._key_function = api_key if callable(api_key) else None
        if callable(api_key):
            self._why_no_key = "the function in api_key returned none."
        elif key := self._find_key(env, api_key, api_key_env, vendor):
            self._headers.setdefault(*header_for(key, key_header, self.vendor, expires=False))
        self.transport = transport
        self._silence_s = timeout_ms / 1000
        self._route = Route.to(base, env, folder)
        if transport or (self.vendor == OLLAMA and is_loopback(base.host)):
            self._route = self._route._replace(proxy=None)

    def _find_key(self, env: Mapping[str, str], key: str | None, variable: str | None, vendor: Vendor | None) -> str:
        if key is not None:  # even an empty one: a tenant without a key must not spend the operator's
            self._why_no_key = "api_key is empty. Give the key, or leave api_key out to use a variable."
            return checked_key(key, "api_key", self.url, self._why_no_key)
        if not variable and not KEY_HEADERS & self._headers.keys():
            variable = usual_variable(self.url, env, vendor)
        self._why_no_key = why_no_key(variable)
        return checked_key(env.get(variable, ""), variable, self.url, self._why_no_key) if variable else ""

    def beside(self, old_path: str, path: str) -> "Endpoint":
        """The same server and key, with `path` in place of `old_path` at the URL's end."""
        other = copy(self)
        root, is_deployment, _ = path_of(self.url).partition("/openai/deployments/")
        if is_deployment and path == "responses":  # Azure has it once for all deployments, and without versions
            other.url = self.url.copy_with(path=f"{root}/openai/v1/{path}").copy_remove_param("api-version")
        else:
            other.url = self.url.copy_with(path=f"{path_of(self.url).removesuffix(f'/{old_path}')}/{path}")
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
        fields: Mapping[str, Any] | None = None,
        path_ending: str = "",
    ) -> None:
        """Send `body` and feed the answer to `reader`, with `headers`, `query` and `path_ending` added for it.

        `fields` are those of the body that the user wrote, which may hold keys too.
        """
        all_headers = self._headers | (_checked(headers) if headers else {}) | {"content-length": str(len(body))}
        url = self.url.copy_merge_params(query) if query else self.url
        if path_ending:
            url = url.copy_with(path=path_of(url) + path_ending)
        if self._key_function is None:
            await self._send(url, all_headers, body, reader, fields)
            return

        key = await current_key(self._key_function, self.url)
        try:
            await self._send(url, self._with_key(all_headers, key), body, reader, fields)
            return
        except ProviderError as error:
            if error.status != 401:
                raise
            refusal = error
        # The token may have expired on its way.
        fresh = await current_key(self._key_function, self.url)
        if fresh == key:
            refusal.args = (f"{refusal} (The function in api_key gave the same key again.)",)
            raise refusal
        await self._send(url, self._with_key(all_headers, fresh), body, reader, fields)

    def _with_key(self, headers: dict[str, str], key: str) -> dict[str, str]:
        return dict([header_for(key, self._key_header, self.vendor, expires=True)]) | headers if key else headers

    async def _send(
        self, url: httpx.URL, headers: dict[str, str], body: bytes, reader: Reader, fields: Mapping[str, Any] | None
    ) -> None:
        request = httpx.Request(
            "POST",
            url,
            headers=[(name.encode(), value.encode()) for name, value in headers.items()],
            stream=httpx.ByteStream(body),
            extensions={"timeout": {"connect": CONNECT_S}},
        )
        request.headers.encoding = "utf-8"  # or httpx would try others first
        attempt = HTTPExchange(reader, self._silence_s)
        try:
            try:
                if self.transport:
                    request.read()
                    await attempt.make(self.transport, request)
                else:
                    await self._on_own_pool(attempt, request)
            except (TypeError, LookupError, AttributeError, OverflowError) as error:
                if attempt.status is None:
                    raise
                raise ProviderError(f"the reply is not in this API's form ({error!r}). Check the provider.") from error
        except Exception as error:
            secrets = RequestSecrets(request, fields or {})
            if isinstance(error, ProviderError):
                error.status = attempt.status
                error.args = (self._explained(error, request, secrets),)
            if not secrets.are_in("".join(format_exception(type(error), error, None, limit=0))):
                raise
            if isinstance(error, ProviderError):
                raise error from None  # a traceback would show the cause
            hidden = ProviderError(f"{self.address}: {secrets.masked(describe_error(error))}")
            hidden.summary = f"{self.address}: {public_text(error)}"
            raise hidden from None

    async def _on_own_pool(self, attempt: HTTPExchange, request: httpx.Request) -> None:
        idle = await idle_pools(attempt.loop)
        try:
            pool = await idle.take(self._route)
        except (OSError, ValueError, ImportError, httpx.InvalidURL) as error:
            why = "the proxy's address is not valid" if isinstance(error, ValueError | httpx.InvalidURL) else error
            raise ProviderError(f"{why}. Check the proxy variables, SSL_CERT_FILE and SSL_CERT_DIR.") from None
        try:
            await attempt.make(pool, request)
        finally:
            # llama.cpp hangs up just after a stream, too late for the pool to notice.
            if attempt.read_to_the_end and not (attempt.reader.ended and attempt.reader.server == LLAMA_CPP):
                idle.put(self._route, pool)
            else:
                with anyio.CancelScope(shield=True):
                    await pool.aclose()

    def _explained(self, error: ProviderError, request: httpx.Request, secrets: RequestSecrets) -> str:
        """The error's message with where it happened and what to do, and without secrets."""
        status = error.status
        message = secrets.masked(str(error), is_about_the_key=status in (401, 403))[:MAX_MESSAGE_CHARS]
        if status in (401, 403) and not KEY_HEADERS & request.headers.keys():
            message += f" (No key was sent: {self._why_no_key})"
        elif status and (300 <= status < 400 or status in (404, 405)):
            message += " (Check model and api_base.)" if status == 404 else " (Check api_base.)"
        # Over TLS a proxy can only fail to connect. Over plain HTTP any answer may be its own.
        if self._route.proxy and (status is None or self.url.scheme == "http") and not error.context_overflow:
            message += (
                f" (This went through the proxy {self._route.proxy_address}, which may be the one that failed."
                f" To go direct, add {self.url.host} to NO_PROXY.)"
            )
        return f"{self.address} answered {status}: {message}" if status else f"{self.address}: {message}"

    async def aclose(self) -> None:
        """Close this loop's idle connections to the server. Other loops close theirs as they end."""
        await (await idle_pools(anyio.lowlevel.current_token())).close([self._route])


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
