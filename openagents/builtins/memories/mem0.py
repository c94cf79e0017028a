"""Memories that the mem0 library extracts, stores and finds."""

from collections.abc import Callable, Iterator, Mapping
from datetime import datetime
from functools import partial
from hashlib import sha256
from pathlib import Path
from typing import Annotated, Any, TypeVar
from urllib.parse import quote, unquote

import anyio
from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt

from openagents import ConfigError, Host, OpenAgentsError, memory
from openagents.builtins.memories.mem0_client import Client, erase_memories, erase_messages
from openagents.builtins.memories.owners import Owner
from openagents.builtins.memories.recall import Dropped, Keys, Recall, Scope, passages
from openagents.toolkit import require_extra

T = TypeVar("T")

OPENAI_URL = "https://api.openai.com/v1"
# mem0 embeds all that it is given at once. OpenAI's embedders take 8,192 tokens, and a token is at least a byte.
PART_BYTES = 8000
"""Bytes of a turn that go to mem0 at once. Each part costs a call of its model."""
OVERLAP_BYTES = 200


class Component(BaseModel):
    """One of mem0's parts, as mem0 itself is configured."""

    model_config = ConfigDict(extra="forbid", defer_build=True)

    provider: str | None = None
    config: dict[str, Any] = {}


@memory(name="mem0")
class Mem0(Recall):
    """Show the model the recent turns, and the facts that mem0 drew from earlier ones.

    Args:
        scope: Whose memories are recalled: the "session"'s (the default) or the "user"'s.
        user_id: The user, where the run names none. It implies the scope "user".
        by: The metadata keys that tell users apart, where no server has; by default tenant and user.
        top_k: The most memories to recall.
        window_size: How many recent turns to show.
        infer: Have mem0's model extract facts. If false, turns are stored as they are.
        path: The folder for mem0's files, where its own settings name no other.
        llm: mem0's `llm` setting. The default is OpenAI.
        embedder: mem0's `embedder` setting. The default is OpenAI.
        vector_store: mem0's `vector_store` setting. The default is an embedded Qdrant.
        reranker: mem0's `reranker` setting.
        history_db_path: mem0's `history_db_path` setting.
        custom_instructions: mem0's `custom_instructions` setting.
    """

    def __init__(
        self,
        host: Host,
        scope: Scope | None = None,
        user_id: Annotated[str, Field(min_length=1)] | None = None,
        top_k: Annotated[int, Field(ge=1, le=1000)] = 5,
        window_size: NonNegativeInt = 10,
        infer: bool = True,
        path: Path = Path(".openagents/mem0"),
        llm: Component | None = None,
        embedder: Component | None = None,
        vector_store: Component | None = None,
        reranker: Component | None = None,
        history_db_path: Path | None = None,
        custom_instructions: str | None = None,
        by: Keys | None = None,
    ) -> None:
        """The `mem0ai` library runs in this process, with telemetry off (`MEM0_TELEMETRY`) and `MEM0_DIR` defaulting to
        `path`. It knows users as `vector` does. Its model calls do not count in the run's usage or budgets.

        By default it needs `OPENAI_API_KEY`. Its `openai` provider talks only to `openai_base_url`, or else
        `OPENAI_BASE_URL`, `OPENAI_API_BASE` or OpenAI. For OpenRouter, give `openrouter_base_url`. For GPT-6, set
        `is_reasoning_model` in the `config` of its `llm`.

        The embedded Qdrant serves one process for each folder. For more, use a Qdrant server. mem0's `user_id` is like
        `42` or `tenant=acme&user=42`. Whether forgotten text leaves the disk depends on the vector store.
        """
        require_extra("mem0", "mem0")
        super().__init__(host, scope, user_id, by, top_k, window_size)
        self.infer = infer
        self.path = path
        history = history_db_path or path / "history.db"
        self.settings: dict[str, Any] = {
            "embedder": _model_settings(host, "embedder", embedder or Component(), is_used=True),
            "llm": _model_settings(host, "llm", llm or Component(), is_used=infer),
            "vector_store": _store_settings(host, path, vector_store or Component()),
            "reranker": reranker and _reranker_settings(host, reranker),
            "history_db_path": str(history),
            "custom_instructions": custom_instructions,
        }
        host.private_paths |= {path, history}
        self._client: Client | None = None

    async def search(self, owner: Owner, query: str, shown: set[str]) -> list[str]:
        count = self.top_k + (0 if self.infer else len(shown))
        found = await self._call(lambda mem0: mem0.search(query, filters=_ids(owner), top_k=count, rerank=True))
        return [text for hit in found["results"] if (text := hit["memory"]) not in shown][: self.top_k]

    async def store(self, owner: Owner, said: str, answer: str, run_id: str, key: str) -> None:
        def add(mem0: Any, messages: list[dict[str, str]], part: int) -> None:
            mark = {"openagents_key": f"{key}.{part}"}  # mem0 itself would store a repeat
            if not mem0.get_all(filters=_ids(owner) | mark, top_k=1)["results"]:
                metadata = mark | _source(run_id) | _marks(owner)
                mem0.add(messages, **_ids(owner), metadata=metadata, infer=self.infer)

        verbatim = [[{"role": "user", "content": text}] for text in passages(said, answer)]
        for part, messages in enumerate(_parts(said, answer) if self.infer else verbatim):
            await self._call(partial(add, messages=messages, part=part))

    async def forget_session(self, session_id: str, dropped: Dropped | None) -> None:
        def is_dropped(payload: dict[str, Any]) -> bool:
            if not is_its(payload):
                return False
            if dropped is None:
                return True
            if run := payload.get("openagents_run"):
                return {"openagents_run": run} in sources
            return datetime.fromisoformat(payload["created_at"]).timestamp() >= dropped.since

        def is_its(ids: Mapping[str, Any]) -> bool:
            return "run_id" in ids and ids["run_id"].partition("=")[0] == _escaped(session_id)

        def erase(mem0: Any) -> None:
            for filters in (_ids(session), _marks(session)):
                for source in [{}, *sources]:
                    erase_memories(mem0, filters | source, is_dropped)
            erase_messages(mem0, is_its, dropped.since if dropped else 0)

        session = Owner("session", session_id)
        sources = [_source(run_id) for run_id in dropped.run_ids] if dropped else []
        await self._call(erase)

    async def forget_matching(self, where: Mapping[str, str]) -> None:
        def is_theirs(ids: Mapping[str, Any]) -> bool:
            return "user_id" in ids and _user(ids["user_id"]).has(where)

        def erase(mem0: Any) -> None:
            for filters in (_ids(user), _marks(user)):
                erase_memories(mem0, filters, is_theirs)
            erase_messages(mem0, is_theirs, 0)

        user = Owner.of_user(where)
        await self._call(erase)

    async def _call(self, work: Callable[[Any], T]) -> T:
        """mem0's asynchronous client fails on trio, so the blocking one runs in a thread."""

        def call() -> T:
            with Client.lock:
                self._client = client = self._client or Client.join(self.settings, self.path)
            return work(client.memory)

        try:
            return await anyio.to_thread.run_sync(call, abandon_on_cancel=True)
        except Exception as error:
            kind = type(error).__name__
            fault = f"{kind}: {error}"
        for secret in _secrets(self.settings):  # servers quote the keys that they refuse
            fault = fault.replace(secret, "***")
        failure = OpenAgentsError(f"mem0 failed with {fault.rstrip('.')}. Check the memory's settings")
        failure.summary = f"mem0 failed with {kind}. Check the memory's settings"
        raise failure

    def aclose(self) -> None:
        with Client.lock:
            client = self._client
            self._client = None
            if client:
                client.leave()


