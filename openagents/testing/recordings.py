"""`replay`: a recorded run against today's pattern, with every effect served from the recording."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial, wraps
from itertools import takewhile
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, NoReturn

from openagents import (
    Agent,
    ConfigError,
    Context,
    OpenAgentsError,
    Record,
    ReplayError,
    Reply,
    RunLimits,
    RunResult,
    Runtime,
    SessionStore,
    StandingCalls,
    Tool,
    ToolCall,
    Usage,
)
from openagents.actions import Action
from openagents.engine.watching import Watch
from openagents.errors import describe
from openagents.journal.encoding import encode
from openagents.journal.reader import RunLog
from openagents.journal.records import (
    FORMAT,
    LABELS,
    Ask,
    Begin,
    Closing,
    Effect,
    End,
    Entry,
    Handoff,
    Inject,
    Part,
    Pending,
    Result,
    Sent,
    Snapshot,
    Start,
    Void,
)
from openagents.journal.values import through_json
from openagents.runs.rehearsal import without_deadline
from openagents.testing.clock import FAR_S, Clock, Stuck
from openagents.testing.outdated import outdated_calls
from openagents.testing.plugins import Toolset, agents_for, new_store, parts_of, rewind, store_of
from openagents.testing.relay import Observed, Relay, called

if TYPE_CHECKING:
    from openagents.config.build import BuiltAgent

UNLIMITED: RunLimits = {"step_timeout_ms": 2 * FAR_S * 1000, "max_cost": None}


class Unrecorded(BaseException):
    """Stops the run at an effect that the recording lacks. No pattern should catch it."""


async def unrecorded(*_: Any) -> NoReturn:
    raise Unrecorded


class CopyWatch(Watch):
    """Stops the run at an undoing whose end the recording lacks."""

    is_copy = True

    async def before_effect(self, replay: object, effect: Effect, live: Callable[[], Awaitable[Any]]) -> None:
        if effect.label == LABELS["undo"] and not effect.outcome:
            raise Unrecorded

    async def before_request(self, run: object, sent: Sent) -> None:
        pass


def replay(
    recorded: RunResult[Any] | Sequence[Sequence[Any]] | SessionStore | Runtime | Agent,
    agent: Agent | Runtime,
    *,
    session_id: str | None = None,
    run_id: str | None = None,
    deps: Any = None,
    output_type: Any = None,
    strict: bool = False,
) -> RunResult[Any] | None:
    """Raise `AssertionError` at the first difference between a recorded run and the agent's pattern today.

    No model, tool, undo, reconcile, memory or `once` function is called, and nothing is written to a store.
    Each wait ends as it was recorded, and no deadline passes.

    `prepare` is not called, so pass `deps` yourself. For a run that reads `state` or `history`, give its whole session.

    Args:
        recorded: A result, records (as they are or read back from JSON), or what holds the session `session_id`.
        agent: Today's agent, or its runtime.
        run_id: Which of the recorded runs. By default the last.
        strict: Fail too if a recorded call's tool is gone, or no longer takes its arguments. Toolsets are then
            asked what they offer.

    Returns:
        Today's result, which is paused or waiting if the recording is. None if the recording stops short in some
        other way, or inside a tool, and the pattern followed it that far.
    """
    __tracebackhide__ = True
    if isinstance(recorded, RunResult):
        session_id, run_id = recorded.session_id, recorded.run_id
    earlier, run = _split(_records(recorded, agent, session_id), run_id)
    log = RunLog(run)
    begin, entries = log.begin, log.entries
    if strict and (faults := outdated_calls(log, agents_for(agent, begin.agent_id))):
        raise AssertionError("\n  ".join([f"Run {run[0].run_id!r} made calls that would fail today:", *faults]))
    store, session_id = new_store(), session_id or "replayed"
    # Whoever closed the run did what follows a `Closing`, and the pattern had no part in it.
    patterns_part = takewhile(lambda record: record.kind != Closing.kind, run)
    endings = [End.kind] if begin.parent else [Snapshot.kind, End.kind]  # a background call begins with its state
    kept = [without_deadline(record) for record in patterns_part if record.kind not in endings]
    # Only the pattern could need the deps. An older run has the metadata that a resume gave it only at its end.
    opening = replace(begin, with_deps=False, metadata=(log.end or begin).metadata)
    if not earlier:  # what earlier doubts meant for this run is in its own records
        opening.doubts_turn = None
    kept[0] = kept[0]._replace(data=encode(opening))
    rewind(store, session_id, (earlier or _blank_turns(run[0].turn, begin)) + kept)

    clock, today = Clock(), list[str]()
    agents = [_stand_in(parts, log, clock, today) for parts in agents_for(agent, begin.agent_id)]
    stand_in = Runtime.from_config({"session": store, "agents": agents})
    result, error = None, None

    async def resume() -> RunResult[Any]:
        llm = unrecorded if begin.with_llm else None
        with CopyWatch(session_id).watching():
            return await stand_in.run_detailed(
                session_id=session_id, deps=deps, output_type=output_type, limits=UNLIMITED, llm=llm, max_wait_s=0
            )

    try:
        result = clock.run(resume, "asyncio")
    except (OpenAgentsError, Unrecorded, Stuck) as caught:
        error = caught
    if found := _difference(entries[: len(kept)], today, log.end, result, error):
        note = "\nThe session's earlier turns were not in the recording." if run[0].turn and not earlier else ""
        cause = None if isinstance(error, Unrecorded) else error
        raise AssertionError(f"Run {run[0].run_id!r} differs from its recording {found}{note}") from cause
    return result


def _stand_in(parts: "BuiltAgent", log: RunLog, clock: Clock, today: list[str]) -> dict[str, Any]:
    """The config of an agent that has today's pattern, and nothing else that can act."""
    # A toolset is not asked what it offers, since that may take a connection.
    undos = {start.key for start in log.of(Start) if start.undoes}
    calls = [entry for entry in log.entries if isinstance(entry, Pending | Start | Result) and entry.key not in undos]
    has_unlisted = parts.toolsets or any(tool.deferred for tool in parts.tools.values())
    offered = {entry.call.tool for entry in calls if has_unlisted} - {spec.name for spec in log.begin.tools}
    tools = {name: Tool(name, "", {}, unrecorded, deferred=False) for name in offered}
    for name, tool in parts.tools.items():
        enabled = partial(called, clock, tool.enabled) if callable(tool.enabled) else tool.enabled
        inert = replace(tool, invoke=unrecorded, reconcile=None, undo=None, background=False)
        tools[name] = replace(inert, enabled=enabled, deferred=False)
    pattern = log.begin.pattern if parts.config.id == log.begin.agent_id else parts.pattern.name
    return {
        "id": parts.config.id,
        "llm": unrecorded,
        "memory": [],
        "tools": [Toolset(tool for name, tool in tools.items() if name not in parts.handoffs)],
        "handoffs": [target.config.id for target in parts.handoffs.values()],
        "pattern": Relay(pattern, lambda context: Noted(context, parts, clock, today)),
        "hooks": [_output_hook(hook.method, clock) for hook in parts.hooks.get("on_output", ())],
        "runtime": dict(parts.config.runtime) | {**UNLIMITED},
    }


