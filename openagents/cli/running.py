"""`run`, `chat`, `resume` and `attach`."""

import os
import sys
from argparse import Namespace
from collections.abc import Awaitable, Callable
from contextlib import redirect_stdout, suppress
from typing import Any

import anyio

from openagents import ConfigError, OpenAgentsError, RunResult, Runtime, SessionPaused
from openagents.cli import deciding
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
from openagents.cli.signals import Drain
from openagents.display.streaming import print_events, relay
from openagents.display.text import brief, exact
from openagents.errors import suggest
from openagents.journal.reader import RunLog

PAUSED = 3
MAX_INPUT_CHARS = 16_000_000


def run(args: Namespace) -> int:
    runtime = Runtime(load(args.config))
    agent_id = _agent_id(runtime, args.agent)
    text = sys.stdin.read(MAX_INPUT_CHARS + 1) if args.text == "-" else args.text
    if len(text) > MAX_INPUT_CHARS:
        raise ConfigError(f"A message may have {MAX_INPUT_CHARS:,} characters at most. Let a tool read the file.")
    if not text.strip():
        raise ConfigError("The message is empty. Give some text.")
    text = text.removesuffix("\n")
    return _draining(runtime, args, lambda _: _turn(runtime, args, input_text=text, agent_id=agent_id))


def resume(args: Namespace) -> int:
    deciding.check_options(args)
    runtime = Runtime(load(args.config, store_only=args.abandon))

    async def work(_: Drain) -> int:
        info = await existing(runtime, args.session)
        if args.abandon:
            return await _abandon(runtime, args)
        gated = RunLog(await runtime.records(args.session)).gated
        decisions = deciding.from_options(args, info.calls, {key for key, each in gated.items() if each.external})
        if info.status == "completed" and not decisions:
            note("That run has already finished, so nothing was done. Its answer was:")
        return await _turn(runtime, args, decisions=decisions)

    return _draining(runtime, args, work)


async def _abandon(runtime: Runtime, args: Namespace) -> int:
    closed = await runtime.abandon(args.session)
    if args.json:
        print_json({"session_id": args.session, "abandoned": closed})
    else:
        print(f'Session "{exact(args.session)}"', "takes new messages again." if closed else "has no unfinished run.")
    return 0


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
                if not decisions:
                    request = await _request(runtime, args.session, agent_id, text or "")
                if request:
                    stream = runtime.stream(session_id=args.session, metadata=dict(args.metadata), **request)
                    await relay(stream, sys.stdout, sys.stderr)
            except OpenAgentsError as error:
                report(error)
                status = 1
        return drain.status or status

    return _draining(runtime, args, work)


async def _request(runtime: Runtime, session_id: str, agent_id: str, text: str) -> dict[str, Any]:
    """The run that a line of `chat` asks for, if any. `/undo` and `/retry` first take back the last turn."""
    if (command := text.strip()) not in ("/undo", "/retry"):
        return {"input_text": text, "agent_id": agent_id}
    if not (turns := await runtime.transcript(session_id)):
        note(f"There is no turn to {command[1:]}.")
        return {}
    sent = RunLog(await runtime.records(session_id)).begin
    calls = await runtime.rewind(session_id, len(turns) - 1, dry_run=command == "/retry")
    note(f'Took back "{brief(sent.message.text, 60)}".' + (f" {standing(calls)}" if calls else ""))
    again = {"input_text": sent.message.text, "attachments": sent.message.attachments, "agent_id": agent_id}
    return again | {"replacing": turns[-1].run_id} if command == "/retry" else {}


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
        with redirect_stdout(sys.stderr):  # what a tool prints is no part of the answer
            result: RunResult[Any] = await relay(runtime.stream(session_id=args.session, **request), answer, sys.stderr)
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


def _draining(runtime: Runtime, args: Namespace, work: Callable[[Drain], Awaitable[int]]) -> int:
    async def main() -> int:
        drain = Drain()
        with drain.listening():
            async with runtime:
                with drain.scope:
                    return await work(drain)
                resume = "" if args.session is None else command_line("resume", args.config, args.session)
                note("The run was interrupted." + (resume and f" Continue it with: {resume}"))
        return drain.status

    return anyio.run(main)
