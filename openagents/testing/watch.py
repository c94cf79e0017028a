"""The context of a pattern under check. It sees the faults that the engine would quietly make good."""

from collections import Counter
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import anyio

from openagents import ConfigError, Context, Final, Message, ProviderError, Reply, ToolCall, ToolError
from openagents.actions import parse_action
from openagents.records import encode_sorted, through_json
from openagents.testing import laws
from openagents.testing.relay import Observed, called
from openagents.testing.search import brief
from openagents.testing.take import current, effect_key, spelled
from openagents.testing.world import latency

MAX_REFUSALS = 1000


class Watched(Observed):
    def __init__(self, context: Context) -> None:
        take = current.get()
        super().__init__(context, take.react, take.clock)
        take.run.actions, take.run.messages = [], context.messages
        take.run.tool_results, take.run.state = context.tool_results, context.state
        self._take, self._occurred, self._refusals = take, Counter[str](), 0

    @contextmanager
    def _effect(self, *identity: Any) -> Iterator[None]:
        take, name = self._take, f"{effect_key.get()}/{encode_sorted(identity)}"
        self._occurred[name] += 1
        token = effect_key.set(f"{name}.{self._occurred[name]}")
        try:
            yield
        except (ProviderError, ToolError, GeneratorExit):
            take.shape.append("failure")
            raise
        except BaseException as error:
            self._stopped_by(error)
            self._refusals += 1
            if self._refusals > MAX_REFUSALS:
                if take.interruption:
                    self._went_on("tries again for ever")
                take.clock.give_up(f"It catches {type(error).__name__} and tries again for ever.")
            raise
        finally:
            with suppress(ValueError):  # an abandoned task is finalized in another context
                effect_key.reset(token)

    def _stopped_by(self, error: BaseException) -> None:
        take = self._take
        if not isinstance(error, anyio.get_cancelled_exc_class()):
            if isinstance(error, GeneratorExit):
                take.interruption = "GeneratorExit"
            elif not isinstance(error, Exception | BaseExceptionGroup):
                take.interruption = "the pause for approval"
        elif take.cancelled:
            take.interruption = "the cancellation"
        else:
            take.cancelled_itself = True
            take.shape.append("cancelled")

    def _went_on(self, how: str) -> None:
        if self._take.interruption:
            advice = "Catch Exception, not BaseException, or raise it again."
            self._take.object_to(laws.CANCELS, f"It caught {self._take.interruption} and {how}. {advice}")

    async def ask(self, messages: Any = None, **options: Any) -> Reply:
        take, is_own = self._take, not isinstance(messages, str | None)
        try:
            sent = [*map(Message.parse, messages if is_own else self.messages)]
        except ConfigError as error:
            take.object_to(laws.REQUESTS, str(error))
            raise
        # A side question may be about calls that have yet to run, and a timeout may have cut them short.
        is_main = options.get("keep", messages is None and options.get("output_type") is None)
        whole = (is_own or is_main) and not (take.cancelled_itself or take.interruption)
        if fault := laws.request_fault(sent, in_order=is_own, whole=whole):
            take.tell("pattern", f"asks with the messages [{', '.join(message.role for message in sent[-8:])}]")
            take.object_to(laws.REQUESTS, fault)
        take.shape.append((type(messages), options.get("output_type") is None, options.get("tools") is None))
        tools = [getattr(tool, "name", tool) for tool in options.get("tools") or ()]
        with self._effect("ask", sent if is_own else messages, tools, options.get("output_type") is None):
            return await super().ask(sent if is_own else messages, **options)

    async def call_tool(self, tool_id: str, params: Mapping[str, Any] | None = None) -> Any:
        self._take.shape.append("call")
        with self._effect("tool"):
            return await super().call_tool(tool_id, params)

    async def once(self, name: str, function: Callable[[], Any | Awaitable[Any]]) -> Any:
        async def as_before() -> Any:
            await take.effect(latency(take.effects), f'once("{name}")')
            value = through_json(await called(take.clock, function))
            return through_json(take.world.values.setdefault(effect_key.get(), value))

        take = self._take
        take.shape.append("once")
        with self._effect("once", name):
            return await super().once(name, as_before)

    async def run_agent(self, agent: Any, input_text: str) -> Any:
        name = getattr(agent, "name", agent)
        return await self.once(f"{name}: {input_text}", lambda: f"Answer of {name}{self._take.world.mark}")

    def _acts(self, given: Any) -> None:
        take = self._take
        try:
            action = parse_action(given)
        except ValueError:  # the engine says why
            take.tell("pattern", f"gives {brief(given)}")
            return
        take.run.actions.append(action)
        calls = [action] if isinstance(action, ToolCall) else action if isinstance(action, list) else []
        take.shape.append((type(action), min(len(calls), 2)))
        if isinstance(action, Final):
            take.tell("pattern", f"answers {brief(action.content)}")
        else:
            take.tell("pattern", f"yields {', '.join(map(spelled, calls))}" if calls else "continues")
        for call in calls:
            if fault := take.world.fault_in(call):
                take.object_to(laws.ACTIONS, fault)
