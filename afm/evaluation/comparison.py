"""Two models on the same tasks, compared by a paired bootstrap over the tasks that both had scored."""

import math
from collections.abc import Sequence

import numpy as np

from afm.core.errors import InvalidInput
from afm.core.records import Record
from afm.evaluation.intervals import CONFIDENCE, Interval, percentile_interval, resampled_totals, totals_by_cluster
from afm.evaluation.metrics import TaskResult, distinct_tasks, slices_of

HUGE_RATIO = 1e6
"""Stands for the ratio of costs of pass in a resample in which the candidate passed nothing."""


class Difference(Record):
    """The candidate's accuracy less the other model's."""

    tasks: int
    value: float
    interval: Interval


class Change(Record):
    clusters: int
    accuracy: Difference
    cost_change: float | None
    """Of cost of pass, as a fraction: -0.2 is a fifth cheaper. None if either model passed nothing."""
    cost_change_interval: Interval | None


class Comparison(Change):
    slices: dict[str, Difference]
    """Their intervals are widened for their number. One too small for even a total loss to count is left out."""


class PairedBootstrap:
    """Resamples the clusters once, for a candidate and others whose results are of the same tasks in the same order."""

    def __init__(self, candidate: Sequence[TaskResult], others: Sequence[Sequence[TaskResult]]) -> None:
        rows = [
            (1, *(result.correct for result in results), *(result.usage.cost for result in results))
            for results in zip(candidate, *others, strict=True)
        ]
        totals = totals_by_cluster([result.cluster for result in candidate], rows)
        # The first estimate is from the tasks as they are, and the rest from their resamples.
        sums = np.vstack([totals.sum(axis=0), resampled_totals(totals)]).T
        self._episodes = sums[0]
        self._passes, self._costs = np.split(sums[1:], 2)
        self._clusters, self._tasks = len(totals), distinct_tasks(candidate)

    def difference(self, other: int, confidence: float = CONFIDENCE) -> Difference:
        gains = (self._passes[0] - self._passes[1 + other]) / self._episodes
        low, high = percentile_interval(gains[1:], self._clusters, confidence)
        # A bootstrap cannot show a kind of disagreement that it never met, and one this rare can go unmet.
        unseen = 1 - ((1 - confidence) / 2) ** (1 / self._tasks)
        interval = max(-1, min(low, gains[0] - unseen)), min(1, max(high, gains[0] + unseen))
        return Difference(tasks=self._tasks, value=gains[0], interval=interval)

    def change(self, other: int) -> Change:
        (our_passes, their_passes), (our_cost, their_cost) = self._passes[[0, 1 + other]], self._costs[[0, 1 + other]]
        with np.errstate(divide="ignore", invalid="ignore"):
            ratios = np.nan_to_num(our_cost * their_passes / (their_cost * our_passes), nan=1, posinf=HUGE_RATIO)
        has_costs = our_passes[0] and their_passes[0] and their_cost[0]
        return Change(
            clusters=self._clusters,
            accuracy=self.difference(other),
            cost_change=ratios[0] - 1 if has_costs else None,
            cost_change_interval=percentile_interval(ratios[1:] - 1, self._clusters) if has_costs else None,
        )


def compare(candidate: Sequence[TaskResult], other: Sequence[TaskResult]) -> Comparison | None:
    """None if no task was scored for both. Several samples of a task are paired in their order."""
    sides = [sorted(side, key=lambda result: result.task_id) for side in (candidate, other)]
    if [result.task_id for result in sides[0]] != [result.task_id for result in sides[1]]:
        raise InvalidInput("The two models were not evaluated on the same tasks")
    pairs = [(ours, theirs) for ours, theirs in zip(*sides, strict=True) if ours.scored and theirs.scored]
    paired = [ours for ours, _ in pairs]
    if not paired:
        return None
    change = PairedBootstrap(paired, [[theirs for _, theirs in pairs]]).change(0)
    gain_of = {id(ours): ours.correct - theirs.correct for ours, theirs in pairs}
    return Comparison(**dict(change), slices=_compare_slices(paired, gain_of))


def fewest_clusters(confidence: float = CONFIDENCE) -> int:
    """With fewer, even a loss on every one could be chance, whatever the bootstrap says."""
    return math.ceil(-math.log2((1 - confidence) / 2))


def _compare_slices(paired: Sequence[TaskResult], gain_of: dict[int, int]) -> dict[str, Difference]:
    slices = {
        tag: results for tag, results in slices_of(paired).items() if distinct_tasks(results) >= fewest_clusters()
    }
    confidence = 1 - (1 - CONFIDENCE) / max(len(slices), 1)
    differences = {}
    for tag, results in slices.items():
        if distinct_tasks(results) < fewest_clusters(confidence):
            continue
        clusters = [result.cluster for result in results]
        if len(set(clusters)) < fewest_clusters(confidence):
            # A slice from a few sources can still collapse, so its tasks are resampled instead.
            clusters = [result.task_id for result in results]
        gains = [gain_of[id(result)] for result in results]
        gained, tasks = resampled_totals(totals_by_cluster(clusters, [(gain, 1) for gain in gains])).T
        interval = percentile_interval(gained / tasks, len(set(clusters)), confidence)
        differences[tag] = Difference(tasks=distinct_tasks(results), value=sum(gains) / len(results), interval=interval)
    return differences
