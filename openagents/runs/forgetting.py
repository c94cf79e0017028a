"""Tells memories, which may keep things outside a session, of what has been dropped."""

from collections.abc import Sequence
from typing import Any

from openagents.concurrency.threads import blame, call
from openagents.config.build import BuiltAgent


async def tell_memories(plugins: Sequence[Any], method: str, *arguments: object) -> None:
    for plugin in plugins:
        if isinstance(getattr(plugin, "_built", None), BuiltAgent):  # an `Agent`, with memories of its own
            await tell_memories(plugin.runtime._sessions.plugins, method, *arguments)
        elif callable(forget := getattr(plugin, method, None)):
            with blame(f"memory, in {method},"):
                await call(forget, *arguments)