def _records(recorded: Any, agent: Agent | Runtime, session_id: str | None) -> list[Record]:
    if isinstance(recorded, RunResult):
        stored = store_of(agent).read(session_id) if session_id and recorded.records[0].turn else []
        return stored if recorded.records[0] in stored else recorded.records
    if isinstance(recorded, list | tuple):
        try:
            return [Record(**row) if isinstance(row, Mapping) else Record(*row) for row in recorded]
        except TypeError as error:
            raise ConfigError(f"These are not a run's records: each has {', '.join(Record._fields)}.") from error
    store = store_of(recorded) if isinstance(recorded, Agent | Runtime) else recorded
    if session_id is None or not hasattr(store, "acquire"):
        raise ConfigError("replay takes a RunResult, a list of records, or a store or runtime with session_id=.")
    return list(store.read(session_id))


def _split(records: list[Record], run_id: str | None) -> tuple[list[Record], list[Record]]:
    """The turns before the run, and the run."""
    begins = [record for record in records if record.kind == Begin.kind and run_id in (None, record.run_id)]
    if not begins:
        raise ConfigError(f"The recording has no run{f' {run_id!r}' if run_id else ''}. Check the ids and the store.")
    # A run that was closed as it began, as the one that undoes a rewind's turns is, says nothing of the pattern.
    closings = {record.position for record in records if record.kind == Closing.kind}
    turn = ([begin for begin in begins if begin.position + 1 not in closings] or begins)[-1].turn
    return [r for r in records if r.turn < turn], [r for r in records if r.turn == turn]


def _blank_turns(count: int, begin: Begin) -> list[Record]:
    if count and begin.state_turn is not None:
        raise ConfigError("This run starts from state that an earlier turn stored. Give replay the whole session.")
    blank: dict[str, Any] = {"input": "", "output": "", "messages": [], "usage": Usage(), "state_turn": None}
    end = encode(End(format=FORMAT, status="completed", agent_id=begin.agent_id, at=begin.at, **blank))
    return [Record(turn, turn, f"blank-{turn}", End.kind, end) for turn in range(count)]


def _output_hook(method: Callable[..., Any], clock: Clock) -> SimpleNamespace:
    @wraps(method)
    async def on_output(**arguments: Any) -> Any:
        return await called(clock, partial(method, **arguments))

    return SimpleNamespace(on_output=on_output)


def _asks(prompt: object) -> str:
    return f"asks the model {prompt!r}" if isinstance(prompt, str) else "asks the model"


def _calls(tool: str, params: Mapping[str, Any]) -> str:
    return f"calls {tool}({', '.join(f'{name}={value!r}' for name, value in sorted(through_json(params).items()))})"


