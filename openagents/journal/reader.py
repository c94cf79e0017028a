"""The one reader: turns records into a run's messages, usage, status and call outcomes."""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import MISSING, fields, is_dataclass
from functools import cache
from types import UnionType
from typing import Any, Literal, TypeVar, cast, get_args, get_origin

from openagents.errors import LimitExceeded, Refused, StoreError
from openagents.journal import records as kinds
from openagents.journal import upgrade
from openagents.journal.ledger import Ledger
from openagents.journal.records import (
    CLOSING_KEY,
    ENCRYPTED_PREFIX,
    FORMAT,
    NOTICE_KEY,
    Amendment,
    Ask,
    Begin,
    Boundary,
    Cancelled,
    Closing,
    Decision,
    Delivery,
    Effect,
    End,
    Entry,
    Failure,
    Finish,
    Handoff,
    Inject,
    Memo,
    Metadata,
    Notified,
    Part,
    Partial,
    Pending,
    Result,
    Sample,
    Settlement,
    Snapshot,
    Start,
    Steer,
    Stop,
    Suspended,
    Undoing,
    UndoReport,
    Void,
    Wait,
    as_told,
    parent_keys,
    sentence_on,
)
from openagents.journal.records.places import attachment, fill_in
from openagents.journal.values import as_text
from openagents.messages import Attachment, Message, ToolCall, Turn, Usage, well_formed
from openagents.records import Record, Status

E = TypeVar("E", bound=Entry)
KINDS: dict[str, Any] = {kind.kind: kind for kind in vars(kinds).values() if hasattr(kind, "kind")}
KINDS[upgrade.TRIM] = Memo
BUILDERS: dict[type, Callable[..., Any]] = {ToolCall: upgrade.tool_call, Usage: upgrade.usage, Attachment: attachment}
MAX_TIME = 1e11  # as a Unix time, the year 5138
UNKNOWN = "This call was interrupted after it started: its outcome is unknown. Check before you repeat it."
CUT_SHORT = "This call was stopped while it waited."
INTERRUPTED = "[This turn was interrupted before it finished.]"


def parse(record: Record, expected: type[E]) -> E:
    """A record as its type. Raises `StoreError` if it is damaged, or of a later release."""
    try:
        data = _from_json(record.data)
        if data.get("format", FORMAT) > FORMAT:
            raise StoreError(f"This session has the newer format {data['format']}. Upgrade openagents to open it.")
        upgrade.rename_fields(data)
        upgrade.trim_as_memo(record.kind, data)
        entry = decoder(KINDS[record.kind])(data)
        if not (isinstance(entry, expected) and _is_sound(entry)):
            raise ValueError("it is out of place, or holds what no release has written")
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
        if str(record.data).startswith(ENCRYPTED_PREFIX):
            raise StoreError("This session is encrypted. Open it with the store that wrote it, and its key.") from None
        raise _corrupt(record.position) from error
    entry.position = record.position
    return entry


