"""Whether NetworkPolicies allow a connection. The test cluster does not enforce them."""

from collections.abc import Mapping, Sequence
from ipaddress import ip_address, ip_network
from typing import Any, NamedTuple

Manifest = Mapping[str, Any]


class Endpoint(NamedTuple):
    labels: Mapping[str, str] | None
    """A pod's, or None for any other address."""
    address: str = ""
    namespace: str | None = None
    """A pod's. None stands for that of every policy."""


def allows(policies: Sequence[Manifest], source: Endpoint, target: Endpoint, port: int, protocol: str = "TCP") -> bool:
    def lets(direction: str, side: str, own: Endpoint, peer: Endpoint) -> bool:
        specs = [one["spec"] for one in policies if not own.namespace or own.namespace == one["metadata"]["namespace"]]
        applying = [spec for spec in specs if direction in spec["policyTypes"] and _selects(spec["podSelector"], own)]
        return not applying or any(
            (not rule.get("ports") or any(_covers(one, port, protocol) for one in rule["ports"]))
            and (not rule.get(side) or any(_names(one, peer, own.namespace) for one in rule[side]))
            for spec in applying
            for rule in spec.get(direction.lower(), ())
        )

    return lets("Egress", "to", source, target) and lets("Ingress", "from", target, source)


def _covers(ports: Manifest, port: int, protocol: str) -> bool:
    first = int(ports["port"])
    return bool(ports.get("protocol", "TCP") == protocol and first <= port <= ports.get("endPort", first))


def _names(peer: Manifest, endpoint: Endpoint, namespace: str | None) -> bool:
    if "namespaceSelector" in peer:
        named = Endpoint({"kubernetes.io/metadata.name": endpoint.namespace or ""})  # The one label that each has.
        return _selects(peer["namespaceSelector"], named) and _selects(peer.get("podSelector", {}), endpoint)
    if "podSelector" in peer:
        return endpoint.namespace == namespace and _selects(peer["podSelector"], endpoint)
    if endpoint.labels is not None:  # Network plugins differ in whether an address range matches pods.
        return False
    address, block = ip_address(endpoint.address), peer["ipBlock"]
    return address in ip_network(block["cidr"]) and not any(address in ip_network(x) for x in block.get("except", ()))


def _selects(selector: Manifest, endpoint: Endpoint) -> bool:
    if (labels := endpoint.labels) is None:
        return False
    return selector.get("matchLabels", {}).items() <= labels.items() and all(
        (labels.get(rule["key"]) in rule["values"]) == {"In": True, "NotIn": False}[rule["operator"]]
        for rule in selector.get("matchExpressions", ())
    )
