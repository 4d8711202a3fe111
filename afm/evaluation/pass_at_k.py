"""pass@k and best-of-n, from several samples of each task. A task with an unscored sample is left out."""

from collections.abc import Sequence
from math import comb
from statistics import fmean

from afm.core.records import Record
from afm.evaluation.intervals import Interval, accuracy_interval
from afm.evaluation.metrics import TaskResult

Samples = Sequence[TaskResult]


class Rate(Record):
    tasks: int
    value: float
    interval: Interval


def pass_at(k: int, tasks: Sequence[Samples]) -> Rate | None:
    """The chance that k of a task's samples, drawn without replacement, hold a right one (Chen et al., 2021)."""

    def chance(samples: Samples) -> float:
        return 1 - comb(sum(not result.correct for result in samples), k) / comb(len(samples), k)

    return rate_of([(samples[0].cluster, chance(samples)) for samples in tasks if _all_scored(samples)])


def accuracy_of_picks(tasks: Sequence[Samples], picks: Sequence[int | None]) -> Rate | None:
    """`picks` has the sample that was chosen for each task, or None where the choice met an outage."""
    chosen = [
        samples[pick] for samples, pick in zip(tasks, picks, strict=True) if pick is not None and _all_scored(samples)
    ]
    return rate_of([(result.cluster, result.correct) for result in chosen])


def _all_scored(samples: Samples) -> bool:
    return all(result.scored for result in samples)


def rate_of(outcomes: Sequence[tuple[str, float]]) -> Rate | None:
    """`outcomes` has each task's cluster, and its value from 0 to 1."""
    if not outcomes:
        return None
    clusters, values = zip(*outcomes, strict=True)
    return Rate(tasks=len(values), value=fmean(values), interval=accuracy_interval(clusters, values))
