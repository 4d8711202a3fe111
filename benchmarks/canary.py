"""How often a canary's step ends rightly on made-up traffic, and after how many requests.

The peer is a plain threshold: it holds the observed metrics to the same limits once the step has its fewest requests.
"""

import statistics
from collections import Counter

from afm.evaluation.canary import StepEvidence, judge_step, latency_of
from afm.evaluation.decision import Decision
from afm.ports.routes import Traffic
from afm.recipe.promotion import CanaryLimits, StepSpec
from benchmarks.harness import print_comparison
from tests.support.traffic import growing_traffic

RUNS, MOST_REQUESTS = 200, 20_000
STEP, LIMITS = StepSpec(weight=50, seconds=0), CanaryLimits()
CANDIDATES: dict[str, dict[str, float]] = {
    "equal": {},
    "3% errors": {"errors": 0.03},
    "10% errors": {"errors": 0.1},
    "15% badly formed": {"malformed": 0.15},
    "twice as slow": {"slower": 2},
    "1.5 times as dear": {"dearer": 1.5},
}


def by_intervals(seed: int, harm: dict[str, float]) -> tuple[Decision, int]:
    for ours, theirs in growing_traffic(seed, MOST_REQUESTS, **harm):
        seen = StepEvidence(window="", weight=STEP.weight, seconds=0, candidate=ours, incumbent=theirs, limits=LIMITS)
        if decision := judge_step(seen, STEP).decision:
            return decision, ours.requests
    return Decision.INCONCLUSIVE, MOST_REQUESTS


def by_threshold(seed: int, harm: dict[str, float]) -> Decision:
    sides: tuple[Traffic, Traffic] = list(growing_traffic(seed, STEP.min_requests, **harm))[-1]
    (ours, theirs), share = sides, LIMITS.latency_percentile / 100
    is_within = (
        ours.errors / ours.requests - theirs.errors / theirs.requests <= LIMITS.error_rate_increase
        and theirs.well_formed / theirs.replies - ours.well_formed / ours.replies <= LIMITS.format_rate_drop
        and latency_of(ours, share) <= LIMITS.latency_ratio * latency_of(theirs, share)
        and ours.cost / ours.replies <= LIMITS.cost_ratio * theirs.cost / theirs.replies
    )
    return Decision.PASS if is_within else Decision.FAIL


def main() -> None:
    ours = peer = 0
    for name, harm in CANDIDATES.items():
        decisions, requests = zip(*(by_intervals(seed, harm) for seed in range(RUNS)), strict=True)
        right = Decision.FAIL if harm else Decision.PASS
        peers_right = sum(by_threshold(seed, harm) is right for seed in range(RUNS))
        ours, peer = ours + decisions.count(right), peer + peers_right
        ended = ", ".join(f"{count} {decision}" for decision, count in Counter(decisions).most_common())
        median, *_, most = statistics.quantiles(requests, n=10)[4:]
        print(f"{name}: {ended}. Requests: median {median:,.0f}, p90 {most:,.0f}. The threshold: {peers_right} right")
    print_comparison(ours / RUNS / len(CANDIDATES), peer / RUNS / len(CANDIDATES), unit="share of right decisions")


if __name__ == "__main__":
    main()
