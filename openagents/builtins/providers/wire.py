"""The part of a provider that is the same in every protocol: its options, and the making of one request."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple

import httpx
from pydantic import PositiveInt

from openagents import Charge, ConfigError, Host, Message, ProviderError, Reply, Request, ToolSpec
from openagents.builtins.providers import forms
from openagents.builtins.providers.charges import count
from openagents.builtins.providers.history import (
    IMAGES,
    PDF,
    PORTABLE_ID,
    CallIds,
    can_send,
    portable_name,
    with_replies_in_words,
)
from openagents.builtins.providers.history_cache import HistoryCache, forget_conversations
from openagents.builtins.providers.keys import KeyFunction
from openagents.builtins.providers.learned import fingerprint, learned_about, with_facts
from openagents.builtins.providers.reading import LLAMA_CPP
from openagents.builtins.providers.refusals import read_refusal
from openagents.builtins.providers.replies import ReplyReader
from openagents.builtins.providers.silent_cuts import CutCheck, read_lost_user
from openagents.builtins.providers.tidying import Tidier
from openagents.builtins.providers.transport import TIMEOUT_MS, Endpoint, json_bytes
from openagents.builtins.providers.vendors import (
    MISTRAL,
    OLLAMA,
    OPENROUTER,
    Vendor,
    vendor_at,
)
from openagents.toolkit import did_you_mean

Json = dict[str, Any]
MISTRAL_ID = re.compile(r"[A-Za-z0-9]{9}")
CAP_FIELDS = ("max_tokens", "max_completion_tokens", "max_output_tokens")
NAMES_FORMAT = re.compile(r"schema|format|output_config|grammar|structured|json", re.IGNORECASE)
CONTINUE = Message("user", "Continue.")
OLLAMA_PORT = 11434
OLLAMA_FINGERPRINT = "fp_ollama"


class Destination(NamedTuple):
    """Where a provider's requests go, and how its key does."""

    base: str
    path: str
    vendor: Vendor | None
    key_header: str | None


def unbracketed(value: Json | list[Json]) -> bytes:
    return json_bytes(value)[1:-1]


