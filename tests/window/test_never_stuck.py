"""Whatever has been put into a session, its next plain message is answered, and no other session is affected."""

from contextlib import suppress

import pytest
from anyio.from_thread import start_blocking_portal
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule, run_state_machine_as_test

from openagents import Attachment, OpenAgentsError, StoreError
from openagents.builtins.stores.in_memory import InMemoryStore
from tests.providers.helpers import refuses
from tests.window.vendor import CORRUPT, SOUND, WORDS, Search, Vendor, picture, read

ODD_TEXTS = ["", " ", "\0", "\ud800", "長" * 9000, "y" * 3000, "y" * 100_000, '{"name": "read", "arguments": {}}']
ODD_VALUES = [None, 2**15000, float("nan"), b"\xff", {str(key): key for key in range(5000)}, [SOUND] * 3, *ODD_TEXTS]
ATTACHMENTS = [CORRUPT, SOUND, Attachment.from_bytes(b"z" * 200_000, "image/png"), Attachment.from_bytes(b"z", "a/b")]


def one_of(values):
    """By index, since hypothesis would write out the large ones."""
    return st.integers(0, len(values) - 1).map(lambda index: values[index])


orders = st.lists(
    one_of([80, 3000, 45_000, "sound", "corrupt", "search", ("missing", {}), ("read", {"x": "y" * 30_000})])
    | st.integers(0, len(ODD_VALUES) - 1).map(lambda index: ("odd", {"index": index}))
    | one_of(ODD_TEXTS).map(lambda text: ("say", text)),
    max_size=5,
)


def odd(index: int):
    """Return something odd."""
    return ODD_VALUES[index]


class Mortal(InMemoryStore):
    """After `writes_left` more writes, nothing is stored: as when the process is killed."""

    writes_left = None

    def append(self, *arguments):
        if self.writes_left == 0:
            raise StoreError("The process is gone.")
        self.writes_left = self.writes_left and self.writes_left - 1
        super().append(*arguments)


class Sessions(RuleBasedStateMachine):
    portal = agent = None

    @initialize(
        api=st.sampled_from(["chat", "messages"]),
        words=st.sampled_from(sorted(WORDS)),
        window=st.sampled_from([2000, 8000]),
        rules=st.sets(st.sampled_from(["image", "images", "roles", "thinking", "keys"])),
        pattern=st.sampled_from(["react", "plan_execute", "reflexion"]),
        memory=st.sampled_from(["buffer", "buffer", "window_buffer", "summary"]),
        compaction=st.sampled_from(["clear", "summarize"]),
    )
    def begin(self, api, words, window, rules, pattern, memory, compaction):
        rules = rules - {"roles" if api == "messages" else "thinking"}
        self.vendor, self.store, self.others = Vendor(api, words, window, tuple(sorted(rules))), Mortal(), 0
        self.settings = {"pattern": pattern, "memory": memory, "runtime": {"compaction": compaction}}
        self.instructions = "Be brief."
        self.restart()

    def restart(self):
        self.teardown()
        tools = [read, picture, odd, Search()]
        self.agent = self.vendor.agent(tools=tools, session=self.store, instructions=self.instructions, **self.settings)

    def teardown(self):
        if self.agent:
            self.portal.call(self.agent.runtime.aclose)

    def run(self, text, session_id="s", **options):
        return self.portal.call(lambda: self.agent.run(text, session_id=session_id, **options))

    @rule(
        text=one_of(["go", *ODD_TEXTS]),
        attachments=st.just([]) | st.lists(one_of(ATTACHMENTS), max_size=3),
        orders=orders,
        crash_after=st.none() | st.integers(1, 8),
        resumes=st.booleans(),
        passing_failures=st.sampled_from([0, 0, 1, 3]),
        then_plain=st.booleans(),
    )
    def something_odd(self, text, attachments, orders, crash_after, resumes, passing_failures, then_plain):
        self.vendor.orders, self.vendor.failures = orders[:], [refuses("Bad request.")] * passing_failures
        self.store.writes_left = crash_after
        with suppress(OpenAgentsError):
            self.run(text, attachments=attachments)
        self.store.writes_left = None
        if crash_after:
            self.restart()
        if resumes:
            with suppress(OpenAgentsError):
                self.portal.call(self.agent.runtime.resume, "s")
        self.vendor.orders, self.vendor.failures = [], []
        if then_plain:
            self.a_plain_message_is_answered()

    @rule()
    def edit_the_instructions(self):
        self.instructions += " Please."
        self.restart()

    @rule()
    def a_plain_message_is_answered(self):
        assert self.run("a plain message") == "ok"
        assert "a plain message" in self.vendor.last and self.instructions in self.vendor.last
        assert self.portal.call(self.agent.runtime.transcript, "s")[-1].input == "a plain message"

    @precondition(lambda self: self.others < 3)
    @rule()
    def another_session_is_unaffected(self):
        assert self.run(f"other {self.others}.", "other") == "ok"
        self.others += 1
        assert all(f"other {index}." in self.vendor.last for index in range(self.others))
        assert "save room" not in self.vendor.last


@pytest.mark.real
@pytest.mark.parametrize("examples", [3, pytest.param(40, marks=pytest.mark.real)])
def test_the_next_plain_message_is_always_answered(anyio_backend, examples):
    with start_blocking_portal(anyio_backend) as portal:
        machine = type("Sessions", (Sessions,), {"portal": portal})
        run_state_machine_as_test(machine, settings=settings(max_examples=examples, stateful_step_count=10))
