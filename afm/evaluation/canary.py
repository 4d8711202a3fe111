"""Judges one step of a canary by the traffic of its window.

A limit is kept only when the whole interval of the difference is within it, and broken only when the whole interval is
beyond it. So a few requests decide nothing, unless they are very bad.
"""

import math
from bisect import bisect_left
from dataclasses import dataclass
from itertools import accumulate

from afm.core.records import Record
from afm.evaluation.confidence_sequences import Interval, mean_interval, rank_interval, share_interval
from afm.evaluation.decision import Decision
from afm.ports.routes import LATENCY_BOUNDS, Traffic
from afm.recipe.promotion import CanaryLimits, StepSpec

_SPLIT_TOLERANCE = 2  # The factor by which the observed odds of meeting the candidate may be off.
_TINY, _HUGE = 1e-30, 1e30  # Stand for none and for no bound, so that every number has a logarithm.


class StepEvidence(Record):
    window: str
    weight: int
    """The candidate's wanted share, in percent. At 0 the step only measures the incumbent."""
    seconds: float
    candidate: Traffic
    incumbent: Traffic
    earlier: Traffic | None = None
    """At a weight of 100: the incumbent's in its last window."""
    limits: CanaryLimits
    trouble: str = ""
    """Why the split is not in force."""

    @property
    def yardstick(self) -> Traffic:
        return self.earlier or self.incumbent

    @property
    def observed_weight(self) -> float | None:
        requests = self.candidate.requests + self.incumbent.requests
        return 100 * self.candidate.requests / requests if requests else None


@dataclass(frozen=True)
class StepDecision:
    decision: Decision | None
    """None while the step goes on."""
    reasons: tuple[str, ...]


@dataclass(frozen=True)
class _Estimate:
    value: float
    interval: Interval


@dataclass(frozen=True)
class _LimitCheck:
    harm: _Estimate
    limit: float
    text: str


def judge_step(evidence: StepEvidence, step: StepSpec) -> StepDecision:
    # The incumbent has been measured enough when its twin would pass.
    judged = evidence.candidate if evidence.weight else evidence.incumbent
    checks = _limit_checks(judged, evidence.yardstick, evidence.limits)
    if broken := [check.text for check in checks if check.harm.interval[0] > check.limit]:
        return StepDecision(Decision.FAIL, tuple(broken))

    doubts = [evidence.trouble] if evidence.trouble else []
    if judged.requests < step.min_requests:
        who = "candidate" if evidence.weight else "incumbent"
        doubts.append(f"The {who} has had {judged.requests:,} requests, and the step needs {step.min_requests:,}")
    if evidence.observed_weight is not None and not _is_near(evidence.observed_weight, evidence.weight):
        doubts.append(f"The candidate got {evidence.observed_weight:.1f}% of the requests, and not {evidence.weight}%")
    doubts = doubts or [f"Not yet known: {check.text}" for check in checks if check.harm.interval[1] > check.limit]
    if doubts:
        out_of_time = evidence.seconds >= step.seconds + step.patience_seconds
        return StepDecision(Decision.INCONCLUSIVE if out_of_time else None, tuple(doubts))
    if evidence.seconds < step.seconds:
        return StepDecision(None, (f"All is well so far, and the step lasts at least {step.seconds:,} s",))
    if not evidence.weight:
        return StepDecision(Decision.PASS, (f"The incumbent was measured on {judged.requests:,} requests",))
    return StepDecision(Decision.PASS, tuple(check.text for check in checks))


def latency_of(traffic: Traffic, share: float) -> float:
    """The time within which this share of the replies came, taking a bucket's to be spread evenly in their logs."""
    running = [0, *accumulate(traffic.latencies)]
    if not (running[-1] and 0 < share < 1):
        return math.inf if share >= 1 else 0.0
    after = bisect_left(running, rank := share * running[-1])
    to_go = (running[after] - rank) / (running[after] - running[after - 1])
    return LATENCY_BOUNDS[after - 1] * math.pow(LATENCY_BOUNDS[0] / LATENCY_BOUNDS[1], to_go)


def _is_near(observed: float, wanted: int) -> bool:
    if wanted in (0, 100):  # Only requests that were under way can go the other way.
        return abs(observed - wanted) <= 5
    observed_odds, wanted_odds = observed * (100 - wanted), wanted * (100 - observed)
    return max(observed_odds, wanted_odds) <= _SPLIT_TOLERANCE * min(observed_odds, wanted_odds)


def _limit_checks(ours: Traffic, theirs: Traffic, limits: CanaryLimits) -> list[_LimitCheck]:
    sides, percentile = (ours, theirs), limits.latency_percentile
    errors = (_share(side.errors, side.requests) for side in sides)
    malformed = (_share(side.replies - side.well_formed, side.replies) for side in sides)
    latencies = (_latency(side, percentile / 100) for side in sides)
    return [
        _in_points("Errors", _difference(*errors), limits.error_rate_increase),
        _in_points("Badly formed answers", _difference(*malformed), limits.format_rate_drop),
        _as_ratio(f"Latency (p{percentile})", _difference(*latencies), limits.latency_ratio),
        _as_ratio("Mean cost", _difference(*map(_cost, sides)), limits.cost_ratio),
    ]


def _share(hits: int, trials: int) -> _Estimate:
    return _Estimate(hits / max(trials, 1), share_interval(hits, trials))


def _latency(traffic: Traffic, quantile: float) -> _Estimate:
    low, high = rank_interval(quantile, traffic.replies)
    return _in_logs(latency_of(traffic, quantile), (latency_of(traffic, low), latency_of(traffic, high)))


def _cost(traffic: Traffic) -> _Estimate:
    interval = mean_interval(traffic.cost, traffic.cost_squares, traffic.replies)
    return _in_logs(traffic.cost / max(traffic.replies, 1), interval)


def _in_logs(value: float, interval: Interval) -> _Estimate:
    value, low, high = (math.log(min(max(number, _TINY), _HUGE)) for number in (value, *interval))
    return _Estimate(value, (low, high))


def _difference(ours: _Estimate, theirs: _Estimate) -> _Estimate:
    """Newcombe's way to join two intervals, which keeps their asymmetry."""
    value = ours.value - theirs.value
    down = math.hypot(ours.value - ours.interval[0], theirs.interval[1] - theirs.value)
    up = math.hypot(ours.interval[1] - ours.value, theirs.value - theirs.interval[0])
    return _Estimate(value, (value - down, value + up))


def _in_points(name: str, harm: _Estimate, limit: float) -> _LimitCheck:
    value, low, high = (f"{100 * number:+.1f}" for number in (harm.value, *harm.interval))
    return _LimitCheck(harm, limit, f"{name} change by {value} points ({low} to {high}), and may by {100 * limit:+g}")


def _as_ratio(name: str, harm: _Estimate, limit: float) -> _LimitCheck:
    ratios = map(math.exp, (harm.value, *harm.interval))
    value, low, high = (f"{ratio:.2f}" if ratio < 1e6 else "∞" for ratio in ratios)
    text = f"{name} is {value} times the incumbent's ({low} to {high}), and may be {limit:g} times"
    return _LimitCheck(harm, math.log(limit), text)
