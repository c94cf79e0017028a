"""Builds a config's plugins, lends them to runs, and closes them."""

import logging
import weakref
from collections.abc import Mapping
from copy import copy
from dataclasses import replace
from functools import partial
from typing import Any, Self

from openagents import registry
from openagents.concurrency.background import Background
from openagents.concurrency.bus import EventBus
from openagents.concurrency.queueing import Admission
from openagents.concurrency.threads import call
from openagents.config import RuntimeConfig, load_config
from openagents.config.build import Builder, handed_to
from openagents.config.loader import ConfigSource
from openagents.config.models import AgentConfig, Recipe
from openagents.config.toolsets import Offer
from openagents.engine import shaping
from openagents.engine.closing import Closer
from openagents.errors import (
    ConfigError,
)
from openagents.events import Event, EventName
from openagents.host import Host
from openagents.protocols import Tool
from openagents.records import StrandedRuns
from openagents.runs.background import BackgroundCalls
from openagents.runs.executing import Executor
from openagents.runs.forgetting import tell_memories
from openagents.runs.handle import Reach, Run
from openagents.runs.rehearsal import RunChecker
from openagents.runs.run_methods import Deps, Output, RunMethods
from openagents.runs.sending_events import send_event
from openagents.runs.session_methods import SessionMethods
from openagents.runs.sessions import Sessions
from openagents.runs.sharing import PLUGIN_USERS, Sharers
from openagents.runs.steering import screen_steering
from openagents.runs.waking import Waker

__all__ = ["Runtime"]

log = logging.getLogger("openagents")


