"""Some servers leave a model's reasoning at the start of its text, between <think> and </think>."""

import re
from typing import Literal

from openagents import Reply
from openagents.builtins.providers.replies import OnDelta

OPEN = "<think>"
CLOSE = "</think>"
TAG = re.compile(r"</?think>")


class ThinkTags:
    """Passes deltas on, with what is inside the tags as reasoning. A tag may be split between deltas.

    With `may_start_inside`, the server's template may have put the opening tag in the prompt. Text without one is
    then held until a tag or the reply's end shows what it is.
    """

    def __init__(self, on_delta: OnDelta, may_start_inside: bool) -> None:
        self._on_delta = on_delta
        self._may_start_inside = may_start_inside
        self._place: Literal["start", "unsure", "inside", "after", "answer"] = "start"
        self._before: list[str] = []  # what belongs to the text if no tag follows
        self._held = ""  # what may be the beginning of a tag

    def feed(self, kind: Literal["text", "reasoning", "tool_call"], text: str) -> None:
        if kind == "reasoning" and text:  # the server sets it apart itself
            self._may_start_inside = False
        if kind != "text" or self._place == "answer":
            self._on_delta(kind, text)
            return
        text = self._held + text
        self._held = ""
        if self._place == "start":
            text = self._at_start(text)
        if self._place == "unsure":
            text = self._unsure(text)
        if self._place == "inside":
            text = self._inside(text)
        if self._place == "after" and (text := text.lstrip()):
            self._place = "answer"
        if text:
            self._on_delta("text", text)

    def finish(self) -> None:
        if rest := "".join(self._before) + self._held:
            self._on_delta("reasoning" if self._place == "inside" else "text", rest)

    def _at_start(self, text: str) -> str:
        words = text.lstrip()
        if words.startswith(OPEN):
            self._place = "inside"
            self._before = []
            return words.removeprefix(OPEN)
        if OPEN.startswith(words):
            self._before.append(text.removesuffix(words))
            self._held = words
            return ""
        if self._may_start_inside:
            self._place = "unsure"
            return text
        self._place = "answer"
        return self._with_before(text)

    def _unsure(self, text: str) -> str:
        if tag := TAG.search(text):
            self._place = "inside" if tag[0] == CLOSE else "answer"
            return self._with_before(text)
        self._before.append(text[: -len(CLOSE)])
        self._held = text[-len(CLOSE) :]
        return ""

    def _with_before(self, text: str) -> str:
        text = "".join(self._before) + text
        self._before = []
        return text

    def _inside(self, text: str) -> str:
        thought, closed, rest = text.partition(CLOSE)
        if closed:
            self._place = "after"
        elif (last := thought.rfind("<")) >= 0 and CLOSE.startswith(thought[last:]):
            thought, self._held = thought[:last], thought[last:]
        if thought:
            self._on_delta("reasoning", thought)
        return rest


def move_to_reasoning(reply: Reply, may_start_inside: bool) -> None:
    if not TAG.search(reply.text):
        return
    parts: dict[str, list[str]] = {"text": [], "reasoning": []}
    tags = ThinkTags(lambda kind, text: parts[kind].append(text), may_start_inside and not reply.reasoning)
    tags.feed("text", reply.text)
    tags.finish()
    reply.text = "".join(parts["text"])
    reply.reasoning += "".join(parts["reasoning"]).strip()
