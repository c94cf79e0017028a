"""Passages and their vectors in a SQLite file, searched exactly from a copy in memory."""

import json
import sqlite3
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from hashlib import sha256
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from openagents import OpenAgentsError
from openagents.builtins.memories.owners import Owner
from openagents.builtins.memories.recall import Dropped
from openagents.builtins.private_files import create_file

Vectors = NDArray[np.float32]

APPLICATION_ID = int.from_bytes(b"OAve")
VERSION = 1
SCHEMA = (
    # With AUTOINCREMENT no id is used twice, so "what is new" is always "what has a higher id".
    "CREATE TABLE memories (id INTEGER PRIMARY KEY AUTOINCREMENT, owner TEXT NOT NULL, digest BLOB NOT NULL,"
    " model TEXT NOT NULL, at REAL NOT NULL, text TEXT NOT NULL, vector BLOB NOT NULL, UNIQUE (owner, digest))",
    "CREATE INDEX memories_by_model ON memories (owner, model)",
    f"PRAGMA application_id = {APPLICATION_ID}",
    f"PRAGMA user_version = {VERSION}",
)
# Which runs said each of a session's passages. A file may lack this table, or have passages that it does not list.
SOURCES = (
    "CREATE TABLE IF NOT EXISTS sources (owner TEXT, digest BLOB, run TEXT, PRIMARY KEY (owner, digest, run))"
    " WITHOUT ROWID",
    "CREATE TRIGGER IF NOT EXISTS sources_go_too AFTER DELETE ON memories"
    " BEGIN DELETE FROM sources WHERE (owner, digest) = (old.owner, old.digest); END",
)
FORGET = """
    WITH dropped AS (SELECT value FROM json_each(:runs))
    DELETE FROM memories WHERE owner = :owner AND coalesce(
        (SELECT min(run IN dropped) FROM sources WHERE (owner, digest) = (:owner, memories.digest)), at >= :since
    )
"""
CACHED_OWNERS = 128
"""Sessions or users whose vectors stay in memory, at 4 bytes a dimension."""
LOCK_WAIT_S = 30


class Matrix:
    """One owner's vectors under one model. `newest` is the id and digest of the last row that was read."""

    def __init__(self, width: int) -> None:
        self.ids: list[int] = []
        self.rows: Vectors = np.empty((0, width), np.float32)
        self.newest: tuple[int, bytes] = 0, b""

    def extend(self, found: list[tuple[int, bytes, bytes]]) -> None:
        start = len(self.ids)
        stop = len(self.ids) + len(found)
        width = self.rows.shape[1]
        if stop > len(self.rows):
            grown = np.empty((2 * stop, width), np.float32)
            grown[:start] = self.rows[:start]
            self.rows = grown
        self.rows[start:stop] = np.frombuffer(b"".join(row[2] for row in found), "<f4").reshape(-1, width)
        self.ids += [row[0] for row in found]
        self.newest = found[-1][:2]


