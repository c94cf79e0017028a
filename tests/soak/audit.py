"""Compares what the witness saw with what the store holds."""

from collections import Counter, defaultdict

from tests.promises.world import faults_of, results_in
from tests.soak.worker import AGENTS, TOOLS, WINDOW


async def audit(runtime, facts):
    """How much happened, and the counts that must be zero."""
    seen = defaultdict(list)
    stopped, revived = set(), set()
    for fact, subject, detail in facts:
        seen[fact].append((subject, detail))
        stopped.update([subject] if fact == "stopped" else ())
        if fact in ("asked", *TOOLS) and (run_id := subject.partition(".")[0]) in stopped:
            revived.add(run_id)
    sessions = await runtime.sessions()
    transcripts = {info.session_id: await runtime.transcript(info.session_id) for info in sessions}
    stored, told, windows = defaultdict(list), {}, {}
    handoffs = misplaced = 0
    for session_id, turns in transcripts.items():
        holder = AGENTS[0]
        for index, turn in enumerate(turns):
            stored[turn.run_id].append((session_id, turn.status, turn.output))
            told |= results_in(turn.messages)
            windows[turn.run_id] = " ".join(earlier.run_id for earlier in turns[max(index - WINDOW, 0) : index])
            # A run that was closed may not have come to the handoff that its last transfer asked for.
            moves = [text.split('"')[1] for text in results_in(turn.messages).values() if "is now with" in text]
            holders = [holder, *moves][-2 if turn.status == "closed" else -1 :]
            handoffs, misplaced, holder = (
                handoffs + len(moves),
                misplaced + (turn.agent_id not in holders),
                turn.agent_id,
            )
    sent = dict(seen["sent"])
    outcomes = [(run_id, "completed", output) for run_id, output in seen["answered"]]
    outcomes += [(run_id, "closed", None) for run_id, _ in seen["closed"]]
    lost = {run_id for run_id, *outcome in outcomes if stored[run_id] != [(sent[run_id], *outcome)]}
    lost |= sent.keys() - {run_id for run_id, *_ in outcomes}
    unsafe = Counter(label for label, _ in seen["charge"] + seen["refund"])
    ran = {*unsafe, *dict(seen["lookup"])}
    stored_faults = [fault for turns in transcripts.values() for turn in turns for fault in faults_of(turn.messages)]
    said = Counter((x.text, turn.run_id) for turns in transcripts.values() for turn in turns for x in turn.messages)
    revived |= {run_id for run_id in stopped if [status for _, status, _ in stored[run_id]] != ["closed"]}
    activity = {
        "turns": len(sent),
        "turns sent again after a kill": len(seen["sent"]) - len(sent),
        "turns closed by a later message": len(dict(seen["closed"]).keys() - stopped),
        "runs stopped": len(stopped),
        "runs recovered": len(seen["recovered"]),
        "steering messages taken": len(seen["steered"]),
        "model requests": len(seen["asked"]),
        "non-idempotent calls": len(unsafe),
        "handoffs": handoffs,
        "edited calls": sum("changed the arguments" in text for text in told.values()),
        "results given from outside": sum(text == f"given for {label}" for label, text in told.items()),
        "calls reported as unknown": sum("unknown" in text for text in told.values()),
        "idempotent calls run again": len(seen["lookup"]) - len(dict(seen["lookup"])),
    }
    failures = {
        "lost turns": len(lost),
        "repeated non-idempotent calls": unsafe.total() - len(unsafe),
        "steering messages lost or repeated": sum(said[steer] != 1 for steer in seen["steered"]),
        "refused steering messages that arrived": sum(said[steer] for steer in seen["not steered"]),
        "stopped runs revived": len(revived),
        "malformed requests": len(seen["malformed"]) + len(stored_faults),
        "requests with the wrong history": sum(windows.get(run_id) != window for run_id, window in seen["asked"]),
        "calls misreported to the model": sum("before it ran" in told.get(label, "before it ran") for label in ran)
        + sum(f"did {label}" in text and label not in ran for label, text in told.items()),
        "unapproved calls": len(dict(seen["refund"]).keys() - dict(seen["approved"]).keys()),
        "calls run with other arguments than were decided": len(seen["wrong arguments"]),
        "external calls that ran": len(seen["question"]),
        "turns with the wrong agent": misplaced,
        "changed idempotency keys": len(set(seen["lookup"])) - len(dict(seen["lookup"])),
        "errors": len(seen["error"]),
    }
    return activity, failures
