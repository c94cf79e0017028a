"""The entry points, and the life of the plugins behind them."""

import logging
import threading
import weakref
from collections.abc import Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import replace
from functools import partial
from typing import Any, Self, TypedDict, TypeVar, Unpack, overload

import anyio

from openagents import registry
from openagents.concurrency.background import Background, unboxed
from openagents.concurrency.bus import EventBus
from openagents.concurrency.queueing import Admission
from openagents.concurrency.threads import call, call_store
from openagents.config import RuntimeConfig, load_config
from openagents.config.build import Builder, BuiltAgent
from openagents.config.loader import ConfigSource
from openagents.config.models import Recipe
from openagents.engine.recorded import RecordedRun, Turns
from openagents.engine.sessions import Session
from openagents.engine.stream import EventStream, open_stream
from openagents.errors import ApprovalRequired, ConfigError, SessionError, suggest
from openagents.events import Event, EventName
from openagents.host import Host
from openagents.messages import Attachment, Message, Turn
from openagents.protocols import Decisions, Job
from openagents.records import Record, RunResult, SessionInfo

__all__ = ["Runtime"]

T = TypeVar("T")


class RunOptions(TypedDict, total=False):
    agent_id: str | None
    session_id: str | None
    run_id: str | None
    deps: Any
    decisions: Decisions | None
    attachments: Sequence[Attachment]
    history: Sequence[Message | Mapping[str, Any]]