class VectorFile:
    """Its methods block. Each opens a connection of its own, so any thread or process may call them."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._lock = threading.Lock()
        self._matrices: dict[tuple[Owner, str], Matrix] = {}

    def add(self, owner: Owner, model: str, texts: Sequence[str], vectors: Vectors, run_id: str) -> None:
        """A text that the owner has already is not added again, but counts as new."""
        rows = (
            (_key(owner), _digest(text), model, time.time(), text, vector.astype("<f4").tobytes())
            for text, vector in zip(texts, vectors, strict=True)
        )
        with self._open() as database:
            database.executemany(
                "INSERT INTO memories VALUES (NULL, ?, ?, ?, ?, ?, ?) ON CONFLICT DO UPDATE SET at = excluded.at", rows
            )
            if owner.kind == "session":
                _ensure_sources(database)
                sources = ((_key(owner), _digest(text), json.dumps(run_id)) for text in texts)
                database.executemany("INSERT OR IGNORE INTO sources VALUES (?, ?, ?)", sources)

    def forget_session(self, session_id: str, dropped: Dropped | None) -> None:
        """Remove the passages that no run but the dropped ones said; with None, all that the id has."""
        if not self.path.exists():
            return
        with self._open() as database:
            database.execute("BEGIN IMMEDIATE")
            for owner in _owners(database, "session", session_id):
                _forget(database, owner, dropped)

    def forget_users(self, where: Mapping[str, str]) -> None:
        if not self.path.exists():
            return
        with self._open() as database:
            database.execute("BEGIN IMMEDIATE")
            for owner in (*_owners(database, "user"), *_owners(database, "identity")):
                if owner.has(where):
                    _forget(database, owner, None)

    def of_other_models(self, owner: Owner, model: str, limit: int) -> list[tuple[str, str]]:
        """The model and text of some of the owner's memories that `model` did not embed."""
        with self._open() as database:
            # Two ranges of the index, where != would scan it.
            return database.execute(
                "SELECT model, text FROM memories WHERE owner = :owner AND model < :model UNION ALL "
                "SELECT model, text FROM memories WHERE owner = :owner AND model > :model LIMIT :limit",
                {"owner": _key(owner), "model": model, "limit": limit},
            ).fetchall()

    def replace_vectors(self, owner: Owner, model: str, texts: Sequence[str], vectors: Vectors) -> None:
        rows = (
            (model, vector.astype("<f4").tobytes(), _key(owner), _digest(text))
            for text, vector in zip(texts, vectors, strict=True)
        )
        with self._open() as database:
            # Under a new id, so that every process's copy picks it up.
            database.executemany(
                "REPLACE INTO memories SELECT NULL, owner, digest, ?, at, text, ? FROM memories"
                " WHERE owner = ? AND digest = ?",
                rows,
            )

    def nearest(self, owner: Owner, model: str, query: Vectors, count: int, floor: float) -> list[tuple[float, str]]:
        """The time and text of the `count` most similar memories above `floor`, best first."""
        with self._open() as database:
            while True:
                ids, rows = self._current(database, owner, model, len(query))
                scores = rows @ query
                best = np.argpartition(-scores, count)[:count] if len(scores) > count else np.arange(len(scores))
                wanted = [ids[index] for index in best[np.argsort(-scores[best])] if scores[index] > floor]
                statement = "SELECT at, text FROM memories WHERE id = ? AND owner = ?"
                found = [database.execute(statement, (each, _key(owner))).fetchone() for each in wanted]
                if all(found):
                    return found
                with self._lock:  # rows were deleted since they were read
                    self._matrices.pop((owner, model), None)

    def _current(self, database: sqlite3.Connection, owner: Owner, model: str, width: int) -> tuple[list[int], Vectors]:
        """The owner's ids and vectors, reading only the rows that were added since the last call."""
        with self._lock:
            matrix = self._matrices.pop((owner, model), None)
            same_file = "SELECT 1 FROM memories WHERE id = ? AND digest = ?"
            if matrix is None or not database.execute(same_file, matrix.newest).fetchone():
                matrix = Matrix(width)
            # A statement for each batch, so that a long first read does not keep writers waiting.
            new = "SELECT id, digest, vector FROM memories WHERE owner = ? AND model = ? AND id > ? ORDER BY id"
            while found := database.execute(f"{new} LIMIT 4096", (_key(owner), model, matrix.newest[0])).fetchall():
                matrix.extend(found)
            self._matrices[owner, model] = matrix
            if len(self._matrices) > CACHED_OWNERS:
                del self._matrices[next(iter(self._matrices))]
            return matrix.ids, matrix.rows[: len(matrix.ids)]

    @contextmanager
    def _open(self) -> Iterator[sqlite3.Connection]:
        try:
            create_file(self.path)
            with (
                closing(sqlite3.connect(self.path, timeout=LOCK_WAIT_S, isolation_level="IMMEDIATE")) as database,
                database,
            ):
                if self._is_blank(database):
                    database.execute("BEGIN IMMEDIATE")
                    for statement in SCHEMA if self._is_blank(database) else ():
                        database.execute(statement)
                    database.commit()
                database.execute("PRAGMA secure_delete = ON")  # forgotten text is overwritten
                yield database
        except (sqlite3.Error, OSError) as error:
            raise OpenAgentsError(
                f"The vector memory {self.path} failed: {error}. Check the path and the disk, or restore a backup"
            ) from error

    def _is_blank(self, database: sqlite3.Connection) -> bool:
        application, version, tables = database.execute(
            "SELECT *, (SELECT count(*) FROM sqlite_master) FROM pragma_application_id, pragma_user_version"
        ).fetchone()
        if tables and application != APPLICATION_ID:
            raise OpenAgentsError(f"{self.path} is not a vector memory. Give the memory a path of its own")
        if version > VERSION:
            raise OpenAgentsError(f"{self.path} has the newer format {version}. Upgrade openagents to open it")
        return not tables


def _ensure_sources(database: sqlite3.Connection) -> None:
    for statement in SOURCES:
        database.execute(statement)


def _owners(database: sqlite3.Connection, *first_fields: str) -> list[Owner]:
    """Those whose key starts with these fields, which is a range of the index."""
    start = json.dumps(first_fields).removesuffix("]")
    keys = database.execute("SELECT DISTINCT owner FROM memories WHERE owner BETWEEN ? AND ?", (start, f"{start}~"))
    return [Owner(*json.loads(key)) for [key] in keys]


def _forget(database: sqlite3.Connection, owner: Owner, dropped: Dropped | None) -> None:
    if dropped is None:
        database.execute("DELETE FROM memories WHERE owner = ?", [_key(owner)])
        return
    _ensure_sources(database)
    runs = json.dumps([json.dumps(run_id) for run_id in dropped.run_ids])
    database.execute(FORGET, {"owner": _key(owner), "runs": runs, "since": dropped.since})
    database.execute(
        "DELETE FROM sources WHERE owner = ? AND run IN (SELECT value FROM json_each(?))", (_key(owner), runs)
    )


def _key(owner: Owner) -> str:
    return json.dumps(owner if owner.nonce else [owner.kind, owner.id])


def _digest(text: str) -> bytes:
    return sha256(text.encode()).digest()[:16]
