"""Records each connection that a pod opens, in the test cluster's own network, and finds those that policies forbid."""

import json
from collections.abc import Iterable, Mapping, Sequence
from ipaddress import ip_address, ip_network
from typing import NamedTuple

from infra.cluster.api_server import SERVICES
from infra.cluster.isolation import BRIDGE, NODE_ADDRESS, PODS
from infra.cluster.network_policies import Endpoint, Manifest, allows
from infra.cluster.processes import run

_SET = ("ip", "afm", "connections")
_NOTE = "add @connections { ip saddr . ip daddr . meta l4proto . th dport }"
# The chain comes after a Service's address has become a pod's. One that is left has no pod, and leads nowhere.
_RULES = f"""
table ip afm {{
    set connections {{ type ipv4_addr . ipv4_addr . inet_proto . inet_service; flags dynamic; size 65535; }}
    chain record {{
        type filter hook prerouting priority 0;
        iifname != "{BRIDGE}" return
        ip daddr {SERVICES} return
        tcp flags & (syn | ack) == syn {_NOTE}
        meta l4proto udp ct state new {_NOTE}
    }}
}}
"""


class Connection(NamedTuple):
    source: str
    target: str
    protocol: str
    port: int


class Crossing(NamedTuple):
    """A connection between two of the chart's components, or from one to another address."""

    source: str
    target: str
    protocol: str
    port: int
    is_allowed: bool


def start_recording() -> None:
    run("nft", "--file=-", input=_RULES)


def forget_connections() -> None:
    run("nft", "flush", "set", *_SET)


def recorded_connections() -> set[Connection]:
    (found,) = (one["set"] for one in json.loads(run("nft", "--json", "list", "set", *_SET).stdout)["nftables"][1:])
    return {Connection(*element["concat"]) for element in found.get("elem", ())}


def crossings(
    connections: Iterable[Connection], pods: Mapping[str, Endpoint], policies: Sequence[Manifest]
) -> set[Crossing]:
    """`pods` are by address. A pod that ended before it had reported its address is left out."""
    found = set()
    for source, target, protocol, port in connections:
        is_pod = ip_address(target) in ip_network(PODS) and target != NODE_ADDRESS
        if source in pods and source != target and (target in pods or not is_pod):
            ends = [pods.get(address, Endpoint(None, address)) for address in (source, target)]
            is_allowed = allows(policies, ends[0], ends[1], port, protocol.upper())
            found.add(Crossing(_name_of(ends[0]), _name_of(ends[1]), protocol, port, is_allowed))
    return found


def _name_of(end: Endpoint) -> str:
    """Programs are of the workspaces' component, but have other policies."""
    labels = end.labels or {}
    is_program = labels.get("afm.dev/network") == "program"
    return "program" if is_program else labels.get("app.kubernetes.io/component", end.address)
