"""Prints a run as it happens."""

import sys
from collections.abc import AsyncIterable
from contextlib import AbstractAsyncContextManager
from typing import TYPE_CHECKING, Any, TextIO

import anyio

from openagents import Event, RunResult
from openagents.display.answers import Sources
from openagents.display.text import FINDINGS, arguments, brief, count, duration, visible, waiting_for
from openagents.errors import sole

if TYPE_CHECKING:
    from openagents.display.notebook import Cell


async def live(stream: AbstractAsyncContextManager[Any]) -> RunResult[Any]:
    """Print the answer of `agent.stream(...)` as it arrives, and its tool calls, and return the run's result.

    Its sources follow it. A notebook shows it as Markdown, with its images.
    """
    from openagents.display.notebook import Cell, is_in_notebook  # commands need none of its HTML

    if is_in_notebook():
        return await _in_cell(stream, Cell())
    async with stream as events:
        await print_events(events, sys.stdout, sys.stdout)
    result: RunResult[Any] = events.result
    print_sources(result, sys.stdout)
    if result.attachments:
        print(f"{files_note(result)} See result.attachments.")
    return result


async def _in_cell(stream: AbstractAsyncContextManager[Any], cell: "Cell") -> RunResult[Any]:
    try:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(cell.keep_drawing)
            async with stream as events:
                await _draw_events(events, cell)
            tasks.cancel_scope.cancel()
        result: RunResult[Any] = events.result
        cell.end_reply(result)
        return result
    except BaseExceptionGroup as group:
        error = sole(group)
    finally:
        cell.end_reply()
    raise error  # out here, or the group would be its context, for which IPython gives up formatting


async def _draw_events(events: AsyncIterable[Event], cell: "Cell") -> None:
    async for event in events:
        if event.name == "model.delta":
            cell.add(event.data["text"])
        elif note := _note(event):
            cell.end_reply()
            print(note, flush=True)
        elif event.name == "model.started":
            cell.end_reply()


def print_sources(result: RunResult[Any], file: TextIO) -> None:
    if sources := Sources.of(result.citations):
        print(f"\nSources:\n{sources}", file=file, flush=True)


def files_note(result: RunResult[Any]) -> str:
    files = result.attachments
    noun = "image" if all(file.media_type.startswith("image/") for file in files) else "file"
    return f"The answer has {count(len(files), noun)}, which a terminal does not show."


async def print_events(events: AsyncIterable[Event], answer: TextIO | None, notes: TextIO) -> None:
    mid_line = False

    def end_line() -> None:
        nonlocal mid_line
        if mid_line:
            print(file=answer, flush=True)
        mid_line = False

    try:
        async for event in events:
            if event.name == "model.delta" and answer and (text := visible(event.data["text"])):
                print(text, end="", file=answer, flush=True)
                mid_line = not text.endswith("\n")
            elif note := _note(event):
                end_line()
                print(note, file=notes, flush=True)
            elif event.name == "model.started":
                end_line()
    finally:
        end_line()


def _note(event: Event) -> str:
    data = event.data
    match event.name:
        case "tool.started":
            arrow = "↶" if "undoes" in data else "→"
            return f"{arrow} {brief(data['tool'])}({brief(arguments(data['params']))})"
        case "tool.progress":
            return f"… {brief(data['tool'])}: {brief(data['progress'])}"
        case "tool.completed":
            return f"← {brief(data['tool'])} ({duration(data['duration_ms'])}): {brief(data['result'], 80)}"
        case "tool.reconciled":
            return f"? reconciled {brief(data['tool'])}: {FINDINGS[data['outcome']]}"
        case "undo.completed":
            lines = [f"↶ undid {count(len(data['undone']), 'call')}"]
            lines += [f"✗ {brief(x.tool)} stands: {brief(data['reasons'].get(x.id, ''), 300)}" for x in data["calls"]]
            return "\n".join(lines)
        case "run.handed_off":
            return f"⇒ {brief(data['from_agent'])} handed over to {brief(data['to_agent'])}"
        case "run.waiting" if event.parent_span_id is None:
            why = f", to ask the model again: {brief(data['error'])}" if "error" in data else ""
            return f"… waiting {waiting_for(data['wakes_at'], data['waits_for'])}{why}"
        case "background.ended":
            arrow = "←" if data["outcome"] == "succeeded" else "✗"
            return f"{arrow} {brief(data['tool'])} has ended in the background: {brief(data['text'], 300)}"
        case "run.steered":
            return f"» {brief(data['text'], 300)}"
        case "model.restarted":
            return "↻ that reply was cut off or sent back, and starts again"
        case "tool.failed" if data.get("interrupted"):
            return f"? {brief(data['tool'])} was cut off, so its outcome is unknown"
        case "tool.failed":
            return f"✗ {brief(data['tool'])}: {brief(data['error'], 300)}"
        case "tool.retry" | "model.retry":
            return f"↻ trying again in {duration(data['delay_ms'])}: {brief(data['error'])}"
        case "model.fallback":
            return f"↻ falling back to {brief(data['model'] or data['provider'])}: {brief(data['error'])}"
    return ""
