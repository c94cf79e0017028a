"""Bounds what the calls inside an `answer_with` bring, as each one ends: a list of them may bring any amount."""

from dataclasses import dataclass
from typing import Any

from openagents.config.follow_ups import takes
from openagents.context import Context
from openagents.engine.run import AgentRun
from openagents.engine.scope import Scope
from openagents.engine.tools import Call
from openagents.journal.records import Effect, Result
from openagents.journal.values import as_text
from openagents.messages import ToolCall

SMALL_CHARS = 1000  # such a result is kept in any case, since it may be the only receipt of an act


@dataclass
class Allowance:
    max_mb: float
    used: int = 0


class CountedCall(Call):
    def __init__(self, allowance: Allowance, run: AgentRun, scope: Scope, effect: Effect, call: ToolCall) -> None:
        super().__init__(run, scope, effect, call)
        self._allowance = allowance
        if isinstance(effect.outcome, Result):
            allowance.used += _size_of(effect.outcome)

    async def _shown(self, value: Any, context: Context) -> Result:
        """It raises nothing, since a traceback would keep the value alive."""
        result = await super()._shown(value, context)
        allowance = self._allowance
        size = _size_of(result)
        is_needed_to_undo = self.tool is not None and takes(self.tool.undo, "result")
        if allowance.used <= allowance.max_mb * 2**20 or size <= SMALL_CHARS or is_needed_to_undo:
            allowance.used += size
            return result
        why = f"earlier ones went over {allowance.max_mb:g} MB in all (max_results_mb)"
        error = f"The tool ran, but its result was not kept, since {why}."
        return Result(call=self.call, result=None, error=error, outcome="withheld")


def _size_of(result: Result) -> int:
    whole = len(as_text(result.result)) + len(result.shown or "")
    return whole + sum(len(file.data) for file in result.attachments)
