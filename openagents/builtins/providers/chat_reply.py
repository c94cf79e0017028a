"""Reads a Chat Completions reply, streamed or whole."""

from dataclasses import dataclass, field
from typing import Any

from openagents import Attachment, Charge, Citation, ProviderError, Reply
from openagents.builtins.providers import sources
from openagents.builtins.providers.charges import openai_charge
from openagents.builtins.providers.failures import from_payload
from openagents.builtins.providers.replies import ENDINGS, OnDelta, ReplyReader, joined, make_reply, tool_call
from openagents.builtins.providers.transport import json_text

FAILURES = ("error", "abort", "network_error", "insufficient_system_resource", "function_call_filter")
SOURCE_LISTS = frozenset(("citations", "search_results", "web_search"))
SERVERS_OWN = frozenset(("images", "annotations", "executed_tools"))
GROWING = ("text", "summary")  # the fields of a reasoning detail that arrive in pieces


@dataclass(slots=True)
class PartialCall:
    id: Any = ""
    index: Any = None
    name: str = ""
    arguments: list[str] = field(default_factory=list)
    extra: Any = None


class ChatReader(ReplyReader):
    def __init__(self, on_delta: OnDelta | None) -> None:
        super().__init__(on_delta)
        self.text: list[str] = []
        self.reasoning: list[str] = []
        self.refusal: list[str] = []
        self.calls: list[PartialCall] = []
        self.by_index: dict[Any, PartialCall] = {}
        self.by_id: dict[Any, PartialCall] = {}
        self.details: list[list[dict[str, Any]]] = []
        self.reasoning_field = ""
        self.finish = ""
        self.extra: Any = None
        self.annotations: list[Any] = []
        self.found: list[Citation] = []  # by the server's own tools
        self.images: list[Attachment] = []

    def on_done(self) -> None:
        self.ended = True
        self.is_complete = True

    def on_document(self, document: Any) -> None:
        self.note_usage(document)
        if not SOURCE_LISTS.isdisjoint(document):
            self.found += sources.listed(document)
        if not document.get("choices"):
            raise from_payload(document, 200)
        choice = document["choices"][0]
        self.on_delta = lambda kind, text: None
        self._end(choice)
        message = choice["message"] if not ENDINGS.get(self.finish) else choice.get("message") or {}
        for position, call in enumerate(message.pop("tool_calls", None) or ()):
            self._call({**call, "index": position})
        self.details = [[detail] for detail in message.pop("reasoning_details", None) or ()]
        self._delta(message)

    def on_event(self, event: dict[str, Any]) -> None:
        if event.get("usage") or not self.envelope:
            self.note_usage(self.envelope | event)
        if not SOURCE_LISTS.isdisjoint(event):
            self.found = sources.listed(event) or self.found
        for choice in event.get("choices") or ():
            if choice.get("index"):
                continue
            if delta := choice.get("delta"):
                if len(delta) == 1 and type(text := delta.get("content")) is str:  # nearly every event
                    self.text.append(text)
                    self.on_delta("text", text)
                else:
                    self._delta(delta)
            if choice.get("finish_reason") or "error" in choice:
                self._end(choice)

    def _end(self, choice: dict[str, Any]) -> None:
        if choice.get("error"):
            raise from_payload(choice)
        reason = str(choice.get("finish_reason") or "")
        if not ENDINGS.get(self.finish):  # a later "stop" does not undo a cut
            self.finish = reason.partition(":")[0].lower()
            vendors_own = str(choice.get("native_finish_reason")).lower()  # OpenRouter calls unknown ones "stop"
            if self.finish == "stop" and vendors_own in ENDINGS:
                self.finish = vendors_own
        if self.finish in FAILURES:
            raise ProviderError(f'the reply ended with "{reason}".', retryable=True)
        self.is_complete = self.is_complete or bool(reason)

    def _delta(self, delta: dict[str, Any]) -> None:
        for name in ("reasoning_content", "reasoning"):
            if (thought := delta.get(name)) and isinstance(thought, str):
                self._think(name, thought)
                break
        for detail in delta.get("reasoning_details") or ():
            self._detail(detail)
        content = delta.get("content") or ()
        for part in [{"text": content}] if isinstance(content, str) else content:
            if thinking := part.get("thinking"):
                self._think(
                    "content", thinking if isinstance(thinking, str) else joined(x.get("text", "") for x in thinking)
                )
            elif part.get("type", "text") == "text" and (text := part.get("text")):
                self.text.append(text)
                self.on_delta("text", text)
            elif part.get("refusal"):
                self.refusal.append(part["refusal"])
            else:
                self._image(part)
        if not SERVERS_OWN.isdisjoint(delta):
            self._servers_own(delta)
        if delta.get("refusal"):
            self.refusal.append(delta["refusal"])
        for call in delta.get("tool_calls") or ():
            self._call(call)
        self.extra = delta.get("extra_content") or self.extra

    def _servers_own(self, delta: dict[str, Any]) -> None:
        """What the server's own tools have made or found."""
        for part in sources.objects(delta.get("images")):
            self._image(part)
        self.annotations += sources.objects(delta.get("annotations"))
        for tool in sources.objects(delta.get("executed_tools")):  # Groq's
            if isinstance(results := tool.get("search_results"), dict):
                self.found += map(sources.citation, sources.objects(results.get("results")))

    def _image(self, part: dict[str, Any]) -> None:
        url = part.get("image_url")
        url = url.get("url") if isinstance(url, dict) else url
        if url and isinstance(url, str) and (image := sources.image(url)) not in self.images:
            self.images.append(image)

    def _think(self, name: str, text: str) -> None:
        self.reasoning_field = name
        self.reasoning.append(text)
        self.on_delta("reasoning", text)

    def _detail(self, detail: dict[str, Any]) -> None:
        last = self.details[-1][-1] if self.details else {}
        same = all(last.get(name) == detail.get(name) for name in ("type", "index"))
        if last and same and "data" not in detail and not last.get("signature"):
            self.details[-1].append(detail)
        else:
            self.details.append([detail])
        if not self.reasoning_field:
            self.on_delta("reasoning", _words(detail))

    def _call(self, piece: dict[str, Any]) -> None:
        function = piece.get("function") or {}
        name = function.get("name") or ""
        arguments = function.get("arguments")
        if not isinstance(arguments, str):
            arguments = "" if arguments is None else json_text(arguments)
        call = self._continued(piece.get("index"), piece.get("id"), name, arguments)
        if call is None:
            self.calls.append(call := PartialCall(index=piece.get("index")))
        call.id = call.id or piece.get("id")
        self.by_index[call.index] = self.by_id[call.id] = call
        call.name += "" if name == call.name else name
        call.extra = piece.get("extra_content") or call.extra
        if arguments:
            call.arguments.append(arguments)
            self.on_delta("tool_call", arguments)

    def _continued(self, index: Any, call_id: Any, name: str, arguments: str) -> PartialCall | None:
        """The call that a piece belongs to. Servers leave out, reuse and repeat both indexes and ids."""
        if not self.calls:
            return None
        call = self.calls[-1] if index is None else self.by_index.get(index)
        if call_id and (known := self.by_id.get(call_id)) and index in (None, known.index):
            call = known
        elif call is None:
            return self.calls[-1] if not (call_id or name or arguments) else None  # a signature on its own
        elif call_id and call.id and (name or not arguments):
            return None
        starts_again = name and call.arguments and (name != call.name or arguments.startswith("{"))
        if starts_again and call.name and call.arguments[-1].rstrip().endswith("}"):
            return None
        return call

    def read_charges(self) -> list[Charge]:
        return [openai_charge(self.usage, self.envelope, "prompt_tokens", "completion_tokens")]

    def written(self) -> int:
        arguments = [piece for call in self.calls for piece in call.arguments]
        return sum(len(str(piece)) for piece in [*self.text, *self.reasoning, *arguments])

    def reply(self) -> Reply:
        details = [_merged(pieces) for pieces in self.details]
        native: dict[str, Any] = {}
        if details:
            native["fields"] = {"reasoning_details": details}
        elif self.reasoning_field:
            native["reasoning_field"] = self.reasoning_field
        if self.extra:
            native.setdefault("fields", {})["extra_content"] = self.extra
        if any(extras := [call.extra for call in self.calls]):
            native["call_extras"] = extras
        reply = make_reply(
            joined(self.text + self.refusal),
            [tool_call(call.name, joined(call.arguments), call.id) for call in self.calls],
            "refusal" if self.refusal else ENDINGS.get(self.finish),
            self.charges[0].usage,
            joined(self.reasoning or map(_words, details)),
            native,
        )
        reply.attachments = self.images or ()
        if self.annotations or self.found:
            reply.citations = sources.distinct(sources.annotated(self.annotations, len(reply.text))) or self.found or ()
        return reply


def _words(detail: dict[str, Any]) -> str:
    return str(detail.get("text") or detail.get("summary") or "")


def _merged(pieces: list[dict[str, Any]]) -> dict[str, Any]:
    detail = pieces[0] | {name: value for piece in pieces for name, value in piece.items() if value}
    growing = [name for name in GROWING if isinstance(detail.get(name), str)]
    return detail | {name: joined(piece.get(name) or "" for piece in pieces) for name in growing}