def _from_json(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:  # an integer too long for Python to read stays text, as `through_json` leaves it
        return json.loads(text, parse_int=lambda digits: digits if len(digits) > 4300 else int(digits))


def _corrupt(position: int) -> StoreError:
    return StoreError(f"Record {position} of this session is corrupt. Restore a backup.")


def _is_sound(entry: Entry) -> bool:
    """Checks what the engine itself put in a record, and so relies on. It may raise instead."""
    if not (0 < entry.at < MAX_TIME and 0 <= getattr(entry, "ms", 0) < MAX_TIME and getattr(entry, "key", True)):
        return False
    if isinstance(entry, Finish | Delivery) and (state := entry.state):
        json.dumps({**state.get("set", {})}, allow_nan=False)
        set(state.get("removed", ()))
    if isinstance(entry, Boundary) and entry.memo_turns:
        sum(entry.memo_turns.values())
    if sample := getattr(entry, "sample", None):
        sum(sample.largest.values())
    match entry:
        case Begin():
            return isinstance(entry.result_chars, int) and isinstance(entry.state_turn, int | None)
        case End():
            return entry.status in ("completed", "closed") and isinstance(entry.state_turn, int | None)
        case Snapshot():
            return bool(json.dumps({**entry.snapshot}, allow_nan=False))
        case Memo():
            return isinstance(entry.value, dict)
        case Pending():
            return isinstance(entry.given, dict)
        case Wait() | Suspended():
            return 0 <= (entry.due or 0) < MAX_TIME
        case Settlement():
            return "result" in dict(entry.answer) or isinstance(entry.answer["error"], str)
        case Metadata():
            return isinstance(entry.metadata, dict)
        case Failure():
            return isinstance(entry.fields, dict) and "builtins:Exception" in entry.types
        case Inject():
            return isinstance(entry.view, dict) and all(map(_is_history_part, entry.history or ()))
    return True


def _is_history_part(part: Any) -> bool:
    match part:
        case ["turns" | "messages" | "kept", int(start), int(stop)]:
            return 0 <= start <= stop
        case ["turn", turn]:
            return bool(Turn(**{**turn, "messages": [*map(stored_message, turn["messages"])]}))
        case ["message", message]:
            return bool(stored_message(message))
        case ["value", _]:
            return True
    return False


def stored_message(data: dict[str, Any]) -> Message:
    """One that a memory chose, whose files may be only named."""
    if files := data.get("attachments"):
        data = {**data, "attachments": [*map(decoder(Attachment), files)]}
    return Message.parse(data)


@cache
def decoder(kind: Any) -> Callable[[Any], Any]:
    """Lenient about values, since plugins supplied them, and about unknown keys, which later releases may add."""
    if isinstance(kind, UnionType):
        inner = decoder(get_args(kind)[0])
        return lambda value: None if value is None else inner(value)
    if get_origin(kind) in (list, Sequence):
        item = decoder(get_args(kind)[0])
        return lambda values: [*map(item, values)]
    if isinstance(kind, type) and is_dataclass(kind):
        decoders = {each.name: decoder(cast(Any, each.type)) for each in fields(kind)}
        if kind is Attachment:
            decoders["place"] = list
        required = {each.name for each in fields(kind) if each.default is each.default_factory is MISSING}
        build = BUILDERS.get(kind, kind)
        return lambda data: build(
            **{
                key: decoders[key](x)
                for key, x in data.items()
                if key in required or (key in decoders and x is not None)
            }
        )
    if kind is str or get_origin(kind) is Literal:
        return as_text
    return (lambda number: number + 0) if kind in (int, float) else lambda value: value


def class_name(kind: type) -> str:
    return f"{kind.__module__}:{kind.__qualname__}"


def as_turn(run_id: str, end: End) -> Turn:
    return Turn(end.input, end.output, end.messages, run_id, end.agent_id, end.status, end.brings_outcomes)


def as_history(run_id: str, end: End) -> Turn:
    """The turn for later ones to see: an input that a server would not take is left out."""
    turn = as_turn(run_id, end)
    if end.input_fault and turn.messages:
        if end.input_fault == "size":
            turn.input = f"[A message of {len(end.input)} characters is left out: it was too large.] {end.input[:100]}"
        why = "\n[Its attachments are left out: the model's server refused them, so they cannot be shown.]"
        turn.messages = [Message("user", turn.input + why * bool(turn.messages[0].attachments)), *turn.messages[1:]]
    return turn


class RunLog:
    """What one run's records say.

    `latest` is its last entry, amendments apart. With a `closing`, it will never go on.
    `effects` are by key. A resume may not reach those in `optional`: questions, and what followed something voided.
    """

    def __init__(self, records: Sequence[Record]) -> None:
        self.records = list(records)
        self.turn = records[0].turn
        self.run_id = records[0].run_id
        self.begin = parse(records[0], Begin)
        self.entries = [self.begin, *(parse(record, Entry) for record in records[1:])]
        self.latest = next(entry for entry in reversed(self.entries) if not isinstance(entry, Amendment))
        self.end = self.latest if isinstance(self.latest, End) else None
        if self.end:
            fill_in(self.end.messages, self.entries)
        self.closing = next((entry for entry in reversed(self.entries) if isinstance(entry, Closing)), None)
        self.decisions = {decision.call_id: decision for decision in self.of(Decision)}
        self.gated = {each.call.id: each for each in sorted(self.of(Pending), key=lambda pending: pending.order)}
        for settlement in self.of(Settlement) if self.gated else ():
            for call_id, pending in self.gated.items():
                if pending.position < settlement.position:
                    took_effect = "result" in settlement.answer
                    self.gated[call_id] = pending.after_settling(settlement.call.id, took_effect=took_effect)
        self.effects: dict[str, Effect] = {}
        self.optional: set[str] = set()
        keys = {part.key for part in self.of(Part)}
        self.optional.update(key for key in keys if key.startswith(f"{NOTICE_KEY}/"))
        for entry in self.entries:
            if isinstance(entry, Decision) and entry.call_id not in self.gated:
                raise _corrupt(entry.position)
            if isinstance(entry, Void):
                if entry.key not in keys:
                    raise _corrupt(entry.position)
                self._void(entry)
            elif isinstance(entry, Stop):
                entry.cancelled |= upgrade.stop_was_cancelled(vars(entry))
            elif isinstance(entry, Part):
                if isinstance(entry, Pending) and not entry.agent_id:
                    above = (self.effects[key] for key in parent_keys(entry.key) if key in self.effects)
                    entry.agent_id = upgrade.agent_of_pending(above, self.begin)
                if isinstance(entry, Pending) and entry.question:
                    self.optional.add(entry.key)
                effect = self.effects.setdefault(entry.key, Effect(entry.key, entry.label, entry.forked))
                effect.add(entry)
                if isinstance(entry, Result) and entry.error is not None and entry.outcome == "succeeded":
                    entry.outcome = upgrade.outcome_of_error(entry, effect, self.decisions.get(entry.call.id))

    def _void(self, void: Void) -> None:
        if effect := self.effects.get(void.key):
            for kind in effect.parts.keys() & ({Start} if void.start else {Ask, Failure, Cancelled}):
                voided = effect.parts.pop(kind)
                effect.outcome = None if effect.outcome is voided else effect.outcome
                if not void.start:
                    later = (each for each in self.effects.values() if each.parts and each.position > voided.position)
                    self.optional.update(each.key for each in later)
            if not effect.parts:
                del self.effects[void.key]

    def of(self, kind: type[E]) -> Iterator[E]:
        """Its entries of one kind. `entries`, `begin`, `end`, `status` and `undecided` are attributes."""
        return (entry for entry in self.entries if isinstance(entry, kind))

    @property
    def undecided(self) -> list[ToolCall]:
        if self.end or self.closing:
            return []
        waiting = (each for each in self.gated.values() if each.call.id not in self.decisions)
        return [each.shown() for each in waiting if not self.effects[each.key].outcome]

    @property
    def unnotified(self) -> list[Pending]:
        """The undecided calls that `on_pending` has yet to be told of."""
        told = {each.call_id for each in self.of(Notified)}
        return [self.gated[call.id] for call in self.undecided if self.gated[call.id].notifies and call.id not in told]

    @property
    def waits(self) -> Suspended | None:
        """What the run waits for, if it is waiting or paused."""
        if self.end or self.closing or not (isinstance(self.latest, Suspended) or self.undecided):
            return None
        latest = next((entry for entry in reversed(self.entries) if isinstance(entry, Suspended)), None)
        return latest if latest and latest.has_waits else None

    @property
    def wakes_at(self) -> float | None:
        times = [self.waits.due if self.waits else None, *(call.expires_at for call in self.undecided)]
        return min(filter(None, times), default=None)

    @property
    def refuses_messages(self) -> bool:
        """A run that waits only to repeat a call in doubt is closed by a new message instead."""
        return bool(self.waits) or any(not self.gated[call.id].only_repeats for call in self.undecided)

    @property
    def was_refused(self) -> bool:
        """Whether a hook refused the run, and has let no reply through since."""
        for entry in reversed(self.entries):
            if isinstance(entry, Ask) and entry.is_outermost:
                return False
            if isinstance(entry, Stop) and entry.failure and class_name(Refused) in entry.failure.types:
                return True
            if isinstance(entry, Stop) and upgrade.stop_was_refusal(entry):
                return True
        return False

    @property
    def met_shared_limit(self) -> bool:
        """Whether a limit that runs share, such as a budget, ended its latest attempt."""
        failure = stops[-1].failure if (stops := [*self.of(Stop)]) else None
        return bool(failure and class_name(LimitExceeded) in failure.types and failure.fields.get("is_shared"))

    @property
    def agent_id(self) -> str:
        """The agent that has the run now."""
        return [self.begin.agent_id, *(handoff.agent_id for handoff in self.of(Handoff) if not handoff.owner)][-1]

    def boundary(self) -> Boundary:
        """What the session hands on, as this run has left it so far."""
        boundary = Boundary(**self.begin.handed_on())
        for handoff in self.of(Handoff):
            if not handoff.owner:
                boundary.hand_to(handoff)
        for change in self.of(Metadata):
            boundary.metadata = change.metadata or None
        for entry in self.entries:
            entry.hand_on(boundary)
        return boundary

    @property
    def closing_report(self) -> UndoReport | None:
        """What was undone as the run was closed, if that was asked for."""
        effect = self.effects.get(CLOSING_KEY)
        return effect.get(UndoReport) if effect else None

    def is_in_undoing(self, key: str) -> bool:
        """Whether the effect is an undo or inside one, and so was no model's or pattern's choice."""
        return any(Undoing in self.effects[above].parts for above in parent_keys(key) if above in self.effects)

    @property
    def status(self) -> Status:
        if self.end:
            return self.end.status
        if self.undecided:
            return "paused"
        return "waiting" if self.waits else "unfinished"

    def usage(self) -> Usage:
        """What the run has spent."""
        return Ledger(self.entries).total

    def sample(self, owner: str) -> Sample | None:
        """The latest one, of the run or of the sub-agent whose key is `owner`."""
        samples = [ask.sample for ask in self.of(Ask) if ask.key.rpartition("/")[0] == owner]
        return samples[-1] if samples else None

    def as_turn(self) -> Turn:
        output, messages = (self.end.output, self.end.messages) if self.end else (None, self.messages_so_far())
        begin = self.begin
        return Turn(
            begin.message.text, output, messages, self.run_id, self.agent_id, self.status, begin.brings_outcomes
        )

    def messages_so_far(self) -> list[Message]:
        """An unfinished run's messages, well formed, without running its pattern."""
        messages = [self.begin.message]
        announced = set[str]()
        partial = ""
        undo_notes: list[Message] = []
        for entry in self.entries:
            if isinstance(entry, Partial):
                partial = entry.text + "\n"
            elif isinstance(entry, Steer | Delivery):
                messages += entry.messages()
            elif isinstance(entry, UndoReport) and entry.key != CLOSING_KEY and (note := entry.note):
                undo_notes.append(Message("user", note))
                messages.append(undo_notes[-1])
            if not (isinstance(entry, Part) and entry.key.count("/") == 1 and (effect := self.effects.get(entry.key))):
                continue
            if isinstance(entry, Ask) and entry.kept and effect.outcome is entry:
                is_shown = entry.reply.tool_calls or not entry.private
                messages += [*entry.prompt, entry.reply.as_message()] if is_shown else []
                announced.update(call.id for call in entry.reply.tool_calls)
                partial = ""
            elif isinstance(entry, Pending | Start | Result):
                if entry.call.id not in announced:
                    announced.add(entry.call.id)
                    call = as_told(entry.call, entry.asked) if isinstance(entry, Start) else entry.call
                    messages.append(Message("assistant", tool_calls=[call]))
                if isinstance(entry, Result):
                    messages.append(entry.message(self.begin.result_chars))
                elif effect.get(Start) is entry and not effect.get(Result):
                    # If it has been settled since, a note with the next turn's input says so.
                    text = self.interruption_of(entry)
                    messages.append(Message("tool", text, call_id=entry.call.id, is_error=True))
        brings_news = self.begin.brings_outcomes or self.begin.standing or self.begin.undone
        has_begun = len(messages) > 1 or any(isinstance(entry, Ask | Start) for entry in self.entries)
        if self.met_shared_limit and not (has_begun or brings_news):
            return []  # its sender was turned away, and may well have sent it again
        if self.was_refused:
            # What a guardrail refused must not reach the model later, as history.
            acts = [
                message
                for message in messages[1:]
                if message.tool_calls or message.role == "tool" or message in undo_notes
            ]
            messages = [messages[0], *acts] if acts else []
            partial = ""
        elif messages[-1].role == "assistant" and not messages[-1].tool_calls:
            partial = f"{messages.pop().text}\n{partial}"
        ending = partial + INTERRUPTED
        if (report := self.closing_report) and (note := report.note):
            ending += f"\n{note}"
        return well_formed([*messages, Message("assistant", ending)]) if messages else []

    def was_waiting_in(self, key: str) -> bool:
        """Whether a wait inside this effect has not ended."""
        inside = (effect for effect in self.effects.values() if effect.key.startswith(f"{key}/"))
        return any(effect.get(Wait) and not effect.outcome for effect in inside)

    def interruption_of(self, start: Start) -> str:
        """What the model is told of a call that has no result."""
        text = UNKNOWN
        if self.was_waiting_in(start.key):
            text = CUT_SHORT if start.read_only else f"{CUT_SHORT} Whatever it did before that stands."
        return text + self.calls_inside(start.key)

    def calls_inside(self, key: str) -> str:
        """Sentences on the calls that an unfinished tool or sub-agent made, lest the model repeat or count on them."""
        standing: list[ToolCall] = []
        failed: list[ToolCall] = []
        unknown: list[ToolCall] = []
        undone = {call.id for report in self.of(UndoReport) for call in report.undone}  # a note tells of those
        for effect in (each for each in self.effects.values() if each.key.startswith(f"{key}/")):
            start = effect.get(Start)
            result = effect.get(Result)
            if start and (start.undoes or start.call.id in undone):
                continue
            if result and result.outcome in ("succeeded", "withheld"):
                standing.append(as_told(result.call, start.asked if start else None))
            elif start and result and result.outcome != "unknown":
                failed.append(as_told(start.call, start.asked))
            elif start:
                unknown.append(as_told(start.call, start.asked))
        return (
            sentence_on("It had already made these calls, whose effects stand", standing)
            + sentence_on("These calls failed", failed)
            + sentence_on("The outcome of these is unknown", unknown)
        )
