"""Two models on the same tasks, compared by a paired bootstrap over the tasks that both had scored."""

import math
from collections.abc import Sequence

import numpy as np

from afm.core.errors import InvalidInput
from afm.core.records import Record
from afm.evaluation.intervals import CONFIDENCE, Interval, percentile_interval, resampled_totals, totals_by_cluster
from afm.evaluation.metrics import TaskResult, distinct_tasks, slices_of

_HUGE_RATIO = 1e6


class Difference(Record):
    """The candidate's accuracy less the other model's."""

    tasks: int
    value: float
    interval: Interval


class Comparison(Record):
    clusters: int
    accuracy: Difference
    cost_change: float | None
    """Of cost of pass, as a fraction: -0.2 is a fifth cheaper. None if either model passed nothing."""
    cost_change_interval: Interval | None
    slices: dict[str, Difference]
    """Their intervals are widened for their number. One too small for even a total loss to count is left out."""


def compare(candidate: Sequence[TaskResult], other: Sequence[TaskResult]) -> Comparison | None:
    """None if no task was scored for both. Several samples of a task are paired in their order."""
    sides = [sorted(side, key=lambda result: result.task_id) for side in (candidate, other)]
    if [result.task_id for result in sides[0]] != [result.task_id for result in sides[1]]:
        raise InvalidInput("The two models were not evaluated on the same tasks")
    pairs = [(ours, theirs) for ours, theirs in zip(*sides, strict=True) if ours.scored and theirs.scored]
    paired = [ours for ours, _ in pairs]
    if not paired:
        return None

    rows = [(1, ours.correct, theirs.correct, ours.usage.cost, theirs.usage.cost) for ours, theirs in pairs]
    totals = totals_by_cluster([result.cluster for result in paired], rows)
    # The first estimate is from the tasks as they are, and the rest from their resamples.
    tasks, our_passes, their_passes, our_cost, their_cost = np.vstack([totals.sum(axis=0), resampled_totals(totals)]).T
    gains = (our_passes - their_passes) / tasks
    with np.errstate(divide="ignore", invalid="ignore"):
        cost_ratios = np.nan_to_num(our_cost * their_passes / (their_cost * our_passes), nan=1, posinf=_HUGE_RATIO)
    has_costs = our_passes[0] and their_passes[0] and their_cost[0]
    low, high = percentile_interval(gains[1:], len(totals))
    # A bootstrap cannot show a kind of disagreement that it never met, and one this rare can go unmet.
    unseen = 1 - ((1 - CONFIDENCE) / 2) ** (1 / distinct_tasks(paired))
    interval = max(-1, min(low, gains[0] - unseen)), min(1, max(high, gains[0] + unseen))
    return Comparison(
        clusters=len(totals),
        accuracy=Difference(tasks=distinct_tasks(paired), value=gains[0], interval=interval),
        cost_change=cost_ratios[0] - 1 if has_costs else None,
        cost_change_interval=percentile_interval(cost_ratios[1:] - 1, len(totals)) if has_costs else None,
        slices=_compare_slices(paired, {id(ours): ours.correct - theirs.correct for ours, theirs in pairs}),
    )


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
