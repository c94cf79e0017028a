"""Makes the outline of each request as it is sent."""

import marshal
import time
from collections.abc import Hashable, Iterator, Sequence
from copy import deepcopy
from functools import partial
from itertools import chain
from operator import attrgetter, eq, itemgetter
from typing import TYPE_CHECKING, Any, NamedTuple

from openagents.engine.briefings import briefings_by_id, forget_if_changed
from openagents.engine.requests.matching import (
    Finder,
    Layout,
    Place,
    Shape,
    Stock,
    keys_of,
    not_in,
    shape_of,
)
from openagents.engine.requests.sources import (
    DAMAGE,
    SAID_IN,
    Assembler,
    checksum,
    flattened,
    in_sent_form,
    kept_by,
    numbers_in,
)
from openagents.journal.records import Ask, Begin, Entry, Outline, Requested, SubAgent, TurnsRead, parent_keys
from openagents.journal.values import through_json
from openagents.messages import Message, Request, ToolSpec

if TYPE_CHECKING:
    from openagents.engine.run import AgentRun

STORED_OPTIONS = ("tool_choice", "temperature", "max_tokens", "fixes")  # any other may hold a key
MAX_REWRITTEN_CHARS = 20_000
"""Characters of reworded turns that a request stores, beyond its run's own size. With more, it is not exact."""
REMEMBERED = 32
UNSTORABLE = (ValueError, TypeError, AttributeError, RecursionError)

_calls_in = itemgetter(2)
_files_in = itemgetter(3)
_call_shape = attrgetter("tool", "id", "params")


class Provenance(NamedTuple):
    """How a request came about.

    Attributes:
        before_hooks: If a hook has changed it, the messages to store in its place.
        uncut: If the window may have changed it, the conversation, and `cut` what the window left of that.
        is_apart: Whether it brings its own messages.
        is_sealed: Whether it may quote what a hook keeps from the journal.
        has_notes: Whether earlier turns come with their notes.
    """

    instructions: str
    before_hooks: list[Message] | None
    uncut: list[Message] | None
    cut: list[Message]
    unread_turns: int
    is_apart: bool
    is_sealed: bool
    is_folded: bool
    has_notes: bool


class SentBefore(Stock):
    """A request that later ones are compared with. `inner` is a copy of what its messages' lists held."""

    __slots__ = ("inner", "taken_out")

    def __init__(self, shapes: list[Shape], outline: Outline, inner: tuple[list[Any], list[int]] | None) -> None:
        super().__init__("sent", 0, shapes)
        self.taken_out = outline.taken_out
        self.inner = inner


