from collections import Counter

import numpy as np
import pytest

from afm.evaluation.canary import StepEvidence, judge_step, latency_of
from afm.evaluation.confidence_sequences import share_interval
from afm.recipe.promotion import CanaryLimits, StepSpec
from tests.support.traffic import growing_traffic, traffic_of

STEP = StepSpec(weight=50, seconds=60, min_requests=20, patience_seconds=100)


def judged(candidate, incumbent, seconds=60, weight=50, **more):
    seen = StepEvidence(
        window="w",
        weight=weight,
        seconds=seconds,
        candidate=candidate,
        incumbent=incumbent,
        limits=CanaryLimits(),
        **more,
    )
    return judge_step(seen, STEP)


def watched(seed, **harm):
    """Looks again and again, as the operator does. Gives the decision, and the requests that it took."""
    for ours, theirs in growing_traffic(seed, 10_000, **harm):
        if decision := judged(ours, theirs).decision:
            return decision, ours.requests
    return "inconclusive", ours.requests


def test_an_equal_model_passes_however_often_it_is_looked_at():
    assert Counter(watched(seed)[0] for seed in range(30)) == {"pass": 30}


@pytest.mark.parametrize("harm", [{"errors": 0.03}, {"malformed": 0.09}, {"slower": 1.6}, {"dearer": 1.3}])
def test_a_model_just_beyond_a_limit_never_passes(harm):
    assert "pass" not in {watched(seed, **harm)[0] for seed in range(10)}


@pytest.mark.parametrize(
    ("harm", "within", "named"),
    [
        ({"errors": 1}, 12, "Errors"),
        ({"malformed": 0.6}, 60, "Badly formed"),
        ({"slower": 10}, 400, "Latency (p95)"),
        ({"dearer": 3}, 60, "Mean cost"),
    ],
)
def test_clear_harm_ends_a_step_early(harm, within, named):
    assert all(
        decision == "fail" and requests <= within for decision, requests in (watched(n, **harm) for n in range(5))
    )
    early = judged(traffic_of(2, within, **harm), traffic_of(1, 1000), seconds=1)
    assert early.decision == "fail"
    assert [reason for reason in early.reasons if not reason.startswith(named)] == []


def test_a_few_requests_decide_nothing_and_too_few_in_the_end_are_inconclusive():
    unlucky = traffic_of(2, 4) + traffic_of(2, 1, errors=1)
    for ours, theirs in [
        (unlucky, traffic_of(1, 5)),
        (traffic_of(2, 0), traffic_of(1, 0)),
        (traffic_of(2, 50), traffic_of(1, 50)),
    ]:
        assert judged(ours, theirs, seconds=159).decision is None
        assert judged(ours, theirs, seconds=160).decision == "inconclusive"


def test_good_traffic_passes_only_after_its_time_on_a_split_that_is_in_force_and_near_the_wanted_one():
    ours, theirs = traffic_of(2, 3000), traffic_of(1, 3000)
    assert [judged(ours, theirs, seconds).decision for seconds in (59, 60, 999)] == [None, "pass", "pass"]
    skewed = judged(ours, theirs, seconds=160, weight=10)
    assert (skewed.decision, skewed.reasons) == (
        "inconclusive",
        ("The candidate got 50.0% of the requests, and not 10%",),
    )
    assert judged(ours, theirs, trouble="Its pods died").decision is None
    assert judged(ours, theirs, weight=100, earlier=theirs).decision is None
    assert judged(ours, traffic_of(1, 2), weight=100, earlier=theirs).decision == "pass"
    assert [judged(traffic_of(2, 0), traffic_of(1, n), weight=0).decision for n in (50, 3000)] == [None, "pass"]


def test_free_answers_are_no_dearer_than_free_answers():
    assert judged(traffic_of(2, 3000, dearer=0), traffic_of(1, 3000, dearer=0)).decision == "pass"


def test_a_shares_interval_holds_at_every_look_in_19_of_20_runs():
    looks = np.unique(np.geomspace(1, 2000, 60).astype(int))
    hits = (np.random.default_rng(0).random((400, 2000)) < 0.1).cumsum(axis=1)[:, looks - 1]
    intervals = {
        (k, n): share_interval(int(k), int(n)) for n, column in zip(looks, hits.T, strict=True) for k in set(column)
    }
    missed = sum(
        any(not intervals[k, n][0] < 0.1 < intervals[k, n][1] for k, n in zip(run, looks, strict=True)) for run in hits
    )
    assert 0 < missed <= 20


def test_a_percentile_is_read_from_the_buckets_to_within_a_few_percent():
    assert latency_of(traffic_of(1, 100_000), 0.95) == pytest.approx(np.exp(0.5 * 1.645), rel=0.02)
