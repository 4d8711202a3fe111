"""The soak and the sandbox's long run fail when they should."""

import pytest

from benchmarks import sandbox
from benchmarks.soak.pass_marks import failed_checks

KILLS = {
    "endings": {"ask": {"done": 9, "outage": 1}},
    "faults": {},
    "tracebacks": {},
    "serves_again_seconds": {"store": 0.0, "s3": 2.5},
    "acknowledged": {"requests": 5, "feedback": 5},
    "lost": {"requests": 0},
    "memory_mib": {"store": [100, 105]},
    "overload": {name: {"p99_ms": 50} for name in ("refused", "answered_at_ten_times", "at_capacity")},
}
WORST = {"not_tried": [], "faults": {}, "tracebacks": 0, "share_at_rest": 0.08}


@pytest.mark.parametrize(
    ("kills", "worst", "broken"),
    [
        ({}, {}, []),
        ({"serves_again_seconds": {"store": 1.0, "s3": None}}, {}, ["each killed part serves again"]),
        ({"acknowledged": {"requests": 0, "feedback": 5}}, {}, ["writes of every kind are acknowledged"]),
        ({"endings": {}}, {}, ["every kind of client gets work done"]),
        ({}, {"not_tried": ["Ask"]}, ["every route and RPC has a worst request"]),
        ({}, {"faults": {"Ask": ["health"]}}, ["health answers within a second"]),
        ({}, {"share_at_rest": 0.19}, ["health checks alone leave the server idle"]),
    ],
)
def test_the_soak_names_what_was_broken(kills, worst, broken):
    assert failed_checks({"kills": KILLS | kills, "worst": WORST | worst}) == broken


def test_the_sandboxs_long_run_fails_on_a_leak_or_a_surprise():
    start = {"mib": 100, "processes": 5, "open_files": 45}
    assert sandbox.failed_checks(start, start | {"mib": 105}, 0) == []
    assert sandbox.failed_checks(start, start, 1) == ["every snippet ends as expected"]
    assert [len(sandbox.failed_checks(start, start | {name: 120}, 0)) for name in start] == [1, 1, 1]
