"""What the three protocols share in writing a conversation: names, ids, attachments and a model's own blocks."""

import hashlib
import re
from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from operator import attrgetter
from typing import Any

from openagents import Attachment, Message, ToolCall
from openagents.toolkit import inline_text_files

PDF = "application/pdf"
IMAGES = ("image/png", "image/jpeg", "image/gif", "image/webp")
PORTABLE_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_-]{0,63}")
PORTABLE_ID = re.compile(r"[A-Za-z0-9_-]{1,40}")
NO_REPLY = Message("assistant", "(no reply)")
YOUR_IMAGES = "[Attached: the image that you made above.]"

_files_of = attrgetter("attachments")
_citations_of = attrgetter("citations")


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:9]


@lru_cache(1024)
def portable_name(name: str) -> str:
    """A name that every server accepts. It depends on no other tool's, so that history stays as it was sent."""
    if PORTABLE_NAME.fullmatch(name):
        return name
    plain = re.sub(r"[^A-Za-z0-9_-]+", "_", name)
    return f"{plain if PORTABLE_NAME.match(plain) else '_' + plain:.54}_{_digest(name)}"


class CallIds:
    """Gives each call an id that is unique in its request: the server's own, if this is that server."""

    def __init__(self, origin: str, form: re.Pattern[str], used: set[str]) -> None:
        self._origin = origin
        self._form = form
        self._used = used
        self._unanswered: deque[str] = deque()

    def of_call(self, call: ToolCall, message: Message) -> str:
        chosen = call.provider_id if message.origin == self._origin else ""
        if not chosen or chosen in self._used:
            chosen = call.id
            while chosen in self._used or not self._form.fullmatch(chosen):
                chosen = _digest(f"{chosen} {len(self._used)}")
        self._used.add(chosen)
        self._unanswered.append(chosen)
        return chosen

    def of_result(self, message: Message) -> str:
        """Results follow their calls in order. Their ids could not say so, in a history that repeats one."""
        return self._unanswered.popleft() if self._unanswered else message.call_id


def can_send(attachment: Attachment) -> bool:
    kind = attachment.media_type
    return kind == PDF or kind in IMAGES or bool(attachment.url and kind.startswith("image/"))


def text_and_files(message: Message) -> tuple[str, list[Attachment]]:
    """What no server takes becomes a note, since it would fail every later request of the session too."""
    if not message.attachments:
        return message.text, []
    message = inline_text_files(message)  # for a provider that is called outside a run
    notes = [f"[An attachment of type {x.media_type} cannot be shown.]" for x in message.attachments if not can_send(x)]
    return "\n".join(filter(None, [message.text, *notes])), [*filter(can_send, message.attachments)]


def with_replies_in_words(messages: list[Message], origin: str) -> list[Message]:
    """No API takes an image from the assistant, so a reply's images go with the next message from the user's side.

    Its citations become a note, unless its own server gets them back or its text has their URLs.
    """
    if not (any(map(_files_of, messages)) or any(map(_citations_of, messages))):
        return messages
    result: list[Message] = []
    images: list[Attachment] = []
    for index, message in enumerate(messages):
        if images and message.role == "user":
            text = f"{YOUR_IMAGES}\n\n{message.text}"
            message = replace(message, text=text, attachments=[*images, *message.attachments])
            images = []
        elif images and message.role != "tool":
            result.append(Message("user", YOUR_IMAGES, attachments=images))
            images = []
        if message.role == "assistant" and (message.attachments or message.citations):
            just_shown = [] if message.tool_calls else _in_results_before(messages, index)
            images = [image for image in message.attachments if image not in just_shown]
            message = replace(message, text=_words_of(message, origin), attachments=())
        result.append(message)
    return [*result, Message("user", YOUR_IMAGES, attachments=images)] if images else result


def _in_results_before(messages: list[Message], index: int) -> list[Attachment]:
    """An answer repeats a sub-agent's images. Only its own step is searched, since steps are written apart."""
    found: list[Attachment] = []
    while index and messages[index - 1].role == "tool":
        index -= 1
        found += messages[index].attachments
    return found


def _words_of(reply: Message, origin: str) -> str:
    has_own_blocks = reply.origin == origin and isinstance(reply.native, list)
    urls = [] if has_own_blocks else [each.url for each in reply.citations if each.url not in reply.text]
    if urls:
        return f"{reply.text}\n\n[Sources: {' '.join(dict.fromkeys(urls))}]"
    return reply.text if reply.text.strip() or reply.tool_calls or not reply.attachments else "(an image)"


def without_blank_turns(messages: list[Message]) -> list[Message]:
    """Servers refuse an empty reply, and some refuse the two user messages that leaving it out would put in a row."""
    kept: list[Message] = []
    skipped = False
    for message in messages:
        if message.role == "assistant" and not (message.tool_calls or message.text.strip()):
            skipped = True
            continue
        if skipped and message.role == "user" and kept and kept[-1].role in ("user", "tool"):
            kept.append(NO_REPLY)
        kept.append(message)
        skipped = False
    return kept


def as_url(attachment: Attachment) -> str:
    return attachment.url or f"data:{attachment.media_type};base64,{attachment.data}"


def in_reply_order(message: Message, origin: str) -> Iterator[tuple[dict[str, Any], str | ToolCall | None]]:
    """An assistant message in its server's order, as (fields, text), (fields, call) and (block, None).

    `native` lists {"block"}, {"text": length} and {"call"} slots, the last two with optional "fields".
    Slots of other kinds are their protocol's own, and come last.
    Text and calls come from the message itself, so that a hook's changes to them are what is sent.
    """
    slots = message.native if message.origin == origin and isinstance(message.native, list) else []
    text = message.text
    calls = [*reversed(message.tool_calls)]
    unchanged = sum(slot.get("text", 0) for slot in slots) == len(text)
    for slot in slots:
        if "block" in slot:
            yield slot["block"], None
            continue
        length = slot.get("text", 0) if unchanged else len(text)
        piece = text[:length]
        text = text[length:]
        if piece.strip():
            yield slot.get("fields", {}) if "text" in slot else {}, piece
        if "call" in slot and calls:
            yield slot.get("fields", {}), calls.pop()
    if text.strip():
        yield {}, text
    for call in reversed(calls):
        yield {}, call
