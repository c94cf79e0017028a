"""Journals a digest of each request of a run, so that `evaluate` can tell later whether they would be the same."""

from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from openagents.journal.records import Effect, Sent

if TYPE_CHECKING:
    from openagents.engine.replay import Replay
    from openagents.engine.run import AgentRun

_current: ContextVar["Watch"] = ContextVar("watch")


class Watch:
    """The engine tells it of one session's effects and requests."""

    is_copy = False

    def __init__(self, session_id: str) -> None:
        self.session_id = session_id

    @contextmanager
    def watching(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)

    async def before_effect(self, replay: "Replay", effect: Effect, do_work: Callable[[], Awaitable[Any]]) -> None:
        """Comes before the effect is served from the journal, or done by `do_work`."""

    def before_ask(self, run: "AgentRun", key: str) -> None:
        """Comes before an ask makes its first request."""

    async def before_request(self, run: "AgentRun", sent: Sent) -> None:
        run.journal.add(sent)


def watch_of(session_id: str | None) -> Watch | None:
    """A tool may run another agent, in a session that is not watched."""
    watch = _current.get(None)
    return watch if watch and watch.session_id == session_id else None
