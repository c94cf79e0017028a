"""`run`, `chat`, `resume` and `attach`."""

import os
import sys
from argparse import Namespace
from contextlib import redirect_stdout, suppress
from typing import Any

import anyio

from openagents import ConfigError, OpenAgentsError, RunResult, Runtime, SessionPaused
from openagents.cli import closing, deciding
from openagents.cli.common import (
    call_line,
    existing,
    explain_pause,
    explain_settling,
    load,
    note,
    print_json,
    report,
    standing,
)
from openagents.cli.signals import Drain, draining
from openagents.display.streaming import print_events, relay
from openagents.display.text import brief, exact
from openagents.errors import suggest
from openagents.journal.reader import RunLog

PAUSED = 3
MAX_INPUT_CHARS = 16_000_000
"""Characters of a message from standard input."""


def run(args: Namespace) -> int:
    runtime = Runtime(load(args.config))
    agent_id = _agent_id(runtime, args.agent)
    text = sys.stdin.read(MAX_INPUT_CHARS + 1) if args.text == "-" else args.text
    if len(text) > MAX_INPUT_CHARS:
        raise ConfigError(f"A message may have {MAX_INPUT_CHARS:,} characters at most. Let a tool read the file.")
    if not text.strip():
        raise ConfigError("The message is empty. Give some text.")
    text = text.removesuffix("\n")
    return draining(runtime, args, lambda _: _turn(runtime, args, input_text=text, agent_id=agent_id))


def resume(args: Namespace) -> int:
    deciding.check_options(args)
    if args.abandon:
        return closing.abandon(args)
    runtime = Runtime(load(args.config))

    async def work(_: Drain) -> int:
        info = await existing(runtime, args.session)
        log = RunLog(await runtime.records(args.session))
        gated = log.gated
        decisions = deciding.from_options(args, info.calls, {key for key, each in gated.items() if each.external})
        if info.status in ("paused", "unfinished") and log.closing and not decisions:
            return await closing.finish(runtime, args, log)
        if info.status == "completed" and not decisions:
            note("That run has already finished, so nothing was done. Its answer was:")
        return await _turn(runtime, args, decisions=decisions)

    return draining(runtime, args, work)


def attach(args: Namespace) -> int:
    async def follow() -> int:
        async with Runtime(load(args.config, store_only=True)) as runtime:
            await existing(runtime, args.session)
            run = await runtime.attach(args.session, args.run)
            async with run.events() as events:
                await print_events(events, None if args.json else sys.stdout, sys.stderr)
            return _conclude(await run.result(), args)

    return anyio.run(follow)


def chat(args: Namespace) -> int:
    runtime = Runtime(load(args.config))
    agent_id = _agent_id(runtime, args.agent)
    if args.session is None:
        args.session = f"chat-{os.urandom(4).hex()}"
    if sys.stdin.isatty():
        with suppress(ImportError):
            import readline  # noqa: F401  (gives input() line editing and history)

    async def work(drain: Drain) -> int:
        note(f'Talking to {agent_id} in session "{exact(args.session)}". Leave with /exit or Ctrl-D.')
        status = 0
        if (info := await runtime.session(args.session)) and info.status == "unfinished":
            note("Its last run has not finished. A new message closes it, and `openagents resume` continues it.")
        while True:
            decisions = text = None
            info = await runtime.session(args.session)
            if info and info.calls:
                if (decisions := deciding.from_person(info.calls, drain)) is None:
                    explain_pause(args.config, args.session, info.calls)
                    return drain.status or PAUSED
            elif (text := _message(drain)) is None:
                break
            try:
                request: dict[str, Any] = {"decisions": decisions}
                if text and text.strip() in ("/undo", "/retry"):
                    request, own_status = await _take_back(runtime, args.session, agent_id, text.strip(), drain)
                    status = own_status or status
                elif not decisions:
                    request = {"input_text": text, "agent_id": agent_id}
                if request:
                    async with closing.telling_of_undo(runtime, args.session, is_new="input_text" in request):
                        stream = runtime.stream(session_id=args.session, metadata=dict(args.metadata), **request)
                        await relay(stream, sys.stdout, sys.stderr)
            except OpenAgentsError as error:
                report(error)
                status = 1
        return drain.status or status

    return draining(runtime, args, work)


