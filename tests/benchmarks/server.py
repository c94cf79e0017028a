"""A cheap Chat Completions server on loopback: `server [CERTIFICATE KEY]`. The user's message names the workload."""

import asyncio
import json
import re
import ssl
import sys

from tests.benchmarks.task import SCRIPT, WORKLOADS, answer

ENVELOPE = {"id": "chatcmpl-1", "created": 1, "model": "bench"}
USAGE = {"prompt_tokens": 10, "completion_tokens": 5, "total_tokens": 15}


def chunk(delta, finish=None, **rest):
    choices = [{"index": 0, "delta": delta, "finish_reason": finish}] if delta is not None else []
    event = f"data: {json.dumps({**ENVELOPE, 'object': 'chat.completion.chunk', 'choices': choices, **rest})}\n\n"
    return event.encode()


EVENTS = [chunk({"role": "assistant", "content": ""})]
EVENTS += [chunk({"content": word}) for word in re.findall(r"\S+ (?:end)?", answer("stream"))]
EVENTS += [chunk({}, "stop"), chunk(None, usage=USAGE), b"data: [DONE]\n\n"]
# One HTTP chunk an event, as real servers send them.
STREAM = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"
STREAM += b"".join(b"%x\r\n%s\r\n" % (len(event), event) for event in [*EVENTS, b""])


async def respond(request):
    messages = request["messages"]
    name = next(message["content"] for message in reversed(messages) if message["role"] == "user")
    results = [message["content"] for message in messages if message["role"] == "tool"]
    assert results == [SCRIPT[n % 5][2] for n in range(len(results))], results
    assert len(request["tools"]) == 5 and bool(request.get("stream")) == (name == "stream")
    if name == "stream":
        return STREAM
    await asyncio.sleep(WORKLOADS[name].reply_s)
    message, finish = {"role": "assistant", "content": answer(name)}, "stop"
    if len(results) < WORKLOADS[name].tool_calls:
        tool, arguments, _ = SCRIPT[len(results) % 5]
        function = {"name": tool, "arguments": json.dumps(arguments)}
        call = {"id": f"call_{len(results)}", "type": "function", "function": function}
        message, finish = {"role": "assistant", "content": None, "tool_calls": [call]}, "tool_calls"
    choices = [{"index": 0, "message": message, "finish_reason": finish}]
    body = json.dumps({**ENVELOPE, "object": "chat.completion", "choices": choices, "usage": USAGE}).encode()
    return b"HTTP/1.1 200 OK\r\ncontent-type: application/json\r\ncontent-length: %d\r\n\r\n%s" % (len(body), body)


async def serve(reader, writer):
    try:
        while True:
            head = await reader.readuntil(b"\r\n\r\n")
            body = await reader.readexactly(int(re.search(rb"(?i)content-length: *(\d+)", head)[1]))
            writer.write(await respond(json.loads(body)))
    except (asyncio.IncompleteReadError, ConnectionError, ssl.SSLError):
        pass
    finally:
        writer.close()


async def main():
    tls = None
    if sys.argv[1:]:
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        tls.load_cert_chain(*sys.argv[1:])
    server = await asyncio.start_server(serve, "127.0.0.1", 0, backlog=1024, ssl=tls)
    print(server.sockets[0].getsockname()[1], flush=True)
    await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(main())
