"""Builds the plugins under test as a runtime would, from a name, a reference or an object."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import anyio

from openagents import Agent, SessionStore, Tool


def blocking(function: Callable[..., Any], *args: Any, backend: str = "asyncio") -> Any:
    """Await `function(*args)` on a loop of its own, since the caller may be inside one."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(anyio.run, function, *args, backend=backend).result()


@contextmanager
def built(**fields: Any) -> Iterator[Agent]:
    agent = Agent(**{"llm": "mock", **fields})
    try:
        yield agent
    finally:
        blocking(agent.aclose, 0)


def store_of(agent: Agent) -> SessionStore:
    return agent.runtime._store


def pattern_of(agent: Agent) -> Any:
    """With `name`, `instance` and `methods`."""
    return agent._built.pattern


def memory_of(agent: Agent) -> Any:
    """With `name`, `instance` and `methods`."""
    return agent._built.memories[0][0]


def tools_of(agent: Agent) -> list[tuple[Tool, Any]]:
    """Each tool, with the function or class that defines it. A toolset is asked what it offers."""
    targets = {each.id: each._recipe.entry.target for each in agent._built.config.tools if each.enabled}
    offered = [(tool, None) for offer in agent._built.toolsets for tool in blocking(offer)]
    return [*((tool, targets.get(name)) for name, tool in agent._built.tools.items()), *offered]
