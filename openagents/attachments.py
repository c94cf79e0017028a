"""Text files: how one is checked as it comes in, and how it is shown to hooks and models."""

import hashlib
import json
import re
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from operator import attrgetter

from openagents.errors import ConfigError
from openagents.media import source_of, with_source
from openagents.messages import Attachment, Message

SHOWN_FILE = re.compile(r'<(file(?:-\w{16})?)(?: name=("(?:[^"\\]|\\.)*"))?>\n(.*)\n</\1>', re.DOTALL)
CLOSING_TAG = re.compile(r"</\s*file", re.IGNORECASE)


def checked_attachment(attachment: Attachment) -> Attachment:
    """As a run keeps it. A text file gets a type that says so, and is put in UTF-8 with "\\n" for each line end.

    Browsers label files by their endings and often wrongly, so what is not an image, sound or PDF is read to see if it
    is text. Raises `ConfigError` if it is not, unless it is a video.
    """
    kind = attachment.media_type.partition(";")[0].strip().lower()
    if kind == "application/pdf" or (kind.startswith(("image/", "audio/")) and kind != "image/svg+xml"):
        return attachment
    try:
        text = attachment.read_text()
    except ValueError as fault:
        if kind.startswith("video/"):  # which is also how TypeScript is labelled
            return attachment
        raise ConfigError(str(fault)) from None
    return Attachment.from_bytes(text.encode(), kind if attachment.is_text else "text/plain", attachment.name)


def labelled(attachment: Attachment) -> Attachment:
    """For a file of a result or an earlier message, where it is too late to refuse it. The model is told instead."""
    try:
        return checked_attachment(attachment)
    except ConfigError:
        return attachment


def inline_text_files(message: Message) -> Message:
    """The message as a model reads it: each text file follows its text, under its name, and is no attachment."""
    if not any(each.is_text for each in message.attachments):
        return message
    files = [_shown(each) for each in message.attachments if each.is_text]
    others = [each for each in message.attachments if not each.is_text]
    return replace(message, text="\n\n".join(filter(None, [message.text, *files])), attachments=others or ())


_files_of = attrgetter("attachments")


def all_inline(messages: list[Message]) -> list[Message]:
    if not any(map(_files_of, messages)):
        return messages[:]
    return [inline_text_files(message) if message.attachments else message for message in messages]


def copy_of_file(file: Attachment) -> Attachment:
    """It is neither read from the store nor decoded again."""
    source = source_of(file)
    copy = with_source(file.media_type, file.name, source) if source else replace(file)
    copy.media_type = file.media_type
    if file.is_text:
        _shown(file)
        copy._shown = file._shown  # type: ignore[misc]  # as below
    return copy


def _shown(file: Attachment) -> str:
    """Every request shows the file again, so it is decoded only if it has changed."""
    content = file.data, file.media_type, file.name
    if getattr(file, "_shown", (None,))[0] != content:
        file._shown = content, _framed(file)  # type: ignore[misc]  # mypy misses the slots of a base
    return file._shown[1]


def _framed(file: Attachment) -> str:
    try:
        text = file.read_text()
    except ValueError as fault:  # a tool's or a hook's file has passed no check, and must not fail every later request
        return f"[{fault}]"
    tag = "file"
    if CLOSING_TAG.search(text):  # escaping would change the text, and no text holds its own hash
        tag += f"-{hashlib.sha256(text.encode()).hexdigest()[:16]}"
    quoted = json.dumps(file.name, ensure_ascii=False).replace("<", r"\u003c").replace(">", r"\u003e")
    name = f" name={quoted}" if file.name else ""
    return f"<{tag}{name}>\n{text}\n</{tag}>"


async def screened_files(files: Sequence[Attachment], screen: Callable[[str], Awaitable[str]]) -> Sequence[Attachment]:
    """`screen` is given each text file as a model would read it, since its name may say as much as its text."""
    if not any(file.is_text for file in files):
        return files
    return [_from_shown(await screen(_shown(file)), file) if file.is_text else file for file in files]


def _from_shown(text: str, file: Attachment) -> Attachment:
    """If the frame is gone, so is the name."""
    name = ""
    if framed := SHOWN_FILE.fullmatch(text):
        with suppress(ValueError):
            name = json.loads(framed[2] or '""')
            text = framed[3]
    return Attachment.from_bytes(text.encode(errors="replace"), file.media_type, name)
