"""Which key a server is sent. A vendor's usual variable never goes to another vendor."""

import ipaddress
from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

import httpx

from openagents import ConfigError


class Vendor(NamedTuple):
    """The usual address of an API, and the prefix of its `_API_KEY` and `_BASE_URL` variables."""

    prefix: str
    api_base: str

    def base(self, env: Mapping[str, str]) -> str:
        return env.get(f"{self.prefix}_BASE_URL", "").strip() or self.api_base


OPENAI = Vendor("OPENAI", "https://api.openai.com/v1")
ANTHROPIC = Vendor("ANTHROPIC", "https://api.anthropic.com")
PREFIXES = {
    "api.anthropic.com": "ANTHROPIC",
    "api.deepseek.com": "DEEPSEEK",
    "api.groq.com": "GROQ",
    "api.mistral.ai": "MISTRAL",
    "api.openai.com": "OPENAI",
    "generativelanguage.googleapis.com": "GEMINI",
    "ollama.com": "OLLAMA",
    "openrouter.ai": "OPENROUTER",
}


def prefix_of(host: str) -> str:
    """The vendor that a host belongs to, as its variables name it; empty if it is unknown."""
    if host.endswith((".openai.azure.com", ".cognitiveservices.azure.com", ".services.ai.azure.com")):
        return "AZURE_OPENAI"
    return "OPENAI" if host.endswith(".api.openai.com") else PREFIXES.get(host, "")


def is_local(host: str) -> bool:
    try:
        return not ipaddress.ip_address(host).is_global
    except ValueError:
        return "." not in host or host.endswith((".localhost", ".local", ".internal", ".lan", ".home.arpa"))


def usual_variable(url: httpx.URL, env: Mapping[str, str], vendor: Vendor | None) -> str | None:
    """The variable for a config that names none. `vendor` is given by a provider that is named after one."""
    paired = vendor or OPENAI
    with suppress(httpx.InvalidURL):
        if (vendor and is_local(url.host)) or httpx.URL(paired.base(env)).netloc == url.netloc:
            return f"{paired.prefix}_API_KEY"
    return f"{prefix}_API_KEY" if (prefix := prefix_of(url.host)) else None


def why_no_key(variable: str | None) -> str:
    if not variable:
        return "name its variable in api_key_env, and set it."
    # Someone who mistook api_key_env for the key itself must not find it in a log.
    if not variable.isidentifier() or (len(variable) > 30 and not variable.isupper()):
        return "api_key_env takes the name of an environment variable, not the key itself."
    return (
        f"{variable} is not set. "
        "Set it in the environment or in a .env file beside the config, or name another variable in api_key_env."
    )


def read_key(variable: str, url: httpx.URL, env: Mapping[str, str]) -> str:
    key = env.get(variable, "").strip()
    if not key and not is_local(url.host):
        raise ConfigError(f"{url.host} needs an API key, and {why_no_key(variable)}")
    if not (key.isascii() and key.isprintable()):
        raise ConfigError(f"{variable} holds characters that no API key has. Copy the key again.")
    return key
