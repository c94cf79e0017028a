"""One inspection of a callable gives its JSON Schema, the model that validates it, and what to inject."""

import inspect
import re
import sys
import typing
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import is_dataclass
from functools import cached_property, partial
from types import ModuleType, SimpleNamespace, UnionType
from typing import Annotated, Any, Literal

import docstring_parser
import typing_extensions
from pydantic import BaseModel, ConfigDict, Field, PydanticUserError, TypeAdapter, ValidationError, create_model
from pydantic.json_schema import GenerateJsonSchema

from openagents.errors import ConfigError, describe, suggest
from openagents.unions import Unions

Location = tuple[str | int, ...]
ALIASES = (typing_extensions.TypeAliasType, getattr(typing, "TypeAliasType", typing_extensions.TypeAliasType))
PARAMETER_NOTES = re.compile(
    r"""^(Args|Arguments|Parameters|Params|Attributes):[ ]*$ (\n+[ \t].* | \n[a-z_]\w*:[ ].*)*  # Google
      | ^(Parameters|Attributes)\n-+$ (\n+[ \t].* | \n+[\w*, ]+[ ]:.* | \n+\w+$(?!\n-))*         # NumPy
      | ^[:@](param|parameter|arg|argument|key|keyword|type)[ ].* (\n[ \t].*)* \n?             # Sphinx
    """,
    re.MULTILINE | re.VERBOSE,
)


class Injected:
    """A parameter with a subclass of this as its type is supplied by the runtime, and hidden."""


class Untitled(GenerateJsonSchema):
    """Leaves out the titles that only repeat a field's name, and cost tokens."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def _documented(docstring: str) -> list[docstring_parser.DocstringParam]:
    """Every style is tried only where a line begins as in reST, Epydoc or NumPy's, since that takes long."""
    if not re.search(r"^[ \t]*[-:@]", docstring, re.MULTILINE):
        with suppress(docstring_parser.ParseError):
            return docstring_parser.parse(docstring, docstring_parser.DocstringStyle.GOOGLE).params
    return docstring_parser.parse(docstring).params


