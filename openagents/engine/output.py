"""Turns a pattern's answer into the run's output: checked, passed through hooks, and last of the messages."""

from dataclasses import replace
from typing import Any

from openagents.citations import moved_citations
from openagents.context import as_messages
from openagents.engine.run import AgentRun
from openagents.errors import OutputError, Retry, misplaced_retry
from openagents.journal.records import Answer, Void
from openagents.journal.values import as_text, through_json
from openagents.messages import Citation, Message, unsaid


async def checked_answer(run: AgentRun, content: Any) -> Any:
    _refuse_incomplete(run, content)
    try:
        checked = _checked(run, content)
        text = draft = _as_text(run, content)
        output = checked
        if "on_output" in run.hooks:
            before = _as_text(run, checked)  # a hook may edit it in place
            output = await run.hooks.apply("on_output", checked, run.context)
            if (after := _as_text(run, output)) != before:
                text = after
                run.is_off_type = not _fits(run, text)
    except Retry as error:
        raise misplaced_retry("on_output") from error
    except (ValueError, RecursionError) as fault:
        raise OutputError(f'The answer of the pattern "{run.agent.pattern.name}" is invalid: {fault}') from fault
    messages = as_messages(run.context.messages)
    said = messages[-1] if messages and _is_answer(messages[-1]) else Message("assistant")
    if text != draft:  # earlier drafts may hold what the hook took out
        messages = [message for message in messages if not _is_answer(message)]
    if not (messages and _is_answer(messages[-1])):
        messages.append(_reworded(said, text, is_same_answer=text == draft))
    elif messages[-1].text != text:
        messages[-1] = _reworded(said, text, is_same_answer=text == draft)
    unmatched = messages[1:] if run.interjected else []
    for message in run.interjected:  # whatever the pattern tidied away, even if it reads like another message
        if message in unmatched:
            unmatched.remove(message)
        else:
            messages.insert(-1, message)
    if not run.key:
        messages[-1] = _with_sub_agents_findings(run, messages[-1])
    run.context.messages[:] = messages
    if not run.key:
        run.events.answer(text, output)
    elif run.events.wants("agent.delta") and not run.is_private_to_parents and (rest := unsaid(text, run.said)):
        run.events.emit_for_sub_agent("agent.delta", {"text": rest}, run.key)
    return output


def _with_sub_agents_findings(run: AgentRun, answer: Message) -> Message:
    """With the sources and images that it lacks, and that no hook may have withheld."""
    theirs = [entry for entry in run.journal.entries if isinstance(entry, Answer) and not entry.private]
    if not theirs:
        return answer
    files = [*answer.attachments, *(file for entry in theirs for file in entry.attachments)]
    images = {(file.url, file.data): file for file in files}
    citations = [*answer.citations, *_other_sources(answer, theirs)]
    return replace(answer, citations=citations or (), attachments=[*images.values()] or ())


def _other_sources(answer: Message, theirs: list[Answer]) -> list[Citation]:
    """Which of its words they back is unknown."""
    found = {(each.url, each.title, each.text): each for entry in theirs for each in entry.citations}
    for each in answer.citations:
        found.pop((each.url, each.title, each.text), None)
    return [replace(each, start=None, end=None) for each in found.values()]


def _reworded(said: Message, text: str, *, is_same_answer: bool) -> Message:
    citations = moved_citations(said.citations, said.text, text, keep_all=is_same_answer)
    is_whole = is_same_answer or said.text.strip() in text  # or else an image may show what the hook took out
    return Message("assistant", text, attachments=said.attachments if is_whole else (), citations=citations)


def _checked(run: AgentRun, content: Any) -> Any:
    if run.output is None:
        return content
    ask = run.last_ask
    if ask and ask.key in run.replay.recorded and isinstance(content, str) and content == ask.reply.text:
        return run.output.parse_recorded(content)
    return run.output.parse(content)


def _fits(run: AgentRun, text: str) -> bool:
    try:
        _checked(run, text)
    except Exception:  # a validator may fail in any way on what was never meant for it
        return False
    return True


def _as_text(run: AgentRun, value: Any) -> str:
    return run.output.as_text(value) if run.output else as_text(through_json(value))


def _refuse_incomplete(run: AgentRun, content: Any) -> None:
    if run.last_ask is None or (reply := run.last_ask.reply).complete:
        return
    if content is None or (isinstance(content, str) and content.strip() == reply.text.strip()):
        run.journal.add(Void(key=run.last_ask.key))  # so that resuming asks again
        cut = "cut at the token limit. Raise llm.max_tokens if it is set, or else shorten the input,"
        why = cut if reply.finish_reason == "length" else "a refusal. Rephrase"
        text = "" if run.last_ask.private else reply.text
        raise OutputError(f"The model's reply was {why} and try again.", text=text, finish_reason=reply.finish_reason)


def _is_answer(message: Message) -> bool:
    return message.role == "assistant" and not message.tool_calls
