"""The operations of an OpenAPI document, as tools."""

import json
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import anyio
import httpx
from pydantic import Field

from openagents import Attachment, ConfigError, Context, Host, Tool, ToolError, tool
from openagents.builtins.tools.addresses import AddressGuard, origin
from openagents.builtins.tools.download import Download, Downloader, body_text, checked_url, status_error
from openagents.builtins.tools.openapi.document import MAX_BYTES, Document, Unusable
from openagents.builtins.tools.openapi.encoding import encode, escaped
from openagents.builtins.tools.openapi.operations import APIOperation, Inputs, bare, inputs, is_json, operations, server
from openagents.builtins.tools.openapi.schemas import Schemas, checker
from openagents.builtins.tools.paging import IMAGE_TYPES
from openagents.builtins.tools.selection import Selection
from openagents.toolkit import SAFE_METHODS

FETCH_SECONDS = 60
"""Seconds to fetch an OpenAPI document."""
MAX_PROBLEMS = 20
SHOWN_HEADERS = ("link", "location")  # the next page, and what was created


@tool(name="openapi")
class OpenAPI:
    """Offer each operation of an OpenAPI 3.0 or 3.1 document as a tool.

    Args:
        spec: The document's file or URL, in JSON or YAML.
        base_url: Where the API is; by default the document's first server.
        headers: Sent with each request to the API's origin, and hidden from the model.
        query: Query parameters, such as a key, that are sent and hidden likewise.
        include: The operations to offer, by name, `METHOD /path`, `tag:NAME` or a glob of those; by default all.
        exclude: Operations to leave out.
        approval: The operations that need approval, or true for all.
        prefix: Put before each tool's name, to tell two APIs apart.
        allow_private: True allows every address. A list allows those hosts, `host:port` pairs and networks.
        allow_slashes: Let a path parameter hold slashes, which are sent as %2F.
        max_bytes: The largest response, before and after decompression.
    """

    def __init__(
        self,
        host: Host,
        spec: str | Path,
        base_url: str | None = None,
        headers: dict[str, str] | None = None,
        query: dict[str, str] | None = None,
        include: list[str] | None = None,
        exclude: Sequence[str] = (),
        approval: list[str] | bool = False,
        prefix: Annotated[str, Field(pattern=r"^[A-Za-z0-9_-]{0,32}$")] = "",
        allow_private: bool | list[str] = False,
        allow_slashes: bool = False,
        max_bytes: Annotated[int, Field(gt=0)] = 5_000_000,
    ) -> None:
        """A file is read when the agent is built, and a URL at its first run. Convert Swagger 2.0 first, and bundle a
        document that refers to other files. Its security schemes are not read. If a fetched document names a server on
        another origin, confirm that with `base_url` to send it keys.

        A tool is named by its `operationId`, or else like `get_orders_id`. Each parameter is an argument, and the
        request's body is `body`. Of two named `id`, the one in the query is `id_query`. Arguments are checked first,
        except against `pattern`. A file in a multipart body can only be text.

        A success is `{"status": 200, "body": ...}`, with any `Link` and `Location` headers. Any other status is a tool
        error. GET, HEAD and OPTIONS are `read_only`, and the rest are `sequential`.
        """
        AddressGuard(allow_private)  # refuses a bad entry now, and not at the first run
        self._headers, self._query, self._prefix = headers or {}, query or {}, prefix
        self._allow_private, self._allow_slashes, self._max_bytes = allow_private, allow_slashes, max_bytes
        self._selection = Selection(include, exclude, approval)
        self._base_url = _configured_url("base_url", base_url) if base_url else None
        if self._base_url and (self._base_url.query or self._base_url.userinfo):
            raise ConfigError('base_url: it cannot hold a query or a password. Put those in "query" or "headers".')
        self._spec_url = _configured_url("spec", spec) if isinstance(spec, str) and "://" in spec else None
        self._tools: list[Tool] | None = None
        if self._spec_url:  # the rest of a URL may hold a key
            self._label = f"the OpenAPI document at {self._spec_url.netloc.decode()}"
            return
        self._label = str(file := host.folder / Path(spec).expanduser())
        try:
            with file.open("rb") as opened:
                content = opened.read(MAX_BYTES + 1)
        except OSError as error:
            raise ConfigError(f"{file}: {error.strerror}. Give a file, or a URL that starts with https://.") from error
        host.protected_paths.add(file)  # it says where the keys go
        self._tools = self._tools_from(content, None)

    async def tools(self) -> list[Tool]:
        if self._tools is None:
            self._tools = await anyio.to_thread.run_sync(self._tools_from, *await self._fetched())
        return self._tools

    async def _fetched(self) -> tuple[bytes, httpx.URL]:
        assert self._spec_url
        url, api = self._spec_url, self._base_url or self._spec_url
        try:
            with anyio.fail_after(FETCH_SECONDS):
                # A public document is often on another's host, so the keys go only if they are asked for.
                final, response, content, _ = await Downloader(self._allow_private, None, MAX_BYTES).download(
                    "GET", str(url), {}
                )
                if response.status_code in (401, 403) and origin(url) == origin(api):
                    keyed = url.copy_merge_params(self._query) if self._query else url
                    final, response, content, _ = await self._client(api, MAX_BYTES).download("GET", str(keyed), {})
        except (ToolError, TimeoutError) as error:
            reason = str(error) or f"It took over {FETCH_SECONDS} seconds."
            raise ConfigError(f"cannot fetch {self._label}. {reason}") from None
        if not response.is_success:
            raise ConfigError(f'cannot fetch {self._label}: it answered {response.status_code}. Check "spec".')
        return content, final.copy_with(query=None, fragment=None)

    def _client(self, api: httpx.URL, max_bytes: int) -> Downloader:
        client = Downloader(self._allow_private, {str(api): self._headers}, max_bytes)
        client.secrets.add(self._query.values())
        return client

    def _tools_from(self, content: bytes, fetched_from: httpx.URL | None) -> list[Tool]:
        try:
            document = Document(content)
            listed = operations(document, self._prefix)
            self._selection.check([name for each in listed for name in each.names])
            if not (chosen := [each for each in listed if self._selection.offers(*each.names)]):
                raise Unusable('it has no operation to offer. Check its "paths", and "include" and "exclude".')
            levels = [document.root] if document.root.get("servers") else [chosen[0].own, chosen[0].shared]
            api = self._server(fetched_from, *levels)
            if self._spec_url and not self._base_url and (self._headers or self._query):
                self._check_same_origin(self._spec_url, api)
        except Unusable as error:
            raise ConfigError(f"{self._label}: {error}") from None
        client, schemas, tools, problems = self._client(api, self._max_bytes), Schemas(document), [], []
        for each in chosen:
            try:
                url = self._server(fetched_from, each.own, each.shared, document.root)
                tools.append(self._tool(document, schemas, each, client, url, origin(url) == origin(api)))
            except (Unusable, RecursionError) as error:
                fault = error if isinstance(error, Unusable) else "its schemas are nested too deeply."
                where = f'{self._label}: the operation "{each.id or each.name}" ({each.route})'
                problems.append(f'{where}: {fault} "exclude" can leave the operation out.')
                if len(problems) == MAX_PROBLEMS:
                    break
        if problems:
            raise ConfigError(*map(client.redact, problems))
        return tools

    def _check_same_origin(self, spec: httpx.URL, api: httpx.URL) -> None:
        """Whoever can change a document on the web must not get to choose where the keys go."""
        if origin(spec) != origin(api):
            raise Unusable(
                f"its server is {api.scheme}://{api.netloc.decode()}, another origin than its own. "
                'To send your "headers" and "query" there, set "base_url".'
            )

    def _server(self, fetched_from: httpx.URL | None, *levels: dict[str, Any]) -> httpx.URL:
        if self._base_url:
            return self._base_url
        address = server(*levels)
        try:
            return checked_url(address, fetched_from).copy_with(query=None, fragment=None)
        except ToolError:
            raise Unusable(f'its server, "{address:.200}", is not a full http or https URL. Set "base_url".') from None

    def _tool(
        self,
        document: Document,
        schemas: Schemas,
        operation: APIOperation,
        client: Downloader,
        url: httpx.URL,
        keyed: bool,
    ) -> Tool:
        configured = {("header", name.lower()) for name in self._headers} | {("query", name) for name in self._query}
        taken = inputs(document, operation, configured)
        schema, reads = schemas.arguments(taken.schemas, taken.required), operation.method in SAFE_METHODS
        return Tool(
            self._prefix + operation.name,
            operation.description,
            schema,
            partial(self._invoke, client, str(url).rstrip("/"), self._query if keyed else {}, operation, taken),
            checker(schema),
            approval=self._selection.needs_approval(*operation.names),
            read_only=reads,
            sequential=not reads,
            timeout_ms=client.timeout_ms,
        )

    async def _invoke(
        self,
        client: Downloader,
        base: str,
        keys: dict[str, str],
        operation: APIOperation,
        taken: Inputs,
        arguments: dict[str, Any],
        context: Context,
    ) -> Any:
        path, query, headers, content = encode(operation.path, taken, arguments, self._allow_slashes)
        fixed = {escaped(name): escaped(value) for name, value in keys.items()}
        query = [pair for pair in query if pair.partition("=")[0] not in fixed] + [*map("=".join, fixed.items())]
        address = base + path + "?" * bool(query) + "&".join(query)
        headers = {"accept": "application/json, */*;q=0.5", **headers}
        return _result(client, await client.download(operation.method, address, headers, content))


def _configured_url(option: str, address: str) -> httpx.URL:
    try:
        return checked_url(address)
    except ToolError:  # its message quotes the address
        raise ConfigError(
            f"{option}: this is not an http or https URL. Write it like https://example.com/v1."
        ) from None


def _result(client: Downloader, answer: Download) -> Any:
    _, response, content, _ = answer
    media_type = bare(response.headers.get("content-type", ""))
    if response.is_success and media_type in IMAGE_TYPES:
        return Attachment.from_bytes(content, media_type)
    text = body_text(response, content)
    if text is None:
        text = f"<{len(content)} bytes of binary data>"
    elif is_json(media_type):
        with suppress(ValueError, RecursionError):  # written anew, since the server's escapes could hide a key
            text = json.dumps(json.loads(text, parse_constant=str), ensure_ascii=False)
    body = text = client.redact(text)
    if not response.is_success:
        raise status_error(answer, text)
    if is_json(media_type):
        with suppress(ValueError, RecursionError):
            body = json.loads(text)
    headers = {name: client.redact(response.headers[name]) for name in SHOWN_HEADERS if name in response.headers}
    return {"status": response.status_code, **({"headers": headers} if headers else {}), "body": body}
