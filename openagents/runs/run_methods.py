"""The methods of a `Runtime` that run an agent."""

import os
import sys
from collections.abc import Mapping
from contextlib import AbstractAsyncContextManager
from dataclasses import replace
from typing import Any, Generic, Unpack, overload

from typing_extensions import TypeForm, TypeVar

from openagents.concurrency.background import unboxed
from openagents.concurrency.queueing import Admission
from openagents.concurrency.stream import EventStream, open_stream
from openagents.config.build import BuiltAgent
from openagents.errors import (
    ApprovalRequired,
    ConfigError,
    SessionError,
    suggest,
)
from openagents.host import Host
from openagents.journal.reader import parse
from openagents.journal.records import Begin
from openagents.outputs import Form, SchemaOfType
from openagents.protocols import Job
from openagents.records import RunResult
from openagents.runs import reading
from openagents.runs.background import BackgroundCalls
from openagents.runs.executing import Executor
from openagents.runs.handle import Reach, Run
from openagents.runs.options import Decisions, ResumeOptions, RunLimits, RunOptions, checked_job
from openagents.runs.sessions import Sessions

T = TypeVar("T")
Deps = TypeVar("Deps", contravariant=True, default=Any)
Output = TypeVar("Output", covariant=True, default=Any)


class RunMethods(Generic[Deps, Output]):
    _admission: Admission
    _starting: Admission
    _agents: dict[str, BuiltAgent]
    _background_calls: BackgroundCalls
    _executor: Executor
    _host: Host
    _reach: Reach
    _sessions: Sessions

    @overload
    async def run(
        self, input_text: str, *, output_type: None = None, **options: Unpack[RunOptions[Deps]]
    ) -> Output: ...
    @overload
    async def run(self, input_text: str, *, output_type: type[T], **options: Unpack[RunOptions[Deps]]) -> T: ...
    @overload
    async def run(
        self, input_text: str, *, output_type: TypeForm[Form], **options: Unpack[RunOptions[Deps]]
    ) -> Form: ...
    @overload
    async def run(self, input_text: str, *, output_type: object, **options: Unpack[RunOptions[Deps]]) -> Any: ...
    async def run(self, input_text: str, *, output_type: Any = None, **options: Unpack[RunOptions[Deps]]) -> Any:
        """Run one turn and return its output. Raises `ApprovalRequired` if it pauses.

        It waits through the run's sleeps and waits for events. If it is cancelled meanwhile, the run is left waiting.

        Args:
            output_type: Any type that pydantic supports, or a JSON Schema. By default the agent's. `str` is plain text.
            agent_id: Which agent, if there are several.
            session_id: Any string. Without one nothing is stored, unless the run pauses: the pause then names a
                session.
            run_id: Makes a retry safe. Other input under the same id is a `SessionError`, and a run that was closed
                raises `RunClosed`. With no `session_id`, it names a session of its own.
            replacing: The id of an earlier run. It and the later turns are dropped, unless this message is refused.
            last_run_id: The session's `run_id` as you last saw it, or "" if it had no turn. If the session has gone on,
                been rewound or been deleted since, the message is refused with `SessionError`.
            finish_undos: If the caller is cancelled while calls are being undone, finish that first, as `serve` does.
            deps: Your objects, for `context.deps`. They are not stored, so a resume needs them again.
            attachments: Images, PDFs and text files for the input. Chat Completions takes a PDF only as bytes.
            history: Earlier messages that the caller keeps. They are shown after the memory's.
            llm: Replaces the agent's model and its fallbacks. It is not stored, so a resume needs one again.
            limits: Overrides keys of `runtime` for this run. They are stored with it, if they are given at its start.
            metadata: Strings by name, which are added to the session's.
            tools: A `ToolSpec` for each tool that the caller runs itself.
            max_wait_s: For `run_detailed` and `stream`. If the run waits for longer, they give the status "waiting".
            decisions: By call id, in place of `input_text`. For `run_detailed`, `stream` and `start`.
        """
        return _output(await self._submit(self._job(input_text, output_type, options, needs_input=True)))

    @overload
    def run_sync(self, input_text: str, *, output_type: None = None, **options: Unpack[RunOptions[Deps]]) -> Output: ...
    @overload
    def run_sync(self, input_text: str, *, output_type: type[T], **options: Unpack[RunOptions[Deps]]) -> T: ...
    @overload
    def run_sync(
        self, input_text: str, *, output_type: TypeForm[Form], **options: Unpack[RunOptions[Deps]]
    ) -> Form: ...
    @overload
    def run_sync(self, input_text: str, *, output_type: object, **options: Unpack[RunOptions[Deps]]) -> Any: ...
    def run_sync(self, input_text: str, *, output_type: Any = None, **options: Unpack[RunOptions[Deps]]) -> Any:
        """`run` for blocking code, even inside a running loop. An interrupt cancels the run."""
        job = self._job(input_text, output_type, options, needs_input=True)
        self._admission.check_open()
        if self._host._background.is_current or self._admission.is_held_by_this_thread(job.session_id):
            raise SessionError("run_sync would block the event loop that it must wait for. Use `await run(...)`.")
        future = self._host._background.submit(self._submit, job)
        try:
            return _output(unboxed(future))
        finally:
            future.cancel()

    @overload
    async def run_detailed(
        self, input_text: str | None = None, *, output_type: None = None, **options: Unpack[RunOptions[Deps]]
    ) -> RunResult[Output]: ...
    @overload
    async def run_detailed(
        self, input_text: str | None = None, *, output_type: type[T], **options: Unpack[RunOptions[Deps]]
    ) -> RunResult[T]: ...
    @overload
    async def run_detailed(
        self, input_text: str | None = None, *, output_type: TypeForm[Form], **options: Unpack[RunOptions[Deps]]
    ) -> RunResult[Form]: ...
    @overload
    async def run_detailed(
        self, input_text: str | None = None, *, output_type: object, **options: Unpack[RunOptions[Deps]]
    ) -> RunResult[Any]: ...
    async def run_detailed(
        self, input_text: str | None = None, *, output_type: Any = None, **options: Unpack[RunOptions[Deps]]
    ) -> RunResult[Any]:
        """`run`, or with no input `resume`, with usage and messages. A pause is the status "paused"."""
        return await self._submit(self._job(input_text, output_type, options))

    @overload
    def stream(
        self, input_text: str | None = None, *, output_type: None = None, **options: Unpack[RunOptions[Deps]]
    ) -> AbstractAsyncContextManager[EventStream[Output]]: ...
    @overload
    def stream(
        self, input_text: str | None = None, *, output_type: type[T], **options: Unpack[RunOptions[Deps]]
    ) -> AbstractAsyncContextManager[EventStream[T]]: ...
    @overload
    def stream(
        self, input_text: str | None = None, *, output_type: TypeForm[Form], **options: Unpack[RunOptions[Deps]]
    ) -> AbstractAsyncContextManager[EventStream[Form]]: ...
    @overload
    def stream(
        self, input_text: str | None = None, *, output_type: object, **options: Unpack[RunOptions[Deps]]
    ) -> AbstractAsyncContextManager[EventStream[Any]]: ...
    def stream(
        self, input_text: str | None = None, *, output_type: Any = None, **options: Unpack[RunOptions[Deps]]
    ) -> AbstractAsyncContextManager[EventStream]:
        """`run_detailed` as events. Leaving the block early cancels the run.

        Afterwards, `events.result` is the `RunResult`. If an async generator of yours yields from inside the block,
        iterate it under `contextlib.aclosing`.
        """
        job = self._job(input_text, output_type, options)
        return open_stream(lambda listener: self._submit(replace(job, listener=listener)))

    @overload
    async def resume(
        self,
        session_id: str,
        decisions: Decisions | None = None,
        *,
        output_type: None = None,
        **options: Unpack[ResumeOptions[Deps]],
    ) -> Output: ...
    @overload
    async def resume(
        self,
        session_id: str,
        decisions: Decisions | None = None,
        *,
        output_type: type[T],
        **options: Unpack[ResumeOptions[Deps]],
    ) -> T: ...
    @overload
    async def resume(
        self,
        session_id: str,
        decisions: Decisions | None = None,
        *,
        output_type: TypeForm[Form],
        **options: Unpack[ResumeOptions[Deps]],
    ) -> Form: ...
    @overload
    async def resume(
        self,
        session_id: str,
        decisions: Decisions | None = None,
        *,
        output_type: object,
        **options: Unpack[ResumeOptions[Deps]],
    ) -> Any: ...
    async def resume(
        self,
        session_id: str,
        decisions: Decisions | None = None,
        *,
        agent_id: str | None = None,
        run_id: str | None = None,
        deps: Deps | None = None,
        output_type: Any = None,
        llm: Any = None,
        limits: RunLimits | None = None,
        metadata: Mapping[str, str] | None = None,
    ) -> Any:
        """Continue the session's last run and return its output. docs/approvals.md has the forms of a decision.

        If any decision is malformed or cannot be carried out, none is stored. Edited arguments must validate, and pass
        `before_tool` unchanged. A given result passes `after_tool`, and a given error `on_tool_error`.
        """
        options: RunOptions[Deps] = {"agent_id": agent_id, "session_id": session_id, "run_id": run_id, "deps": deps}
        options |= {"decisions": decisions, "llm": llm, "limits": limits, "metadata": metadata}
        return _output(await self._submit(self._job(None, output_type, options)))

    @overload
    async def start(
        self, input_text: str | None = None, *, output_type: None = None, **options: Unpack[RunOptions[Deps]]
    ) -> Run[Output]: ...
    @overload
    async def start(
        self, input_text: str | None = None, *, output_type: type[T], **options: Unpack[RunOptions[Deps]]
    ) -> Run[T]: ...
    @overload
    async def start(
        self, input_text: str | None = None, *, output_type: TypeForm[Form], **options: Unpack[RunOptions[Deps]]
    ) -> Run[Form]: ...
    @overload
    async def start(
        self, input_text: str | None = None, *, output_type: object, **options: Unpack[RunOptions[Deps]]
    ) -> Run[Any]: ...
    async def start(
        self, input_text: str | None = None, *, output_type: Any = None, **options: Unpack[RunOptions[Deps]]
    ) -> Run[Any]:
        """`run_detailed` in a task that this runtime owns. Returns once the run has begun.

        The run executes on the caller's event loop. If the session is busy, this waits its turn, and cancelling that
        wait does not withdraw the message. Repeating it with the same `run_id` or decisions gives the same run.
        """
        if input_text is not None and options.get("session_id") is None and options.get("run_id") is None:
            options["session_id"] = f"run-{os.urandom(12).hex()}"
        job = self._job(input_text, output_type, options)
        self._admission.check_open()
        await self._check_owner(job)
        if input_text is not None and job.run_id is None:
            return await self._reach.detach(job)
        if job.decisions:
            in_background, job.decisions = await self._background_calls.pass_on_decisions(job, self._reach)
            if not job.decisions:
                return in_background[-1]
        # The second of a double click waits for the first to begin, and not for its end.
        async with self._starting.admit(repr((job.session_id, job.run_id)), sys.maxsize):
            if log := await reading.repeated_run(self._sessions, job):
                return Run(self._reach, job.session_id or "", log.run_id, log.begin.nonce, output_type)
            return await self._reach.detach(job)

    @overload
    async def attach(self, session_id: str, run_id: str | None = None, *, output_type: None = None) -> Run[Output]: ...
    @overload
    async def attach(self, session_id: str, run_id: str | None = None, *, output_type: type[T]) -> Run[T]: ...
    @overload
    async def attach(self, session_id: str, run_id: str | None = None, *, output_type: TypeForm[Form]) -> Run[Form]: ...
    @overload
    async def attach(self, session_id: str, run_id: str | None = None, *, output_type: object) -> Run[Any]: ...
    async def attach(self, session_id: str, run_id: str | None = None, *, output_type: Any = None) -> Run[Any]:
        """The handle on a run of any process, by default the session's last. `run_id` may be a background call's.

        With `output_type=Any`, its output is the stored JSON, whatever the agent's type is now.
        """
        try:
            run_id, nonce = await self._sessions.identify(session_id, run_id)
        except SessionError:
            theirs = run_id and await reading.background_session(self._sessions, session_id, run_id)
            if not theirs:
                raise
            session_id = theirs
            run_id, nonce = await self._sessions.identify(session_id, run_id)
        return Run(self._reach, session_id, run_id, nonce, output_type)

    def _agent(self, agent_id: str | None) -> BuiltAgent:
        if agent_id is None and len(self._agents) == 1:
            [agent_id] = self._agents
        if agent_id not in self._agents:
            fault = "This config has several agents: give agent_id." if agent_id is None else f'No agent "{agent_id}".'
            raise ConfigError(f"{fault} {suggest(agent_id or '', self._agents)}")
        return self._agents[agent_id]

    def _job(self, input_text: str | None, output_type: Any, options: RunOptions, needs_input: bool = False) -> Job:
        job = checked_job(input_text, output_type, options, self._sessions.owner, needs_input=needs_input)
        if input_text is not None or job.agent_id is not None:
            job.agent_id = self._agent(job.agent_id).config.id
        if input_text is not None and output_type is None and self._reach.is_remote:  # its workers may lack the type
            own = self._agent(job.agent_id).config.output_schema
            job.output_type = own.kind if isinstance(own, SchemaOfType) else None
        job.is_user = self._sessions.is_user
        return job

    async def _check_owner(self, job: Job) -> None:
        if job.owner and job.session_id is not None:
            await self._sessions.check_owner(job.session_id)

    async def _submit(self, job: Job) -> RunResult[Any]:
        await self._check_owner(job)
        in_background: list[Run[Any]] = []
        if job.decisions:
            self._admission.check_open()
            in_background, job.decisions = await self._background_calls.pass_on_decisions(job, self._reach)
        elif job.input_text is None and job.run_id is None and not self._admission.closed:
            in_background = await self._background_calls.resume_failed(job, self._reach)
        if in_background and not job.decisions:
            return await self._background_calls.result_of(in_background, job)

        result = await self._executor.submit(job)
        if result.status != "waiting" or job.max_wait_s == 0:
            return result
        nonce = parse(result.records[0], Begin).nonce
        run: Run[Any] = Run(self._reach, result.session_id or "", result.run_id, nonce, job.output_type)
        return await run._continue_for(job, result)


def _output(result: RunResult[Any]) -> Any:
    if result.status == "paused":
        pause = ApprovalRequired(result.session_id or "", result.run_id, result.calls)
        pause.usage = result.usage
        raise pause
    return result.output
