"""Which hooks guard an agent: its own, inside those of the agents that led to it."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from openagents.config.build import HookMethod, Hooks, put_in_order
from openagents.engine.replay import Replay

INWARD = ("on_input", "around_model", "before_model", "before_tool")
MODEL_POINTS = frozenset({"around_model", "before_model", "after_model"})

# Each is paired with its run's replay, since a run that a hook starts inherits this and must still be guarded.
_running: ContextVar[tuple[tuple[HookMethod, Replay], ...]] = ContextVar("running_hooks", default=())


@contextmanager
def running(hook: HookMethod, replay: Replay) -> Iterator[None]:
    """An ask that is made inside skips this hook, which would otherwise call itself without end."""
    token = _running.set((*_running.get(), (hook, replay)))
    try:
        yield
    finally:
        _running.reset(token)


def not_running(methods: Iterable[HookMethod], replay: Replay) -> list[HookMethod]:
    busy = [id(hook) for hook, owner in _running.get() if owner is replay]
    return [hook for hook in methods if id(hook) not in busy]


def nested(outer: Hooks, own: Hooks) -> Hooks:
    """The outer hooks see first what goes in, and last what comes out. One that both have runs once."""
    if not (outer and own):
        return outer or own
    hooks = {}
    for point in outer.keys() | own.keys():
        inherited = outer.get(point, [])
        added = [hook for hook in own.get(point, ()) if not any(map(hook.is_same, inherited))]
        hooks[point] = inherited + added if point in INWARD else added + inherited
        put_in_order(hooks[point])
    return hooks


def for_sub_agent(hooks: Hooks, outer: Hooks) -> Hooks:
    """A sub-agent's answer is not the one that its parents' `on_output` guards."""
    if "on_output" not in outer:
        return hooks
    kept = {point: methods for point, methods in hooks.items() if point != "on_output"}
    if own := [hook for hook in hooks["on_output"] if not any(map(hook.is_same, outer["on_output"]))]:
        kept["on_output"] = own
    return kept
