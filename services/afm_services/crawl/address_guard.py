"""Which addresses the crawler may connect to.

The check runs as each socket is made, on the very address that it then connects to. So no redirect, second DNS
answer or odd spelling of an address gets round it.
"""

import errno
import socket
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network

from aiohttp import AddrInfoType
from aiohttp.abc import AbstractResolver
from yarl import URL

NOT_PUBLIC = "The address is not public, and the allow-list does not name its host."

_GLOBAL_UNICAST = ip_network("2000::/3")
_NAT64 = ip_network("64:ff9b::/96")
# Azure's host services, and ranges that some Python versions count as global.
_SPECIAL = tuple(map(ip_network, ("168.63.129.16/32", "192.0.0.0/24", "192.88.99.0/24", "2001::/23", "2002::/16")))


def is_public(text: str) -> bool:
    try:
        address = ip_address(text)
    except ValueError:
        return False
    if isinstance(address, IPv6Address):
        if address.ipv4_mapped or address in _NAT64:
            address = IPv4Address(address.packed[-4:])
        elif address not in _GLOBAL_UNICAST:
            return False
    return (
        address.is_global
        and not address.is_multicast
        and not any(address in address_guard for address_guard in _SPECIAL)
    )


@dataclass(frozen=True)
class AddressGuard:
    """How names become addresses, and which of those are public."""

    resolver: AbstractResolver | None = None
    is_public: Callable[[str], bool] = is_public

    def public_socket(self, target: AddrInfoType) -> socket.socket:
        family, kind, protocol, _, address = target
        if not self.is_public(str(address[0])):
            raise OSError(errno.EACCES, NOT_PUBLIC)
        return socket.socket(family, kind, protocol)


def is_allowed(url: URL, allow_list: Iterable[str]) -> bool:
    """An entry is a host, or `*.` and a domain, with or without a port."""
    host = (url.host_subcomponent or "").rstrip(".")
    spellings = (host, f"{host}:{url.port}")
    return any(
        spelling.endswith(entry[1:]) if entry.startswith("*.") else spelling == entry
        for entry in map(str.lower, allow_list)
        for spelling in spellings
    )
