"""The check of `make e2e` that holds the pods' connections against the NetworkPolicies."""

import pytest

from infra.cluster.connections import Connection, Crossing, crossings
from infra.cluster.network_policies import Endpoint

COMPONENT = "app.kubernetes.io/component"
ADDRESSES = {"store": "10.244.0.2", "training": "10.244.0.3", "crawl": "10.244.0.4", "s3": "10.244.0.5"}
PODS = {address: Endpoint({COMPONENT: name}, address, "ours") for name, address in ADDRESSES.items()}
ONLY_THE_STORE = {
    "podSelector": {"matchLabels": {COMPONENT: "s3"}},
    "policyTypes": ["Ingress"],
    "ingress": [{"from": [{"podSelector": {"matchLabels": {COMPONENT: "store"}}}], "ports": [{"port": 8333}]}],
}
ONLY_OUTWARDS = {
    "podSelector": {"matchExpressions": [{"key": COMPONENT, "operator": "NotIn", "values": ["store", "training"]}]},
    "policyTypes": ["Egress"],
    "egress": [
        {"ports": [{"port": 53, "protocol": "UDP"}]},
        {"to": [{"ipBlock": {"cidr": "0.0.0.0/0", "except": ["10.0.0.0/8"]}}]},
    ],
}
POLICIES = [{"metadata": {"namespace": "ours"}, "spec": spec} for spec in (ONLY_THE_STORE, ONLY_OUTWARDS)]


@pytest.mark.parametrize(
    "expected",
    [
        Crossing("store", "s3", "tcp", 8333, True),
        Crossing("training", "s3", "tcp", 8333, False),
        Crossing("store", "s3", "tcp", 8888, False),
        Crossing("store", "s3", "udp", 8333, False),
        Crossing("training", "store", "tcp", 50052, True),
        Crossing("crawl", "store", "tcp", 50052, False),
        Crossing("crawl", "10.244.0.1", "udp", 53, True),
        Crossing("crawl", "10.244.0.1", "tcp", 6443, False),
        Crossing("crawl", "203.0.113.7", "tcp", 443, True),
    ],
    ids=str,
)
def test_a_connection_needs_leave_from_both_of_its_ends(expected):
    source, target = (ADDRESSES.get(name, name) for name in expected[:2])
    assert crossings([Connection(source, target, expected.protocol, expected.port)], PODS, POLICIES) == {expected}


@pytest.mark.parametrize(
    ("source", "target", "port", "is_allowed"), [("store", "s3", 8333, False), ("crawl", "store", 50052, True)]
)
def test_a_policy_neither_names_nor_binds_the_pods_of_another_namespace(source, target, port, is_allowed):
    moved = PODS | {ADDRESSES[source]: PODS[ADDRESSES[source]]._replace(namespace="other")}
    (found,) = crossings([Connection(ADDRESSES[source], ADDRESSES[target], "tcp", port)], moved, POLICIES)
    assert found.is_allowed == is_allowed


@pytest.mark.parametrize(
    ("namespace", "network", "name", "is_allowed"),
    [
        ("theirs", "program", "program", True),
        ("theirs", "none", "crawl", False),
        ("third", "program", "program", False),
    ],
)
def test_a_rule_about_another_namespace_needs_both_the_namespace_and_the_labels(namespace, network, name, is_allowed):
    peer = {
        "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": "theirs"}},
        "podSelector": {"matchLabels": {"afm.dev/network": "program"}},
    }
    policy = {"metadata": {"namespace": "ours"}, "spec": ONLY_THE_STORE | {"ingress": [{"from": [peer]}]}}
    source = Endpoint({COMPONENT: "crawl", "afm.dev/network": network}, ADDRESSES["crawl"], namespace)
    connection = Connection(source.address, ADDRESSES["s3"], "tcp", 8333)
    found = crossings([connection], PODS | {source.address: source}, [policy])
    assert found == {Crossing(name, "s3", "tcp", 8333, is_allowed)}
