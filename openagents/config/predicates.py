"""Approval predicates. A "no" counts only if the predicate could see what it asked about."""

import inspect
import logging
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import partial
from inspect import Parameter
from typing import Any

from openagents.concurrency.threads import call
from openagents.config.arguments import is_untyped, misfits, spells_endless
from openagents.errors import ConfigError, suggest
from openagents.protocols import Tool
from openagents.signatures import Injected, injected, resolve

Predicate = Callable[..., Any]
log = logging.getLogger("openagents")


def check_predicate(predicate: Predicate, names: Collection[str] | None) -> None:
    """Refuse at load what could only ever pause. `names` are the tool's arguments, or None if they are not known."""
    if isinstance(predicate, Gate):
        return
    for parameter in _parameters(predicate):
        is_reserved = parameter.name in ("context", "params") or _has_context_type(parameter, predicate)
        if names is not None and parameter.name not in names and not is_reserved:
            raise _no_argument(parameter.name, names)


def takes_any_key(tool: Tool) -> bool:
    return bool(tool.parameters.get("additionalProperties", not tool.parameters.get("properties")))


@dataclass(eq=False)
class Gate:
    """Says that a call needs approval if any predicate says so, fails, or could not see.

    Attributes:
        names: The tool's arguments that its schema shows under another name.
        sibling_keys: The arguments of the other tools that a predicate serves.
    """

    tool: Tool
    predicates: list[Predicate]
    names: Collection[str]
    sibling_keys: Collection[str]

    async def __call__(self, context: Injected, /, **given: Any) -> bool:
        try:
            for predicate in self.predicates:
                if await self._ask(predicate, given, context):
                    return True
        except (Exception, SystemExit):
            log.exception("The approval predicate of %r failed, so it pauses", self.tool.name)
            return True
        return False

    async def _ask(self, predicate: Predicate, given: dict[str, Any], context: Injected) -> bool:
        if isinstance(predicate, Gate):  # a toolset has passed on a tool that was built already
            return await predicate(context, **given)

        params = Params(given, self.tool, self.names)
        positional: list[Any] = []
        keywords: dict[str, Any] = {}
        reads_arguments = False
        for parameter in _parameters(predicate):
            is_named_context = parameter.name == "context" and "context" not in params.declared
            value: Any = context
            if not (is_named_context or _has_context_type(parameter, predicate)):
                value = params.value_for(parameter)
                reads_arguments = True
            if parameter.kind is Parameter.POSITIONAL_ONLY:
                positional.append(value)
            else:
                keywords[parameter.name] = value

        if await call(partial(predicate, *positional, **keywords)):
            return True
        if reads_arguments:
            params.check_types()
        params.check_keys(self.sibling_keys)
        return False


class Params(dict[str, Any]):
    """A call's arguments, which note the keys that are looked up."""

    def __init__(self, given: dict[str, Any], tool: Tool, names: Collection[str]) -> None:
        super().__init__(given)
        self._given = given
        self._tool = tool
        self._is_open = takes_any_key(tool)
        self._looked_up: set[str] = set()

        properties = tool.parameters.get("properties", {})
        self._properties = {name: part if isinstance(part, dict) else {} for name, part in properties.items()}
        self.declared = {*properties, *names}
        if tool.validate and not self._is_open:
            self.declared.update(given)

        # A server fills in the defaults of its schema, so those are what the tool will use.
        defaults = {name: part["default"] for name, part in self._properties.items() if "default" in part}
        self._values = defaults | given

    def value_for(self, parameter: Parameter) -> Any:
        name = parameter.name
        if name not in self.declared:
            if name == "params":
                return self
            # A model may send an open tool any key. It must not supply a setting, or its own copy of the arguments.
            could_be_planted = parameter.default is not Parameter.empty or isinstance(self._given.get(name), Mapping)
            if could_be_planted or not self._is_open:
                raise _no_argument(name, self.declared)
        if name not in self._values:
            raise ValueError(f'the call has no "{name}", and the schema gives it no default')
        return self._values[name]

    def check_types(self) -> None:
        """Raise if the tool might convert a value, as from "true" or "NaN", after the predicate has judged it."""
        if not self._tool.validate and misfits(self._given, self._tool.parameters):
            raise ValueError("the arguments do not fit the tool's schema")
        for name, value in self._given.items():
            if is_untyped(self._properties.get(name)) and spells_endless(value):
                raise ValueError(f'"{name}" has no type, and may be read as a number that is not finite')

    def check_keys(self, sibling_keys: Collection[str]) -> None:
        """Raise if a key that was looked up is none of the tool's."""
        known = {*self.declared, *sibling_keys}
        if self._is_open:
            known.update(self._given)
        for key in self._looked_up - known:
            raise ValueError(f'it looked up "{key}", which is no argument. {suggest(str(key), known)}')

    def __getitem__(self, key: str) -> Any:
        self._looked_up.add(key)
        return self._values[key]

    def get(self, key: str, default: Any = None) -> Any:
        self._looked_up.add(key)
        return self._values.get(key, default)

    pop = get

    def __contains__(self, key: Any) -> bool:
        self._looked_up.add(key)
        return key in self._given


def _parameters(predicate: Predicate) -> list[Parameter]:
    """Those that a call has to fill."""
    fixed = predicate.keywords if isinstance(predicate, partial) else {}
    parameters = [each for each in inspect.signature(predicate).parameters.values() if each.name not in fixed]
    for parameter in parameters:
        if parameter.kind in (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD):
            raise ConfigError(f'its approval predicate takes "{parameter}". Name the arguments, or take "params".')
    return parameters


def _has_context_type(parameter: Parameter, predicate: Predicate) -> bool:
    annotation, _ = resolve(parameter, predicate, {})
    return bool(injected(annotation))


def _no_argument(name: str, names: Collection[str]) -> ConfigError:
    return ConfigError(
        f'its approval predicate takes "{name}", which is no argument. {suggest(name, names)} '
        'Name it "params" to take them all, or give it a value with functools.partial.'
    )
