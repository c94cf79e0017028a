"""The entry points, and the life of the plugins behind them."""

import logging
import sys
import warnings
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
from openagents.concurrency.stream import EventStream, open_stream
from openagents.concurrency.threads import blame, call, call_store
from openagents.config import RuntimeConfig, load_config
from openagents.config.build import Builder, BuiltAgent
from openagents.config.loader import ConfigSource
from openagents.config.models import Recipe
from openagents.context import as_messages
from openagents.engine import shaping
from openagents.engine.loop import live
from openagents.engine.run import Run
from openagents.engine.session import abandon, open_run
from openagents.errors import ApprovalRequired, ConfigError, Pause, SessionError, StoreError, suggest
from openagents.events import Event, EventName
from openagents.host import Host
from openagents.journal.reader import RunLog, as_turn, parse
from openagents.journal.records import Begin, End
from openagents.journal.writer import Journal
from openagents.messages import Attachment, Message, ToolSpec, Turn
from openagents.protocols import Decisions, Job
from openagents.records import Record, RunResult, SessionInfo

__all__ = ["Runtime"]

T = TypeVar("T")
log = logging.getLogger("openagents")


class RunOptions(TypedDict, total=False):
    agent_id: str | None
    session_id: str | None
    run_id: str | None
    deps: Any
    decisions: Decisions | None
    attachments: Sequence[Attachment]
    history: Sequence[Message | Mapping[str, Any]]
    llm: Any
    limits: Mapping[str, Any] | None
    metadata: Mapping[str, str] | None
    tools: Sequence[ToolSpec] | None


