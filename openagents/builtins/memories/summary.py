"""A memory that keeps the latest turns and a summary of the rest."""

from collections.abc import Iterator

from pydantic import PositiveInt

from openagents import Context, Message, Turn, memory
from openagents.builtins.hooks.window.fitting import ENOUGH_TOKENS
from openagents.builtins.memories.buffer import latest_within
from openagents.builtins.memories.cached_summary import MIN_CACHED_TOKENS, TRANSCRIPT, CachedSummary
from openagents.builtins.memories.loaded import name_dropped_loads
from openagents.builtins.shortening import cut_in_the_middle, without_attachments
from openagents.builtins.summarizing import summarize, with_summary
from openagents.journal import as_text
from openagents.toolkit import estimate_tokens

INSTRUCTIONS = "You keep the summary of a conversation."
MAX_RESULT_CHARS = 2000
"""Characters of a tool's result that `summary` reads in a transcript. The model is told what is cut from the middle."""


@memory(name="summary")
class SummaryMemory:
    """Show the model the latest turns, and a summary of those that no longer fit the budget.

    Args:
        max_tokens: The most tokens, by estimate, that the turns shown word for word may take.
    """

    def __init__(self, max_tokens: PositiveInt = 4000) -> None:
        """Once the turns pass `max_tokens`, the agent's own model summarizes them, which counts in the run's usage.
        The latest stay word for word: half of `max_tokens`, up to 2,000 tokens, or a fifth if that is more.

        The request continues the conversation, so that the server's cache covers it. If the model calls a tool, it is
        asked without tools. If its reply is short, or does not begin as told, a small request checks that it is a
        summary. Failing that, or under 1,024 tokens, which no cache holds, the model is sent a transcript of the oldest
        turns, in parts. A way that has failed is not tried again until the session is ten times as long.

        The summary has 1,000 to 4,000 characters at most, by `max_tokens`. It is kept in `state["summary:AGENT_ID"]`.
        """
        self.max_tokens = max_tokens
        # What is kept misses the server's cache once more, since the summary before it has changed.
        self._kept_tokens = max(max_tokens // 5, min(max_tokens // 2, ENOUGH_TOKENS))
        self._summary_chars = min(max(max_tokens, 1000), 4000)
        self._piece_chars = 2 * max(max_tokens, 1000)

    async def inject(self, context: Context) -> None:
        if not context.history:  # as in a sub-agent, whose state is its caller's
            return
        await self._choose_turns(context)
        await name_dropped_loads(context)

    async def _choose_turns(self, context: Context) -> None:
        key = f"summary:{context.agent_id}"
        saved = context.state.get(key, {"text": "", "turns": 0})
        summary = saved["text"]
        covered = saved["turns"]
        turns = await context.history.read(covered)
        kept = latest_within(turns, self.max_tokens)
        context.memory_view.update(summary=summary, history=kept)
        if len(kept) == len(turns):
            return
        if not await context.patched("one summariser"):
            # An earlier release was cut off here, and its requests cannot be replayed. The next turn goes on.
            context.memory_view["history"] = turns
            return

        kept = latest_within(kept, self._kept_tokens) or kept[-1:]
        if self._may_be_cached(turns) and (of_all := await self._from_conversation(context, turns)):
            context.state[key] = {"text": of_all, "turns": len(context.history) - len(kept)}
            context.memory_view.update(summary=of_all, history=kept)
            return
        for count, transcript in self._batches(turns[: len(turns) - len(kept)]):
            for start in range(0, len(transcript), self._piece_chars):
                system = Message("system", with_summary(INSTRUCTIONS, summary))
                piece = Message("user", transcript[start : start + self._piece_chars])
                summary = await summarize(context.ask, [system, piece], self._summary_chars)
            covered += count
            context.state[key] = {"text": summary, "turns": covered}
        context.memory_view.update(summary=summary, history=kept)

    def _may_be_cached(self, turns: list[Turn]) -> bool:
        """Whether the last turn's requests had them all, were answered, and were long enough."""
        *earlier, last = turns
        if min(self.max_tokens, sum(estimate_tokens(turn.messages) for turn in turns)) < MIN_CACHED_TOKENS:
            return False
        return last.status == "completed" and len(latest_within(earlier, self.max_tokens)) == len(earlier)

    async def _from_conversation(self, context: Context, turns: list[Turn]) -> str | None:
        """A summary of them all, since some servers cache only at the ends of recent requests. None if it gets none."""
        attempt = CachedSummary(context, self._summary_chars)
        if attempt.way == TRANSCRIPT:
            return None
        view = context.memory_view
        within_budget = view["history"]
        view["history"] = turns
        try:
            await name_dropped_loads(context)
            return await attempt.get()
        finally:
            view["history"] = within_budget

    def _batches(self, turns: list[Turn]) -> Iterator[tuple[int, str]]:
        """Runs of turns that fit one request, as their count and their text. A longer turn stands alone."""
        count = 0
        transcript = ""
        for turn in turns:
            # A turn that never finished may hold an input that no model could take.
            max_chars = None if turn.status == "completed" else self._piece_chars // 2
            text = "".join(_line(message, max_chars) for message in turn.messages)
            if count and len(transcript) + len(text) > self._piece_chars:
                yield count, transcript
                count = 0
                transcript = ""
            count += 1
            transcript += text
        yield count, transcript


def _line(message: Message, max_chars: int | None) -> str:
    if message.attachments:
        message = without_attachments(message, "only text is summarized")
    if message.role == "tool":
        max_chars = MAX_RESULT_CHARS
    text = cut_in_the_middle(message.text, max_chars) if max_chars else message.text
    for call in message.tool_calls:
        text += f" [called {call.tool} with {cut_in_the_middle(as_text(call.params), MAX_RESULT_CHARS)}]"
    return f"{message.role}: {text}\n"
