"""The model acts by writing Python, in which the agent's tools are functions."""

from collections.abc import AsyncGenerator
from functools import partial
from typing import Any

from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt

from openagents import Context, Final, ToolCall, pattern
from openagents.builtins.patterns.code_act.functions import RUN_CODE, as_run_code, functions_in
from openagents.builtins.patterns.code_act.interpreter import Interpreter, ScriptLimits
from openagents.builtins.patterns.code_act.script import run_script
from openagents.toolkit import require_extra


@pattern(name="code_act")
class CodeAct:
    """Let the model call the tools from Python scripts, which run in a sandbox and survive pauses and crashes.

    Args:
        max_seconds: How long one script may compute. Waiting for tools does not count.
        max_memory_mb: How much memory the run's variables may take.
        max_calls: How often one script may call a tool, read the clock or sleep.
        max_sleep_seconds: How long one script may sleep in all.
        max_arguments_mb: How much one script may pass to tools in all. A value counts 32 bytes, and its characters.
        max_results_mb: How much one script may get from tools in all, counted in the same way.
    """

    def __init__(
        self,
        max_seconds: PositiveFloat = 10,
        max_memory_mb: PositiveInt = 256,
        max_calls: PositiveInt = 10_000,
        max_sleep_seconds: NonNegativeFloat = 60,
        max_arguments_mb: PositiveInt = 50,
        max_results_mb: PositiveInt = 256,
    ) -> None:
        """The model is offered one tool, `run_code`. Its result is what the script printed and its last expression.
        Variables last for the run, unless a script passes a limit. There is no `yield`, `del` or `enum`, and the clock
        is UTC.

        A function returns its tool's result as JSON, and raises `RuntimeError` if the call fails, is denied or is in
        doubt. `asyncio.gather` runs calls as one list. A name that Python cannot use is adjusted, as in `pay_now` and
        `sum_`. `before_tool` also sees `run_code`, and `after_tool` only the calls inside it.

        A tool with `keep_result`, such as `skills`, is offered beside `run_code`, as are `find_tools` and `use_tool`. A
        script can call all of them too, and a deferred tool also by its name.

        A resume runs every script again, with its calls served from the journal. If that times out, the resume raises
        `ReplayError`: try again with a higher `max_seconds`.
        """
        require_extra("pydantic_monty", "code")
        self.limits = ScriptLimits(
            max_seconds, max_memory_mb, max_calls, max_sleep_seconds, max_arguments_mb, max_results_mb
        )

    async def react(self, context: Context) -> AsyncGenerator[Final | ToolCall, Any]:
        async def list_functions() -> Any:
            return functions_in(context)

        interpreter = Interpreter(self.limits)
        try:
            while True:
                # Journaled, so that a script means the same after a resume, whatever tools there are by then.
                functions = await context.once("functions", list_functions)
                reply = await context.ask(tools=partial(as_run_code, context, functions, self.limits))
                if not reply.tool_calls:
                    break
                for call in reply.tool_calls:
                    script = partial(run_script, interpreter, functions, call.params.get("code"))
                    if call.tool == RUN_CODE:
                        call = context.answer_with(call, script, max_results_mb=self.limits.results_mb)
                    result = yield call
                    if result.outcome == "unknown":  # it was cut off, even if it ran to its end in this replay
                        interpreter.close()
        finally:
            interpreter.close()
        yield Final(reply.text)
