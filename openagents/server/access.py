"""Who may use a server, and how much of it."""

import hmac
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from ipaddress import ip_address
from urllib.parse import urlsplit

from openagents import Host
from openagents.config import RuntimeConfig
from openagents.server.errors import HTTPError

KEY_VARIABLE = "OPENAGENTS_API_KEY"
MAX_BODY_BYTES = 8 * 1024 * 1024
MAX_RUNS = 256
WRITE_TIMEOUT_S = 20


@dataclass
class Access:
    key: str = field(repr=False)
    allowed_hosts: Sequence[str]
    max_body_bytes: int
    max_runs: int

    def check_names(self, headers: Mapping[str, str], interface: str) -> None:
        """Keep out web pages, which can reach a loopback port under a name or from an origin of their own."""
        is_exposed = _is_address(interface) and not is_loopback(interface)
        if is_exposed and self.key:
            return
        allowed = {_hostname(f"//{name}") for name in self.allowed_hosts}
        for header, url in (("Host", f"//{headers.get('host', '')}"), ("Origin", headers.get("origin"))):
            name = _hostname(url or "")
            is_own = not is_exposed and (name == interface or is_loopback(name))
            if url is not None and not (name and (is_own or name in allowed)):
                raise HTTPError(
                    403,
                    f"This server does not answer that {header}. Add its name with --allow-host (allowed_hosts)"
                    + (f", or set {KEY_VARIABLE}." if is_exposed else "."),
                )

    def check_key(self, headers: Mapping[str, str]) -> None:
        scheme, _, token = headers.get("authorization", "").partition(" ")
        is_right = hmac.compare_digest(token.strip().encode("latin-1"), self.key.encode())
        if self.key and not (scheme.lower() == "bearer" and is_right):
            raise HTTPError(401, f"Send the server's {KEY_VARIABLE} as the header Authorization: Bearer KEY.")


def configured_key(config: RuntimeConfig) -> str:
    return Host(config).env.get(KEY_VARIABLE, "").strip()


def is_loopback(name: str) -> bool:
    name = name.removeprefix("::ffff:")  # how a dual-stack socket reports an IPv4 address
    return name == "localhost" or (_is_address(name) and ip_address(name).is_loopback)


def _is_address(name: str) -> bool:
    try:
        ip_address(name)
    except ValueError:
        return False
    return True


def _hostname(url: str) -> str:
    try:
        return "" if "@" in url else urlsplit(url).hostname or ""
    except ValueError:
        return ""
