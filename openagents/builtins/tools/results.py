"""Lets a model read again what was cut or cleared from its conversation."""

from collections.abc import Sequence
from functools import partial

from anyio.to_thread import run_sync

from openagents import Attachment, Context, Host, Message, ToolError, tool
from openagents.builtins.tools.paging import Offset
from openagents.journal.reader import parse
from openagents.journal.records import Result, as_text

TURNS_AT_A_TIME = 20


@tool(name="read_result", read_only=True)
class ReadResult:
    """Read an earlier tool result that was cut or cleared from this conversation, a page at a time.

    Args:
        page_chars: The most characters in one page.
    """

    def __init__(self, host: Host, page_chars: int = 8000) -> None:
        self._host, self.page_chars = host, max(page_chars, 1)

    async def invoke(self, context: Context, call_id: str = "", offset: Offset = 0) -> str | list[str | Attachment]:
        """
        Args:
            call_id: The id that stands in place of the result. By default, the latest result that needs paging.
        """
        text, attachments = await self._find(context, call_id)
        if offset > len(text):
            raise ToolError(f"offset {offset} is past the end: there are {len(text)} characters.")
        end = offset + self.page_chars
        note = f"\n[{len(text) - end} more characters. Go on with offset={end}.]" if end < len(text) else ""
        page = text[offset:end] + note
        return [page, *attachments] if attachments and not offset else page

    async def _find(self, context: Context, call_id: str) -> tuple[str, Sequence[Attachment]]:
        """Only results that are in the conversation are served, and as hooks left them."""
        if message := self._among(context.messages, call_id):
            for outcome in context.tool_results:
                if outcome.call_id == message.call_id and _is_cut(message, whole := as_text(outcome["result"])):
                    return whole, message.attachments
            return message.text, message.attachments
        for stop in range(len(context.history), 0, -TURNS_AT_A_TIME):
            for turn in reversed(await context.history.read(max(stop - TURNS_AT_A_TIME, 0), stop)):
                if message := self._among(turn.messages, call_id):
                    return await self._whole(context.session_id or "", turn.run_id, message), message.attachments
        raise ToolError(f"This conversation has no result {call_id or 'that needs paging'}. Use an id that it shows.")

    def _among(self, messages: Sequence[Message], call_id: str) -> Message | None:
        ids = {call.id for message in messages for call in message.tool_calls if call.provider_id == call_id}
        for message in reversed(messages):
            is_wanted = message.call_id in (call_id, *ids) if call_id else len(message.text) > self.page_chars + 100
            if message.role == "tool" and is_wanted:
                return message
        return None

    async def _whole(self, session_id: str, run_id: str, message: Message) -> str:
        for record in await run_sync(partial(self._host.store.read, session_id, run_id=run_id, kind=Result.kind)):
            result = parse(record, Result)
            if result.call.id == message.call_id and _is_cut(message, whole := as_text(result.result)):
                return whole
        return message.text


def _is_cut(message: Message, whole: str) -> bool:
    return not message.is_error and len(whole) > len(message.text) and message.text[:20] == whole[:20]
