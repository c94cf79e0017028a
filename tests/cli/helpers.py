import json
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]

PLUGINS = '''
import time
from pathlib import Path

import anyio

from openagents import Final, Reply, ToolCall, pattern, provider, tool

HERE = Path(__file__).parent
print("a plugin that prints")


def log(line):
    with open(HERE / "done.txt", "a") as file:
        print(line, file=file)


@tool(approval=True)
def refund(order: str) -> str:
    """Refund an order."""
    print("a tool that prints")
    log(order)
    return f"refunded {order}"


@tool
def wait() -> str:
    """Return once there is a file named go."""
    print("waiting", flush=True)
    while not (HERE / "go").exists():
        time.sleep(0.01)
    log("waited")
    return "finished"


@tool
async def hog() -> None:
    """Block the event loop."""
    print("waiting", flush=True)
    time.sleep(60)


@provider
async def in_pieces(request):
    request.on_delta("text", "first\\n")
    while not (HERE / "go").exists():
        await anyio.sleep(0.01)
    request.on_delta("text", "second")
    return Reply("first\\nsecond")


@pattern
async def two_refunds(context):
    results = yield [ToolCall("refund", {"order": "a"}), ToolCall("refund", {"order": "b"})]
    yield Final([each["error"] or each["result"] for each in results])


@pattern
def broken(context):
    return 1 / 0
'''


class Outcome(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


def write_project(folder, **fields):
    folder.mkdir(exist_ok=True)
    (folder / "desk.py").write_text(PLUGINS)
    config = {"plugins": ["desk"], "llm": "mock", "tools": ["refund", "wait", "hog"], **fields}
    (folder / "agent.json").write_text(json.dumps(config))
    return folder / "agent.json"


def done(config):
    """What the tools really did."""
    log = config.with_name("done.txt")
    return log.read_text().split() if log.exists() else []


def start(*args):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    return subprocess.Popen([sys.executable, "-m", "openagents", *map(str, args)], text=True, **pipes)


def read_until(pipe, text):
    assert any(text in line for line in iter(pipe.readline, "")), f"{text!r} never came"