class WireProvider:
    """A subclass gives a protocol's `fields`, `items`, `tool`, `choice` and `reader`.

    `complete` prepares a request and calls `respond`, which a protocol overrides if one reply can take several
    requests. Each of those is a `send`.
    """

    vendor: ClassVar[Vendor | None] = None
    key_header: ClassVar[str | None] = None
    fixed_headers: ClassVar[Mapping[str, str]] = {}
    path: ClassVar[str]
    history_field: ClassVar[str] = "messages"
    reader: ClassVar[type[ReplyReader]]
    # Fields that the user did not ask for. If a server's refusal names one, the request is sent without it.
    optional_fields: ClassVar[tuple[str, ...]] = ()

    def __init__(
        self,
        host: Host,
        model: str,
        api_base: str | None = None,
        api_key_env: str | None = None,
        temperature: float | None = None,
        max_tokens: PositiveInt | None = None,
        timeout_ms: PositiveInt = TIMEOUT_MS,
        stream: bool | None = None,
        tool_choice: str | dict[str, Any] | None = None,
        headers: dict[str, str] | None = None,
        query: dict[str, str | int] | None = None,
        body: dict[str, Any] | None = None,
        transport: httpx.AsyncBaseTransport | None = None,
        api_key: str | KeyFunction | None = None,
        think_tags: bool | None = None,
    ) -> None:
        """These go in `llm`, and are the same for every provider but `mock`.

        The key is `api_key`, or else that of `api_key_env`, or one in `headers`. With none, a vendor's host gets that
        vendor's variable, which is `AZURE_OPENAI_API_KEY` for Azure and `OLLAMA_API_KEY` for ollama.com. A local server
        needs no key, and any other host gets none. `OPENAI_BASE_URL`, `ANTHROPIC_BASE_URL`, `GEMINI_BASE_URL`,
        `GROQ_BASE_URL`, `DEEPSEEK_BASE_URL`, `MISTRAL_BASE_URL` and `OPENROUTER_BASE_URL` each move their vendor and
        its key to another address. Redirects are not followed.

        `HTTP_PROXY`, `HTTPS_PROXY`, `ALL_PROXY`, `NO_PROXY`, `SSL_CERT_FILE` and `SSL_CERT_DIR` are obeyed. A server on
        loopback is reached directly, unless the proxy is on loopback too. `speedups` is not used on trio, by
        `openagents run`, or through a SOCKS or https proxy.

        An output schema is always in the system message, and the server is asked to enforce it when no tools are
        offered. Reasoning goes back only to the model that wrote it. If a server refuses a field that you did not ask
        for, such as `stream_options`, it is asked again without it.

        Local means a loopback or private address, a name without a dot, or one under `.localhost`, `.local`,
        `.internal`, `.lan` or `.home.arpa`.

        Args:
            model: The model's name, as the server knows it.
            api_base: The server's URL, such as http://localhost:8080/v1.
            api_key_env: The environment variable that holds the key; by default the vendor's usual one.
            temperature: The sampling temperature; by default the server's.
            max_tokens: The most tokens in one reply.
            timeout_ms: The longest silence from the server.
            stream: Forces streaming on or off; by default a request streams when someone is listening.
            tool_choice: "auto", "none", "required" or a tool's id. The last two hold until a tool has answered.
            headers: Extra request headers.
            query: Extra query parameters.
            body: Extra fields of the request's JSON; null removes a field.
            transport: An httpx transport to send requests through, in Python. It stays yours to close.
            api_key: The key itself, or a function that gives it for each request. It outranks `api_key_env`.
            think_tags: Whether a reply's reasoning ends at `</think>`; by default only if it opens with `<think>`.
        """
        place = self.place(self.base(api_base, host.env))
        endpoint = Endpoint(
            host.env,
            place.base,
            place.path,
            api_key_env=api_key_env,
            vendor=place.vendor,
            key_header=place.key_header,
            headers={**self.fixed_headers, **(headers or {})},
            query={name: str(value) for name, value in (query or {}).items()},
            timeout_ms=timeout_ms,
            transport=transport,
            api_key=api_key,
            folder=host.folder,
        )
        self.model = model
        self.temperature = temperature
        self.max_tokens = max_tokens
        self.stream = stream
        self.tool_choice = tool_choice
        self.body = body or {}
        self.think_tags = think_tags
        self._use(endpoint)

    def _use(self, endpoint: Endpoint) -> None:
        self.endpoint = endpoint
        self.origin = f"{self.model}@{endpoint.address}"
        self.history_cache = HistoryCache()
        self._latest_tools = b"", b""  # the JSON of the tools as they were given, and as they were sent
        self.vendor_name = endpoint.vendor.name if endpoint.vendor else ""
        self.learned = learned_about(self.origin, endpoint.url.params.get("api-version", ""), endpoint.transport)
        self._is_at_ollama = endpoint.vendor == OLLAMA or endpoint.url.port == OLLAMA_PORT
        self._may_cut = vendor_at(endpoint.url.host) is None  # Ollama's hosted service refuses instead

    def for_protocol(self, protocol: type["WireProvider"]) -> "WireProvider":
        """A provider with the same server and options, for another of its protocols."""
        twin = object.__new__(protocol)
        vars(twin).update(vars(self))
        twin._use(self.endpoint.beside(self.path.removeprefix("v1/"), protocol.path))
        return twin

    def erase_session(self, session_id: str, run_ids: Sequence[str]) -> None:
        forget_conversations()

    def extra_fields(self, request: Request) -> Json:
        """The agent's `body`, and over it the ask's."""
        return {**self.body, **(request.options.get("body") or {})}

    def setting(self, request: Request, name: str, default: Any = None) -> Any:
        return self.extra_fields(request).get(name, default)

    def option(self, request: Request, name: str) -> Any:
        """`temperature` or `max_tokens`: the ask's, or else the agent's."""
        return request.options.get(name, getattr(self, name))

    def output_cap(self, request: Request) -> int:
        """The most tokens that the reply may have, or 0 if that is left to the server."""
        if not (self.body or request.options):
            return self.max_tokens or 0
        extra = self.extra_fields(request)
        given = [count(extra, name) for name in CAP_FIELDS if name in extra]
        return max(given) if given else self.option(request, "max_tokens") or 0

    def base(self, api_base: str | None, env: Mapping[str, str]) -> str:
        if api_base := api_base or (self.vendor and self.vendor.base(env)):
            return api_base
        raise ConfigError('api_base is required: give the server\'s URL, such as "http://localhost:8080/v1".')

    def place(self, base: str) -> Destination:
        return Destination(base, self.path, self.vendor, self.key_header)

    def path_ending(self, request: Request) -> str:
        return ""

    def routers_cache_mark(self, refused: frozenset[str]) -> Json | None:
        """Claude caches only what it is asked to. With this, OpenRouter marks the end of each request."""
        is_claude = self.endpoint.vendor == OPENROUTER and self.model.lstrip("~").startswith("anthropic/")
        return {"type": "ephemeral"} if is_claude and "cache_control" not in refused else None

    def fields(self, request: Request, stream: bool, schema: Json | None, refused: frozenset[str]) -> Json:
        """The protocol's own fields, apart from the history and the tools. None leaves a field out."""
        raise NotImplementedError

    def items(self, messages: list[Message], ids: CallIds) -> list[Json]:
        raise NotImplementedError

    def tool(self, name: str, spec: ToolSpec) -> Json:
        raise NotImplementedError

    def choice(self, mode: str, name: str | None) -> Any:
        """`mode` is "auto", "none" or "required"; with a `name`, that tool is the one required."""
        raise NotImplementedError

    def history(self, request: Request, refused: frozenset[str]) -> bytes:
        """The conversation as the items of a JSON list, without its brackets."""
        return self.history_cache.json(
            request.messages, request.series, lambda part, used, _: unbracketed(self.write(part, used))
        )

    def write(self, messages: list[Message], used_ids: set[str]) -> list[Json]:
        id_form = MISTRAL_ID if self.endpoint.vendor == MISTRAL else PORTABLE_ID
        return self.items(with_replies_in_words(messages, self.origin), CallIds(self.origin, id_form, used_ids))

    async def complete(self, request: Request) -> Reply:
        """If the server names a fault of form, such as the order of roles, it is asked again with that fixed."""
        fixes = request.options.get("fixes", ())
        while True:
            sent = forms.fixed(request, fixes) if fixes else request
            try:
                reply = await self._complete(sent)
            except ProviderError as error:
                read_lost_user(error, sent)
                read_refusal(error, sent)
                fix = next((name for name in error.refused if forms.would_change(request, fixes, name)), None)
                if fix is None or error.status == 200:  # listeners may have had part of that reply
                    raise
                fixes = [*fixes, fix]
            else:
                return forms.restored(reply, request, fixes) if fixes else reply

    async def _complete(self, request: Request) -> Reply:
        last = request.messages[-1] if request.messages else None
        if last is None or last.role in ("assistant", "system"):
            # Servers refuse a request that ends otherwise, or take it as the start of their own answer.
            request = replace(request, messages=[*request.messages, CONTINUE])
        elif last.role == "user" and (unfit := [x for x in last.attachments if not (can_send(x) or x.is_text)]):
            files = ", ".join(f"{x.name} ({x.media_type})".strip() for x in unfit)
            raise ConfigError(f"The attachment {files} cannot be sent. Use text, {', '.join(IMAGES)} or {PDF}.")

        tidier = Tidier(request, self.think_tags, self.endpoint.vendor)
        reply = await self._uncut_reply(replace(request, on_delta=tidier.on_delta) if request.on_delta else request)
        tidier.finish(reply)
        return reply

    async def _uncut_reply(self, request: Request) -> Reply:
        check = self._cut_check(request)
        if check:
            await check.before()
        reply = await self.respond(request)
        if check := check or self._cut_check(request):  # the reply may have shown what server this is
            await check.after(reply.usage.input_tokens)
        return reply

    def _cut_check(self, request: Request) -> CutCheck | None:
        if not (self._may_cut and (self._is_at_ollama or self.learned.is_ollama)):
            return None
        caps = [name for name in CAP_FIELDS if self.setting(request, name)]
        return CutCheck(request, self.respond, self.learned, caps)

    async def respond(self, request: Request) -> Reply:
        return (await self.post_for_reply(request))[0]

    async def post_for_reply(self, request: Request) -> tuple[Reply, ReplyReader]:
        """One reply. If the server refuses something that the user did not ask for, it is asked without."""
        # With tools on offer, a server's own output format can keep the model from calling them.
        schema = None if request.tools else request.output_schema
        schema_key = "" if schema is None else fingerprint(json_bytes(schema))
        known = self.learned.refused
        refused = known
        refusal = None
        sent = b""
        while True:
            body = self._body(request, None if schema_key in refused else schema, refused)
            if refusal and body == sent:
                raise refusal
            reader = self.reader(request.on_delta)
            sent = body
            try:
                await self._post(request, body, reader)
                break
            except ProviderError as error:
                has_no_route = error.status == 404 and "cache_control" in str(error)  # OpenRouter's
                if not (error.status in (400, 422) or has_no_route) or error.context_overflow:
                    raise
                # A refusal that is worth retrying is about the model's words, and may quote them.
                named = {word for word in self.optional_fields if word in str(error) and not error.retryable}
                # A complaint about the change itself says less than the one that led to it.
                refusal = refusal if refusal and named & refused else error
                refused |= named - refused or {schema_key}
        form = f"stream={self._is_streamed(request)} cap={bool(self.output_cap(request))} schema={schema_key}"
        if refusal is None:
            self.learned.note_answer(form)
        elif not refusal.retryable and self.learned.is_lesson(form, (refused - known) - {""}, request):
            unnamed = () if NAMES_FORMAT.search(str(refusal)) else [schema_key]
            self.learned.refused = with_facts(self.learned.refused, refused.difference(unnamed))
        reply = reader.result
        reply.origin = self.origin
        reply.model = self.model
        reply.vendor = self.vendor_name
        if reply.finish_reason == "tool_calls" and (cap := self.output_cap(request)) and reader.reached(cap):
            # Some servers close cut arguments into valid JSON, and do not say that they were cut.
            reply.finish_reason = "length"
            reply.native = None
        return reply, reader

    async def _post(self, request: Request, body: bytes, reader: ReplyReader) -> None:
        """Whatever becomes of the request, what it was charged is told."""
        headers = request.options.get("headers")
        query = request.options.get("query")
        try:
            await self.endpoint.post(
                body, reader, headers, query, self.extra_fields(request), self.path_ending(request)
            )
        except BaseException:
            self._tell(request, reader.charges_so_far(), reader)
            raise
        self._tell(request, reader.charges, reader)
        if reader.envelope.get("system_fingerprint") == OLLAMA_FINGERPRINT:
            self.learned.is_ollama = True

    def _tell(self, request: Request, charges: list[Charge], reader: ReplyReader) -> None:
        for charge in charges:
            charge.vendor = self.vendor_name
            charge.origin = self.origin
            if not charge.model or reader.server == LLAMA_CPP:  # it may give its model one of OpenAI's names
                charge.model = self.model
            if request.on_charge:
                request.on_charge(charge)

    def _is_streamed(self, request: Request) -> bool:
        return request.on_delta is not None if self.stream is None else self.stream

    def _body(self, request: Request, schema: Json | None, refused: frozenset[str]) -> bytes:
        stream = self._is_streamed(request)
        fields: Json = {
            "model": self.model,
            "temperature": self.option(request, "temperature"),
            "stream": stream or None,
        }
        fields |= self.fields(request, stream, schema, refused)
        if request.tools:
            fields["tool_choice"] = self._choice(request)
        own_tools = fields.pop("tools", [])
        for extra in (self.body, request.options.get("body") or {}):
            for name, value in extra.items():
                own = fields.get(name)
                if isinstance(own, dict) and isinstance(value, dict) and "type" not in value:
                    value = own | value  # such as an effort beside the output format
                fields[name] = value
        more_tools = [*own_tools, *(fields.pop("tools", None) or ())]  # the user's add to the agent's
        parts = [unbracketed({name: value for name, value in fields.items() if value is not None})]
        tools = self._tools(request.tools)
        if more_tools:
            tools = b",".join(filter(None, [tools, unbracketed(more_tools)]))
        if tools:
            parts.append(b'"tools":[%s]' % tools)
        if self.history_field in fields:
            return b"{%s}" % b",".join(filter(None, parts))
        opening = b",".join(filter(None, [*parts, b'"%s":[' % self.history_field.encode()]))
        return b"".join([b"{", opening, self.history(request, refused), b"]}"])  # it may be huge, so it is copied once

    def _tools(self, tools: Sequence[ToolSpec]) -> bytes:
        """Rewriting the schemas costs far more than finding that they have not changed."""
        given = json_bytes([(tool.name, tool.description, tool.parameters) for tool in tools])
        known, sent = self._latest_tools
        if given != known:
            sent = unbracketed([self.tool(portable_name(tool.name), tool) for tool in tools])
            self._latest_tools = given, sent
        return sent

    def _choice(self, request: Request) -> Any:
        wanted = request.options.get("tool_choice")
        if wanted is None:
            # An agent that always had to call a tool could never answer.
            has_called = request.messages[-1].role == "tool" and self.tool_choice not in ("auto", "none")
            wanted = None if has_called else self.tool_choice
        if not isinstance(wanted, str):
            return wanted
        if wanted in ("auto", "none", "required"):
            return self.choice(wanted, None)
        names = [tool.name for tool in request.tools]
        if wanted not in names:
            hint = did_you_mean(wanted, ["auto", "none", "required", *names])
            raise ConfigError(f'tool_choice "{wanted}" is not a tool on offer. {hint}')
        return self.choice("required", portable_name(wanted))

    async def aclose(self) -> None:
        await self.endpoint.aclose()
