"""A model server that refuses by real vendors' rules, and a model that follows a list of orders.

An order is one reply: a number reads that many characters, "search" searches, another word takes that picture,
("say", text) answers, and (tool, arguments) makes that call.
"""

import hashlib
import json
import re
from dataclasses import dataclass, field
from itertools import pairwise

from openagents import Agent, Attachment, Tool
from tests.providers.helpers import Answer, Fake, completion, function, llm, message, tool_use

CORRUPT = Attachment.from_bytes(b"corrupt", "image/png")
SOUND = Attachment.from_bytes(b"a sound picture", "image/png")
WORDS = {
    "openai": {
        "size": "This model's maximum context length is {window} tokens. However, you requested {tokens} tokens.",
        "image": "You uploaded an unsupported image. Please make sure your image is valid.",
        "images": "At most 2 image(s) may be provided in one request.",
        "roles": "Conversation roles must alternate user/assistant/user/assistant/...",
        "thinking": "The encrypted content for item rs_1 could not be verified.",
        "keys": "Invalid schema for function 'search': property name does not match the pattern.",
    },
    "anthropic": {
        "size": "prompt is too long: {tokens} tokens > {window} maximum",
        "image": "messages.2.content.0.image.source.base64.data: Could not process image",
        "images": "Too many images in the request.",
        "roles": 'messages: roles must alternate between "user" and "assistant"',
        "thinking": "Invalid `signature` in `thinking` block. The block is bound to a different conversation",
        "keys": "tools.0.custom.input_schema.properties: Property keys should match pattern '^[a-zA-Z0-9_.-]{{1,64}}$'",
    },
    "lm studio": {
        "size": "Trying to keep the first {tokens} tokens when context the overflows. However, the model is loaded "
        "with context length of only {window} tokens, which is not enough.",
        "image": "Model does not support images. Please use a model that does.",
        "roles": 'Error rendering prompt with jinja template: "Conversation roles must alternate"',
    },
    "no limit": {"size": "Your input exceeds the context window of this model."},
    "no hint": {},
}


