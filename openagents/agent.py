"""One agent, built in Python."""

import os
from collections.abc import Callable, Mapping, Sequence
from importlib import import_module
from pathlib import Path
from typing import Any, Self

from openagents.config.loader import Loader
from openagents.config.models import AgentConfig, RuntimeConfig
from openagents.context import Context
from openagents.protocols import Job, only_delegates
from openagents.runtime import Runtime


class Agent:
    """One agent, built in Python. In another agent's `tools`, it is a sub-agent.

    `run`, `run_sync`, `run_detailed`, `stream`, `resume`, `start`, `attach`, `abandon`, `aclose` and `events` are those
    of its `runtime`, which also has the methods for stored sessions.
    """

    idempotent = True  # as a tool: its effects are journaled, so entering it again repeats nothing
    timeout_ms = None  # its own limits bound it
    _is_built = False

    def __init__(
        self,
        *,
        llm: Any = None,
        instructions: str | Callable[[Context], Any] = "",
        tools: Sequence[Any] = (),
        pattern: Any = None,
        memory: Any = None,
        hooks: Sequence[Any] = (),
        id: str | None = None,
        name: str | None = None,
        description: str | None = None,
        output_schema: Mapping[str, Any] | None = None,
        runtime: Mapping[str, Any] | None = None,
        session: Any = None,
        subscribers: Sequence[Any] = (),
        handoffs: Sequence["str | Agent"] = (),
        prepare: Callable[[Job], Any] | str | None = None,
        **other_fields: Any,
    ) -> None:
        """Takes the keys of a one-agent config, with objects allowed in place of names. `${VAR}` is not filled in."""
        fields = {
            "llm": llm,
            "instructions": instructions,
            "tools": tools,
            "pattern": pattern,
            "memory": memory,
            "hooks": hooks,
            "id": id or name,
            "name": name,
            "description": description,
            "runtime": runtime,
            "output_schema": output_schema,
            "session": session,
            "subscribers": subscribers,
            "handoffs": handoffs,
            "prepare": prepare,
            **other_fields,
        }
        config = Loader("", Path.cwd(), dict(os.environ)).load({k: v for k, v in fields.items() if v is not None})
        owned = Runtime(config)
        self.name = owned._agent(None).config.id
        self.description = description or f"Hand a task to the agent {name or self.name}, and get its answer."
        self._adopt(owned)

    def __setattr__(self, name: str, value: Any) -> None:
        """The agent is built already, so an assignment would be ignored. A subclass may add attributes of its own."""
        is_field = name in AgentConfig.model_fields or name in RuntimeConfig.model_fields
        is_stray = type(self) is Agent and not hasattr(self, name)
        if self._is_built and (is_field or is_stray):
            raise AttributeError(
                f'An Agent does not change once it is built, so "{name}" cannot be set. Build another Agent. To vary '
                "its runs, give instructions as a function of the context, or pass llm= or limits= to run."
            )
        super().__setattr__(name, value)

    def _adopt(self, owned: Runtime) -> None:
        vars(self).pop("_is_built", None)
        self.runtime = owned
        self._built = owned._agent(None)
        self.events = owned.events
        self.run = owned.run
        self.run_sync = owned.run_sync
        self.run_detailed = owned.run_detailed
        self.stream = owned.stream
        self.resume = owned.resume
        self.abandon = owned.abandon
        self.aclose = owned.aclose
        self.start = owned.start
        self.attach = owned.attach
        self._is_built = True

    @only_delegates
    async def invoke(self, task: str, context: Context) -> Any:
        """Run as a sub-agent.

        Args:
            task: What to do, with all the background that it needs.
        """
        return await context.run_agent(self, task)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    def __repr__(self) -> str:
        built = self._built
        return f"Agent(id={self.name!r}, pattern={built.pattern.name!r}, tools={[*built.tools]})"

    def _repr_html_(self) -> str:
        return str(import_module("openagents.display").agent_html(self._built.config, [*self._built.tools.values()]))
