"""A Chat Completions server with a window and a prefix cache, which plays the model and keeps the bill."""

import json
import random
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

WINDOW, CHARS_PER_TOKEN = 32_000, 4
INSTRUCTIONS = "You are a careful assistant. Use the tools."
SUMMARY_CHARS, RECALLED, IMAGE_TOKENS = 1000, 5, 1000


class Workload(NamedTuple):
    turns: int
    calls_per_turn: int
    result_chars: int
    recalls: bool = False


WORKLOADS = {
    "chat": Workload(200, 1, 2000),
    "recall": Workload(200, 1, 2000, recalls=True),
    "run": Workload(1, 150, 6000),
}


def filled(opening, chars):
    return (f"{opening} " * chars)[:chars]


def question(turn):
    return f"Question {turn}: what does the next page say?"


def answer(turn):
    return f"Answer {turn}: that page has been read."


def page(number, chars):
    return filled(f"This is page {number}.", chars)


def embedding(text):
    chance = random.Random(text)
    return [chance.random() for _ in range(16)]


def call_of(number):
    function = {"name": "read_page", "arguments": json.dumps({"number": number})}
    return {"role": "assistant", "tool_calls": [{"id": f"call_{number}", "type": "function", "function": function}]}


def tokens_in(message):
    """Of its JSON, without empty fields, which some clients send."""
    if isinstance(message.get("content"), list):
        texts = [part for part in message["content"] if part["type"] != "image_url"]
        images = len(message["content"]) - len(texts)
        return images * IMAGE_TOKENS + tokens_in({**message, "content": "".join(part["text"] for part in texts)})
    return len(json.dumps({key: value for key, value in message.items() if value})) / CHARS_PER_TOKEN


def floor(workload):
    """The tokens of each message, sent once. The last answer is never sent."""
    messages = [{"role": "system", "content": INSTRUCTIONS}]
    for turn in range(workload.turns):
        messages.append({"role": "user", "content": question(turn)})
        for number in range(turn * workload.calls_per_turn, (turn + 1) * workload.calls_per_turn):
            result = {"role": "tool", "content": page(number, workload.result_chars), "tool_call_id": f"call_{number}"}
            messages += [call_of(number), result]
        messages.append({"role": "assistant", "content": answer(turn)})
    return sum(map(tokens_in, messages[:-1]))


class Model:
    """A request that is refused costs nothing. One with other tools shares no prefix, as at the vendors.

    `results_seen` counts the results that came whole in the request after their call.
    """

    window = WINDOW

    def __init__(self, workload):
        self.workload = workload
        self.uncached = self.refusals = self.summaries = self.calls = self.answers = self.results_seen = 0
        self.sizes = []
        self._prefixes, self._tokens = {}, {}

    def complete(self, request):
        messages = request["messages"]
        keys = [*map(self._key, messages)]
        size = round(sum(self._tokens[key] for key in keys))
        if size > self.window:
            self.refusals += 1
            why = (
                f"This model's maximum context length is {WINDOW} tokens. However, your messages resulted in "
                f"{size} tokens. Please reduce the length of the messages."
            )
            error = {"type": "invalid_request_error", "param": "messages", "code": "context_length_exceeded"}
            return 400, {"error": {"message": why, **error}}
        uncached = self._remember(keys, json.dumps([request.get("tools"), request.get("tool_choice")]))
        self.uncached += uncached
        if not self._asks_for_summary(request):
            self.sizes.append(size)
            message = self._next_step(messages)
        else:
            self.summaries += 1
            message = {"role": "assistant", "content": filled(f"Summary {self.summaries}.", SUMMARY_CHARS)}
        written = round(tokens_in(message))
        usage = {"prompt_tokens": size, "completion_tokens": written, "total_tokens": size + written}
        usage["prompt_tokens_details"] = {"cached_tokens": size - round(uncached)}
        choice = {"index": 0, "message": message, "finish_reason": "tool_calls" if "tool_calls" in message else "stop"}
        envelope = {"id": f"chatcmpl-{len(self.sizes)}", "object": "chat.completion", "created": 1, "model": "bench"}
        return 200, {**envelope, "choices": [choice], "usage": usage}

    def _asks_for_summary(self, request):
        """It does if it offers no tools, or if the user's last words are not the question that is due."""
        last = request["messages"][-1]
        is_users_text = last["role"] == "user" and isinstance(last["content"], str)
        is_aside = is_users_text and not last["content"].endswith(question(self.answers))
        return is_aside or not request.get("tools")

    def _key(self, message):
        key = hash(frozenset((name, part if type(part) is str else repr(part)) for name, part in message.items()))
        if key not in self._tokens:
            self._tokens[key] = tokens_in(message)
        return key

    def _remember(self, keys, offer):
        """Returns the tokens after the longest prefix that was seen before."""
        node, uncached = self._prefixes.setdefault(offer, {}), 0
        for key in keys:
            uncached += 0 if key in node else self._tokens[key]
            node = node.setdefault(key, {})
        return uncached

    def _next_step(self, messages):
        self.results_seen += messages[-1].get("content") == page(self.calls - 1, self.workload.result_chars)
        if self.calls < (self.answers + 1) * self.workload.calls_per_turn:
            self.calls += 1
            return call_of(self.calls - 1)
        self.answers += 1
        return {"role": "assistant", "content": answer(self.answers - 1)}


@contextmanager
def serving(model):
    """Yields the `api_base`."""

    class Handler(BaseHTTPRequestHandler):
        protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["content-length"])))
            if self.path.endswith("/embeddings"):
                status, reply = 200, {"data": [{"embedding": embedding(text)} for text in request["input"]]}
            else:
                status, reply = model.complete(request)
            body = json.dumps(reply).encode()
            self.send_response(status)
            self.send_header("content-type", "application/json")
            self.send_header("content-length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/v1"
        finally:
            server.shutdown()
