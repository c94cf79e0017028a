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
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
)

from openagents.config.variables import Expanded
from openagents.messages import Approver
from openagents.registry import RegistryEntry

MAX_WAIT_S = 30 * 365 * 86_400
"""Seconds of one wait or deadline, which is 30 years. A Unix time is more, so one given by mistake is refused."""


def _number_from_variable(value: object) -> object:
    if not isinstance(value, Expanded):
        return value
    if not value.strip().isdecimal():
        raise ValueError("its ${...} variable must hold a whole number")
    return int(value)


Positive = Annotated[int, Field(gt=0, strict=True), BeforeValidator(_number_from_variable)]
Count = Annotated[int, Field(ge=0, strict=True), BeforeValidator(_number_from_variable)]
Price = Annotated[float, Field(ge=0)]
Seconds = Annotated[float, Field(gt=0, le=MAX_WAIT_S, strict=True), BeforeValidator(_number_from_variable)]
Name = Annotated[str, Field(min_length=1)]


def _or_function(value: object, handler: ValidatorFunctionWrapHandler) -> object:
    """A function is given as itself, or as {"impl": "module:function"}, which the loader imports."""
    return value if callable(value) or (isinstance(value, dict) and value.keys() == {"impl"}) else handler(value)


def _or_path(value: object, handler: ValidatorFunctionWrapHandler) -> object:
    is_path = isinstance(value, str) and (":" in value or "." in value)
    return _or_function({"impl": value} if is_path else value, handler)


def _compaction(value: object, handler: ValidatorFunctionWrapHandler) -> object:
    try:
        return _or_path(value, handler)
    except ValidationError:
        raise ValueError('give "clear", "summarize", "off", or a function of yours as "module:function"') from None


if TYPE_CHECKING:
    Text = Any
    Key = Any
    Switch = Any
    Keeping = Any
    Compaction = Any
else:
    Text = Annotated[str, WrapValidator(_or_function)]
    Key = Annotated[str | None, WrapValidator(_or_function)]
    Switch = Annotated[bool, WrapValidator(_or_path)]
    Keeping = Annotated[bool | None, WrapValidator(lambda value, handler: value if callable(value) else handler(value))]
    Compaction = Annotated[Literal["clear", "summarize", "off"], WrapValidator(_compaction)]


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
    """A plugin is a name, or an object with exactly one of `type` and `impl`. In Python, it may be the plugin
    itself.
    """

    type: Name | None = None
    """A name in the registry."""
    impl: Any = None
    """An import path, as "pkg.mod:Name" or "pkg.mod.Name". In Python, a function, class or instance."""
    config: dict[str, Any] = Field(default={}, repr=False)
    """The plugin's own options. Paths start from the config's folder."""


class ToolOptions(Section):
    description: str | None = None
    """What the model is told of it, or of a deferred toolset. By default its docstring."""
    approval: Any = None
    """True if each call waits for a decision. A predicate, or "module:function", decides for each call."""
    approver: Approver | None = None
    """Who may approve, edit or answer its calls on a server. By default only an operator, and with `user` the session's
    user too.
    """
    idempotent: bool | None = None
    """It is safe to run again with the same `idempotency_key`, so its calls are never in doubt."""
    timeout_ms: Positive | None = None
    """For each attempt. By default 600,000. A thread that times out is abandoned, and on asyncio Python waits for it at
    exit.
    """
    retries: Count | None = None
    """How often an idempotent tool is tried again after an exception or a timeout, with waits from 0.1 to 1.6 seconds.
    By default once, and only if the outcome is unknown. Any other `ToolError` is not retried, nor is a tool that has
    called other tools.
    """
    read_only: bool | None = None
    """It changes nothing. This implies `idempotent`."""
    sequential: bool | None = None
    """It runs alone, after the earlier calls of its list. By default true for a synchronous function that is not
    `read_only`.
    """
    enabled: Switch = True
    """False leaves it out. A function of `context`, or "module:function", decides whenever a run begins or resumes, and
    counts as false if it raises. True does not lift a function that the decorator gives.
    """
    external: bool | None = None
    """It runs elsewhere, so the run pauses until a decision gives its result."""
    deferred: bool | None = None
    """The model gets its schema only by searching with `find_tools`, and calls it through `use_tool`. By default true
    for a toolset, if the agent has more than 128 tools.
    """
    keep_result: Keeping = None
    """Compaction spares its results, as it does a skill's instructions. Those used last come first, up to half of the
    window. In Python, a synchronous function of a call's `params` may decide.
    """
    expires_s: Seconds | None = None
    """The deadline of its approval, question or external call. The outcome is then `expired`."""
    background: bool | None = None
    """A call is answered at once with a note, and goes on as a run of its own. In a sub-agent, another background call
    or a run with no session, it is an ordinary call.
    """
    reconcile: Any = None
    """A function, or "module:function", that finds out whether a call in doubt took effect."""
    undo: Any = None
    """A function, or "module:function", that takes a call back."""


