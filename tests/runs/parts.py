"""What the tests of started runs are built from."""

import anyio

from openagents import LeaseLost, registry

KEPT = ("run.", "approval.", "model.completed", "tool.started", "tool.completed", "tool.failed")


class Gate:
    """A tool that waits until it is let through."""

    name = "work"

    def __init__(self):
        self.entered, self.open, self.finished = anyio.Event(), anyio.Event(), 0

    async def invoke(self):
        self.entered.set()
        await self.open.wait()
        self.finished += 1
        return "worked"


class ReleasedStore:
    """Has only the methods of the first release."""

    def __init__(self, inner=None):
        self.inner = inner or registry.get("session_store", "in_memory").target()
        for name in ("acquire", "release", "append", "read", "last", "sessions", "delete"):
            if not hasattr(self, name):
                setattr(self, name, getattr(self.inner, name))


class Mortal:
    """One process's view of a store. Once it is killed, it writes nothing more, as if the process had died."""

    def __init__(self, inner):
        self.inner, self.is_dead = inner, False

    def __getattr__(self, name):
        return getattr(self.inner, name)

    def append(self, *args):
        if self.is_dead:
            raise LeaseLost("This process is gone.")
        self.inner.append(*args)

    async def kill(self, agent):
        self.is_dead = True
        await agent.aclose(grace_s=0)


async def heard(run, after=None):
    async with run.events(after=after) as events:
        return [event async for event in events]


async def heard_until(run, name, after=None):
    events = []
    async with run.events(after=after) as coming:
        async for event in coming:
            events.append(event)
            if event.name == name:
                return events
    raise AssertionError(f"There was no {name} in {[event.name for event in events]}")


def text_of(events):
    text = ""
    for event in events:
        if event.name == "model.restarted":
            text = ""
        elif event.name == "model.delta":
            text += event.data["text"]
    return text


def kept(events):
    return [(event.name, event.span_id) for event in events if event.name.startswith(KEPT)]


async def check_cursors(run, events, step=1):
    """Whichever of these events a client heard last, it gets the rest once."""
    whole = await heard(run)
    for index, event in [*enumerate(events)][::step]:
        joined = events[: index + 1] + await heard(run, event.cursor)
        assert (kept(joined), text_of(joined)) == (kept(whole), text_of(whole)), event


async def during(gate, action, wait_s=0.03):
    """Do the action while the gate's tool is at work, and let the tool finish a moment later."""

    async def let_through():
        await anyio.sleep(wait_s)
        gate.open.set()

    await gate.entered.wait()
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(let_through)
        return await action()
