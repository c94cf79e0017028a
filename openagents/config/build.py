"""Builds a checked config's plugins, once for the life of a runtime."""

import inspect
import warnings
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from difflib import get_close_matches
from functools import cached_property
from typing import Any, NamedTuple

from openagents import registry
from openagents.concurrency.threads import call
from openagents.config import tools
from openagents.config.arguments import bound
from openagents.config.models import AgentConfig, LLMConfig, Recipe, ToolConfig
from openagents.config.prices import Listing, listing, needs_prices
from openagents.config.toolsets import Offer
from openagents.config.transfers import transfer_tool
from openagents.errors import ConfigError, describe, suggest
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
    "on_input": ("text", "context"),
    "around_model": ("request", "send", "context"),
    "before_model": ("request", "context"),
    "after_model": ("reply", "context"),
    "before_tool": ("call", "context"),
    "after_tool": ("result", "call", "context"),
    "on_tool_error": ("error", "exception", "call", "context"),
    "on_pending": ("call", "context"),
    "on_output": ("output", "context"),
}
DEFAULT_HOOKS = ("fallback", "window", "retry")  # every agent has these `around_model` hooks, in this order


class Plugin(NamedTuple):
    name: str
    instance: Any
    methods: dict[str, Callable[..., Any]]


class HookMethod(NamedTuple):
    """`wanted` names its parameters, and the conversation keeps its memo under `memo_name`."""

    name: str
    method: Callable[..., Any]
    wanted: list[str]
    recipe: Recipe
    runs_first: bool
    runs_last: bool
    is_innermost: bool
    is_builtin: bool
    memo_name: str
    withholds: bool

    def is_same(self, other: "HookMethod") -> bool:
        """Two agents may each build the same hook."""
        own = self.recipe
        theirs = other.recipe
        return own.entry.target == theirs.entry.target and own.arguments == theirs.arguments


Hooks = dict[str, list[HookMethod]]


def may_edit_messages(hooks: Hooks) -> bool:
    """Whether one of the user's is given the run's messages."""
    own = (hook for methods in hooks.values() for hook in methods if not hook.is_builtin)
    return any("context" in hook.wanted or "request" in hook.wanted for hook in own)


def put_in_order(methods: list[HookMethod]) -> None:
    methods.sort(key=lambda method: (not method.runs_first, method.runs_last))


class Model:
    """`origin` is "model@server", with no server for a provider that names none."""

    def __init__(self, provider: Plugin, config: LLMConfig, *, is_builtin: bool = False) -> None:
        self.provider = provider.name
        self.complete = provider.methods["complete"]
        self.config = config
        self.instance = provider.instance
        self.is_builtin = is_builtin
        self.origin = str(getattr(provider.instance, "origin", "") or f"{provider.name}:{config.model}@")
        self.vendor = str(getattr(provider.instance, "vendor_name", ""))
        self.listed_under = self.vendor or provider.name  # the vendor that `price_model` is asked about

    @cached_property
    def listing(self) -> Listing | None:
        is_needed = self.config.model and not (self.config.prices and self.config.context_window)
        return listing((self.config.model,), self.listed_under, self.origin) if is_needed else None

    @property
    def price_problem(self) -> str | None:
        """Why `max_cost` could not bound it."""
        if self.config.prices or self.listing or self.config.is_named_by_replies:
            return None
        return needs_prices(self.config.model or "", self.listed_under)

    @cached_property
    def window(self) -> int | None:
        """In tokens, as it is configured or listed."""
        return self.config.context_window or (self.listing.context_window if self.listing else None)


@dataclass(slots=True)
class BuiltAgent:
    config: AgentConfig
    models: list[Model]
    pattern: Plugin
    memories: list[tuple[Plugin, str]]
    tools: dict[str, Tool]
    toolsets: list[Offer]
    hooks: Hooks
    peers: dict[str, "BuiltAgent"]
    hosts: list[Host]  # its own, and those of the `Agent` objects that it delegates to
    handoffs: dict[str, "BuiltAgent"] = field(default_factory=dict)  # by the name of the tool that transfers
    sub_agents: list["BuiltAgent"] = field(default_factory=list)  # the `Agent` objects among its tools
    delegating: set[str] = field(default_factory=set)  # the names of the tools that do nothing but run a sub-agent
    default_hooks: dict[str, HookMethod] = field(default_factory=dict)  # by name, in order; not in `hooks`
    replaces_default_hook: bool = False
    may_edit_messages: bool = False  # whether its pattern, a memory or a hook in a builtin's place is the user's
    only_relays: bool = False  # whether its pattern is marked so
    has_effects: bool = True  # false in a clone without side effects


