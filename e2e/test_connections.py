"""Runs after whichever steps were chosen, so that what it finds does not keep them from running."""

from infra.cluster.connections import Crossing
from infra.cluster.isolation import NODE_ADDRESS


def test_the_charts_network_policies_allow_every_connection_that_the_pods_made(crossed, forbidden):
    print(*sorted({f"{one.source} -> {one.target}" for one in crossed}), sep="\n")
    assert any(one.target == "store" for one in crossed), "No connection was recorded"
    if forbidden:  # So workspaces or programs have run.
        assert Crossing("environment", NODE_ADDRESS, "tcp", 6443, True) in crossed
    if any(one.source == "program" for one in forbidden):
        assert Crossing("program", "gateway", "tcp", 8080, True) in crossed
    assert {one for one in crossed if not one.is_allowed} == forbidden
