"""A guarded HTTP exchange. It uses httpx's transport alone, so no proxy, cookie or .netrc can come into it."""

import base64
import codecs
import gzip
import io
import ssl
import zlib
from collections.abc import Iterable
from contextlib import aclosing
from functools import cached_property
from typing import Annotated

import anyio
import httpx
from pydantic import Field

from openagents import ConfigError, ToolError
from openagents.builtins.tools.addresses import DEFAULT_PORTS, Guard, origin

MAX_REDIRECTS = 10
CONNECT_SECONDS = 10
MIN_SECRET_CHARS = 8
RESERVED_HEADERS = {"host", "content-length", "transfer-encoding", "connection", "upgrade", "accept-encoding"}
# Any other header could be a credential, so it does not follow a redirect to another origin.
PORTABLE_HEADERS = {"accept", "accept-language", "content-type", "user-agent"}


class Downloader:
    timeout_ms = 30_000

    def __init__(
        self,
        allow_private: bool | list[str] = False,
        headers: dict[str, dict[str, str]] | None = None,
        max_bytes: Annotated[int, Field(gt=0)] = 5_000_000,
    ) -> None:
        """Set the bounds.

        Args:
            allow_private: True allows every address. A list allows those hosts, `host:port` pairs and networks.
            headers: Headers by origin, such as `https://api.example.com`. Each is sent to its origin alone.
            max_bytes: The largest response, before and after decompression.
        """
        self.guard, self.max_bytes = Guard(allow_private), max_bytes
        try:
            self._headers = {origin(checked_url(url)): values for url, values in (headers or {}).items()}
        except ToolError as error:
            raise ConfigError(f"headers: each key is an origin. {error}") from error
        values = [value for each in self._headers.values() for value in each.values()]
        if not all(value.isascii() and value.isprintable() and value == value.strip() for value in values):
            raise ConfigError("headers: a value has a line break, outer spaces or non-ASCII text. Remove that.")
        self._secrets: set[str] = set()
        self.keep_secret(
            value.rpartition(" ")[2]
            for each in self._headers.values()
            for name, value in each.items()
            if name.lower() not in PORTABLE_HEADERS
        )

    def keep_secret(self, values: Iterable[str]) -> None:
        self._secrets.update(value for value in values if len(value) >= MIN_SECRET_CHARS)

    def redact(self, text: str) -> str:
        """Servers quote keys back, most of all when they reject one."""
        for secret in self._secrets:
            text = text.replace(secret, "[redacted]")
        return text

    @cached_property
    def _tls(self) -> ssl.SSLContext:
        return httpx.create_ssl_context()

    async def download(
        self, method: str, address: str, headers: dict[str, str], content: bytes = b""
    ) -> tuple[httpx.URL, httpx.Response, bytes]:
        """The last URL, its response and its body. Each redirect is checked like the first request."""
        headers = {name.lower(): value for name, value in headers.items() if name.lower() not in RESERVED_HEADERS}
        url, caution = checked_url(address), ""
        try:
            for _ in range(MAX_REDIRECTS + 1):
                response, body = await self._exchange(method, url, headers, content)
                if not response.has_redirect_location:
                    return url.copy_with(userinfo=b""), response, body
                caution = caution or f" The {method} request itself was received, and redirected."
                previous, url = url, checked_url(response.headers["location"], url)
                if origin(url) != origin(previous):
                    headers = {name: value for name, value in headers.items() if name in PORTABLE_HEADERS}
                status = response.status_code
                if (status == 303 and method != "HEAD") or (status in (301, 302) and method == "POST"):
                    method, content = "GET", b""
                    headers.pop("content-type", None)
            raise ToolError(f"There were more than {MAX_REDIRECTS} redirects.")
        except ToolError as error:
            raise ToolError(self.redact(f"{error}{caution}")) from None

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
        fault = "it has no address"
        for address in addresses:
            pinned = url.copy_with(host=address, userinfo=b"")
            request = httpx.Request(method, pinned, headers=sent, content=content, extensions=extensions)
            try:
                async with (
                    httpx.AsyncHTTPTransport(verify=tls) as transport,
                    aclosing(await transport.handle_async_request(request)) as response,
                ):
                    return response, b"" if response.has_redirect_location else await self._read(response)
            except (httpx.ConnectError, httpx.ConnectTimeout) as error:  # nothing was sent, so another may be tried
                fault = _reason(error)
            except httpx.LocalProtocolError as error:
                raise ToolError(f"The request is not valid HTTP: {error}.") from error
            except (httpx.TransportError, ssl.SSLError) as error:
                raise ToolError(
                    f"{url.host} may have acted on the request, but its answer failed: {_reason(error)}."
                ) from error
        raise ToolError(f"Cannot connect to {url.host}: {fault}.")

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


def body_text(response: httpx.Response, content: bytes) -> str | None:
    """None if the body is binary."""
    # The server picks the charset, and Python's codecs include some that are no charset and take quadratic time.
    encoding = response.encoding or "utf-8"
    try:
        text = content.decode("utf-8" if codecs.lookup(encoding).name in ("punycode", "idna") else encoding, "replace")
    except (LookupError, UnicodeError):
        return None
    return None if "\0" in text else text.removeprefix("\ufeff")