class Signature:
    """The parameters of a tool, which come as JSON, or of a constructor, which may also be objects."""

    def __init__(self, target: Callable[..., Any], namespace: Mapping[str, Any], *, unbound: bool = False):
        function = unwrap(target.__init__ if inspect.isclass(target) else target)
        self.label = getattr(function, "__qualname__", repr(function))
        self.is_constructor = inspect.isclass(target)
        self.injected: dict[str, type] = {}
        self.positional: list[str] = []
        self.fields: dict[str, tuple[Any, Any]] = {}
        self.is_open = False
        # What a partial has fixed is the developer's choice, and not the model's to see or change.
        self.fixed = target.keywords if isinstance(target, partial) else {}
        self._namespace = dict(namespace)
        # The parser dedents again, which would flatten a docstring that is only a section.
        docs = ["\n" + (inspect.getdoc(x) or "") for x in (unwrap(target), function)]
        self._notes = {p.arg_name: p.description for d in set(docs) for p in _documented(d)}
        try:
            parameters = list(inspect.signature(target).parameters.values())[unbound:]
        except ValueError as error:
            raise ConfigError(f"{self.label} has no signature. Wrap it in a function.") from error
        for parameter in parameters:
            if parameter.name not in self.fixed:
                self._add(parameter, function)

    def _add(self, parameter: inspect.Parameter, function: Any) -> None:
        name = parameter.name
        if parameter.kind is parameter.VAR_KEYWORD:
            self.is_open = True
            return
        if parameter.kind is parameter.VAR_POSITIONAL:
            if self.is_constructor:
                return
            raise self._unusable(name, "a model passes arguments by name. Take a list instead.")
        if name == "self":
            raise self._unusable(name, "it is an unbound method. Pass the method of an instance.")
        if parameter.kind is parameter.POSITIONAL_ONLY:
            self.positional.append(name)
        annotation, error = resolve(parameter, function, self._namespace)
        is_untyped = not error and annotation in (Any, Any | None, object)
        if wanted := injected(annotation):
            self.injected[name] = wanted
        elif name == "context" and is_untyped and not self.is_constructor:
            self.injected[name] = Injected
        elif error and not self.is_constructor:
            raise self._unusable(name, f"{describe(error)}. Define or import its type at run time.") from error
        else:
            default = ... if parameter.default is parameter.empty else parameter.default
            self.fields[name] = (Any if error else annotation, default)

    def _unusable(self, name: str, why: str) -> ConfigError:
        if name == "context":
            why += " For the run's context, type it as openagents.Context."
        return ConfigError(f'parameter "{name}" of {self.label} cannot work: {why}')

    def _build(self, names: list[str]) -> type[BaseModel]:
        fields: dict[str, Any] = {}
        for index, name in enumerate(names):
            annotation, default = self.fields[name]
            accept_typed_dicts(annotation, self._namespace)
            # Fields go by aliases, so that a parameter may be called "json", "schema" or "_id".
            texts = [self._notes.get(name), *getattr(annotation, "__metadata__", ())]
            note = next((Field(description=text) for text in texts if text and isinstance(text, str)), None)
            fields[f"p{index}"] = (Annotated[annotation, note, Field(alias=name)], default)
        config = ConfigDict(extra="allow" if self.is_open else "forbid", arbitrary_types_allowed=self.is_constructor)
        model = create_model("Parameters", __config__=config, **fields)
        model.model_rebuild(_types_namespace=self._namespace)
        if not self.is_constructor:
            model.model_json_schema()
        return model

    @cached_property
    def model(self) -> type[BaseModel]:
        try:
            return self._build(list(self.fields))
        except (PydanticUserError, NameError, TypeError):
            for name in self.fields:
                try:
                    self._build([name])
                except (PydanticUserError, NameError, TypeError) as error:
                    why = f"{self.fields[name][0]!r} has no JSON form. Use plain data, and pass objects in deps."
                    if isinstance(error, NameError):
                        why = f"the type {error.name} is not defined."
                    raise self._unusable(name, why) from error
            raise

    @cached_property
    def unions(self) -> Unions:
        return Unions(TypeAdapter(self.model), self._declared, partial(adapter, names=self._namespace))

    @property
    def schema(self) -> dict[str, Any]:
        return self._declared if self.is_constructor else self.unions.schema

    @cached_property
    def _declared(self) -> dict[str, Any]:
        class Lenient(Untitled):
            ignored_warning_kinds = {"non-serializable-default", "skipped-choice"}  # noqa: RUF012

            def handle_invalid_for_json_schema(self, schema: Any, error_info: str) -> dict[str, Any]:
                return {}  # an option that only Python can give

        schema = self.model.model_json_schema(schema_generator=Lenient)
        del schema["title"]
        return schema


def resolve(parameter: inspect.Parameter, function: Any, namespace: Mapping[str, Any]) -> tuple[Any, Exception | None]:
    """A parameter's type, with `Any` for each part that cannot be found, and the error if there is such a part.

    Our own names and those of `typing` are found even if they were imported for type checkers only.
    """
    holder = SimpleNamespace(
        __annotations__={"x": Any if parameter.annotation is parameter.empty else parameter.annotation}
    )
    scope = getattr(unwrap(function), "__globals__", {})
    names = dict(namespace)
    error = None
    while True:
        try:
            return typing.get_type_hints(holder, scope, names, include_extras=True)["x"], error
        except Exception as fault:
            if not isinstance(fault, NameError) or not fault.name or fault.name in names:
                return _injected_alone(parameter, function, namespace) or Any, error or fault
            known = {**vars(typing), "openagents": sys.modules["openagents"]}
            known |= {kind.__name__: kind for kind in Injected.__subclasses__()}
            names[fault.name] = known.get(fault.name, Any)
            if fault.name not in known:
                error = fault


def _injected_alone(parameter: inspect.Parameter, function: Any, namespace: Mapping[str, Any]) -> type | None:
    """The `Context` of "Context[shop.Deps]", which needs nothing of `shop` at run time."""
    if not (isinstance(parameter.annotation, str) and "[" in parameter.annotation):
        return None
    bare = parameter.replace(annotation=parameter.annotation.partition("[")[0])
    return injected(resolve(bare, function, namespace)[0])


def classes(annotation: Any) -> list[type]:
    """What a value of this type may be an instance of, apart from None."""
    origin = typing.get_origin(annotation)
    parts = typing.get_args(annotation)
    if origin in (typing.Union, UnionType):
        return [kind for part in parts for kind in classes(part)]
    if origin is Annotated:
        return classes(parts[0])
    if origin is Literal:
        return [type(part) for part in parts]
    kind = origin or annotation
    if isinstance(kind, ALIASES):
        with suppress(NameError):
            return classes(kind.__value__)
    return [kind] if isinstance(kind, type) and kind is not type(None) else []


