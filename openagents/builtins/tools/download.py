"""A guarded HTTP exchange. It uses httpx's transport alone, so no proxy, cookie or .netrc can come into it."""

import base64
import codecs
import gzip
import io
import ssl
import zlib
from contextlib import aclosing
from functools import cached_property
from typing import Annotated, NamedTuple

import anyio
import httpx
from pydantic import Field

from openagents import ConfigError, ToolError
from openagents.builtins.tools.addresses import DEFAULT_PORTS, AddressGuard, origin
from openagents.builtins.tools.outcomes import CAUTION
from openagents.builtins.tools.redaction import PLAIN_HEADERS, ConfiguredSecrets
from openagents.toolkit import SAFE_METHODS, is_turned_away

MAX_REDIRECTS = 10
"""Redirects that `http_request`, `web_fetch` and `openapi` follow."""
CONNECT_SECONDS = 10
"""Seconds that those tools take to connect."""
MAX_ERROR_CHARS = 4000
"""Characters of an HTTP error's body that the model is shown."""
RESERVED_HEADERS = {"host", "content-length", "transfer-encoding", "connection", "upgrade", "accept-encoding"}
FORWARDING_STATUSES = (307, 308)  # the other redirects may come from a server that has acted


class Download(NamedTuple):
    """The last URL, its response and its body. `is_in_doubt` if that is an error, yet the request may have acted."""

    url: httpx.URL
    response: httpx.Response
    content: bytes
    is_in_doubt: bool


class Downloader:
    timeout_ms = 30_000

    def __init__(
        self,
        allow_private: bool | list[str] = False,
        headers: dict[str, dict[str, str]] | None = None,
        max_bytes: Annotated[int, Field(gt=0)] = 5_000_000,
    ) -> None:
        """The host's addresses are checked before each request and redirect. No cookies are kept.

        Proxy variables are ignored, since a proxy would resolve the name again. `SSL_CERT_FILE` is obeyed. A configured
        header that a response quotes is redacted. A redirect to another origin drops all the model's headers but
        `Accept`, `Accept-Language`, `Content-Type` and `User-Agent`.

        For `http_request`, a status is a result, unless it leaves a write in doubt. A write is also in doubt after a
        timeout, a lost connection, an unreadable answer, or any error that follows a redirect other than 307 or 308.

        Args:
            allow_private: True allows every address. A list allows those hosts, `host:port` pairs and networks.
            headers: Headers by origin, such as `https://api.example.com`. Each is sent to its origin alone.
            max_bytes: The largest response, before and after decompression.
        """
        self.guard, self.max_bytes = AddressGuard(allow_private), max_bytes
        try:
            self._headers = {origin(checked_url(url)): values for url, values in (headers or {}).items()}
        except ToolError as error:
            raise ConfigError(f"headers: each key is an origin. {error}") from error
        values = [value for each in self._headers.values() for value in each.values()]
        if not all(value.isascii() and value.isprintable() and value == value.strip() for value in values):
            raise ConfigError("headers: a value has a line break, outer spaces or non-ASCII text. Remove that.")
        self.secrets = ConfiguredSecrets()
        for each in self._headers.values():
            self.secrets.add_headers(each)
        self.redact = self.secrets.redact

    @cached_property
    def _tls(self) -> ssl.SSLContext:
        return httpx.create_ssl_context()

    async def download(self, method: str, address: str, headers: dict[str, str], content: bytes = b"") -> Download:
        """Each redirect is checked like the first request."""
        headers = {name.lower(): value for name, value in headers.items() if name.lower() not in RESERVED_HEADERS}
        url = checked_url(address)
        may_have_acted = False
        note = ""
        try:
            for _ in range(MAX_REDIRECTS + 1):
                response, body = await self._exchange(method, url, headers, content)
                may_have_acted = may_have_acted or _may_have_acted(method, response)
                if not response.has_redirect_location:
                    return Download(
                        url.copy_with(userinfo=b""), response, body, may_have_acted and not response.is_success
                    )
                note = note or f" The {method} request itself was received, and redirected."
                previous, url = url, checked_url(response.headers["location"], url)
                if origin(url) != origin(previous):
                    headers = {name: value for name, value in headers.items() if name in PLAIN_HEADERS}
                status = response.status_code
                if (status == 303 and method != "HEAD") or (status in (301, 302) and method == "POST"):
                    method, content = "GET", b""
                    headers.pop("content-type", None)
            raise ToolError(f"There were more than {MAX_REDIRECTS} redirects.")
        except ToolError as error:
            text = self.redact(f"{error}{note}")
            if may_have_acted or error.outcome == "unknown":
                raise ToolError(f"{text} {CAUTION}", outcome="unknown") from None
            raise ToolError(text, outcome="failed") from None

    async def _exchange(
        self, method: str, url: httpx.URL, headers: dict[str, str], content: bytes
    ) -> tuple[httpx.Response, bytes]:
        sent = httpx.Headers({"host": url.netloc.decode(), "user-agent": "openagents", "accept": "*/*"}, "utf-8")
        if url.userinfo:
            sent["authorization"] = "Basic " + base64.b64encode(f"{url.username}:{url.password}".encode()).decode()
        for more in (headers, self._headers.get(origin(url), {}), {"accept-encoding": "gzip"}):
            for name, value in more.items():
                sent[name] = value
        extensions = {"sni_hostname": url.raw_host.decode(), "timeout": {"connect": CONNECT_SECONDS}}
        addresses = await self.guard.addresses(url)
        tls = await anyio.to_thread.run_sync(lambda: self._tls)  # loading the certificates takes a while
        fault: Exception = OSError("it has no address")
        for address in addresses:
            pinned = url.copy_with(host=address, userinfo=b"")
            request = httpx.Request(method, pinned, headers=sent, content=content, extensions=extensions)
            may_have_acted = method not in SAFE_METHODS
            try:
                async with (
                    httpx.AsyncHTTPTransport(verify=tls) as transport,
                    aclosing(await transport.handle_async_request(request)) as response,
                ):
                    may_have_acted = _may_have_acted(method, response)
                    return response, b"" if response.has_redirect_location else await self._read(response)
            except (httpx.ConnectError, httpx.ConnectTimeout) as error:  # nothing was sent, so another may be tried
                fault = error
            except httpx.LocalProtocolError as error:
                raise ToolError(f"The request is not valid HTTP: {error}.", outcome="failed") from error
            except (httpx.TransportError, ssl.SSLError) as error:
                text = f"{url.host} was sent the request, but its answer failed: {_reason(error)}."
                raise ToolError(text, outcome="unknown" if may_have_acted else "failed") from error
            except ToolError as error:
                raise ToolError(str(error), outcome="unknown" if may_have_acted else "failed") from error
        raise ToolError(f"Cannot connect to {url.host}: {_reason(fault)}.", outcome="failed") from fault

    async def _read(self, response: httpx.Response) -> bytes:
        answered = f"The server answered {response.status_code}, but"
        too_large = ToolError(f"{answered} the body is too large: the limit is {self.max_bytes:,} bytes (max_bytes).")
        body = bytearray()
        assert isinstance(response.stream, httpx.AsyncByteStream)
        with anyio.CancelScope() as reading:
            async for chunk in response.stream:
                body += chunk
                if len(body) > self.max_bytes:
                    reading.cancel()  # unlike a break, this unwinds the generators inside httpx
        if len(body) > self.max_bytes:
            raise too_large
        coding = response.headers.get("content-encoding", "").lower()
        if not body or coding in ("", "identity"):
            return bytes(body)
        try:  # httpx would inflate without a bound
            inflated = await anyio.to_thread.run_sync(gzip.GzipFile(fileobj=io.BytesIO(body)).read, self.max_bytes + 1)
        except (OSError, EOFError, zlib.error) as error:
            raise ToolError(f'{answered} the body, encoded as "{coding:.50}", is not valid gzip.') from error
        if len(inflated) > self.max_bytes:
            raise too_large
        return inflated


