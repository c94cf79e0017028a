"""Builds a checked config's plugins, once for the life of a runtime."""

import inspect
import warnings
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from openagents import registry
from openagents.concurrency.threads import call
from openagents.config import tools
from openagents.config.models import AgentConfig, LLMConfig, Recipe, ToolConfig
from openagents.config.prices import IS_INSTALLED, Listing
from openagents.errors import ConfigError, describe
from openagents.host import Host
from openagents.protocols import Tool

SOLE_ARGUMENT = {
    "react": "context",
    "inject": "context",
    "writeback": "context",
    "complete": "request",
    "handle": "event",
}
HOOK_ARGUMENTS = {
    "before_model": ("request", "context"),
    "after_model": ("reply", "context"),
    "before_tool": ("call", "context"),
    "after_tool": ("result", "call", "context"),
    "on_output": ("output", "context"),
}


class Plugin(NamedTuple):
    name: str
    instance: Any
    methods: dict[str, Callable[..., Any]]


class Model:
    """`origin` is "model@server", with no server for a provider that names none."""

    def __init__(self, provider: Plugin, config: LLMConfig) -> None:
        self.provider, self.complete, self.config = provider.name, provider.methods["complete"], config
        self.origin = str(getattr(provider.instance, "origin", "") or f"{provider.name}:{config.model}@")
        self.vendor = str(getattr(provider.instance, "vendor_name", ""))
        self.listing: Listing | None = None
        self.needs_listing = bool(IS_INSTALLED and config.model and not (config.prices and config.context_window))


@dataclass(slots=True)
class BuiltAgent:
    config: AgentConfig
    models: list[Model]
    pattern: Plugin
    memories: list[tuple[Plugin, str]]
    tools: dict[str, Tool]
    toolsets: list[Callable[[], Awaitable[list[Tool]]]]
    hooks: dict[str, list[tuple[str, Callable[..., Any], list[str]]]]
    peers: dict[str, "BuiltAgent"]
    hosts: list[Host]  # its own, and those of the `Agent` objects that it delegates to


class Builder:
    """Gathers `problems` instead of stopping at the first, and the `instances` to close."""

    def __init__(self, host: Host) -> None:
        self.host = host
        self.problems: list[str] = []
        self.instances: dict[int, Any] = {}
        self.agents: dict[str, BuiltAgent] = {}

    def report(self, recipe: Recipe, *problems: str) -> None:
        self.problems += [f"{recipe.where}: {problem}".removeprefix(": ") for problem in problems]

    def plugin(self, recipe: Recipe) -> Plugin:
        entry, instance = recipe.entry, recipe.entry.target
        try:
            if entry.constructor:
                instance = entry.constructor.bind(entry.target, recipe.arguments, self.host)()
            entry.check(instance)
            _check_arguments(entry, instance)
        except Exception as error:
            known = error.problems if isinstance(error, ConfigError) else None
            self.report(recipe, *known or [f'{entry.kind} "{entry.name}" could not be built: {describe(error)}'])
            return Plugin(entry.name, None, {})
        self.instances[id(instance)] = instance
        return Plugin(entry.name, instance, entry.methods(instance))

    def agent(self, config: AgentConfig) -> None:
        models = self._models(config.llm) if config.llm else [self._stand_in(config.id)]
        memories = [(self.plugin(memory._recipe), str(memory.on_error)) for memory in config.memory]
        agent = BuiltAgent(
            config, models, self.plugin(config.pattern._recipe), memories, {}, [], {}, self.agents, [self.host]
        )
        for tool in config.tools:
            if tool.enabled:
                self._tool(agent, tool)
        for reference in config.hooks:
            hook = self.plugin(reference._recipe)
            for point, method in hook.methods.items():
                names, offered = [*inspect.signature(method).parameters], HOOK_ARGUMENTS[point]
                for name in set(names).difference(offered):
                    self.report(reference._recipe, f'{point} has no argument "{name}". Use: {", ".join(offered)}.')
                agent.hooks.setdefault(point, []).append((hook.name, method, names))
        self.agents[config.id] = agent

    def _models(self, llm: LLMConfig) -> list[Model]:
        provider = self.plugin(llm._recipe)
        first = [Model(provider, llm)] if provider.methods else []
        return first + [model for fallback in llm.fallbacks for model in self._models(fallback)]

    def _stand_in(self, agent_id: str) -> Model:
        mock = self.plugin(Recipe(registry.get("provider", "mock"), {}, "")).methods["complete"]
        notice = [f'Agent "{agent_id}" has no "llm", so the mock provider answers. Set one, as in "openai:MODEL".']

        async def complete(request: Any) -> Any:
            if notice:
                warnings.warn(notice.pop(), stacklevel=1)
            return await call(mock, request)

        model = Model(Plugin("mock", None, {"complete": complete}), LLMConfig(model="mock-react-v1"))
        model.needs_listing = False
        return model

    def _tool(self, agent: BuiltAgent, config: ToolConfig) -> None:
        entry, plugin = config._recipe.entry, self.plugin(config._recipe)
        if child := getattr(plugin.instance, "_built", None):
            agent.hosts += child.hosts
        try:
            if "tools" in plugin.methods:
                agent.toolsets.append(tools.lister(entry, plugin.instance, config, self.host))
            elif "invoke" in plugin.methods:
                tool = tools.single(entry, plugin.instance, config, self.host)
                agent.tools[tool.name] = tool
        except ConfigError as error:
            self.report(config._recipe, *error.problems)


def _check_arguments(entry: registry.Entry, instance: Any) -> None:
    for name, method in entry.methods(instance).items():
        if argument := SOLE_ARGUMENT.get(name):
            try:
                inspect.signature(method).bind(None)
            except ValueError:  # written in C, with no signature to check
                pass
            except TypeError as error:
                raise ConfigError(
                    f'{name} of "{entry.name}" must take one argument, the {argument}: {error}.'
                ) from None