def injected(annotation: Any) -> type | None:
    return next((kind for kind in classes(annotation) if issubclass(kind, Injected)), None)


def is_dict(annotation: Any) -> bool:
    """Whether it is a mapping that says nothing of its keys."""
    return any(issubclass(kind, Mapping) and not typing_extensions.is_typeddict(kind) for kind in classes(annotation))


def unwrap(target: Any) -> Any:
    while isinstance(target, partial):
        target = target.func
    return inspect.unwrap(target)


def local_names(target: Any) -> dict[str, Any]:
    """What postponed annotations may mean in the functions, still running, that enclose this definition."""
    path = getattr(unwrap(target), "__qualname__", type(target).__qualname__)
    names: dict[str, Any] = {}
    frame = inspect.currentframe()
    while frame and "<locals>" in path:
        if path.startswith(f"{frame.f_code.co_qualname}.<locals>."):
            # Only what can be part of a type is kept alive.
            kinds = (type, ModuleType, UnionType, int, float, str, *ALIASES)
            found = {k: v for k, v in frame.f_locals.items() if isinstance(v, kinds) or typing.get_origin(v)}
            names = found | names
        frame = frame.f_back
    return names


def summary(target: Any) -> str:
    """A docstring without what it says of parameters, which the schema carries."""
    prose = PARAMETER_NOTES.sub("", inspect.cleandoc(unwrap(target).__doc__ or ""))
    return re.sub(r"\n{3,}", "\n\n", prose).strip()


def faults(error: ValidationError, keys: Callable[[Location], Any]) -> Iterator[tuple[Location, str]]:
    """Each fault's place and wording. Values are not quoted, since one could be a key."""
    for fault in error.errors(include_url=False):
        place = fault["loc"]
        if fault["type"] == "extra_forbidden":
            valid = keys(place[:-1])
            yield place, f'unknown key "{place[-1]}". {suggest(place[-1], valid) if valid else "Remove it."}'
        elif fault["type"] == "missing":
            yield place, "this is required."
        else:
            yield place, fault["msg"].removeprefix("Value error, ").rstrip(".") + "."


def path_text(place: Location) -> str:
    return "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in place).removeprefix(".")


def explain(error: ValidationError, keys: Any = ()) -> str:
    """The faults in one line that a model can act on."""
    found = list(faults(error, lambda place: () if place else keys))[:20]
    return " ".join(f"{path_text(place)}: {text}".removeprefix(": ") for place, text in found)


def accept_typed_dicts(annotation: Any, namespace: dict[str, Any], seen: tuple[Any, ...] = ()) -> None:
    """Before Python 3.12 pydantic refuses `typing.TypedDict`, so point each at a backported twin."""
    if sys.version_info >= (3, 12) or any(annotation is x for x in seen):
        return
    hints: dict[str, Any] = {}
    if typing_extensions.is_typeddict(annotation) or (isinstance(annotation, type) and is_dataclass(annotation)):
        with suppress(NameError):  # pydantic reports it, with the name
            hints = typing.get_type_hints(annotation, None, {**namespace, annotation.__name__: annotation}, True)
    if typing.is_typeddict(annotation) and hints:
        twin = typing_extensions.TypedDict(annotation.__name__, hints, total=annotation.__total__)  # type: ignore[misc]
        for name in hints.keys() - {n for n, h in hints.items() if "Required[" in repr(h)}:
            wrapper: Any = typing.Required if name in annotation.__required_keys__ else typing.NotRequired
            twin.__annotations__[name] = wrapper[hints[name]]
        twin.__doc__ = annotation.__doc__
        annotation.__get_pydantic_core_schema__ = lambda _, handler: handler.generate_schema(twin)
    for inner in (*typing.get_args(annotation), *hints.values()):
        accept_typed_dicts(inner, namespace, (*seen, annotation))


def adapter(annotation: Any, names: Mapping[str, Any] | None = None) -> TypeAdapter[Any]:
    namespace = {**(names or {}), **local_names(annotation)}
    accept_typed_dicts(annotation, namespace)
    typed = TypeAdapter(annotation)
    typed.rebuild(_types_namespace=namespace)
    return typed
