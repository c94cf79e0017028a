"""`run`, `chat`, `resume` and `attach`."""

import os
import sys
import time
from argparse import Namespace
from collections.abc import AsyncIterator, Sequence
from contextlib import redirect_stdout, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import anyio

from openagents import (
    Attachment,
    ConfigError,
    Event,
    OpenAgentsError,
    Run,
    RunResult,
    Runtime,
    SessionInfo,
    SessionPaused,
    ToolCall,
)
from openagents.attachments import checked_attachment
from openagents.cli import closing, deciding
from openagents.cli.attending import LOOK_S, Attendant, own_calls
from openagents.cli.common import (
    call_line,
    command_line,
    existing,
    explain_pause,
    explain_settling,
    load,
    note,
    print_json,
    report,
    standing,
)
from openagents.cli.process import tune_for_one_turn
from openagents.cli.signals import Drain, draining
from openagents.display.streaming import files_note, print_events, print_sources
from openagents.display.text import brief, exact, waiting_for
from openagents.errors import suggest
from openagents.journal.reader import RunLog

PAUSED = 3
CHAT_WAIT_S = 5
"""Seconds that `chat` stays with a waiting run before it prompts again. The run still wakes there."""
MAX_INPUT_CHARS = 16_000_000
"""Characters of a message from standard input."""
MAX_FILE_BYTES = 50 * 2**20
"""Bytes of an attached file."""


def run(args: Namespace) -> int:
    if args.owns_process:
        tune_for_one_turn()
    runtime = Runtime(load(args.config))
    agent_id = _agent_id(runtime, args.agent)
    text = sys.stdin.read(MAX_INPUT_CHARS + 1) if args.text == "-" else args.text
    if len(text) > MAX_INPUT_CHARS:
        raise ConfigError(f"A message may have {MAX_INPUT_CHARS:,} characters at most. Let a tool read the file.")
    if not (text.strip() or args.attach):
        raise ConfigError("The message is empty. Give some text.")
    request = {"input_text": text.removesuffix("\n"), "attachments": [*map(_file, args.attach)], "agent_id": agent_id}
    return draining(runtime, args, lambda drain: _turn(runtime, args, drain, **request))


def _file(name: str) -> Attachment:
    path = os.path.expanduser(name)
    try:
        if os.path.exists(path) and not os.path.isfile(path):
            raise ConfigError(f'"{name}" cannot be attached, since it is not a file. Name a file.')
        if os.path.getsize(path) > MAX_FILE_BYTES:
            raise ConfigError(f'"{name}" is over {MAX_FILE_BYTES:,} bytes, too large to attach. Let a tool read it.')
        return checked_attachment(Attachment.from_file(path))
    except OSError as error:
        raise ConfigError(f'"{name}" cannot be attached: {error.strerror}. Check the path.') from None


def resume(args: Namespace) -> int:
    deciding.check_options(args)
    if args.abandon:
        return closing.abandon(args)
    runtime = Runtime(load(args.config))

    async def work(drain: Drain) -> int:
        info = await existing(runtime, args.session)
        log = RunLog(await runtime.records(args.session))
        external_ids = {call_id for call_id, pending in log.gated.items() if pending.external}
        external_ids |= {call.id for call in info.calls if call.external}
        decisions = deciding.from_options(args, _in_time(info.calls) or info.calls, external_ids)
        if info.status in ("paused", "unfinished") and log.closing and not decisions:
            return await closing.finish(runtime, args, log)
        if info.status == "completed" and not (decisions or info.background):
            note("That run has already finished, so nothing was done. Its answer was:")
        return await _turn(runtime, args, drain, decisions=decisions)

    return draining(runtime, args, work)


def _in_time(calls: Sequence[ToolCall]) -> list[ToolCall]:
    return [call for call in calls if call.expires_at is None or call.expires_at > time.time()]


def attach(args: Namespace) -> int:
    async def follow() -> int:
        async with Runtime(load(args.config, store_only=True)) as runtime:
            await existing(runtime, args.session)
            run = await runtime.attach(args.session, args.run)
            await print_events(_through_waits(runtime, run), None if args.json else sys.stdout, sys.stderr)
            return _conclude(replace(await run.result(), session_id=args.session), args)

    return anyio.run(follow)


async def _through_waits(runtime: Runtime, run: Run[Any]) -> AsyncIterator[Event]:
    """This runtime lacks the agents, so it leaves the waking to other processes."""

    async def look() -> SessionInfo | None:
        info = await runtime.session(run.session_id)
        return info if info and info.run_id == run.run_id else None

    after = None
    while True:
        before = await look()
        async with run.events(after) as events:
            async for event in events:
                after = event.cursor
                yield event
        while (info := await look()) == before and info and info.status == "waiting":
            await anyio.sleep(LOOK_S)
        if info == before:
            return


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
        info = await runtime.session(args.session)
        if info and info.status == "unfinished":
            note("Its last run has not finished. A new message closes it, and `openagents resume` continues it.")
        if info and info.status == "waiting":
            note(f"Its last run waits {waiting_for(info.wakes_at, info.waits_for)}.")
        attendant = Attendant(runtime, args, drain, sys.stdout)
        status = await attendant.attend(partial(_converse, runtime, args, agent_id, drain, attendant), is_chat=True)
        return drain.status or status

    return draining(runtime, args, work)


