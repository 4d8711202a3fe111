"""What several tries at each task are worth. A task with an unscored try is left out of these figures."""

from collections.abc import Sequence
from math import comb
from statistics import fmean

from afm.core.records import Record
from afm.evaluation.intervals import Interval, accuracy_interval
from afm.evaluation.metrics import TaskResult

Tries = Sequence[TaskResult]


class Rate(Record):
    tasks: int
    value: float
    interval: Interval


def pass_at(k: int, tasks: Sequence[Tries]) -> Rate | None:
    """The chance that k of a task's tries, drawn without replacement, hold a right one (Chen et al., 2021)."""

    def chance(tries: Tries) -> float:
        return 1 - comb(sum(not result.correct for result in tries), k) / comb(len(tries), k)

    return _rate([(tries[0].cluster, chance(tries)) for tries in tasks if _all_scored(tries)])


def accuracy_of_picks(tasks: Sequence[Tries], picks: Sequence[int | None]) -> Rate | None:
    """`picks` has the try that was chosen for each task, or None where the choice met an outage."""
    chosen = [tries[pick] for tries, pick in zip(tasks, picks, strict=True) if pick is not None and _all_scored(tries)]
    return _rate([(result.cluster, result.correct) for result in chosen])


def _all_scored(tries: Tries) -> bool:
    return all(result.scored for result in tries)


def _rate(outcomes: Sequence[tuple[str, float]]) -> Rate | None:
    if not outcomes:
        return None
    clusters, values = zip(*outcomes, strict=True)
    return Rate(tasks=len(values), value=fmean(values), interval=accuracy_interval(clusters, values))
