"""One agent at work: what it uses, and what it has spent."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from types import MappingProxyType, SimpleNamespace
from typing import Any, Literal, NoReturn
from weakref import proxy

from openagents.concurrency.figures import forget_figures
from openagents.concurrency.threads import call
from openagents.config.build import BuiltAgent, Hooks, Model, may_edit_messages
from openagents.config.folding import Folding
from openagents.config.models import Limits
from openagents.context import Context, Engine, History
from openagents.engine import shaping
from openagents.engine.answer_types import default_type
from openagents.engine.hooks import ActiveHooks
from openagents.engine.memos import Memos
from openagents.engine.replay import Replay
from openagents.engine.requests.growth import Growth
from openagents.engine.requests.outlining import Outliner
from openagents.engine.reuse import Reuse
from openagents.engine.scope import Scope
from openagents.engine.timers import Timer
from openagents.errors import LimitExceeded
from openagents.host import Host
from openagents.journal.reader import RunLog
from openagents.journal.records import Ask, Begin, Delivery, Effect, Requested, Steer
from openagents.journal.values import digest, minted, through_json
from openagents.messages import Message, ToolCall, Usage, well_formed
from openagents.outputs import output_type
from openagents.protocols import Job, Tool
from openagents.records import RunResult


@dataclass(slots=True)
class Setup:
    """What a run uses, made at its start. `given_models` and `given_tools` are its caller's, for `addressed`.

    `outer_hooks` are those of the agents that led to this one.
    """

    agent_id: str
    models: list[Model]
    limits: Limits
    given_models: list[Model] = field(default_factory=list)
    given_tools: list[Tool] = field(default_factory=list)
    addressed: BuiltAgent | None = None
    outer_hooks: Hooks = field(default_factory=dict)
    written: str = ""  # the agent's own instructions
    guidance: list[str] = field(default_factory=list)  # those of its tools
    listed: list[list[Tool]] = field(default_factory=list)  # what each of its toolsets offered
    refreshing: set[str] = field(default_factory=set)  # the tools whose calls may have changed that since
    tools: dict[str, Tool] = field(default_factory=dict)
    disabled: set[str] = field(default_factory=set)
    folding: Folding | None = None

    @property
    def instructions(self) -> str:
        return "\n\n".join(filter(None, [self.written, *self.guidance])) if self.guidance else self.written

    def for_agent(self, agent: BuiltAgent, limits: Limits, outer_hooks: Hooks) -> "Setup":
        """For an agent that this run reaches. One with no models of its own inherits them."""
        own = [] if agent is self.addressed and self.given_models else agent.models
        models = own or self.given_models or self.models
        return Setup(agent.config.id, models, limits, self.given_models, [], self.addressed, outer_hooks)


class AgentRun:
    """A sub-agent has an `AgentRun` of its own, with a `parent`, and shares its journal and its replay.

    Attributes:
        key: That of the sub-agent's effect; empty for the run itself.
        lineage: The runs from the outermost to this one. What this one spends, they all do.
        interjections: What is yet to join the conversation from outside; `interjected` are the messages that have.
        schemas: By name, the parameters of the tools that its pattern has offered on its own account.
        next_agent: The one that a transfer has chosen, until the run is handed to it.
        open_calls: The model's calls that are in the messages, and that the pattern has not yet passed on.
        stray_calls: The model's calls of tools that were not on offer.
        briefings: The ids of the instructions and tools that the journal spells out already.
        said: Of a sub-agent, the text of its latest reply, if that was streamed and may be its answer.
        is_off_type: As in `End`.
        sample: The server's count of the latest request.
    """

    def __init__(
        self,
        agent: BuiltAgent,
        setup: Setup,
        job: Job,
        begin: Begin,
        replay: Replay,
        engine: Engine,
        effect: Effect | None = None,
        parent: "tuple[AgentRun, Scope] | None" = None,
    ) -> None:
        key = effect.key if effect else ""
        self.is_resumed = bool(effect.parts if effect else replay.log)
        self.agent = agent
        self.job = job
        self.begin = begin
        self.replay = replay
        self.key = key
        self.journal = journal = replay.journal
        self.events = journal.events
        journal.stored_turns = begin.stored_turns
        self.setup = setup
        self.take_output_type()
        recorded = replay.log.entries if replay.log and not effect else ()
        self.interjections = [entry for entry in recorded if isinstance(entry, Steer | Delivery)]
        self.interjected: list[Message] = []
        self.is_shutting_down: Callable[[], bool] = lambda: False
        self.is_being_stopped = False
        self.next_agent: BuiltAgent | None = None
        self.lineage: list[AgentRun] = [*(parent[0].lineage if parent else ()), self]
        self.has_cost_limit: bool = setup.limits.max_cost is not None or bool(parent and parent[0].has_cost_limit)
        self.reuse = Reuse()
        self.growth = Growth(self.reuse)
        self.take_hooks()
        self.usage = replay.ledger.of(key)
        self.open_calls: list[ToolCall] = []
        self.stray_calls: list[ToolCall] = []
        self.schemas: dict[str, Any] = {}
        self.last_ask: Ask | None = None
        self.said = ""
        self.is_off_type = False
        self.steps = self.asks = 0
        self.memos = Memos(journal, key, replay.log)
        self.sample = replay.log.sample(key) if replay.log else None
        if not (self.sample or effect):
            self.sample = begin.sample
        self.briefings: set[str] = parent[0].briefings if parent else {*begin.briefings}
        if replay.log and not parent:
            self.briefings.update(*(each.spelled_out for each in replay.log.of(Requested)))
        self.requests_sent = 0  # counted in the outermost run
        self._outliner: Outliner | None = None
        self.scope = Scope(replay, key, "pattern", parent[1].can_pause if parent else True)
        own = {"scratch": {}, "memory_view": {}, "messages": [begin.message], "tool_results": []}
        shared = {"state": replay.state, **{name: SimpleNamespace(value=value) for name, value in own.items()}}
        self.context = Context(
            {
                "agent_id": agent.config.id,
                "run_id": journal.run_id,
                "input_text": begin.message.text,
                "deps": job.deps,
                "session_id": None if begin.sessionless else journal.session_id,  # a pause may have made one since
                "_history": History(journal, 0 if parent else begin.turns_before(journal.turn)),
                "tools": setup.tools,
                "metadata": MappingProxyType(job.metadata),
                "_shared": shared,
                "_engine": engine,
                "_run": self,
                "_scope": self.scope,
                "session_nonce": begin.session_nonce,
            }
        )
        if begin.brings_outcomes and not effect:
            self.context.brings_outcomes = True
        if begin.parent:
            self.context.session_id = begin.parent.session_id
        if user_keys := job.owner if job.is_user and job.owner else begin.user_keys:
            self.context.user = MappingProxyType({key: job.metadata[key] for key in user_keys if key in job.metadata})

    @property
    def host(self) -> Host:
        """That of the runtime which executes the run."""
        outermost = self.lineage[0]
        return (outermost.setup.addressed or outermost.agent).hosts[0]

    @property
    def outliner(self) -> Outliner:
        """Only the outermost run has one, and most never need it."""
        self._outliner = self._outliner or Outliner(self)
        return self._outliner

    @property
    def may_launch(self) -> bool:
        """Elsewhere there is no later turn to take a background call's outcome, so the call is an ordinary one."""
        return not (self.key or self.begin.parent or self.begin.sessionless)

    @property
    def has_unread_message(self) -> bool:
        """Whether a message has joined the run while it waited, and has yet to be put to the model."""
        return any(isinstance(each, Steer) and each.ends_waits for each in self.lineage[0].interjections)

    def take_output_type(self) -> None:
        if self.key:
            wanted = default_type(self.begin, None, self.agent)
        else:
            wanted = self.job.output_type or default_type(self.begin, self.setup.addressed, self.agent)
        self.output = None if wanted is None else output_type(wanted)

    def take_hooks(self) -> None:
        parents = self.lineage[-2].hooks if self.key else None
        call_in_time = partial(AgentRun.call_in_time, proxy(self))  # see `untie`
        self.hooks: ActiveHooks = ActiveHooks(self.agent, self.setup.outer_hooks, parents, self.replay, call_in_time)
        self.hooks.runs_inside_asks |= callable(self.setup.limits.compaction)
        may_edit = self.agent.may_edit_messages or callable(self.setup.limits.compaction)
        if may_edit or (self.hooks and may_edit_messages(self.hooks)):
            self.reuse.is_exposed = True

    def check_prices(self, models: list[Model]) -> None:
        if self.has_cost_limit:
            shaping.check_prices(models)

    @property
    def is_private(self) -> bool:
        """Whether a hook may yet withhold what the model says: this agent's answer, or its result as a tool."""
        return "on_output" in self.hooks or self.hooks.is_reviewing or (bool(self.key) and self.is_private_to_parents)

    @property
    def is_private_to_parents(self) -> bool:
        return self.hooks.is_reviewing or any(
            "on_output" in run.hooks or "after_tool" in run.hooks for run in self.lineage[:-1]
        )

    def mint(self, key: str) -> str:
        return minted(self.begin.nonce, key)

    def context_for(self, scope: Scope, **fields: Any) -> Context:
        own = {"_scope": scope, "idempotency_key": self.idempotency_key(scope.key)}
        return Context(vars(self.context) | own | fields)

    def idempotency_key(self, key: str) -> str:
        return digest(self.replay.doubts.seed_of(key), 32)

    async def call_in_time(self, function: Callable[..., Any], *args: Any) -> Any:
        with Timer(self.replay, self.key, self.setup.limits.step_timeout_ms / 1000):
            return await call(function, *args)
        raise self.exceeded("step_timeout_ms")

    async def keep_stored(self) -> None:
        """A run that is pausing needs a session, so one that has none is given its own."""
        await self.journal.keep_as(f"paused-{self.begin.nonce}")

    async def complete(self, output: Any) -> None:
        """End the turn with this output, and with the state as the run has left it."""
        state = self.replay.state
        messages = well_formed(self.context.messages)
        self.replay.apply_changes()
        state.commit()
        if state.fault:
            raise state.fault
        forget_figures(self.begin.nonce)
        self.context.messages = messages
        output = through_json(output)
        self.journal.end_turn(
            self.begin, "completed", output, messages, self.usage, state.snapshot, self.replay.doubts, self.is_off_type
        )
        await self.journal.flush()

    def result(self, status: Literal["completed", "paused"], output: Any) -> RunResult[Any]:
        journal = self.journal
        calls = self.replay.pending_calls if status == "paused" else []
        ids = journal.run_id, journal.session_id
        result = RunResult(
            output, status, self.usage, self.context.messages, *ids, calls, journal.records, self.setup.agent_id
        )
        if status == "paused":
            log = RunLog(journal.records)
            result.wakes_at = log.wakes_at
            result.waits_for = [*log.waits.events] if log.waits else []
            if log.status == "waiting":
                result.status = "waiting"
            elif not calls:  # the pattern has gone on without them
                result.calls = log.undecided
        return result

    def release_history(self) -> None:
        """An error or a plugin may keep the run for long, and must not keep the turns with it."""
        self.journal.release_turns()
        self._outliner = None
        self.growth.release()
        self.reuse.release()
        self.context._shared["memory_view"].value = {}

    def untie(self) -> None:
        """Once it is over, make its references to itself weak, so that it is freed without the garbage collector.

        A context that a plugin has kept still holds the run, and so says as before that the run is over.
        """
        weakly = proxy(self)
        self.lineage = [*self.lineage[:-1], weakly]
        self.context = Context(vars(self.context) | {"_run": weakly})

    def exceeded(self, limit: str) -> LimitExceeded:
        value = getattr(self.setup.limits, limit)
        is_configured = value == getattr(self.agent.config.runtime, limit)
        setting = f"runtime.{limit}" if is_configured else f"{limit} in the limits that the caller or prepare sets,"
        return LimitExceeded(
            f'Agent "{self.setup.agent_id}" went over {limit} ({value}). '
            f"Raise {setting} and resume the run, or start a new one.",
            limit=limit,
            usage=self.usage,
        )

    def spend(self, usage: Usage) -> None:
        self.replay.ledger.add(self.key, usage)

    def check_budgets(self, more_tool_calls: int = 0) -> None:
        for run in self.lineage:
            usage = run.usage
            limits = run.setup.limits
            if limits.max_total_tokens is not None and usage.total_tokens > limits.max_total_tokens:
                run.stop_at("max_total_tokens")
            if limits.max_cost is not None and usage.cost > limits.max_cost:
                run.stop_at("max_cost")
            if limits.max_tool_calls is not None and usage.tool_calls + more_tool_calls > limits.max_tool_calls:
                run.stop_at("max_tool_calls")

    def count_ask(self) -> None:
        for run in self.lineage:
            run.asks += 1
            if run.asks > run.setup.limits.max_model_calls:
                run.stop_at("max_model_calls")

    def stop_at(self, limit: str) -> NoReturn:
        if not self.key:  # or a tool or sub-agent would report it as one failed call
            self.replay.halt(self.exceeded(limit))
        raise self.exceeded(limit)
