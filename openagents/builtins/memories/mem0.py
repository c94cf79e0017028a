"""Memories that the mem0 library extracts, stores and finds."""

import os
import threading
from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Annotated, Any, ClassVar, TypeVar
from urllib.parse import quote

import anyio
from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt

from openagents import ConfigError, Host, OpenAgentsError, memory
from openagents.builtins.extras import require
from openagents.builtins.memories.recall import Owner, Recall, Scope, passages

T = TypeVar("T")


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
        user_id: The user, where neither deps nor state names one. It implies the scope "user".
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
    ) -> None:
        require("mem0", "mem0")
        super().__init__(host, scope, user_id, top_k, window_size)
        self.infer, self.path, history = infer, path, history_db_path or path / "history.db"
        self.settings: dict[str, Any] = {
            "embedder": _model_settings(host, "embedder", embedder or Component(), is_used=True),
            "llm": _model_settings(host, "llm", llm or Component(), is_used=infer),
            "vector_store": _store_settings(host, path, vector_store or Component()),
            "reranker": reranker and reranker.model_dump(exclude_none=True),
            "history_db_path": str(history),
            "custom_instructions": custom_instructions,
        }
        host.private_paths |= {path, history}
        self._client: Client | None = None

    async def search(self, owner: Owner, query: str, shown: set[str]) -> list[str]:
        count = self.top_k + (0 if self.infer else len(shown))
        found = await self._call(lambda mem0: mem0.search(query, filters=_ids(owner), top_k=count, rerank=True))
        return [text for hit in found["results"] if (text := hit["memory"]) not in shown][: self.top_k]

    async def store(self, owner: Owner, said: str, answer: str, key: str) -> None:
        def add(mem0: Any, messages: list[dict[str, str]], part: int) -> None:
            mark = {"openagents_key": f"{key}.{part}"}  # mem0 itself would store a repeat
            if not mem0.get_all(filters=_ids(owner) | mark, top_k=1)["results"]:
                mem0.add(messages, **_ids(owner), metadata=mark, infer=self.infer)

        whole = [[{"role": "user", "content": said}, {"role": "assistant", "content": answer}]]
        parts = whole if self.infer else [[{"role": "user", "content": text}] for text in passages(said, answer)]
        for part, messages in enumerate(parts):
            await self._call(partial(add, messages=messages, part=part))

    async def _call(self, work: Callable[[Any], T]) -> T:
        """mem0's asynchronous client fails on trio, so the blocking one runs in a thread."""

        def call() -> T:
            with Client.lock:
                self._client = client = self._client or Client.join(self.settings, self.path)
            return work(client.memory)

        try:
            return await anyio.to_thread.run_sync(call, abandon_on_cancel=True)
        except Exception as error:
            fault = f"{type(error).__name__}: {error}"
        for secret in _secrets(self.settings):  # servers quote the keys that they refuse
            fault = fault.replace(secret, "***")
        raise OpenAgentsError(f"mem0 failed with {fault.rstrip('.')}. Check the memory's settings")

    def aclose(self) -> None:
        with Client.lock:
            client, self._client = self._client, None
            if client:
                client.leave()


class Client:
    """An embedded Qdrant takes one client a folder, so memories with equal settings share one. Hold `lock`."""

    lock: ClassVar = threading.Lock()
    _open: ClassVar[list["Client"]] = []

    def __init__(self, settings: dict[str, Any], folder: Path) -> None:
        # mem0 reads both as it is imported, which the application may have done already.
        os.environ["MEM0_TELEMETRY"] = "False"
        os.environ.setdefault("MEM0_DIR", str(folder))
        for module in ("mem0.memory.telemetry", "mem0.memory.main"):
            vars(import_module(module))["MEM0_TELEMETRY"] = False
        Path(settings["history_db_path"]).parent.mkdir(parents=True, exist_ok=True)
        self.settings, self.users = settings, 0
        self.memory = import_module("mem0").Memory.from_config(settings)
        self._is_embedded = getattr(self.memory.vector_store, "is_local", False)
        if self._is_embedded:
            self.memory.vector_store.client = OneAtATime(self.memory.vector_store.client)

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
        self._target, self._lock = target, threading.Lock()

    def __getattr__(self, name: str) -> Callable[..., Any]:
        method = getattr(self._target, name)

        def locked(*args: Any, **kwargs: Any) -> Any:
            with self._lock:
                return method(*args, **kwargs)

        return locked


def _model_settings(host: Host, name: str, given: Component, is_used: bool) -> dict[str, Any]:
    """mem0 reads only the process's environment, so what the `.env` file says of OpenAI is passed on."""
    provider, config = given.provider or "openai", dict(given.config)
    if provider == "openai":
        config["openai_base_url"] = config.get("openai_base_url") or host.env.get("OPENAI_BASE_URL")
        # It builds a client even for a model that it will not call.
        config["api_key"] = config.get("api_key") or host.env.get("OPENAI_API_KEY") or (not is_used and "not-needed")
        if not config["api_key"]:
            raise ConfigError(
                f"mem0's {name} is OpenAI, and OPENAI_API_KEY is not set. Set it in the environment or in .env, "
                f'or configure another "{name}".'
            )
    return {"provider": provider, "config": config}


def _store_settings(host: Host, folder: Path, given: Component) -> dict[str, Any]:
    provider, config = given.provider or "qdrant", dict(given.config)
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
    # mem0 trims or refuses spaces in an id, and reads "*" as everyone.
    return {"user_id" if owner.scope == "user" else "run_id": quote(owner.id, safe="@:+", errors="surrogatepass")}
