"""Calls of tools that their request did not offer, which are unknown tools however a pattern passes them on."""

from dataclasses import replace

from openagents.engine.run import AgentRun
from openagents.journal.records import Ask
from openagents.messages import ToolCall


class Unoffered(str):
    """A tool's name, from a model that was not offered it. The mark goes wherever a pattern passes the name on."""

    offered: list[str]


class Folded(str):
    """The name of a tool that the model was offered in place of the tools `inside`."""

    inside: list[str]

    def confine(self, call: ToolCall) -> ToolCall:
        """A call that is made on this one's behalf, marked if it is of any other tool."""
        if call.tool in self.inside:
            return call
        name = Unoffered(call.tool)
        name.offered = self.inside
        return replace(call, tool=name)


def note_strays(run: AgentRun, ask: Ask) -> list[ToolCall]:
    """The reply's calls, with those marked that its request did not offer."""
    calls = [replace(each) for each in ask.reply.tool_calls]
    for each in calls:
        if ask.offered is not None and each.tool not in ask.offered:
            each.tool = name = Unoffered(each.tool)
            name.offered = ask.offered
            run.stray_calls.append(replace(each))
            continue
        if ask.folded is not None:
            each.tool = folded = Folded(each.tool)
            folded.inside = ask.folded
        if run.stray_calls:  # the same call is now the model's to make
            run.stray_calls = [x for x in run.stray_calls if (x.tool, x.params) != (each.tool, each.params)]
    return calls


def name_if_stray(run: AgentRun, call: ToolCall, open_call: ToolCall | None) -> str:
    """The call's tool, marked if the call is a copy of a stray one, which then counts as passed on."""
    ids = call.id, open_call and open_call.id
    for stray in run.stray_calls:
        if stray.tool == call.tool and (stray.id in ids or (not open_call and stray.params == call.params)):
            run.stray_calls.remove(stray)
            return stray.tool
    return call.tool
