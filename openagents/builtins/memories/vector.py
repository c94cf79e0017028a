"""Recall by meaning, from a file that outlives the process."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated

from anyio import to_thread
from pydantic import Field, NonNegativeInt

from openagents import ConfigError, Host, memory
from openagents.builtins.memories.owners import Owner
from openagents.builtins.memories.recall import Dropped, Keys, Recall, Scope, passages
from openagents.toolkit import require_extra

BATCH = 32
Name = Annotated[str, Field(min_length=1)]


@memory(name="vector")
class Vector(Recall):
    """Show the model the recent turns, and the earlier ones that are nearest in meaning to the input.

    Args:
        scope: Whose memories are recalled: the "session"'s (the default) or the "user"'s.
        user_id: The user, where the run names none. It implies the scope "user".
        by: The metadata keys that tell users apart, where no server has; by default tenant and user.
        top_k: The most passages to recall.
        min_score: The cosine similarity that a passage must exceed.
        window_size: How many recent turns to show.
        path: The SQLite file.
        model: The embedding model. Without `api_base`, an ONNX model's folder or its name on Hugging Face; the
            default is Xenova/all-MiniLM-L6-v2.
        api_base: An OpenAI-compatible endpoint to embed with, such as https://api.openai.com/v1.
        api_key_env: The variable that holds the endpoint's key.
        reembed: Embed stored memories again if another model embedded them, instead of failing.
    """

    def __init__(
        self,
        host: Host,
        scope: Scope | None = None,
        user_id: Name | None = None,
        top_k: Annotated[int, Field(ge=1, le=1000)] = 5,
        min_score: Annotated[float, Field(ge=-1, le=1)] = 0,
        window_size: NonNegativeInt = 10,
        path: Path = Path(".openagents/vector.db"),
        model: Name | None = None,
        api_base: Name | None = None,
        api_key_env: Name | None = None,
        reembed: bool = False,
        by: Keys | None = None,
    ) -> None:
        """Without a server, the user is the metadata that `by` lists, of which only `tenant` may be missing. Where
        there is no `user`, the first `user_id` stands in: that of `deps`, of `context.state`, of the metadata, or the
        option. Behind a server, only the first two do. Agents with the same `path` share their memories.

        With `api_base`, the default model is `text-embedding-3-small`. A local one needs `tokenizer.json` and
        `onnx/model.onnx`. After a change of model, recall fails until you set `reembed`. An endpoint's model is known
        only by its name and its vectors' length, so use a new `path` if it changes and keeps both.
        """
        require_extra("numpy", "vector" if api_base else "onnx")
        from openagents.builtins.memories.embedders import Local, Remote
        from openagents.builtins.memories.vector_file import VectorFile

        super().__init__(host, scope, user_id, by, top_k, window_size)
        if api_key_env and not api_base:
            raise ConfigError("api_key_env needs api_base, the endpoint that the key is for.")
        self.min_score = min_score
        self.reembed = reembed
        self.embedder = Remote(host, api_base, model, api_key_env) if api_base else Local(host, model)
        self.file = VectorFile(path)
        host.private_paths.add(path)

    async def search(self, owner: Owner, query: str, shown: set[str]) -> list[str]:
        model, [vector] = await self.embedder.embed([query])
        await self._check_model(owner, model)
        count = self.top_k + len(shown)
        found = await to_thread.run_sync(self.file.nearest, owner, model, vector, count, self.min_score)
        best = [(at, text) for at, text in found if text not in shown][: self.top_k]
        return [text for _, text in sorted(best)]  # oldest first, so that a correction follows what it corrects

    async def store(self, owner: Owner, said: str, answer: str, run_id: str, key: str) -> None:
        texts = passages(said, answer)
        for batch in (texts[start : start + BATCH] for start in range(0, len(texts), BATCH)):
            model, vectors = await self.embedder.embed(batch)
            await to_thread.run_sync(self.file.add, owner, model, batch, vectors, run_id)

    async def forget_session(self, session_id: str, dropped: Dropped | None) -> None:
        await to_thread.run_sync(self.file.forget_session, session_id, dropped)

    async def forget_matching(self, where: Mapping[str, str]) -> None:
        await to_thread.run_sync(self.file.forget_users, where)

    async def _check_model(self, owner: Owner, model: str) -> None:
        while stale := await to_thread.run_sync(self.file.of_other_models, owner, model, BATCH):
            if not self.reembed:
                raise ConfigError(
                    f"{self.file.path} holds memories from the embedding model {stale[0][0]}, which cannot be compared "
                    f'with those of {model}. Set "reembed": true to embed them again, or choose another "path"'
                )
            texts = [text for _, text in stale]
            latest, vectors = await self.embedder.embed(texts)
            await to_thread.run_sync(self.file.replace_vectors, owner, latest, texts, vectors)

    async def aclose(self) -> None:
        await self.embedder.aclose()