class Outliner:
    """There is one for each attempt. A request can be named by later ones once its record has been added.

    It does not see the ordinary ones, and names their messages by the records that said them.
    """

    def __init__(self, run: "AgentRun") -> None:
        self._run = run
        self._journal = run.journal
        self._read = 0
        self._news: list[list[Any]] = []  # the pieces for what was said since the latest request,
        self._news_shapes: list[Shape] = []  # and their shapes
        self._unindexed: list[tuple[int, list[Message]]] = []
        self._said: dict[Hashable, tuple[int, int, list[Message]]] = {}  # a position, an index, the record's messages
        self._inputs: dict[str, tuple[int, int, list[Message]]] = {}  # the same of each agent's input, by its key
        self._unrecorded: dict[int, tuple[str, SentBefore]] = {}
        self._latest: dict[str, SentBefore] = {}  # by an agent's key
        self._apart: dict[Hashable, SentBefore] = {}
        self._schemas: list[tuple[dict[str, Any], int]] = []
        self._turns: tuple[object, TurnsRead, Stock] | None = None
        self._briefings: dict[str, Any] = {}

    def outline(self, run: "AgentRun", request: Request, came: Provenance) -> Outline:
        forget_if_changed(request.tools)
        self._catch_up(request, came)
        self._run.requests_sent += 1
        outline = Outline(number=self._run.requests_sent, at=round(time.time(), 4))
        outline.is_private = run.is_private
        outline.is_apart = came.is_apart
        outline.is_folded = came.is_folded
        outline.unread_turns = came.unread_turns
        if came.before_hooks is not None:
            outline.gaps = ["hook"]
        try:
            self._lay_out(outline, run.key, request, came)
            if request.options or request.output_schema is not None:
                self._note_settings(outline, request)
        except UNSTORABLE:  # a provider may yet take it
            return Outline(number=outline.number, at=outline.at, gaps=["unstorable"])
        return outline

    def _lay_out(self, outline: Outline, owner: str, request: Request, came: Provenance) -> None:
        offered = request.tools if came.is_folded else None
        messages = request.messages if came.before_hooks is None else in_sent_form(came.before_hooks, offered)
        gone = in_sent_form(not_in(came.cut, came.uncut), offered) if came.uncut and not came.is_sealed else []
        whole = [*messages, *gone]
        bases = self._bases(owner, [*map(shape_of, whole[:2])], came.is_apart)
        base = bases[0] if bases else None
        find = partial(self._places, outline, owner, bases, came, offered)

        before = base.shapes[: -base.taken_out or None] if base else []
        layout = Layout(whole, before, came.is_sealed, self._journal.place_of)
        known = 0
        if base and base.inner and _still_hold(before, *base.inner):
            known = min(layout.shared, len(messages))
        start = known
        if base and known:
            layout.pieces += [["sent", base.position, 0, known]]
        elif came.instructions and messages[:1] == [Message("system", came.instructions)]:
            layout.pieces += [["instructions", 0, 0, 1]]
            start = 1
        if offered is None and layout.shapes[start:] == self._news_shapes:  # as nearly always
            layout.pieces += self._news
        else:
            layout.fill(start, find, (base, start) if base else None)

        if layout.written and self._journal.loaded and (unchanged := self._if_too_costly(layout, came, offered, find)):
            layout = unchanged
            known = 0
            gone = []
            outline.gaps = [*outline.gaps, "rough"]

        count = len(layout.shapes) - len(gone)
        outline.pieces = layout.pieces
        outline.written = layout.written or ()
        outline.known = known
        outline.taken_out = len(gone)
        outline.checksum = checksum(layout.messages[known:count])
        if layout.has_holes:
            outline.gaps = [*outline.gaps, "withheld"]
        if outline.turns and not any("turns" in piece[:2] for piece in layout.pieces):
            outline.turns = None

        if base and base.inner and known and known == len(before):
            calls, files = _copied(layout.shapes[known:count])
            inner = base.inner[0] + calls, base.inner[1] + files
        else:
            inner = _copied(layout.shapes[:count])
        self._unrecorded[outline.number] = owner, SentBefore(layout.shapes, outline, inner)

    def _if_too_costly(
        self, layout: Layout, came: Provenance, offered: Sequence[ToolSpec] | None, find: Finder
    ) -> Layout | None:
        """The conversation as it was, if so much is reworded that each turn would store the earlier ones again."""
        if came.is_apart or came.before_hooks is not None or _size(layout) <= MAX_REWRITTEN_CHARS:
            return None
        unchanged = Layout(in_sent_form(came.uncut or came.cut, offered), [], came.is_sealed, layout.place_of)
        unchanged.fill(0, find, None)
        runs_own = sum(len(record.data) for record in self._journal.records)
        return unchanged if _size(layout) - _size(unchanged) > MAX_REWRITTEN_CHARS + runs_own else None

    def _note_settings(self, outline: Outline, request: Request) -> None:
        options = request.options
        outline.options = {name: through_json(options[name]) for name in STORED_OPTIONS if name in options} or None
        if any(name not in STORED_OPTIONS for name in options):
            outline.gaps = [*outline.gaps, "options"]
        if (schema := request.output_schema) is not None:
            outline.schema_at = next((position for stored, position in self._schemas if stored == schema), 0)
            outline.output_schema = None if outline.schema_at else through_json(schema)

    def _bases(self, owner: str, shapes: list[Shape], is_apart: bool) -> list[SentBefore]:
        """The earlier requests that it is likely to begin as."""
        latest = self._latest.get(owner)
        if not is_apart:
            return [latest] if latest else []
        alike = self._apart.get(_opening(owner, shapes)) or self._apart.get(owner)
        return [each for each in (alike, latest) if each]

    def _places(
        self,
        outline: Outline,
        owner: str,
        bases: list[SentBefore],
        came: Provenance,
        offered: Sequence[ToolSpec] | None,
        key: Hashable,
        at: int,
    ) -> Iterator[Place]:
        if at == 0 and came.instructions:
            yield Stock("instructions", 0, [shape_of(Message("system", came.instructions))]), 0
        while self._unindexed:
            position, messages = self._unindexed.pop()
            for number, each in enumerate(keys_of(messages)):
                if each not in self._said or self._said[each][0] < position:
                    self._said[each] = position, number, messages
        said = self._said.get(key)
        is_news = said and (not bases or said[0] >= bases[0].position)
        if said and is_news:
            yield _in_record(*said, offered)
        for base in bases:
            if (index := base.find(key)) is not None:
                yield base, index
        if said and not is_news:
            yield _in_record(*said, offered)
        if self._journal.loaded or self._journal.shortened:
            outline.turns, turns = self._earlier_turns(came.has_notes, offered)
            if (index := turns.find(key)) is not None:
                yield turns, index
        if owner in self._inputs:  # it may have come with a note
            yield _in_record(*self._inputs[owner], offered)
        yield from ((base, at) for base in bases if at < len(base.shapes))

    def _earlier_turns(self, has_notes: bool, offered: Sequence[ToolSpec] | None) -> tuple[TurnsRead, Stock]:
        """All that the run has read, whatever its memories made of them."""
        journal = self._journal
        state = len(journal.loaded), len(journal.shortened), has_notes, [tool.name for tool in offered or ()]
        if self._turns is None or self._turns[0] != state:
            ranges: list[list[int]] = []
            for number in sorted({*journal.loaded, *journal.shortened}):
                if ranges and ranges[-1][1] == number:
                    ranges[-1][1] += 1
                else:
                    ranges.append([number, number + 1])
            memos = [
                name
                for name, memo in self._run.memos.opening.items()
                if any(journal.shortened.get(kept.number) is kept.turn for kept in memo.turns)
            ]
            turns = TurnsRead(ranges, memos or (), has_notes)
            messages = in_sent_form(self.messages(turns) or [], offered)
            self._turns = state, turns, Stock("turns", 0, [*map(shape_of, messages)])
        return self._turns[1:]

    def _catch_up(self, request: Request, came: Provenance) -> None:
        entries = self._journal.entries
        begin = self._run.begin
        assembler = None
        for entry in entries[self._read :]:
            kind = type(entry)
            if kind is Ask or kind is SubAgent:
                self._news = []
                self._news_shapes = []
            if kind in SAID_IN and (messages := SAID_IN[kind](entry, begin)):
                self._unindexed += [(entry.position, messages)]
                if kind is Begin or kind is SubAgent:
                    self._inputs[entry.span] = entry.position, len(messages) - 1, messages
                self._news += [["said", entry.position, 0, len(messages)]]
                self._news_shapes += map(shape_of, messages)
            if not (isinstance(entry, Requested) and (outline := entry.full_outline)):
                continue

            if outline.number > self._run.requests_sent:
                self._run.requests_sent = outline.number
            if not outline.pieces:
                continue
            if outline.number in self._unrecorded:
                owner, sent = self._unrecorded.pop(outline.number)
            else:  # of an earlier attempt. Without it, each resume would store the whole conversation again
                if assembler is None:
                    self._briefings = briefings_by_id(came.instructions, request.tools)
                    assembler = Assembler(entries, self)
                owner = next((key for key in parent_keys(entry.span) if key in self._inputs), "")
                try:
                    messages = assembler.assemble(entry)
                except DAMAGE:  # the run needs no earlier request, which would only have made this one shorter
                    continue
                sent = SentBefore([*map(shape_of, messages[:2])], outline, None)
            self._keep(entry, outline, owner, sent)
        if assembler:  # only those that are kept need all their shapes
            for sent in {*self._latest.values(), *self._apart.values()}:
                sent.shapes = [*map(shape_of, assembler.sent[sent.position])]
        self._read = len(entries)

    def _keep(self, entry: Entry, outline: Outline, owner: str, sent: SentBefore) -> None:
        sent.position = entry.position
        if outline.output_schema is not None:
            self._schemas = [*self._schemas[-REMEMBERED:], (outline.output_schema, entry.position)]
        if not outline.is_apart:
            self._latest[owner] = sent
            return
        for key in (owner, _opening(owner, sent.shapes)):
            self._apart.pop(key, None)
            self._apart[key] = sent
            if len(self._apart) > 2 * REMEMBERED:
                del self._apart[next(iter(self._apart))]

    # It is the `EarlierTurns` of its own assembler, and reads nothing from the store.

    def find_files(self, messages: list[Message]) -> None:
        self._journal.files.adopt(messages)

    def briefing(self, briefing_id: str) -> Any:
        return self._briefings.get(briefing_id)

    def messages(self, turns: TurnsRead) -> list[Message] | None:
        journal = self._journal
        try:
            kept = kept_by(self._run.memos.opening, turns)
            read = [kept[x] if x in kept else (journal.loaded[x].messages, journal.notes[x]) for x in numbers_in(turns)]
        except KeyError:
            return None
        return flattened(read, turns.has_notes)