def handed_to(agents: Iterable[BuiltAgent]) -> list[BuiltAgent]:
    """These agents, and every one that their handoffs lead to."""
    found = dict[int, BuiltAgent]()
    unseen = [*agents]
    for agent in unseen:
        if id(agent) not in found:
            found[id(agent)] = agent
            unseen += agent.handoffs.values()
    return [*found.values()]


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
        entry = recipe.entry
        instance = recipe.entry.target
        try:
            if entry.constructor:
                instance = bound(entry.constructor, entry.target, recipe.arguments, self.host)()
            entry.check(instance)
            _check_arguments(entry, instance)
        except Exception as error:
            if isinstance(error, ConfigError):
                self.report(recipe, *error.problems)
            else:
                self.report(recipe, f'{entry.kind} "{entry.name}" could not be built: {describe(error)}')
            return Plugin(entry.name, None, {})
        self.instances[id(instance)] = instance
        return Plugin(entry.name, instance, entry.methods(instance))

    def agent(self, config: AgentConfig) -> None:
        if config.llm is None:
            models = [self._stand_in(config.id)]
        elif config.llm.inherits:
            models = []
        else:
            models = self.models(config.llm)
            if config.runtime.max_cost is not None:
                self._check_prices(models)
        memories = [(self.plugin(memory._recipe), str(memory.on_error)) for memory in config.memory]
        agent = BuiltAgent(
            config, models, self.plugin(config.pattern._recipe), memories, {}, [], {}, self.agents, [self.host]
        )
        for tool in config.tools:
            if tool.enabled:
                self._tool(agent, tool)
        hooks = [self._hook(agent, reference._recipe) for reference in config.hooks]
        hooks += self._unlisted_hooks(agent)
        agent.default_hooks = {name: agent.default_hooks[name] for name in DEFAULT_HOOKS if name in agent.default_hooks}
        agent.replaces_default_hook = not all(hook.is_builtin for hook in agent.default_hooks.values())
        are_builtin = [each._recipe.entry.is_builtin for each in (config.pattern, *config.memory)]
        agent.may_edit_messages = agent.replaces_default_hook or not all(are_builtin)
        agent.only_relays = getattr(agent.pattern.methods.get("react"), "only_relays", False)
        self._tools_of(agent, [*(memory for memory, _ in memories), agent.pattern, *hooks])
        for methods in agent.hooks.values():
            put_in_order(methods)
        self.agents[config.id] = agent

    def _unlisted_hooks(self, agent: BuiltAgent) -> list[Plugin]:
        """The default hooks that the agent does not list. A user's of that name counts if it has `around_model`."""
        hooks = []
        for name in DEFAULT_HOOKS:
            if name not in agent.default_hooks:
                entry = registry.get("hook", name)
                if "hook.around_model" not in entry.capabilities:
                    entry = registry.builtin("hook", name)
                arguments: dict[str, Any] = {"config": {}} if entry.takes_whole_config else {}
                hooks.append(self._hook(agent, Recipe(entry, arguments, "")))
        return hooks

    def _hook(self, agent: BuiltAgent, recipe: Recipe) -> Plugin:
        hook = self.plugin(recipe)
        for name in _never_called(hook.instance):
            self.report(
                recipe,
                f'hook "{hook.name}" has the method {name}, which would never be called. '
                f'{suggest(name, HOOK_ARGUMENTS)} If it is a helper, start its name with "_".',
            )
        runs_first = getattr(hook.instance, "runs_first", False) is True
        runs_last = getattr(hook.instance, "runs_last", False) is True
        is_innermost = getattr(hook.instance, "innermost", False) is True
        withholds = getattr(hook.instance, "withholds", True) is not False
        is_builtin = recipe.entry.is_builtin
        replaces_builtin = hook.name in DEFAULT_HOOKS and not is_builtin
        memo_name = f"{hook.name} (replaced)" if replaces_builtin else hook.name  # neither could read the other's
        for point, method in hook.methods.items():
            names = [*inspect.signature(method).parameters]
            offered = HOOK_ARGUMENTS[point]
            for name in set(names).difference(offered):
                self.report(recipe, f'{point} has no argument "{name}". Use: {", ".join(offered)}.')
            if point == "around_model" and not inspect.iscoroutinefunction(method):
                self.report(recipe, f'around_model of "{hook.name}" must be an async def, so that it can await send.')
            built = HookMethod(
                hook.name, method, names, recipe, runs_first, runs_last, is_innermost, is_builtin, memo_name, withholds
            )
            if point == "around_model" and hook.name in DEFAULT_HOOKS:
                agent.default_hooks[hook.name] = built
            else:
                agent.hooks.setdefault(point, []).append(built)
        return hook

    def _tools_of(self, agent: BuiltAgent, plugins: list[Plugin]) -> None:
        """One that is also listed under `tools` is offered from there, with the options that it is given there."""
        offered = {id(tool.entry.target if tool.enabled else tool.impl) for tool in agent.config.tools}
        disabled = {tool.type for tool in agent.config.tools if not tool.enabled}
        for name, instance, _ in plugins:
            has_tools = inspect.isroutine(getattr(instance, "tools", None))
            if has_tools and name not in disabled and offered.isdisjoint([id(instance), id(type(instance))]):
                offered.add(id(instance))
                try:
                    agent.toolsets.append(tools.lister_of_plugin(name, instance, self.host))
                except ConfigError as error:
                    self.problems += error.problems

    def link_handoffs(self) -> None:
        """Once all the agents are built, since they may hand back and forth."""
        for agent in self.agents.values():
            for given in agent.config.handoffs:
                target = self.agents[given] if isinstance(given, str) else given._built
                if not isinstance(given, str):
                    self.instances[id(given)] = given
                    agent.hosts += target.hosts
                tool = transfer_tool(target.config)
                if tool.name in agent.tools:
                    self.problems.append(
                        f'handoffs of "{agent.config.id}": it already has a tool "{tool.name}". Remove one of the two.'
                    )
                agent.tools[tool.name] = tool
                agent.handoffs[tool.name] = target
        ids = Counter(agent.config.id for agent in handed_to(self.agents.values()))
        for name in (name for name, count in ids.items() if count > 1):  # a session knows its holder by id alone
            self.problems.append(f'handoffs: two of the agents have the id "{name}". Give each its own.')

    def models(self, llm: LLMConfig) -> list[Model]:
        provider = self.plugin(llm._recipe)
        first = [Model(provider, llm, is_builtin=llm.entry.is_builtin)] if provider.methods else []
        return first + [model for fallback in llm.fallbacks for model in self.models(fallback)]

    def _check_prices(self, models: list[Model]) -> None:
        """Only a provider that has been built knows its vendor."""
        for model in models:
            if problem := model.price_problem:
                self.report(model.config._recipe, problem)

    def _stand_in(self, agent_id: str) -> Model:
        mock = self.plugin(Recipe(registry.get("provider", "mock"), {}, "")).methods["complete"]
        notice = [f'Agent "{agent_id}" has no "llm", so the mock provider answers. Set one, as in "openai:MODEL".']

        async def complete(request: Any) -> Any:
            if notice:
                warnings.warn(notice.pop(), stacklevel=1)
            return await call(mock, request)

        model = Model(Plugin("mock", None, {"complete": complete}), LLMConfig(model="mock-react-v1"))
        model.listing = None
        return model

    def _tool(self, agent: BuiltAgent, config: ToolConfig) -> None:
        entry = config._recipe.entry
        plugin = self.plugin(config._recipe)
        if isinstance(child := getattr(plugin.instance, "_built", None), BuiltAgent):
            agent.hosts += child.hosts
            agent.sub_agents.append(child)
        if entry.is_builtin and config.id != entry.name and hasattr(plugin.instance, "_known_as"):
            plugin.instance._known_as(config.id)  # for its messages
        try:
            if "tools" in plugin.methods:
                agent.toolsets.append(tools.lister(entry, plugin.instance, config, self.host))
            elif "invoke" in plugin.methods:
                tool = tools.single(entry, plugin.instance, config, self.host)
                agent.tools[tool.name] = tool
                if getattr(plugin.methods["invoke"], "only_delegates", False):
                    agent.delegating.add(tool.name)
        except ConfigError as error:
            self.report(config._recipe, *error.problems)


def _never_called(hook: object) -> list[str]:
    """The methods that are named like a hook's and are none. A guard with a slip in its name would guard nothing."""
    suspects = []
    for name in dir(hook):
        if name in HOOK_ARGUMENTS or name.startswith("_"):
            continue
        has_prefix = name.startswith(("before_", "after_", "around_", "on_"))
        is_alike = has_prefix or get_close_matches(name, HOOK_ARGUMENTS, 1, 0.8)
        if is_alike and inspect.isroutine(inspect.getattr_static(type(hook), name, None)):
            suspects.append(name)
    return suspects


def _check_arguments(entry: registry.RegistryEntry, instance: Any) -> None:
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
