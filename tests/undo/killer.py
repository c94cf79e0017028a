"""Plays a story of examples/travel over and over, killing the agent at each request that the services get.

It stands between the two as a proxy, so neither has a switch for tests. It runs as a program with no threads,
since it forks each of the agent's processes from itself to save their start-up. Each trial is a line of JSON.
"""

import functools
import gc
import http.client
import importlib
import json
import multiprocessing
import os
import signal
import socket
import ssl
import sys
import threading
from contextlib import redirect_stdout
from multiprocessing.connection import wait
from pathlib import Path

import anyio

from openagents import load_config

EXAMPLE = Path(__file__).parents[2] / "examples" / "travel"
STORIES = {
    "completes": ["book trip Lisbon"],
    "sold out": ["book trip Venice"],
    "stopped": ["book trip Lisbon"],  # the hotel never answers, and another process stops the run
    "rewound": ["book trip Lisbon", "cancel trip"],
}
PATIENCE_S = 60


def is_lookup(path):
    return path.endswith("/look_up")


class Trial:
    """`kills` has, by the number of a request, when its sender dies.

    That is "after" the service has acted, or "before". Such a request is still on its way, and arrives at the worst
    time: just after a lookup has found nothing.
    """

    def __init__(self, story, backend, folder, kills):
        self.story = story
        self.backend = backend
        self.folder = folder
        self.kills = kills
        self.requests = []
        self.killed_at = []
        self.agents = {}  # each has a socket of its own, which tells who sent a request
        self.in_flight = None
        self.unanswered = []
        self.awaits_stop = story == "stopped"

    def play(self):
        for command in STORIES[self.story]:
            finished = len(self.killed_at)
            self.run(command)
            while finished < len(self.killed_at):
                finished = len(self.killed_at)
                self.run("finish")
        assert self.in_flight is None, "nobody asked about the request in flight"

    def run(self, command):
        self.start(command)
        while self.agents:
            ready = wait([*self.agents, *(agent.sentinel for agent in self.agents.values())], PATIENCE_S)
            assert ready, f"it hangs after {self.requests}"
            for listener, agent in [*self.agents.items()]:
                if listener in ready:
                    self.relay(listener)
                elif agent.sentinel in ready:
                    assert self.reap(listener) == 0, f"it failed after {self.requests}"

    def start(self, command):
        listener = socket.create_server(("127.0.0.1", 0))
        arguments = command, self.backend, self.folder, listener.getsockname()[1]
        self.agents[listener] = multiprocessing.get_context("fork").Process(target=be_agent, args=arguments)
        self.agents[listener].start()

    def reap(self, listener):
        agent = self.agents.pop(listener)
        agent.join()
        listener.close()
        return agent.exitcode

    def relay(self, listener):
        connection, _ = listener.accept()
        with connection.makefile("rb") as stream:
            path = stream.readline().split()[1].decode()
            body = stream.read(int(http.client.parse_headers(stream)["Content-Length"]))
        number = len(self.requests)
        self.requests.append(path)
        moment = self.kills.get(number)

        answer = b""
        if moment == "before" and not is_lookup(path):
            self.in_flight = path, body
        elif moment != "before":
            answer = send(path, body)
            if self.in_flight and is_lookup(path):
                send(*self.in_flight)
                self.in_flight = None
        if moment:
            os.kill(self.agents[listener].pid, signal.SIGKILL)
            assert self.reap(listener) == -signal.SIGKILL
            self.killed_at.append(number)

        if self.awaits_stop and path == "/airline/hotel":
            self.awaits_stop = False
            self.unanswered.append(connection)
            self.start("stop trip")
        else:
            with connection:
                if not moment:
                    connection.sendall(answer)

    def end(self):
        for listener, agent in [*self.agents.items()]:
            agent.kill()
            self.reap(listener)
        for connection in self.unanswered:
            connection.close()


def send(path, body):
    """The service's whole answer."""
    with socket.create_connection(("127.0.0.1", int(os.environ["TRAVEL_PORT"]))) as service:
        service.sendall(f"POST {path} HTTP/1.0\r\nContent-Length: {len(body)}\r\n\r\n".encode() + body)
        with service.makefile("rb") as stream:
            return stream.read()


def be_agent(command, backend, folder, port):
    os.environ["TRAVEL_DATA"] = str(folder)
    sys.modules["booking"].SERVICES = f"http://127.0.0.1:{port}"
    with redirect_stdout(sys.stderr):
        anyio.run(importlib.import_module("trip").main, command.split(), backend=backend)


def warm_up(backend, folder):
    """Do once what each process would otherwise spend most of its short life on: imports, schemas and certificates."""
    sys.path.insert(0, str(EXAMPLE))
    ssl.create_default_context = functools.cache(ssl.create_default_context)
    load_config(EXAMPLE / "agent.json")
    for command in ("book trip Venice", "book trip Lisbon", "cancel trip", "finish"):
        be_agent(command, "asyncio", folder, os.environ["TRAVEL_PORT"])  # trio would keep idle threads
    anyio.run(anyio.sleep, 0, backend=backend)
    for thread in {*threading.enumerate()} - {threading.current_thread()}:
        thread.join(PATIENCE_S)
        assert not thread.is_alive(), thread
    gc.freeze()


def main(story, backend):
    data = Path(os.environ["TRAVEL_DATA"])

    def play(kills):
        trial = Trial(story, backend, data / f"trial {[*kills.items()]}", kills)
        with open(data / "ledger.txt") as ledger:
            ledger.read()
            try:
                trial.play()
            finally:
                trial.end()
            seen = {"requests": trial.requests, "killed_at": trial.killed_at, "ledger": ledger.read().splitlines()}
        print(json.dumps({"kills": [*kills.items()], "folder": str(trial.folder), **seen}), flush=True)
        return trial.requests

    warm_up(backend, data / "warm-up")
    for number in range(len(play({}))):
        # The next process begins with a lookup, and dies before it. The one after that dies after it.
        lookups = {number + 1: "before", number + 2: "after"}
        play({number: "before", **lookups})
        play({number: "after", **lookups})


if __name__ == "__main__":
    main(*sys.argv[1:])
