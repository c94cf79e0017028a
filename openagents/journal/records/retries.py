"""The records of another try at a request or a call. They are kept for events, and a replay ignores them."""

from dataclasses import dataclass

from openagents.events import EventData
from openagents.journal.records.base import Announcement, Entry


@dataclass(kw_only=True, repr=False, eq=False)
class Setback(Entry):
    """The effect with the key `effect_key` met this `error`, and goes on."""

    effect_key: str
    error: str

    @property
    def span(self) -> str:
        return self.effect_key


@dataclass(kw_only=True, repr=False, eq=False)
class ModelRetry(Setback):
    """The same model is asked again, once `delay_ms` have passed."""

    kind = "model_retry"
    provider: str
    model: str
    vendor: str
    error_type: str
    attempt: int
    delay_ms: float

    def event(self) -> Announcement:
        data: EventData = {"provider": self.provider, "model": self.model, "vendor": self.vendor}
        data |= {"error": self.error, "error_type": self.error_type}
        return "model.retry", data | {"attempt": self.attempt, "delay_ms": self.delay_ms}


@dataclass(kw_only=True, repr=False, eq=False)
class ModelFallback(Setback):
    """This model is asked in place of the one that failed."""

    kind = "model_fallback"
    provider: str
    model: str
    vendor: str

    def event(self) -> Announcement:
        data: EventData = {"provider": self.provider, "model": self.model, "vendor": self.vendor}
        return "model.fallback", data | {"error": self.error}


@dataclass(kw_only=True, repr=False, eq=False)
class ToolRetry(Setback):
    """An idempotent call is made again, once `delay_ms` have passed."""

    kind = "tool_retry"
    call_id: str
    tool: str
    attempt: int
    delay_ms: float

    def event(self) -> Announcement:
        data: EventData = {"call_id": self.call_id, "tool": self.tool, "error": self.error}
        return "tool.retry", data | {"attempt": self.attempt, "delay_ms": self.delay_ms}