def name_prompt(outline: Outline, prompt: Message) -> None:
    """For an outline whose own record has the prompt."""
    if outline.pieces[-1:] == [["new"]] and outline.written[-1] == through_json(prompt):
        outline.pieces = [*outline.pieces[:-1], ["said", -1, 0, 1]]
        outline.written = outline.written[:-1] or ()


def _in_record(position: int, index: int, messages: list[Message], offered: Sequence[ToolSpec] | None) -> Place:
    return Stock("said", position, [*map(shape_of, in_sent_form(messages, offered))]), index


def _opening(owner: str, shapes: list[Shape]) -> Hashable:
    return owner, *(shape[1] for shape in shapes[:2])


def _size(layout: Layout) -> int:
    return len(repr([layout.pieces, layout.written]))


def _inner(shapes: list[Shape]) -> tuple[list[Any], list[int]]:
    """What a pattern can change in a message without changing its shape."""
    return [*map(_call_shape, chain.from_iterable(map(_calls_in, shapes)))], [*map(len, map(_files_in, shapes))]


def _still_hold(shapes: list[Shape], calls: list[Any], files: list[int]) -> bool:
    """Whether that is their `_inner`, which is not built for this."""
    now = chain(map(_call_shape, chain.from_iterable(map(_calls_in, shapes))), [None])
    return all(map(eq, now, [*calls, None])) and [*map(len, map(_files_in, shapes))] == files


def _copied(shapes: list[Shape]) -> tuple[list[Any], list[int]]:
    calls, files = _inner(shapes)
    if not calls:
        return calls, files
    tools, ids, params = zip(*calls, strict=True)
    try:
        copies = marshal.loads(marshal.dumps(params))
    except ValueError:
        copies = deepcopy(params)
    return [*zip(tools, ids, copies, strict=True)], files