class Runtime:
    """Runs a config's agents. It may be used from any thread and event loop, with or without `async with`."""

    def __init__(self, config: ConfigSource | RuntimeConfig) -> None:
        self.config = config = config if isinstance(config, RuntimeConfig) else load_config(config)
        self._host = Host(config)
        self._admission = Admission()
        self.events = EventBus(max(agent.runtime.event_queue_size for agent in config.agents))
        builder = Builder(self._host)
        default_store = Recipe(registry.get("session_store", "in_memory"), {}, "")
        self._host.store = builder.plugin(config.session._recipe if config.session else default_store).instance
        self._store = self._host.store
        self._runner = builder.plugin(config.runner._recipe).methods
        subscribers = [builder.plugin(reference._recipe) for reference in config.subscribers]
        for agent in config.agents:
            builder.agent(agent)
        builder.link_handoffs()
        if builder.problems:
            raise ConfigError(*builder.problems)
        hosts = {host for agent in builder.agents.values() for host in agent.hosts}
        for host in hosts:  # a sub-agent's tools must keep away from its parent's files, and the reverse
            host.private_paths.update(*[other.private_paths for other in hosts])
        for _, instance, methods in subscribers:
            lossless = getattr(instance, "lossless", False)
            self.events.subscribe(getattr(instance, "events", "*"), methods["handle"], lossless=lossless)
            if callable(around := getattr(instance, "around", None)):
                self.events.surrounders.append(around)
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
        return _output(await self._submit(self._job(input_text, output_type, options, needs_input=True)))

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
        future = self._host._background.submit(self._submit, job)
        try:
            return _output(unboxed(future))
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
        run_id: str | None = None, deps: Any = None, output_type: Any = None, llm: Any = None,
        limits: Mapping[str, Any] | None = None, metadata: Mapping[str, str] | None = None,
    ) -> Any:  # fmt: skip
        """Continue the session's last run and return its output. docs/decisions.md has the forms of a decision."""
        options = RunOptions(agent_id=agent_id, session_id=session_id, run_id=run_id, deps=deps, decisions=decisions)
        options |= {"llm": llm, "limits": limits, "metadata": metadata}
        return _output(await self._submit(self._job(None, output_type, options)))

    async def abandon(self, session_id: str) -> bool:
        """Close the session's unfinished run, keeping what its finished tools did. False if it has none."""
        async with self._admit(session_id), Journal(self._store, session_id) as journal:
            return await abandon(journal)

    async def delete_session(self, session_id: str) -> None:
        """Remove a session and what memories keep of it, once the runs ahead in its queue are done."""
        async with self._admit(session_id), Journal(self._store, session_id) as journal:
            run_ids = [record.run_id for record in await journal.read(kind=Begin.kind)]
            await self._forget(session_id, run_ids)  # first, so that a failure can be put right by deleting again
            await journal.delete()

    async def sessions(self, *, unfinished: bool = False) -> list[SessionInfo]:
        """The stored sessions, latest first; with `unfinished`, those whose last run is paused or has no end."""

        def read() -> list[SessionInfo]:
            infos = []
            for name in self._store.sessions():
                try:
                    if run := self._last_run(name, unfinished):
                        infos.append(run.info(name))
                except StoreError as error:
                    log.warning("Session %r cannot be read, so it is left out: %s", name, error)
            return sorted(infos, key=lambda info: -info.updated)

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
        ends = await Journal(self._store, session_id).read(turns=range(run.turn), kind=End.kind)
        if len(ends) != run.turn:
            raise StoreError(f"Session {session_id!r} lacks some of its turns. Restore a backup.")
        return [*(as_turn(record.run_id, parse(record, End)) for record in ends), run.as_turn()]

    async def records(self, session_id: str, run_id: str | None = None) -> list[Record]:
        """The journal of one run, by default the session's last."""
        if run_id is not None:
            records = await call_store(self._store, partial(self._store.read, session_id, run_id=run_id))
            return RunLog(records).records if records else []
        run = await call_store(self._store, partial(self._last_run, session_id))
        return run.records if run else []

    async def aclose(self, grace_s: float = 30) -> None:
        """Refuse new runs, give accepted ones `grace_s` to finish, flush subscribers and close plugins."""
        if not self.closed:
            self._announce("shutdown.started")
        await self._admission.close(grace_s, partial(self._close_plugins, max(grace_s, 1)))

    async def _close_plugins(self, grace_s: float) -> None:
        self._finalizer.detach()
        self._announce("shutdown.completed")
        if self.events.subscriptions:
            await call(self.events.close, grace_s)
        for plugin in reversed(self._plugins):
            if close := getattr(plugin, "aclose", None):
                try:
                    await call(close)
                except Exception:
                    log.exception("Closing %r failed", plugin)
        if self._host._background.is_running:
            await call(self._host._background.stop)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    def _announce(self, name: EventName) -> None:
        self.events.publish(Event(name, None, "", {}, **self.events.stamp()))

    def _last_run(self, session_id: str, only_unfinished: bool = False) -> RunLog | None:
        last = self._store.last(session_id)
        if last is None or (only_unfinished and last.kind == End.kind):
            return None
        records = self._store.read(session_id, turns=range(last.turn, last.turn + 1))
        return RunLog(records) if records else None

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
        if job.run_id is not None and job.session_id is None:
            warning = "A run_id makes a retry safe only with a session_id. Without one, nothing is remembered."
            warnings.warn(warning, stacklevel=3)
        if not isinstance(job.decisions, Mapping | None):
            raise ConfigError("decisions must map call ids to decisions, as in {call.id: True}.")
        job.attachments, job.history = job.attachments or (), as_messages(job.history or ())
        if not all(isinstance(attachment, Attachment) for attachment in job.attachments):
            raise ConfigError("attachments must be Attachment objects, as Attachment.from_file(path) gives.")
        if not isinstance(job.limits, Mapping | None):
            raise ConfigError('limits must map keys of runtime to values, as in {"max_steps": 10}.')
        job.metadata = shaping.checked_metadata(job.metadata) if job.metadata else {}
        job.tools = shaping.checked_tools(job.tools) if job.tools else ()
        return job

    def _admit(self, session_id: str | None, agent_id: str | None = None) -> AbstractAsyncContextManager[None]:
        agent = self._agents[agent_id].config if agent_id else self.config.agents[0]
        return self._admission.admit(session_id, agent.runtime.session_queue_size)

    async def _forget(self, session_id: str, run_ids: list[str]) -> None:
        for plugin in self._plugins:
            if isinstance(sub_agents := getattr(plugin, "runtime", None), Runtime):
                await sub_agents._forget(session_id, run_ids)
            elif callable(forget := getattr(plugin, "forget_turns", None)):
                with blame("memory, in forget_turns,"):
                    await call(forget, session_id, run_ids)

    async def _submit(self, job: Job) -> RunResult[Any]:
        try:
            async with self._admit(job.session_id, job.agent_id):
                await anyio.lowlevel.checkpoint()  # runs that never wait would starve the loop, and pile up its timers
                result: RunResult[Any] = await self._runner["run"](job, self._execute)
                return result
        finally:
            if self.events.subscriptions and isinstance(sys.exception(), Exception | None):
                await self.events.catch_up()

    async def _execute(self, job: Job) -> RunResult[Any]:
        async with Journal(self._store, job.session_id) as journal:
            run = await open_run(journal, job, self._host, self._agents, self.events)
            if not isinstance(run, Run):
                return run
            try:
                return run.result("completed", await live(run))
            except Pause:
                return run.result("paused", None)
            finally:
                if run.setup.given_models:
                    await shaping.release(run.setup.given_models)


def _output(result: RunResult[Any]) -> Any:
    if result.status == "paused":
        pause = ApprovalRequired(result.session_id or "", result.run_id, result.calls)
        pause.usage = result.usage
        raise pause
    return result.output


def _release(events: EventBus, background: Background) -> None:
    events.close(grace_s=1)
    background.stop()
