"""One agent's session in an experiment. Its ids are the same every time, so the journal serves what was done."""

from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any

from openagents import OpenAgentsError, RunResult, StoreError, ToolCall, Usage
from openagents.display import arguments
from openagents.evals.playback import NotRecorded, Playback
from openagents.evals.variants import Subject
from openagents.journal import Ask, End, RunLog, Start, Stop
from openagents.toolkit import Comparer, describe_error

ACCOUNT_STATUSES = (401, 402, 403)


class NoAnswer(Exception):
    """A run did not reach an answer. The message is its row's error."""


class Paused(NoAnswer):
    def __init__(self, calls: list[ToolCall]) -> None:
        listing = ", ".join(f"{call.tool}({arguments(call.params):.200})" for call in calls)
        reasons = dict.fromkeys(call.reason for call in calls if call.reason)
        super().__init__(" ".join([f"The run paused for a decision on {listing}.", *reasons]))
        self.calls = calls


class Conversation:
    """`logs` has every run, a failed one included, and `results` those that completed.

    `is_reused` holds while every run was found finished in the store.
    """

    def __init__(
        self, subject: Subject, session_id: str, metadata: Mapping[str, str], playback: Playback | None, is_stored: bool
    ) -> None:
        self.runtime, self.agent_id, self.session_id = subject.runtime, subject.agent_id, session_id
        self.metadata = {**(playback.recording.metadata if playback else {}), **metadata}
        self.playback = playback
        self._watching = partial(Comparer.watching, session_id) if is_stored else nullcontext
        self.logs: list[RunLog] = []
        self.results: list[RunResult[Any]] = []
        self.is_reused = True

    async def say(self, text: str, **options: Any) -> Any:
        """The agent's output. Raises `NoAnswer`."""
        run_id = f"turn-{len(self.results)}"
        records = await self.runtime.records(self.session_id, run_id)
        if records and records[-1].kind == Stop.kind:
            *_, stop = (log := RunLog(records)).of(Stop)
            if _stands(stop):
                self.logs.append(log)
                raise NoAnswer(f"{stop.error_type}: {stop.error}")
        self.is_reused &= bool(records) and records[-1].kind == End.kind
        options |= {"agent_id": self.agent_id, "session_id": self.session_id, "run_id": run_id}
        # A case's place in the list is among the metadata, and may have changed since its session was stored.
        metadata = None if records or self.results else self.metadata
        attachments = self.playback.recording.attachments.get(len(self.results), []) if self.playback else []
        try:
            with self._watching():
                result = await self.runtime.run_detailed(text, metadata=metadata, attachments=attachments, **options)
                while self.playback and (decisions := self.playback.decisions(RunLog(result.records))):
                    result = await self.runtime.run_detailed(decisions=decisions, **options)
        except StoreError:
            raise  # the experiment's own trouble, and no fault of the agent's
        except (OpenAgentsError, NotRecorded) as error:
            if records := await self.runtime.records(self.session_id, run_id):
                self.logs.append(RunLog(records))
            raise NoAnswer(describe_error(error)) from error
        self.logs.append(RunLog(result.records))
        if result.status == "paused":
            raise Paused(result.calls)
        self.results.append(result)
        return result.output

    def result(self) -> RunResult[Any]:
        """The last run's, with the messages, records and usage of them all."""
        return replace(
            self.results[-1],
            messages=[message for result in self.results for message in result.messages],
            records=[record for result in self.results for record in result.records],
            usage=self.usage(),
        )

    def usage(self) -> Usage:
        return sum((log.usage() for log in self.logs), Usage())

    def tool_names(self) -> set[str]:
        """Of those that a model was offered, or that ran."""
        offered = {tool.name for log in self.logs for ask in log.of(Ask) for tool in ask.tools}
        ran = {start.call.tool for log in self.logs for start in log.of(Start) if not log.is_in_undoing(start.key)}
        return offered | ran

    def seconds(self) -> float:
        """Without the time for which a run stood still."""
        steps = (pair for log in self.logs for pair in pairwise(log.entries))
        return round(sum(getattr(b, "ms", 0) / 1000 if b.resumed else max(b.at - a.at, 0) for a, b in steps), 4)


def _stands(stop: Stop) -> bool:
    """A failure is a result, and a second try would flatter the agent. An outage or a bad key says nothing of it."""
    fields = stop.failure.fields if stop.failure else {}
    return not (stop.cancelled or stop.shutdown or fields.get("retryable") or fields.get("status") in ACCOUNT_STATUSES)