def read(chars: int) -> str:
    """Read a text."""
    return "".join(f"{index:07} " for index in range(chars // 8))


def picture(kind: str) -> Attachment:
    """Take a picture."""
    return CORRUPT if kind == "corrupt" else SOUND


class Search:
    def tools(self):
        async def invoke(arguments, context):
            return f"found {arguments['page[size]']}"

        return [
            Tool("search", "Search.", {"type": "object", "properties": {"page[size]": {"type": "integer"}}}, invoke)
        ]


def unmarked(value):
    """Without Anthropic's cache marks, which move."""
    if isinstance(value, dict):
        return {key: unmarked(item) for key, item in value.items() if key != "cache_control"}
    return [*map(unmarked, value)] if isinstance(value, list) else value


def blocks(item):
    content = item.get("content") or []
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


@dataclass
class Vendor:
    """`rules` may hold image, images, roles, thinking and keys. `window` is in tokens of 4 characters."""

    api: str = "chat"
    words: str = "openai"
    window: int = 1_000_000
    rules: tuple = ()
    orders: list = field(default_factory=list)
    failures: list = field(default_factory=list)  # answers to give first, whatever is asked
    accepted: list = field(default_factory=list)
    refused: list = field(default_factory=list)

    def llm(self, serve=Fake, **options):
        return llm(self.api, serve(self), **options)

    def agent(self, serve=Fake, llm=None, tools=(read, picture), **settings):
        return Agent(llm=self.llm(serve, **llm or {}), tools=list(tools), **settings)

    @property
    def last(self):
        return json.dumps(self.accepted[-1])

    def __call__(self, seen):
        body = unmarked(seen.body)
        tokens = len(json.dumps([body.get("system"), body.get("tools"), body["messages"]], ensure_ascii=False)) // 4
        if self.failures:
            self.refused.append("failure")
            return self.failures.pop(0)
        if broken := self._broken_rule(body, tokens):
            self.refused.append(broken)
            words = WORDS[self.words].get(broken, "Bad request.").format(window=self.window, tokens=tokens)
            return Answer({"error": words if self.words == "lm studio" else {"message": words}}, 400)
        self.accepted.append(body)
        return self._reply(body, tokens)

    def _broken_rule(self, body, tokens):
        text, items = json.dumps(body), [item for item in body["messages"] if item["role"] != "system"]
        made = re.findall(r'"id": "(call_\w+)"', text)
        assert made == re.findall(r'"tool_(?:call|use)_id": "(call_\w+)"', text), "a call has lost its result"
        assert items[0]["role"] == "user"
        schemas = [each.get("input_schema") or each["function"]["parameters"] for each in body.get("tools", ())]
        spoken = [item["role"] for item in items if item["role"] != "tool" and not item.get("tool_calls")]
        is_broken = {
            "keys": any(not re.fullmatch(r"[\w.-]{1,64}", key) for x in schemas for key in x.get("properties", ())),
            "roles": any(first == second for first, second in pairwise(spoken)),
            "image": CORRUPT.data in text,
            "images": text.count(SOUND.data) > 2,
            "poison": "POISON" in text,
            "thinking": any(
                block["type"] == "thinking" and block["signature"] != self._signature(body, index)
                for index, item in enumerate(body["messages"])
                for block in blocks(item)
            ),
        }
        return "size" if tokens > self.window else next((rule for rule in self.rules if is_broken[rule]), None)

    def _signature(self, body, index):
        before = [body.get("system"), body.get("tools"), body["messages"][:index]]
        return hashlib.md5(json.dumps(before, sort_keys=True).encode()).hexdigest()

    def _reply(self, body, tokens):
        text, call = self._decide(body)
        call_id = f"call_{len(self.accepted)}"
        if self.api == "chat":
            calls = call and [function(call[0], json.dumps(call[1]), call_id)]
            usage = {"prompt_tokens": tokens, "completion_tokens": 5, "total_tokens": tokens + 5}
            return completion("tool_calls" if call else "stop", usage, content=text, tool_calls=calls)
        thought = {"type": "thinking", "thinking": "hm", "signature": self._signature(body, len(body["messages"]))}
        said = tool_use(call[0], call_id) | {"input": call[1]} if call else text
        content = [thought, said] if "thinking" in self.rules else [said]
        return message(*content, stop="tool_use" if call else "end_turn", input_tokens=tokens, output_tokens=5)

    def _decide(self, body):
        latest = " ".join(block.get("text", "") for block in blocks(body["messages"][-1]))[-2000:]
        if re.fullmatch(r"SUMMARY \d+", latest):  # it is asked whether that is one
            return "Yes.", None
        for asked, text in {
            "replaced by your summary": f"SUMMARY {len(self.accepted)}",
            "Use at most": '{"steps": ["work", "check"]}',
            "strict reviewer": '{"passed": true, "feedback": ""}',
            "That answer is invalid": '{"value": 7}',
        }.items():
            if asked in latest:
                return text, None
        if not (self.orders and body.get("tools")) or body.get("tool_choice") == {"type": "none"}:
            return "ok", None
        order = self.orders.pop(0)
        if order == "search":
            spec = next(each.get("function", each) for each in body["tools"] if "search" in str(each))
            return None, ("search", dict.fromkeys((spec.get("input_schema") or spec["parameters"])["properties"], 3))
        if isinstance(order, tuple):
            return (order[1], None) if order[0] == "say" else (None, order)
        return None, ("read", {"chars": order}) if isinstance(order, int) else ("picture", {"kind": order})


def extends(before, after):
    """Whether a request begins with the one before it."""
    head = after["messages"][: len(before["messages"])]
    return head == before["messages"] and all(before.get(key) == after.get(key) for key in ("system", "tools"))


async def chat(agent, count, size=0, session_id="s"):
    for index in range(count):
        await agent.run(f"message {index}." + "x" * size, session_id=session_id)


def has_all(vendor, count):
    return all(f"message {index}." in vendor.last for index in range(count))


async def records(agent, session_id="s"):
    runs = [turn.run_id for turn in await agent.runtime.transcript(session_id)] or [None]
    return [record for run_id in runs for record in await agent.runtime.records(session_id, run_id)]


async def trims(agent, session_id="s"):
    """Each change to the window's memo, less its note that the last answer took a guess."""
    found = [{}]
    for record in await records(agent, session_id):
        if record.kind == "memo":
            memo = json.loads(record.data).get("value", {})
            memo.pop("guesses", None)
            if memo != found[-1]:
                found.append(memo)
    return found[1:]