class MemberOptions(Section):
    """For one tool of a toolset. They mean what they do under `tools`, and outrank those."""

    reconcile: Any = None
    """Finds out whether a call in doubt took effect. It may call the tools that are `read_only`."""
    undo: Any = None
    """Takes a call back. It may call the tools that need no approval."""
    read_only: bool | None = None
    """It changes nothing."""
    idempotent: bool | None = None
    """It is safe to run again."""
    approver: Approver | None = None
    """Who may decide on its calls, and undo them."""
    timeout_ms: Positive | None = None
    """For each attempt."""
    expires_s: Seconds | None = None
    """The deadline of its approval."""
    background: bool | None = None
    """Its calls go on as runs of their own."""
    deferred: bool | None = None
    """The model must search for it."""
    keep_result: bool | None = None
    """Compaction spares its results."""


class ToolConfig(ToolOptions, Reference):
    """These go beside `type` or `impl`. They outrank the options of `@tool`, which outrank the attributes of a
    class.
    """

    id: Name | None = None
    """What the model calls it. By default its name."""
    per_tool: dict[str, MemberOptions] | None = None
    """Options for single tools of a toolset, by the names that the model sees."""


class MemoryConfig(Reference):
    on_error: Literal["continue", "fail"] = "continue"
    """Whether a failure of the memory is only logged, or fails the run."""


class Prices(Section):
    """For a million tokens, in the standard tier. An `llm` that names a `model` needs both `input` and `output`.

    They outrank a cost that the server reports, which outranks the `prices` extra.
    That extra looks a model up by its server and then by its name, so give prices for a server with rates of its own.
    An unknown model costs 0, as does a local one, and `max_cost` is then a `ConfigError`.
    """

    input: Price = 0
    """For input."""
    output: Price = 0
    """For output, reasoning included."""
    cached_input: Price | None = None
    """For input that is read from the cache. By default as `input`."""
    cache_write: Price | None = None
    """For input that is written to the cache. By default 1.25 times `input`."""
    cache_write_1h: Price | None = None
    """The same, where it is kept for an hour. By default twice `input`."""
    web_search: Price = 0.01
    """For one search of the web by the server."""
    file_search: Price = 0.0025
    """For one search of your files by the server."""
    tiers: dict[str, Price] = {}
    """What a service tier multiplies the price of tokens by, as in `{"priority": 2}`. By default as in the `prices`
    extra, which also gives the factor for audio. Under a cap, a tier that nothing prices is a `ConfigError`.
    """


class LLMConfig(Resolvable):
    """The engine's settings for a model. The provider's options, such as `model`, go beside them."""

    model_config = ConfigDict(extra="allow")

    provider: Any = None
    """A name or an import path. In Python, the provider itself."""
    max_retries: Count = 2
    """Further attempts after a temporary failure or an empty reply. Each waits as the server asks, or else from 0.5
    seconds, doubling to 8.
    """
    fallbacks: list["LLMConfig"] = []
    """Other `llm` values, to try in order."""
    prices: Prices | None = None
    """What its tokens cost."""
    context_window: Positive | None = None
    """The most tokens that the model can take, reply included. A server's smaller window is never believed, so set it
    no higher than the truth. The reply is left `max_tokens`, up to half of the window, or else an eighth, up to 8,192
    tokens.
    """

    model: Name | None = None
    api_base: Name | None = None
    api_key_env: Name | None = None
    api_key: Key = Field(default=None, exclude=True)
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
    """Passing a limit raises `LimitExceeded`. A run's own `limits` may set any of these but the two queue sizes."""

    max_steps: Positive = 128
    """The actions that a pattern gives."""
    max_model_calls: Positive = 256
    """Calls of `context.ask`, and further requests of an `around_model` hook. Those of sub-agents count, and memories'
    do not.
    """
    step_timeout_ms: Positive = 600_000
    """For one step with its model calls, or one call of a memory or hook. Tools have their own `timeout_ms`."""
    max_tool_result_chars: Positive = 50_000
    """A longer result is cut for the model, with a mark. The pattern and the journal get it whole."""
    output_retries: Count = 2
    """How often one ask sends back an answer of the wrong type, or a reply for which a hook raised `Retry`, before
    `OutputError`.
    """
    max_total_tokens: Positive | None = None
    """Tokens of a run and its sub-agents. It is checked after each reply. Those that a provider leaves out are
    estimated.
    """
    max_tool_calls: Count | None = None
    """Tool calls that a run and its sub-agents start."""
    max_cost: Price | None = None
    """A run's cost, by `llm.prices`, an adapter or the `prices` extra."""
    session_queue_size: Count = 1000
    """Runs that wait for one session in this process."""
    event_queue_size: Positive = 2000
    """Events that wait for one subscriber. With several agents, the largest applies."""
    compaction: Compaction = "clear"
    """How a conversation is made to fit the model's window. If a summary fails, `clear` is used.

    It may also be a function, or "module:function", that takes `messages`, `room` in tokens and optionally `context`,
    and returns the messages to keep. It is not given the instructions. It may change messages and add its own, and a
    system message joins the instructions. The run's input and prompt stay whatever it returns, as do results with
    `keep_result`. A result keeps its call, and a call keeps at least a stub of its result. More than fits the window is
    a `PluginError`. One that is given in a run's `limits` is not stored, so give it again to `resume`.
    """
    max_repeats: Positive | None = None
    """Identical calls in a row that have the same result."""
    atomic: bool = False
    """A run that is closed without completing is undone."""
    retry_for_s: Annotated[float, Field(ge=0, le=MAX_WAIT_S)] = 3600
    """How long a started run goes on waiting and trying again, while its models have a passing failure."""


