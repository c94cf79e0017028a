"""The providers that speak Chat Completions: one for any server, and one for each well-known vendor."""

import re
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property

from openagents import ProviderError, Reply, Request, provider
from openagents.builtins.providers import vendors
from openagents.builtins.providers.chat import ChatCompletions
from openagents.builtins.providers.learned import fingerprint, with_facts
from openagents.builtins.providers.responses import OpenAIResponses, from_chat_fields
from openagents.builtins.providers.transport import json_bytes, parse_base, path_of
from openagents.builtins.providers.wire import WireProvider

POINTS_TO_RESPONSES = re.compile(r"v1/responses|responses (api|endpoint)", re.IGNORECASE)


@provider(name="openai_compatible")
class OpenAICompatible(ChatCompletions):
    """Any Chat Completions server, at `api_base`."""

    required_settings = {"api_base": 'the server\'s URL, such as "http://localhost:8080/v1"'}  # noqa: RUF012

    async def respond(self, request: Request) -> Reply:
        """Moves to the Responses API when the server says to, as OpenAI does for tools on its newer models."""
        settings = self._settings(request)
        if settings in self.learned.needs_responses:
            return await self._through_responses(request)
        form = f"tools={bool(request.tools)} settings={settings}"
        try:
            reply = await super().respond(request)
        except ProviderError as error:
            advice = POINTS_TO_RESPONSES.search(str(error))
            if error.status not in (400, 404) or error.retryable or not advice:
                raise
            refusal = error
        else:
            self.learned.note_answer(form)
            return reply
        try:
            reply = await self._through_responses(request)
        except ProviderError as error:
            if error.status in (404, 405):  # a gateway passed on the advice, and has no such path itself
                raise refusal from None
            raise
        if self.learned.is_lesson(form, [advice[0]], request):
            self.learned.needs_responses = with_facts(self.learned.needs_responses, [settings])
        return reply

    def _settings(self, request: Request) -> str:
        """An agent with other fields in `body` may be accepted where it is, and may need to stay there."""
        body = self.extra_fields(request)
        return fingerprint(json_bytes([sorted(body), body.get("reasoning_effort")])) if body else "none"

    @cached_property
    def _responses(self) -> WireProvider:
        twin = self.for_protocol(OpenAIResponses)
        twin.body = from_chat_fields(self.body)
        return twin

    async def _through_responses(self, request: Request) -> Reply:
        options = {**request.options, "body": from_chat_fields(request.options.get("body") or {})}
        return await self._responses.respond(replace(request, options=options))


@provider(name="openai")
class OpenAI(OpenAICompatible):
    """OpenAI's Chat Completions, by OPENAI_API_KEY and OPENAI_BASE_URL.

    It moves to the Responses API when the server says to, as GPT-5.6 and GPT-6 do for tools. `reasoning_effort`,
    `verbosity` and `response_format` in `body` are renamed to suit. Leave `temperature` unset for these models.
    """

    vendor = vendors.OPENAI


@provider(name="deepseek")
class DeepSeek(OpenAICompatible):
    """DeepSeek's models, by DEEPSEEK_API_KEY."""

    vendor = vendors.DEEPSEEK


@provider(name="gemini")
class Gemini(OpenAICompatible):
    """Google's Gemini models, by GEMINI_API_KEY."""

    vendor = vendors.GEMINI


@provider(name="groq")
class Groq(OpenAICompatible):
    """The models that Groq hosts, by GROQ_API_KEY."""

    vendor = vendors.GROQ


@provider(name="mistral")
class Mistral(OpenAICompatible):
    """Mistral's models, by MISTRAL_API_KEY."""

    vendor = vendors.MISTRAL


@provider(name="openrouter")
class OpenRouter(OpenAICompatible):
    """Any model on OpenRouter, by OPENROUTER_API_KEY."""

    vendor = vendors.OPENROUTER


@provider(name="ollama")
class Ollama(OpenAICompatible):
    """An Ollama server, at OLLAMA_HOST or else on this machine."""

    vendor = vendors.OLLAMA

    def base(self, api_base: str | None, env: Mapping[str, str]) -> str:
        address = api_base or env.get("OLLAMA_HOST", "").strip() or "127.0.0.1"
        if "://" not in address:
            server, slash, path = address.partition("/")
            server = f"127.0.0.1{server}" if server.startswith(":") else server
            address = f"http://{server}{'' if re.search(r':[0-9]+$', server) else ':11434'}{slash}{path}"
        url = parse_base(address)
        # The same variable tells the server where to listen.
        host = "127.0.0.1" if url.host in ("0.0.0.0", "::") else url.host
        return str(url.copy_with(host=host, path=path_of(url).removesuffix("/v1") + "/v1"))
