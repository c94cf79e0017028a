"""Which key a server is sent. A vendor's usual variable never goes to another vendor."""

import ipaddress
from collections.abc import Mapping
from contextlib import suppress

import httpx

from openagents import ConfigError
from openagents.builtins.providers.vendors import OLLAMA, OPENAI, Vendor, vendor_at


def is_local(host: str) -> bool:
    try:
        return not ipaddress.ip_address(host).is_global
    except ValueError:
        return "." not in host or host.endswith((".localhost", ".local", ".internal", ".lan", ".home.arpa"))


def usual_variable(url: httpx.URL, env: Mapping[str, str], vendor: Vendor | None) -> str | None:
    """The variable for a config that names none. `vendor` is given by a provider that is named after one."""
    if vendor == OLLAMA:
        vendor = None  # only its hosted service takes a key
    paired = vendor or OPENAI
    with suppress(httpx.InvalidURL):
        if (vendor and is_local(url.host)) or httpx.URL(paired.base(env)).netloc == url.netloc:
            return f"{paired.prefix}_API_KEY"
    return f"{owner.prefix}_API_KEY" if (owner := vendor_at(url.host)) else None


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


def checked_key(key: str, source: str, url: httpx.URL, why_missing: str) -> str:
    """`source` is the option or variable that gave it."""
    key = key.strip()
    if not key and not is_local(url.host):
        raise ConfigError(f"{url.host} needs an API key, and {why_missing}")
    if not (key.isascii() and key.isprintable()):
        raise ConfigError(f"{source} holds characters that no API key has. Copy the key again.")
    return key
