"""Decides, from what is running now, how many pods each version has and where requests go.

A canary and a moved alias are alike: a challenger is to get a share of the requests, and for the alias that share is
all. It gets them only as its pods are ready. With no surge it takes its pods from main, a batch at a time.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

from afm_operator.agent_model.resource import CanarySpec


@dataclass(frozen=True)
class PodCounts:
    """One version's pods."""

    replicas: int = 0
    ready: int = 0
    pods: int = 0
    """With those that are stopping, which still hold their GPUs."""


@dataclass(frozen=True)
class TrafficSplit:
    main: int
    challenger: int | None = None
    weight: int = 0
    window: str = ""


@dataclass(frozen=True)
class DesiredState:
    version: int
    """The version that the alias names."""
    replicas: int
    surge: bool = True
    canary: CanarySpec | None = None

    @property
    def batch(self) -> int:
        return max(1, self.replicas // 4)


@dataclass(frozen=True)
class RolloutPlan:
    split: TrafficSplit | None
    """None until the first pod is ready."""
    replicas: dict[int, int]
    """By version. One that is left out is to be drained."""


def plan(desired: DesiredState, last: TrafficSplit | None, pod_counts: Mapping[int, PodCounts]) -> RolloutPlan:
    split, goals = _goals(desired, last, pod_counts)
    goals = {version: count for version, count in goals.items() if count}
    return RolloutPlan(split, goals if desired.surge else _without_surge(desired.replicas, goals, pod_counts))


def _goals(
    desired: DesiredState, last: TrafficSplit | None, pod_counts: Mapping[int, PodCounts]
) -> tuple[TrafficSplit | None, dict[int, int]]:
    total, canary = desired.replicas, desired.canary
    ready = pod_counts.get(desired.version, PodCounts()).ready
    if last is None and not ready:
        return None, {desired.version: total}
    if last and last.main != desired.version:
        leaving = pod_counts.get(last.main, PodCounts())
        enough = min(total, leaving.ready) if desired.surge or not leaving.ready else total - desired.batch
        if ready < max(1, enough):
            split, goals = _shift_traffic(desired, TrafficSplit(last.main, desired.version, 100), last, pod_counts)
            return split, goals if leaving.replicas else goals | {last.main: 0}
    if canary is None or canary.version == desired.version:
        return TrafficSplit(desired.version), {desired.version: total}
    if not canary.weight:
        return TrafficSplit(desired.version, window=canary.window), {desired.version: total}
    return _shift_traffic(
        desired, TrafficSplit(desired.version, canary.version, canary.weight, canary.window), last, pod_counts
    )


def _shift_traffic(
    desired: DesiredState, wanted: TrafficSplit, last: TrafficSplit | None, pod_counts: Mapping[int, PodCounts]
) -> tuple[TrafficSplit, dict[int, int]]:
    assert wanted.challenger is not None
    total, counts = desired.replicas, pod_counts.get(wanted.challenger, PodCounts())
    needed = math.ceil(total * wanted.weight / 100)
    if desired.surge:
        own, mains = needed, total
    else:
        needed = min(needed, total - (wanted.weight < 100))  # Main keeps a pod while it has a share.
        # A checkpoint that cannot be loaded costs one pod.
        own = min(needed, max(counts.replicas, counts.ready + (desired.batch if counts.ready else 1)))
        mains = total - own

    if counts.ready >= needed or (counts.ready and last == wanted):
        split = wanted
    elif not counts.ready:
        split = TrafficSplit(wanted.main)
    elif desired.surge:
        split = (
            last
            if last and (last.main, last.challenger) == (wanted.main, wanted.challenger)
            else TrafficSplit(wanted.main)
        )
    else:
        split = replace(wanted, weight=min(wanted.weight, 100 * counts.ready // (counts.ready + mains)), window="")
    return split, {wanted.challenger: own, wanted.main: mains}


def _without_surge(total: int, goals: dict[int, int], pod_counts: Mapping[int, PodCounts]) -> dict[int, int]:
    """A version grows only into room that the others' pods have left."""
    held = {
        version: max(counts.pods, min(counts.replicas, goals.get(version, counts.replicas)))
        for version, counts in pod_counts.items()
    }
    allowed = {}
    for version, goal in goals.items():
        room = total - sum(count for other, count in held.items() if other != version)
        allowed[version] = min(goal, max(room, pod_counts.get(version, PodCounts()).replicas))
        held[version] = max(held.get(version, 0), allowed[version])
    return allowed
