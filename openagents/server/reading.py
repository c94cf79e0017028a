"""Reads part of a session at a cost that the rest of it does not raise."""

from collections.abc import Set

from openagents import Record, Runtime

FEW_RUNS = 20  # of more, one search of the session costs less than a read of each


async def records_in(runtime: Runtime, session_id: str, run_ids: Set[str], kind: str) -> list[Record]:
    """Those of one kind in these runs, in order."""
    if len(run_ids) > FEW_RUNS:
        return [record for record in await runtime.session_records(session_id, kind) if record.run_id in run_ids]
    runs = [await runtime.records(session_id, run_id) for run_id in run_ids]
    return sorted(record for records in runs for record in records if record.kind == kind)
