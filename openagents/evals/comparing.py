"""Whether today's agent would send a stored conversation's requests again, wherever its prompts are kept."""

import math
from collections.abc import Iterator
from itertools import groupby
from typing import Any, NoReturn

import anyio

from openagents import (
    Agent,
    Context,
    Final,
    OpenAgentsError,
    OutputError,
    Record,
    Refused,
    ReplayError,
    Request,
    Runtime,
    ToolCall,
    registry,
)
from openagents.evals.fingerprint import digest
from openagents.journal.reader import RunLog, parent_keys
from openagents.journal.records import Ask, Begin, Start, Stop, SubAgent

MAX_SECONDS = 60
SETTLING_S = 0.05  # for the other requests of a pattern that asks several at once
MODEL_FAILURES = ("ProviderError", "OutputError")


async def _note(context: Context) -> Final:
    return Final("")


class Ledger:
    """A hook that notes each request before it is sent, as an empty session that is named for its digest."""

    def __init__(self, store: Any) -> None:
        self._runtime = Agent(pattern=_note, memory=[], session=store).runtime
        self._writing = set[str]()

    async def before_model(self, request: Request, context: Context) -> None:
        name = self._name(request, context)
        if name in self._writing:
            return
        self._writing.add(name)
        try:
            await self._runtime.run("", session_id=name, run_id="noted")
        finally:
            self._writing.remove(name)

    async def has(self, request: Request, context: Context) -> bool:
        return bool(await self._runtime.records(self._name(request, context)))

    @staticmethod
    def _name(request: Request, context: Context) -> str:
        tools = [[tool.name, tool.description, tool.parameters] for tool in request.tools]
        options = {name: x for name, x in request.options.items() if name not in ("headers", "query")}  # keys
        return f"request-{digest(context.session_id, request.messages, tools, request.output_schema, options)}"


class Attempt:
    """A copy of a run that is resumed just before an ask. `around` has the ids of the calls that hold the ask."""

    def __init__(self, log: RunLog, around: set[str]) -> None:
        self.around = around
        self.started = {start.call.id for start in log.of(Start)}
        self.has_forks = any(effect.forked for effect in log.effects.values())
        self.is_same: bool | None = None
        self.scope = anyio.CancelScope()

    async def hold(self) -> NoReturn:
        """Wait for the cancellation. What outlasts it is a pattern that cleans up under a shield."""
        await anyio.sleep(0 if self.scope.cancel_called else math.inf)
        raise Refused("This run is only being compared with a stored one.")


class Comparer:
    """Resumes copies of stored runs on a clone of today's agent. As its hook, it stops them before they act."""

    def __init__(self, runtime: Runtime, ledger: Ledger, side_effects: bool) -> None:
        self._ledger = ledger
        self._attempts: dict[str | None, Attempt] = {}
        self._store = registry.get("session_store", "in_memory").target()
        self.runtime = runtime.clone(self._store, side_effects=side_effects, hooks=[self])
        for subscription in self.runtime.events.subscriptions:
            subscription.unsubscribe()

    async def is_current(self, session_id: str, records: list[Record]) -> bool:
        for _, group in groupby(records, lambda record: record.turn):
            run = [*group]
            if run[0].kind != Begin.kind:
                continue
            log = RunLog(run)
            for position, around in _asks(log):
                before = [record for record in records if record.position < position]
                if not await self._asks_the_same(session_id, before, Attempt(log, around)):
                    return False
        return True

    async def _asks_the_same(self, session_id: str, records: list[Record], attempt: Attempt) -> bool:
        self._store.acquire(session_id, "comparer")
        self._store.append(session_id, "comparer", records, False)
        self._store.release(session_id, "comparer")
        self._attempts[session_id] = attempt
        attempt.scope.deadline = anyio.current_time() + MAX_SECONDS
        try:
            with attempt.scope:
                await self.runtime.run_detailed(session_id=session_id)
        except ReplayError:
            return False
        except OpenAgentsError as error:
            if attempt.is_same is None:  # an answer that was not of its type fails again, with nothing asked
                return isinstance(error, OutputError)
        finally:
            del self._attempts[session_id]
            self._store.acquire(session_id, "comparer")
            self._store.delete(session_id, "comparer")
            self._store.release(session_id, "comparer")
        return attempt.is_same is True

    async def before_model(self, request: Request, context: Context) -> None:
        attempt = self._attempts[context.session_id]
        if not attempt.scope.cancel_called:
            with anyio.CancelScope(shield=True):
                is_known = await self._ledger.has(request, context)
            attempt.is_same = is_known and attempt.is_same is not False
            if attempt.has_forks:
                await anyio.sleep(SETTLING_S)
            attempt.scope.cancel()
        await attempt.hold()

    async def before_tool(self, call: ToolCall, context: Context) -> None:
        attempt = self._attempts[context.session_id]
        if call.id in attempt.around:
            return
        if call.id not in attempt.started and not attempt.has_forks:
            attempt.is_same = False
            attempt.scope.cancel()
        await attempt.hold()


def _asks(log: RunLog) -> Iterator[tuple[int, set[str]]]:
    """The position of each ask that can be reached again, and the idempotent calls that are entered on the way."""
    for ask in log.of(Ask):
        holders = [log.effects.get(key) for key in parent_keys(ask.key)]
        starts = [start for each in holders if each and (start := each.get(Start)) and start.idempotent]
        agents = [each for each in holders if each and each.get(SubAgent)]
        if len(starts) + len(agents) == len(holders):
            yield ask.position, {start.call.id for start in starts}
    last = log.entries[-1]
    if isinstance(last, Stop) and last.error_type in MODEL_FAILURES:
        yield last.position, set()
