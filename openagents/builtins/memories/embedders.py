"""Turns texts into unit vectors. `embed` also returns a label that changes when the model does."""

import hashlib
import threading
from importlib import import_module
from pathlib import Path
from typing import Any

import anyio
import numpy as np

from openagents import ConfigError, Host, ProviderError
from openagents.builtins.memories.vector_file import Vectors
from openagents.builtins.providers.transport import Endpoint
from openagents.toolkit import require_extra

RETRIES = 2
"""Retries of a request to the endpoint of `vector`."""
MAX_RETRY_AFTER_S = 10
TIMEOUT_MS = 60_000
"""Milliseconds for which that endpoint may be silent."""
MAX_TOKENS = 512
"""Tokens of a passage that a local model embeds."""


class Remote:
    """An OpenAI-compatible `/embeddings` endpoint."""

    def __init__(self, host: Host, api_base: str, model: str | None, api_key_env: str | None) -> None:
        self.model = model or "text-embedding-3-small"
        self.endpoint = Endpoint(
            host.env, api_base, "embeddings", api_key_env=api_key_env, timeout_ms=TIMEOUT_MS, folder=host.folder
        )

    async def embed(self, texts: list[str]) -> tuple[str, Vectors]:
        answer = await self._post({"model": self.model, "input": texts})
        try:
            items = sorted(answer["data"], key=lambda item: item.get("index", 0))
            vectors = np.array([item["embedding"] for item in items], np.float32)
        except (AttributeError, LookupError, TypeError, ValueError):
            vectors = np.empty(0, np.float32)
        if vectors.ndim != 2 or len(vectors) != len(texts) or not vectors.size or not np.isfinite(vectors).all():
            raise ProviderError(f"{self.endpoint.address} did not give one vector for each text. Check the model")
        return f'"{self.model}" ({vectors.shape[1]} dimensions)', _unit(vectors)

    async def _post(self, payload: dict[str, Any]) -> Any:
        for attempt in range(RETRIES):
            try:
                return await self.endpoint.post_json(payload)
            except ProviderError as error:
                delay = 0.5 * 2**attempt if error.retry_after is None else error.retry_after
                if not error.retryable or delay > MAX_RETRY_AFTER_S:
                    raise
            await anyio.sleep(delay)
        return await self.endpoint.post_json(payload)

    async def aclose(self) -> None:
        await self.endpoint.aclose()


class Local:
    """A sentence-transformers model in ONNX form, from a folder or from Hugging Face, loaded on first use."""

    def __init__(self, host: Host, model: str | None) -> None:
        try:
            for module in ("onnxruntime", "tokenizers", "huggingface_hub"):
                require_extra(module, "onnx")
        except ConfigError as error:
            raise ConfigError(f'{error}. Or set "api_base" to embed with an OpenAI-compatible endpoint.') from None
        self.model = model or "Xenova/all-MiniLM-L6-v2"
        self.folder = host.folder / Path(self.model).expanduser()
        self._lock = threading.Lock()
        self._loaded: tuple[str, Any, Any] | None = None

    async def embed(self, texts: list[str]) -> tuple[str, Vectors]:
        return await anyio.to_thread.run_sync(self._embed, texts, abandon_on_cancel=True)

    def _embed(self, texts: list[str]) -> tuple[str, Vectors]:
        with self._lock:
            label, tokenizer, session = self._loaded = self._loaded or self._load()
        encoded = tokenizer.encode_batch(texts)
        fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
        arrays = {
            name: np.array([getattr(each, field) for each in encoded], np.int64) for name, field in fields.items()
        }
        states = session.run(None, {wanted.name: arrays[wanted.name] for wanted in session.get_inputs()})[0]
        # The sum over a text's tokens has the direction of their mean.
        return label, _unit((states * arrays["attention_mask"][..., None]).sum(1) if states.ndim == 3 else states)

    def _load(self) -> tuple[str, Any, Any]:
        tokenizers = import_module("tokenizers")
        runtime = import_module("onnxruntime")
        runtime.disable_telemetry_events()
        options = runtime.SessionOptions()
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # or idle threads burn the CPU
        try:
            tokenizer = tokenizers.Tokenizer.from_file(self._file("tokenizer.json"))
            weights = self._file("model.onnx" if (self.folder / "model.onnx").exists() else "onnx/model.onnx")
            session = runtime.InferenceSession(weights, options, providers=["CPUExecutionProvider"])
        except Exception as error:
            raise ConfigError(
                f'The embedding model "{self.model}" did not load ({type(error).__name__}: {error}). Give a folder or '
                'a Hugging Face name with tokenizer.json and onnx/model.onnx, or set "api_base" for an endpoint'
            ) from error
        tokenizer.truncation = tokenizers.Truncation(MAX_TOKENS)
        tokenizer.padding = tokenizers.Padding()
        # The weights name the model, so that it may move but not change.
        with open(weights, "rb") as file:
            return f"ONNX {hashlib.file_digest(file, 'sha256').hexdigest()[:12]}", tokenizer.compile(), session

    def _file(self, name: str) -> str:
        if self.folder.is_dir():
            return str(self.folder / name)
        hub = import_module("huggingface_hub")
        cached = hub.try_to_load_from_cache(self.model, name)  # a later start needs no network
        return cached if isinstance(cached, str) else str(hub.hf_hub_download(self.model, name))

    async def aclose(self) -> None:
        self._loaded = None


def _unit(vectors: Any) -> Vectors:
    lengths = np.linalg.norm(vectors, axis=1, keepdims=True)
    return np.asarray(vectors / np.maximum(lengths, 1e-12), np.float32)
