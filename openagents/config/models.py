"""The shape of a config, once its short forms are spelled out."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, NamedTuple

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PrivateAttr,
    ValidatorFunctionWrapHandler,
    WrapValidator,
)

from openagents.config.variables import Expanded
from openagents.messages import Approver
from openagents.registry import RegistryEntry


def _number_from_variable(value: object) -> object:
    if not isinstance(value, Expanded):
        return value
    if not value.strip().isdecimal():
        raise ValueError("its ${...} variable must hold a whole number")
    return int(value)


Positive = Annotated[int, Field(gt=0, strict=True), BeforeValidator(_number_from_variable)]
Count = Annotated[int, Field(ge=0, strict=True), BeforeValidator(_number_from_variable)]
Price = Annotated[float, Field(ge=0)]
Name = Annotated[str, Field(min_length=1)]


def _or_function(value: object, handler: ValidatorFunctionWrapHandler) -> object:
    """A function of the context is given as itself, or as {"impl": "module:function"}, which the loader imports."""
    return value if callable(value) or (isinstance(value, dict) and value.keys() == {"impl"}) else handler(value)


def _or_path(value: object, handler: ValidatorFunctionWrapHandler) -> object:
    is_path = isinstance(value, str) and (":" in value or "." in value)
    return _or_function({"impl": value} if is_path else value, handler)


if TYPE_CHECKING:
    Text = Any
    Switch = Any
    Compaction = Any
else:
    Text = Annotated[str, WrapValidator(_or_function)]
    Switch = Annotated[bool, WrapValidator(_or_path)]
    Compaction = Annotated[Literal["clear", "summarize", "off"], WrapValidator(_or_path)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", defer_build=True)


class Recipe(NamedTuple):
    """A resolved reference: the entry, its checked arguments, and its place for error messages."""

    entry: RegistryEntry
    arguments: dict[str, Any]
    where: str

    def __repr__(self) -> str:
        return f"Recipe({self.entry.name!r})"  # the arguments may hold a key


class Resolvable(Section):
    _recipe: Recipe = PrivateAttr()

    @property
    def entry(self) -> RegistryEntry:
        return self._recipe.entry


class Reference(Resolvable):
    """A plugin: `type` is a registry name; `impl` is an import path or, in Python, the object."""

    type: Name | None = None
    impl: Any = None
    config: dict[str, Any] = Field(default={}, repr=False)


class ToolOptions(Section):
    description: str | None = None
    approval: Any = None
    approver: Approver | None = None
    idempotent: bool | None = None
    timeout_ms: Positive | None = None
    retries: Count | None = None
    read_only: bool | None = None
    sequential: bool | None = None
    enabled: Switch = True
    external: bool | None = None
    reconcile: Any = None
    undo: Any = None


class ToolConfig(ToolOptions, Reference):
    id: Name | None = None


class MemoryConfig(Reference):
    on_error: Literal["continue", "fail"] = "continue"


class Prices(Section):
    """For a million tokens. Cache reads and writes cost as much as input unless they are priced."""

    input: Price = 0
    output: Price = 0
    cached_input: Price | None = None
    cache_write: Price | None = None


class LLMConfig(Resolvable):
    """The engine's settings, the ones that most providers take, and any of the provider's own."""

    model_config = ConfigDict(extra="allow")

    provider: Any = None
    max_retries: Count = 2
    fallbacks: list["LLMConfig"] = []
    prices: Prices | None = None
    context_window: Positive | None = None

    model: Name | None = None
    api_base: Name | None = None
    api_key_env: Name | None = None
    api_key: str | None = Field(default=None, exclude=True)
    temperature: Annotated[float, Field(ge=0)] | None = None
    max_tokens: Positive | None = None
    timeout_ms: Positive | None = None
    stream: bool | None = None

    @property
    def inherits(self) -> bool:
        return isinstance(self.provider, str) and self.provider == "inherit"

    @property
    def is_named_by_replies(self) -> bool:
        """A user's provider that is given no model may wrap one that has it."""
        return self.model is None and hasattr(self, "_recipe") and not self.entry.is_builtin

    def __repr_args__(self) -> Any:
        return [("provider", self.provider), ("model", self.model)]  # the rest may hold a key


class Limits(Section):
    max_steps: Positive = 128
    max_model_calls: Positive = 256
    step_timeout_ms: Positive = 600_000
    max_tool_result_chars: Positive = 50_000
    output_retries: Count = 2
    max_total_tokens: Positive | None = None
    max_tool_calls: Count | None = None
    max_cost: Price | None = None
    session_queue_size: Count = 1000
    event_queue_size: Positive = 2000
    compaction: Compaction = "clear"
    max_repeats: Positive | None = None
    atomic: bool = False


class AgentConfig(Section):
    id: Name = "assistant"
    name: str | None = None
    description: str | None = None
    instructions: Text = ""
    llm: LLMConfig | None = None
    pattern: Reference = Field(default_factory=lambda: Reference(type="react"))
    memory: list[MemoryConfig] = Field(default_factory=lambda: [MemoryConfig(type="buffer")])
    tools: list[ToolConfig] = []
    hooks: list[Reference] = []
    handoffs: list[Any] = []
    output_schema: dict[str, Any] | None = None
    runtime: Limits = Field(default_factory=Limits)


class RuntimeConfig(Section):
    """A checked config. `session` is None where the config names no store."""

    version: Literal["1.0"] = "1.0"
    plugins: list[Name] = []
    session: Reference | None = None
    subscribers: list[Reference] = []
    runner: Reference = Field(default_factory=lambda: Reference(type="local"))
    prepare: Any = None
    agents: list[AgentConfig] = []

    _private_files: frozenset[Path] = frozenset()  # its own, if it was read from a file
    _is_store_only: bool = False
    _folder: Path = PrivateAttr()
    _env: Mapping[str, str] = PrivateAttr()

    @property
    def folder(self) -> Path:
        """What relative paths start from: the file's folder, or else the working one."""
        return self._folder