def _may_have_acted(method: str, response: httpx.Response) -> bool:
    if method in SAFE_METHODS or response.status_code in FORWARDING_STATUSES:
        return False
    return not is_turned_away(response.status_code, response.headers)


def _reason(error: BaseException) -> str:
    """On trio, only an inner exception has the message."""
    inner = error.__cause__ or error.__context__
    if isinstance(error, httpx.TimeoutException):
        return "it timed out"
    return str(error) or (_reason(inner) if inner else type(error).__name__)


def checked_url(address: str, base: httpx.URL | None = None) -> httpx.URL:
    try:
        url = base.join(address) if base else httpx.URL(address.strip())
        if url.scheme in DEFAULT_PORTS and url.host and (url.port is None or 0 < url.port < 65536):
            return url
    except (httpx.InvalidURL, ValueError):
        pass
    shown = address.partition("?")[0]  # a query may hold a key, which cutting it short would keep from being redacted
    raise ToolError(
        f"Refused: {shown!r:.200} is not a valid http or https URL. Write it like https://example.com/page."
    )


def status_error(answer: Download, body: str) -> ToolError:
    """For a status that is no success. `body` has been redacted."""
    status = f"The API answered {answer.response.status_code}."
    if len(body) > MAX_ERROR_CHARS:
        body = f"{body[:MAX_ERROR_CHARS]} [truncated: {len(body) - MAX_ERROR_CHARS} more characters]"
    if answer.is_in_doubt:
        return ToolError(f"{status} {CAUTION} {body}".strip(), outcome="unknown")
    return ToolError(f"{status} {body}".strip(), outcome="failed")


def body_text(response: httpx.Response, content: bytes) -> str | None:
    """None if the body is binary."""
    # The server picks the charset, and Python's codecs include some that are no charset and take quadratic time.
    encoding = response.encoding or "utf-8"
    try:
        text = content.decode("utf-8" if codecs.lookup(encoding).name in ("punycode", "idna") else encoding, "replace")
    except (LookupError, UnicodeError):
        return None
    return None if "\0" in text else text.removeprefix("\ufeff")
