"""Changes and summaries, in the form that the PostgreSQL store's statements take."""

import json
from contextlib import closing
from hashlib import blake2b
from typing import Any

from openagents import Record
from openagents.builtins.stores import postgres_statements as sql
from openagents.builtins.stores.database_store import DUE, fold_rows, state_of, tags_of
from openagents.builtins.stores.group_commit import Change
from openagents.builtins.stores.postgres_faults import LockedOut
from openagents.builtins.stores.rows import to_bytes
from openagents.journal import Said, Summary


def store_caught_up(connection: Any, lagging: list[Any]) -> None:
    """Raises `LockedOut` if it had to leave any out."""
    changes = []
    for key, name, summarized, next_position, stored in lagging:
        said = Said()
        summary = caught_up(connection, key, Summary.from_json(stored), next_position, said)
        ids = {"session": _hex(key), "session_id": _hex(name)}
        changes.append({**ids, "first": summarized, "next": next_position, **_listing(summary, said)})
    if changes and connection.ask(sql.CATCH_UP, {"changes": json.dumps(changes)}):
        raise LockedOut("A session whose summary lags is locked in PostgreSQL.")


def caught_up(connection: Any, key: bytes, summary: Summary, next_position: int, said: Said | None = None) -> Summary:
    if summary.position > next_position:  # the session was deleted since
        summary = Summary()
    if summary.position == next_position:
        return summary
    span = {"session": key, "position": summary.position, "next": next_position}
    with closing(connection.cursor().stream(sql.UNSEEN, span)) as rows:
        fold_rows(summary, rows, next_position, said)
        for _ in rows:  # those after a damaged one, since leaving early would cancel the query
            pass
    return summary


def described(change: Change, key: bytes, summary: Summary | None, said: Said | None) -> dict[str, Any]:
    """A change as the statement reads it. JSON is much cheaper to send than arrays."""
    ids = {"session": _hex(key), "session_id": _hex(to_bytes(change.session_id))}
    described: dict[str, Any] = {"method": change.method, "owner": change.owner, **ids}
    if change.method == "append":
        described["records"] = rows = [*map(_row, change.records)]
        described["first"], described["next"] = rows[0]["position"], rows[-1]["position"] + 1
        described["ended"] = [row["run"] for row in rows if row["kind"] == "end"]
    return described | _listing(summary, said) if summary and said else described


def _row(record: Record) -> dict[str, Any]:
    position, turn, run_id, kind, data = record
    run = {"run": _hex(key_of(run_id)), "run_id": _hex(to_bytes(run_id))}
    return {"position": position, "turn": turn, "kind": kind, "data": data, **run}


def _listing(summary: Summary, said: Said) -> dict[str, Any]:
    tags = tags_of(summary)
    if (due := summary.due) is not None:
        tags.append(DUE)
    place = {"state": state_of(summary), "updated": summary.updated, "due": due, "tags": [*map(_hex, tags)]}
    listing = {"summary": summary.to_json(), "turns_kept": said.turns_kept, **place}
    if said.rows:
        listing["turns"] = [turn for turn, _ in said.rows]
        listing["words"] = [to_ascii(words) for _, words in said.rows]
    return listing


def to_ascii(words: str) -> str:
    """A database's encoding may lack a character. A term begins with a space, so it matches no part of an escape."""
    return words.encode("unicode_escape").decode()


def _hex(value: bytes) -> str:
    return rf"\x{value.hex()}"


def key_of(name: str) -> bytes:
    return blake2b(to_bytes(name), digest_size=20).digest()
