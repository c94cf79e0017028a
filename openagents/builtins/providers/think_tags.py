"""Some servers leave a model's reasoning at the start of its text, between <think> and </think>."""

from typing import Literal

from openagents import Reply
from openagents.builtins.providers.replies import OnDelta

OPEN, CLOSE = "<think>", "</think>"


class ThinkTags:
    """Passes deltas on, with what is inside the tags as reasoning. A tag may be split between deltas."""

    def __init__(self, on_delta: OnDelta) -> None:
        self._on_delta = on_delta
        self._place: Literal["start", "inside", "after", "answer"] = "start"
        self._blanks: list[str] = []  # those before the first word, which belong to the text if no tag follows
        self._held = ""  # what may be the beginning of a tag

    def feed(self, kind: Literal["text", "reasoning", "tool_call"], text: str) -> None:
        if kind != "text" or self._place == "answer":
            self._on_delta(kind, text)
            return
        text, self._held = self._held + text, ""
        if self._place == "start":
            text = self._at_start(text)
        if self._place == "inside":
            text = self._inside(text)
        if self._place == "after" and (text := text.lstrip()):
            self._place = "answer"
        if text:
            self._on_delta("text", text)

    def finish(self) -> None:
        if rest := "".join(self._blanks) + self._held:
            self._on_delta("reasoning" if self._place == "inside" else "text", rest)

    def _at_start(self, text: str) -> str:
        words = text.lstrip()
        if words.startswith(OPEN):
            self._place, self._blanks = "inside", []
            return words.removeprefix(OPEN)
        if OPEN.startswith(words):
            self._blanks.append(text.removesuffix(words))
            self._held = words
            return ""
        text = "".join(self._blanks) + text
        self._place, self._blanks = "answer", []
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


def move_to_reasoning(reply: Reply) -> None:
    parts: dict[str, list[str]] = {"text": [], "reasoning": []}
    tags = ThinkTags(lambda kind, text: parts[kind].append(text))
    tags.feed("text", reply.text)
    tags.finish()
    reply.text = "".join(parts["text"])
    reply.reasoning += "".join(parts["reasoning"]).strip()
