"""Adds up 200 look-ups by `react` and by `code_act`: `python -m tests.benchmarks.lookups`.

The model is scripted to take the shortest way. The requests are real, and are counted as the server gets them.

Input tokens are the characters of each request's messages and tools, divided by four.
"""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

from openagents import Agent

COUNT = 200
SCRIPT = f"import asyncio\nsum(await asyncio.gather(*[price(item) for item in range({COUNT})]))"
CHARS_PER_TOKEN = 4


def price(item: int) -> int:
    """The price of an item, in cents."""
    return item * 37 % 1000


def by_calls(at_once):
    def reply(results):
        items = range(len(results), min(len(results) + at_once, COUNT))
        return [("price", {"item": item}) for item in items] or str(sum(map(int, results)))

    return reply


def by_script(results):
    return results[0] if results else [("run_code", {"code": SCRIPT})]


def measure(pattern, reply):
    """The number of model calls, and their input tokens."""
    sizes = []

    class Model(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            sizes.append(len(json.dumps([request["messages"], request["tools"]], separators=(",", ":"))))
            said = reply([each["content"] for each in request["messages"] if each["role"] == "tool"])
            calls = [
                {"id": f"c{at}", "type": "function", "function": {"name": name, "arguments": json.dumps(params)}}
                for at, (name, params) in enumerate([] if isinstance(said, str) else said)
            ]
            message = {"role": "assistant", "content": None if calls else said, "tool_calls": calls}
            body = json.dumps({"choices": [{"message": message, "finish_reason": "tool_calls" if calls else "stop"}]})
            self.send_response(200)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body.encode())

        def log_message(self, *_): ...

    with HTTPServer(("127.0.0.1", 0), Model) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        llm = {"provider": "openai_compatible", "model": "m", "api_base": f"http://127.0.0.1:{server.server_port}/v1"}
        agent = Agent(llm=llm, pattern=pattern, tools=[price], runtime={"max_steps": COUNT + 1})
        answer = agent.run_sync(f"Add up the prices of the items 0 to {COUNT - 1}.")
        server.shutdown()
    assert answer == str(sum(map(price, range(COUNT)))), answer
    return len(sizes), sum(sizes) // CHARS_PER_TOKEN


if __name__ == "__main__":
    print("| Pattern | Model calls | Input tokens |\n|---|---|---|")
    for label, pattern, reply in [
        ("`react`, one call in each reply", "react", by_calls(1)),
        ("`react`, all calls in one reply", "react", by_calls(COUNT)),
        ("`code_act`", "code_act", by_script),
    ]:
        print("| {} | {} | {:,} |".format(label, *measure(pattern, reply)))