class Runtime(RunMethods[Deps, Output], SessionMethods[Deps]):
    """Runs a config's agents. It may be used from any thread and event loop, with or without `async with`.

    `events.subscribe(pattern, handler, lossless=False)` takes a glob of event names, or a list in which a leading "!"
    excludes. It returns a subscription, with `unsubscribe()` and a count of `dropped` events.

    `config` is the checked config. Its types `RuntimeConfig`, `LLMConfig` and `Reference` are in `openagents.config`.

    `Runtime[Deps, Output]` tells a type checker what its runs take as `deps`, and what they return by default.
    """

    def __init__(self, config: ConfigSource | RuntimeConfig) -> None:
        self.config = config = config if isinstance(config, RuntimeConfig) else load_config(config)
        self._host = Host(config)
        self._admission = Admission()
        self._starting = Admission()
        self.events = EventBus(max(agent.runtime.event_queue_size for agent in config.agents))
        builder = Builder(self._host)
        default_store = Recipe(registry.get("session_store", "in_memory"), {}, "")
        self._host.store = builder.plugin(config.session._recipe if config.session else default_store).instance
        self._store = self._host.store
        self._host.private_paths.update(getattr(self._store, "private_paths", ()))
        runner = builder.plugin(config.runner._recipe)
        subscribers = [builder.plugin(reference._recipe) for reference in config.subscribers]
        for agent in config.agents:
            builder.agent(agent)
        builder.link_handoffs()
        if builder.problems:
            raise ConfigError(*builder.problems)
        hosts = {host for agent in builder.agents.values() for host in agent.hosts}
        for host in hosts:  # a sub-agent's tools must keep away from its parent's files, and the reverse
            host.private_paths.update(*[other.private_paths for other in hosts])
            host.protected_paths.update(*[other.protected_paths for other in hosts])
        for name, instance, methods in subscribers:
            self.events.add(name, instance, methods["handle"])
        self._agents = builder.agents
        self._plugins = [*builder.instances.values()]
        self._sharers = Sharers(self, self._plugins)
        PLUGIN_USERS.join(self._admission, self._plugins)
        self._origin: Runtime | None = None
        forget = partial(tell_memories, self._plugins, "forget_turns")
        self._closer = closer = Closer(self._host, self._agents, forget)
        self._executor = Executor(self._host, self._agents, self.events, self._admission, closer, runner.methods["run"])
        submit = self._executor.submit
        self._sessions = Sessions(
            self._store, self._admission, self._agents, self._plugins, self.events, closer, submit
        )
        screen = partial(screen_steering, self._host, self._agents, self._executor.controls)
        self._host._background_runs = self._background_calls = BackgroundCalls(config.agents[0].id)
        self._background_calls.reach = self._reach = Reach(
            store=self._store,
            agents=self._agents,
            feeds={},
            controls=self._executor.controls,
            sessions=self._sessions,
            screen=screen,
            next_sequence=self.events.next_sequence,
            admission=self._admission,
            submit=submit,
            hand_over=self._executor.hand_over,
            report=self._background_calls.report_at_once,
            runtime=weakref.ref(self),
            is_remote=getattr(runner.instance, "recovers_runs", False),
        )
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

    @property
    def started_runs(self) -> int:
        """How many runs that `start` or `recover` began are still going on in this process.

        A view from `for_caller` counts those that it began, and those whose session has just its metadata.
        """
        if owner := self._sessions.owner:
            return sum(owner in (run.job.metadata, run.metadata) for run in [*self._reach.feeds.values()])
        return len(self._reach.feeds)

    @property
    def is_idle(self) -> bool:
        """Whether no started run or background call is going on in this process, or is about to begin a turn."""
        return not self._reach.under_way

    def for_caller(self, metadata: Mapping[str, str], *, is_user: bool = False) -> Self:
        """This runtime as one caller sees it: it stamps their sessions with `metadata`, and hides all others.

        A user has none of an operator's powers. The view shares `events` and its life with this runtime.
        """
        if self._sessions.owner or not metadata:
            raise ConfigError('for_caller takes metadata, as in {"user": "ada"}, and cannot be called on its result.')
        sessions = copy(self._sessions)
        sessions.owner = shaping.checked_metadata(metadata)
        sessions.is_user = is_user

        view = copy(self)
        view._origin = self  # whose finalizer would close what they share
        view._sessions = sessions
        view._reach = replace(self._reach, sessions=sessions)
        return view

    async def tool_names(self, agent_id: str | None = None, *, handoffs: bool = False) -> set[str]:
        """The names of an agent's tools, and with `handoffs` of all that it hands over to. Toolsets are asked now.

        Those whose tools differ from user to user are left out.
        """
        agents = [self._agent(agent_id)]
        names: set[str] = set()
        for agent in handed_to(agents) if handoffs else agents:
            names.update(agent.tools)
            for offer in agent.toolsets:
                names.update(tool.name for tool in await offer(None))
        return names

    def clone(self, session: Any, *, side_effects: bool = True) -> "Runtime":
        """The same agents, built again to run in this process on another store. It closes only what it built.

        Without `side_effects` every tool is external, no undo, reconcile or `on_pending` runs, and no memory writes
        outside the session.
        """
        return self._clone(session, side_effects, {})

    def _clone(self, session: Any, side_effects: bool, targets: dict[Any, Any]) -> "Runtime":
        """`targets` has the copy of each `Agent` that is reached, since several agents may share one."""

        def target(given: Any) -> Any:
            if not isinstance(given, str) and given not in targets:
                targets[given] = copy(given)
                targets[given]._adopt(given.runtime._clone(session, side_effects, targets))
            return targets.get(given, given)

        def without_effects(agent: AgentConfig) -> AgentConfig:
            tools = [tool.model_copy(update={"external": True, "background": False}) for tool in agent.tools]
            return agent.model_copy(update={"tools": tools, "handoffs": [*map(target, agent.handoffs)]})

        local = load_config({"session": session})
        agents = self.config.agents if side_effects else [*map(without_effects, self.config.agents)]
        changes = {"session": local.session, "runner": local.runner, "subscribers": [], "agents": agents}
        clone = Runtime(self.config.model_copy(update=changes | {"schedules": []}))
        if not side_effects:
            clone._host._stand_in = target
        clone._host.private_paths |= self._host.private_paths
        clone._host.protected_paths |= self._host.protected_paths
        borrowed = {id(plugin) for plugin in (session, *self._plugins)}
        clone._plugins = [plugin for plugin in clone._plugins if id(plugin) not in borrowed]
        self.events.wake()
        if self.events.subscriptions:
            clone.events.subscribe(["*", "!shutdown.*"], self.events.publish, lossless=True)
        for agent in () if side_effects else clone._agents.values():
            agent.has_effects = False
            agent.hooks.pop("on_pending", None)
            agent.toolsets = [partial(_as_external, offer) for offer in agent.toolsets]  # a memory's tools too
            for memory, _ in agent.memories:
                if hasattr(memory.instance, "forget_turns"):  # it keeps turns outside the session
                    memory.methods.pop("writeback", None)
        return clone

    async def recover(self) -> list[Run[Any]]:
        """Wake the runs that are due, and take over the started ones that a crash or a shutdown left.

        It returns their handles, and several processes may call it at once. A run is skipped, with a warning, if this
        runtime lacks its agent, or if `prepare` does not supply the `deps` or `llm` that it began with. The `temporal`
        runner takes over crashed runs by itself.
        """
        self._admission.check_open()
        return await Waker(self._reach, self._background_calls).recover()

    async def work(self) -> None:
        """Call `recover` on time and start the config's schedules, until it is cancelled or the runtime is closed.

        Any number of processes may work at once. The runs that it has begun go on when it is cancelled.
        """
        self._admission.check_open()
        schedules = () if self._sessions.owner else self.config.schedules
        await Waker(self._reach, self._background_calls, schedules).work()

    async def send(self, session_id: str, name: str, data: Any = None, *, key: str | None = None) -> bool:
        """Store an event for one `wait_for` of this session, now or later. False if its `key` was sent to it before.

        `data` is JSON. The session must exist, and need not be idle.
        """
        return await send_event(self._reach, session_id, name, data, key)

    async def check_runs(self) -> StrandedRuns:
        """Replay a copy of each paused, waiting or unfinished run, background calls too, and list the stranded ones.

        Nothing is stored, woken or notified, and no model or memory is called. Patterns, hooks and `prepare` run.
        Of the tools, only a `read_only` one that is in a wait runs, as far as that wait.
        """
        self._admission.check_open()
        return await RunChecker(self._reach, self._host, self._agents, self._closer).check_all()

    async def aclose(self, grace_s: float = 30) -> None:
        """Refuse new runs, give accepted ones `grace_s` to finish, flush subscribers and close plugins.

        That includes the plugins and sub-agents that were passed in as objects. What an `Agent` shares with its copies
        is closed with the last of them. An object that another runtime's runs are using is left for that one to close.
        """
        if not self.closed:
            self._announce("shutdown.started")
        for waiter in self._reach.all_waiters:
            waiter.ring()
        await self._admission.close(grace_s, partial(self._close_plugins, max(grace_s, 1)))

    async def _close_plugins(self, grace_s: float) -> None:
        self._finalizer.detach()
        self._announce("shutdown.completed")
        if self.events.subscriptions:
            await call(self.events.close, grace_s)
        shared = self._sharers.leave(self._origin or self) | PLUGIN_USERS.at_work(self._admission)
        for plugin in reversed(self._plugins):
            if id(plugin) not in shared and (close := getattr(plugin, "aclose", None)):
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


async def _as_external(offer: Offer, context: Any) -> list[Tool]:
    return [replace(tool, external=True, background=False) for tool in await offer(context)]


def _release(events: EventBus, background: Background) -> None:
    events.close(grace_s=1)
    background.stop()
