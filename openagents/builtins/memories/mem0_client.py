"""The mem0 library's client: shared, kept to its configured servers, and made to forget in full."""

import os
import sqlite3
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from datetime import UTC, datetime
from importlib import import_module
from pathlib import Path
from typing import Any, ClassVar
from urllib.parse import parse_qsl

from openagents.builtins.private_files import create_file, create_folder, restrict

MAX_LISTED = 10_000  # the most that some vector stores return
LOCK_WAIT_S = 30


class Client:
    """An embedded Qdrant takes one client a folder, so memories with equal settings share one. Hold `lock`."""

    lock: ClassVar = threading.Lock()
    _open: ClassVar[list["Client"]] = []

    def __init__(self, settings: dict[str, Any], folder: Path) -> None:
        # mem0 reads both as it is imported, which the application may have done already.
        os.environ["MEM0_TELEMETRY"] = "False"
        os.environ.setdefault("MEM0_DIR", str(folder))
        new_folders = _create_files(settings, folder)
        for module in ("mem0.memory.telemetry", "mem0.memory.main"):
            vars(import_module(module))["MEM0_TELEMETRY"] = False
        self.settings = settings
        self.users = 0
        self.memory = import_module("mem0").Memory.from_config(settings)
        _keep_to_its_server(self.memory.llm)
        _keep_to_its_server(getattr(self.memory.reranker, "llm", None))
        self._is_embedded = getattr(self.memory.vector_store, "is_local", False)
        if self._is_embedded:
            self.memory.vector_store.client = OneAtATime(self.memory.vector_store.client)
            with warnings.catch_warnings(action="ignore"):  # it asks for indexes that only a Qdrant server has
                _ = self.memory.entity_store  # made now, so that its files are among those below
        for new in new_folders:
            for path in sorted(new.rglob("*")):  # a folder before what it holds
                restrict(path)

    @classmethod
    def join(cls, settings: dict[str, Any], folder: Path) -> "Client":
        client = next((each for each in cls._open if each.settings == settings), None)
        if client is None:
            cls._open.append(client := cls(settings, folder))
        client.users += 1
        return client

    def leave(self) -> None:
        self.users -= 1
        if not self.users:
            self._open.remove(self)
            self.memory.close()
            if self._is_embedded:
                self.memory.vector_store.client.close()


class OneAtATime:
    """Makes an embedded Qdrant safe for threads, without holding up others while mem0 waits for a model."""

    def __init__(self, target: Any) -> None:
        self._target = target
        self._lock = threading.Lock()

    def __getattr__(self, name: str) -> Callable[..., Any]:
        method = getattr(self._target, name)

        def locked(*args: Any, **kwargs: Any) -> Any:
            with self._lock:
                return method(*args, **kwargs)

        return locked


def erase_memories(mem0: Any, filters: dict[str, str], is_wanted: Callable[[dict[str, Any]], bool]) -> None:
    """Remove the memories that match `filters`, and whose payload is wanted."""
    _ = mem0.entity_store  # it unlinks a memory's entities only once this is open
    erased: set[str] = set()  # a store on a server may list a memory for a while after its removal
    while batch := {found.id for found in _listed(mem0, filters) if is_wanted(found.payload)} - erased:
        for memory_id in batch:
            mem0.delete(memory_id)
            with _history(mem0) as history:  # which still has the text
                history.execute("DELETE FROM history WHERE memory_id = ?", [memory_id])
        erased |= batch


def _listed(mem0: Any, filters: dict[str, str]) -> Any:
    """mem0's own listing takes only a whole id. Some stores put their list inside another."""
    found = mem0.vector_store.list(filters=filters, top_k=MAX_LISTED)
    return found[0] if found and isinstance(found[0], list | tuple) else found or []


def erase_messages(mem0: Any, is_wanted: Callable[[dict[str, str]], bool], since: float) -> None:
    """mem0 shows its model an owner's last messages, from which it would draw the forgotten facts again."""
    if since == float("inf"):
        return
    start = datetime.fromtimestamp(since, UTC).isoformat()
    with _history(mem0) as history:
        for [scope] in history.execute("SELECT DISTINCT session_scope FROM messages").fetchall():
            ids = dict(parse_qsl(scope.replace("+", "%2B")))  # mem0 leaves a "+" as it is
            if is_wanted(ids):
                history.execute("DELETE FROM messages WHERE session_scope = ? AND created_at >= ?", (scope, start))


@contextmanager
def _history(mem0: Any) -> Iterator[sqlite3.Connection]:
    """A connection of our own, since mem0 may be in a transaction on its one."""
    with closing(sqlite3.connect(mem0.db.db_path, timeout=LOCK_WAIT_S)) as history, history:
        history.execute("PRAGMA secure_delete = ON")
        yield history


def _create_files(settings: dict[str, Any], folder: Path) -> list[Path]:
    """Make the places that mem0 will write to, and return the folders that are new."""
    history = Path(settings["history_db_path"])
    store = settings["vector_store"]
    vectors = [Path(store["config"]["path"])] if store["provider"] == "qdrant" and store["config"].get("path") else []
    is_used = any(place.is_relative_to(folder) for place in (history, *vectors, Path(os.environ["MEM0_DIR"])))
    new = [place for place in ([folder, *vectors] if is_used else vectors) if create_folder(place)]
    create_file(history)
    return new


def _keep_to_its_server(llm: Any) -> None:
    """mem0's OpenAI model turns to OpenRouter whenever OPENROUTER_API_KEY is set, whatever it was configured with."""
    if type(llm) is import_module("mem0.llms.openai").OpenAILLM:
        llm.client = llm.client.with_options(api_key=llm.config.api_key, base_url=llm.config.openai_base_url)
