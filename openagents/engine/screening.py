"""`on_input`, which sees a user's words before anything stores them."""

from collections.abc import Sequence
from dataclasses import replace

from openagents.concurrency.bus import EventBus
from openagents.config.build import BuiltAgent
from openagents.context import History
from openagents.engine.nested import ENGINE
from openagents.engine.replay import Replay, Scope, State
from openagents.engine.run import Run, Setup
from openagents.journal.reader import RunLog
from openagents.journal.records import Ask, Begin, Spent
from openagents.journal.writer import Journal
from openagents.messages import Message
from openagents.protocols import Job


class Screen:
    """A run for those hooks alone. What they ask quotes the words, so nobody sees its events or stores its journal."""

    def __init__(
        self, agent: BuiltAgent, setup: Setup, job: Job, begin: Begin, run_id: str, history: History, state: State
    ) -> None:
        self._journal = Journal(agent.hosts[0].store, None)
        self._journal.begin_turn(run_id)
        self._journal.add(begin := replace(begin, sessionless=False))
        replay = Replay(self._journal, State(state.value), None)
        unheard = replace(job, listener=None)
        self._run = Run(agent, replace(setup, tools={}), unheard, begin, replay, EventBus(1), ENGINE)
        self._run.context.session_id, self._run.context.history = job.session_id, history
        self._scope = Scope(replay, "/on_input", "tool", "", can_pause=False)

    async def text(self, text: str) -> str:
        """What the hooks let through. Raises `Refused`."""
        context = self._run.context_for(self._scope, input_text=text, idempotency_key=None)
        context.messages = [Message("user", text)]
        return str(await self._run.hook("on_input", text, context))

    async def messages(self, messages: Sequence[Message]) -> list[Message]:
        return [replace(x, text=await self.text(x.text)) if x.role == "user" else x for x in messages]

    def spent(self) -> list[Spent]:
        """What the hooks' own asks cost, without their words."""
        spent = []
        for entry in RunLog(self._journal.records).entries:
            if isinstance(entry, Spent):
                spent.append(entry)
            elif isinstance(entry, Ask):
                spent.append(
                    Spent(
                        ask_key=entry.key,
                        provider=entry.provider,
                        model=entry.model,
                        vendor=entry.vendor,
                        usage=entry.own_usage or entry.reply.usage,
                        finish_reason=entry.reply.finish_reason,
                        ms=entry.ms,
                    )
                )
        return spent
