"""How a server is reached: directly or through a proxy, trusting which certificates, and on which transport."""

import ipaddress
import os
import ssl
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple
from urllib.request import proxy_bypass_environment  # type: ignore[attr-defined]

import httpx
import sniffio

THIS_MACHINE = ("localhost", "127.0.0.1", "::1")
_is_brief = False


def start_quickly() -> None:
    """For a process of ours that ends after one turn. aiohttp takes hundreds of requests to make up for its import."""
    global _is_brief
    _is_brief = True


class Route(NamedTuple):
    """Requests with the same route share connections, whatever their keys."""

    scheme: str
    server: bytes
    proxy: str | None
    ca_file: str | None
    ca_folder: str | None
    wants_speedups: bool

    @classmethod
    def to(cls, url: httpx.URL, env: Mapping[str, str], folder: Path | None) -> "Route":
        def location(name: str) -> str | None:
            value = env.get(name, "").strip()
            from_env_file = folder and value and env[name] != os.environ.get(name)
            return str(folder / os.path.expanduser(value)) if folder and from_env_file else value or None

        ca_file = location("SSL_CERT_FILE")
        ca_folder = location("SSL_CERT_DIR")
        wants_speedups = not _is_brief and env.get("OPENAGENTS_NO_SPEEDUPS", "").strip() in ("", "0")
        return cls(url.scheme, url.netloc, _proxy_for(url, env), ca_file, ca_folder, wants_speedups)

    @property
    def proxy_address(self) -> str:
        """Without the login that it may hold."""
        return (self.proxy or "").partition("://")[2].rpartition("@")[2].rstrip("/")

    def new_pool(self) -> httpx.AsyncBaseTransport:
        """It keeps its connection until `IdlePools` closes it."""
        proxy = None
        if self.proxy:
            trust = _trusting(self.ca_file, self.ca_folder) if self.proxy.startswith("https:") else None
            proxy = httpx.Proxy(self.proxy, ssl_context=trust)
        verify = _trusting(self.ca_file, self.ca_folder) if self.scheme == "https" else _trusting_nobody()
        # aiohttp has no SOCKS, and would not check an https:// proxy against the same certificates.
        suits_aiohttp = sniffio.current_async_library() == "asyncio" and (not proxy or proxy.url.scheme == "http")
        if self.wants_speedups and suits_aiohttp and (fast_pool := _fast_pool()):
            return fast_pool(verify, proxy)
        return httpx.AsyncHTTPTransport(verify, proxy=proxy, limits=httpx.Limits(keepalive_expiry=None))


@lru_cache(1)
def _fast_pool() -> Callable[[ssl.SSLContext, httpx.Proxy | None], httpx.AsyncBaseTransport] | None:
    try:
        from openagents.builtins.providers.speedups import FastPool
    except ImportError:
        return None
    return FastPool


def is_loopback(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost" or host.endswith(".localhost")
    return address.is_loopback or address.is_unspecified


def _proxy_for(url: httpx.URL, env: Mapping[str, str]) -> str | None:
    def variable(name: str) -> str:
        return env.get(f"{name}_proxy", env.get(f"{name.upper()}_PROXY", "")).strip()

    proxy = variable(url.scheme) or variable("all")
    if not proxy:
        return None
    proxy = proxy if "://" in proxy else f"http://{proxy}"
    names = [url.host, url.netloc.decode()]
    if is_loopback(url.host):
        if not _is_on_this_machine(proxy):
            return None  # it would reach its own loopback instead of ours
        names += THIS_MACHINE
    exempt = variable("no").replace(",", " ").split()
    return None if any(_covers(entry, name) for entry in exempt for name in names) else proxy


def _is_on_this_machine(proxy: str) -> bool:
    with suppress(httpx.InvalidURL, ValueError):
        return is_loopback(httpx.URL(proxy).host)
    return False


def _covers(entry: str, name: str) -> bool:
    """Whether an entry of NO_PROXY, which is a domain, an address or a range of them, includes a host."""
    with suppress(ValueError):
        return ipaddress.ip_address(name) in ipaddress.ip_network(entry.strip("[]"), strict=False)
    return entry == "*" or bool(proxy_bypass_environment(name, {"no": entry.removeprefix("*")}))


@lru_cache(16)
def _trusting(ca_file: str | None, ca_folder: str | None) -> ssl.SSLContext:
    if ca_file:
        return ssl.create_default_context(cafile=ca_file)
    return ssl.create_default_context(capath=ca_folder) if ca_folder else httpx.create_ssl_context(trust_env=False)


@lru_cache(1)
def _trusting_nobody() -> ssl.SSLContext:
    """httpx wants a context even for plain HTTP, and loading certificates costs as much as twenty requests."""
    return ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
