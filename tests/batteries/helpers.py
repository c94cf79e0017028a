"""A loopback embeddings and chat server, and small things that the battery tests share."""

import json
import re
import threading
import zlib
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from openagents.messages import well_formed

KEY = "sk-not-a-real-key"


class ModelServer(ThreadingHTTPServer):
    """Embeds a text as its bag of words. As mem0's model, it extracts the `facts` that a request mentions."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.requests, self.facts, self.width, self.failures = [], {}, 1536, []
        threading.Thread(target=self.serve_forever, args=(0.005,), daemon=True).start()

    def embed(self, text):
        vector = [0] * self.width
        for word in set(re.findall(r"[a-z0-9]+|[\u4e00-\u9fff]", text.lower())) - {"user", "assistant", "echo"}:
            vector[zlib.crc32(word.encode()) % self.width] += 1
        return vector


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server, status = self.server, 200
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        server.requests.append({"path": self.path, "key": self.headers["authorization"], **body})
        if server.failures:
            status, answer = server.failures.pop(0)
        elif self.path.endswith("/embeddings"):
            data = [{"index": index, "embedding": server.embed(text)} for index, text in enumerate(body["input"])]
            answer = {"data": data[::-1]}  # the index gives the order
        else:
            found = [{"text": fact} for cue, fact in server.facts.items() if cue in body["messages"][-1]["content"]]
            message = {"role": "assistant", "content": json.dumps({"memory": found})}
            answer = {"choices": [{"index": 0, "finish_reason": "stop", "message": message}]}
        content = json.dumps(answer).encode()
        self.send_response(status)
        self.send_header("content-type", "application/json")
        self.send_header("content-length", str(len(content)))
        self.send_header("retry-after", "0")
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *_):
        pass


class Listener:
    """A model that always says the same, and keeps what it was last shown."""

    def __init__(self, answer="Noted."):
        self.answer, self.messages = answer, []

    async def complete(self, request):
        self.messages = request.messages
        return self.answer

    @property
    def notes(self):
        return "".join(message.text for message in self.messages if message.role == "system")

    @property
    def inputs(self):
        return [m.text.rpartition("[End of notes]\n\n")[2] for m in self.messages if m.role == "user"]

    @property
    def recalled(self):
        note = self.messages[-1].text.partition("[Note from memory: recalled]\n")[2]
        return json.JSONDecoder().raw_decode(note)[0] if note else []


def shown(request):
    return "\n".join(message.text for message in request.messages)


def assert_clean(messages, question, answer):
    """The user's message, what the tools did, and the answer."""
    assert well_formed(messages) == list(messages)
    first, *work, last = messages
    assert (first.role, first.text, last.role, last.text) == ("user", question, "assistant", answer)
    assert all(message.tool_calls or message.role == "tool" for message in work)


async def events_of(runtime, *args, **options):
    async with runtime.stream(*args, **options) as events:
        return [event async for event in events]


def answer_text(events):
    return "".join(event.data["text"] for event in events if event.name == "model.delta")