async def _converse(runtime: Runtime, args: Namespace, agent_id: str, drain: Drain, attendant: Attendant) -> int:
    status = 0
    files: list[Attachment] = []
    while True:
        text = None
        if not (calls := own_calls(await attendant.catch_up())):
            if (text := await drain.asking(partial(_message, drain))) is None:
                return status
            info = await attendant.catch_up()
            if text.strip() == "/decide" and not (calls := info.calls if info else []):
                note("No call awaits a decision.")
                continue
            if text.split()[0] == "/attach":
                _add_file(files, text.strip().removeprefix("/attach").strip())
                continue

        request: dict[str, Any] = {"input_text": text, "attachments": files, "agent_id": agent_id}
        if calls:
            request = {"decisions": await drain.asking(partial(deciding.from_person, calls, drain))}
            if request["decisions"] is None and text:
                return status
            if request["decisions"] is None:
                explain_pause(args.config, args.session, calls)
                return PAUSED
        try:
            if text and text.strip() in ("/undo", "/retry"):
                request, own_status = await _take_back(runtime, args.session, agent_id, text.strip(), drain)
                status = own_status or status
            elif "input_text" in request:
                files = []
            if request:
                async with closing.telling_of_undo(runtime, args.session, is_new="input_text" in request):
                    result = await attendant.send(metadata=dict(args.metadata), max_wait_s=CHAT_WAIT_S, **request)
                if result:
                    _print_rest_of_answer(result, args)
        except OpenAgentsError as error:
            if isinstance(error, SessionPaused):
                _explain_refusal(args, error)
            else:
                report(error)
            status = 1


def _add_file(files: list[Attachment], name: str) -> None:
    if not name:
        note("Give the path of a file, as in /attach sales.csv")
        return
    try:
        files.append(_file(name.strip("\"'")))  # a terminal quotes the path of a file that is dropped on it
        note(f'"{exact(files[-1].name)}" will go with your next message.')
    except ConfigError as error:
        report(error)


async def _take_back(
    runtime: Runtime, session_id: str, agent_id: str, command: str, drain: Drain
) -> tuple[dict[str, Any], int]:
    """`/undo` and `/retry`. Gives the run to begin, if any, and an exit status."""
    turns = await runtime.transcript(session_id)
    if command == "/undo" and await _has_undos_left(runtime, session_id, len(turns)):
        calls = await runtime.rewind(session_id, len(turns), undo=True)
        note(f"No turn was dropped, since calls of one that is gone had yet to be undone.\n{closing.account(calls)}")
        return {}, 0 if calls.undone else closing.STANDING
    while turns and turns[-1].brings_outcomes:  # it goes with the user's turn before it
        turns.pop()
    if not turns:
        note(f"There is no turn to {command[1:]}.")
        return {}, 0
    last = len(turns) - 1
    sent = RunLog(await runtime.records(session_id, turns[-1].run_id)).begin.message
    again = {"input_text": sent.text, "attachments": sent.attachments, "agent_id": agent_id}
    took_back = f'Took back "{brief(sent.text, 60)}".'
    foreseen = await runtime.rewind(session_id, last, undo=True, dry_run=True)
    if command == "/retry":
        kept = await runtime.rewind(session_id, last, dry_run=True)
        undoes: bool | None = bool(kept.undone)  # an unfinished atomic run leaves no choice
        if foreseen.undone and not undoes:
            note(closing.listing("The retry may repeat these calls, which can be undone:", foreseen.undone))
            undoes = await drain.asking(partial(deciding.wants_undo, drain))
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
    if info is None or info.status in ("paused", "waiting", "unfinished"):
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


async def _turn(runtime: Runtime, args: Namespace, drain: Drain, **request: Any) -> int:
    attendant = Attendant(runtime, args, drain, None if args.json else sys.stdout)

    async def send() -> RunResult[Any] | None:
        async with closing.telling_of_undo(runtime, args.session, is_new="input_text" in request):
            return await attendant.send(metadata=dict(args.metadata), **request)

    try:
        with redirect_stdout(sys.stderr):  # what a tool prints is no part of the answer
            result = await attendant.attend(send)
    except SessionPaused as error:
        _explain_refusal(args, error)
        return 1
    if result is None:
        return drain.status
    if result.status == "completed" and args.session is not None and (info := await runtime.session(args.session)):
        for call in info.in_doubt:
            note(f"The outcome of {call_line(call)} (id {call.id}) is unknown.")
        explain_settling(args.config, args.session, [call.id for call in info.in_doubt])
    return _conclude(result, args)


def _explain_refusal(args: Namespace, error: SessionPaused) -> None:
    if error.calls:
        note("error: the message was not sent.")
        explain_pause(args.config, error.session_id, error.calls)
    else:
        note(f"error: the message was not sent, since the run waits {waiting_for(error.wakes_at, error.waits_for)}.")
        note(f"Send it afterwards, or end that run with: {command_line('stop', args.config, error.session_id)}")


def _conclude(result: RunResult[Any], args: Namespace) -> int:
    if args.json:
        names = ("output", "status", "session_id", "run_id", "usage", "calls", "agent_id")
        waits = ("wakes_at", "waits_for") if result.wakes_at is not None or result.waits_for else ()
        rest = [name for name in ("citations", "attachments") if getattr(result, name)]
        print_json({name: getattr(result, name) for name in (*names, *waits, *rest)})
    else:
        _print_rest_of_answer(result, args)
    if result.status == "paused":
        explain_pause(args.config, result.session_id or "", result.calls)
        return PAUSED
    return 0


def _print_rest_of_answer(result: RunResult[Any], args: Namespace) -> None:
    print_sources(result, sys.stdout if isinstance(result.output, str) else sys.stderr)  # JSON must stay JSON
    if result.attachments and args.session is not None:
        page = command_line("trace", args.config, args.session)
        note(f"{files_note(result)} For a page that does, run: {page} --html answer.html")
    elif result.attachments:
        note(f"{files_note(result)} With --json, the output has the data.")
