"""An agent on a shared file, and a process of its own for it that a test can command, stall and kill."""

import multiprocessing
import os
import resource
import time

import anyio

from openagents import Agent, OpenAgentsError, tool

# The server has no threads and does the slow imports once, so that a process starts quickly.
processes = multiprocessing.get_context("forkserver")
processes.set_forkserver_preload([__name__, "pytest", "anyio._backends._asyncio", "anyio._backends._trio"])


def build(folder, lease_ms=10_000):
    def pay(what: str):
        """Note the payment, and return once the file `hold` is gone."""
        with open(folder / "payments", "a") as file:
            print(what, file=file)
        while (folder / "hold").exists():
            time.sleep(0.005)
        return f"paid {what}"

    @tool(approval=True)
    def refund(what: str):
        return pay(what)

    store = {"type": "sqlite", "config": {"path": folder / "sessions.db", "lease_ms": lease_ms}}
    return Agent(llm="mock", tools=[pay, refund], session=store)


class Clerk:
    def __init__(self, folder, backend, lease_ms=10_000):
        self._pipe, theirs = processes.Pipe()
        self.process = processes.Process(target=serve, args=(theirs, folder, backend, lease_ms))
        self.process.start()
        theirs.close()
        assert self.outcome() == "ready"

    def send(self, command, *args):
        self._pipe.send((command, args))

    def outcome(self):
        assert self._pipe.poll(60), "the process did not answer"
        return self._pipe.recv()

    def do(self, command, *args):
        self.send(command, *args)
        return self.outcome()

    def end(self):
        self.process.kill()
        self.process.join()
        self._pipe.close()


def serve(pipe, folder, backend, lease_ms):
    agent = build(folder, lease_ms)
    pipe.send("ready")
    while True:
        command, args = pipe.recv()
        try:
            if command is fork:
                fork(pipe, agent, backend, *args)
            else:
                pipe.send(anyio.run(command, agent, *args, backend=backend))
        except OpenAgentsError as error:
            pipe.send(error)


def fork(pipe, agent, backend, text):
    """Fork a child that says so, waits for its parent to die, and answers `text` with the agent that it inherited."""
    parent = os.getpid()
    if os.fork() == 0:
        try:
            pipe.send("forked")
            while os.getppid() == parent:
                time.sleep(0.005)
            pipe.send(anyio.run(run, agent, text, backend=backend))
        finally:
            os._exit(0)


async def run(agent, text, run_id=None):
    return await agent.run(text, session_id="s", run_id=run_id)


async def resume(agent, decisions):
    return await agent.resume("s", decisions)


async def read_all(agent):
    infos = await agent.runtime.sessions()
    return {info.session_id: len(await agent.runtime.transcript(info.session_id)) for info in infos}


async def limit_file_size(agent, size):
    """As a full disk does, this makes writes fail part of the way through."""
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))


async def give_up_root(agent, folder):
    """Permissions do not bind root."""
    await build(folder).run("Import what a run needs, while that is allowed.", session_id="s")
    if os.getuid() == 0:
        os.setuid(65534)
