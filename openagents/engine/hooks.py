"""Which hooks guard an agent: its own, inside those of the agents that led to it."""

from openagents.config.build import Hooks, put_in_order

INWARD = ("on_input", "before_model", "before_tool")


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