def _parts(said: str, answer: str) -> list[list[dict[str, str]]]:
    """A turn as lists of messages, each small enough to embed."""
    turn = {"user": said, "assistant": answer}
    if len((said + answer).encode()) <= PART_BYTES:
        return [[{"role": role, "content": text} for role, text in turn.items()]]
    parts = []
    for role, text in turn.items():
        data = text.encode()
        for start in range(0, max(len(data) - OVERLAP_BYTES, 1), PART_BYTES - OVERLAP_BYTES):
            # A character that is cut in two is whole in the neighbouring part.
            if content := data[start : start + PART_BYTES].decode(errors="ignore"):
                parts.append([{"role": role, "content": content}])
    return parts


def _model_settings(host: Host, name: str, given: Component, is_used: bool) -> dict[str, Any]:
    """Names OpenAI's server and key outright, since mem0 would choose by the process's variables, and miss `.env`."""
    provider = given.provider or "openai"
    config = dict(given.config)
    if provider == "openai":
        if config.get("openrouter_base_url") and not config.get("openai_base_url"):
            config["openai_base_url"] = config["openrouter_base_url"]
            config["api_key"] = host.env.get("OPENROUTER_API_KEY") or config.get("api_key")
            if not config["api_key"]:
                raise ConfigError(f"mem0's {name} is OpenRouter, and OPENROUTER_API_KEY is not set. Set it.")
        server = host.env.get("OPENAI_BASE_URL") or host.env.get("OPENAI_API_BASE") or OPENAI_URL
        config["openai_base_url"] = config.get("openai_base_url") or server
        # It builds a client even for a model that it will not call.
        config["api_key"] = config.get("api_key") or host.env.get("OPENAI_API_KEY") or (not is_used and "not-needed")
        if not config["api_key"]:
            raise ConfigError(
                f"mem0's {name} is OpenAI, and OPENAI_API_KEY is not set. Set it in the environment or in .env, "
                f'or configure another "{name}".'
            )
    return {"provider": provider, "config": config}


