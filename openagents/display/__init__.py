"""Runs, agents and registry entries as a person reads them, in a terminal, a browser or a notebook."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from openagents.display.streaming import live
from openagents.display.text import arguments, question, waiting_for

__all__ = ["live", "trace_page", "arguments", "question", "waiting_for", "Findings", "Runs"]

# Every command imports this package, and few of them draw a page.
_ON_USE = {
    "agent_html": "cards",
    "entry_html": "cards",
    "Findings": "reports",
    "Runs": "reports",
    "result_html": "timeline",
    "trace_page": "timeline",
}

if TYPE_CHECKING:
    from openagents.display.reports import Findings, Runs
    from openagents.display.timeline import trace_page
else:

    def __getattr__(name: str) -> Any:
        if name not in _ON_USE:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_ON_USE[name]}"), name)
