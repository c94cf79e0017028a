"""A tool's `reconcile` and `undo`: functions that take what they name of a call that has been made."""

import inspect
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from inspect import Parameter
from types import MethodType, UnionType
from typing import Any, Union, get_args, get_origin

from openagents import registry
from openagents.concurrency.threads import call
from openagents.config.predicates import takes_any_key
from openagents.errors import ConfigError, suggest
from openagents.host import Host
from openagents.journal.values import canonical
from openagents.protocols import Tool
from openagents.signatures import adapter, injected, resolve


@dataclass(frozen=True)
class FollowUp:
    """One such function, checked against its tool.

    Attributes:
        entry: Has the function, and the options that `@tool` gave it.
        sources: By parameter, what it is given: "argument", "params", "context", "host", "result" or "saved".
        defaults: Those of the tool's schema, which its server fills in.
        reconcile: That of an undo, for when the undo's own outcome is unknown.
        no_results: Values that the tool cannot return. From its reconcile, they more likely mean "not found".
        stored: The call's `result` and what it `saved`, as JSON.
    """

    entry: registry.RegistryEntry
    sources: Mapping[Parameter, str]
    defaults: Mapping[str, Any]
    host: Host
    timeout_ms: int | None
    reconcile: "FollowUp | None" = None
    no_results: tuple[object, ...] = ()
    stored: Mapping[str, Any] = field(default_factory=dict)

    async def __call__(self, arguments: dict[str, Any], context: Any) -> Any:
        params = {**self.defaults, **arguments}
        supplies = {"params": params, "context": context, "host": self.host}
        positional: list[Any] = []
        keywords: dict[str, Any] = {}
        for parameter, source in self.sources.items():
            if source == "argument":
                value = params.get(parameter.name, None if parameter.default is Parameter.empty else parameter.default)
            elif source in ("result", "saved"):
                value = self._typed(parameter, self.stored.get(source))
            else:
                value = supplies[source]
            if parameter.kind is Parameter.POSITIONAL_ONLY:
                positional.append(value)
            else:
                keywords[parameter.name] = value
        return await call(partial(self.entry.target, *positional, **keywords))

    def _typed(self, parameter: Parameter, value: Any) -> Any:
        annotation, _ = resolve(parameter, self.entry.target, self.entry.namespace)
        return adapter(annotation, self.entry.namespace).validate_json(canonical(value), by_name=True)

    def for_call(self, **stored: Any) -> "FollowUp":
        return replace(self, stored=stored, reconcile=self.reconcile and self.reconcile.for_call(**stored))

    def in_pretence(self) -> "FollowUp":
        """An undo of the same name that does nothing."""
        entry = replace(self.entry, target=lambda: None, options={"idempotent": True})
        return replace(self, entry=entry, sources={}, reconcile=None)

    def as_tool(self) -> Tool:
        """An undo, as the tool whose call it is."""
        options = self.entry.options
        return Tool(
            self.entry.name,
            self.entry.description,
            {},
            self,
            idempotent=bool(options.get("idempotent")),
            retries=options.get("retries"),
            timeout_ms=self.timeout_ms,
            reconcile=self.reconcile,
        )


def takes(function: object, source: str) -> bool:
    """Whether a tool's follow-up, if it has one, or that follow-up's own `reconcile`, is given this."""
    if not isinstance(function, FollowUp):
        return False
    return source in function.sources.values() or takes(function.reconcile, source)


