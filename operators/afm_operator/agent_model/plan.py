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
    """The alias's."""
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


def plan(wishes: DesiredState, last: TrafficSplit | None, fleets: Mapping[int, PodCounts]) -> RolloutPlan:
    split, goals = _aim(wishes, last, fleets)
    goals = {version: count for version, count in goals.items() if count}
    return RolloutPlan(split, goals if wishes.surge else _within(wishes.replicas, goals, fleets))


def _aim(
    wishes: DesiredState, last: TrafficSplit | None, fleets: Mapping[int, PodCounts]
) -> tuple[TrafficSplit | None, dict[int, int]]:
    total, canary = wishes.replicas, wishes.canary
    ready = fleets.get(wishes.version, PodCounts()).ready
    if last is None and not ready:
        return None, {wishes.version: total}
    if last and last.main != wishes.version:
        leaving = fleets.get(last.main, PodCounts())
        enough = min(total, leaving.ready) if wishes.surge or not leaving.ready else total - wishes.batch
        if ready < max(1, enough):
            split, goals = _challenge(wishes, TrafficSplit(last.main, wishes.version, 100), last, fleets)
            return split, goals if leaving.replicas else goals | {last.main: 0}
    if canary is None or canary.version == wishes.version:
        return TrafficSplit(wishes.version), {wishes.version: total}
    if not canary.weight:
        return TrafficSplit(wishes.version, window=canary.window), {wishes.version: total}
    return _challenge(wishes, TrafficSplit(wishes.version, canary.version, canary.weight, canary.window), last, fleets)


def _challenge(
    wishes: DesiredState, wanted: TrafficSplit, last: TrafficSplit | None, fleets: Mapping[int, PodCounts]
) -> tuple[TrafficSplit, dict[int, int]]:
    assert wanted.challenger is not None
    total, fleet = wishes.replicas, fleets.get(wanted.challenger, PodCounts())
    needed = math.ceil(total * wanted.weight / 100)
    if wishes.surge:
        own, mains = needed, total
    else:
        needed = min(needed, total - (wanted.weight < 100))  # Main keeps a pod while it has a share.
        # A checkpoint that cannot be loaded costs one pod.
        own = min(needed, max(fleet.replicas, fleet.ready + (wishes.batch if fleet.ready else 1)))
        mains = total - own

    if fleet.ready >= needed or (fleet.ready and last == wanted):
        split = wanted
    elif not fleet.ready:
        split = TrafficSplit(wanted.main)
    elif wishes.surge:
        split = (
            last
            if last and (last.main, last.challenger) == (wanted.main, wanted.challenger)
            else TrafficSplit(wanted.main)
        )
    else:
        split = replace(wanted, weight=min(wanted.weight, 100 * fleet.ready // (fleet.ready + mains)), window="")
    return split, {wanted.challenger: own, wanted.main: mains}


def _within(total: int, goals: dict[int, int], fleets: Mapping[int, PodCounts]) -> dict[int, int]:
    """A version grows only into room that the others' pods have left."""
    held = {
        version: max(fleet.pods, min(fleet.replicas, goals.get(version, fleet.replicas)))
        for version, fleet in fleets.items()
    }
    allowed = {}
    for version, goal in goals.items():
        room = total - sum(count for other, count in held.items() if other != version)
        allowed[version] = min(goal, max(room, fleets.get(version, PodCounts()).replicas))
        held[version] = max(held.get(version, 0), allowed[version])
    return allowed
