"""Try, judge the answer, learn from it, and try again."""

import inspect
from collections.abc import AsyncIterator, Callable
from functools import partial
from typing import Any

from pydantic import BaseModel, NonNegativeInt, PositiveInt

from openagents import ConfigError, Context, Continue, Final, Host, OutputError, Reply, ToolCall, pattern
from openagents.builtins.patterns.rounds import GUIDANCE, Repeats, ask_aside, ask_for_answer, decline, tidy

EVALUATE = "Evaluate your last answer as a strict reviewer: does it meet the user's request fully and correctly?"
REFLECT = "Reflect on why, and write one short lesson that would prevent this mistake. Reply with the lesson alone."
RETRY = "Answer the user's request again, in full. The tool calls above already took effect: use their results."
MAX_LESSON_CHARS = 1000
"""Characters of a lesson of `reflexion`."""


class Verdict(BaseModel):
    """Whether the answer is good enough, and if not, what is wrong with it."""

    passed: bool
    feedback: str


@pattern(name="reflexion")
class Reflexion:
    """Answer, evaluate the answer, and if it falls short draw a lesson and try again.

    Args:
        evaluator: A function, or its import path, to judge in place of the model. It takes the answer, and
            `context` if it names it. It returns True, or else False or a string that says what is wrong.
        max_attempts: How many answers to try. If `evaluator` rejects them all, the run fails with `OutputError`.
            If the model does, the last is given.
        max_lessons: How many of the latest lessons the session keeps for this agent.
        max_tool_rounds: How many rounds of tool calls one attempt may take.
    """

    def __init__(
        self,
        host: Host,
        evaluator: str | Callable[..., Any] | None = None,
        max_attempts: PositiveInt = 3,
        max_lessons: NonNegativeInt = 10,
        max_tool_rounds: PositiveInt = 40,
    ) -> None:
        """The answer is streamed in one piece, and rejected ones stay out of the history. Lessons are kept in
        `state["reflexion:AGENT_ID"]`, for later turns too. A call of an earlier attempt is held back as in
        `plan_execute`.
        """
        self.max_attempts, self.max_lessons, self.max_tool_rounds = max_attempts, max_lessons, max_tool_rounds
        self.evaluator = host.import_object(evaluator) if isinstance(evaluator, str) else evaluator
        if self.evaluator is not None:
            try:
                signature = inspect.signature(self.evaluator)
                self._takes_context = "context" in signature.parameters
                signature.bind("answer", **({"context": None} if self._takes_context else {}))
            except TypeError as error:
                raise ConfigError(f"evaluator must be a function of (answer) or (answer, context): {error}.") from error

    async def react(self, context: Context) -> AsyncIterator[Final | Continue | list[ToolCall]]:
        repeats, guidance = Repeats(context), None
        for _ in range(self.max_attempts):
            context.memory_view["lessons"] = _lessons(context)
            reply = await context.ask(guidance, keep=True, stream=False)
            for _ in range(self.max_tool_rounds):
                if not reply.tool_calls:
                    break
                yield await repeats.without(reply.tool_calls)
                reply = await context.ask(stream=False)
            if reply.tool_calls:
                for call in reply.tool_calls:
                    decline(context, call, "Not run: this attempt has used all of its tool calls.")
                reply = await ask_for_answer(context, "Answer from what you have found so far.", stream=False)
            # The engine raises OutputError for a reply that was cut or refused.
            if not reply.complete or (fault := await self._fault(context, reply)) is None:
                break
            rejection = f"{GUIDANCE}Your last answer was rejected. {fault}\n"
            lesson = await self._reflect(context, rejection)
            guidance = f"{rejection}{lesson}\n{RETRY}"
            repeats.new_pass()
            yield Continue()
        else:
            if self.evaluator is not None:
                await context.once("keep the last lesson", lambda: None)  # a failed run keeps state only with an effect
                raise _all_rejected(self.max_attempts, fault or "", reply.text)
        tidy(context)
        yield Final(reply.text)

    async def _fault(self, context: Context, reply: Reply) -> str | None:
        """What is wrong with the answer; None if nothing is."""
        if self.evaluator is None:
            verdict = await ask_aside(context, EVALUATE, Verdict)
            return verdict.feedback if verdict and not verdict.passed else None
        answer = reply.text if reply.output is None else reply.output
        judge = partial(self.evaluator, answer, **({"context": context} if self._takes_context else {}))
        outcome = await context.once("evaluator", judge)
        if not isinstance(outcome, bool | str):
            raise ConfigError(f"The evaluator returned {outcome!r:.200}. Return True, False, or what is wrong as text.")
        return None if outcome is True else outcome or ""

    async def _reflect(self, context: Context, rejection: str) -> str:
        reply = await context.ask(rejection + REFLECT, tools=[])
        lesson = reply.text.strip()[:MAX_LESSON_CHARS] if reply.complete else ""
        if lesson and self.max_lessons:
            lessons = [*(old for old in _lessons(context) if old != lesson), lesson]
            context.state[_state_key(context)] = lessons[-self.max_lessons :]
        return lesson


def _all_rejected(attempts: int, fault: str, answer: str) -> OutputError:
    summary = f"The evaluator rejected all {attempts} attempts. Raise max_attempts, or send another request."
    error = OutputError(f"{summary} Of the last it said: {fault}" if fault else summary, text=answer)
    error.summary = summary  # its words may quote an answer that no hook has seen
    return error


def _state_key(context: Context) -> str:
    return f"reflexion:{context.agent_id}"


def _lessons(context: Context) -> list[str]:
    return list(context.state.get(_state_key(context), ()))
