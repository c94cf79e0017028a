"""Reconciles calls that were left in doubt, when a run is opened or closed, or before they are undone."""

import logging
from typing import Any

from openagents.config.follow_ups import takes
from openagents.engine.asking_reconcile import reconcile
from openagents.engine.earlier_calls import CallOrigin, ToolFinder, lacks_deps, work_for
from openagents.engine.results import as_result
from openagents.engine.run import AgentRun
from openagents.engine.screening import ScratchRun
from openagents.engine.unfinished import acts_of_doubts
from openagents.errors import OpenAgentsError
from openagents.journal.acts import Act
from openagents.journal.records import FORMAT, Amendment, Settlement
from openagents.journal.values import digest

log = logging.getLogger("openagents")


class Reconciler:
    """Settles calls of unknown outcome whose tools can tell what happened. It asks once about each."""

    def __init__(self, run: AgentRun, finder: ToolFinder) -> None:
        self.run = run
        self.finder = finder
        self._asked: set[str] = set()

    async def settle_doubts(self) -> None:
        """All of the session's."""
        replay = self.run.replay
        doubts = [doubt for doubt in replay.doubts.by_id.values() if self.finder.may_reconcile(doubt)]
        if not doubts or replay.is_copy:
            return
        acts = await acts_of_doubts(replay.journal, doubts)
        for doubt in doubts:
            if act := acts.by_id.get(doubt.call.id):  # a fork has no record of a call that came after its last turn
                try:
                    await self.settle(act)
                except OpenAgentsError as error:
                    if replay.halted:
                        raise
                    log.warning('The call of "%s" stays in doubt: %s', doubt.call.tool, error)

    async def settle(self, act: Act) -> None:
        run = self.run
        origin = None if act.call.id in self._asked else await self.finder.find(act)
        if not (origin and origin.tool.reconcile):
            return
        setup, job = await work_for(run, act, origin)
        if lacks_deps(act, origin.tool.reconcile, job):
            return
        self._asked.add(act.call.id)
        scratch = ScratchRun.beside(run, origin.agent, setup, job)
        record, value = await reconcile(origin.tool, act.call, scratch.context(**_context_fields(act)))

        records: list[Amendment] = [record]
        if record.outcome != "unknown":
            settlement = await _settlement(act, origin, scratch, value, took_effect=record.outcome == "succeeded")
            act.settle(settlement)
            run.replay.doubts.settle(settlement)
            records.append(settlement)
        for each in records:
            run.journal.add(each)
        await run.replay.flush()


async def _settlement(
    act: Act, origin: CallOrigin, scratch: ScratchRun, value: Any, *, took_effect: bool
) -> Settlement:
    found: dict[str, Any] = {"error": value}
    if took_effect:
        try:
            found = {"result": None if act.undoes else as_result(act.call, value).result}
        except Exception as error:
            found = {"result": f"It took effect, but its result is not JSON: {type(error).__name__}."}
    answer = await scratch.answer(act.call, found)
    settlement = Settlement(format=FORMAT, call=act.call, answer=answer, by="reconcile", is_screened=True)
    settlement.asked = act.asked
    if took_effect and answer != found and takes(origin.tool.undo, "result"):
        settlement.unscreened = found
    return settlement


def _context_fields(act: Act) -> dict[str, Any]:
    """What the context of a call's `reconcile` says of it."""
    made = act.undoes or act
    return {
        "run_id": made.made_in.run_id,
        "idempotency_key": digest(act.seed, 32),
        "original_key": digest(made.seed, 32),
    }
