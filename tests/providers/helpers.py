"""A scripted model server on a real socket, replies in each protocol, and a check of every request sent."""

import json
import socket
import threading
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx

from openagents import Agent, Final

APIS = ["chat", "responses", "messages"]
PROVIDERS = {"chat": "openai_compatible", "responses": "openai_responses", "messages": "anthropic"}


@dataclass
class Answer:
    """A response. `body` is JSON, text, or a list of chunks in which a function is called and waited for."""

    body: object
    status: int = 200
    headers: dict = field(default_factory=dict)
    drop: bool = False  # close the connection without ending the body

    def chunks(self):
        parts = self.body if isinstance(self.body, list) else [self.body]
        parts = [json.dumps(part) if isinstance(part, dict) else part for part in parts]
        return [part.encode() if isinstance(part, str) else part for part in parts]


@dataclass
class Seen:
    url: str
    headers: httpx.Headers
    body: dict


class Script:
    """Gives its answers in order, and the last one again and again."""

    def __init__(self, *answers):
        self.answers, self.requests = list(answers), []

    def answer(self, url, headers, content):
        self.requests.append(seen := Seen(url, httpx.Headers(headers), json.loads(content)))
        answer = self.answers.pop(0) if len(self.answers) > 1 else self.answers[0]
        answer = answer(seen) if callable(answer) else answer
        return answer if isinstance(answer, Answer) else Answer(answer)

    @property
    def bodies(self):
        return [request.body for request in self.requests]


class Fake(Script, httpx.AsyncBaseTransport):
    """Stands in for a vendor, whose real address no test may reach."""

    async def handle_async_request(self, request):
        answer = self.answer(str(request.url), request.headers, request.content)
        return httpx.Response(answer.status, headers=answer.headers, stream=Chunks(answer.chunks()))


class Chunks(httpx.AsyncByteStream):
    def __init__(self, chunks):
        self.chunks = chunks

    async def __aiter__(self):
        for chunk in self.chunks:
            yield chunk


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        owner = self.server.owner
        with owner.changed:
            owner.opened += 1
        with suppress(OSError):
            super().handle()
        with owner.changed:
            owner.closed += 1
            owner.changed.notify_all()

    def do_POST(self):
        content = self.rfile.read(int(self.headers["content-length"]))
        answer = self.server.owner.answer(self.path, self.headers.items(), content)
        self.close_connection = answer.drop
        if answer.status == 0:
            return
        self.send_response_only(answer.status)
        for name, value in {"transfer-encoding": "chunked", **answer.headers}.items():
            self.send_header(name, value)
        self.end_headers()
        for chunk in filter(None, answer.chunks()):
            chunk() if callable(chunk) else self.wfile.write(b"%x\r\n%s\r\n" % (len(chunk), chunk))
        if not answer.drop:
            self.wfile.write(b"0\r\n\r\n")

    def log_message(self, *args):
        pass


class Listener(ThreadingHTTPServer):
    request_queue_size = 128

    def serve(self):
        with suppress(OSError):
            while not self.owner.over.is_set():
                self.handle_request()


class Server(Script):
    """The same script behind a loopback socket. `hang` is a chunk that lasts until the server stops."""

    def __init__(self, *answers, tls=None):
        super().__init__(*answers)
        self.opened = self.closed = 0
        self.changed, self.over = threading.Condition(), threading.Event()
        self.hang = self.over.wait
        self.listener = Listener(("127.0.0.1", 0), Handler)
        self.listener.owner = self
        if tls:
            self.listener.socket = tls.wrap_socket(self.listener.socket, server_side=True)
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.listener.server_port}"
        self.thread = threading.Thread(target=self.listener.serve, daemon=True)
        self.thread.start()

    def all_closed(self):
        with self.changed:
            return self.changed.wait_for(lambda: self.closed == self.opened, 5)

    def stop(self):
        self.over.set()
        with suppress(OSError):
            socket.create_connection(self.listener.server_address).close()
        self.thread.join()
        self.listener.server_close()


