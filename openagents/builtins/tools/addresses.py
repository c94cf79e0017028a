"""Which network addresses the model may reach."""

import re
import socket
from collections.abc import Sequence
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_address, ip_network

import anyio
import httpx

from openagents import ConfigError, ToolError

Address = IPv4Address | IPv6Address

DEFAULT_PORTS = {"http": 80, "https": 443}
GLOBAL_UNICAST = IPv6Network("2000::/3")
NAT64 = IPv6Network("64:ff9b::/96")
# `is_global` passes these: protocol assignments (in older Pythons), and Azure's host agent.
ALSO_PRIVATE = (IPv4Network("192.0.0.0/24"), IPv4Network("168.63.129.16/32"))


def is_public(address: Address) -> bool:
    if isinstance(address, IPv4Address):
        return address.is_global and not address.is_multicast and not any(address in each for each in ALSO_PRIVATE)
    inner = IPv4Address(address.packed[-4:]) if address in NAT64 else address.ipv4_mapped or address.sixtofour
    return is_public(inner) if inner else address in GLOBAL_UNICAST and address.is_global


def origin(url: httpx.URL) -> tuple[str, str, int | None]:
    return url.scheme, url.raw_host.decode(), DEFAULT_PORTS.get(url.scheme) if url.port is None else url.port


class AddressGuard:
    """Passes public addresses, and the private ones that `allowed` names: all, or some hosts and networks."""

    def __init__(self, allowed: bool | Sequence[str]) -> None:
        self._allows_all = allowed is True
        self._networks: list[IPv4Network | IPv6Network] = []
        self._hosts: set[str] = set()
        for item in () if isinstance(allowed, bool) else allowed:
            try:
                self._networks.append(ip_network(item, strict=False))
            except ValueError:
                if not re.fullmatch(r"([\w.-]+|\[[\da-fA-F:]+\])(:\d+)?", item, re.ASCII):
                    raise ConfigError(
                        f'allow_private: "{item}" is not a host or a network. '
                        'Write it like "wiki.internal", "localhost:8080" or "10.0.0.0/8".'
                    ) from None
                self._hosts.add(re.sub(r"[][]", "", item.lower()))

    async def addresses(self, url: httpx.URL) -> list[str]:
        """Resolve the host, once. The caller must connect to one of these and never to the name."""
        _, host, port = origin(url)
        try:
            found = [ip_address(host)]
        except ValueError:
            try:  # this also reads spellings such as 0x7f.1, so they are judged by what they mean
                answers = await anyio.getaddrinfo(host, port, type=socket.SOCK_STREAM)
            except (OSError, UnicodeError) as error:
                raise ToolError(f'The host "{host}" was not found. Check the URL.') from error
            found = [ip_address(answer[4][0]) for answer in answers]
        if not (self._allows_all or self._hosts & {host, f"{host}:{port}"} or all(map(self._allows, found))):
            raise ToolError(
                f'Refused: "{host}" is a private, loopback or link-local address. '
                'Only "allow_private" in the tool\'s config can allow it.'
            )
        return [*dict.fromkeys(map(str, found))]

    def _allows(self, address: Address) -> bool:
        return is_public(address) or any(address in network for network in self._networks)