class Noted(Observed):
    """Lists the effects that the pattern asks for, in the words of `_effects`."""

    def __init__(self, context: Context, parts: "BuiltAgent", clock: Clock, effects: list[str]) -> None:
        super().__init__(context, parts.pattern.methods["react"], clock)
        self._effects, self._peers = effects, parts.peers

    async def ask(self, messages: Any = None, **options: Any) -> Reply:
        self._effects.append(_asks(messages))
        return await super().ask(messages, **options)

    async def call_tool(self, tool_id: str, params: Mapping[str, Any] | None = None) -> Any:
        self._effects.append(_calls(tool_id, dict(params or {})))
        return await super().call_tool(tool_id, params)

    async def once(self, name: str, function: Callable[[], Any]) -> Any:
        self._effects.append(f'asks for once("{name}")')
        return await super().once(name, unrecorded)

    async def run_agent(
        self, agent: Any, input_text: str, *, output_type: Any = None, with_sources: bool = False
    ) -> Any:
        parts = self._peers.get(agent) if isinstance(agent, str) else parts_of(agent)
        if parts:  # the journal knows it by its id and its pattern's name
            pattern = SimpleNamespace(name=parts.pattern.name, react=unrecorded)
            own = parts.config.output_schema
            agent = Agent(id=parts.config.id, llm=unrecorded, pattern=pattern, memory=[], output_type=own)
        self._effects.append(f'asks for the agent "{agent.name if parts else agent}"')
        return await super().run_agent(agent, input_text, output_type=output_type, with_sources=with_sources)

    async def sleep(self, duration: Any, *, interruptible: bool = False) -> None:
        self._effects.append(f"asks for {LABELS['sleep']}")
        await super().sleep(duration, interruptible=interruptible)

    async def wait_for(self, name: str, timeout: Any = None, *, interruptible: bool = False) -> Any:
        self._effects.append(f"asks for {LABELS['event'].format(name)}")
        return await super().wait_for(name, timeout, interruptible=interruptible)

    async def undo(self) -> StandingCalls:
        self._effects.append(f"asks for {LABELS['undo']}")
        return await super().undo()

    def _acts(self, action: Action) -> None:
        calls = action if isinstance(action, list) else [action]
        self._effects += [_calls(call.tool, call.params) for call in calls if isinstance(call, ToolCall)]


def _effects(entries: list[Entry]) -> list[str]:
    """Those of the pattern itself, in the order of their first records."""
    effects: dict[str, str] = {}
    for entry in entries:
        if isinstance(entry, Void):
            effects.pop(entry.key, None)
        elif not isinstance(entry, Part) or isinstance(entry, Inject | Handoff) or entry.key.count("/") != 1:
            continue
        elif isinstance(entry, Pending | Start | Result):
            params = entry.given if isinstance(entry, Pending) else entry.call.params
            effects.setdefault(entry.key, _calls(entry.call.tool, params))
        elif entry.subject[0] == "model":
            effects[entry.key] = _asks(entry.prompt[0].text if isinstance(entry, Ask) and entry.prompt else None)
        else:
            effects.setdefault(entry.key, f"asks for {entry.label}")
    return list(effects.values())


def _difference(
    entries: list[Entry],
    today: list[str],
    end: End | None,
    result: RunResult[Any] | None,
    error: BaseException | None,
) -> str | None:
    """The engine decides whether the run kept to its path. The lists only say where it left it."""
    is_complete, output = end and end.status == "completed", end and end.output
    if not is_complete and (result or isinstance(error, Unrecorded)):
        return None
    answered = f"answers {output!r}" if is_complete else "stops"
    # A new call of an unknown tool is answered by the engine itself, so it stops nothing.
    added = result.records[len(entries) :] if result else []
    if result and result.status == "completed" and all(record.kind != Result.kind for record in added):
        if through_json(result.output) == output:
            return None
        return _contrast("at its end", answered, f"answers {through_json(result.output)!r}")
    missed, same = _effects(entries), 0
    while same < len(today) and today[same] in missed:
        missed.remove(today[same])
        same += 1
    now = today[same] if same < len(today) else "answers"
    if error and not isinstance(error, ReplayError | Unrecorded):
        now = f"raises {describe(error.__cause__ or error)}"
    elif same == len(today) > 0 and not (isinstance(error, ReplayError) and error.gave_answer):
        # Only the engine's hash of an ask's messages, tools and type is recorded, so the two read alike.
        return _contrast(f"at effect {same}", today[-1], f"{today[-1]}, with other arguments")
    return _contrast(f"at effect {same + 1}", missed[0] if missed else answered, now)


def _contrast(where: str, then: str, now: str) -> str:
    common = next((n for n, (a, b) in enumerate(zip(then, now, strict=False)) if a != b), 0)
    then, now = (text if common < 150 else f"{text[:60]} ... {text[common - 40 :]}" for text in (then, now))
    return f"{where}:\n  recorded: {then:.300}\n  today:    {now:.300}"