class Runtime:
    """Runs a config's agents. It may be used from any thread and event loop, with or without `async with`."""

    def __init__(self, config: ConfigSource | RuntimeConfig) -> None:
        self.config = config = config if isinstance(config, RuntimeConfig) else load_config(config)
        self._host = Host(config)
        self._admission, self._released = Admission(), False
        self._closing = threading.Lock()
        self.events = EventBus(max(agent.runtime.event_queue_size for agent in config.agents))
        builder = Builder(self._host)
        default_store = Recipe(registry.get("session_store", "in_memory"), {}, "")
        self._host.store = builder.plugin(config.session._recipe if config.session else default_store).instance
        self._store = self._host.store
        self._runner = builder.plugin(config.runner._recipe).methods
        subscribers = [builder.plugin(reference._recipe) for reference in config.subscribers]
        for agent in config.agents:
            builder.agent(agent)
        if builder.problems:
            raise ConfigError(*builder.problems)
        hosts = {host for agent in builder.agents.values() for host in agent.hosts}
        for host in hosts:  # a sub-agent's tools must keep away from its parent's files, and the reverse
            host.private_paths.update(*[other.private_paths for other in hosts])
        for _, instance, methods in subscribers:
            lossless = getattr(instance, "lossless", False)
            self.events.subscribe(getattr(instance, "events", "*"), methods["handle"], lossless=lossless)
        self._agents, self._plugins = builder.agents, [*builder.instances.values()]
        # A script that never closes its runtime still gets its last events delivered.
        self._finalizer = weakref.finalize(self, _release, self.events, self._host._background)

    @property
    def closed(self) -> bool:
        """True from the moment that `aclose` is called."""
        return self._admission.closed

    @classmethod
    def from_config(cls, source: ConfigSource | RuntimeConfig) -> Self:
        """Build from a JSON file, a dict, or what `load_config` returned."""
        return cls(source)

    @overload
    async def run(self, input_text: str, *, output_type: type[T], **options: Unpack[RunOptions]) -> T: ...
    @overload
    async def run(self, input_text: str, *, output_type: Any = None, **options: Unpack[RunOptions]) -> Any: ...
    async def run(self, input_text: str, *, output_type: Any = None, **options: Unpack[RunOptions]) -> Any:
        """Run one turn and return its output. Raises `ApprovalRequired` if it pauses."""
        return await self._output(self._job(input_text, output_type, options, needs_input=True))

    @overload
    def run_sync(self, input_text: str, *, output_type: type[T], **options: Unpack[RunOptions]) -> T: ...
    @overload
    def run_sync(self, input_text: str, *, output_type: Any = None, **options: Unpack[RunOptions]) -> Any: ...
    def run_sync(self, input_text: str, *, output_type: Any = None, **options: Unpack[RunOptions]) -> Any:
        """`run` for blocking code, even inside a running loop. An interrupt cancels the run."""
        job = self._job(input_text, output_type, options, needs_input=True)
        self._admission.check_open()
        if self._host._background.is_current or self._admission.is_held_by_this_thread(job.session_id):
            raise SessionError("run_sync would block the event loop that it must wait for. Use `await run(...)`.")
        future = self._host._background.submit(self._output, job)
        try:
            return unboxed(future)
        finally:
            future.cancel()

    @overload
    async def run_detailed(
        self, input_text: str | None = None, *, output_type: type[T], **options: Unpack[RunOptions]
    ) -> RunResult[T]: ...
    @overload
    async def run_detailed(
        self, input_text: str | None = None, *, output_type: Any = None, **options: Unpack[RunOptions]
    ) -> RunResult[Any]: ...
    async def run_detailed(
        self, input_text: str | None = None, *, output_type: Any = None, **options: Unpack[RunOptions]
    ) -> RunResult[Any]:
        """`run`, or with no input `resume`, with usage and messages. A pause is the status "paused"."""
        return await self._submit(self._job(input_text, output_type, options))

    def stream(
        self, input_text: str | None = None, *, output_type: Any = None, **options: Unpack[RunOptions]
    ) -> AbstractAsyncContextManager[EventStream]:
        """`run_detailed` as events. Leaving the block early cancels the run."""
        job = self._job(input_text, output_type, options)
        return open_stream(lambda listener: self._submit(replace(job, listener=listener)))

    async def resume(
        self, session_id: str, decisions: Decisions | None = None, *, agent_id: str | None = None,
        run_id: str | None = None, deps: Any = None, output_type: Any = None,
    ) -> Any:  # fmt: skip
        """Continue the session's last run and return its output. A decision is a bool or a reason to deny."""
        options = RunOptions(agent_id=agent_id, session_id=session_id, run_id=run_id, deps=deps, decisions=decisions)
        return await self._output(self._job(None, output_type, options))

    async def abandon(self, session_id: str) -> bool:
        """Close the session's unfinished run, keeping what its finished tools did. False if it has none."""
        async with self._admit(session_id), Session(self._store, session_id, self.events) as session:
            return await session.close_unfinished(even_if_paused=True)

    async def delete_session(self, session_id: str) -> None:
        """Remove a session, once the runs ahead in its queue are done."""
        async with self._admit(session_id), Session(self._store, session_id, self.events) as session:
            await session.journal.delete()

    async def sessions(self, *, unfinished: bool = False) -> list[SessionInfo]:
        """The stored sessions, latest first; with `unfinished`, those whose last run is paused or has no end."""

        def read() -> list[SessionInfo]:
            runs = ((name, self._last_run(name, unfinished)) for name in self._store.sessions())
            return sorted((run.info(name) for name, run in runs if run), key=lambda info: -info.updated)

        return await call_store(self._store, read)

    async def session(self, session_id: str) -> SessionInfo | None:
        """One session, with the calls that await a decision; None if there is no such session."""
        run = await call_store(self._store, partial(self._last_run, session_id))
        return run.info(session_id) if run else None

    async def transcript(self, session_id: str) -> list[Turn]:
        """Every turn of a session, an unfinished one included."""
        run = await call_store(self._store, partial(self._last_run, session_id))
        if run is None:
            return []
        turns = await Turns(self._store, session_id).turns(range(run.turn + bool(run.end)))
        if not run.end:
            info, text = run.info(session_id), run.begin["message"].get("text", "")
            turns.append(Turn(text, None, run.salvage(), run.run_id, info.agent_id, info.status))
        return turns

    async def records(self, session_id: str, run_id: str | None = None) -> list[Record]:
        """The journal of one run, by default the session's last."""
        if run_id is not None:
            records = await call_store(self._store, partial(self._store.read, session_id, run_id=run_id))
            return RecordedRun(records).records if records else []
        run = await call_store(self._store, partial(self._last_run, session_id))
        return run.records if run else []

    async def aclose(self, grace_s: float = 30) -> None:
        """Refuse new runs, give accepted ones `grace_s` to finish, flush subscribers and close plugins."""
        if not self.closed:
            self._announce("shutdown.started")
        try:
            await self._admission.drain(grace_s)
        except anyio.get_cancelled_exc_class():
            with anyio.CancelScope(shield=True):
                await self._admission.drain(0)
            raise
        finally:
            if self._closing.acquire(blocking=False):
                self._finalizer.detach()
                with anyio.CancelScope(shield=True):
                    try:
                        await self._close_plugins(max(grace_s, 1))
                    finally:
                        self._released = True
        while not self._released:  # another call is doing it
            await anyio.sleep(0.01)

    async def _close_plugins(self, grace_s: float) -> None:
        self._announce("shutdown.completed")
        if self.events.subscriptions:
            await call(self.events.close, grace_s)
        for plugin in reversed(self._plugins):
            if close := getattr(plugin, "aclose", None):
                try:
                    await call(close)
                except Exception:
                    logging.getLogger("openagents").exception("Closing %r failed", plugin)
        if self._host._background.is_running:
            await call(self._host._background.stop)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    def _announce(self, name: EventName) -> None:
        self.events.publish(Event(name, None, "", {}, **self.events.stamp()))

    def _last_run(self, session_id: str, only_unfinished: bool = False) -> RecordedRun | None:
        last = self._store.last(session_id)
        if last is None or (only_unfinished and last.kind == "end"):
            return None
        records = self._store.read(session_id, turns=range(last.turn, last.turn + 1))
        return RecordedRun(records) if records else None

    def _agent(self, agent_id: str | None) -> BuiltAgent:
        if agent_id is None and len(self._agents) == 1:
            [agent_id] = self._agents
        if agent_id not in self._agents:
            fault = "This config has several agents: give agent_id." if agent_id is None else f'No agent "{agent_id}".'
            raise ConfigError(f"{fault} {suggest(agent_id or '', self._agents)}")
        return self._agents[agent_id]

    def _job(self, input_text: str | None, output_type: Any, options: RunOptions, needs_input: bool = False) -> Job:
        for name in options.keys() - RunOptions.__annotations__.keys():
            raise ConfigError(f'A run has no argument "{name}". {suggest(name, RunOptions.__annotations__)}')
        job = Job(input_text=input_text, output_type=output_type, **options)  # type: ignore[arg-type]
        for name in ("input_text", "session_id", "run_id"):
            if not isinstance(getattr(job, name), str | None):
                raise ConfigError(f"{name} must be a string, not {type(getattr(job, name)).__name__}.")
        if input_text is None and (needs_input or job.session_id is None):
            raise ConfigError("Give input_text to start a run, or resume one by its session_id.")
        if input_text is not None and job.decisions:
            raise ConfigError("Give input_text to start a run or decisions to resume one, not both.")
        if input_text is not None or job.agent_id is not None:
            job.agent_id = self._agent(job.agent_id).config.id
        if not isinstance(job.decisions, Mapping | None):
            raise ConfigError("decisions must map call ids to decisions, as in {call.id: True}.")
        job.attachments, job.history = job.attachments or (), [Message.parse(message) for message in job.history or ()]
        if not all(isinstance(attachment, Attachment) for attachment in job.attachments):
            raise ConfigError("attachments must be Attachment objects, as Attachment.from_file(path) gives.")
        return job

    def _admit(self, session_id: str | None, agent_id: str | None = None) -> AbstractAsyncContextManager[None]:
        agent = self._agents[agent_id].config if agent_id else self.config.agents[0]
        return self._admission.admit(session_id, agent.runtime.session_queue_size)

    async def _output(self, job: Job) -> Any:
        result = await self._submit(job)
        if result.status == "paused":
            raise ApprovalRequired(result.session_id or "", result.run_id, result.calls)
        return result.output

    async def _submit(self, job: Job) -> RunResult[Any]:
        try:
            async with self._admit(job.session_id, job.agent_id):
                await anyio.lowlevel.checkpoint()  # runs that never wait would starve the loop, and pile up its timers
                result: RunResult[Any] = await self._runner["run"](job, self._execute)
        except Exception:
            await self.events.catch_up()
            raise
        await self.events.catch_up()
        return result

    async def _execute(self, job: Job) -> RunResult[Any]:
        async with Session(self._store, job.session_id, self.events) as session:
            return await session.execute(job, self._agents)


def _release(events: EventBus, background: Background) -> None:
    events.close(grace_s=1)
    background.stop()
