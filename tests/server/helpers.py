import json
import os
import signal
import socket
import subprocess
import sys
from contextlib import asynccontextmanager, contextmanager
from functools import partial
from pathlib import Path

import anyio
import httpx
import hypercorn.asyncio
import hypercorn.config
import hypercorn.trio
import sniffio

from openagents import Agent
from openagents.server import create_app

OPENAGENTS = str(Path(sys.executable).with_name("openagents"))
SHOP = str(Path(__file__).with_name("shop") / "agent.json")


def client_of(app, base_url="http://127.0.0.1:8000"):
    """Calls the app in this process, as if it listened at `base_url`. No socket is opened."""
    return httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url=base_url)


def client(llm="mock", app=None, **fields):
    return client_of(create_app(Agent(llm=llm, **fields), **app or {}))


def chat(*messages, **fields):
    listed = [{"role": "user", "content": each} if isinstance(each, str) else each for each in messages]
    return {"model": "assistant", "messages": listed, **fields}


def events(response):
    """The names and data of a finished stream."""
    blocks = [
        dict(line.split(": ", 1) for line in block.splitlines()) for block in response.text.split("\n\n") if block
    ]
    return [(block.get("event"), json.loads(block["data"])) for block in blocks if block["data"] != "[DONE]"]


@asynccontextmanager
async def listening(app):
    """Serves the app on a loopback port from the current event loop, and gives the port."""
    listener, stop = socket.create_server(("127.0.0.1", 0)), anyio.Event()
    port, settings = listener.getsockname()[1], hypercorn.config.Config()
    settings.bind, settings.loglevel = [f"fd://{listener.detach()}"], "WARNING"
    serve = getattr(hypercorn, sniffio.current_async_library()).serve
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(partial(serve, app, settings, shutdown_trigger=stop.wait))
        yield port
        stop.set()


@contextmanager
def serving(command, *flags, config=SHOP, **env):
    """The real command on a free loopback port: gives its process and its URL."""
    arguments = [OPENAGENTS, command, str(config), "--port", "0", *flags]
    with subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True, env={**os.environ, **env}) as process:
        try:
            line = process.stderr.readline()
            assert line.startswith("Serving on http://127.0.0.1:"), line
            yield process, line.split()[-1]
            process.send_signal(signal.SIGTERM)
            log = process.communicate(timeout=30)[1]
            assert process.returncode == 0 and "Traceback" not in log, log
        finally:
            process.kill()
