import json

import anyio
import pytest

from openagents import Agent, tool
from openagents.testing import call, scripted

NAMES = [
    "accessToken",
    "Set-Cookie",
    "private_key",
    "privateKey",
    "X-Api-Key",
    "X-Auth-Token",
    "Proxy-Authorization",
    "refresh-token",
    "AWS_SECRET_ACCESS_KEY",
    "passphrase",
    "credentials",
    "cookies",
    "jwt",
    "token",
    "db.password",
]
SHAPES = {
    "a key": lambda name: {"deep": [{name: "hunter2", "page": "visible"}]},
    "JSON text": lambda name: json.dumps({name: ["hunter2"], "page": "visible"}),
    "JSON text in JSON text": lambda name: json.dumps({"body": json.dumps({name: "hunter2", "page": "visible"})}),
    "JSON in prose": lambda name: "HTTP 200 " + json.dumps({name: 'a" hunter2', "page": "visible"}),
    "an object in prose": lambda name: "Got " + json.dumps({name: {"a": "}", "b": "hunter2"}, "page": "visible"}),
    "escaped JSON in prose": lambda name: "Got " + json.dumps(json.dumps({name: "hunter2", "page": "visible"})),
    "JSON that is cut off": lambda name: json.dumps({"page": "visible", name: "hunter2 and more"})[:-5],
    "a repr": lambda name: repr({name: "hunter2", "page": "visible"}),
    "a URL": lambda name: f"https://example.com/?{name}=hunter2&page=visible",
}
HEADER_SHAPES = {
    "pairs": lambda name: [[name, "hunter2"], ["Server", "visible"]],
    "a repr of pairs": lambda name: repr([(name.encode(), b"hunter2"), (b"Server", b"visible")]),
    "a flat list": lambda name: ["Server", "visible", name, "hunter2"],
    "objects": lambda name: [{"name": name, "value": "hunter2"}, {"name": "Server", "value": "visible"}],
    "lines": lambda name: f"HTTP/1.1 200 OK\r\n{name}: Bearer hunter2\r\nServer: visible\r\n",
    "a command": lambda name: f"curl visible -H '{name}: Bearer hunter2'",
}


@pytest.fixture
def logged(tmp_path):
    async def log(result):
        @tool
        def fetch() -> object:
            return result

        path = tmp_path / "audit.jsonl"
        subscribers = [{"type": "audit_log", "config": {"path": path}}]
        async with Agent(llm=scripted(call("fetch"), "Done."), tools=[fetch], subscribers=subscribers) as agent:
            await agent.run("Go.")
        lines = {line["name"]: line for line in map(json.loads, path.read_text().splitlines())}
        return lines["tool.completed"]["data"]["result"]

    return lambda result: anyio.run(log, result)


@pytest.mark.parametrize("shape", [*SHAPES, *HEADER_SHAPES])
def test_a_secret_is_hidden_and_its_neighbour_is_not(shape, logged):
    names = [name for name in NAMES if shape in SHAPES or "." not in name]
    results = logged([(SHAPES | HEADER_SHAPES)[shape](name) for name in names])
    assert [result for result in map(str, results) if "hunter2" in result or "visible" not in result] == []


def test_a_private_key_is_hidden_under_any_name(logged):
    pem = "-----BEGIN RSA PRIVATE KEY-----\nhunter2\n-----END RSA PRIVATE KEY-----"
    assert logged(f"The file: {pem} (2 KB)") == "The file: [redacted] (2 KB)"


def test_what_is_no_secret_is_logged_as_it_was(logged):
    counts = dict.fromkeys(["input_tokens", "maxTokens", "token_count", "tokenizer", "author", "key", "public_key"], 7)
    result = [counts, json.dumps(counts, indent=1), "Bring a token: any will do.", "[" * 5000, ["a", "b"]]
    assert logged(result) == result