def with_follow_ups(tool: Tool, names: Collection[str], invoke: Any, host: Host) -> Tool:
    """`names` are the tool's arguments that its schema shows under another name, and `invoke` its function."""
    if tool.reconcile is None and tool.undo is None:
        return tool
    if tool.read_only and tool.undo:
        raise ConfigError(f'"{tool.name}" is read_only, so its undo would never run. Remove one of the two.')
    owner = getattr(invoke, "__self__", None)
    properties = tool.parameters.get("properties", {})
    arguments = {*names} or {*properties}
    defaults = {}
    if not names:
        defaults = {name: x["default"] for name, x in properties.items() if isinstance(x, dict) and "default" in x}

    def checked(function: Any, option: str, *, has_result: bool) -> FollowUp | None:
        if function is None or isinstance(function, FollowUp):  # a toolset may pass on a tool that was built already
            return function
        if not callable(function):
            raise ConfigError(f'{option} of "{tool.name}" must be a function, or in JSON "module:function".')
        entry = registry.entry_for("tool", _bound(function, owner))
        sources = {}
        for parameter in _parameters(entry.target):
            source = _source(parameter, entry, arguments, has_result)
            is_variadic = parameter.kind in (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
            is_lacking = source == "argument" and parameter.name not in arguments and not _is_open(tool, names)
            if is_variadic or is_lacking:
                raise _not_an_argument(option, tool, parameter, arguments, has_result)
            if source in ("result", "saved") and source in arguments:
                raise ConfigError(
                    f'{option} of "{tool.name}" takes "{source}", which is also an argument of the tool. '
                    "Rename that argument."
                )
            sources[parameter] = source
        own = entry.options.get("reconcile") if option == "undo" else None
        timeout_ms = entry.options.get("timeout_ms", tool.timeout_ms)
        if own_reconcile := checked(own, "its undo's reconcile", has_result=True):
            own_reconcile = replace(own_reconcile, no_results=(False,))
        return FollowUp(entry, sources, defaults, host, timeout_ms, own_reconcile)

    reconcile = checked(tool.reconcile, "reconcile", has_result=False)
    if reconcile and reconcile is not tool.reconcile:
        reconcile = replace(reconcile, no_results=_no_results(invoke))
    return replace(tool, reconcile=reconcile, undo=checked(tool.undo, "undo", has_result=True))


def _no_results(invoke: Any) -> tuple[object, ...]:
    """By its return type. With none, `None` may be its result, and `False` is taken for "no"."""
    written = inspect.signature(invoke).return_annotation if invoke else Parameter.empty
    annotation, _ = resolve(Parameter("result", Parameter.KEYWORD_ONLY, annotation=written), invoke, {})
    if annotation is Any:
        return (False,)
    members = get_args(annotation) if get_origin(annotation) in (Union, UnionType) else (annotation,)
    return tuple(value for value in (None, False) if type(value) not in members and object not in members)


def _bound(function: Any, owner: object) -> Any:
    """In a class's body, `@tool(undo=refund)` names a method that has no object yet."""
    is_method = any(member is function for base in type(owner).__mro__ for member in vars(base).values())
    return MethodType(function, owner) if is_method and inspect.isfunction(function) else function


def _parameters(function: Any) -> list[Parameter]:
    fixed = function.keywords if isinstance(function, partial) else {}
    return [each for each in inspect.signature(function).parameters.values() if each.name not in fixed]


def _is_open(tool: Tool, names: Collection[str]) -> bool:
    return bool(tool.parameters.get("additionalProperties")) if names or tool.validate else takes_any_key(tool)


def _source(parameter: Parameter, entry: registry.RegistryEntry, arguments: Collection[str], has_result: bool) -> str:
    annotation, _ = resolve(parameter, entry.target, entry.namespace)
    if kind := injected(annotation):
        return "host" if issubclass(kind, Host) else "context"
    if parameter.name == "saved" or (parameter.name == "result" and has_result):
        return parameter.name
    if parameter.name in ("context", "params") and parameter.name not in arguments:
        return parameter.name
    return "argument"


def _not_an_argument(
    option: str, tool: Tool, parameter: Parameter, arguments: Collection[str], has_result: bool
) -> ConfigError:
    allowed = {*arguments, "context", "params", "saved"}
    if has_result:
        allowed.add("result")
    name = parameter.replace(annotation=Parameter.empty, default=Parameter.empty)
    return ConfigError(
        f'{option} of "{tool.name}" takes "{name}", which is no argument of that tool. '
        f"{suggest(parameter.name, allowed)} To give it a value of your own, use functools.partial."
    )