class AgentConfig(Section):
    id: Name = "assistant"
    """Unique in the config."""
    name: str | None = None
    """For people, and for a model that may hand work to this agent."""
    description: str | None = None
    """Says what it is for, to the same readers. The console shows it as Markdown."""
    instructions: Text = ""
    """The system prompt, or a function of `context` that gives it. In JSON, that is `{"impl": "module:function"}`."""
    llm: LLMConfig | None = None
    """The model, as "provider:model" or an object. "inherit" takes the run's `llm`, or else that of the agent that
    reached this one. By default `mock`, with a warning.
    """
    pattern: Reference = Field(default_factory=lambda: Reference(type="react"))
    """Chooses the next action. By default `react`."""
    memory: list[MemoryConfig] = Field(default_factory=lambda: [MemoryConfig(type="buffer")])
    """A memory, or a list of them, or `[]` for none. By default `buffer`. The model gets the notes of all, and the
    turns that the last `buffer`, `window_buffer` or `summary` chose.
    """
    tools: list[ToolConfig] = []
    """What the model may call."""
    hooks: list[Reference] = []
    """They run in this order, after any whose class has `runs_first = True`, and before any with `runs_last`."""
    handoffs: list[Any] = []
    """The agents that it may hand the conversation to: ids, or `Agent` objects. A reply's first successful transfer
    wins, once its other calls have ended. Later runs that address this agent go to the target, so retry a `run_id` with
    the agent that you first addressed. A sub-agent's handoff lasts only until its call ends.
    """
    output_schema: dict[str, Any] | None = None
    """A JSON Schema that the answer must fit. Hooks and callers then get plain JSON."""
    output_type: Any = None
    """In its place, a Python type, as "module:Class". Hooks and callers then get instances."""
    runtime: Limits = Field(default_factory=Limits)
    """Its limits and budgets."""

    _needs_deps: bool = False  # it is an `Agent` whose `deps_type` does not allow None


class ScheduleConfig(Section):
    """Starts a run at each of its slots, in one of the processes that call `work`."""

    id: Name
    """Unique among the configs that share the store."""
    cron: Name
    """Minute, hour, day, month and weekday, as in "0 9 * * 1-5". A sixth field comes first, and is the second."""
    timezone: Name = "UTC"
    """An IANA name, such as "Europe/Oslo"."""
    agent_id: Name | None = None
    """Which agent, if there are several."""
    input: Name
    """The run's message."""
    session_id: Name | None = None
    """The session of all its runs. By default each has a new one."""
    metadata: dict[str, str] = {}
    """For its sessions."""


class RuntimeConfig(Section):
    """A whole config. Unknown and duplicate keys are errors.

    A file with one agent may have that agent's keys beside these, as `Agent(...)` does. `$schema` is allowed, for
    editors. `mcpServers` may stand here, for all agents, or inside one.
    """

    version: Literal["1.0"] = "1.0"
    """The config's format."""
    plugins: list[Name] = []
    """Modules to import, so that their decorators run."""
    session: Reference | None = None
    """The session store. By default `in_memory`, or `sqlite` on the command line."""
    subscribers: list[Reference] = []
    """Plugins that are given the events of every run."""
    runner: Reference = Field(default_factory=lambda: Reference(type="local"))
    """Where runs execute. By default `local`."""
    prepare: Any = None
    """A function of the `Job`, or "module:function", that may set its `deps`, `llm` and `limits` before each attempt.
    It outranks the arguments of `run` and `resume`. That of a sub-agent or a handoff's target is not called.
    """
    agents: list[AgentConfig] = []
    """The agents, if there are several."""
    schedules: list[ScheduleConfig] = []
    """Runs that start by the clock."""

    _private_files: frozenset[Path] = frozenset()  # its own, if it was read from a file
    _is_store_only: bool = False
    _folder: Path = PrivateAttr()
    _env: Mapping[str, str] = PrivateAttr()

    @property
    def folder(self) -> Path:
        """What relative paths start from: the file's folder, or else the working one."""
        return self._folder