async def _take_back(
    runtime: Runtime, session_id: str, agent_id: str, command: str, drain: Drain
) -> tuple[dict[str, Any], int]:
    """`/undo` and `/retry`. Gives the run to begin, if any, and an exit status."""
    turns = await runtime.transcript(session_id)
    if command == "/undo" and await _has_undos_left(runtime, session_id, len(turns)):
        calls = await runtime.rewind(session_id, len(turns), undo=True)
        note(f"No turn was dropped, since calls of one that is gone had yet to be undone.\n{closing.account(calls)}")
        return {}, 0 if calls.undone else closing.STANDING
    if not turns:
        note(f"There is no turn to {command[1:]}.")
        return {}, 0
    last = len(turns) - 1
    sent = RunLog(await runtime.records(session_id)).begin.message
    again = {"input_text": sent.text, "attachments": sent.attachments, "agent_id": agent_id}
    took_back = f'Took back "{brief(sent.text, 60)}".'
    foreseen = await runtime.rewind(session_id, last, undo=True, dry_run=True)
    if command == "/retry":
        kept = await runtime.rewind(session_id, last, dry_run=True)
        undoes: bool | None = bool(kept.undone)  # an unfinished atomic run leaves no choice
        if foreseen.undone and not undoes:
            note(closing.listing("The retry may repeat these calls, which can be undone:", foreseen.undone))
            undoes = deciding.wants_undo(drain)
        if undoes is None:
            note("Nothing was changed.")
            return {}, 0
        if not undoes:
            note(f"{took_back} {standing(kept)}" if kept else took_back)
            return again | {"replacing": turns[-1].run_id}, 0

    calls = await runtime.rewind(session_id, last, undo=True)
    note(f"{took_back}\n{closing.account(calls)}" if calls or calls.undone else took_back)
    if any(call in calls for call in foreseen.undone):
        if command == "/retry":
            note("The message was not sent again, since an undo did not work.")
        return {}, closing.STANDING
    return again if command == "/retry" else {}, 0


async def _has_undos_left(runtime: Runtime, session_id: str, turn_count: int) -> bool:
    """As after an `/undo` that failed. To go further back then would undo a turn that the user meant to keep."""
    info = await runtime.session(session_id)
    if info is None or info.status in ("paused", "unfinished"):
        return False
    return bool((await runtime.rewind(session_id, turn_count, undo=True, dry_run=True)).undone)


def _message(drain: Drain) -> str | None:
    while (text := drain.prompt("> " if sys.stdin.isatty() else "")) is not None and not text.strip():
        pass
    if text is None and sys.stdin.isatty():
        note("")
    return None if text is None or text.strip() in deciding.LEAVING else text


def _agent_id(runtime: Runtime, wanted: str | None) -> str:
    ids = [agent.id for agent in runtime.config.agents]
    if wanted is None and len(ids) > 1:
        raise ConfigError(f"This config has several agents. Give --agent with one of: {', '.join(ids)}.")
    if wanted is not None and wanted not in ids:
        raise ConfigError(f'There is no agent "{wanted}". {suggest(wanted, ids)}')
    return wanted or ids[0]


async def _turn(runtime: Runtime, args: Namespace, **request: Any) -> int:
    request["metadata"] = dict(args.metadata)
    answer = None if args.json else sys.stdout
    try:
        async with closing.telling_of_undo(runtime, args.session, is_new="input_text" in request):
            with redirect_stdout(sys.stderr):  # what a tool prints is no part of the answer
                stream = runtime.stream(session_id=args.session, **request)
                result: RunResult[Any] = await relay(stream, answer, sys.stderr)
    except SessionPaused as error:
        note("error: the message was not sent.")
        explain_pause(args.config, error.session_id, error.calls)
        return 1
    if result.status == "completed" and args.session is not None and (info := await runtime.session(args.session)):
        for call in info.in_doubt:
            note(f"The outcome of {call_line(call)} (id {call.id}) is unknown.")
        explain_settling(args.config, args.session, [call.id for call in info.in_doubt])
    return _conclude(result, args)


def _conclude(result: RunResult[Any], args: Namespace) -> int:
    if args.json:
        names = ("output", "status", "session_id", "run_id", "usage", "calls", "agent_id")
        print_json({name: getattr(result, name) for name in names})
    if result.status == "paused":
        explain_pause(args.config, result.session_id or "", result.calls)
        return PAUSED
    return 0