def llm(api, target, **options):
    where = {"api_base": f"{target.url}/v1"} if isinstance(target, Server) else {"transport": target}
    return (
        {"provider": PROVIDERS[api], "model": "m", "api_base": "http://localhost/v1", "max_retries": 0}
        | where
        | options
    )


async def ask(config, messages=None, *, agent_tools=(), **arguments):
    """The reply to one `context.ask`."""
    replies = []

    async def asking(context):
        replies.append(await context.ask(messages, **arguments))
        return Final("done")

    async with Agent(llm=config, pattern=asking, tools=agent_tools) as agent:
        await agent.run("hi")
    return replies[0]


async def listen(agent, events, text="hi", **arguments):
    async with agent.stream(input_text=text, **arguments) as stream:
        async for event in stream:
            events.append(event)


def texts(events, name="model.delta"):
    return [event.data["text"] for event in events if event.name == name]


def sse(*events):
    return [f"data: {x if isinstance(x, str) else json.dumps(x, ensure_ascii=False)}\n\n" for x in events]


def chunk(finish=None, **delta):
    return {"choices": [{"index": 0, "delta": delta, "finish_reason": finish}]}


def completion(finish="stop", usage=None, **message):
    return {"choices": [{"message": {"role": "assistant", **message}, "finish_reason": finish}], "usage": usage}


def function(name, arguments="{}", id="call_1", **fields):
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}, **fields}


def output_text(text, **fields):
    return {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": text}], **fields}


def function_call(name, arguments="{}", call_id="call_1", **fields):
    return {"type": "function_call", "call_id": call_id, "name": name, "arguments": arguments, **fields}


def response(*output, **fields):
    return {"status": "completed", "output": list(output), **fields}


def message(*content, stop="end_turn", **usage):
    blocks = [{"type": "text", "text": block} if isinstance(block, str) else block for block in content]
    return {"type": "message", "content": blocks, "stop_reason": stop, "usage": usage}


def tool_use(name, id="call_1", **arguments):
    return {"type": "tool_use", "id": id, "name": name, "input": arguments}


def block_events(index, start, *deltas):
    return [
        {"type": "content_block_start", "index": index, "content_block": start},
        *({"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas),
        {"type": "content_block_stop", "index": index},
    ]


def message_events(*events, stop="end_turn", usage=None):
    return sse(
        {"type": "message_start", "message": message(stop=None, input_tokens=7, output_tokens=1)},
        *events,
        {"type": "message_delta", "delta": {"stop_reason": stop}, "usage": usage or {"output_tokens": 3}},
        {"type": "message_stop"},
    )


def says(api, text):
    return {"chat": completion(content=text), "responses": response(output_text(text)), "messages": message(text)}[api]


def calls(api, name, id="call_1", **arguments):
    return {
        "chat": completion("tool_calls", tool_calls=[function(name, json.dumps(arguments), id)]),
        "responses": response(function_call(name, json.dumps(arguments), id)),
        "messages": message(tool_use(name, id, **arguments), stop="tool_use"),
    }[api]


def streams(api, *pieces):
    """A streamed answer, as one chunk for each event. Only the last chunk makes it whole."""
    if api == "chat":
        return sse(*(chunk(content=piece) for piece in pieces), "[DONE]")
    if api == "responses":
        deltas = [{"type": "response.output_text.delta", "delta": piece} for piece in pieces]
        return sse(*deltas, {"type": "response.completed", "response": says(api, "".join(pieces))})
    deltas = [{"type": "text_delta", "text": piece} for piece in pieces]
    return message_events(*block_events(0, {"type": "text", "text": ""}, *deltas))


def refuses(text, status=400, headers=None, **fields):
    return Answer({"error": {"message": text, **fields}}, status, headers or {})