def _reranker_settings(host: Host, given: Component) -> dict[str, Any]:
    settings = given.model_dump(exclude_none=True)
    if given.provider == "llm_reranker":
        config = settings["config"]
        llm = config.get("llm") or {}
        inherited = {"api_key": config["api_key"]} if config.get("api_key") else {}
        model = Component(
            provider=llm.get("provider", config.get("provider")), config=inherited | (llm.get("config") or {})
        )
        config["llm"] = _model_settings(host, "reranker", model, is_used=True)
    return settings


def _store_settings(host: Host, folder: Path, given: Component) -> dict[str, Any]:
    provider = given.provider or "qdrant"
    config = dict(given.config)
    if provider == "qdrant":  # mem0's own default is one folder in /tmp for every program
        config.setdefault("path", folder / "qdrant")
    if config.get("path"):
        host.private_paths.add(place := host.folder / Path(config["path"]).expanduser())
        config["path"] = str(place)
    return {"provider": provider, "config": config}


def _secrets(settings: dict[str, Any]) -> Iterator[str]:
    for name, value in settings.items():
        if isinstance(value, dict):
            yield from _secrets(value)
        elif isinstance(value, str) and len(value) >= 8 and name.endswith(("key", "password", "token")):
            yield value


def _ids(owner: Owner) -> dict[str, str]:
    """An escaped id has no "=", so no owner can pass for one of another kind."""
    if owner.kind == "identity":
        return {"user_id": owner.id}
    if owner.kind == "user":
        return {"user_id": _escaped(owner.id)}
    return {"run_id": f"{_escaped(owner.id)}={owner.nonce}" if owner.nonce else _escaped(owner.id)}


def _user(user_id: str) -> Owner:
    if "=" in user_id:
        return Owner("identity", user_id)
    return Owner("user", unquote(user_id, errors="surrogatepass"))


def _marks(owner: Owner) -> dict[str, str]:
    """What to find an owner's memories by when a part of its id is known. Stores are strict about field names."""
    if owner.kind == "session":
        return {"openagents_session": _escaped(owner.id)}
    fields = {key: sha256(_escaped(key).encode()).hexdigest()[:16] for key in owner.identity}
    return {f"openagents_{fields[key]}": _escaped(value) for key, value in owner.identity.items()}


def _source(run_id: str) -> dict[str, str]:
    return {"openagents_run": _escaped(run_id)}


def _escaped(name: str) -> str:
    # mem0 trims or refuses spaces in an id, and reads "*" as everyone.
    return quote(name, safe="@:+", errors="surrogatepass")
